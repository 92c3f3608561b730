//! Communicators, and the envelopes of their messages.
//!
//! Every member knows a group by the same key, which is a hash. That fills a message's context and the top of its tag,
//! so a new communicator needs no agreement on a number, and never meets the messages of an old one.

use std::ffi::c_int;
use std::sync::{Mutex, OnceLock};

use byway::{Envelope, Group, Pattern, Peer, Tag};
use byway_pml::Context;
use foldhash::HashMap;

use crate::abi::*;
use crate::buffered::Allowance;
use crate::error::{Result, fail, require};
use crate::handle::{Object, table};
use crate::library::Library;

/// Keeps the library's own messages on a communicator from the program's, and from each other.
#[derive(Clone, Copy)]
pub enum Traffic {
    Program,
}

pub struct Comm {
    /// Whom a rank names in a send or a receive.
    peers: Box<[Peer]>,
    context: Context,
    /// The top 24 bits of every tag. The next 8 are the [`Traffic`], and the rest MPI's tag.
    prefix: u64,
    /// The inverse of `peers`, made when a wildcard first needs it.
    ranks: OnceLock<HashMap<Peer, c_int>>,
    pub library: Library,
    pub group: Group,
    pub allowance: Mutex<Option<Allowance>>,
}

impl Object for Comm {
    type Handle = MPI_Comm;
    table!(Comm);
}

impl Comm {
    /// A communicator of a group that has no other.
    pub fn new(library: Library, group: Group) -> Result<Self> {
        let key = library.with(|core| core.group_key(&group))?;
        Ok(Self {
            peers: group.members().into(),
            context: Context::of_communicator((key >> 17) as u32),
            prefix: key >> 40 << 40,
            ranks: OnceLock::new(),
            library,
            group,
            allowance: Mutex::default(),
        })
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
        let ranks = self.ranks.get_or_init(|| self.peers.iter().copied().zip(0..).collect());
        ranks.get(&peer).copied().unwrap_or(MPI_UNDEFINED)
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

    /// The envelope of a message of the program's, if its rank and tag are ordinary.
    #[inline(always)]
    pub fn plainly_to(&self, dest: c_int, tag: c_int) -> Option<Envelope> {
        Some(self.envelope(self.peer(dest)?, Traffic::Program, tag.try_into().ok()?))
    }

    /// Likewise, the pattern of a receive.
    #[inline(always)]
    pub fn plainly_from(&self, source: c_int, tag: c_int) -> Option<Pattern> {
        Some(self.pattern(self.peer(source)?, Traffic::Program, tag.try_into().ok()?))
    }

    /// The envelope of any message of the program's, unless it is to `MPI_PROC_NULL`.
    pub fn to(&self, dest: c_int, tag: c_int) -> Result<Option<Envelope>> {
        require!(tag >= 0, MPI_ERR_TAG, "the tag is {tag}, which is negative");
        match self.peer(dest) {
            Some(peer) => Ok(Some(self.envelope(peer, Traffic::Program, tag as u32))),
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
            None if source == MPI_ANY_SOURCE => whole.into(),
            None => return self.check_nobody(source).map(|()| None),
        };
        let ignored = if tag == MPI_ANY_TAG { u32::MAX } else { 0 };
        Ok(Some(self.context.pattern(pattern.ignoring(ignored.into()))))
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
