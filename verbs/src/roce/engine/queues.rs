//! The queues that queue pairs share with their user: completions out, and receives in.

use std::collections::VecDeque;

use slab::Slab;

use crate::provider::ReceiveRequest;
use crate::{Completion, Event, PostError, ReceiveCapacity, Refusal, Sge, Wake};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RqId(usize);

/// Something that a completion queue's user may be asleep waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// An armed queue has a completion.
    Completion,
    /// Something has happened to the queue, or to a queue pair whose receives complete there.
    Event(Event),
}

/// A completion queue lost a completion for want of room, and is of no further use.
#[derive(Debug)]
pub struct Overrun;

struct CompletionQueue {
    completions: VecDeque<Completion>,
    depth: usize,
    armed: Option<Wake>,
    has_overrun: bool,
}

#[derive(Default)]
pub struct Completions {
    queues: Slab<CompletionQueue>,
    pub notices: VecDeque<(CqId, Notice)>,
}

impl Completions {
    pub fn create(&mut self, depth: u32) -> CqId {
        let (depth, completions) = (depth as usize, VecDeque::with_capacity(depth as usize));
        let queue = CompletionQueue { completions, depth, armed: None, has_overrun: false };
        CqId(self.queues.insert(queue))
    }

    pub fn grow(&mut self, cq: CqId, depth: u32) {
        let queue = &mut self.queues[cq.0];
        queue.depth = queue.depth.max(depth as usize);
        queue.completions.reserve(queue.depth - queue.completions.len());
    }

    pub fn destroy(&mut self, cq: CqId) {
        self.queues.remove(cq.0);
    }

    pub fn is_empty(&self, cq: CqId) -> bool {
        self.queues[cq.0].completions.is_empty()
    }

    pub fn has_overrun(&self, cq: CqId) -> bool {
        self.queues[cq.0].has_overrun
    }

    pub fn arm(&mut self, cq: CqId, wake: Wake) {
        let armed = &mut self.queues[cq.0].armed;
        *armed = armed.filter(|&armed| armed == Wake::Always).or(Some(wake));
    }

    pub fn poll(&mut self, cq: CqId, batch: &mut [Completion]) -> Result<usize, Overrun> {
        let queue = &mut self.queues[cq.0];
        if queue.has_overrun {
            return Err(Overrun);
        }
        let count = batch.len().min(queue.completions.len());
        batch.iter_mut().zip(queue.completions.drain(..count)).for_each(|(to, from)| *to = from);
        Ok(count)
    }

    #[inline(always)]
    pub fn push(&mut self, cq: CqId, completion: Completion, is_solicited: bool) {
        let queue = &mut self.queues[cq.0];
        if queue.completions.len() < queue.depth {
            queue.completions.push_back(completion);
        } else if !std::mem::replace(&mut queue.has_overrun, true) {
            self.notices.push_back((cq, Notice::Event(Event::CompletionQueueOverrun)));
        }
        let wakes = |wake| wake == Wake::Always || is_solicited || !completion.succeeded();
        if queue.armed.is_some_and(wakes) {
            self.notify(cq);
        }
    }

    /// Gives an armed queue its one notification.
    pub fn notify(&mut self, cq: CqId) {
        if self.queues[cq.0].armed.take().is_some() {
            self.notices.push_back((cq, Notice::Completion));
        }
    }

    pub fn raise(&mut self, cq: CqId, event: Event) {
        self.notices.push_back((cq, Notice::Event(event)));
    }
}

/// A receive queue allocates room for more than this only when more are posted, so that a deep
/// queue that is mostly empty stays in the cache.
const RESERVED_RECEIVES: u32 = 256;

struct ReceiveQueue {
    /// Each receive's id, and how many of `entries` are its own.
    receives: VecDeque<(u64, usize)>,
    entries: VecDeque<Sge>,
    depth: usize,
}

#[derive(Default)]
pub struct Receives(Slab<ReceiveQueue>);

impl Receives {
    pub fn create(&mut self, capacity: ReceiveCapacity) -> RqId {
        let (depth, room) =
            (capacity.depth as usize, capacity.depth.min(RESERVED_RECEIVES) as usize);
        let entries = VecDeque::with_capacity(room * capacity.entries as usize);
        RqId(self.0.insert(ReceiveQueue {
            receives: VecDeque::with_capacity(room),
            entries,
            depth,
        }))
    }

    pub fn destroy(&mut self, rq: RqId) {
        self.0.remove(rq.0);
    }

    pub fn post(&mut self, rq: RqId, requests: &[ReceiveRequest]) -> Result<(), PostError> {
        let queue = &mut self.0[rq.0];
        for (posted, request) in requests.iter().enumerate() {
            if queue.receives.len() == queue.depth {
                return Err(PostError { posted, refusal: Refusal::Full });
            }
            queue.receives.push_back((request.id(), request.entries().len()));
            request.entries().iter().for_each(|&entry| queue.entries.push_back(entry));
        }
        Ok(())
    }

    /// Takes the oldest receive. Gives its id, and puts its scatter list in `list`.
    #[inline(always)]
    pub fn take(&mut self, rq: RqId, list: &mut Vec<Sge>) -> Option<u64> {
        let queue = &mut self.0[rq.0];
        let (id, entries) = queue.receives.pop_front()?;
        list.clear();
        for _ in 0..entries {
            list.push(queue.entries.pop_front()?);
        }
        Some(id)
    }
}
