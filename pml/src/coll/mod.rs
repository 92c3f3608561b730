//! Collectives, as schedules of messages that no user receive can match.
//!
//! Every member of a group starts the same calls in the same order, so each call has a number, which is in the tags
//! of its messages. A call is one operation. Its arguments become a [shape], the [schedule]s for that are run by
//! [strand]s, and a [notice] tells every member if it fails. Call 0 is the group's *introduction*, in which the
//! members learn who shares a [host](hosts).

mod agreement;
mod call;
mod closing;
mod collective;
mod group;
mod hosts;
mod membership;
mod notice;
mod repeat;
mod schedule;
mod shape;
mod signature;
mod span;
mod strand;
mod tuning;

use std::collections::VecDeque;

use byway_btl::{Btl, Target};
use slab::Slab;

pub use self::agreement::Agreements;
use self::call::Call;
pub use self::collective::{Buffers, Collective, CollectiveKind, Parts};
pub use self::group::{Group, Rank, digest, job_group};
use self::hosts::{Hosts, Seat};
pub use self::membership::Memberships;
pub use self::repeat::Repeat;
pub use self::strand::Lower;
use self::tuning::CALLS;
use crate::channel::Base;
use crate::op::{Layer, Loan, Ops};
use crate::tag::{Messages, Mode};
use crate::types::{Error, OpId, Result};

/// Idle calls that keep more than this give it back after a lull.
const WORTH_SHRINKING: usize = 4 << 20;

/// An endpoint's collective calls, and what it remembers of its groups.
#[derive(Default)]
pub struct Collectives {
    calls: Slab<Box<Call>>,
    pub memberships: Memberships,
    /// Calls that have ended, so that steady traffic allocates nothing.
    #[expect(clippy::vec_box, reason = "they come and go without being moved")]
    spare: Vec<Box<Call>>,
    /// The keys of the latest groups that failed.
    failed: VecDeque<u64>,
}

impl Collectives {
    /// Starts a call. If its arguments are refused, a call that says so takes its place.
    ///
    /// # Safety
    /// The buffers must be lent until the call has an outcome.
    #[inline]
    pub unsafe fn start<B: Btl>(
        &mut self,
        lower: &mut Lower<B>,
        (group, collective): (&Group, &Collective),
        buffers: &Buffers,
        terms: (Mode, Loan),
    ) -> Result<OpId> {
        let slot = self.enter(lower, group)?;
        // SAFETY: passed on to the caller.
        let added = unsafe { self.add(lower.base, slot, (collective, buffers), terms) };
        let (id, index) = added.inspect_err(|_| self.refuse(lower, group))?;
        if lower.base.ops[id].is_ready() {
            self.resume(lower, (id, index));
        }
        Ok(id)
    }

    /// Has the other members learn that this one will not make their next call, unless none of them does.
    #[cold]
    pub fn refuse<B: Btl>(&mut self, lower: &mut Lower<B>, group: &Group) {
        let (call, terms) =
            (Collective::new(CollectiveKind::Refused), (Mode::NonBlocking, Loan::Firm));
        // SAFETY: it has no buffer.
        if let Ok(id) = unsafe { self.start(lower, (group, &call), &Buffers::NONE, terms) } {
            lower.base.ops.forget(id);
        }
    }

    /// The slot of a group's membership, unless no call can start on it.
    #[inline]
    fn enter<B: Btl>(&mut self, lower: &mut Lower<B>, group: &Group) -> Result<usize> {
        let slot = self.memberships.find(group).map_or_else(|| self.join(lower, group), Ok)?;
        let membership = &mut self.memberships[slot];
        if let Some(error) = membership.refusal() {
            return Err(error.clone());
        }
        let (from, error) = match membership.lost_member(&mut lower.base.channels) {
            Some(loss) => (membership.next_call, loss),
            // The members could not tell which of the two goes with which of theirs.
            None if membership.is_busy => (
                membership.next_call - 1,
                Error::Misuse("two threads made collectives on one group at once"),
            ),
            None => return Ok(slot),
        };
        self.fail(lower.base, lower.messages, (slot, from), &error);
        Err(error)
    }

    /// Makes the membership of a group that is being used for the first time, and starts its introduction.
    #[cold]
    fn join<B: Btl>(&mut self, lower: &mut Lower<B>, group: &Group) -> Result<usize> {
        self.discard_leftovers(lower.base, lower.messages);
        let slot = self.memberships.add(&mut lower.base.channels, group)?;
        let own = lower.base.channels.own_peer().and_then(|own| group.rank_of(own));
        if own != Some(group.rank()) {
            let error = Error::Misuse("the member at the group's rank is not this endpoint");
            self.fail(lower.base, lower.messages, (slot, 0), &error);
            return Err(error);
        }
        let membership = &mut self.memberships[slot];
        membership.seats = vec![Seat::of(&lower.base.channels, lower.rails); group.members().len()];
        let (key, output) = (membership.key, Target::from(&mut membership.seats).into_convertor());
        let call = (&Collective::new(CollectiveKind::Allgather), &Buffers { input: None, output });
        // SAFETY: the membership keeps the seats where they are until the introduction has ended.
        let (id, index) =
            unsafe { self.add(lower.base, slot, call, (Mode::NonBlocking, Loan::Firm))? };
        lower.base.ops.forget(id);
        while let Some((teller, notice)) = self.memberships.take_early(key) {
            self.heed(lower.base, lower.messages, slot, (teller, notice));
        }
        self.resume(lower, (id, index));
        Ok(slot)
    }

