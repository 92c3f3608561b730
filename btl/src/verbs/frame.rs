//! Frames: what one SEND carries.
//!
//! A frame is fragments end to end, each a prefix, a header and a payload. Its immediate value
//! returns credits, and a frame with no fragments does only that.

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::MAX_HEADER;

/// The length of a plain message's header. The fastest send and receive are compiled for it.
pub const SHORT_HEADER: usize = 24;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Prefix {
    header: U16,
    payload: U16,
}

/// The bytes that a fragment takes in a frame.
#[inline(always)]
pub(super) const fn size(header: usize, payload: usize) -> usize {
    size_of::<Prefix>() + header + payload
}

/// Lays out a fragment that fills `room`, and returns the place for its payload.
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

/// The header and payload of a frame that is exactly one fragment with a [`SHORT_HEADER`].
#[inline(always)]
pub(super) fn read_short(frame: &[u8]) -> Option<(&[u8; SHORT_HEADER], &[u8])> {
    let (start, payload) = frame.split_first_chunk::<{ size(SHORT_HEADER, 0) }>()?;
    let (prefix, header) = Prefix::ref_from_prefix(start).ok()?;
    let is_exact =
        usize::from(prefix.header) == SHORT_HEADER && usize::from(prefix.payload) == payload.len();
    Some((header.try_into().ok()?, payload)).filter(|_| is_exact)
}

/// Passes on the header and payload of each fragment, up to the first that is not well formed.
#[inline(always)]
pub(super) fn read(
    mut frame: &[u8],
    mut deliver: impl FnMut(&[u8], &[u8]),
) -> Result<(), &'static str> {
    let malformed = || "a fragment that does not fit its frame";
    while !frame.is_empty() {
        let (prefix, rest) = Prefix::ref_from_prefix(frame).map_err(|_| malformed())?;
        let (header, rest) = rest.split_at_checked(prefix.header.into()).ok_or_else(malformed)?;
        let (payload, rest) = rest.split_at_checked(prefix.payload.into()).ok_or_else(malformed)?;
        if !(1..=MAX_HEADER).contains(&header.len()) {
            return Err("a header of an impossible length");
        }
        deliver(header, payload);
        frame = rest;
    }
    Ok(())
}
