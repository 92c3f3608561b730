//! Queue pairs: their states, their send queues, and flushing.
//!
//! A failed queue pair's queues are always empty, since whatever is posted is flushed at once.

use std::collections::VecDeque;
use std::io;
use std::mem;

use rustix::io::Errno;

use super::completion_queue::Frees;
use super::receive_queue::ReceiveQueue;
use super::state::{Id, Owner, State, require};
use super::transport::Stall;
use crate::provider::{Action, ReceiveRequest, Route, SendRequest};
use crate::{
    Access, Completion, Event, Link, PortSettings, PostError, ReceiveCapacity, Refusal,
    SendCapacity, SendFlags, Sge, Status,
};

/// What a queue pair was made from.
#[derive(Clone, Copy)]
pub(super) struct Attachments {
    pub(super) pd: Id,
    pub(super) send_cq: Id,
    pub(super) receive_cq: Id,
    pub(super) shared: Option<Id>,
}

/// Where a queue pair is in its life.
pub(super) enum Phase {
    Reset,
    Bound(End),
    Connected(End, Route),
    Failed,
}

/// What a queue pair was bound to.
#[derive(Clone)]
pub(super) struct End {
    pub(super) port: PortSettings,
    pub(super) access: Access,
}

/// A posted request that has yet to run.
#[derive(Clone, Copy)]
pub(super) struct Work {
    pub(super) id: u64,
    pub(super) flags: SendFlags,
    pub(super) action: Action,
    pub(super) entries: usize,
    pub(super) inline: usize,
    /// Its bytes, inline or not.
    pub(super) len: u64,
    /// The virtual time of its doorbell.
    pub(super) posted: f64,
}

impl Work {
    pub(super) fn needs_receive(&self) -> bool {
        matches!(self.action, Action::Send { .. } | Action::Write { immediate: Some(_), .. })
    }
}

pub(super) fn total(list: &[Sge]) -> u64 {
    list.iter().map(|entry| u64::from(entry.len())).sum()
}

pub(super) struct QueuePair {
    pub(super) owner: Owner,
    pub(super) attached: Attachments,
    pub(super) phase: Phase,
    depth: u32,
    /// Send-queue slots in use.
    pub(super) occupied: u32,
    /// Requests that have run unsignalled since the last completion.
    pub(super) unreported: u32,
    pub(super) queue: VecDeque<Work>,
    /// The queued requests' lists and inline data, end to end.
    pub(super) entries: VecDeque<Sge>,
    pub(super) inline: VecDeque<u8>,
    /// Why the oldest request could not run when it was last tried.
    pub(super) stall: Option<Stall>,
}

impl QueuePair {
    pub(super) fn bind(&mut self, port: &PortSettings, access: Access) -> io::Result<()> {
        require(matches!(self.phase, Phase::Reset))?;
        self.phase = Phase::Bound(End { port: port.clone(), access });
        Ok(())
    }

    fn enqueue(&mut self, request: &SendRequest) {
        let before = self.inline.len();
        request.inline().into_iter().flatten().for_each(|piece| self.inline.extend(piece));
        self.entries.extend(request.entries());
        let inline = self.inline.len() - before;
        self.queue.push_back(Work {
            id: request.id(),
            flags: request.flags(),
            action: request.action(),
            entries: request.entries().len(),
            inline,
            len: total(request.entries()) + inline as u64,
            posted: 0.0,
        });
        self.occupied += 1;
    }
}

impl State {
    pub(super) fn create_qp(
        &mut self,
        owner: Owner,
        attached: Attachments,
        send: SendCapacity,
        receive: ReceiveCapacity,
    ) -> io::Result<Id> {
        let limits = self.limits(owner);
        let entries = send.entries.max(receive.entries);
        require(send.depth.max(receive.depth) <= limits.queue_depth)?;
        require(entries <= limits.send_entries && send.inline <= limits.inline)?;
        let existing = self.qps.iter().filter(|(_, qp)| qp.owner.node == owner.node).count();
        if existing >= limits.queue_pairs as usize {
            return Err(Errno::NOMEM.into());
        }
        let id = self.new_queue(owner, u64::from(send.depth) + u64::from(receive.depth))?;
        let depth = send.depth as usize;
        let qp = QueuePair {
            owner,
            attached,
            phase: Phase::Reset,
            depth: send.depth,
            occupied: 0,
            unreported: 0,
            queue: VecDeque::with_capacity(depth),
            entries: VecDeque::with_capacity(depth * send.entries as usize),
            inline: VecDeque::with_capacity(depth * send.inline as usize),
            stall: None,
        };
        self.qps.insert(id, qp);
        self.receive_queues.insert(id, ReceiveQueue::new(attached.pd, receive));
        self.scratch.make_room(entries, send.inline);
        self.active.reserve(self.qps.iter().count());
        Ok(id)
    }

