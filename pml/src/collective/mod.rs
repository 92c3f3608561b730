//! Collectives, each in a logarithmic number of steps, on messages that no user receive can match.
//!
//! Every member of a group must make the same calls in the same order.

mod call;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64};

use byway_btl::{Btl, Element, Source, Target};

use self::call::Call;
use crate::{Context, Error, Handle, Peer, Result};

/// A member's place in a group, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

impl std::fmt::Display for Rank {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Peers in an order that they all agree on, one of which is this endpoint.
///
/// Once a collective has timed out or missed a member, the group refuses more, and the other
/// members learn of it in theirs. Make another, with a new id.
#[derive(Debug)]
pub struct Group {
    members: Vec<Peer>,
    rank: Rank,
    id: u32,
    context: Context,
    /// Part of each call's tag, so that what a failed call leaves behind matches no later one.
    calls: AtomicU32,
    /// What every call now gives, since one was left part-way.
    failure: OnceLock<Error>,
    /// The engine's count of lost peers when none of them was last found to be a member.
    losses_seen: AtomicU64,
}

impl Group {
    /// A group in which this endpoint is `members[rank]`. Groups that share two members, and are in
    /// use at the same time, need different ids; a job's own is 0.
    pub fn new(id: u32, members: Vec<Peer>, rank: Rank) -> Result<Self> {
        u32::try_from(members.len()).map_err(|_| Error::Misuse("the group is too large"))?;
        let (calls, failure, losses_seen) = Default::default();
        let group =
            Self { members, rank, id, context: Context::COLLECTIVE, calls, failure, losses_seen };
        group.peer(rank)?;
        Ok(group)
    }

    /// The same members, in a group that no user's collective can join in.
    #[doc(hidden)]
    pub fn for_fences(&self, id: u32) -> Result<Self> {
        Ok(Self { context: Context::FENCE, ..Self::new(id, self.members.clone(), self.rank)? })
    }

    /// This endpoint's rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of members.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// The members, in order of rank.
    pub fn members(&self) -> &[Peer] {
        &self.members
    }

    /// The member of a rank.
    pub fn peer(&self, rank: Rank) -> Result<Peer> {
        let member = self.members.get(rank.0 as usize).copied();
        member.ok_or(Error::UnknownRank { rank: rank.0, size: self.size() })
    }

    /// The rank of a member.
    pub fn rank_of(&self, peer: Peer) -> Option<Rank> {
        // In a job, a peer's slot is its rank.
        let guess = Some(peer.index().0 as usize).filter(|&at| self.members.get(at) == Some(&peer));
        let found = guess.or_else(|| self.members.iter().position(|&member| member == peer));
        found.map(|index| Rank(index as u32))
    }
}

/// How an allreduce seats a group. The first ranks pair off, and the even one of each sits out, to
/// leave a power of two.
struct Seating {
    players: usize,
    pairs: usize,
}

impl Seating {
    fn new(size: usize) -> Self {
        let players = 1 << size.ilog2();
        Self { players, pairs: size - players }
    }

    /// Whom a rank meets, in order, unless it sits out.
    fn partners(&self, rank: usize) -> impl Iterator<Item = usize> {
        let seat = if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs };
        let others = doublings(self.players).map(move |distance| seat ^ distance);
        others.map(|other| if other < self.pairs { 2 * other + 1 } else { other + self.pairs })
    }
}

/// Every rank that may wait for `rank` in any collective.
fn partners(rank: usize, size: usize) -> Vec<usize> {
    let around = doublings(size).flat_map(|distance| [rank + distance, rank + size - distance]);
    let mut all: Vec<_> = around.map(|other| other % size).collect();
    all.extend(Seating::new(size).partners(rank));
    all.sort();
    all.dedup();
    all
}

/// 1, 2, 4 and so on, below `limit`.
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|step| 1 << step)
}

/// Returns once every member has called it. This is the dissemination barrier.
pub fn barrier<B: Btl>(handle: &Handle<B>, group: &Group) -> Result<()> {
    let (call, size) = (Call::new(handle, group)?, group.members.len());
    doublings(size).try_for_each(|distance| {
        call.exchange(
            (call.rank + distance, Source::EMPTY),
            (call.rank + size - distance, Target::EMPTY),
        )
    })
}

/// Copies `root`'s `data` to every member, down a binomial tree.
pub fn broadcast<B: Btl, T: Element>(
    handle: &Handle<B>,
    group: &Group,
    root: Rank,
    data: &mut [T],
) -> Result<()> {
    group.peer(root)?;
    let (call, size) = (Call::new(handle, group)?, group.members.len());
    let place = (call.rank + size - root.0 as usize) % size;
    // A member's lowest set bit is the distance to its parent, and bounds that to its children.
    let span = if place == 0 { size } else { 1 << place.trailing_zeros() };
    if place > 0 {
        call.receive(call.rank + size - span, (&mut *data).into())?;
    }
    let mut children = doublings(span).rev().filter(|distance| place + distance < size);
    children.try_for_each(|distance| call.send(call.rank + distance, (&*data).into()))
}

/// Gives every member each one's `part`, in order of rank. This is Bruck's algorithm.
pub fn allgather<B: Btl, T: Element>(
    handle: &Handle<B>,
    group: &Group,
    part: &[T],
    all: &mut [T],
) -> Result<()> {
    let (size, len) = (group.members.len(), part.len());
    if Some(all.len()) != len.checked_mul(size) {
        return Err(Error::Misuse("an allgather needs room for exactly one part from each member"));
    }
    let call = Call::new(handle, group)?;
    all[..len].copy_from_slice(part);
    for have in doublings(size) {
        let count = have.min(size - have) * len;
        let (known, rest) = all.split_at_mut(have * len);
        call.exchange(
            (call.rank + size - have, known[..count].as_ref().into()),
            (call.rank + have, rest[..count].as_mut().into()),
        )?;
    }
    all.rotate_right(call.rank * len);
    Ok(())
}

/// Replaces each element of `data` with all members' values for it, combined in order of rank, by
/// recursive doubling. Every member gets the same bits. `combine` should be associative.
pub fn allreduce<B: Btl, T: Element>(
    handle: &Handle<B>,
    group: &Group,
    data: &mut [T],
    combine: impl Fn(T, T) -> T,
) -> Result<()> {
    let (call, size) = (Call::new(handle, group)?, group.members.len());
    let (rank, mut theirs) = (call.rank, data.to_vec());
    let absorb = |data: &mut [T], theirs: &[T], they_are_lower: bool| {
        for (ours, &theirs) in data.iter_mut().zip(theirs) {
            *ours = if they_are_lower { combine(theirs, *ours) } else { combine(*ours, theirs) };
        }
    };
    let seating = Seating::new(size);
    let is_paired = rank < 2 * seating.pairs;
    if is_paired && rank % 2 == 0 {
        call.send(rank + 1, (&*data).into())?;
        return call.receive(rank + 1, data.into());
    }
    if is_paired {
        call.receive(rank - 1, (&mut theirs).into())?;
        absorb(data, &theirs, true);
    }
    for partner in seating.partners(rank) {
        call.exchange((partner, (&*data).into()), (partner, (&mut theirs).into()))?;
        absorb(data, &theirs, partner < rank);
    }
    if is_paired { call.send(rank - 1, (&*data).into()) } else { Ok(()) }
}
