//! Groups, and the keys that keep one's messages from another's.
//!
//! Users choose ids, and may choose one twice. So a group's key is a hash of its id, its members, and
//! the number of such groups that the endpoint has used before. A member's `n`th group therefore meets
//! only the others' `n`th, and what a failed one leaves behind matches nothing.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use foldhash::HashSet;
use zerocopy::IntoBytes;

use crate::channel::Channels;
use crate::types::{Error, Peer, Result};

/// The bit of a tag that marks a notice. The other bits are the group's key.
pub const NOTICE: u64 = 1;
/// The bit of a key that is made of nonces, so that no choice of id can lead to one.
const FROM_NONCES: u64 = 2;
const CLASH: Error = Error::Misuse("two threads made collectives on one group at once");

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
/// One thread at a time makes collectives on a group. Once one has timed out or failed, the group
/// refuses more, and the other members learn of it in theirs. Make another, under any id.
#[derive(Debug)]
pub struct Group(Arc<Shared>);

/// What a group and the call that is running on it both keep.
#[derive(Debug)]
pub struct Shared {
    members: Vec<Peer>,
    rank: Rank,
    /// A job's own group has none.
    id: Option<u32>,
    /// Fixed by the first call.
    key: OnceLock<u64>,
    /// Kept until the members have met.
    newcomer: Mutex<Option<Arc<Newcomer>>>,
    calls: AtomicU32,
    is_in_call: AtomicBool,
    /// What every call now gives, since one was left part-way.
    failure: OnceLock<Error>,
    /// The engine's count of lost peers when none of them was last found to be a member.
    losses_seen: AtomicU64,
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

pub fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let hash = blake3::hash(Vec::from_iter(words).as_bytes());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
        & !(NOTICE | FROM_NONCES)
}

/// The group of a job's ranks, of which an endpoint has one. It needs no id.
pub fn job_group(members: Vec<Peer>, rank: Rank) -> Result<Group> {
    Shared::checked(members, rank).map(|shared| Group(shared.into()))
}

/// How a peer was lost, if it was.
pub fn loss_of(channels: &mut Channels, peer: Peer) -> Option<Error> {
    channels.failure_of(peer).ok()?.filter(|it| matches!(it, Error::PeerLost { .. })).cloned()
}

impl Group {
    /// A group in which this endpoint is `members[rank]`. Every member gives the same id and the
    /// same members, in the same order. Its first collective waits for all of them.
    ///
    /// An id can be used again. It only has to tell apart the groups with the same members that are
    /// made before any of them has been used; if it does not, their collectives fail.
    pub fn new(id: u32, members: Vec<Peer>, rank: Rank) -> Result<Self> {
        let newcomer = Some(Newcomer::register(id, &members)).into();
        Ok(Self(Shared { id: Some(id), newcomer, ..Shared::checked(members, rank)? }.into()))
    }

    /// The same members, under a key that is made of these words.
    pub(super) fn with_key_from(&self, words: impl Iterator<Item = u64>) -> Self {
        let key = (digest(words) | FROM_NONCES).into();
        Self(Shared { key, ..Shared::unchecked(self.0.members.clone(), self.0.rank) }.into())
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0
    }

    /// This endpoint's rank.
    pub fn rank(&self) -> Rank {
        self.0.rank
    }

    /// The number of members.
    pub fn size(&self) -> u32 {
        self.0.size() as u32
    }

    /// The members, in order of rank.
    pub fn members(&self) -> &[Peer] {
        &self.0.members
    }

    /// The member of a rank.
    pub fn peer(&self, rank: Rank) -> Result<Peer> {
        self.0.peer(rank)
    }

    /// The rank of a member.
    pub fn rank_of(&self, peer: Peer) -> Option<Rank> {
        self.0.rank_of(peer)
    }
}

impl Shared {
    fn checked(members: Vec<Peer>, rank: Rank) -> Result<Self> {
        if HashSet::from_iter(&members).len() < members.len() {
            return Err(Error::Misuse("a group cannot have the same member twice"));
        }
        u32::try_from(members.len()).map_err(|_| Error::Misuse("the group is too large"))?;
        let shared = Self::unchecked(members, rank);
        shared.peer(rank).map(|_| shared)
    }

    fn unchecked(members: Vec<Peer>, rank: Rank) -> Self {
        let (id, key, newcomer, calls, is_in_call, failure, losses_seen) = Default::default();
        Self { members, rank, id, key, newcomer, calls, is_in_call, failure, losses_seen }
    }

    /// The id that the user chose, if any. Such a group's members meet before its first call.
    pub fn id(&self) -> Option<u32> {
        self.id
    }

    pub fn key(&self) -> Option<u64> {
        self.key.get().copied()
    }

    pub fn key_or(&self, first: impl FnOnce() -> u64) -> u64 {
        *self.key.get_or_init(first)
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    /// The member of a rank that is taken modulo the size.
    pub fn member(&self, rank: usize) -> Peer {
        self.members[rank % self.size()]
    }

    pub fn peer(&self, rank: Rank) -> Result<Peer> {
        let member = self.members.get(rank.0 as usize).copied();
        member.ok_or(Error::UnknownRank { rank: rank.0, size: self.size() as u32 })
    }

    pub fn rank_of(&self, peer: Peer) -> Option<Rank> {
        // In a job, a peer's slot is its rank.
        let guess = Some(peer.index().0 as usize).filter(|&at| self.members.get(at) == Some(&peer));
        let found = guess.or_else(|| self.members.iter().position(|&member| member == peer));
        found.map(|index| Rank(index as u32))
    }

    /// Claims the group for a call, and gives the call's number.
    pub fn begin_call(&self) -> Result<u32> {
        if self.is_in_call.swap(true, Ordering::Acquire) {
            return Err(self.failure.get_or_init(|| CLASH).clone());
        }
        // Only now is a failure of the call before this one sure to show.
        if let Some(failure) = self.failure.get() {
            self.is_in_call.store(false, Ordering::Release);
            return Err(failure.clone());
        }
        Ok(self.calls.fetch_add(1, Ordering::Relaxed))
    }

    /// Lets go of the group, and says whether the call had it to itself.
    pub fn end_call(&self) -> bool {
        self.is_in_call.store(false, Ordering::Release);
        self.failure.get() != Some(&CLASH)
    }

    /// Has every later call give `failure`, unless there is an earlier one.
    pub fn close(&self, failure: Error) {
        // A group that is over is no twin of the one that replaces it.
        let _ = (self.settle(), self.failure.set(failure));
    }

    /// Notes that the members have met or cannot, and fails if the group had a twin until now.
    pub fn settle(&self) -> Result<()> {
        let newcomer = self.newcomer.lock().unwrap_or_else(PoisonError::into_inner).take();
        match newcomer.is_some_and(|it| it.has_twin.load(Ordering::Relaxed)) {
            true => Err(Error::Misuse(
                "two new groups have the same id and the same members; give each an id of its own",
            )),
            false => Ok(()),
        }
    }

    /// How some member was lost, if any was.
    pub fn lost_member(&self, channels: &mut Channels) -> Option<Error> {
        if self.losses_seen.load(Ordering::Relaxed) == channels.losses() {
            return None;
        }
        let loss = self.members.iter().find_map(|&peer| loss_of(channels, peer));
        if loss.is_none() {
            self.losses_seen.store(channels.losses(), Ordering::Relaxed);
        }
        loss
    }
}
