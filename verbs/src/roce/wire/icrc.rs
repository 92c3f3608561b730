//! The invariant CRC (annex A17.3.3): CRC-32 from the IP header through the padding, with ones for
//! the fields that a router may change, after eight bytes of ones for InfiniBand's local header.

use crc32fast::Hasher;

/// Offsets in a frame.
const START: usize = 14 - 8;
const ID: usize = 18;
const HEADERS_END: usize = 54;
/// The traffic class, the time to live, both checksums, and the transport's congestion marks.
const VARIANT: [usize; 7] = [15, 22, 24, 25, 40, 41, 46];

/// The ICRC of a frame that ends where its ICRC would start.
#[inline]
pub(super) fn of(frame: &[u8]) -> u32 {
    let (headers, rest) = frame.split_first_chunk::<HEADERS_END>().expect("a packet has headers");
    let mut headers = *headers;
    headers[START..START + 8].fill(0xff);
    VARIANT.into_iter().for_each(|offset| headers[offset] = 0xff);
    let mut crc = Hasher::new();
    crc.update(&headers[START..]);
    crc.update(rest);
    crc.finalize()
}

/// Whether some other IP id would give the frame the ICRC `claimed`.
///
/// A CRC is linear. Changing the id by `e` changes it by `e·x⁸ⁿ`, where `n` counts the bytes from
/// the id to the end. The polynomial is primitive, so `x` has order 2³² − 1, and appending that
/// many zero bytes less `n` leaves `e` itself, which must have 16 bits.
pub(super) fn blames_the_id(frame: &[u8], claimed: u32) -> bool {
    let zeros = u64::from(u32::MAX) - (frame.len() - ID) as u64;
    let mut difference = Hasher::new_with_initial(of(frame) ^ claimed);
    difference.combine(&Hasher::new_with_initial_len(0, zeros));
    difference.finalize() <= u16::MAX.into()
}
