//! What a packet of a reliable connection does: its opcode and extended headers (§9.2.1, §9.3).

use std::time::Duration;

use crate::{RemoteAddress, RemoteKey};

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub is_first: bool,
    pub is_last: bool,
}

/// A range of the responder's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub at: RemoteAddress,
    pub len: u32,
}

/// What an atomic does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    CompareSwap { expected: u64, new: u64 },
    FetchAdd(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Request(Request),
    Response(Response),
    /// A congestion notification packet, or CNP (annex A17.9.3).
    Congestion,
}

/// Only a last packet has an immediate value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Send {
        part: Part,
        immediate: Option<u32>,
    },
    /// The end of a send that also revokes a key.
    SendInvalidate {
        is_first: bool,
        key: RemoteKey,
    },
    /// Only the first packet says where the write goes.
    Write {
        to: Option<Extent>,
        is_last: bool,
        immediate: Option<u32>,
    },
    Read(Extent),
    Atomic(RemoteAddress, Update),
    /// An opcode that is reserved, or newer than this engine.
    Unknown(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response {
    Ack(Aeth),
    /// Part of what was read. The header is absent from a middle packet.
    Read(Part, Aeth),
    /// What the word held.
    Atomic(Aeth, u64),
}

/// The acknowledgement header (§9.3.5).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    pub syndrome: Syndrome,
    /// The messages that the responder has finished, in 24 bits.
    pub messages: u32,
}

/// §9.7.5.2.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Every packet up to this one arrived. It has a code for the receives that are posted.
    Ack(u8),
    /// This packet found no receive. It has a code for [how long](Self::delay) to wait.
    NotReady(u8),
    /// This packet was missed or refused.
    Nak(Nak),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence = 0,
    InvalidRequest = 1,
    Access = 2,
    Operation = 3,
}

impl Extent {
    /// What is left of it after `len` bytes.
    pub fn after(self, len: u32) -> Self {
        let address = self.at.address.wrapping_add(len.into());
        Self { at: RemoteAddress { address, ..self.at }, len: self.len - len }
    }
}

impl Syndrome {
    /// An ACK that does not count receives.
    pub const ACK: Self = Self::Ack(31);

    /// The wait that a `NotReady` code asks for: 10, 20, 30, 40, 60, 80, 120 µs and so on, with 0
    /// for the longest (§9.7.5.2.8).
    pub fn delay(code: u8) -> Duration {
        let step = if code == 0 { 32 } else { u64::from(code) };
        Duration::from_micros(10 * ((2 + step % 2) << (step / 2) >> 1))
    }

    fn decode(byte: u8) -> Option<Self> {
        let naks = [Nak::Sequence, Nak::InvalidRequest, Nak::Access, Nak::Operation];
        match (byte >> 5 & 3, byte & 31) {
            (0, code) => Some(Self::Ack(code)),
            (1, code) => Some(Self::NotReady(code)),
            (3, code) => naks.get(usize::from(code)).copied().map(Self::Nak),
            _ => None,
        }
    }

    fn encode(self) -> u8 {
        match self {
            Self::Ack(code) => code,
            Self::NotReady(code) => 1 << 5 | code,
            Self::Nak(nak) => 3 << 5 | nak as u8,
        }
    }
}

/// Sends and writes each have six opcodes: first, middle, last, last with an immediate value, only,
/// and only with one. Read responses have four: first, middle, last and only.
const SEND: u8 = 0;
pub const SEND_ONLY: u8 = SEND + 4;
pub const SEND_ONLY_IMMEDIATE: u8 = SEND + 5;
const WRITE: u8 = 6;
const READ: u8 = 12;
const READ_RESPONSE: u8 = 13;
const ACK: u8 = 17;
const ATOMIC_ACK: u8 = 18;
const COMPARE_SWAP: u8 = 19;
const FETCH_ADD: u8 = 20;
const SEND_LAST_INVALIDATE: u8 = 22;
const SEND_ONLY_INVALIDATE: u8 = 23;
/// Those from here on belong to other kinds of queue pair.
const OTHER_TRANSPORTS: u8 = 0x20;
const CONGESTION: u8 = 0x81;

impl Verb {
    /// Takes the extended headers from the front of `bytes`.
    #[inline(always)]
    pub(super) fn decode(opcode: u8, bytes: &mut &[u8]) -> Option<Self> {
        let mut from = Reader(bytes);
        let request = match opcode {
            SEND..READ => {
                let step = opcode % WRITE;
                let (is_first, is_last) = (step == 0 || step >= 4, step >= 2);
                let to = if opcode >= WRITE && is_first { Some(from.extent()?) } else { None };
                let immediate = if matches!(step, 3 | 5) { Some(from.u32()?) } else { None };
                match opcode {
                    ..WRITE => Request::Send { part: Part { is_first, is_last }, immediate },
                    WRITE.. => Request::Write { to, is_last, immediate },
                }
            }
            READ => Request::Read(from.extent()?),
            READ_RESPONSE..ACK => {
                let step = opcode - READ_RESPONSE;
                let part = Part { is_first: step == 0 || step == 3, is_last: step >= 2 };
                let absent = Aeth { syndrome: Syndrome::ACK, messages: 0 };
                let aeth = if step == 1 { absent } else { from.aeth()? };
                return Some(Self::Response(Response::Read(part, aeth)));
            }
            ACK => return Some(Self::Response(Response::Ack(from.aeth()?))),
            ATOMIC_ACK => return Some(Self::Response(Response::Atomic(from.aeth()?, from.u64()?))),
            COMPARE_SWAP | FETCH_ADD => {
                let (at, new, expected) = (from.address()?, from.u64()?, from.u64()?);
                match opcode {
                    FETCH_ADD => Request::Atomic(at, Update::FetchAdd(new)),
                    _ => Request::Atomic(at, Update::CompareSwap { expected, new }),
                }
            }
            SEND_LAST_INVALIDATE | SEND_ONLY_INVALIDATE => Request::SendInvalidate {
                is_first: opcode == SEND_ONLY_INVALIDATE,
                key: RemoteKey(from.u32()?),
            },
            CONGESTION => return from.take::<16>().map(|_| Self::Congestion),
            OTHER_TRANSPORTS.. => return None,
            _ => Request::Unknown(opcode),
        };
        Some(Self::Request(request))
    }

