//! Operations: everything that takes time, and the one way in which it completes.
//!
//! An operation is *ready* when it [awaits](Awaits) nothing from a peer and no [`OpRef`] holds it.
//! One with no [`Continuation`] is then complete. Any other joins the ready list, from which the
//! engine hands it to the layer that started it, to be completed or made to wait again. So no layer
//! ever calls one above it. A [`Notify`] says who hears of the completion.
//!
//! A slot is left clean when it is freed, so starting an operation writes little.

mod by_slot;
mod callout;
mod loan;
mod notify;
mod operation;
mod slots;

use std::collections::VecDeque;
use std::sync::Arc;

use byway_btl::Convertor;

pub use self::by_slot::BySlot;
pub use self::callout::Callout;
pub use self::loan::{Lent, Loan};
pub use self::notify::{Deferred, Notify};
use self::operation::Ending;
pub use self::operation::{Awaits, Continuation, Layer, Operation};
use self::slots::Slots;
use crate::types::{Error, OpId, Peer, Result, Status, Violation};

/// Keeps an operation from becoming ready, until it is [released](Ops::release).
#[must_use = "an operation whose reference is lost never ends"]
#[derive(Debug)]
pub struct OpRef(OpId);

impl OpRef {
    pub fn id(&self) -> OpId {
        self.0
    }
}

/// How the start of an operation ended, unless it was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Started {
    /// The operation has succeeded already, and has no id.
    Done,
    /// The operation has an id, and its outcome must be taken or given up.
    Pending(OpId),
}

/// The table of an endpoint's operations.
#[derive(Default)]
pub struct Ops {
    slots: Slots,
    /// The operations whose continuations are due.
    ready: VecDeque<OpId>,
    /// The complete operations that asked for [`Notify::Queue`].
    finished: VecDeque<OpId>,
    deferred: Vec<Deferred>,
    /// How many pending operations have a waker.
    wakers: usize,
    activity: u64,
    failures: u64,
    callout: Arc<Callout>,
}

impl Ops {
    /// Starts an operation that depends on `peer`. The caller says what it waits for.
    #[inline(always)]
    pub fn start(&mut self, peer: Peer, buffer: Convertor, loan: Loan) -> &mut Operation {
        let operation = self.slots.occupy();
        operation.begin(peer, buffer, loan);
        operation
    }

    /// As [`start`](Self::start), with the status of an operation that moves all of its buffer.
    pub fn start_with(
        &mut self,
        (peer, buffer, loan): (Peer, Convertor, Loan),
        continuation: Option<Continuation>,
    ) -> OpId {
        let operation = self.start(peer, buffer, loan);
        operation.set_status(Status::plain(peer, buffer.remaining()));
        operation.set_continuation(continuation);
        operation.id()
    }

    /// Starts an operation that has no buffer, and depends on no peer.
    pub fn start_local(&mut self, continuation: Option<Continuation>) -> OpId {
        self.start_with((Peer::ANY, Convertor::EMPTY, Loan::Firm), continuation)
    }

    /// Starts an operation that only waits for those who hold it.
    pub fn start_wait(&mut self) -> OpId {
        self.start_local(Some(Continuation(Layer::Wait, 0)))
    }

    pub fn hold(&mut self, id: OpId) -> OpRef {
        self[id].add_reference();
        OpRef(id)
    }

    pub fn release(&mut self, OpRef(id): OpRef) {
        self[id].remove_reference();
        self.settle(id);
    }

    /// Moves an operation on, unless it still waits for something.
    #[inline]
    pub fn settle(&mut self, id: OpId) {
        let operation = &mut self[id];
        if !operation.is_ready() {
        } else if operation.continuation().is_none() {
            self.complete(id);
        } else if operation.enter_ready_list() {
            self.ready.push_back(id);
        }
    }

    #[inline(always)]
    pub fn ready_count(&self) -> usize {
        self.ready.len()
    }

