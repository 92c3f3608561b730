//! Collectives, as schedules of messages that no user receive can match.
//!
//! Every member of a group starts the same calls in the same order, so each call has a number, which is in the tags
//! of its messages. A call is one operation. Its arguments become a [`Shape`], the [schedule]s for that are run by
//! [strand]s, and a [notice] tells every member if it fails. Call 0 is the group's *introduction*, in which the
//! members learn who shares a [host](hosts).

mod agreement;
mod call;
mod collective;
mod group;
mod hosts;
mod membership;
mod notice;
mod schedule;
mod shape;
mod signature;
mod span;
mod strand;
mod tuning;

use std::collections::VecDeque;
use std::time::Instant;

use byway_btl::{Btl, Convertor, Target};
use slab::Slab;

pub use self::agreement::Agreements;
use self::call::{Call, Progress, Strands};
pub use self::collective::{Buffers, Collective, CollectiveKind, Parts};
use self::group::CALL_BITS;
pub use self::group::{Group, Rank, job_group};
use self::hosts::{Hosts, Seat};
pub use self::membership::Memberships;
use self::notice::{Fault, Notice};
use self::shape::Shape;
pub use self::strand::Lower;
use self::tuning::CALLS;
use crate::channel::Base;
use crate::gpu::Fence;
use crate::op::{Continuation, Layer, Loan, Ops};
use crate::tag::{Messages, Mode};
use crate::types::{Context, Error, OpId, Peer, Result, Violation};
use crate::wire::{Body, GARBLED};

/// The failed groups whose late messages are still looked for.
const MAX_FAILED: usize = 64;
/// Idle strands that keep more than this give it back after a lull.
const WORTH_SHRINKING: usize = 4 << 20;