    #[inline(always)]
    pub(super) fn opcode(&self) -> u8 {
        let step = |is_first: bool, is_last, immediate: Option<u32>| match is_last {
            false => u8::from(!is_first),
            true => 2 + 2 * u8::from(is_first) + u8::from(immediate.is_some()),
        };
        match *self {
            Self::Request(request) => match request {
                Request::Send { part, immediate } => {
                    SEND + step(part.is_first, part.is_last, immediate)
                }
                Request::SendInvalidate { is_first: false, .. } => SEND_LAST_INVALIDATE,
                Request::SendInvalidate { is_first: true, .. } => SEND_ONLY_INVALIDATE,
                Request::Write { to, is_last, immediate } => {
                    WRITE + step(to.is_some(), is_last, immediate)
                }
                Request::Read(_) => READ,
                Request::Atomic(_, Update::CompareSwap { .. }) => COMPARE_SWAP,
                Request::Atomic(_, Update::FetchAdd(_)) => FETCH_ADD,
                Request::Unknown(opcode) => opcode,
            },
            Self::Response(Response::Read(part, _)) => {
                READ_RESPONSE + step(part.is_first, part.is_last, None).min(3)
            }
            Self::Response(Response::Ack(_)) => ACK,
            Self::Response(Response::Atomic(..)) => ATOMIC_ACK,
            Self::Congestion => CONGESTION,
        }
    }

    #[inline(always)]
    pub(super) fn extensions(&self) -> Extensions {
        let none = Extensions::default();
        match *self {
            Self::Request(request) => match request {
                Request::Send { immediate, .. } => {
                    immediate.into_iter().fold(none, Extensions::u32)
                }
                Request::SendInvalidate { key, .. } => none.u32(key.0),
                Request::Write { to, immediate, .. } => {
                    let start = to.into_iter().fold(none, Extensions::extent);
                    immediate.into_iter().fold(start, Extensions::u32)
                }
                Request::Read(extent) => none.extent(extent),
                Request::Atomic(at, Update::CompareSwap { expected, new }) => {
                    none.address(at).u64(new).u64(expected)
                }
                Request::Atomic(at, Update::FetchAdd(add)) => none.address(at).u64(add).u64(0),
                Request::Unknown(_) => none,
            },
            Self::Response(Response::Read(Part { is_first: false, is_last: false }, _)) => none,
            Self::Response(Response::Read(_, aeth) | Response::Ack(aeth)) => none.aeth(aeth),
            Self::Response(Response::Atomic(aeth, old)) => none.aeth(aeth).u64(old),
            Self::Congestion => none.u64(0).u64(0),
        }
    }
}

struct Reader<'a, 'b>(&'a mut &'b [u8]);

impl Reader<'_, '_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_be_bytes)
    }

    fn address(&mut self) -> Option<RemoteAddress> {
        Some(RemoteAddress { address: self.u64()?, key: RemoteKey(self.u32()?) })
    }

    fn extent(&mut self) -> Option<Extent> {
        Some(Extent { at: self.address()?, len: self.u32()? })
    }

    fn aeth(&mut self) -> Option<Aeth> {
        let word = self.u32()?;
        let syndrome = Syndrome::decode((word >> 24) as u8)?;
        Some(Aeth { syndrome, messages: word & super::LOW_24_BITS })
    }
}

/// Encoded extended headers. An atomic's are the longest.
#[derive(Default)]
pub(super) struct Extensions {
    words: [[u8; 4]; 7],
    len: usize,
}

impl Extensions {
    pub(super) fn as_chunks(&self) -> &[[u8; 4]] {
        &self.words[..self.len]
    }

    fn u32(mut self, word: u32) -> Self {
        self.words[self.len] = word.to_be_bytes();
        Self { len: self.len + 1, ..self }
    }

    fn u64(self, word: u64) -> Self {
        self.u32((word >> 32) as u32).u32(word as u32)
    }

    fn address(self, at: RemoteAddress) -> Self {
        self.u64(at.address).u32(at.key.0)
    }

    fn extent(self, extent: Extent) -> Self {
        self.address(extent.at).u32(extent.len)
    }

    fn aeth(self, aeth: Aeth) -> Self {
        self.u32(u32::from(aeth.syndrome.encode()) << 24 | aeth.messages & super::LOW_24_BITS)
    }
}
