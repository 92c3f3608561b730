//! Communicators, and the envelopes of their messages.
//!
//! Every member knows a group by the same key, which is a hash. That fills a message's context and the top of its tag,
//! so a new communicator needs no agreement on a number, and never meets the messages of an old one. The hash is of its
//! members and of a [`Seed`], and nothing is remembered of it once it has been freed.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use byway::{Envelope, Group, Pattern, Peer, Tag};
use byway_pml::Context;

use crate::abi::*;
use crate::attributes::Attributes;
use crate::buffered::Allowance;
use crate::errhandler::ErrhandlerSlot;
use crate::error::{Result, fail, require};
use crate::handle::{Object, table};
use crate::keys::Key;
use crate::label::Label;
use crate::library::{Core, Library};
use crate::processes::Processes;
use crate::topology::{Neighbours, Shape, Topology};

/// How many sources of a communicator a rank connects to, only to learn if they die.
const MAX_WATCHED: usize = 64;

/// Keeps the library's own messages on a communicator from the program's, and from each other.
#[derive(Clone, Copy)]
pub enum Traffic {
    Program,
    /// The seed of `MPI_Comm_create_group`, under the program's tag.
    GroupSeed,
    /// What the leaders of `MPI_Intercomm_create` tell each other, likewise.
    Leaders,
    /// The same two for the calls that have no parent. They are on `MPI_COMM_WORLD`, under a hash of the string tag.
    NamedGroupSeed,
    NamedLeaders,
    /// The edges of `MPI_Dist_graph_create`.
    Edges,
    /// The channel that a partitioned send offers, under the program's tag.
    Offer,
    /// A partitioned message, under its channel.
    Partitions,
    /// The messages of a collective that is not the core's.
    Collective,
}

/// Words that the members of a new communicator agree on, and that no other of the same members has had.
pub type Seed = [u64; 2];

/// What an intercommunicator has besides its local group.
pub struct Intercomm {
    pub remote: Processes,
    /// The low side's ranks, and then the high side's.
    pub both: Group,
    /// Whether the local side is the low one.
    pub is_low: bool,
    /// That of the local group. The communicator's own is that of `both`.
    _local_key: Key,
}

pub struct Comm {
    /// Whom a rank names in a send or a receive.
    peers: Box<[Peer]>,
    context: Context,
    /// The top 24 bits of every tag. The next 8 are the [`Traffic`], and the rest MPI's tag.
    prefix: u64,
    key: Key,
    /// How many collective calls on it have made communicators.
    births: AtomicU64,
    is_watching_sources: AtomicBool,
    /// None of the core's first so many losses is one of `peers`.
    losses_seen: AtomicU64,
    processes: Processes,
    pub library: Library,
    /// The local group.
    pub group: Group,
    pub inter: Option<Intercomm>,
    pub name: Label,
    pub topology: Option<Arc<Topology>>,
    pub allowance: Mutex<Option<Allowance>>,
    pub attributes: Attributes<MPI_Comm>,
    pub errhandler: ErrhandlerSlot,
}

/// A tag of the program's that is no wildcard.
pub fn check_tag(tag: c_int) -> Result<u32> {
    require!(tag >= 0, MPI_ERR_TAG, "the tag is {tag}, which is negative");
    Ok(tag as u32)
}

impl Object for Comm {
    type Handle = MPI_Comm;
    table!(Comm);
}

impl Comm {
    /// A predefined communicator, of a group that has no other.
    pub fn new(library: Library, group: Group, name: &str) -> Result<Self> {
        let comm = Self::assemble(library, Processes::of(library, &group), group, None)?;
        Ok(Self { name: Label::new(name), ..comm })
    }

