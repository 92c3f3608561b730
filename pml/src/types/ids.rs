//! The names of peers, rails, operations and keys.

use std::fmt;

use byway_btl::PeerIndex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// An endpoint's name for a peer. It means nothing to any other endpoint, and is never reused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(u64);

/// What a forked child gets in place of a peer. No endpoint knows it.
pub const NO_PEER: Peer = Peer(u32::MAX as u64);

impl Peer {
    /// In a pattern, any source. No slot has this index.
    pub(crate) const ANY: Self = Self(u64::MAX);

    /// The low half is the index of a slot, and the high half counts the peers that have had it.
    pub(crate) const fn new(index: u32, generation: u32) -> Self {
        Self((generation as u64) << 32 | index as u64)
    }

    /// The name of the next peer to have the same slot.
    pub(crate) fn successor(self) -> Self {
        Self(self.0.wrapping_add(1 << 32))
    }

    #[inline(always)]
    pub(crate) fn index(self) -> PeerIndex {
        PeerIndex(self.0 as u32)
    }

    /// The name as a number, for bindings.
    #[doc(hidden)]
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of `to_bits`. All ones are any source in a pattern, and other numbers are unknown peers.
    #[doc(hidden)]
    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

impl fmt::Display for Peer {
    /// In a job, the number is the peer's rank.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.index().0)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({}, generation {})", self.index().0, self.0 >> 32)
    }
}

/// One layer's state for each connected peer. It is made on first use, and the layer removes it
/// when the connection ends.
#[derive(Default)]
pub struct PerPeer<T>(Vec<Option<(Peer, Box<T>)>>);

impl<T: Default> PerPeer<T> {
    #[inline(always)]
    pub fn get(&mut self, peer: Peer) -> Option<&mut T> {
        let (tenant, state) = self.0.get_mut(peer.index().0 as usize)?.as_mut()?;
        (*tenant == peer).then_some(state)
    }

    /// The state of a peer that is connected.
    #[inline]
    pub fn of(&mut self, peer: Peer) -> &mut T {
        let index = peer.index().0 as usize;
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        let (tenant, state) = self.0[index].get_or_insert_with(|| (peer, Box::default()));
        debug_assert_eq!(*tenant, peer, "a layer has kept the state of a peer that has gone");
        state
    }

    pub fn remove(&mut self, peer: Peer) -> Option<Box<T>> {
        let slot = self.0.get_mut(peer.index().0 as usize)?;
        slot.take_if(|(tenant, _)| *tenant == peer).map(|(_, state)| state)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = (Peer, &mut T)> {
        self.0.iter_mut().flatten().map(|(peer, state)| (*peer, &mut **state))
    }
}

/// The place of a rail among its endpoint's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RailIndex(pub u8);

/// Names an operation, to its caller and on the wire. It is void once the outcome has been taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct OpId {
    pub(crate) index: u32,
    pub(crate) generation: u32,
}

impl OpId {
    /// A small number that no other operation has until this one's outcome is taken.
    #[inline(always)]
    pub fn slot(self) -> usize {
        self.index as usize
    }
}

/// Names a key at its owner. A random one is never valid again once it is revoked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct KeyId(pub u64);

/// What a key lets its holders do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Rights(u8);

bitflags::bitflags! {
    impl Rights: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 2;
        /// Accumulate and atomics, including those that fetch.
        const ATOMIC = 4;
    }
}

impl Rights {
    /// The name of a single right.
    pub(crate) fn name(self) -> &'static str {
        self.iter_names().next().map_or("", |(name, _)| name)
    }
}
