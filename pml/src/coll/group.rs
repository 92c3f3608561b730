//! Groups, and the keys that keep one's messages from another's.
//!
//! Users choose ids, and may choose one twice. So a group's key is a hash of its id, its members, and
//! the number of such groups that the endpoint has used before. A member's `n`th group therefore meets
//! only the others' `n`th, and what a failed one leaves behind matches nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use foldhash::{HashMap, HashSet};
use zerocopy::IntoBytes;

use crate::channel::Channels;
use crate::types::{Error, Peer, Result};

/// The low bits of a tag, which tell a group's calls and their strands apart. The rest are its key.
pub const CALL_BITS: u64 = 0xffff;
/// The bit of a key that is made of a caller's words, so that no choice of id can lead to one.
const FROM_WORDS: u64 = CALL_BITS + 1;

/// A member's place in a group, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(pub u32);

impl std::fmt::Display for Rank {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// Peers in an order that they all agree on, one of which is this endpoint. A clone is the same group.
///
/// Every member starts the same collectives on it, in the same order. Once one has timed out or failed, the group
/// refuses more, and the other members learn of it in theirs.
#[derive(Clone, Debug)]
pub struct Group(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    members: Vec<Peer>,
    rank: Rank,
    /// Only a group that the user has made from peers has one.
    id: Option<u32>,
    /// Fixed when it is first needed, unless the group was made from another.
    key: OnceLock<u64>,
    /// Kept until the members have met.
    newcomer: Mutex<Option<Arc<Newcomer>>>,
    /// The place of its membership in its endpoint's engine.
    slot: OnceLock<usize>,
    subgroups: Mutex<Generations>,
}

/// How many groups of each name there have been.
#[derive(Debug, Default)]
pub struct Generations(HashMap<u64, u64>);

impl Generations {
    /// The key of the next group that has this name.
    pub fn next_key(&self, name: u64) -> u64 {
        digest([name, self.0.get(&name).map_or(1, |it| it + 1)])
    }

    /// The same, and the group after that gets another.
    pub fn take_key(&mut self, name: u64) -> u64 {
        let key = self.next_key(name);
        *self.0.entry(name).or_default() += 1;
        key
    }
}

/// A group whose members have yet to meet. If there are two alike, the members cannot tell which of
/// theirs goes with which of ours.
#[derive(Debug, Default)]
struct Newcomer {
    has_twin: AtomicBool,
}

impl Newcomer {
    fn register(id: u32, members: &[Peer]) -> Arc<Self> {
        /// No two endpoints have a `Peer` in common, so one list serves the process.
        static ALL: Mutex<Vec<(u64, Weak<Newcomer>)>> = Mutex::new(Vec::new());
        let name = digest(members.iter().map(|peer| peer.to_bits()).chain([id.into()]));
        let (new, mut all) =
            (Arc::<Self>::default(), ALL.lock().unwrap_or_else(PoisonError::into_inner));
        all.retain(|(_, other)| other.strong_count() > 0);
        for twin in all.iter().filter(|(other, _)| *other == name).filter_map(|it| it.1.upgrade()) {
            [&new, &twin].iter().for_each(|it| it.has_twin.store(true, Ordering::Relaxed));
        }
        all.push((name, Arc::downgrade(&new)));
        new
    }
}

/// A hash that comes out the same on every host. Its low 17 bits are zeros.
pub fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let hash = blake3::hash(Vec::from_iter(words).as_bytes());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
        & !(CALL_BITS | FROM_WORDS)
}

/// The group of a job's ranks, of which an endpoint has one. It needs no id.
pub fn job_group(members: Vec<Peer>, rank: Rank) -> Result<Group> {
    Group::checked(members, rank, None, None)
}

/// How a peer was lost, if it was.
pub fn loss_of(channels: &mut Channels, peer: Peer) -> Option<Error> {
    channels.failure_of(peer).ok()?.filter(|it| matches!(it, Error::PeerLost { .. })).cloned()
}