    fn assemble(
        library: Library,
        processes: Processes,
        group: Group,
        inter: Option<Intercomm>,
    ) -> Result<Self> {
        let whole = inter.as_ref().map_or(&group, |it| &it.both);
        let key = Key::claim(library, whole)?;
        let peers = match &inter {
            Some(Intercomm { is_low: true, .. }) => &whole.members()[processes.len()..],
            Some(Intercomm { remote, .. }) => &whole.members()[..remote.len()],
            None => whole.members(),
        };
        Ok(Self {
            peers: peers.into(),
            context: Context::of_communicator((key.get() >> 17) as u32),
            prefix: key.get() >> 40 << 40,
            key,
            births: AtomicU64::new(0),
            is_watching_sources: AtomicBool::new(false),
            losses_seen: AtomicU64::new(0),
            processes,
            library,
            group,
            inter,
            name: Label::default(),
            topology: None,
            allowance: Mutex::default(),
            attributes: Attributes::default(),
            errhandler: ErrhandlerSlot::default(),
        })
    }

    /// The seed of the communicators that a collective call on this one makes. Every member takes it, even one that
    /// gets no communicator, and before anything that might fail at only some of them.
    pub fn next_seed(&self) -> Seed {
        [self.key.get(), self.births.fetch_add(1, Ordering::Relaxed)]
    }

    /// A new communicator of processes that include this one. With a `remote` group, which has none of them, it is an
    /// intercommunicator. It has this one's error handler, and takes no communication.
    pub fn child(&self, seed: Seed, local: Processes, remote: Option<Processes>) -> Result<Self> {
        let (library, group) = (self.library, local.group(self.library, &seed)?);
        let inter = remote.map(|remote| -> Result<_> {
            let is_low = local.first() < remote.first();
            let both = if is_low { local.followed_by(&remote) } else { remote.followed_by(&local) };
            let _local_key = Key::claim(library, &group)?;
            Ok(Intercomm { both: both.group(library, &seed)?, remote, is_low, _local_key })
        });
        let inter = inter.transpose()?;
        let child = Self::assemble(library, local, group, inter)?;
        Ok(Self { errhandler: self.errhandler.clone(), ..child })
    }

    /// A communicator of the same processes, with no attributes or topology. It is collective, but does not wait.
    pub fn private_duplicate(&self) -> Result<Self> {
        let remote = self.inter.as_ref().map(|it| it.remote.clone());
        self.child(self.next_seed(), self.processes.clone(), remote)
    }

    /// The local group.
    pub fn processes(&self) -> &Processes {
        &self.processes
    }

    /// Those that ranks name in sends and receives: the remote group if there is one, or else the local group.
    pub fn remote_processes(&self) -> &Processes {
        self.inter.as_ref().map_or(&self.processes, |it| &it.remote)
    }

    /// The core's group of all its processes, on both sides if it has two.
    pub fn whole(&self) -> &Group {
        self.inter.as_ref().map_or(&self.group, |it| &it.both)
    }

    pub fn shape(&self) -> Option<&Shape> {
        self.topology.as_ref().map(|it| &it.shape)
    }

    /// Fails if it is an intercommunicator.
    pub fn check_intra(&self) -> Result {
        require!(self.inter.is_none(), MPI_ERR_COMM, "an intercommunicator is not allowed here");
        Ok(())
    }

    pub fn neighbours(&self) -> Result<&Neighbours> {
        match &self.topology {
            Some(topology) => Ok(&topology.neighbours),
            None => fail!(MPI_ERR_TOPOLOGY, "the communicator has no topology"),
        }
    }

    pub fn rank(&self) -> c_int {
        self.group.rank().0 as c_int
    }

    pub fn size(&self) -> usize {
        self.group.size() as usize
    }

    /// The peer of a rank, if there is such a rank.
    #[inline(always)]
    pub fn peer(&self, rank: c_int) -> Option<Peer> {
        self.peers.get(rank as u32 as usize).copied()
    }

