//! Segments: what a peer needs to reach a range of registered memory.
//!
//! Each BTL has its own segment struct, which is the base followed by that BTL's remote key.
//! Outside its BTL a segment is opaque bytes. Local keys are never part of one.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Error;

/// The longest remote key.
pub const MAX_KEY: usize = 256;

/// The longest segment.
pub const MAX_SEGMENT: usize = size_of::<Segment<[u8; MAX_KEY]>>();

/// The base segment, an address and a length, followed by a BTL's remote key `K`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C, packed)]
pub struct Segment<K> {
    address: U64,
    len: U64,
    key: K,
}

impl<K: FromBytes + IntoBytes + Immutable + Copy> Segment<K> {
    /// The length to declare in [`Rdma::segment_len`](crate::Rdma::segment_len).
    pub const LEN: usize = {
        assert!(size_of::<K>() <= MAX_KEY);
        size_of::<Self>()
    };

    /// Describes `memory`, which `key` opens.
    pub fn new(memory: *mut [u8], key: K) -> Self {
        let address = memory.cast::<u8>().expose_provenance() as u64;
        Self { address: address.into(), len: (memory.len() as u64).into(), key }
    }

    /// Reads a segment that came from a peer.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        Self::read_from_bytes(bytes)
            .map_err(|_| Error::SegmentLength { found: bytes.len(), expected: Self::LEN })
    }

    /// The address of `len` bytes at `offset`, if they lie within the segment.
    pub fn locate(&self, offset: u64, len: usize) -> Result<u64, Error> {
        let (address, size) = (self.address.get(), self.len.get());
        match (offset.checked_add(len as u64), address.checked_add(size)) {
            (Some(end), Some(_)) if end <= size => Ok(address + offset),
            _ => Err(Error::OutsideSegment { offset, len, size }),
        }
    }

    /// The address of its first byte.
    pub fn start(&self) -> u64 {
        self.address.get()
    }

    /// The bytes that the segment covers.
    pub fn size(&self) -> u64 {
        self.len.get()
    }

    /// The remote key.
    pub fn key(&self) -> K {
        self.key
    }
}
