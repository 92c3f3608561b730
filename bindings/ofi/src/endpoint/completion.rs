//! From the engine's finished requests to the application's queues and counters.
//!
//! What a request means to the application is kept by the request's slot, so finding it is one step.

use byway::{Error, Peer, Status};
use byway_btl::spill;
use byway_pml::RequestId;

use super::{Books, Session};
use crate::completion_queue::{Entry, Failure};
use crate::errno::{Errno, Result};
use crate::sys::*;

/// A table of operations that is longer than this is freed when it falls empty.
const LARGE: usize = 1 << 16;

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

/// What a request is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Send(Operation),
    Receive(Operation),
    /// A receive from one peer.
    ReceiveFrom(Operation),
    /// A receive into the multi-receive buffer of this key, at this address.
    Share(usize, usize),
    /// A step of the access of this key.
    Access(usize),
    /// Fetching one of this peer's keys.
    Attach(Peer),
}

#[derive(Default)]
pub struct Operations {
    by_slot: Vec<Option<(RequestId, Purpose)>>,
    count: usize,
    /// Receives from peers that have closed their endpoints. They can only be cancelled, which an
    /// MPI program may well do after the other rank has finalised.
    pub stranded: Vec<Operation>,
}

impl Operations {
    #[inline(always)]
    fn take(&mut self, id: RequestId) -> Purpose {
        self.count -= 1;
        self.by_slot[id.slot()].take().expect("a queued request is tracked").1
    }

    #[inline(always)]
    fn shrink_after_a_peak(&mut self) {
        if self.by_slot.len() > LARGE && self.count == 0 {
            self.by_slot = Vec::new();
        }
    }

    #[cold]
    fn grow(&mut self, slot: usize) -> &mut Option<(RequestId, Purpose)> {
        self.by_slot.resize(slot + 1, None);
        &mut self.by_slot[slot]
    }
}

impl Books {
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

impl Session<'_> {
    /// Notes what a request is for, to be acted on when it has finished.
    #[inline(always)]
    pub(super) fn track(&mut self, id: RequestId, purpose: Purpose) {
        let operations = &mut self.books.operations;
        operations.count += 1;
        match operations.by_slot.get_mut(id.slot()) {
            Some(slot) => *slot = Some((id, purpose)),
            None => *operations.grow(id.slot()) = Some((id, purpose)),
        }
        self.engine.queue_outcome(id);
    }

    /// Polls the engine, and reports all that has finished. While operations are under way and none
    /// has finished, it polls up to `extra_polls` more times.
    #[inline(always)]
    pub fn progress(&mut self, extra_polls: u32) {
        for _ in 0..extra_polls + 1 {
            self.engine.spin();
            if self.engine.has_finished() || self.books.operations.count == 0 {
                break;
            }
        }
        if self.books.looked_at != self.engine.activity() {
            self.books.looked_at = self.engine.activity();
            self.books.operations.shrink_after_a_peak();
            if self.books.usable & FI_REMOTE_WRITE != 0 || self.books.multi.is_holding() {
                self.look_through_unexpected();
            }
        }
        if self.books.accesses.has_retries() {
            self.retry_accesses();
        }
        loop {
            while let Some((id, status)) = self.engine.next_success() {
                match self.books.operations.take(id) {
                    Purpose::Receive(it) | Purpose::ReceiveFrom(it) => {
                        self.succeed(it.entry_for(status))
                    }
                    Purpose::Send(it) => self.succeed(it.entry()),
                    purpose => self.conclude(purpose, Ok(spill(status))),
                }
            }
            let Some((id, outcome)) = self.engine.next_finished() else { return };
            let purpose = self.books.operations.take(id);
            self.conclude(purpose, outcome);
        }
    }

    #[inline(never)]
    fn look_through_unexpected(&mut self) {
        self.report_remote_writes();
        self.serve_held_receives();
    }

    #[inline(never)]
    pub(super) fn conclude(&mut self, purpose: Purpose, outcome: byway::Result<Status>) {
        match (purpose, outcome) {
            (Purpose::ReceiveFrom(operation), Err(Error::PeerLeft(_))) => {
                self.books.operations.stranded.push(operation);
            }
            (Purpose::Receive(it) | Purpose::ReceiveFrom(it), outcome) => {
                self.report_receive(it, 0, outcome);
            }
            (Purpose::Send(it), outcome) => self.report(it.entry(), outcome.map(drop)),
            (Purpose::Share(key, address), outcome) => self.finish_share(key, address, outcome),
            (Purpose::Access(key), outcome) => self.advance_access(key, outcome.map(|_| None)),
            (Purpose::Attach(peer), outcome) => self.finish_attaching(peer, outcome.map(drop)),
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
        if let Some(counter) = self.books.counter_for(entry.flags) {
            let successes = &mut self.sinks.counters[counter].successes;
            *successes = successes.wrapping_add(1);
        }
        self.announce(entry, None);
    }

    pub(super) fn fail(&mut self, entry: Entry, failure: Failure) {
        if let Some(counter) = self.books.counter_for(entry.flags) {
            let failures = &mut self.sinks.counters[counter].failures;
            *failures = failures.wrapping_add(1);
        }
        self.announce(entry, Some(failure));
    }

    /// Queues an entry that has failed or was asked for, and counts nothing.
    #[inline(always)]
    pub(super) fn announce(&mut self, entry: Entry, failure: Option<Failure>) {
        if (failure.is_some() || entry.flags & FI_COMPLETION != 0)
            && let Some(queue) = self.books.queue_for(entry.flags)
        {
            let entry = Entry { flags: entry.flags & !FI_COMPLETION, ..entry };
            match failure {
                None => self.sinks.queues[queue].push(entry),
                Some(failure) => self.sinks.queues[queue].push_failure(entry, failure),
            }
        }
    }

    /// Cancels the send or receive that has this context, unless it has matched.
    pub fn cancel(&mut self, context: usize) -> Result<()> {
        Errno::NOENT.unless(context != 0)?;
        let Operations { by_slot, stranded, .. } = &mut self.books.operations;
        let is_it = |purpose| matches!(purpose, Purpose::Send(it) | Purpose::Receive(it) | Purpose::ReceiveFrom(it) if it.context == context);
        if let Some(&(id, _)) = by_slot.iter().flatten().find(|(_, purpose)| is_it(*purpose)) {
            self.engine.cancel(id);
        } else if let Some(position) = stranded.iter().position(|it| it.context == context) {
            let operation = stranded.swap_remove(position);
            self.fail(operation.entry(), Errno::CANCELED.into());
        } else {
            self.cancel_held_receive(context);
        }
        Ok(())
    }

    /// Takes back the sends whose completions are still owed, which closing discards. The others
    /// look complete to the application, so closing delivers them.
    pub(super) fn withdraw_sends(&mut self) {
        for &(id, purpose) in self.books.operations.by_slot.iter().rev().flatten() {
            if matches!(purpose, Purpose::Send(it) if it.flags & FI_COMPLETION != 0) {
                self.engine.cancel(id);
            }
        }
    }
}
