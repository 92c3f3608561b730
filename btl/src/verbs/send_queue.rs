//! A link's send queue: its slots, which requests are signalled, and what each completion releases.
//!
//! Requests are numbered from 1, and a completion retires its own and all before it.
//!
//! - **The completion queue cannot overrun.** A failure completes every request, signalled or not,
//!   so each reserves an entry until it is retired.
//! - **Nothing is stranded.** A post that holds a buffer or owes a report ends in a signalled
//!   request. What an idle link keeps is an unsignalled tail, shorter than half its queue, and all
//!   tails together get half the entries. So whoever finds no room has a completion on its way.

use std::collections::VecDeque;
use std::mem;

use byway_verbs::{
    Operation, Payload, ProtectionDomain, Provider, QueuePair, Refusal, SendChain, SendFlags,
};

use super::counters::Counters;
use super::pool::{Buffer, Pool};
use super::sizes::Sizes;
use crate::{Convertor, Token};

/// What all send queues share.
pub(super) struct Supplies<P: Provider> {
    pub(super) pool: Pool<P>,
    pub(super) counters: Counters,
    /// Completion-queue entries that no request or receive has reserved.
    entries: u32,
    /// How many more requests may join unsignalled tails.
    tail_allowance: u32,
}

impl<P: Provider> Supplies<P> {
    pub(super) fn new(domain: &ProtectionDomain<P>, sizes: &Sizes) -> byway_verbs::Result<Self> {
        let pool = Pool::new(domain, sizes.send_buffers, sizes.frame)?;
        let entries = sizes.completions - sizes.receive_buffers;
        Ok(Self { pool, counters: Counters::default(), entries, tail_allowance: entries / 2 })
    }
}

/// What is left to do when a request completes.
#[derive(Clone, Copy)]
pub(super) enum Sequel {
    /// Free the buffer that it sent.
    Free(Buffer),
    /// Report a put from registered memory.
    Put(Token),
    /// Report a get into registered memory.
    Get(Token),
    /// Copy what was read to the caller's memory, and report the get.
    BouncedGet(Token, Buffer, Convertor),
    /// Report the word at the start of the buffer.
    Atomic(Token, Buffer),
    /// Report a flush.
    Flush(Token),
    /// Report that the link works.
    Probe,
}

impl Sequel {
    pub(super) fn buffer(&self) -> Option<Buffer> {
        match *self {
            Self::Free(buffer) | Self::BouncedGet(_, buffer, _) | Self::Atomic(_, buffer) => {
                Some(buffer)
            }
            Self::Put(_) | Self::Get(_) | Self::Flush(_) | Self::Probe => None,
        }
    }

    /// Whether the request counts against the limit on reads in flight.
    fn is_read(&self) -> bool {
        !matches!(self, Self::Free(_) | Self::Put(_))
    }
}

/// A frame in a send buffer, with a slot reserved, that has yet to be posted.
#[derive(Clone, Copy)]
pub(super) struct HeldFrame {
    pub(super) buffer: Buffer,
    pub(super) len: usize,
}

pub(super) struct SendQueue<P: Provider> {
    pub(super) qp: QueuePair<P>,
    /// Slots that are not reserved.
    slots: u32,
    /// The numbers of the last request posted, and the last retired.
    posted: u64,
    retired: u64,
    /// Requests posted since the last signalled one.
    tail: u32,
    longest_tail: u32,
    /// Reads and atomics in flight.
    reads: u8,
    sequels: VecDeque<(u64, Sequel)>,
}

impl<P: Provider> SendQueue<P> {
    pub(super) fn new(qp: QueuePair<P>) -> Self {
        let slots = qp.capacity().depth;
        let sequels = VecDeque::with_capacity(slots as usize);
        let longest_tail = slots.saturating_sub(1) / 2;
        Self { qp, slots, posted: 0, retired: 0, tail: 0, longest_tail, reads: 0, sequels }
    }

    #[inline(always)]
    pub(super) fn fits_inline(&self, len: usize) -> bool {
        len <= self.qp.capacity().inline as usize
    }

    /// The number of the last request posted.
    pub(super) fn posted(&self) -> u64 {
        self.posted
    }

    #[inline(always)]
    pub(super) fn has_room(&self, supplies: &Supplies<P>) -> bool {
        self.slots > 0 && supplies.entries > 0
    }

    /// A device would queue a read past the limit, but would stall every fragment behind it.
    pub(super) fn may_read(&self) -> bool {
        self.qp.connection().is_some_and(|agreed| self.reads < agreed.initiator_reads)
    }

