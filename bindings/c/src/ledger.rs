//! An endpoint's requests, from their start until their outcomes are taken, and its completion queues.
//!
//! A handle is a request's place in the table and a serial number, so a stale one is known as such.

use std::collections::VecDeque;
use std::ffi::c_void;

use byway::{Gpu, Peer, Status, Stream};
use byway_pml::{BySlot, OpId, Started};
use slab::Slab;

use crate::buffer::Description;
use crate::result::{Code, Result};

pub type Core<'a> = byway_pml::Core<'a, byway::Transports>;

pub type Outcome = byway::Result<Status>;

/// A table with room for more requests than this is freed when it falls empty.
const LARGE: usize = 1 << 16;

struct Request {
    serial: u32,
    /// What it reports if it was done at once. The peer is reported whatever the outcome.
    status: Status,
    started: Started,
    /// Its queue, and the context for its completion.
    queue: Option<(usize, *mut c_void)>,
    _kept: Option<Description>,
}

/// A request whose outcome has been taken from the engine.
pub struct Finished {
    pub handle: u64,
    pub context: *mut c_void,
    pub peer: Peer,
    pub outcome: Outcome,
}

#[derive(Default)]
struct Queue {
    /// Each request's place, and its outcome.
    finished: VecDeque<(usize, Outcome)>,
    /// The requests that have been added and not taken, finished or not.
    requests: usize,
}

pub struct Ledger {
    requests: Slab<Request>,
    last_serial: u32,
    queues: Slab<Queue>,
    /// The places of the requests whose outcomes the engine is to queue.
    queued: BySlot<usize>,
}

impl Ledger {
    /// Two endpoints that start from different serial numbers do not take each other's handles.
    pub fn new(last_serial: u32) -> Self {
        Self { requests: Slab::new(), last_serial, queues: Slab::new(), queued: BySlot::default() }
    }

    /// Gives a handle to an operation that has been started.
    #[inline]
    pub fn add(&mut self, started: Started, status: Status, kept: Option<Description>) -> u64 {
        // No handle is zero.
        self.last_serial = self.last_serial.wrapping_add(1).max(1);
        let serial = self.last_serial;
        let place =
            self.requests.insert(Request { serial, status, started, queue: None, _kept: kept });
        handle(serial, place)
    }

    #[inline]
    fn get(&mut self, handle: u64) -> Option<(usize, &mut Request)> {
        let (serial, place) = ((handle >> 32) as u32, handle as u32 as usize);
        let request = self.requests.get_mut(place).filter(|request| request.serial == serial);
        request.map(|request| (place, request))
    }

    /// Whether a request's outcome has yet to be taken.
    pub fn has(&mut self, handle: u64) -> bool {
        self.get(handle).is_some()
    }

    #[inline]
    fn find(&mut self, handle: u64) -> Result<(usize, &mut Request)> {
        self.get(handle).ok_or_else(|| {
            Code::invalid("the request's outcome has been taken, or it is not this endpoint's")
        })
    }

    #[inline]
    fn find_unqueued(&mut self, handle: u64) -> Result<(usize, &mut Request)> {
        match self.find(handle)? {
            (_, Request { queue: Some(_), .. }) => Err(Code::invalid("the request is in a queue")),
            found => Ok(found),
        }
    }

    #[inline]
    fn remove(&mut self, place: usize) -> Request {
        let request = self.requests.remove(place);
        if self.requests.capacity() > LARGE && self.requests.is_empty() {
            self.requests = Slab::new();
            self.queued.shrink_after_a_peak();
            self.queues.iter_mut().for_each(|(_, queue)| queue.finished.shrink_to_fit());
        }
        request
    }

    /// Takes a request's outcome, if it has one.
    #[inline]
    pub fn take(&mut self, core: &mut Core, handle: u64) -> Result<Option<Outcome>> {
        let (place, request) = self.find_unqueued(handle)?;
        let outcome = match request.started {
            Started::Done => Some(Ok(request.status)),
            Started::Pending(id) => core.take(id),
        };
        Ok(outcome.inspect(|_| drop(self.remove(place))))
    }

    pub fn cancel(&mut self, core: &mut Core, handle: u64) -> Result {
        if let Started::Pending(id) = self.find(handle)?.1.started {
            core.cancel(id);
        }
        Ok(())
    }

    /// Has later work on a stream wait until a request has ended.
    pub fn hold(&mut self, core: &mut Core, handle: u64, gpu: Gpu, stream: Stream) -> Result {
        match self.find(handle)?.1.started {
            Started::Pending(id) => Ok(core.hold_stream(id, gpu.into(), stream)?),
            Started::Done => Ok(()),
        }
    }

    pub fn add_queue(&mut self) -> usize {
        self.queues.insert(Queue::default())
    }

    pub fn remove_queue(&mut self, queue: usize) -> Result {
        let count = self.queues[queue].requests;
        if count > 0 {
            return Err(Code::invalid(format_args!("the queue still has {count} requests")));
        }
        self.queues.remove(queue);
        Ok(())
    }

    /// Has a request's outcome go to a queue.
    pub fn enqueue(
        &mut self,
        core: &mut Core,
        handle: u64,
        (queue, context): (usize, *mut c_void),
    ) -> Result {
        let (place, request) = self.find_unqueued(handle)?;
        request.queue = Some((queue, context));
        match (request.started, request.status) {
            (Started::Pending(id), _) => self.watch(core, id, place),
            (Started::Done, status) => {
                // Whatever ended earlier goes ahead of it.
                self.sort_outcomes(core);
                self.queues[queue].finished.push_back((place, Ok(status)));
                core.note_activity();
            }
        }
        self.queues[queue].requests += 1;
        Ok(())
    }

    fn watch(&mut self, core: &mut Core, id: OpId, place: usize) {
        self.queued.insert(id, place);
        core.queue_outcome(id);
    }

    /// Moves the outcomes that the engine has queued to their own queues.
    fn sort_outcomes(&mut self, core: &mut Core) {
        while let Some((id, outcome)) = core.next_finished() {
            let place = self.queued.take(id);
            let request = &mut self.requests[place];
            // The id is void now, so there is nothing left to cancel.
            request.started = Started::Done;
            let (queue, _) = request.queue.expect("only a request in a queue is watched");
            self.queues[queue].finished.push_back((place, outcome));
        }
    }

    /// Takes a queue's oldest completion.
    pub fn next_finished(&mut self, core: &mut Core, queue: usize) -> Option<Finished> {
        self.sort_outcomes(core);
        let (place, outcome) = self.queues[queue].finished.pop_front()?;
        self.queues[queue].requests -= 1;
        let Request { serial, status, queue, .. } = self.remove(place);
        Some(Finished {
            handle: handle(serial, place),
            context: queue?.1,
            peer: status.source,
            outcome,
        })
    }
}

fn handle(serial: u32, place: usize) -> u64 {
    u64::from(serial) << 32 | place as u64
}
