//! Frames: what one SEND carries.
//!
//! A frame that is one fragment with a [`SHORT_HEADER`] is *bare*: it is that header and the payload.
//! So an 8-byte message takes 32 bytes, which mlx5 delivers inside the completion. Any other frame is
//! a [`LIST`] of fragments end to end, each a prefix, a header and a payload.
//!
//! A frame's immediate value returns credits, and an empty list does only that.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::MAX_HEADER;

/// The length of a plain message's header. The fastest send and receive are compiled for it.
pub const SHORT_HEADER: usize = 24;

/// The bit of the immediate value that marks a frame as a list. No window has this many credits, so
/// the check on a bare frame's credits also finds that it is bare.
pub(super) const LIST: u32 = 1 << 31;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Prefix {
    header: U16,
    payload: U16,
}

/// The bytes that a fragment takes in a list.
#[inline(always)]
pub(super) const fn size(header: usize, payload: usize) -> usize {
    size_of::<Prefix>() + header + payload
}

/// Lays out a fragment of a list that fills `room`, and returns the place for its payload.
#[inline(always)]
pub(super) fn write<'a>(room: &'a mut [u8], header: &[u8]) -> &'a mut [u8] {
    let (prefix, rest) = room.split_at_mut(size_of::<Prefix>());
    let (place, payload) = rest.split_at_mut(header.len());
    let lengths =
        Prefix { header: U16::new(header.len() as u16), payload: U16::new(payload.len() as u16) };
    prefix.copy_from_slice(lengths.as_bytes());
    place.copy_from_slice(header);
    payload
}

/// How to send a list: the bytes to leave out at its start, and the bit for its immediate value.
#[inline(always)]
pub(super) fn shorten(list: &[u8]) -> (usize, u32) {
    let is_one_short = Prefix::ref_from_prefix(list).is_ok_and(|(prefix, rest)| {
        usize::from(prefix.header) == SHORT_HEADER
            && SHORT_HEADER + usize::from(prefix.payload) == rest.len()
    });
    if is_one_short { (size_of::<Prefix>(), 0) } else { (0, LIST) }
}

/// Passes on the header and payload of each fragment of a list, up to the first that is not well
/// formed.
#[inline(always)]
pub(super) fn read(
    mut list: &[u8],
    mut deliver: impl FnMut(&[u8], &[u8]),
) -> Result<(), &'static str> {
    let malformed = || "a fragment that does not fit its frame";
    while !list.is_empty() {
        let (prefix, rest) = Prefix::ref_from_prefix(list).map_err(|_| malformed())?;
        let (header, rest) = rest.split_at_checked(prefix.header.into()).ok_or_else(malformed)?;
        let (payload, rest) = rest.split_at_checked(prefix.payload.into()).ok_or_else(malformed)?;
        if !(1..=MAX_HEADER).contains(&header.len()) {
            return Err("a header of an impossible length");
        }
        deliver(header, payload);
        list = rest;
    }
    Ok(())
}