    /// Whether the last operation to have become ready is this layer's.
    #[inline(never)]
    pub fn is_newest_ready_in(&self, layer: Layer) -> bool {
        self.ready.back().is_some_and(|&id| self[id].index_in(layer).is_some())
    }

    /// The operation whose continuation is due next.
    #[inline]
    pub fn next_ready(&mut self) -> Option<(OpId, Continuation)> {
        loop {
            let id = self.ready.pop_front()?;
            // One that ended while it was listed may have left its slot to another.
            if let Some(continuation) = self.slots.find(id).and_then(Operation::leave_ready_list) {
                return Some((id, continuation));
            }
        }
    }

    /// Ends an operation that is ready.
    pub fn complete(&mut self, id: OpId) {
        self.note_activity();
        match self[id].end() {
            Ending::Now => self.announce(id),
            Ending::Announced => {}
            Ending::Taken => self.slots.vacate(id),
        }
    }

    /// Completes a receive with a whole message, or as much of it as fits.
    #[inline(always)]
    pub fn deliver(&mut self, id: OpId, status: Status, bytes: &[u8]) {
        if self[id].end_with(status, bytes) {
            self.follow_delivery(id);
        }
    }

    #[inline(never)]
    fn follow_delivery(&mut self, id: OpId) {
        if self[id].is_pending() { self.hand_to_gpu(id) } else { self.announce(id) }
    }

    /// Has a receive that [keeps](Operation::keep) all of its message upload it, once nothing holds it.
    pub fn hand_to_gpu(&mut self, id: OpId) {
        let now = self.note_activity();
        self[id].stamp_arrival(now);
        self[id].set_continuation(Some(Continuation(Layer::Gpu, 0)));
        self.settle(id);
    }

    /// Gives the caller an outcome and its buffer now, and lets the protocol run on without them.
    ///
    /// # Safety
    /// No BTL and no peer may have been given the buffer's address.
    pub unsafe fn detach(&mut self, id: OpId, outcome: Result<()>) {
        self.note_activity();
        self[id].detach(outcome);
        self.announce(id);
    }

    /// An operation that a peer has named. It must be waiting for that peer.
    pub fn named_by(&mut self, peer: Peer, id: OpId) -> Result<&mut Operation, Violation> {
        let found = self.slots.find(id).filter(|it| it.is_active() && it.peer() == peer);
        found.ok_or(Violation("the name of a request that it has no part in"))
    }

    /// Counts bytes that a peer has sent or put for an operation.
    pub fn count_bytes(&mut self, peer: Peer, id: OpId, len: usize) -> Result<(), Violation> {
        self.named_by(peer, id)?.count_bytes(len)?;
        self.settle(id);
        Ok(())
    }

    /// Counts bytes that a peer says it has put. Only a buffer that it was given can have had any.
    pub fn count_written(&mut self, peer: Peer, id: OpId, len: usize) -> Result<(), Violation> {
        let is_lent = self.named_by(peer, id)?.loan() != Loan::Recallable;
        is_lent.then_some(()).ok_or(Violation("data that was not asked for"))?;
        self.count_bytes(peer, id, len)
    }

    /// Takes the reply that an operation awaits.
    pub fn hear_reply(&mut self, peer: Peer, id: OpId) -> Result<(), Violation> {
        if self.named_by(peer, id)?.awaits() != Awaits::Reply {
            return Err(Violation("an answer to no question"));
        }
        self.stop_waiting(id);
        Ok(())
    }

    /// Has an operation expect nothing more of its peer.
    pub fn stop_waiting(&mut self, id: OpId) {
        self[id].expect(Awaits::Nothing);
        self.settle(id);
    }

    /// Fails an operation, which ends once nothing holds it.
    pub fn abort(&mut self, id: OpId, error: Error) {
        self[id].fail(error);
        self.stop_waiting(id);
    }

    /// The operations that have not ended, and whose peers `wanted` picks.
    pub fn active(&self, wanted: impl Fn(Peer) -> bool) -> Vec<OpId> {
        let active = self.slots.iter().filter(|it| it.is_active() && wanted(it.peer()));
        active.map(Operation::id).collect()
    }

