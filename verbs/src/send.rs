//! Send-queue requests, encoded once, in the layout of `ibv_send_wr`.
//!
//! Only the fields that an operation uses are written, and encoding is inlined, so a caller that
//! names its operation pays for a few stores. A [`SendRequest`] is only ever lent to a provider,
//! and its pointers are valid for the loan. Lengths are checked here before it is lent, because
//! drivers add up inline lengths in 32 bits before they copy.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::{LocalKey, PostError, Refusal, RemoteAddress, RemoteKey, Sge};

/// The longest scatter list, whatever the device allows.
pub(crate) const MAX_ENTRIES: usize = 32;

/// The values of `ibv_wr_opcode`.
pub(crate) mod opcode {
    pub const WRITE: u32 = 0;
    pub const WRITE_IMMEDIATE: u32 = 1;
    pub const SEND: u32 = 2;
    pub const SEND_IMMEDIATE: u32 = 3;
    pub const READ: u32 = 4;
    pub const COMPARE_SWAP: u32 = 5;
    pub const FETCH_ADD: u32 = 6;
}

/// `IBV_SEND_INLINE`. It turns off the key check, so only a [`Payload::Inline`] may set it.
pub(crate) const INLINE: u32 = 1 << 3;

/// The size of a send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendCapacity {
    /// Requests whose slots have not been freed; see [`SendFlags::SIGNALLED`].
    pub depth: u32,
    /// Scatter entries, or pieces of inline data, in each.
    pub entries: u32,
    /// Bytes of inline data in each. This one is a wish: a queue pair gets as much of it as the
    /// device allows, and [`capacity`](crate::QueuePair::capacity) says how much that is.
    pub inline: u32,
}

bitflags::bitflags! {
    /// How a request is run and reported.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct SendFlags: u32 {
        /// Start only after earlier reads and atomics have finished.
        const FENCE = 1 << 0;
        /// Complete even on success. Polling that completion frees this request's slot and those of
        /// the unsignalled requests before it, so a queue with none signalled fills up for good.
        const SIGNALLED = 1 << 1;
        /// Notify a receiver that is armed with [`Wake::Solicited`](crate::Wake::Solicited).
        const SOLICITED = 1 << 2;
        /// Nobody is waiting for the completion, so [Byway's own engine](crate::roce) need not ask
        /// for an acknowledgement at once. It is only for that provider: give it to no other.
        const UNHURRIED = 1 << 16;
    }
}

/// The bytes of a send or a write. Either list counts against [`SendCapacity::entries`], apart from
/// its empty members.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Payload<'list, 'data> {
    /// Any memory. It is copied into the send queue by the post, and is then free.
    Inline(&'list [&'data [u8]]),
    /// Registered memory. It is read at some time before the request completes.
    Registered(&'list [Sge]),
}

/// What a send-queue request does.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
#[non_exhaustive]
pub enum Operation<'list, 'data> {
    /// Sends `data` into the peer's next receive, whose completion carries `immediate`.
    Send { data: Payload<'list, 'data>, immediate: Option<u32> },
    /// Writes `data` at `to`. With `immediate`, it also completes the peer's next receive.
    Write { data: Payload<'list, 'data>, to: RemoteAddress, immediate: Option<u32> },
    /// Fills `into` from the bytes at `from`.
    Read { into: &'list [Sge], from: RemoteAddress },
    /// Stores `new` in the aligned word `at` if it holds `expected`. What it held goes to `old`.
    CompareSwap { at: RemoteAddress, expected: u64, new: u64, old: Sge },
    /// Adds `add` to the aligned word `at`. What it held goes to `old`.
    FetchAdd { at: RemoteAddress, add: u64, old: Sge },
}

/// An [`Operation`] without its local memory, as a provider sees it.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Send { immediate: Option<u32> },
    Write { to: RemoteAddress, immediate: Option<u32> },
    Read { from: RemoteAddress },
    CompareSwap { at: RemoteAddress, expected: u64, new: u64 },
    FetchAdd { at: RemoteAddress, add: u64 },
}

