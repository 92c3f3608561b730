//! Polling and sleeping. All links share one completion queue, so an idle one costs nothing.
//!
//! Completions that must be taken from the device while there is no sink wait in a backlog, which
//! the next poll handles first.

use std::mem;
use std::time::{Duration, Instant};

use byway_verbs::{Completion, Provider, Wake};

use super::connection::State;
use super::receive_queue::{Arrival, is_receive};
use super::send_queue::Sequel;
use super::{Verbs, frame};
use crate::{Armed, Btl, Error, Link, Sink};

/// The most completions that one poll takes from the device.
pub(super) const BATCH: usize = 16;
/// How often a poll looks for asynchronous events, which takes a system call.
const EVENT_INTERVAL: Duration = Duration::from_millis(100);
const NOT_A_FRAME: &str = "a message that is not a frame";

impl<P: Provider> Verbs<P> {
    #[inline(never)]
    pub(super) fn progress(&mut self, now: Instant, sink: &mut impl Sink) {
        if self.due.len() | self.backlog.len() != 0 {
            self.catch_up(sink);
        }
        let count = self.fetch();
        // Where latency matters a frame comes alone, and then no loop need keep its state.
        if count == 1
            && let Some(arrival) = Arrival::of(&self.batch[0])
        {
            self.deliver(arrival, sink);
        } else if count > 0 {
            self.handle_batch(count, sink);
        } else if now >= self.next_check {
            return self.tend(now, sink);
        }
        if self.receives.is_low() || self.due.len() | self.failures.len() != 0 {
            self.tend(now, sink);
        }
    }

    #[inline(never)]
    fn catch_up(&mut self, sink: &mut impl Sink) {
        self.push();
        if !self.backlog.is_empty() {
            self.handle_backlog(sink);
        }
    }

    #[inline(never)]
    fn handle_batch(&mut self, count: usize, sink: &mut impl Sink) {
        for index in 0..count {
            match Arrival::of(&self.batch[index]) {
                Some(arrival) => self.deliver(arrival, sink),
                None => self.handle(self.batch[index], sink),
            }
        }
    }

    /// What most polls need not do. Traffic brings a poll here every few messages.
    #[inline(never)]
    fn tend(&mut self, now: Instant, sink: &mut impl Sink) {
        self.replenish();
        if now >= self.next_check {
            self.next_check = now + EVENT_INTERVAL;
            self.read_events();
            self.expire_probes(now);
        }
        if !self.failures.is_empty() {
            self.report_failures(sink);
        }
    }

    /// Fills the front of the batch, and says how much of it.
    #[inline(always)]
    fn fetch(&mut self) -> usize {
        self.completions.poll(&mut self.batch).unwrap_or_else(|error| {
            self.fail_device(error.into());
            0
        })
    }

    /// Moves every completion to the backlog. It ends, since nothing is posted meanwhile.
    pub(super) fn drain_completions(&mut self) {
        while let count @ 1.. = self.fetch() {
            self.backlog.extend_from_slice(&self.batch[..count]);
        }
    }

    #[inline(never)]
    pub(super) fn handle_backlog(&mut self, sink: &mut impl Sink) {
        let mut backlog = mem::take(&mut self.backlog);
        for chunk in backlog.chunks(BATCH) {
            self.batch[..chunk.len()].copy_from_slice(chunk);
            self.handle_batch(chunk.len(), sink);
        }
        backlog.clear();
        self.backlog = backlog;
        self.replenish();
    }

    /// Takes back the slots and credits that have come free, so that a sender that finds no room
    /// need not leave for a poll. Whatever a sink must hear of goes to the backlog.
    pub(super) fn reap(&mut self) {
        if !self.backlog.is_empty() {
            return;
        }
        let count = self.fetch();
        self.has_reaped |= count > 0;
        for index in 0..count {
            if !self.absorb(index) {
                self.backlog.extend_from_slice(&self.batch[index..count]);
                break;
            }
        }
        if self.receives.is_low() {
            self.refill();
        }
    }

    /// Handles a completion of the batch if all that it does is make room.
    fn absorb(&mut self, index: usize) -> bool {
        let completion = &self.batch[index];
        let Some((_, connection)) = self.numbers.find(&mut self.links, completion.qp()) else {
            return false;
        };
        if !completion.succeeded() || connection.state != State::Up {
            return false;
        }
        if let Some(Arrival { buffer, len: 0, credits, .. }) = Arrival::of(completion) {
            let is_valid = connection.credits.receive(credits, true).is_ok();
            if is_valid {
                self.receives.complete(buffer, 0);
            }
            return is_valid;
        }
        let is_bare = !is_receive(completion) && !connection.queue.has_sequels();
        if is_bare {
            connection.queue.retire(&mut self.supplies, completion.id());
        }
        is_bare
    }