    /// Whether the operation's outcome has yet to be taken.
    #[inline(always)]
    pub fn exists(&mut self, id: OpId) -> bool {
        self.slots.find(id).is_some_and(|it| !it.is_taken())
    }

    /// The index of an operation's state in `layer`, if it still exists and its continuation is there.
    pub fn continuation_of(&mut self, id: OpId, layer: Layer) -> Option<usize> {
        self.slots.find(id)?.index_in(layer)
    }

    /// Whether the operation has no outcome yet.
    #[inline(always)]
    pub fn is_pending(&mut self, id: OpId) -> bool {
        self.slots.find(id).is_some_and(|it| it.is_pending())
    }

    /// Whether the operation has ended with an error, other than by being cancelled.
    pub fn has_failed(&mut self, id: OpId) -> bool {
        self.slots.find(id).is_some_and(|it| it.has_failed())
    }

    /// A count that grows whenever an operation fails, and seldom otherwise.
    #[inline(always)]
    pub fn failures(&self) -> u64 {
        self.failures
    }

    #[cold]
    pub fn note_failure(&mut self) {
        self.failures += 1;
    }

    /// The status of an operation that has succeeded, which frees it.
    #[inline(always)]
    pub fn take_success(&mut self, id: OpId) -> Option<Status> {
        self.slots.vacate_if(id, Operation::has_simply_succeeded).map(|it| it.status())
    }

    /// The outcome of an operation if it has one, which frees it.
    pub fn take(&mut self, id: OpId) -> Option<Result<Status>> {
        let operation = self.slots.find(id).filter(|it| !it.is_pending() && !it.is_taken())?;
        let outcome = operation.take_outcome();
        if !operation.is_active() {
            self.slots.vacate(id);
        }
        Some(outcome)
    }

    /// The oldest complete operation that asked for [`Notify::Queue`].
    #[inline(always)]
    pub fn first_finished(&self) -> Option<OpId> {
        self.finished.front().copied()
    }

    #[inline(always)]
    pub fn pop_finished(&mut self) {
        self.finished.pop_front();
    }

    /// A count that grows whenever anything happens that someone may be waiting for.
    #[inline(always)]
    pub fn activity(&self) -> u64 {
        self.activity
    }

    /// Raises the count of activity, and returns it. No two calls return the same number.
    #[inline(always)]
    pub fn note_activity(&mut self) -> u64 {
        self.activity += 1;
        self.activity
    }

    /// Whether [`shrink`](Self::shrink) is likely to free much.
    pub fn is_oversized(&self) -> bool {
        self.slots.is_oversized()
    }

    /// How many operations have yet to be freed, and how many wakers are kept.
    #[cfg(test)]
    pub fn leftovers(&self) -> usize {
        self.slots.occupied() + self.wakers
    }

    /// Gives back the memory of a peak.
    pub fn shrink(&mut self) {
        self.slots.shrink();
        self.ready.shrink_to_fit();
        self.finished.shrink_to_fit();
    }
}

impl std::ops::Index<OpId> for Ops {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, id: OpId) -> &Operation {
        &self.slots[id.slot()]
    }
}

impl std::ops::IndexMut<OpId> for Ops {
    #[inline(always)]
    fn index_mut(&mut self, id: OpId) -> &mut Operation {
        &mut self.slots[id.slot()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_that_ends_while_it_is_listed_is_not_taken_for_the_next_in_its_slot() {
        let mut ops = Ops::default();
        let first = ops.start_wait();
        ops.settle(first);
        ops.complete(first);
        assert!(ops.take(first).is_some());
        let second = ops.start_wait();
        ops.settle(second);
        assert_eq!(first.slot(), second.slot());
        assert_eq!(ops.next_ready().map(|it| it.0), Some(second));
        assert!(ops.next_ready().is_none());
    }
}
