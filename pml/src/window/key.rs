//! A packed key: a fixed head, and then one segment for each of the owner's RDMA rails.

use byway_btl::control::{Incarnation, PROTOCOL_VERSION};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::bml::{MAX_RAILS, is_segment_list};
use crate::{Error, Result};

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

const MAGIC: [u8; 5] = *b"BYWAY";
/// For a rail or an offset, that there is none.
pub const NO_RAIL: u8 = u8::MAX;
pub const NO_CONTROL: usize = usize::MAX;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Head {
    magic: [u8; 5],
    version: u8,
    pub rights: Rights,
    /// The owner's rail whose NIC does the atomics.
    pub nic: u8,
    pub owner: Incarnation,
    pub id: KeyId,
    /// The part of the window that the key covers.
    pub start: usize,
    pub len: usize,
    /// Where the window's [`Control`](super::control::Control) is in its file.
    pub control: usize,
}

impl Head {
    /// Of a key to memory that cannot be mapped, and whose atomics take the lock.
    pub fn new(owner: Incarnation, id: KeyId, start: usize, len: usize, rights: Rights) -> Self {
        let (magic, version, nic, control) = (MAGIC, PROTOCOL_VERSION, NO_RAIL, NO_CONTROL);
        Self { magic, version, rights, nic, owner, id, start, len, control }
    }
}

/// Splits a key into its head and its segments.
pub fn parse(key: &[u8]) -> Result<(Head, &[u8])> {
    match Head::read_from_prefix(key) {
        Err(_) => Err(Error::BadKey("it is too short")),
        Ok((head, _)) if head.magic != MAGIC => Err(Error::BadKey("it is not a Byway key")),
        Ok((head, _)) if head.version != PROTOCOL_VERSION => {
            Err(Error::BadKey("it is from another protocol version"))
        }
        Ok((_, segments)) if !is_segment_list(segments, MAX_RAILS) => {
            Err(Error::BadKey("it has been cut short or added to"))
        }
        Ok(parts) => Ok(parts),
    }
}

/// What the owner compares, to learn that an origin has the very bytes that it gave out.
pub fn digest(key: &[u8]) -> [u8; 16] {
    let hash = blake3::hash(key);
    std::array::from_fn(|i| hash.as_bytes()[i])
}
