//! The fabric as a [`Provider`]: each verb takes the lock and calls on the state.

use std::io;
use std::ptr::NonNull;

use rustix::io::Errno;

use super::handle::{Handle, Pollable, kind};
use super::queue_pair::Attachments;
use super::state::require;
use super::{Fabric, Pages};
use crate::provider::{Backend, QpParts, ReceiveRequest, Route, SendRequest};
use crate::signal::Signal;
use crate::{
    Access, Completion, DeviceInfo, Error, Event, LocalKey, PortSettings, PostError, Provider,
    QpNumber, ReceiveCapacity, RemoteKey, Result, Wake,
};

/// A registration.
pub struct Mr {
    pd: Handle<kind::Pd>,
    key: LocalKey,
    pinned: u64,
    pages: Option<Pages>,
}

impl Provider for Fabric {}

// SAFETY: registered memory is reached only through `Keys`, which checks every access and is
// behind the same lock as deregistration. Posting copies all that a request points to.
unsafe impl Backend for Fabric {
    type Context = Pollable<kind::Context>;
    type Pd = Handle<kind::Pd>;
    type Mr = Mr;
    type Cq = Pollable<kind::Cq>;
    type Srq = Handle<kind::Srq>;
    type Qp = Handle<kind::Qp>;

    fn devices(&self) -> Result<Vec<String>> {
        Ok(self.with(|state| state.nodes.iter().map(|node| node.model.info.name.clone()).collect()))
    }

    fn open(&self, name: &str) -> Result<Self::Context> {
        let Some(node) = self.with(|state| state.find(name)) else {
            return Err(Error::UnknownDevice { name: name.into(), present: self.devices()? });
        };
        let signal = Signal::new().map_err(|cause| Error::Os {
            device: name.into(),
            action: "open the device",
            cause,
        })?;
        let owner = self.with(|state| state.open(node, signal.clone()));
        Ok(Pollable { handle: Handle::context(self, owner), signal })
    }

    fn query(Pollable { handle, .. }: &Self::Context) -> io::Result<DeviceInfo> {
        let mut info = handle.with(|state, _| state.nodes[handle.owner().node].model.info.clone());
        info.limits.inline = 0;
        Ok(info)
    }

    fn memlock_limit(Pollable { handle, .. }: &Self::Context) -> Option<u64> {
        handle.with(|state, _| state.nodes[handle.owner().node].model.memlock)
    }

    fn memlock_account(Pollable { handle, .. }: &Self::Context) -> usize {
        handle.with(|state, _| std::ptr::from_ref(&state.nodes[handle.owner().node]).addr())
    }

    fn next_event(context: &Self::Context) -> io::Result<Option<Event>> {
        Ok(context.handle.with(|state, id| state.contexts[id].next_event()))
    }

    fn create_pd(Pollable { handle, .. }: &Self::Context) -> io::Result<Self::Pd> {
        Ok(handle.child(handle.with(|state, _| state.new_id()), &[]))
    }

    unsafe fn register(
        pd: &Self::Pd,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Mr, LocalKey, RemoteKey)> {
        let (pinned, (key, remote_key)) = pd.with(|state, id| {
            let limits = state.limits(pd.owner());
            let rights = if limits.on_demand_paging { access - Access::ON_DEMAND } else { access };
            require(rights == access.for_device(limits.atomics))?;
            let node = &mut state.nodes[pd.owner().node];
            let pinned = node.pin(memory.addr().get() as u64, memory.len() as u64)?;
            node.counters.registrations += 1;
            node.counters.live_regions += 1;
            state.timeline.iter_mut().for_each(|it| it.register(pd.owner().node, memory.len()));
            // SAFETY: the caller makes the same promise.
            io::Result::Ok((pinned, unsafe { state.regions.insert(id, memory, access) }?))
        })?;
        let mut mr = Mr { pd: pd.clone(), key, pinned, pages: None };
        if let Some(pin) = pd.with(|state, _| state.pinner.clone()) {
            match pin(key, memory, access) {
                Ok(pages) => mr.pages = Some(pages),
                Err(cause) => return Self::deregister(mr).and(Err(cause)),
            }
        }
        Ok((mr, key, remote_key))
    }