    /// Adds a group's next call, and gives its operation and its index.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(always)]
    unsafe fn add(
        &mut self,
        base: &mut Base,
        slot: usize,
        what: (&Collective, &Buffers),
        terms: (Mode, Loan),
    ) -> Result<(OpId, usize)> {
        let (mut call, index) = (self.spare.pop().unwrap_or_default(), self.calls.vacant_key());
        // SAFETY: passed on to the caller.
        let id =
            unsafe { call.begin(base, (slot, &mut self.memberships[slot]), index, what, terms)? };
        self.calls.insert(call);
        Ok((id, index))
    }

    /// Runs the continuation of an operation that is ready.
    pub fn resume<B: Btl>(&mut self, lower: &mut Lower<B>, (id, index): (OpId, usize)) {
        let call = &mut self.calls[index];
        let membership = &mut self.memberships[call.slot];
        let ran = match lower.base.ops[id].error() {
            Some(error) => Err(error.clone()),
            None if !membership.admits(call.number) => Ok(false),
            // SAFETY: whoever started the call lends its buffers, on the terms of this operation's loan.
            None => unsafe { call.run(lower, membership) },
        };
        let is_over = ran.unwrap_or_else(|error| {
            self.fail_call(lower.base, lower.messages, (id, index), error);
            self.calls[index].has_drained(lower.base, id)
        });
        if is_over && self.may_end(&lower.base.ops, (id, index)) {
            self.end(lower.base, lower.messages, (id, index));
        }
    }

    /// Whether a call that has nothing left to do may have its outcome. Success waits until the members are known to
    /// agree on every earlier call. If one of them had skipped a call, this would have met the wrong one.
    #[inline]
    fn may_end(&self, ops: &Ops, (id, index): (OpId, usize)) -> bool {
        let calls = self.memberships[self.calls[index].slot].calls.iter();
        let is_checked = |&(_, earlier): &(u64, OpId)| {
            ops[earlier].index_in(Layer::Coll).is_some_and(|it| self.calls[it].is_checked())
        };
        calls.take_while(|it| it.1 != id).all(is_checked) || ops[id].error().is_some()
    }

    #[inline]
    fn end(&mut self, base: &mut Base, messages: &mut Messages, (id, index): (OpId, usize)) {
        let mut call = self.calls.remove(index);
        let (slot, membership) = (call.slot, &mut self.memberships[call.slot]);
        membership.is_busy &= !call.is_blocking;
        membership.doubt = None;
        if call.number == 0 {
            membership.hosts = Hosts::new(&std::mem::take(&mut membership.seats));
        }
        if membership.calls.pop_front_if(|oldest| oldest.1 == id).is_none() {
            membership.calls.retain(|it| it.1 != id);
        } else if !membership.calls.is_empty() {
            // It may be the turn of later ones now.
            let next = membership.calls.iter().take(CALLS as usize);
            next.for_each(|&(_, later)| base.ops.settle(later));
        }
        call.end(&mut base.ops);
        if self.spare.len() < CALLS as usize {
            self.spare.push(call);
        }
        base.ops.complete(id);
        if membership.closed.is_some() {
            self.bury(base, messages, slot);
        }
    }

    /// Whether any call is under way.
    pub fn is_busy(&self) -> bool {
        !self.calls.is_empty()
    }

    /// The call of an operation, until that has ended.
    pub fn call(&mut self, ops: &mut Ops, id: OpId) -> Option<&mut Call> {
        Some(&mut self.calls[ops.continuation_of(id, Layer::Coll)?])
    }

    /// Whether [`shrink`](Self::shrink) is likely to free much.
    pub fn is_oversized(&self) -> bool {
        let kept = self.spare.iter().map(|call| call.size());
        self.calls.is_empty() && kept.sum::<usize>() > WORTH_SHRINKING
    }

    /// Gives back the memory of a peak.
    pub fn shrink(&mut self) {
        self.spare.clear();
        self.calls.shrink_to_fit();
    }

    /// How much it keeps for operations. That is 0 once all have ended.
    #[cfg(test)]
    pub fn leftovers(&self) -> usize {
        self.calls.len()
    }
}
