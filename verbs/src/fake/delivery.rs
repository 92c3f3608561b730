//! What each operation does at the two ends.
//!
//! A request runs whole or not at all. Every check comes before the first byte moves, and a
//! failure has the statuses and events that InfiniBand gives it at each end.

use std::sync::atomic::Ordering::Relaxed;

use std::iter;

use super::queue_pair::{Phase, QueuePair, Work, total};
use super::state::{Id, State};
use crate::keys::{Source, transfer};
use crate::provider::Action;
use crate::{Access, Atomics, Completion, Event, Opcode, RemoteAddress, SendFlags, Sge, Status};

/// Holds the request that is running, so that running one allocates nothing.
#[derive(Default)]
pub(super) struct Scratch {
    local: Vec<Sge>,
    inline: Vec<u8>,
    receive: Vec<Sge>,
}

impl Scratch {
    pub(super) fn make_room(&mut self, entries: u32, inline: u32) {
        self.local.reserve(entries as usize);
        self.receive.reserve(entries as usize);
        self.inline.reserve(inline as usize);
    }

    /// Takes the list and inline data of the request that has just left the queue.
    pub(super) fn load(&mut self, qp: &mut QueuePair, work: &Work) {
        self.local.clear();
        self.local.extend(qp.entries.drain(..work.entries));
        self.inline.clear();
        self.inline.extend(qp.inline.drain(..work.inline));
    }
}

/// How a request failed.
pub(super) enum Fault {
    /// Before the peer had any part in it.
    Local(Status),
    /// The peer refused it, and fails too.
    Remote { status: Status, peer: Id, event: Option<Event> },
}

impl Fault {
    const BAD_LOCAL_KEY: Self = Self::Local(Status::LocalProtection);

    fn access(peer: Id) -> Self {
        let event = Some(Event::AccessViolation(peer.qp_number()));
        Self::Remote { status: Status::RemoteAccess, peer, event }
    }

    fn invalid(peer: Id) -> Self {
        let event = Some(Event::InvalidRequest(peer.qp_number()));
        Self::Remote { status: Status::RemoteInvalidRequest, peer, event }
    }
}

/// A request on its way to its peer.
struct Flight<'a> {
    work: Work,
    /// The requester's protection domain.
    pd: Id,
    peer: Id,
    len: u32,
    scratch: &'a mut Scratch,
}

impl State {
    /// Runs the request in `scratch`, whose packets reach `peer` or no one, and gives the opcode
    /// and length for its completion.
    pub(super) fn execute(
        &mut self,
        id: Id,
        work: Work,
        peer: Option<Id>,
        scratch: &mut Scratch,
    ) -> Result<(Opcode, u32), Fault> {
        let len = self.check(id, &work)?;
        let peer = peer.ok_or(Fault::Local(Status::RetryExceeded))?;
        self.schedule(id, &work, peer);
        if let Action::Send { .. } = work.action {
            self.nodes[self.qps[id].owner.node].counters.bytes_sent += u64::from(len);
        }
        let source = if let Action::Read { .. } = work.action { peer } else { id };
        self.nodes[self.qps[source].owner.node].counters.bytes_transmitted += u64::from(len);
        self.deliver(Flight { work, pd: self.qps[id].attached.pd, peer, len, scratch })
    }

    /// The requester's own checks. Gives the message's length.
    fn check(&self, id: Id, work: &Work) -> Result<u32, Fault> {
        let qp = &self.qps[id];
        let Phase::Connected(here, route) = &qp.phase else {
            return Err(Fault::Local(Status::Flushed));
        };
        let limits = self.limits(qp.owner);
        let may_read = route.connection.initiator_reads > 0;
        let supported = match work.action {
            Action::Send { .. } | Action::Write { .. } => true,
            Action::Read { .. } => may_read && work.entries <= limits.read_entries as usize,
            Action::CompareSwap { .. } | Action::FetchAdd { .. } => {
                may_read && limits.atomics != Atomics::None
            }
        };
        if !supported {
            return Err(Fault::Local(Status::LocalOperation));
        }
        let len = u32::try_from(work.len).ok();
        len.filter(|&len| len <= here.port.max_message).ok_or(Fault::Local(Status::LocalLength))
    }

    fn deliver(&mut self, flight: Flight<'_>) -> Result<(Opcode, u32), Fault> {
        match flight.work.action {
            Action::Send { immediate } => self.send(flight, immediate),
            Action::Write { to, immediate } => self.write(flight, to, immediate),
            Action::Read { from } => self.read(&flight, from),
            Action::CompareSwap { at, expected, new } => {
                self.atomic(&flight, at, |old| if old == expected { new } else { old })?;
                Ok((Opcode::CompareSwap, 8))
            }
            Action::FetchAdd { at, add } => {
                self.atomic(&flight, at, |old| old.wrapping_add(add))?;
                Ok((Opcode::FetchAdd, 8))
            }
        }
    }

