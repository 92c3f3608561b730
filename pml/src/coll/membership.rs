//! What an engine keeps for each group that it has used.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use slab::Slab;

use super::group::{Generations, Group, Rank, digest, loss_of};
use super::hosts::{Hosts, Seat};
use super::notice::Notice;
use super::tuning::CALLS;
use crate::channel::Channels;
use crate::types::{Error, OpId, Peer, Result};

/// How long a call may wait once any member is known to be lost. That member may have done its
/// part, but the one awaited may also have heard of the loss, and never call.
const GRACE: Duration = Duration::from_millis(500);
/// The notices that are kept for groups which have not been used here yet.
const MAX_EARLY: usize = 4096;

/// This endpoint's part in a group.
pub struct Membership {
    pub group: Group,
    pub key: u64,
    pub hosts: Hosts,
    /// The buffer of the introduction, which is call 0, until that is over.
    pub seats: Vec<Seat>,
    /// The calls that have not ended, by their numbers, oldest first.
    pub calls: VecDeque<(u64, OpId)>,
    pub next_call: u64,
    /// A thread is in a blocking call.
    pub is_busy: bool,
    /// The first call that has failed, and what it and every later one gives.
    pub closed: Option<(u64, Error)>,
    /// The engine's count of lost peers when none of them was last found to be a member.
    losses_seen: u64,
    /// When its calls stop hoping to do without a lost member, unless they get further first.
    pub doubt: Option<Instant>,
}

impl Membership {
    /// Why no more calls can start, if that is so. A member that is ahead may have closed the group from a later one.
    #[inline]
    pub fn refusal(&self) -> Option<&Error> {
        self.closed.as_ref().filter(|(from, _)| *from <= self.next_call).map(|(_, error)| error)
    }

    /// Whether it has no call under way, and nothing has happened that could fail the next.
    #[inline(always)]
    pub fn is_idle(&self, channels: &Channels) -> bool {
        self.calls.is_empty() && self.closed.is_none() && self.losses_seen == channels.losses()
    }

    /// Whether it is a call's turn. None goes before the introduction is over.
    #[inline]
    pub fn admits(&self, call: u64) -> bool {
        let oldest = self.calls.front().map_or(call, |it| it.0);
        call == oldest || (oldest > 0 && call < oldest + CALLS)
    }

    /// How some member was lost, if any was.
    #[inline]
    pub fn lost_member(&mut self, channels: &mut Channels) -> Option<Error> {
        if self.losses_seen == channels.losses() {
            return None;
        }
        let loss = self.group.members().iter().find_map(|&peer| loss_of(channels, peer));
        if loss.is_none() {
            self.losses_seen = channels.losses();
        }
        loss
    }

    /// The oldest call and the loss of a member, once the calls have waited long enough to do without it.
    pub fn despair(&mut self, channels: &mut Channels, now: Instant) -> Option<(u64, Error)> {
        let &(oldest, _) = self
            .calls
            .front()
            .filter(|it| self.closed.as_ref().is_none_or(|from| it.0 < from.0))?;
        let loss = self.lost_member(channels);
        self.doubt = loss.as_ref().map(|_| self.doubt.unwrap_or(now + GRACE));
        self.doubt.take_if(|&mut at| at <= now).and(loss).map(|loss| (oldest, loss))
    }
}

/// An endpoint's memberships, and the keys of its groups.
#[derive(Default)]
pub struct Memberships {
    all: Slab<Membership>,
    by_key: HashMap<u64, usize>,
    /// How many were left when those of dropped groups were last removed.
    kept: usize,
    generations: Generations,
    early: VecDeque<(Peer, Notice)>,
}

/// Who the members are, in terms that every endpoint shares.
fn identities(channels: &mut Channels, members: &[Peer]) -> Result<Vec<u64>> {
    members.iter().map(|&peer| Ok(zerocopy::transmute!(channels.incarnation_of(peer)?))).collect()
}

/// What the groups that have one id and the same members have in common.
fn name_of(channels: &mut Channels, group: &Group) -> Result<u64> {
    let id = group.id().map_or(u64::MAX, u64::from);
    Ok(digest(identities(channels, group.members())?.into_iter().chain([id])))
}

