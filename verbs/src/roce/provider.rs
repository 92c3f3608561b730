//! The engine as a [`Provider`]: its handles, and the verbs on them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;

use super::Roce;
use super::engine::{CqId, DomainId, ReceiveQueue, RqId};
use super::events::Events;
use super::link::LIMITS;
use super::station::Listener;
use crate::provider::{Backend, QpParts, ReceiveRequest, Route, SendRequest};
use crate::signal::Signal;
use crate::{
    Access, Completion, DeviceInfo, Error, Event, LocalKey, PortSettings, PostError, Provider,
    QpNumber, ReceiveCapacity, RemoteKey, Result, Wake,
};

/// An opening of the device.
pub struct Context {
    roce: Roce,
    events: Arc<Events>,
}

/// A protection domain.
#[derive(Clone)]
pub struct Pd {
    roce: Roce,
    id: DomainId,
}

/// A registration.
pub struct Mr {
    roce: Roce,
    key: LocalKey,
}

/// A completion queue.
pub struct Cq {
    queue: Arc<CqOwner>,
    bell: Signal,
    /// What its user sleeps on in place of the bell, if that user runs the engine.
    pillow: Option<OwnedFd>,
    /// The poll that follows arming takes no turn, which would rouse its own caller.
    is_newly_armed: bool,
}

/// A shared receive queue.
pub struct Srq(Arc<SrqOwner>);

/// A queue pair.
pub struct Qp {
    roce: Roce,
    number: QpNumber,
    _queues: ([Arc<CqOwner>; 2], Option<Arc<SrqOwner>>),
}

struct CqOwner {
    roce: Roce,
    id: CqId,
}

struct SrqOwner {
    pd: Pd,
    id: RqId,
}

impl Drop for CqOwner {
    fn drop(&mut self) {
        let mut station = self.roce.lock();
        if let Some(listener) = station.listeners.remove(&self.id) {
            station.forget(&listener.bell);
        }
        station.link.engine.shared.completions.destroy(self.id);
    }
}

impl Drop for SrqOwner {
    fn drop(&mut self) {
        self.pd.roce.lock().link.engine.shared.receives.destroy(self.id);
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        self.roce.lock().link.destroy_qp(self.number);
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.signal.as_fd()
    }
}

impl AsFd for Cq {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pillow.as_ref().map_or(self.bell.as_fd(), AsFd::as_fd)
    }
}

impl Provider for Roce {}

// SAFETY: the engine reaches registered memory only through `Keys`, which checks every access and
// is behind the same lock as deregistration. No frame refers to it, and posting copies all that a
// request points to.
unsafe impl Backend for Roce {
    type Context = Context;
    type Pd = Pd;
    type Mr = Mr;
    type Cq = Cq;
    type Srq = Srq;
    type Qp = Qp;

    fn devices(&self) -> Result<Vec<String>> {
        Ok(vec![self.lock().link.name.clone()])
    }

    fn open(&self, name: &str) -> Result<Context> {
        let failed = |cause| Error::Os { device: name.into(), action: "open the device", cause };
        Ok(Context { roce: self.clone(), events: Events::new().map_err(failed)?.into() })
    }

    fn query(context: &Context) -> io::Result<DeviceInfo> {
        context.roce.lock().link.describe().map_err(io::Error::other)
    }

    fn counters(context: &Context) -> Vec<(&'static str, u64)> {
        let link = &mut context.roce.lock().link;
        let mut counters = link.engine.shared.counters.named();
        counters.push(("frames_dropped", link.dropped()));
        counters
    }

    fn memlock_limit(_: &Context) -> Option<u64> {
        None
    }

    fn next_event(context: &Context) -> io::Result<Option<Event>> {
        Ok(context.events.pop())
    }

    fn create_pd(context: &Context) -> io::Result<Pd> {
        static DOMAINS: AtomicU64 = AtomicU64::new(0);
        Ok(Pd { roce: context.roce.clone(), id: DomainId(DOMAINS.fetch_add(1, Relaxed)) })
    }

    unsafe fn register(
        pd: &Pd,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Mr, LocalKey, RemoteKey)> {
        let keys = &mut pd.roce.lock().link.engine.shared.keys;
        // SAFETY: the caller makes the same promise.
        let (key, remote_key) = unsafe { keys.insert(pd.id, memory, access) }?;
        Ok((Mr { roce: pd.roce.clone(), key }, key, remote_key))
    }

    fn deregister(mr: Mr) -> io::Result<()> {
        mr.roce.lock().link.engine.shared.keys.remove(mr.key);
        Ok(())
    }