    /// The rank of a message's sender.
    pub fn rank_of(&self, peer: Peer) -> c_int {
        let process = self.library.world().rank_of(peer);
        let rank = process.and_then(|it| self.remote_processes().rank_of(it.0));
        rank.map_or(MPI_UNDEFINED, |it| it as c_int)
    }

    #[inline(always)]
    fn tag(&self, traffic: Traffic, tag: u32) -> Tag {
        Tag(self.prefix | (traffic as u64) << 32 | u64::from(tag))
    }

    #[inline(always)]
    pub fn envelope(&self, peer: Peer, traffic: Traffic, tag: u32) -> Envelope {
        self.context.envelope((peer, self.tag(traffic, tag)).into())
    }

    #[inline(always)]
    pub fn pattern(&self, peer: Peer, traffic: Traffic, tag: u32) -> Pattern {
        self.context.pattern((peer, self.tag(traffic, tag)).into())
    }

    /// The envelope of any message of the program's, unless it is to `MPI_PROC_NULL`.
    pub fn to(&self, dest: c_int, tag: c_int) -> Result<Option<Envelope>> {
        let tag = check_tag(tag)?;
        match self.peer(dest) {
            Some(peer) => Ok(Some(self.envelope(peer, Traffic::Program, tag))),
            None => self.check_nobody(dest).map(|()| None),
        }
    }

    /// The pattern of any receive of the program's, unless it is from `MPI_PROC_NULL`.
    pub fn from(&self, source: c_int, tag: c_int) -> Result<Option<Pattern>> {
        require!(
            tag >= 0 || tag == MPI_ANY_TAG,
            MPI_ERR_TAG,
            "the tag is {tag}, which is negative"
        );
        let whole = self.tag(Traffic::Program, tag as u32);
        let pattern = match self.peer(source) {
            Some(peer) => Pattern::from((peer, whole)),
            None if source == MPI_ANY_SOURCE => self.watch_sources().map(|()| whole.into())?,
            None => return self.check_nobody(source).map(|()| None),
        };
        let ignored = if tag == MPI_ANY_TAG { u32::MAX } else { 0 };
        Ok(Some(self.context.pattern(pattern.ignoring(ignored.into()))))
    }

    /// Only a connection reveals a death, so this makes one to each of the ranks that follow this one. Where errors are
    /// fatal, that cost is spared, since the launcher ends the job.
    fn watch_sources(&self) -> Result {
        if self.is_watching_sources.load(Ordering::Relaxed) || self.errhandler.is_fatal() {
            return Ok(());
        }
        self.is_watching_sources.store(true, Ordering::Relaxed);
        let (rank, size) = (self.rank() as usize, self.peers.len());
        let others = size - usize::from(self.inter.is_none());
        let sources = (1..=others.min(MAX_WATCHED)).map(|step| self.peers[(rank + step) % size]);
        // One that is lost already is found by `lost_source`.
        Ok(self.library.worker().with(|core| sources.for_each(|it| _ = core.is_connected(it)))?)
    }

    /// Why a rank that `MPI_ANY_SOURCE` stands for is gone, if one is. The core has then taken in what has arrived from
    /// the others, which may yet match.
    pub fn lost_source(&self, core: &mut Core) -> Option<byway::Error> {
        let losses = core.losses();
        if self.losses_seen.load(Ordering::Relaxed) == losses {
            return None;
        }
        let loss = self.peers.iter().find_map(|&peer| core.loss_of(peer));
        match loss {
            Some(_) => core.progress(),
            None => self.losses_seen.store(losses, Ordering::Relaxed),
        }
        loss
    }

    /// Fails unless a number that is no rank is `MPI_PROC_NULL`.
    #[cold]
    pub fn check_nobody(&self, rank: c_int) -> Result {
        let size = self.peers.len();
        match rank {
            MPI_PROC_NULL => Ok(()),
            _ => fail!(MPI_ERR_RANK, "there is no rank {rank} in a communicator of {size}"),
        }
    }
}