    pub(super) fn connect(&mut self, id: Id, route: &Route) -> io::Result<()> {
        let qp = &mut self.qps[id];
        let Phase::Bound(end) = &qp.phase else { return Err(Errno::INVAL.into()) };
        let info = &self.nodes[qp.owner.node].model.info;
        let port =
            info.ports.iter().find(|port| port.number == end.port.number).ok_or(Errno::INVAL)?;
        require(route.gid.is_some() || (port.link == Link::InfiniBand && !port.grh_required))?;
        require(route.connection.mtu <= port.mtu)?;
        require(route.connection.initiator_reads <= info.limits.initiator_reads)?;
        require(route.connection.responder_reads <= info.limits.responder_reads)?;
        qp.phase = Phase::Connected(end.clone(), *route);
        Ok(())
    }

    pub(super) fn post_send(&mut self, id: Id, requests: &[SendRequest]) -> Result<(), PostError> {
        let qp = &mut self.qps[id];
        let posted = requests.len().min((qp.depth - qp.occupied) as usize);
        let counters = &mut self.nodes[qp.owner.node].counters;
        counters.doorbells += u64::from(posted > 0);
        for request in &requests[..posted] {
            qp.enqueue(request);
            counters.work_requests += 1;
            counters.inline += u64::from(request.inline().is_some());
            counters.signalled += u64::from(request.flags().contains(SendFlags::SIGNALLED));
        }
        if let Some(timeline) = &mut self.timeline {
            let new = qp.queue.len() - posted..;
            let rung = timeline.post(qp.owner.node, qp.queue.range(new.clone()));
            qp.queue.range_mut(new).for_each(|work| work.posted = rung);
        }
        if !self.active.contains(&id) {
            self.active.push(id);
        }
        self.flush_if_failed(id);
        if posted < requests.len() {
            Err(PostError { posted, refusal: Refusal::Full })
        } else {
            Ok(())
        }
    }

    pub(super) fn post_receive(
        &mut self,
        id: Id,
        requests: &[ReceiveRequest],
    ) -> Result<(), PostError> {
        let posted = self.receive_queues[id].post(requests);
        self.flush_if_failed(id);
        posted
    }

    /// Reports a send-queue request, and with it the unsignalled ones before it.
    pub(super) fn complete_send(&mut self, id: Id, completion: Completion) {
        let qp = &mut self.qps[id];
        let frees = Frees::Sends { qp: id, slots: mem::take(&mut qp.unreported) + 1 };
        let cq = qp.attached.send_cq;
        self.complete(cq, completion, frees, false);
    }

    pub(super) fn complete_receive(&mut self, id: Id, completion: Completion, solicited: bool) {
        let frees = Frees::Receive { queue: self.receive_queue_of(id) };
        self.complete(self.qps[id].attached.receive_cq, completion, frees, solicited);
    }

    pub(super) fn receive_queue_of(&self, id: Id) -> Id {
        self.qps[id].attached.shared.unwrap_or(id)
    }

    /// Moves a queue pair to the error state, unless it is there already.
    pub(super) fn fail(&mut self, id: Id, event: Option<Event>) {
        let qp = &mut self.qps[id];
        if matches!(mem::replace(&mut qp.phase, Phase::Failed), Phase::Failed) {
            return;
        }
        let last_receive = qp.attached.shared.map(|_| Event::LastReceiveTaken(id.qp_number()));
        for event in event.into_iter().chain(last_receive) {
            self.contexts[qp.owner.context].raise(event);
        }
        self.flush_if_failed(id);
    }

    fn flush_if_failed(&mut self, id: Id) {
        let qp = &mut self.qps[id];
        if !matches!(qp.phase, Phase::Failed) {
            return;
        }
        qp.entries.clear();
        qp.inline.clear();
        let flushed = |request| Completion::failure(request, id.qp_number(), Status::Flushed);
        while let Some(work) = self.qps[id].queue.pop_front() {
            self.complete_send(id, flushed(work.id));
        }
        while let Some(request) = self.receive_queues[id].take().map(|(request, _)| request) {
            self.complete_receive(id, flushed(request), false);
        }
    }
}
