//! From the core's finished operations to the application's queues and counters.
//!
//! What an operation means to the application is kept in a table that its slot indexes.

use byway::{Error, Status};
use byway_btl::spill;
use byway_pml::{BySlot, OpId, Started};

use super::{EndpointState, Entered};
use crate::completion_queue::{CompletionQueue, Entry, Failure};
use crate::counter::Counter;
use crate::errno::{Errno, Result};
use crate::resources::Resources;
use crate::sys::*;

/// A domain's completion queues and counters.
#[derive(Default)]
pub struct Completions {
    pub queues: Resources<CompletionQueue>,
    pub counters: Resources<Counter>,
}

/// What the application is told of an operation.
#[derive(Clone, Copy)]
pub struct Operation {
    pub context: usize,
    /// Its completion's flags, and `FI_COMPLETION` if a success is to have an entry.
    pub flags: u64,
}

impl Operation {
    #[inline(always)]
    pub fn entry(self) -> Entry {
        Entry { context: self.context, flags: self.flags, ..Entry::default() }
    }

    /// The entry for a message that was received, or looked at.
    #[inline(always)]
    pub fn entry_for(self, status: Status) -> Entry {
        let flags = self.flags | status.data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        Entry {
            flags,
            len: status.len,
            data: status.data.unwrap_or(0),
            tag: status.tag.0,
            ..self.entry()
        }
    }
}

/// What an operation is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Send(Operation),
    Receive(Operation),
    /// A receive from one peer.
    ReceiveFrom(Operation),
    /// A receive into the multi-receive buffer of this key, at this address.
    MultiReceive(usize, usize),
    /// The access of this key, or its notice.
    Access(usize),
}

#[derive(Default)]
pub struct Operations {
    by_slot: BySlot<Purpose>,
    /// Receives from peers that have closed their endpoints. They can only be cancelled, which an
    /// MPI program may well do after the other rank has finalised.
    from_departed: Vec<Operation>,
}

impl EndpointState {
    #[inline(always)]
    fn queue_for(&self, flags: u64) -> Option<usize> {
        let is_inbound = flags & (FI_RECV | FI_MULTI_RECV | FI_REMOTE_WRITE) != 0;
        if is_inbound { self.rx.queue } else { self.tx.queue }
    }

    #[inline(always)]
    pub(super) fn counter_for(&self, flags: u64) -> Option<usize> {
        *self.counters.get((flags / FI_READ).trailing_zeros() as usize)?
    }
}