    fn deregister(mr: Mr) -> io::Result<()> {
        mr.pd.with(|state, _| {
            if state.refuse_deregistration {
                return Err(Errno::BUSY.into());
            }
            state.regions.remove(mr.key);
            let counters = &mut state.nodes[mr.pd.owner().node].counters;
            counters.live_regions -= 1;
            counters.pinned -= mr.pinned;
            Ok(())
        })
    }

    fn create_cq(Pollable { handle, .. }: &Self::Context, depth: u32) -> io::Result<Self::Cq> {
        let signal = Signal::new()?;
        let id = handle.with(|state, _| state.create_cq(handle.owner(), depth, signal.clone()))?;
        Ok(Pollable { handle: handle.child(id, &[]), signal })
    }

    fn grow_cq(cq: &mut Self::Cq, depth: u32) -> io::Result<()> {
        cq.handle.with(|state, id| state.grow_cq(id, depth))
    }

    fn poll(cq: &mut Self::Cq, batch: &mut [Completion]) -> io::Result<usize> {
        cq.handle.with(|state, id| {
            state.run();
            state.poll(id, batch)
        })
    }

    fn arm(cq: &mut Self::Cq, wake: Wake) -> io::Result<()> {
        cq.handle.with(|state, id| state.cqs[id].arm(wake));
        Ok(())
    }

    fn acknowledge(cq: &mut Self::Cq) -> io::Result<bool> {
        Ok(cq.signal.clear())
    }

    fn create_srq(pd: &Self::Pd, capacity: ReceiveCapacity) -> io::Result<Self::Srq> {
        let id = pd.with(|state, id| state.create_srq(pd.owner(), id, capacity))?;
        Ok(pd.child(id, &[]))
    }

    fn post_shared(srq: &mut Self::Srq, requests: &[ReceiveRequest]) -> Result<(), PostError> {
        srq.with(|state, id| state.receive_queues[id].post(requests))
    }

    fn create_qp(
        pd: &Self::Pd,
        parts: &QpParts<'_, Self>,
    ) -> io::Result<(Self::Qp, QpNumber, u32)> {
        let (send_cq, receive_cq) =
            (&parts.send_completions.handle, &parts.receive_completions.handle);
        let mut queues = vec![&send_cq.0, &receive_cq.0];
        queues.extend(parts.shared.map(|srq| &srq.0));
        if !queues.iter().all(|queue| queue.is_beside(&pd.0)) {
            return Err(parts.foreign());
        }
        let attached = Attachments {
            pd: pd.id(),
            send_cq: send_cq.id(),
            receive_cq: receive_cq.id(),
            shared: parts.shared.map(Handle::id),
        };
        let id =
            pd.with(|state, _| state.create_qp(pd.owner(), attached, parts.send, parts.receive))?;
        Ok((pd.child(id, &queues), id.qp_number(), parts.send.inline))
    }

    fn bind(qp: &mut Self::Qp, port: &PortSettings, access: Access) -> io::Result<()> {
        qp.with(|state, id| state.qps[id].bind(port, access))
    }

    fn connect(qp: &mut Self::Qp, _: &PortSettings, route: &Route) -> io::Result<()> {
        qp.with(|state, id| state.connect(id, route))
    }

    fn abort(qp: &mut Self::Qp) -> io::Result<()> {
        qp.with(|state, id| state.fail(id, None));
        Ok(())
    }

    fn post_send(qp: &mut Self::Qp, requests: &[SendRequest]) -> Result<(), PostError> {
        qp.with(|state, id| state.post_send(id, requests))
    }

    fn post_receive(qp: &mut Self::Qp, requests: &[ReceiveRequest]) -> Result<(), PostError> {
        qp.with(|state, id| state.post_receive(id, requests))
    }
}
