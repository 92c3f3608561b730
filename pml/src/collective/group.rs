//! Groups, and the keys that keep one's messages from another's.
//!
//! Users choose ids, and may choose one twice. So a group's key is a hash of its id, its members, and
//! the number of such groups that the endpoint has used before. A member's `n`th group therefore meets
//! only the others' `n`th, and what a failed one leaves behind matches nothing.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use byway_btl::Btl;
use foldhash::{HashMap, HashSet};
use zerocopy::IntoBytes;

use crate::{Context, Engine, Error, Pattern, Peer, Result, Tag};

/// The bit of a tag that marks a notice. The other bits are the group's key.
pub const NOTICE: u64 = 1;
/// The bit of a key that is made of nonces, so that no choice of id can lead to one.
const FROM_NONCES: u64 = 2;
/// The failed groups whose late messages are still looked for.
const MAX_FAILED: usize = 64;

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
pub struct Group {
    members: Vec<Peer>,
    rank: Rank,
    /// A job's own group has none.
    id: Option<u32>,
    /// Fixed by the first call.
    pub(super) key: OnceLock<u64>,
    /// Kept until the members have met.
    newcomer: Mutex<Option<Arc<Newcomer>>>,
    pub(super) calls: AtomicU32,
    pub(super) is_in_call: AtomicBool,
    /// What every call now gives, since one was left part-way.
    pub(super) failure: OnceLock<Error>,
    /// The engine's count of lost peers when none of them was last found to be a member.
    pub(super) losses_seen: AtomicU64,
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

fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let hash = blake3::hash(Vec::from_iter(words).as_bytes());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
        & !(NOTICE | FROM_NONCES)
}

impl Group {
    /// A group in which this endpoint is `members[rank]`. Every member gives the same id and the
    /// same members, in the same order. Its first collective waits for all of them.
    ///
    /// An id can be used again. It only has to tell apart the groups with the same members that are
    /// made before any of them has been used; if it does not, their collectives fail.
    pub fn new(id: u32, members: Vec<Peer>, rank: Rank) -> Result<Self> {
        let newcomer = Some(Newcomer::register(id, &members)).into();
        Ok(Self { id: Some(id), newcomer, ..Self::of_job(members, rank)? })
    }

    /// The group of a job's ranks, of which an endpoint has one.
    #[doc(hidden)]
    pub fn of_job(members: Vec<Peer>, rank: Rank) -> Result<Self> {
        if HashSet::from_iter(&members).len() < members.len() {
            return Err(Error::Misuse("a group cannot have the same member twice"));
        }
        u32::try_from(members.len()).map_err(|_| Error::Misuse("the group is too large"))?;
        let group = Self::unchecked(members, rank);
        group.peer(rank).map(|_| group)
    }

    fn unchecked(members: Vec<Peer>, rank: Rank) -> Self {
        let (id, key, newcomer, calls, is_in_call, failure, losses_seen) = Default::default();
        Self { members, rank, id, key, newcomer, calls, is_in_call, failure, losses_seen }
    }

    /// The same members, under a key that is made of a nonce from each.
    pub(super) fn with_key_from(&self, nonces: &[u64]) -> Self {
        let key = (digest(nonces.iter().copied()) | FROM_NONCES).into();
        Self { key, ..Self::unchecked(self.members.clone(), self.rank) }
    }

    /// Whether the members must meet before they trust each other's messages.
    pub(super) fn has_chosen_id(&self) -> bool {
        self.id.is_some()
    }

    /// Notes that the members have met or cannot, and fails if the group had a twin until now.
    pub(super) fn settle(&self) -> Result<()> {
        let newcomer = self.newcomer.lock().unwrap_or_else(PoisonError::into_inner).take();
        match newcomer.is_some_and(|it| it.has_twin.load(Ordering::Relaxed)) {
            true => Err(Error::Misuse(
                "two new groups have the same id and the same members; give each an id of its own",
            )),
            false => Ok(()),
        }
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

/// What an endpoint remembers of its groups.
#[derive(Default)]
pub struct Groups {
    /// How many it has used, by the digest of their id and members.
    generations: HashMap<u64, u64>,
    /// The keys of the latest that failed.
    failed: VecDeque<u64>,
}

impl<B: Btl> Engine<B> {
    /// Who the members are, in terms that every endpoint shares.
    pub(super) fn identities_in(&mut self, group: &Group) -> Result<Vec<u64>> {
        let identity = |&peer| Ok(zerocopy::transmute!(self.state.peers.known(peer)?.incarnation));
        group.members.iter().map(identity).collect()
    }

    /// The key of a group that is being used for the first time.
    pub(super) fn next_key(&mut self, group: &Group) -> Result<u64> {
        let mut words = self.identities_in(group)?;
        words.push(group.id.map_or(u64::MAX, u64::from));
        self.discard_leftovers();
        let name = digest(words);
        let generation = self.groups.generations.entry(name).or_default();
        *generation += 1;
        Ok(digest([name, *generation]))
    }

    /// This endpoint's true rank in a group.
    pub(super) fn own_rank(&self, group: &Group) -> Option<Rank> {
        group.rank_of(self.state.peers.find(self.address().incarnation())?)
    }

    /// Notes that no receive will ever take a group's messages.
    pub(super) fn bury_group(&mut self, key: u64) {
        self.groups.failed.push_front(key);
        self.groups.failed.truncate(MAX_FAILED);
        self.discard_leftovers();
    }

    fn discard_leftovers(&mut self) {
        for key in self.groups.failed.clone() {
            self.discard_all(Context::COLLECTIVE.pattern(Pattern::from(Tag(key)).ignoring(NOTICE)));
        }
    }
}
