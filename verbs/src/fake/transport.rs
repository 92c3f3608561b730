//! The wire: decides which posted requests can run, runs each queue pair's in order, and reports
//! them.

use std::mem;
use std::time::Instant;

use super::delivery::{Fault, Scratch};
use super::queue_pair::{Phase, QueuePair, Work};
use super::state::{Id, State};
use crate::{Completion, Link, Opcode, PortSettings, SendFlags};

/// Why a request must wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stall {
    ReceiverNotReady,
    PeerNotConnected { since: Instant },
}

/// What becomes of the packets of a queue pair's oldest request.
enum Outlook {
    Arrive(Id),
    Wait(Stall),
    Vanish,
}

impl State {
    /// Runs every request that can run.
    pub(super) fn run(&mut self) {
        let (mut active, mut scratch) = (mem::take(&mut self.active), mem::take(&mut self.scratch));
        active.retain(|&id| {
            while self.step(id, &mut scratch) {}
            !self.qps[id].queue.is_empty()
        });
        (self.active, self.scratch) = (active, scratch);
    }

    /// Hardware would run requests while their owners sleep. Here a poll does, so whoever waits on
    /// a request that can run is woken to make one.
    pub(super) fn wake_pollers(&mut self) {
        for index in 0..self.active.len() {
            let id = self.active[index];
            let outlook = self.outlook(id);
            if matches!(outlook, None | Some(Outlook::Wait(_))) {
                continue;
            }
            let qp = &self.qps[id];
            self.cqs[qp.attached.send_cq].notify(true);
            self.cqs[qp.attached.receive_cq].notify(true);
            if let Some(Outlook::Arrive(peer)) = outlook
                && let cq = &mut self.cqs[self.qps[peer].attached.receive_cq]
                && cq.is_armed()
            {
                for work in qp.queue.iter().filter(|work| work.needs_receive()) {
                    cq.notify(work.flags.contains(SendFlags::SOLICITED));
                }
            }
        }
    }

    /// `None` if the queue pair has nothing to send.
    fn outlook(&self, id: Id) -> Option<Outlook> {
        let qp = &self.qps[id];
        let (work, Phase::Connected(here, route)) = (qp.queue.front()?, &qp.phase) else {
            return None;
        };
        let peer = Id::from(route.number);
        let addressed = |port: &PortSettings| {
            route.gid.is_none_or(|gid| gid == port.gid.gid)
                && (port.link == Link::Ethernet || route.lid == port.lid)
                && port.partition_key.admits(here.port.partition_key)
        };
        let network = |qp: &QueuePair| self.nodes[qp.owner.node].model.network;
        let retry = || {
            let since = match qp.stall {
                Some(Stall::PeerNotConnected { since }) => since,
                _ => Instant::now(),
            };
            let patience = here.port.retry_interval() * u32::from(PortSettings::RETRIES + 1);
            if since.elapsed() < patience {
                Outlook::Wait(Stall::PeerNotConnected { since })
            } else {
                Outlook::Vanish
            }
        };
        Some(match self.qps.get(peer).map(|peer| &peer.phase) {
            Some(_) if network(&self.qps[peer]) != network(qp) => retry(),
            Some(Phase::Connected(there, back))
                if addressed(&there.port)
                    && back.number == id.qp_number()
                    && back.receive_psn == route.send_psn
                    && back.connection.mtu == route.connection.mtu =>
            {
                if work.needs_receive()
                    && self.receive_queues[self.receive_queue_of(peer)].is_empty()
                {
                    Outlook::Wait(Stall::ReceiverNotReady)
                } else {
                    Outlook::Arrive(peer)
                }
            }
            Some(Phase::Bound(_)) => retry(),
            _ => Outlook::Vanish,
        })
    }

    /// Runs a queue pair's oldest request, and says whether it could.
    fn step(&mut self, id: Id, scratch: &mut Scratch) -> bool {
        let peer = match self.outlook(id) {
            None => return false,
            Some(Outlook::Wait(stall)) => {
                self.note(id, stall);
                return false;
            }
            Some(Outlook::Arrive(peer)) => Some(peer),
            Some(Outlook::Vanish) => None,
        };
        let qp = &mut self.qps[id];
        let is_due = |work: &mut Work| self.timeline.as_ref().is_none_or(|it| it.is_due(work));
        let Some(work) = qp.queue.pop_front_if(is_due) else { return false };
        qp.stall = None;
        scratch.load(qp, &work);
        let outcome = self.execute(id, work, peer, scratch);
        self.conclude(id, &work, outcome);
        true
    }

    /// Counts each request's stall once.
    fn note(&mut self, id: Id, stall: Stall) {
        let qp = &mut self.qps[id];
        if qp.stall.replace(stall) != Some(stall) {
            let counters = &mut self.nodes[qp.owner.node].counters;
            match stall {
                Stall::ReceiverNotReady => counters.receiver_not_ready += 1,
                Stall::PeerNotConnected { .. } => counters.peer_not_connected += 1,
            }
        }
    }

    fn conclude(&mut self, id: Id, work: &Work, outcome: Result<(Opcode, u32), Fault>) {
        let number = id.qp_number();
        match outcome {
            Ok((opcode, len)) if work.flags.contains(SendFlags::SIGNALLED) => {
                self.complete_send(id, Completion::success(work.id, number, opcode, len, None));
            }
            Ok(_) => self.qps[id].unreported += 1,
            Err(fault) => {
                let (Fault::Local(status) | Fault::Remote { status, .. }) = fault;
                self.complete_send(id, Completion::failure(work.id, number, status));
                self.fail(id, None);
                if let Fault::Remote { peer, event, .. } = fault {
                    self.fail(peer, event);
                }
            }
        }
    }
}