/// An endpoint's collective calls, and what it remembers of its groups.
#[derive(Default)]
pub struct Collectives {
    calls: Slab<Call>,
    pub memberships: Memberships,
    /// Those of calls that have ended, so that steady traffic allocates nothing.
    #[expect(clippy::vec_box, reason = "a call takes and returns them without moving them")]
    spare: Vec<Box<Strands>>,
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
        buffers: Buffers,
        (mode, loan): (Mode, Loan),
    ) -> Result<OpId> {
        let slot = self.enter(lower, group)?;
        let fences = |shape: Shape| {
            let before = |buffer: Option<Convertor>| {
                // SAFETY: the buffers are lent.
                buffer.map_or(Ok(None), |it| unsafe { Fence::before(it) })
            };
            let fences = shape
                .is_staged
                .then(|| Ok::<_, Error>([before(buffers.input)?, before(Some(buffers.output))?]));
            Ok((fences.transpose()?, shape))
        };
        let (fences, shape) = Shape::new(group, collective, &buffers)
            .and_then(fences)
            .inspect_err(|_| self.refuse(lower, group))?;
        let (id, index) = self.add(lower.base, slot, (shape, buffers), loan);
        let call = &mut self.calls[index];
        (call.combiner, call.is_blocking) = (collective.combiner.clone(), mode == Mode::Blocking);
        self.memberships[slot].is_busy = call.is_blocking;
        let Base { gpus, ops, .. } = lower.base;
        fences.into_iter().flatten().for_each(|fence| gpus.order(ops, id, fence));
        if ops[id].is_ready() {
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
        if let Ok(id) = unsafe { self.start(lower, (group, &call), Buffers::NONE, terms) } {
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
        // The membership keeps the seats where they are until the introduction has ended.
        let buffers =
            Buffers { input: None, output: Target::from(&mut membership.seats).into_convertor() };
        let (key, shape) = (
            membership.key,
            Shape::new(group, &Collective::new(CollectiveKind::Allgather), &buffers)?,
        );
        let (id, index) = self.add(lower.base, slot, (shape, buffers), Loan::Firm);
        lower.base.ops.forget(id);
        while let Some((teller, notice)) = self.memberships.take_early(key) {
            self.heed(lower.base, lower.messages, slot, (teller, notice));
        }
        self.resume(lower, (id, index));
        Ok(slot)
    }

    /// Adds a group's next call, and gives its operation and its index.
    #[inline]
    fn add(
        &mut self,
        base: &mut Base,
        slot: usize,
        (shape, buffers): (Shape, Buffers),
        loan: Loan,
    ) -> (OpId, usize) {
        let (membership, entry) = (&mut self.memberships[slot], self.calls.vacant_entry());
        let (index, number) = (entry.key(), membership.next_call);
        let id = base.ops.start_with(
            (Peer::ANY, Convertor::EMPTY, loan),
            Some(Continuation(Layer::Coll, index)),
        );
        membership.next_call += 1;
        membership.calls.push_back((number, id));
        let (strands, progress) = (self.spare.pop().unwrap_or_default(), Progress::default());
        entry.insert(Call {
            slot,
            number,
            shape,
            buffers,
            combiner: None,
            is_blocking: false,
            strands,
            progress,
        });
        (id, index)
    }

    /// Runs the continuation of an operation that is ready.
    pub fn resume<B: Btl>(&mut self, lower: &mut Lower<B>, (id, index): (OpId, usize)) {
        let call = &mut self.calls[index];
        let membership = &mut self.memberships[call.slot];
        let ran = match lower.base.ops[id].error() {
            Some(error) => Err(error.clone()),
            None if !membership.admits(call.number) => Ok(false),
            // SAFETY: whoever started the call lends its buffers, on the terms of this operation's loan.
            None => unsafe { call.run(lower, membership, id) },
        };
        let is_over = ran.unwrap_or_else(|error| {
            self.fail_call(lower.base, lower.messages, (id, index), error);
            self.calls[index].has_drained(lower.base, id)
        });
        if is_over {
            self.end(lower.base, lower.messages, (id, index));
        }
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
        let place = membership.calls.iter().position(|it| it.1 == id);
        membership.calls.remove(place.expect("a call is listed until it ends"));
        if place == Some(0) {
            // It may be the turn of later ones now.
            let next = membership.calls.iter().take(CALLS as usize);
            next.for_each(|&(_, later)| base.ops.settle(later));
        }
        if let Some(combiner) = call.combiner.take().filter(|it| it.kernel().is_none()) {
            base.ops.drop_later(Box::new(combiner));
        }
        if self.spare.len() < CALLS as usize {
            self.spare.push(call.into_strands());
        }
        base.ops.complete(id);
        if membership.closed.is_some() {
            self.bury(base, messages, slot);
        }
    }

    /// Fails a call with [`Error::Cancelled`], and so closes its group. If it `may_cut` its messages
    /// short, their buffers are recalled.
    pub fn cancel(
        &mut self,
        base: &mut Base,
        messages: &mut Messages,
        (id, index): (OpId, usize),
        may_cut: bool,
    ) {
        self.fail_call(base, messages, (id, index), Error::Cancelled);
        may_cut.then(|| self.calls[index].abandon(base, messages));
        base.ops.settle(id);
    }

    /// Closes a group from its next call on, and tells its members.
    pub fn leave<B: Btl>(&mut self, lower: &mut Lower<B>, group: &Group) {
        if let Ok(slot) = self.enter(lower, group) {
            let from = self.memberships[slot].next_call;
            self.fail(lower.base, lower.messages, (slot, from), &Fault::OutOfStep.error());
        }
    }

    /// Fails every call that is under way on a group.
    pub fn abort(
        &mut self,
        base: &mut Base,
        messages: &mut Messages,
        group: &Group,
        error: &Error,
    ) {
        if let Some(slot) = self.memberships.find(group)
            && let Some(&(oldest, _)) = self.memberships[slot].calls.front()
        {
            self.fail(base, messages, (slot, oldest), error);
        }
    }

    #[cold]
    fn fail_call(
        &mut self,
        base: &mut Base,
        messages: &mut Messages,
        (id, index): (OpId, usize),
        error: Error,
    ) {
        let Call { slot, number, .. } = self.calls[index];
        base.ops[id].fail(error.clone());
        self.fail(base, messages, (slot, number), &error);
    }

    /// Closes a group from some call on, for a reason that has arisen here.
    #[cold]
    fn fail(
        &mut self,
        base: &mut Base,
        messages: &mut Messages,
        (slot, from): (usize, u64),
        error: &Error,
    ) {
        let membership = &self.memberships[slot];
        // The introduction stops too if no call is left to need it, as the others might never come to end it.
        let is_needless = from == 1 && membership.calls.front().is_some_and(|it| it.0 == 0);
        let from = if is_needless { 0 } else { from };
        let (notice, lasting) = Notice::of(&membership.group, (membership.key, from), error);
        self.close(base, messages, slot, notice, [error, &lasting]);
    }

    /// Takes a notice from a peer.
    pub fn hear(
        &mut self,
        base: &mut Base,
        messages: &mut Messages,
        teller: Peer,
        body: Body,
    ) -> Result<(), Violation> {
        let notice = Notice::read(body).ok_or(GARBLED)?;
        match self.memberships.with_key(notice.key) {
            Some(slot) => self.heed(base, messages, slot, (teller, notice)),
            None => self.memberships.keep_early(teller, notice),
        }
        Ok(())
    }

    fn heed(
        &mut self,
        base: &mut Base,
        messages: &mut Messages,
        slot: usize,
        (teller, notice): (Peer, Notice),
    ) {
        let error = notice.error(&mut base.channels, &self.memberships[slot].group, teller);
        self.close(base, messages, slot, notice, [&error; 2]);
    }

    /// Stops a group's calls from the notice's on, and passes the notice on, unless that has all been done. The calls
    /// under way get the first error, and those that are yet to start the second.
    fn close(
        &mut self,
        base: &mut Base,
        messages: &mut Messages,
        slot: usize,
        notice: Notice,
        [error, lasting]: [&Error; 2],
    ) {
        let membership = &mut self.memberships[slot];
        let until = membership.closed.as_ref().map_or(u64::MAX, |it| it.0);
        if until <= notice.call {
            return;
        }
        (membership.closed, membership.doubt) = (Some((notice.call, lasting.clone())), None);
        // A group that is over is no twin of the one that replaces it.
        let _ = membership.group.settle();
        notice.spread(&mut base.channels, &membership.group);
        let error = if *error == Error::Cancelled { lasting } else { error };
        for &(_, id) in membership.calls.iter().filter(|it| (notice.call..until).contains(&it.0)) {
            let index = base.ops[id].index_in(Layer::Coll).expect("a call is listed until it ends");
            base.ops[id].fail(error.clone());
            self.calls[index].stop(base, messages);
            base.ops.settle(id);
        }
        base.gpus.review_fences();
        self.bury(base, messages, slot);
    }

    /// Discards the messages of a closed group, once none of its calls is left to take any.
    fn bury(&mut self, base: &mut Base, messages: &mut Messages, slot: usize) {
        let membership = &self.memberships[slot];
        if membership.calls.is_empty() && membership.refusal().is_some() {
            self.failed.push_front(membership.key);
            self.failed.truncate(MAX_FAILED);
            self.discard_leftovers(base, messages);
        }
    }

    fn discard_leftovers(&self, base: &mut Base, messages: &mut Messages) {
        if !self.failed.is_empty() {
            messages.discard_all(base, |status, context| {
                context == Context::COLLECTIVE && self.failed.contains(&(status.tag.0 & !CALL_BITS))
            });
        }
    }

    /// When [`expire`](Self::expire) next has something to do, if nothing arrives.
    pub fn timer(&self) -> Option<Instant> {
        (!self.calls.is_empty()).then(|| self.memberships.timer())?
    }

    /// Fails the calls that have waited too long since a member was lost, and says whether it found any.
    #[inline]
    pub fn expire(&mut self, base: &mut Base, messages: &mut Messages, now: Instant) -> bool {
        if self.calls.is_empty() || base.channels.losses() == 0 {
            return false;
        }
        let memberships = self.memberships.iter_mut();
        let lost = Vec::from_iter(
            memberships.filter_map(|(slot, it)| Some((slot, it.despair(&mut base.channels, now)?))),
        );
        for (slot, (from, loss)) in &lost {
            self.fail(base, messages, (*slot, *from), loss);
        }
        !lost.is_empty()
    }

    /// The call of an operation, until that has ended.
    pub fn call(&mut self, ops: &mut Ops, id: OpId) -> Option<&mut Call> {
        Some(&mut self.calls[ops.continuation_of(id, Layer::Coll)?])
    }

    /// Whether [`shrink`](Self::shrink) is likely to free much.
    pub fn is_oversized(&self) -> bool {
        let kept = self.spare.iter().flat_map(|strands| strands.iter()).map(|it| it.size());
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