/// A send-queue request, as a provider sees it.
#[repr(C)]
pub struct SendRequest {
    pub(crate) id: u64,
    pub(crate) next: *const Self,
    pub(crate) entries: *const Sge,
    pub(crate) entry_count: u32,
    pub(crate) opcode: u32,
    pub(crate) flags: u32,
    /// In network byte order.
    pub(crate) immediate: u32,
    pub(crate) target: Target,
    _other_transports: MaybeUninit<[u64; 7]>,
}

/// Which field is initialised follows from the opcode.
#[repr(C)]
pub(crate) union Target {
    none: (),
    rdma: Rdma,
    atomic: Atomic,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Rdma {
    pub(crate) address: u64,
    pub(crate) key: RemoteKey,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Atomic {
    pub(crate) address: u64,
    pub(crate) compare_or_add: u64,
    pub(crate) swap: u64,
    pub(crate) key: RemoteKey,
}

impl Target {
    #[inline(always)]
    fn rdma(RemoteAddress { address, key }: RemoteAddress) -> Self {
        Self { rdma: Rdma { address, key } }
    }

    #[inline(always)]
    fn atomic(
        RemoteAddress { address, key }: RemoteAddress,
        compare_or_add: u64,
        swap: u64,
    ) -> Self {
        Self { atomic: Atomic { address, compare_or_add, swap, key } }
    }
}

/// What a request needs of its send queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct Demand {
    pub(crate) entries: usize,
    pub(crate) inline: usize,
}

impl Demand {
    #[inline(always)]
    pub(crate) fn check(self, capacity: &SendCapacity) -> Result<(), Refusal> {
        if self.inline > capacity.inline as usize {
            Err(Refusal::InlineTooLong)
        } else if self.entries > capacity.entries as usize {
            Err(Refusal::TooManyEntries)
        } else {
            Ok(())
        }
    }
}

impl SendRequest {
    /// Encodes a request that ends a chain, with its list at the front of `room`.
    #[inline(always)]
    pub(crate) fn encode(
        id: u64,
        flags: SendFlags,
        operation: Operation<'_, '_>,
        room: &mut [MaybeUninit<Sge>],
    ) -> Result<(Self, Demand), Refusal> {
        use Payload::{Inline, Registered};

        let (opcode, data, target, immediate) = match operation {
            Operation::Send { data, immediate } => {
                let opcode = immediate.map_or(opcode::SEND, |_| opcode::SEND_IMMEDIATE);
                (opcode, data, Target { none: () }, immediate)
            }
            Operation::Write { data, to, immediate } => {
                let opcode = immediate.map_or(opcode::WRITE, |_| opcode::WRITE_IMMEDIATE);
                (opcode, data, Target::rdma(to), immediate)
            }
            Operation::Read { into, from } => {
                (opcode::READ, Registered(into), Target::rdma(from), None)
            }
            Operation::CompareSwap { at, expected, new, ref old } => (
                opcode::COMPARE_SWAP,
                atomic_result(at, old)?,
                Target::atomic(at, expected, new),
                None,
            ),
            Operation::FetchAdd { at, add, ref old } => {
                (opcode::FETCH_ADD, atomic_result(at, old)?, Target::atomic(at, add, 0), None)
            }
        };
        let mut flags = (flags & SendFlags::all()).bits();
        let demand = match data {
            Registered(list) => {
                Demand { entries: Sge::pack(list.iter().copied(), room)?, inline: 0 }
            }
            Inline(pieces) => {
                flags |= INLINE;
                // A length that is cut short here makes `inline` too large for any queue.
                let list = pieces.iter().map(|piece| Sge {
                    address: piece.as_ptr().expose_provenance() as u64,
                    len: piece.len() as u32,
                    key: LocalKey(0),
                });
                let inline = pieces.iter().map(|piece| piece.len()).fold(0, usize::saturating_add);
                Demand { entries: Sge::pack(list, room)?, inline }
            }
        };
        let request = Self {
            id,
            next: ptr::null(),
            entries: room.as_ptr().cast(),
            entry_count: demand.entries as u32,
            opcode,
            flags,
            immediate: immediate.unwrap_or(0).to_be(),
            target,
            _other_transports: MaybeUninit::uninit(),
        };
        Ok((request, demand))
    }

