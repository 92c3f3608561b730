//! Closing a group from some call on: because that has failed or been given up here, or at a member's [`Notice`].

use std::time::Instant;

use byway_btl::Btl;

use super::group::CALL_BITS;
use super::notice::{Fault, Notice};
use super::{Collectives, Group, Lower};
use crate::channel::Base;
use crate::op::{Layer, Ops};
use crate::tag::Messages;
use crate::types::{Context, Error, OpId, Peer, Result, Violation};
use crate::wire::{Body, GARBLED};

/// The failed groups whose late messages are still looked for.
const MAX_FAILED: usize = 64;

impl Collectives {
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
    pub(super) fn fail_call(
        &mut self,
        base: &mut Base,
        messages: &mut Messages,
        (id, index): (OpId, usize),
        error: Error,
    ) {
        let (slot, number) = (self.calls[index].slot, self.calls[index].number);
        base.ops[id].fail(error.clone());
        self.fail(base, messages, (slot, number), &error);
    }

    /// Closes a group from some call on, for a reason that has arisen here.
    #[cold]
    pub(super) fn fail(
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

    pub(super) fn heed(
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
            // A partner's notice follows the last messages that it sent before it heard.
            return self.bury(base, messages, slot);
        }
        (membership.closed, membership.doubt) = (Some((notice.call, lasting.clone())), None);
        // A group that is over is no twin of the one that replaces it.
        let _ = membership.group.settle();
        let error = if *error == Error::Cancelled { lasting } else { error };
        let stopped = membership.calls.iter().filter(|it| (notice.call..until).contains(&it.0));
        let index_of =
            |ops: &Ops, id| ops[id].index_in(Layer::Coll).expect("a call is listed until it ends");
        let partners =
            stopped.clone().flat_map(|it| self.calls[index_of(&base.ops, it.1)].partners());
        notice.spread(&mut base.channels, &membership.group, partners);
        for &(_, id) in stopped {
            base.ops[id].fail(error.clone());
            self.calls[index_of(&base.ops, id)].stop(base, messages);
            base.ops.settle(id);
        }
        base.gpus.review_fences();
        self.bury(base, messages, slot);
    }

    /// Discards the messages of a closed group, once none of its calls is left to take any.
    pub(super) fn bury(&mut self, base: &mut Base, messages: &mut Messages, slot: usize) {
        let membership = &self.memberships[slot];
        if membership.calls.is_empty() && membership.refusal().is_some() {
            self.failed.retain(|&key| key != membership.key);
            self.failed.push_front(membership.key);
            self.failed.truncate(MAX_FAILED);
            self.discard_leftovers(base, messages);
        }
    }

    pub(super) fn discard_leftovers(&self, base: &mut Base, messages: &mut Messages) {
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
}