impl Group {
    /// A group in which this endpoint is `members[rank]`, for peers that are in no group yet. Every member gives
    /// the same id and the same members, in the same order.
    ///
    /// An id can be used again. It only has to tell apart the groups with the same members that are
    /// made before any of them has been used; if it does not, their collectives fail.
    pub fn new(id: u32, members: Vec<Peer>, rank: Rank) -> Result<Self> {
        Self::checked(members, rank, Some(id), None)
    }

    fn checked(members: Vec<Peer>, rank: Rank, id: Option<u32>, key: Option<u64>) -> Result<Self> {
        if HashSet::from_iter(&members).len() < members.len() {
            return Err(Error::Misuse("a group cannot have the same member twice"));
        }
        u32::try_from(members.len()).map_err(|_| Error::Misuse("the group is too large"))?;
        let newcomer = id.map(|id| Newcomer::register(id, &members)).into();
        let (key, slot) = (key.map_or_else(OnceLock::new, OnceLock::from), OnceLock::new());
        let subgroups = Mutex::default();
        let group = Self(Shared { members, rank, id, key, newcomer, slot, subgroups }.into());
        group.peer(rank).map(|_| group)
    }

    /// The members that have these ranks, and this endpoint's place among them.
    pub(super) fn select(&self, ranks: &[Rank]) -> Result<(Vec<Peer>, Rank)> {
        let members = ranks.iter().map(|&rank| self.peer(rank)).collect::<Result<_>>()?;
        let place = ranks.iter().position(|&rank| rank == self.rank());
        let place =
            place.ok_or(Error::Misuse("a new group must include the member that makes it"))?;
        Ok((members, Rank(place as u32)))
    }

    /// A group whose key is this [`digest`], or one that is like no other if it `is_from_words` of a caller's.
    pub(super) fn keyed(
        (members, rank): (Vec<Peer>, Rank),
        key: u64,
        is_from_words: bool,
    ) -> Result<Self> {
        Self::checked(members, rank, None, Some(if is_from_words { key | FROM_WORDS } else { key }))
    }

    /// This endpoint's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.0.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> u32 {
        self.0.members.len() as u32
    }

    /// The members, in order of rank.
    #[inline]
    pub fn members(&self) -> &[Peer] {
        &self.0.members
    }

    /// The member of a rank.
    #[inline]
    pub fn peer(&self, rank: Rank) -> Result<Peer> {
        let member = self.members().get(rank.0 as usize).copied();
        member.ok_or_else(|| Error::UnknownRank { rank: rank.0, size: self.size() })
    }

    /// The rank of a member.
    pub fn rank_of(&self, peer: Peer) -> Option<Rank> {
        // In a job, a peer's slot is its rank.
        let guess =
            Some(peer.index().0 as usize).filter(|&at| self.members().get(at) == Some(&peer));
        let found = guess.or_else(|| self.members().iter().position(|&member| member == peer));
        found.map(|index| Rank(index as u32))
    }

    /// The count of the groups that have been made of its members by a list, which ends with it.
    pub(super) fn subgroups(&self) -> MutexGuard<'_, Generations> {
        self.0.subgroups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn id(&self) -> Option<u32> {
        self.0.id
    }

    pub(super) fn key(&self) -> Option<u64> {
        self.0.key.get().copied()
    }

    pub(super) fn key_or(&self, first: impl FnOnce() -> u64) -> u64 {
        *self.0.key.get_or_init(first)
    }

    #[inline]
    pub(super) fn slot(&self) -> &OnceLock<usize> {
        &self.0.slot
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether there is no clone of it.
    pub(super) fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Notes that the members have met or cannot, and fails if the group had a twin until now.
    pub(super) fn settle(&self) -> Result<()> {
        let newcomer = self.0.newcomer.lock().unwrap_or_else(PoisonError::into_inner).take();
        match newcomer.is_some_and(|it| it.has_twin.load(Ordering::Relaxed)) {
            true => Err(Error::Misuse(
                "two new groups have the same id and the same members; give each an id of its own",
            )),
            false => Ok(()),
        }
    }
}