    /// The id for its completion.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How it is run and reported.
    pub fn flags(&self) -> SendFlags {
        SendFlags::from_bits_truncate(self.flags)
    }

    /// What it does.
    pub fn action(&self) -> Action {
        let immediate = matches!(self.opcode, opcode::SEND_IMMEDIATE | opcode::WRITE_IMMEDIATE)
            .then_some(u32::from_be(self.immediate));
        match self.opcode {
            opcode::WRITE | opcode::WRITE_IMMEDIATE | opcode::READ => {
                // SAFETY: `encode` wrote this field for these opcodes.
                let Rdma { address, key } = unsafe { self.target.rdma };
                let remote = RemoteAddress { address, key };
                match self.opcode {
                    opcode::READ => Action::Read { from: remote },
                    _ => Action::Write { to: remote, immediate },
                }
            }
            opcode::COMPARE_SWAP | opcode::FETCH_ADD => {
                // SAFETY: `encode` wrote this field for these opcodes.
                let Atomic { address, compare_or_add, swap, key } = unsafe { self.target.atomic };
                let at = RemoteAddress { address, key };
                match self.opcode {
                    opcode::FETCH_ADD => Action::FetchAdd { at, add: compare_or_add },
                    _ => Action::CompareSwap { at, expected: compare_or_add, new: swap },
                }
            }
            _ => Action::Send { immediate },
        }
    }

    /// Its registered memory, with the keys unchecked. Empty if the data is inline.
    pub fn entries(&self) -> &[Sge] {
        if self.flags & INLINE == 0 { self.list() } else { &[] }
    }

    /// The pieces of its inline data, if it is an inline request.
    pub fn inline(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let pieces = self.list().iter().map(|piece| {
            let start = ptr::with_exposed_provenance(piece.address as usize);
            // SAFETY: with `INLINE` set, each entry is a slice borrowed until the post ends.
            unsafe { slice::from_raw_parts(start, piece.len as usize) }
        });
        (self.flags & INLINE != 0).then_some(pieces)
    }

    fn list(&self) -> &[Sge] {
        // SAFETY: a request is lent only while its entries are initialised and in place.
        unsafe { slice::from_raw_parts(self.entries, self.entry_count as usize) }
    }
}

/// The list for an atomic's result. A malformed atomic is refused here, since some devices would
/// refuse it and others fail the queue pair.
#[inline(always)]
fn atomic_result(at: RemoteAddress, old: &Sge) -> Result<Payload<'_, 'static>, Refusal> {
    if old.len != 8 {
        Err(Refusal::AtomicLength)
    } else if !at.address.is_multiple_of(8) {
        Err(Refusal::AtomicAlignment)
    } else {
        Ok(Payload::Registered(slice::from_ref(old)))
    }
}

/// Hands one request to `submit`.
#[inline(always)]
pub(crate) fn post(
    id: u64,
    flags: SendFlags,
    operation: Operation<'_, '_>,
    capacity: &SendCapacity,
    submit: impl FnOnce(&[SendRequest]) -> Result<(), PostError>,
) -> Result<(), Refusal> {
    let mut room = [const { MaybeUninit::uninit() }; MAX_ENTRIES];
    let (request, demand) = SendRequest::encode(id, flags, operation, &mut room)?;
    demand.check(capacity)?;
    submit(slice::from_ref(&request)).map_err(|error| error.refusal)
}
