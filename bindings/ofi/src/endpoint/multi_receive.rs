//! Buffers that take many untagged messages, end to end.
//!
//! A message's place depends on the lengths before it. So such a buffer is *held*: it is not posted to
//! the core, and takes messages once they have arrived. The untagged receives behind it are held too,
//! to keep their order.
//! A buffer's release has an entry of its own, after those of all its messages.

use std::collections::VecDeque;

use byway::{Error, Pattern, Status};
use byway_btl::Convertor;
use slab::Slab;

use super::Entered;
use super::completion::{Operation, Purpose};
use crate::completion_queue::{Entry, Failure};
use crate::errno::Errno;
use crate::sys::*;

/// A receive that has not been posted to the core.
#[derive(Clone, Copy)]
struct Held {
    pattern: Pattern,
    /// What is left of its buffer.
    room: Convertor,
    operation: Operation,
    /// What it is for, unless it is a multi-receive buffer.
    purpose: Purpose,
    /// Its key in `shared`, if it is a multi-receive buffer.
    shared: Option<usize>,
    is_used: bool,
}

impl Held {
    fn is_directed(&self) -> bool {
        matches!(self.purpose, Purpose::ReceiveFrom(_))
    }
}

/// A multi-receive buffer that has yet to be released.
struct Shared {
    operation: Operation,
    /// The receives into it, and one more while it is held.
    users: usize,
    failure: Option<Failure>,
}

pub struct MultiReceives {
    held: VecDeque<Held>,
    /// How many of those are from one peer.
    directed: usize,
    shared: Slab<Shared>,
    /// A buffer with less room than this is released.
    pub(super) min_room: usize,
}

impl Default for MultiReceives {
    fn default() -> Self {
        Self { held: VecDeque::new(), directed: 0, shared: Slab::new(), min_room: 64 }
    }
}

impl MultiReceives {
    #[inline(always)]
    pub(super) fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    fn push(&mut self, held: Held) {
        self.directed += usize::from(held.is_directed());
        self.held.push_back(held);
    }

    fn remove(&mut self, position: usize) -> Option<Held> {
        self.held.remove(position).inspect(|it| self.directed -= usize::from(it.is_directed()))
    }
}

impl Entered<'_> {
    /// # Safety
    /// The buffer must stay writable until its completion, or its release.
    pub(super) unsafe fn hold(
        &mut self,
        pattern: Pattern,
        room: Convertor,
        (operation, purpose): (Operation, Purpose),
        is_shared: bool,
    ) {
        let multi = &mut self.state.multi;
        let shared =
            is_shared.then(|| multi.shared.insert(Shared { operation, users: 1, failure: None }));
        multi.push(Held { pattern, room, operation, purpose, shared, is_used: false });
        self.serve_held_receives();
    }

    /// Gives each held receive, oldest first, all the messages that it can take.
    pub(super) fn serve_held_receives(&mut self) {
        let mut next = 0;
        while let Some(&held) = self.state.multi.held.get(next) {
            if next == 0 && held.shared.is_none() {
                self.state.multi.remove(0);
                // SAFETY: `hold`'s caller vouched for the buffer.
                unsafe { self.post(held.pattern, held.room, held.purpose) };
                continue;
            }
            match self.core.probe(held.pattern).transpose() {
                // The message would be truncated here, and may fit the next buffer.
                Ok(Some(status)) if held.is_used && status.len > held.room.remaining() => {
                    self.stop_holding(next, None);
                }
                Ok(Some(status)) => self.fill(next, status.len),
                // No message waits, but only a probe shows a directed receive its peer's death.
                Ok(None) if self.state.multi.directed == 0 => break,
                Ok(None) | Err(Error::PeerLeft(_)) => next += 1,
                Err(cause) => {
                    let errno = Errno::of(&cause);
                    self.stop_holding(
                        next,
                        Some(Failure { errno, overflow: 0, cause: Some(cause) }),
                    );
                }
            }
        }
    }

    /// Receives the message of `len` bytes that waits for a held receive.
    fn fill(&mut self, position: usize, len: usize) {
        let multi = &mut self.state.multi;
        let held = &mut multi.held[position];
        // SAFETY: a contiguous convertor has no description to outlive.
        let (part, rest) = unsafe { (held.room.slice(0, len), held.room.slice(len, usize::MAX)) };
        (held.room, held.is_used) = (rest, true);
        let (pattern, mut purpose) = (held.pattern, held.purpose);
        if let Some(key) = held.shared {
            multi.shared[key].users += 1;
            purpose =
                Purpose::MultiReceive(key, part.address().map_or(0, <*mut u8>::expose_provenance));
        }
        let is_spent = held.shared.is_none() || rest.remaining() < multi.min_room.max(1);
        // SAFETY: `hold`'s caller vouched for the buffer, which is not released while it has users.
        unsafe { self.post(pattern, part, purpose) };
        if is_spent {
            self.stop_holding(position, None);
        }
    }

    fn stop_holding(&mut self, position: usize, failure: Option<Failure>) {
        match (self.state.multi.remove(position), failure) {
            (Some(Held { shared: Some(key), .. }), failure) => {
                self.state.multi.shared[key].failure = failure;
                self.leave(key);
            }
            (Some(held), Some(failure)) => self.fail(held.operation.entry(), failure),
            _ => {}
        }
    }

    fn leave(&mut self, key: usize) {
        let shared = &mut self.state.multi.shared;
        shared[key].users -= 1;
        if shared[key].users == 0 {
            let Shared { operation, failure, .. } = shared.remove(key);
            self.push_entry(
                Entry { flags: FI_MULTI_RECV | FI_COMPLETION, ..operation.entry() },
                failure,
            );
        }
    }

    pub(super) fn finish_multi_receive(
        &mut self,
        key: usize,
        address: usize,
        outcome: byway::Result<Status>,
    ) {
        self.report_receive(self.state.multi.shared[key].operation, address, outcome);
        self.leave(key);
    }

    pub(super) fn cancel_held_receive(&mut self, context: usize) {
        let mut held = self.state.multi.held.iter();
        if let Some(position) = held.position(|it| it.operation.context == context) {
            self.stop_holding(position, Some(Errno::CANCELED.into()));
            self.serve_held_receives();
        }
    }
}