    /// Makes good the receive buffers that were used, and then the credits.
    #[inline]
    fn replenish(&mut self) {
        if self.receives.is_low() {
            self.refill();
        }
        self.push();
    }

    #[inline(never)]
    pub(super) fn refill(&mut self) {
        if let Err(error) = self.receives.refill() {
            self.fail_device(self.fault(format_args!("cannot post receives: {error}")));
        }
    }

    /// Passes on the fragments of a frame.
    #[inline(always)]
    fn deliver(&mut self, arrival: Arrival, sink: &mut impl Sink) {
        let frame = self.receives.complete(arrival.buffer, arrival.len);
        let Some((link, connection)) = self.numbers.find(&mut self.links, arrival.qp) else {
            return;
        };
        if connection.state == State::Down {
            return;
        }
        let Some(frame) = frame else { return self.reject(link, NOT_A_FRAME) };
        if frame.is_empty() {
            std::hint::cold_path();
            let taken = connection.credits.receive(arrival.credits, true);
            return taken.unwrap_or_else(|fault| self.reject(link, fault));
        }
        if let Err(fault) = connection.credits.receive(arrival.credits, false) {
            return self.reject(link, fault);
        }
        if connection.credits.is_update_due() {
            connection.make_due(link, &mut self.due);
        }
        let peer = connection.peer;
        let read = frame::read(
            frame,
            #[inline(always)]
            |header, payload| _ = sink.fragment(peer, header, payload),
        );
        if let Err(fault) = read {
            self.reject(link, fault);
        }
    }

    /// Fails a link over what its peer sent.
    #[cold]
    fn reject(&mut self, link: Link, fault: &'static str) {
        self.fail(link, Error::Malformed(fault));
        // Whatever follows would arrive with a gap before it.
        self.links[link.0 as usize].state = State::Down;
    }

    /// Handles any completion but that of a frame.
    #[inline(never)]
    fn handle(&mut self, completion: Completion, sink: &mut impl Sink) {
        self.receives.discard(&completion);
        let Some((link, connection)) = self.numbers.find(&mut self.links, completion.qp()) else {
            return;
        };
        match connection.state {
            State::Down => {}
            _ if !completion.succeeded() => self.fail_request(link, &completion),
            _ if is_receive(&completion) => self.reject(link, NOT_A_FRAME),
            _ => self.retire(link, completion.id(), sink),
        }
    }

    /// Finishes a link's requests up to `number`.
    fn retire(&mut self, link: Link, number: u64, sink: &mut impl Sink) {
        let connection = &mut self.links[link.0 as usize];
        connection.queue.retire(&mut self.supplies, number);
        let (peer, pool) = (connection.peer, &mut self.supplies.pool);
        while let Some((number, sequel)) = connection.queue.next_sequel() {
            match sequel {
                Sequel::Free(_) => {}
                Sequel::Put(token) | Sequel::Get(token) => sink.completed(peer, token, 0),
                Sequel::BouncedGet(token, buffer, mut target) => {
                    // SAFETY: the read is over, and its target stays writable until it is reported.
                    unsafe { target.unpack(pool.bytes(buffer)) };
                    sink.completed(peer, token, 0);
                }
                Sequel::Atomic(token, buffer) => {
                    // SAFETY: the atomic is over.
                    let old = unsafe { pool.bytes(buffer) }.first_chunk();
                    let old = u64::from_ne_bytes(*old.expect("a buffer holds a word"));
                    sink.completed(peer, token, old);
                }
                Sequel::Flush(token) => {
                    connection.last_flush = number;
                    sink.completed(peer, token, 0);
                }
                Sequel::Probe if connection.state == State::Probing => {
                    connection.state = State::Up;
                    self.probes.retain(|&(probed, _)| probed != link);
                    sink.link_up(peer, link);
                }
                Sequel::Probe => {}
            }
            if let Some(buffer) = sequel.buffer() {
                pool.give_back(buffer);
            }
        }
    }

    pub(super) fn prepare_to_sleep(&mut self) -> Armed {
        self.push_due();
        self.alarm.clear();
        self.read_events();
        let queue = &mut self.completions;
        if let Err(error) = queue.acknowledge().and_then(|_| queue.arm(Wake::Always)) {
            self.fail_device(error.into());
        }
        // A completion from before the queue was armed notifies no one.
        if self.backlog.is_empty() {
            let count = self.fetch();
            self.backlog.extend_from_slice(&self.batch[..count]);
        }
        if mem::take(&mut self.has_reaped) || !self.backlog.is_empty() || !self.failures.is_empty()
        {
            return Armed::Busy;
        }
        // Probes are in order of their deadlines, which a poll looks at only when it checks events.
        Armed::Until(self.probes.first().map(|&(_, deadline)| deadline.max(self.next_check)))
    }
}