impl Entered<'_> {
    /// Notes what an operation is for, to be acted on when it has finished.
    #[inline(always)]
    pub(super) fn track(&mut self, id: OpId, purpose: Purpose) {
        self.state.operations.by_slot.insert(id, purpose);
        self.core.queue_outcome(id);
    }

    /// Polls the core, and reports all that has finished. While operations are under way and none
    /// has finished, it polls up to `extra_polls` more times.
    #[inline(always)]
    pub fn progress(&mut self, extra_polls: u32) {
        for _ in 0..extra_polls + 1 {
            self.core.spin();
            if self.core.has_finished() || self.state.operations.by_slot.is_empty() {
                break;
            }
        }
        if self.state.followed_up_at != self.core.activity() {
            self.state.followed_up_at = self.core.activity();
            self.state.operations.by_slot.shrink_after_a_peak();
            if self.state.usable & (FI_WRITE | FI_REMOTE_WRITE) != 0
                || self.state.multi.is_holding()
            {
                self.follow_up();
            }
        }
        loop {
            while let Some((id, status)) = self.core.next_success() {
                match self.state.operations.by_slot.take(id) {
                    Purpose::Receive(it) | Purpose::ReceiveFrom(it) => {
                        self.succeed(it.entry_for(status))
                    }
                    Purpose::Send(it) => self.succeed(it.entry()),
                    purpose => self.conclude(purpose, Ok(spill(status))),
                }
            }
            let Some((id, outcome)) = self.core.next_finished() else { return };
            let purpose = self.state.operations.by_slot.take(id);
            self.conclude(purpose, outcome);
        }
    }

    /// Does the work that waits for activity, and not for an operation.
    #[inline(never)]
    fn follow_up(&mut self) {
        self.retry_notices();
        self.report_remote_writes();
        self.serve_held_receives();
    }

    #[inline(never)]
    pub(super) fn conclude(&mut self, purpose: Purpose, outcome: byway::Result<Status>) {
        match (purpose, outcome) {
            (Purpose::ReceiveFrom(operation), Err(Error::PeerLeft(_))) => {
                self.state.operations.from_departed.push(operation);
            }
            (Purpose::Receive(it) | Purpose::ReceiveFrom(it), outcome) => {
                self.report_receive(it, 0, outcome);
            }
            (Purpose::Send(it), outcome) => self.report(it.entry(), outcome.map(drop)),
            (Purpose::MultiReceive(key, address), outcome) => {
                self.finish_multi_receive(key, address, outcome)
            }
            (Purpose::Access(key), outcome) => {
                self.advance_access(key, outcome.map(|_| Started::Done))
            }
        }
    }

    pub(super) fn report_receive(
        &mut self,
        operation: Operation,
        buffer: usize,
        outcome: byway::Result<Status>,
    ) {
        match outcome {
            Ok(status) => self.succeed(Entry { buffer, ..operation.entry_for(status) }),
            Err(cause @ Error::Truncated { status, capacity }) => {
                let entry = Entry { buffer, len: capacity, ..operation.entry_for(status) };
                let overflow = status.len - capacity;
                self.fail(entry, Failure { errno: Errno::TRUNC, overflow, cause: Some(cause) });
            }
            Err(cause) => self.report(operation.entry(), Err(cause)),
        }
    }

    pub(super) fn report(&mut self, entry: Entry, outcome: byway::Result<()>) {
        let Err(cause) = outcome else { return self.succeed(entry) };
        if cause != Error::Cancelled {
            // An MPI prints little more than the number.
            tracing::warn!("an operation failed: {cause}");
        }
        self.fail(entry, Failure { errno: Errno::of(&cause), overflow: 0, cause: Some(cause) });
    }

    #[inline(always)]
    pub(super) fn succeed(&mut self, entry: Entry) {
        if let Some(counter) = self.state.counter_for(entry.flags) {
            self.completions.counters[counter].add_successes(1);
        }
        self.push_entry(entry, None);
    }

    pub(super) fn fail(&mut self, entry: Entry, failure: Failure) {
        if let Some(counter) = self.state.counter_for(entry.flags) {
            self.completions.counters[counter].add_failures(1);
        }
        self.push_entry(entry, Some(failure));
    }

    /// Queues an entry that has failed or was asked for, and counts nothing.
    #[inline(always)]
    pub(super) fn push_entry(&mut self, entry: Entry, failure: Option<Failure>) {
        if (failure.is_some() || entry.flags & FI_COMPLETION != 0)
            && let Some(queue) = self.state.queue_for(entry.flags)
        {
            let entry = Entry { flags: entry.flags & !FI_COMPLETION, ..entry };
            match failure {
                None => self.completions.queues[queue].push(entry),
                Some(failure) => self.completions.queues[queue].push_failure(entry, failure),
            }
        }
    }

    /// Cancels the send or receive that has this context, unless it has matched.
    pub fn cancel(&mut self, context: usize) -> Result<()> {
        Errno::NOENT.unless(context != 0)?;
        let Operations { by_slot, from_departed, .. } = &mut self.state.operations;
        let is_it = |purpose| matches!(purpose, Purpose::Send(it) | Purpose::Receive(it) | Purpose::ReceiveFrom(it) if it.context == context);
        if let Some(&(id, _)) = by_slot.iter().find(|(_, purpose)| is_it(*purpose)) {
            self.core.cancel(id);
        } else if let Some(position) = from_departed.iter().position(|it| it.context == context) {
            let operation = from_departed.swap_remove(position);
            self.fail(operation.entry(), Errno::CANCELED.into());
        } else {
            self.cancel_held_receive(context);
        }
        Ok(())
    }

    /// Cancels the sends that are yet to have an entry, since closing discards those. The others look
    /// complete to the application, so closing delivers them.
    pub(super) fn withdraw_sends(&mut self) {
        for &(id, purpose) in self.state.operations.by_slot.iter().rev() {
            if matches!(purpose, Purpose::Send(it) if it.flags & FI_COMPLETION != 0) {
                self.core.cancel(id);
            }
        }
    }
}