    fn create_cq(Context { roce, events }: &Context, depth: u32) -> io::Result<Cq> {
        let (bell, mut station) = (Signal::new()?, roce.lock());
        let pillow = (!roce.has_thread()).then(|| station.pillow(&bell)).transpose()?;
        let id = station.link.engine.shared.completions.create(depth);
        station.listeners.insert(id, Listener { bell: bell.clone(), events: events.clone() });
        let queue = Arc::new(CqOwner { roce: roce.clone(), id });
        Ok(Cq { queue, bell, pillow, is_newly_armed: false })
    }

    fn grow_cq(cq: &mut Cq, depth: u32) -> io::Result<()> {
        cq.queue.roce.lock().link.engine.shared.completions.grow(cq.queue.id, depth);
        Ok(())
    }

    #[inline]
    fn poll(cq: &mut Cq, batch: &mut [Completion]) -> io::Result<usize> {
        let (id, mut station) = (cq.queue.id, cq.queue.roce.lock());
        let may_turn = !std::mem::take(&mut cq.is_newly_armed) && cq.pillow.is_some();
        if may_turn && station.link.engine.shared.completions.is_empty(id) {
            station.poll(id, &cq.bell);
        }
        let polled = station.link.engine.shared.completions.poll(id, batch);
        match (polled, &station.failure) {
            (Ok(0), Some(cause)) => Err(io::Error::other(cause.clone())),
            (polled, _) => polled.map_err(|_| Errno::OVERFLOW.into()),
        }
    }

    fn arm(cq: &mut Cq, wake: Wake) -> io::Result<()> {
        let mut station = cq.queue.roce.lock();
        if cq.pillow.is_some() {
            station.doze(&cq.bell);
            cq.is_newly_armed = true;
        }
        station.link.engine.shared.completions.arm(cq.queue.id, wake);
        Ok(())
    }

    fn acknowledge(cq: &mut Cq) -> io::Result<bool> {
        Ok(cq.bell.clear())
    }

    fn create_srq(pd: &Pd, capacity: ReceiveCapacity) -> io::Result<Srq> {
        let id = pd.roce.lock().link.engine.shared.receives.create(capacity);
        Ok(Srq(Arc::new(SrqOwner { pd: pd.clone(), id })))
    }

    #[inline]
    fn post_shared(Srq(srq): &mut Srq, requests: &[ReceiveRequest]) -> Result<(), PostError> {
        srq.pd.roce.lock().link.engine.shared.receives.post(srq.id, requests)
    }

    fn create_qp(pd: &Pd, parts: &QpParts<'_, Self>) -> io::Result<(Qp, QpNumber, u32)> {
        let cqs = [parts.send_completions, parts.receive_completions].map(|cq| cq.queue.clone());
        let srq = parts.shared.map(|Srq(srq)| srq.clone());
        let mut owners = cqs.iter().map(|cq| &cq.roce).chain(srq.iter().map(|srq| &srq.pd.roce));
        if !owners.all(|owner| Arc::ptr_eq(&owner.0, &pd.roce.0)) {
            return Err(parts.foreign());
        }
        if parts.send.inline > LIMITS.inline {
            return Err(Errno::INVAL.into());
        }
        let receives = match &srq {
            Some(srq) => ReceiveQueue::Shared(srq.id, srq.pd.id),
            None => ReceiveQueue::Own(parts.receive),
        };
        let ids = cqs.each_ref().map(|cq| cq.id);
        let number = pd.roce.lock().link.engine.create_qp(pd.id, parts.send, ids, receives)?;
        Ok((Qp { roce: pd.roce.clone(), number, _queues: (cqs, srq) }, number, parts.send.inline))
    }

    /// There is only one port, and the safe interface grants every right.
    fn bind(_: &mut Qp, _: &PortSettings, _: Access) -> io::Result<()> {
        Ok(())
    }

    fn connect(qp: &mut Qp, port: &PortSettings, route: &Route) -> io::Result<()> {
        qp.roce.lock().change(|link, _| link.connect(qp.number, port, route))
    }

    fn abort(qp: &mut Qp) -> io::Result<()> {
        qp.roce.lock().change(|link, _| link.engine.abort(qp.number));
        Ok(())
    }

    #[inline]
    fn post_send(qp: &mut Qp, requests: &[SendRequest]) -> Result<(), PostError> {
        qp.roce.lock().change(|link, now| link.engine.post_send(now, qp.number, requests))
    }

    fn post_receive(qp: &mut Qp, requests: &[ReceiveRequest]) -> Result<(), PostError> {
        let mut station = qp.roce.lock();
        let outcome = station.link.engine.post_receive(qp.number, requests);
        station.announce();
        outcome
    }
}
