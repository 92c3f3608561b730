//! RoCEv2 packets as they cross the wire, with no knowledge of connections.
//!
//! ```text
//! Ethernet │ IP │ UDP │ base transport header │ extended headers │ payload │ pad │ ICRC
//! └───── Envelope ────┴─────────────────── Header ───────────────┘
//! ```
//!
//! Section numbers are those of the InfiniBand Architecture Specification, volume 1.

#[allow(unsafe_code)]
mod crc;
mod envelope;
mod icrc;
mod verb;

use std::net::IpAddr;

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use self::envelope::{Envelope, Flow, Hosts, TAG_LEN, Tag};
pub use self::verb::{Aeth, Extent, Nak, Part, Request, Response, Syndrome, Update, Verb};
pub use self::verb::{SEND_ONLY, SEND_ONLY_IMMEDIATE};
use crate::keys::Source;
use crate::provider::Psn;
use crate::{PartitionKey, QpNumber};

/// The most that a packet's IP length exceeds its path MTU: a write with an immediate value.
pub fn overhead(ip: IpAddr) -> usize {
    let ip = if ip.is_ipv4() { envelope::IPV4_LEN } else { envelope::IPV6_LEN };
    ip + envelope::UDP_LEN + size_of::<Bth>() + 20 + ICRC
}

const ICRC: usize = 4;
const LOW_24_BITS: u32 = (1 << 24) - 1;

/// The base transport header (§9.2).
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Bth {
    opcode: u8,
    /// From the top: solicited event, migration request, two bits of pad count, and the version.
    flags: u8,
    partition: U16,
    /// Congestion marks above the queue pair's number.
    destination: U32,
    /// The acknowledge request above the packet sequence number.
    sequence: U32,
}

impl Bth {
    const SOLICITED: u8 = 1 << 7;
    const VERSION: u8 = 0x0f;
    const BACKWARD_CONGESTION: u32 = 1 << 30;
    const ACK_REQUEST: u32 = 1 << 31;
}

/// A packet's transport headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub verb: Verb,
    pub partition: PartitionKey,
    pub destination: QpNumber,
    pub psn: Psn,
    pub wants_ack: bool,
    pub is_solicited: bool,
}

/// Why a frame is not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// It is not an unfragmented UDP datagram with a plain IP header.
    OtherProtocol,
    /// Its lengths, IP checksum or transport version are wrong.
    Malformed,
}

/// A datagram whose lengths agree. Nothing in it is to be believed until its ICRC has been checked.
#[derive(Debug)]
pub struct Packet<'a> {
    pub flow: &'a Flow,
    pub header: Header,
    pub payload: &'a [u8],
    /// The datagram up to its ICRC.
    body: &'a [u8],
    icrc: &'a [u8; ICRC],
}

impl<'a> Packet<'a> {
    /// `None` if it is malformed.
    #[inline(always)]
    pub fn parse(flow: &'a Flow, datagram: &'a [u8]) -> Option<Self> {
        Self::parse_as(*datagram.first()?, flow, datagram)
    }

    /// The same, for a caller that knows the datagram's first byte.
    #[inline(always)]
    pub fn parse_as(opcode: u8, flow: &'a Flow, datagram: &'a [u8]) -> Option<Self> {
        let (body, icrc) = datagram.split_last_chunk::<ICRC>()?;
        let (bth, mut rest) = Bth::ref_from_prefix(body).ok()?;
        if bth.flags & Bth::VERSION != 0 || !body.len().is_multiple_of(4) {
            return None;
        }
        let header = Header {
            verb: Verb::decode(opcode, &mut rest)?,
            partition: PartitionKey(bth.partition.get()),
            destination: QpNumber(bth.destination.get() & LOW_24_BITS),
            psn: Psn(bth.sequence.get() & LOW_24_BITS),
            wants_ack: bth.sequence.get() & Bth::ACK_REQUEST != 0,
            is_solicited: bth.flags & Bth::SOLICITED != 0,
        };
        let payload = &rest[..rest.len().checked_sub(usize::from(bth.flags >> 4 & 3))?];
        Some(Self { flow, header, payload, body, icrc })
    }

    /// Whether its ICRC is right.
    #[inline(always)]
    pub fn is_intact(&self) -> bool {
        icrc::of(self.flow, self.body) == u32::from_le_bytes(*self.icrc)
    }

    /// Whether its ICRC would be right with some other IPv4 id. This misses one error in 65,536.
    #[inline(always)]
    pub fn is_intact_but_for_its_id(&self) -> bool {
        icrc::blames_the_id(self.flow, self.body, u32::from_le_bytes(*self.icrc))
    }
}

/// Builds a packet in the room that `allocate` gives for its datagram. The pieces of the
/// payload have `payload_len` bytes between them.
#[inline(always)]
pub fn encode<'a, 'b>(
    flow: &Flow,
    header: &Header,
    payload_len: usize,
    payload: impl IntoIterator<Item = Source<'b>>,
    allocate: impl FnOnce(usize) -> &'a mut [u8],
) {
    let extensions = header.verb.extensions();
    let extensions = extensions.as_chunks();
    let (start, padded_len) =
        (size_of::<Bth>() + 4 * extensions.len(), payload_len.next_multiple_of(4));
    let flag = |is_set: bool, bit: u32| if is_set { bit } else { 0 };
    let congestion = flag(header.verb == Verb::Congestion, Bth::BACKWARD_CONGESTION);
    let pad = (padded_len - payload_len) as u8;
    let bth = Bth {
        opcode: header.verb.opcode(),
        flags: if header.is_solicited { Bth::SOLICITED } else { 0 } | pad << 4,
        partition: header.partition.0.into(),
        destination: (congestion | header.destination.0).into(),
        sequence: (flag(header.wants_ack, Bth::ACK_REQUEST) | header.psn.0).into(),
    };
    let datagram = allocate(start + padded_len + ICRC);
    let (body, icrc) = datagram.split_last_chunk_mut().expect("it has the length asked for");
    // The pad. If there is none, the rest overwrites this.
    *body.last_chunk_mut().expect("it has a header") = [0; 4];
    let (base, extended) = body[..start].split_at_mut(size_of::<Bth>());
    base.copy_from_slice(bth.as_bytes());
    extended.as_chunks_mut().0.iter_mut().zip(extensions).for_each(|(to, from)| *to = *from);
    *icrc = icrc::fill(flow, body, start, payload).to_le_bytes();
}

/// Puts a damaged datagram in a frame, with the ICRC that fits it.
#[cfg(any(test, feature = "testing"))]
pub fn mend(envelope: &Envelope, datagram: &[u8]) -> Vec<u8> {
    let mut frame = [&vec![0; envelope.len()], datagram].concat();
    if let Some((body, icrc)) = envelope.wrap(&mut frame).split_last_chunk_mut()
        && body.len() >= size_of::<Bth>()
    {
        *icrc = icrc::of(envelope.flow(), body).to_le_bytes();
    }
    frame
}
