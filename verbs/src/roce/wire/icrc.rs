//! The invariant CRC (annex A17.3.3): CRC-32 from the IP header through the padding, with ones for
//! the fields that a router may change, after eight bytes of ones for InfiniBand's local header.

use std::iter;

use crc32fast::Hasher;

use super::envelope::{Flow, Hosts, IPV4_LEN, UDP, UDP_LEN};
use super::{ICRC, crc};
use crate::keys::{Sink, Source, transfer};

/// The ICRC of a datagram that ends where its ICRC would start.
#[inline(always)]
pub(super) fn of(flow: &Flow, body: &[u8]) -> u32 {
    so_far(flow, body, body.len())
}

/// Copies a payload to its place in such a datagram, which is at `start`, and gives the ICRC.
#[inline(always)]
pub(super) fn fill<'a>(
    flow: &Flow,
    body: &mut [u8],
    start: usize,
    payload: impl IntoIterator<Item = Source<'a>>,
) -> u32 {
    let (len, mut payload) = (body.len(), payload.into_iter());
    if let Some(first) = payload.next() {
        let (headers, room) = body.split_at_mut(start);
        if room.len() >= crc::SHORTEST_COPY
            && let Some(icrc) = crc::copy(|| so_far(flow, headers, len), first, room)
        {
            return icrc;
        }
        transfer(iter::once(first).chain(payload), [Sink::from(room)]);
    }
    of(flow, body)
}

/// The CRC as far as the end of `start`, for a datagram that has `body_len` bytes before its ICRC.
#[inline(always)]
fn so_far(flow: &Flow, start: &[u8], body_len: usize) -> u32 {
    let (&transport, rest) = start.split_first_chunk().expect("a packet has a transport header");
    let word = u64::from_le_bytes;
    let len = |len: usize| u64::from((len as u16).swap_bytes());
    let udp_len = UDP_LEN + body_len + ICRC;
    let udp = u64::from(u32::from_le_bytes(flow.ports)) | len(udp_len) << 32 | 0xffff << 48;
    // The fifth byte has the congestion marks.
    let transport = word(transport) | 0xff << 32;
    // A CRC's register starts as ones, which cancel the first four bytes of ones.
    match &flow.hosts {
        Hosts::V4(hosts) => {
            let start = word([0xff, 0xff, 0xff, 0xff, 0x45, 0xff, 0, 0]);
            let middle = word([0, 0, 0, 0, 0xff, UDP, 0xff, 0xff]);
            let (start, id) = (start | len(IPV4_LEN + udp_len) << 48, u32::from_le_bytes(flow.id));
            crc::of([start, middle | u64::from(id), word(*hosts), udp, transport], rest)
        }
        Hosts::V6(hosts) => {
            let start = word([0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff]);
            let middle = word([0x6f, 0xff, 0xff, 0xff, 0, 0, UDP, 0xff]) | len(udp_len) << 32;
            let [a, b, c, d] = std::array::from_fn(|index| word(hosts.as_chunks().0[index]));
            crc::of([start, middle, a, b, c, d, udp, transport], rest)
        }
    }
}

/// Whether some other IPv4 id would give the datagram the ICRC `claimed`.
///
/// A CRC is linear. Changing the id by `e` changes it by `e·x⁸ⁿ`, where `n` counts the bytes from
/// the id to the end. The polynomial is primitive, so `x` has order 2³² − 1, and appending that
/// many zero bytes less `n` leaves `e` itself, which must have 16 bits.
pub(super) fn blames_the_id(flow: &Flow, body: &[u8], claimed: u32) -> bool {
    const BEFORE_THE_ID: usize = 4;
    let zeros = u64::from(u32::MAX) - (IPV4_LEN - BEFORE_THE_ID + UDP_LEN + body.len()) as u64;
    let mut difference = Hasher::new_with_initial(of(flow, body) ^ claimed);
    difference.combine(&Hasher::new_with_initial_len(0, zeros));
    matches!(flow.hosts, Hosts::V4(_)) && difference.finalize() <= u16::MAX.into()
}
