//! Completion queues. Polling a completion is what frees the slots that it covers.

use std::collections::VecDeque;
use std::io;

use rustix::io::Errno;

use super::state::{Id, Owner, State, require};
use super::timeline::Stamp;
use crate::signal::Signal;
use crate::{Completion, Event, Wake};

pub(super) struct CompletionQueue {
    owner: Owner,
    /// In the order in which they become ready.
    entries: VecDeque<(Completion, Frees, Stamp)>,
    depth: usize,
    overrun: bool,
    armed: Option<Wake>,
    signal: Signal,
}

/// The slots that polling a completion gives back.
#[derive(Clone, Copy)]
pub(super) enum Frees {
    Sends { qp: Id, slots: u32 },
    Receive { queue: Id },
}

impl CompletionQueue {
    pub(super) fn arm(&mut self, wake: Wake) {
        // Asking for less does not take back an earlier request for more.
        if self.armed != Some(Wake::Always) {
            self.armed = Some(wake);
        }
    }

    pub(super) fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    pub(super) fn forget_stamps(&mut self) {
        self.entries.iter_mut().for_each(|(.., stamp)| *stamp = Stamp::default());
    }

    /// Notifies the owner, if it asked to hear of this.
    pub(super) fn notify(&mut self, solicited: bool) {
        if self.armed.take_if(|wake| solicited || *wake == Wake::Always).is_some() {
            self.signal.set();
        }
    }
}

impl State {
    pub(super) fn create_cq(&mut self, owner: Owner, depth: u32, signal: Signal) -> io::Result<Id> {
        require((1..=self.limits(owner).completion_depth).contains(&depth))?;
        let id = self.new_queue(owner, depth.into())?;
        let depth = depth as usize;
        let entries = VecDeque::with_capacity(depth);
        let cq = CompletionQueue { owner, entries, depth, overrun: false, armed: None, signal };
        self.cqs.insert(id, cq);
        Ok(id)
    }

    pub(super) fn grow_cq(&mut self, id: Id, depth: u32) -> io::Result<()> {
        let added = (depth as usize).saturating_sub(self.cqs[id].depth);
        require(added > 0)?;
        self.grow_queue(id, added as u64)?;
        let cq = &mut self.cqs[id];
        cq.depth += added;
        cq.entries.reserve(cq.depth - cq.entries.len());
        Ok(())
    }

    pub(super) fn complete(
        &mut self,
        id: Id,
        completion: Completion,
        frees: Frees,
        solicited: bool,
    ) {
        let cq = &mut self.cqs[id];
        if cq.entries.len() < cq.depth {
            let stamp = self.timeline.as_ref().map_or(Stamp::default(), |timeline| match frees {
                Frees::Sends { .. } => timeline.completion,
                Frees::Receive { .. } => timeline.arrival,
            });
            let place = cq.entries.partition_point(|(.., other)| other.ready <= stamp.ready);
            cq.entries.insert(place, (completion, frees, stamp));
            cq.notify(solicited || !completion.succeeded());
        } else if !cq.overrun {
            self.overrun(id);
        }
    }

    fn overrun(&mut self, id: Id) {
        let cq = &mut self.cqs[id];
        cq.overrun = true;
        self.contexts[cq.owner.context].raise(Event::CompletionQueueOverrun);
        let uses = |cqs: [Id; 2]| cqs.contains(&id);
        let users =
            self.qps.iter().filter(|(_, qp)| uses([qp.attached.send_cq, qp.attached.receive_cq]));
        for qp in users.map(|(qp, _)| qp).collect::<Vec<_>>() {
            self.fail(qp, Some(Event::QueuePairFailed(qp.qp_number())));
        }
    }

    pub(super) fn poll(&mut self, id: Id, batch: &mut [Completion]) -> io::Result<usize> {
        let cq = &mut self.cqs[id];
        if cq.overrun {
            return Err(Errno::OVERFLOW.into());
        }
        let mut count = batch.len().min(cq.entries.len());
        if let Some(timeline) = &mut self.timeline {
            if timeline.driver != std::thread::current().id() {
                return Ok(0);
            }
            let now = *timeline.clock(cq.owner.node);
            count = count.min(cq.entries.partition_point(|(.., stamp)| stamp.ready <= now));
            timeline.poll(cq.owner.node, cq.entries.range(..count).map(|it| it.2.cost).sum());
        }
        for (slot, (completion, frees, _)) in batch.iter_mut().zip(cq.entries.drain(..count)) {
            *slot = completion;
            // A completion may outlive the queue that it came from.
            let (occupied, slots) = match frees {
                Frees::Sends { qp, slots } => {
                    (self.qps.get_mut(qp).map(|qp| &mut qp.occupied), slots)
                }
                Frees::Receive { queue } => {
                    (self.receive_queues.get_mut(queue).map(|queue| &mut queue.occupied), 1)
                }
            };
            if let Some(occupied) = occupied {
                *occupied -= slots;
            }
        }
        Ok(count)
    }
}