impl Memberships {
    #[inline]
    pub fn find(&self, group: &Group) -> Option<usize> {
        let &slot = group.slot().get()?;
        self.all.get(slot).is_some_and(|it| it.group.is(group)).then_some(slot)
    }

    pub fn with_key(&self, key: u64) -> Option<usize> {
        self.by_key.get(&key).copied()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (usize, &mut Membership)> {
        self.all.iter_mut()
    }

    pub fn timer(&self) -> Option<Instant> {
        self.all.iter().filter_map(|(_, it)| it.doubt).min()
    }

    /// Adds the membership of a group that is being used for the first time.
    pub fn add(&mut self, channels: &mut Channels, group: &Group) -> Result<usize> {
        // No other endpoint knows this peer, so this refuses another's group.
        channels.incarnation_of(group.peer(group.rank())?)?;
        let key = self.key_of(channels, group)?;
        if self.all.len() > 2 * self.kept {
            self.all.retain(|_, it| !it.calls.is_empty() || !it.group.is_last());
            self.by_key.retain(|_, &mut slot| self.all.contains(slot));
            self.kept = self.all.len();
        }
        let (hosts, seats, calls, next_call, is_busy, closed, losses_seen, doubt) =
            Default::default();
        let slot = self.all.insert(Membership {
            group: group.clone(),
            key,
            hosts,
            seats,
            calls,
            next_call,
            is_busy,
            closed,
            losses_seen,
            doubt,
        });
        self.by_key.insert(key, slot);
        Ok(*group.slot().get_or_init(|| slot))
    }

    /// A group's key, which is fixed now if it was not yet.
    pub fn key_of(&mut self, channels: &mut Channels, group: &Group) -> Result<u64> {
        if let Some(key) = group.key() {
            return Ok(key);
        }
        let name = name_of(channels, group)?;
        Ok(group.key_or(|| self.generations.take_key(name)))
    }

    /// Some members of a group, under a key that is made of the parent's and of their ranks.
    pub fn subgroup(
        &mut self,
        channels: &mut Channels,
        parent: &Group,
        ranks: &[Rank],
    ) -> Result<Group> {
        let selected = parent.select(ranks)?;
        let key = match parent.key() {
            Some(key) => key,
            // This must not count as a use of the parent, since the members that are not listed know nothing of it.
            None => self.generations.next_key(name_of(channels, parent)?),
        };
        let name = digest([key].into_iter().chain(ranks.iter().map(|rank| rank.0.into())));
        // An unused group may stand for the same key as the next with its id, so their counts must outlive them.
        let key = match parent.id() {
            Some(_) => self.generations.take_key(name),
            None => parent.subgroups().take_key(name),
        };
        Group::keyed(selected, key, false)
    }

    /// Some members of a group, under a key that is made of these words.
    pub fn derive(
        channels: &mut Channels,
        parent: &Group,
        ranks: &[Rank],
        words: &[u64],
    ) -> Result<Group> {
        let selected = parent.select(ranks)?;
        // Members whose lists differ must not come to one key, whatever words they were given.
        let key = digest(words.iter().copied().chain(identities(channels, &selected.0)?));
        Group::keyed(selected, key, true)
    }

    /// Keeps a notice for a group that may yet be used here.
    pub fn keep_early(&mut self, teller: Peer, notice: Notice) {
        if !self.early.iter().any(|(_, it)| it.key == notice.key && it.call <= notice.call) {
            self.early.push_front((teller, notice));
            self.early.truncate(MAX_EARLY);
        }
    }

    pub fn take_early(&mut self, key: u64) -> Option<(Peer, Notice)> {
        self.early.remove(self.early.iter().position(|(_, notice)| notice.key == key)?)
    }
}

impl std::ops::Index<usize> for Memberships {
    type Output = Membership;

    #[inline]
    fn index(&self, slot: usize) -> &Membership {
        &self.all[slot]
    }
}

impl std::ops::IndexMut<usize> for Memberships {
    #[inline]
    fn index_mut(&mut self, slot: usize) -> &mut Membership {
        &mut self.all[slot]
    }
}
