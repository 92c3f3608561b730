//! The fast path of a blocking call that is short, and has the arguments of the last.
//!
//! As a short send has no operation, neither has this unless it must wait for long. Its caller runs it and polls
//! between its steps, without leaving the engine. Until it ends or is [listed](Collectives::list), its group does not
//! count it, so a notice that comes meanwhile finds it as a call that is yet to start.

use byway_btl::Btl;

use super::call::Call;
use super::notice::Notice;
use super::{Buffers, Collective, Collectives, Group, Lower};
use crate::channel::Channels;
use crate::op::{Loan, Started};
use crate::tag::Mode;
use crate::types::{Error, OpId, Result};

/// A call that has begun, and has no operation.
#[must_use = "its messages have the caller's buffers until it ends"]
pub struct Repeat(Box<Call>);

impl Repeat {
    /// The message that it waits for, once it has been run.
    #[inline(always)]
    pub fn awaited(&self) -> Option<OpId> {
        self.0.awaited()
    }
}

impl Collectives {
    /// Begins a call as a repeat, if it is one and its group is idle. If this gives nothing, it has done nothing.
    #[inline(always)]
    pub fn repeat(
        &mut self,
        channels: &mut Channels,
        (group, collective): (&Group, &Collective),
        buffers: &Buffers,
        loan: Loan,
    ) -> Option<Repeat> {
        let slot = self.memberships.find(group)?;
        let membership = &self.memberships[slot];
        membership.is_idle(channels).then_some(())?;
        self.spare.last()?.is_repeated_by(membership.key, collective, buffers).then_some(())?;
        let mut call = self.spare.pop()?;
        call.rewind((slot, membership), buffers, loan);
        Some(Repeat(call))
    }

    /// Takes steps until one must be waited for, and says whether it has taken all.
    ///
    /// # Safety
    /// The buffers must be lent until the repeat has ended, or its operation has an outcome.
    #[inline(always)]
    pub unsafe fn run_repeat<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        Repeat(call): &mut Repeat,
    ) -> Result<bool> {
        // SAFETY: passed on to the caller.
        unsafe { call.run(lower, &mut self.memberships[call.slot]) }
    }

    /// Ends a repeat that has taken all its steps.
    #[inline(always)]
    pub fn end_repeat(&mut self, Repeat(call): Repeat) {
        self.memberships[call.slot].next_call += 1;
        self.spare.push(call);
    }

    /// Makes a repeat a call like any other, which may have failed already.
    #[inline(never)]
    pub fn list<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        Repeat(mut call): Repeat,
        failure: Option<Error>,
    ) -> Started {
        let (membership, index) = (&mut self.memberships[call.slot], self.calls.vacant_key());
        let failure = failure.or_else(|| membership.refusal().cloned());
        let id = call.list(&mut lower.base.ops, membership, index, Mode::Blocking);
        if let Some(error) = failure {
            let (notice, _) = Notice::of(&membership.group, (membership.key, call.number), &error);
            notice.spread(&mut lower.base.channels, &membership.group, call.partners());
            call.stop(lower.base, lower.messages);
            lower.base.ops[id].fail(error);
        }
        self.calls.insert(call);
        self.resume(lower, (id, index));
        Started::Pending(id)
    }
}