    /// Takes the room that [`has_room`](Self::has_room) found.
    #[inline(always)]
    pub(super) fn reserve(&mut self, supplies: &mut Supplies<P>) {
        self.slots -= 1;
        supplies.entries -= 1;
    }

    /// Posts one request, for which there must be room.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        supplies: &mut Supplies<P>,
        operation: Operation<'_, '_>,
        sequel: Option<Sequel>,
    ) -> Result<(), Refusal> {
        self.reserve(supplies);
        self.posted += 1;
        if let Some(sequel) = sequel {
            self.reads += u8::from(sequel.is_read());
            self.sequels.push_back((self.posted, sequel));
        }
        let flags = self.end_post(supplies, 1, sequel.is_some());
        self.qp.post(self.posted, flags, operation)
    }

    /// Posts frames with one doorbell. The first returns `credits`.
    pub(super) fn post_frames(
        &mut self,
        supplies: &mut Supplies<P>,
        frames: &[HeldFrame],
        mut credits: u32,
    ) -> Result<(), Refusal> {
        let first = self.posted + 1;
        let mut holds_buffers = false;
        for frame in frames {
            self.posted += 1;
            if self.fits_inline(frame.len) {
                // No one can take it before the post below has copied it.
                supplies.pool.give_back(frame.buffer);
                supplies.counters.inline_sends += 1;
            } else {
                self.sequels.push_back((self.posted, Sequel::Free(frame.buffer)));
                holds_buffers = true;
            }
        }
        let last_flags = self.end_post(supplies, frames.len() as u32, holds_buffers);
        let mut chain = SendChain::new();
        for (number, &HeldFrame { buffer, len }) in (first..).zip(frames) {
            let flags = if number == self.posted { last_flags } else { SendFlags::empty() };
            let data = if self.fits_inline(len) {
                // SAFETY: no request names the buffer of a held frame.
                Payload::Inline(&[&unsafe { supplies.pool.bytes(buffer) }[..len]])
            } else {
                Payload::Registered(&[supplies.pool.entry(buffer, len)])
            };
            let immediate = Some(mem::take(&mut credits));
            chain.push(number, flags, Operation::Send { data, immediate })?;
        }
        self.qp.post_chain(&mut chain).map_err(|error| error.refusal)
    }

    /// Accounts for a post of `count` requests, and gives the flags for the last of them.
    #[inline(always)]
    fn end_post(&mut self, supplies: &mut Supplies<P>, count: u32, awaited: bool) -> SendFlags {
        supplies.counters.work_requests += u64::from(count);
        supplies.counters.doorbells += 1;
        if !awaited
            && self.tail + count <= self.longest_tail
            && let Some(left) = supplies.tail_allowance.checked_sub(count)
        {
            supplies.tail_allowance = left;
            self.tail += count;
            return SendFlags::empty();
        }
        self.end_tail(supplies);
        SendFlags::SIGNALLED
    }

    #[cold]
    fn end_tail(&mut self, supplies: &mut Supplies<P>) {
        supplies.tail_allowance += mem::take(&mut self.tail);
        supplies.counters.signalled += 1;
    }

    /// Frees the slots of the requests up to `number`, which came from the device.
    #[inline]
    pub(super) fn retire(&mut self, supplies: &mut Supplies<P>, number: u64) {
        let count = number.clamp(self.retired, self.posted) - self.retired;
        self.retired += count;
        self.slots += count as u32;
        supplies.entries += count as u32;
    }

    pub(super) fn has_sequels(&self) -> bool {
        !self.sequels.is_empty()
    }

    /// The number and sequel of the oldest retired request that has one.
    #[inline]
    pub(super) fn next_sequel(&mut self) -> Option<(u64, Sequel)> {
        let (number, sequel) = self.sequels.pop_front_if(|(number, _)| *number <= self.retired)?;
        self.reads -= u8::from(sequel.is_read());
        Some((number, sequel))
    }

    /// Destroys the queue pair, and then gives back all that its requests held.
    pub(super) fn destroy(self, supplies: &mut Supplies<P>) {
        supplies.entries += self.qp.capacity().depth - self.slots;
        supplies.tail_allowance += self.tail;
        drop(self.qp);
        for buffer in self.sequels.iter().filter_map(|(_, sequel)| sequel.buffer()) {
            supplies.pool.give_back(buffer);
        }
    }
}
