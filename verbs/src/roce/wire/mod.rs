//! RoCEv2 packets as they cross the wire, with no knowledge of connections.
//!
//! ```text
//! Ethernet │ IPv4 │ UDP │ base transport header │ extended headers │ payload │ pad │ ICRC
//! └────── Envelope ─────┴─────────────────── Header ───────────────┘
//! ```
//!
//! Section numbers are those of the InfiniBand Architecture Specification, volume 1.

mod envelope;
mod icrc;
mod verb;

use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use self::envelope::{Envelope, Place};
pub use self::verb::{Aeth, Extent, Nak, Part, Request, Response, Syndrome, Update, Verb};
use crate::provider::Psn;
use crate::{PartitionKey, QpNumber};

/// The most that a packet's IP length exceeds its path MTU: a write with an immediate value.
pub const OVERHEAD: usize = 20 + 8 + size_of::<Bth>() + 20 + ICRC;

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
    /// It is not an unfragmented UDP datagram with a plain IPv4 header.
    OtherProtocol,
    /// Its lengths, IP checksum or transport version are wrong.
    Malformed,
}

/// A frame whose lengths agree. Nothing in it is to be believed until its ICRC has been checked.
#[derive(Debug)]
pub struct Packet<'a> {
    pub envelope: &'a Envelope,
    pub header: Header,
    pub payload: &'a [u8],
    /// The frame up to its ICRC.
    covered: &'a [u8],
    icrc: u32,
}

impl<'a> Packet<'a> {
    #[inline]
    pub fn parse(frame: &'a [u8]) -> Result<Self, Flaw> {
        let (envelope, datagram) = Envelope::open(frame)?;
        Self::within(frame, envelope, datagram).ok_or(Flaw::Malformed)
    }

    #[inline]
    fn within(frame: &'a [u8], envelope: &'a Envelope, datagram: &'a [u8]) -> Option<Self> {
        let (body, icrc) = datagram.split_last_chunk::<ICRC>()?;
        let (bth, mut rest) = Bth::ref_from_prefix(body).ok()?;
        if bth.flags & Bth::VERSION != 0 || !body.len().is_multiple_of(4) {
            return None;
        }
        let header = Header {
            verb: Verb::decode(bth.opcode, &mut rest)?,
            partition: PartitionKey(bth.partition.get()),
            destination: QpNumber(bth.destination.get() & LOW_24_BITS),
            psn: Psn(bth.sequence.get() & LOW_24_BITS),
            wants_ack: bth.sequence.get() & Bth::ACK_REQUEST != 0,
            is_solicited: bth.flags & Bth::SOLICITED != 0,
        };
        let payload = &rest[..rest.len().checked_sub(usize::from(bth.flags >> 4 & 3))?];
        let covered = &frame[..size_of::<Envelope>() + body.len()];
        Some(Self { envelope, header, payload, covered, icrc: u32::from_le_bytes(*icrc) })
    }

    /// Whether its ICRC is right.
    #[inline]
    pub fn is_intact(&self) -> bool {
        icrc::of(self.covered) == self.icrc
    }

    /// Whether its ICRC would be right with some other IP id. This misses one error in 65,536.
    pub fn is_intact_but_for_its_id(&self) -> bool {
        icrc::blames_the_id(self.covered, self.icrc)
    }
}

/// Builds a packet in the frame that `allocate` gives for its length. `fill` writes the payload.
#[inline]
pub fn encode<'a>(
    envelope: &Envelope,
    header: &Header,
    payload_len: usize,
    allocate: impl FnOnce(usize) -> &'a mut [u8],
    fill: impl FnOnce(&mut [u8]),
) {
    let extensions = header.verb.extensions();
    let extensions = extensions.as_slice();
    let pad = payload_len.wrapping_neg() % 4;
    let flag = |is_set: bool, bit: u32| if is_set { bit } else { 0 };
    let congestion = flag(header.verb == Verb::Congestion, Bth::BACKWARD_CONGESTION);
    let bth = Bth {
        opcode: header.verb.opcode(),
        flags: if header.is_solicited { Bth::SOLICITED } else { 0 } | (pad as u8) << 4,
        partition: header.partition.0.into(),
        destination: (congestion | header.destination.0).into(),
        sequence: (flag(header.wants_ack, Bth::ACK_REQUEST) | header.psn.0).into(),
    };
    let datagram_len = size_of::<Bth>() + extensions.len() + payload_len + pad + ICRC;
    let frame = allocate(size_of::<Envelope>() + datagram_len);
    let (covered, icrc) = frame.split_at_mut(frame.len() - ICRC);

    let mut rest = &mut *covered;
    let mut next = |len| rest.split_off_mut(..len).expect("the frame has every part");
    next(size_of::<Envelope>()).copy_from_slice(envelope.sealed(datagram_len).as_bytes());
    next(size_of::<Bth>()).copy_from_slice(bth.as_bytes());
    next(extensions.len()).copy_from_slice(extensions);
    fill(next(payload_len));
    next(pad).fill(0);
    icrc.copy_from_slice(&icrc::of(covered).to_le_bytes());
}

/// Gives a damaged UDP frame the lengths, IP checksum and ICRC that fit it.
#[cfg(any(test, feature = "testing"))]
pub fn mend(frame: &mut [u8]) {
    if Envelope::open(frame).err() != Some(Flaw::OtherProtocol)
        && let Ok((envelope, datagram)) = Envelope::mut_from_prefix(frame)
        && datagram.len() >= size_of::<Bth>() + ICRC
    {
        *envelope = envelope.sealed(datagram.len());
        let (covered, icrc) = frame.split_at_mut(frame.len() - ICRC);
        icrc.copy_from_slice(&icrc::of(covered).to_le_bytes());
    }
}
