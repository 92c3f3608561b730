//! A fragment on the wire: a prefix with two lengths, then the header, then the payload.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::iovecs::Iovecs;
use crate::{Error, MAX_HEADER};

/// The longest payload. Long enough that the calls around a fragment vanish beside its copy.
pub(super) const MAX_PAYLOAD: usize = 512 << 10;
/// Up to this length, to copy a payload is cheaper than to give it a system call of its own.
pub(super) const COPY_LIMIT: usize = 16 << 10;
/// Blocks shorter than this are cheaper to pack than to list for the kernel.
pub(super) const SHORTEST_BLOCK: usize = 1 << 10;
/// The most blocks of a payload that one system call takes. One more range comes before or after them.
pub(super) const MAX_BLOCKS: usize = Iovecs::CAPACITY - 1;
/// The most that comes before a payload.
pub(super) const MAX_HEAD: usize = Prefix::LEN + MAX_HEADER;

/// The start of a frame.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Prefix {
    header: U32,
    payload: U32,
}

impl Prefix {
    pub const LEN: usize = size_of::<Self>();

    #[inline]
    pub fn new(header: usize, payload: usize) -> Self {
        assert!(Self::allows(header, payload), "the fragment is within the declared limits");
        Self { header: (header as u32).into(), payload: (payload as u32).into() }
    }

    /// The prefix that `bytes` start with, if all of it has arrived.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let Ok((prefix, _)) = Self::read_from_prefix(bytes) else { return Ok(None) };
        if !Self::allows(prefix.header.get() as usize, prefix.payload_len()) {
            return Err(Error::Malformed("a frame whose length is outside the limits"));
        }
        Ok(Some(prefix))
    }

    /// The length of the prefix and the header together.
    #[inline]
    pub fn head_len(self) -> usize {
        Self::LEN + self.header.get() as usize
    }

    #[inline]
    pub fn payload_len(self) -> usize {
        self.payload.get() as usize
    }

    #[inline]
    fn allows(header: usize, payload: usize) -> bool {
        (1..=MAX_HEADER).contains(&header) && payload <= MAX_PAYLOAD
    }
}