    fn send(&mut self, flight: Flight<'_>, immediate: Option<u32>) -> Result<(Opcode, u32), Fault> {
        let Flight { work, pd, peer, len, scratch } = flight;
        let queue = self.receive_queue_of(peer);
        let data =
            self.regions.sources(pd, scratch.local.iter().copied()).ok_or(Fault::BAD_LOCAL_KEY)?;
        let queue = &mut self.receive_queues[queue];
        let receiver_pd = queue.pd;
        let (receive, list) = queue.take().ok_or(Fault::Local(Status::RnrRetryExceeded))?;
        scratch.receive.clear();
        scratch.receive.extend(list);
        // A failure has one status for the sender and another for the receiver.
        let buffer = self.regions.sinks(receiver_pd, scratch.receive.iter().copied());
        let fits = total(&scratch.receive) >= len.into();
        let statuses = buffer
            .ok_or((Status::RemoteOperation, Status::LocalProtection))
            .and_then(|buffer| {
                fits.then_some(buffer).ok_or((Status::RemoteInvalidRequest, Status::LocalLength))
            })
            .map(|buffer| transfer(data.chain(inline(&scratch.inline)), buffer));
        let number = peer.qp_number();
        let completion = match statuses {
            Ok(()) => Completion::success(receive, number, Opcode::Receive, len, immediate),
            Err((_, status)) => Completion::failure(receive, number, status),
        };
        self.complete_receive(peer, completion, work.flags.contains(SendFlags::SOLICITED));
        statuses.map_err(|(status, _)| Fault::Remote { status, peer, event: None })?;
        Ok((Opcode::Send, 0))
    }

    fn write(
        &mut self,
        flight: Flight<'_>,
        to: RemoteAddress,
        immediate: Option<u32>,
    ) -> Result<(Opcode, u32), Fault> {
        let Flight { work, pd, peer, len, scratch } = flight;
        let data =
            self.regions.sources(pd, scratch.local.iter().copied()).ok_or(Fault::BAD_LOCAL_KEY)?;
        let target_pd = self.admit(peer, Access::REMOTE_WRITE)?;
        let target = self.regions.remote_sink(target_pd, to, len);
        transfer(data.chain(inline(&scratch.inline)), [target.ok_or(Fault::access(peer))?]);
        let queue = self.receive_queue_of(peer);
        if immediate.is_some()
            && let Some(receive) = self.receive_queues[queue].take().map(|(receive, _)| receive)
        {
            let completion = Completion::success(
                receive,
                peer.qp_number(),
                Opcode::ReceiveWrite,
                len,
                immediate,
            );
            self.complete_receive(peer, completion, work.flags.contains(SendFlags::SOLICITED));
        }
        Ok((Opcode::Write, 0))
    }

    fn read(&self, flight: &Flight<'_>, from: RemoteAddress) -> Result<(Opcode, u32), Fault> {
        let &Flight { pd, peer, len, .. } = flight;
        let target_pd = self.admit(peer, Access::REMOTE_READ)?;
        let data = self.regions.remote_source(target_pd, from, len).ok_or(Fault::access(peer))?;
        transfer(
            [data],
            self.regions
                .sinks(pd, flight.scratch.local.iter().copied())
                .ok_or(Fault::BAD_LOCAL_KEY)?,
        );
        Ok((Opcode::Read, len))
    }

    /// The fabric's lock makes this atomic against other requests, but not against the CPU.
    fn atomic(
        &self,
        flight: &Flight<'_>,
        at: RemoteAddress,
        update: impl FnOnce(u64) -> u64,
    ) -> Result<(), Fault> {
        let &Flight { pd, peer, .. } = flight;
        let result = self
            .regions
            .sinks(pd, flight.scratch.local.iter().copied())
            .ok_or(Fault::BAD_LOCAL_KEY)?;
        let target_pd = self.admit(peer, Access::REMOTE_ATOMIC)?;
        let word = self.regions.remote_word(target_pd, at).ok_or(Fault::access(peer))?;
        let old = word.load(Relaxed);
        word.store(update(old), Relaxed);
        transfer(inline(&old.to_ne_bytes()), result);
        Ok(())
    }

    /// The protection domain in which a responder looks up keys, if it serves this kind of request.
    fn admit(&self, peer: Id, right: Access) -> Result<Id, Fault> {
        let qp = &self.qps[peer];
        match &qp.phase {
            Phase::Connected(there, _) if there.access.contains(right) => Ok(qp.attached.pd),
            _ => Err(Fault::invalid(peer)),
        }
    }
}

fn inline(bytes: &[u8]) -> impl Iterator<Item = Source<'_>> {
    iter::once(bytes.into())
}
