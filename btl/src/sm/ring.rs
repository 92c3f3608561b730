//! One direction of a pair: a ring with one producer and one consumer.
//!
//! Every fragment takes one slot, which is a cache line. A slot's first word holds the lengths and
//! a stamp, and storing that word publishes the fragment, so a small one costs a single line. What
//! does not fit the slot goes to a bulk area, where both ends work out the same place for it.
//!
//! The consumer reports how far it has come only now and then. It never sits on more than an
//! eighth of the bulk area or a quarter of the slots, so a full ring always has something to read.

use std::slice::from_raw_parts;

use crate::convertor::prefetch;
use crate::sync::{AtomicU64, Ordering};
use crate::{Appetite, Batch, Error, MAX_HEADER, PeerIndex, Sink};

const LINE: usize = 64;
/// The bytes of a slot after its first word.
const INLINE: usize = LINE - size_of::<AtomicU64>();
const PAGE: usize = 4096;
pub const MAX_PAYLOAD: usize = 64 << 10;
/// With the gap that wrapping leaves, the longest payload must fit an almost empty bulk area.
pub const SMALL_BULK: u32 = 4 * MAX_PAYLOAD as u32;
/// More than a core's own cache holds. By the time that a line comes round again it has moved to
/// the shared cache, from which it is quicker to take than from the other core.
pub const LARGE_BULK: u32 = 2 << 20;

/// Enough slots to cover the time that a line takes to cross between distant cores.
const CLAIM_AHEAD: u32 = 16;

/// Both ends' positions count up for ever, and wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    slot: u32,
    bulk: u32,
}

impl Position {
    #[inline(always)]
    fn ahead(self, slots: u32) -> Self {
        Self { slot: self.slot.wrapping_add(slots), ..self }
    }

    fn load(word: &AtomicU64) -> Self {
        let word = word.load(Ordering::Acquire);
        Self { slot: word as u32, bulk: (word >> 32) as u32 }
    }

    fn store(self, word: &AtomicU64) {
        word.store(u64::from(self.bulk) << 32 | u64::from(self.slot), Ordering::Release);
    }
}

/// Where a fragment's parts lie, and the position after it.
struct Place {
    header: *mut u8,
    payload: *mut u8,
    next: Position,
}

impl Place {
    /// # Safety
    /// A fragment of these lengths must lie here, unchanged for `'a`.
    #[inline(always)]
    unsafe fn parts<'a>(&self, header_len: usize, len: usize) -> (&'a [u8], &'a [u8]) {
        // SAFETY: passed on to the caller.
        unsafe { (from_raw_parts(self.header, header_len), from_raw_parts(self.payload, len)) }
    }
}

/// The dimensions of a ring.
#[derive(Clone, Copy)]
pub struct Size {
    /// A power of two.
    pub slots: u32,
    /// [`SMALL_BULK`] or [`LARGE_BULK`].
    pub bulk: u32,
}

impl Size {
    /// The bytes that such a ring takes, which are whole pages.
    pub const fn bytes(self) -> usize {
        (self.bulk as usize + (2 + self.slots as usize) * LINE).next_multiple_of(PAGE)
    }
}

/// The shared part of a ring: the bulk area, the consumer's position on its own lines, the slots.
#[derive(Clone, Copy)]
pub struct Ring {
    slots: *mut u8,
    mask: u32,
    bulk: u32,
}

impl Ring {
    /// # Safety
    /// `memory` must be [`Size::bytes`] bytes, aligned to a line and zeroed at first, that outlive
    /// the ring and serve one producer and one consumer. The size must be valid.
    pub unsafe fn new(memory: *mut u8, Size { slots, bulk }: Size) -> Self {
        Self { slots: memory.wrapping_add(bulk as usize + 2 * LINE), mask: slots - 1, bulk }
    }

    #[inline(always)]
    fn consumed(&self) -> &AtomicU64 {
        // SAFETY: this word lies two lines before the slots, and is only accessed atomically.
        unsafe { AtomicU64::from_ptr(self.slots.sub(2 * LINE).cast()) }
    }

    #[inline(always)]
    fn slot(&self, at: Position) -> *mut u8 {
        self.slots.wrapping_add((at.slot & self.mask) as usize * LINE)
    }

    #[inline(always)]
    fn word(&self, at: Position) -> &AtomicU64 {
        // SAFETY: the slot is masked into the ring, and its first word is only accessed atomically.
        unsafe { AtomicU64::from_ptr(self.slot(at).cast()) }
    }

    /// The lengths of a fragment's header and payload, if it is published.
    #[inline(always)]
    fn published(&self, at: Position) -> Option<(usize, usize)> {
        let word = self.word(at).load(Ordering::Acquire);
        ((word >> 32) as u32 == at.slot.wrapping_add(1))
            .then_some(((word >> 24) as u8 as usize, word as usize & 0xff_ffff))
    }

    /// The place is inside the ring if the lengths are within [`MAX_HEADER`] and [`MAX_PAYLOAD`].
    #[inline(always)]
    fn place(&self, at: Position, header_len: usize, len: usize) -> Place {
        let inline = self.slot(at).wrapping_add(LINE - INLINE);
        let mut next = at.ahead(1);
        if header_len + len <= INLINE {
            return Place { header: inline, payload: inline.wrapping_add(header_len), next };
        }
        let spilled = if header_len > INLINE { MAX_HEADER } else { 0 };
        let size = (spilled + len.next_multiple_of(LINE)) as u32;
        // The hardware prefetches to the end of a page, so a long payload starts on one.
        if len >= PAGE {
            next.bulk = next.bulk.wrapping_add(next.bulk.wrapping_neg() % PAGE as u32);
        }
        let mut room = self.bulk - (next.bulk & (self.bulk - 1));
        if size > room {
            (next.bulk, room) = (next.bulk.wrapping_add(room), self.bulk);
        }
        next.bulk = next.bulk.wrapping_add(size);
        let bulk = self.slots.wrapping_sub(2 * LINE + room as usize);
        let header = if spilled > 0 { bulk } else { inline };
        Place { header, payload: bulk.wrapping_add(spilled), next }
    }
}

/// The sending end.
pub struct Producer {
    ring: Ring,
    head: Position,
    /// The consumer's position when we last looked.
    consumed: Position,
    /// The last reservation failed, so someone waits for room.
    blocked: bool,
}

impl Producer {
    pub fn new(ring: Ring) -> Self {
        Self { ring, head: Position::default(), consumed: Position::default(), blocked: false }
    }

    #[inline(always)]
    fn has_room_up_to(&self, next: Position) -> bool {
        self.head.slot.wrapping_sub(self.consumed.slot) <= self.ring.mask
            && (next.bulk == self.head.bulk
                || next.bulk.wrapping_sub(self.consumed.bulk) <= self.ring.bulk)
    }

    /// The room for the next fragment's payload, unless the ring is full. The consumer sees nothing
    /// until [`publish`](Self::publish).
    #[inline(always)]
    pub fn reserve(&mut self, header_len: usize, len: usize) -> Option<&mut [u8]> {
        assert!(header_len <= MAX_HEADER && len <= MAX_PAYLOAD);
        let place = self.ring.place(self.head, header_len, len);
        if !self.has_room_up_to(place.next) {
            self.consumed = Position::load(self.ring.consumed());
            self.blocked = !self.has_room_up_to(place.next);
            if self.blocked {
                return None;
            }
        }
        // SAFETY: `place` keeps the payload inside the ring, and the consumer is done with it.
        Some(unsafe { std::slice::from_raw_parts_mut(place.payload, len) })
    }

    /// Asks for the line of a slot that a burst is about to reach, so that the store to it does
    /// not have to wait for the consumer's core to give it up.
    #[inline(always)]
    pub fn claim_ahead(&self) {
        prefetch::<true>(self.ring.slot(self.head.ahead(CLAIM_AHEAD)));
    }

    /// Publishes a fragment. Its header goes in only now: the consumer is polling that line, and
    /// would take it back while a long payload was written.
    ///
    /// # Safety
    /// The last reservation must have been for these lengths, and must have succeeded.
    #[inline(always)]
    pub unsafe fn publish(&mut self, header: &[u8], len: usize) {
        let Place { header: room, next, .. } = self.ring.place(self.head, header.len(), len);
        // SAFETY: the place is the one that was reserved.
        unsafe { room.copy_from_nonoverlapping(header.as_ptr(), header.len()) };
        let word = u64::from(next.slot) << 32 | (header.len() as u64) << 24 | len as u64;
        let at = std::mem::replace(&mut self.head, next);
        self.ring.word(at).store(word, Ordering::Release);
    }

    /// Whether room has come since a reservation failed. It says so only once.
    pub fn is_unblocked(&mut self) -> bool {
        let unblocked = self.blocked && Position::load(self.ring.consumed()) != self.consumed;
        self.blocked &= !unblocked;
        unblocked
    }
}

/// The receiving end.
pub struct Consumer {
    ring: Ring,
    tail: Position,
    /// The producer is told of our position once either part of it reaches this.
    report_at: Position,
}

impl Consumer {
    pub fn new(ring: Ring) -> Self {
        let mut consumer = Self { ring, tail: Position::default(), report_at: Position::default() };
        consumer.plan_report();
        consumer
    }

    #[inline(always)]
    fn plan_report(&mut self) {
        self.report_at = Position {
            slot: self.tail.slot.wrapping_add(self.ring.mask / 4 + 1),
            bulk: self.tail.bulk.wrapping_add(self.ring.bulk / 8),
        };
    }

    pub fn is_empty(&self) -> bool {
        self.ring.published(self.tail).is_none()
    }

    /// The fragments taken so far, wrapping.
    pub fn count(&self) -> u32 {
        self.tail.slot
    }

    /// Gives `sink` the published fragments, until it is sated or some room is due. Says whether the
    /// producer was given room, for which it may be asleep.
    #[inline(always)]
    pub fn deliver(&mut self, peer: PeerIndex, sink: &mut impl Sink) -> Result<bool, Error> {
        loop {
            let (ring, at) = (self.ring, self.tail);
            let Some((header_len, len)) = ring.published(at) else { return Ok(false) };
            let place = ring.place(at, header_len, len);
            if header_len + len > INLINE {
                if header_len > MAX_HEADER || len > MAX_PAYLOAD {
                    return Err(Error::Malformed("a fragment longer than a ring allows"));
                }
                self.tail.bulk = place.next.bulk;
                if place.next.bulk.wrapping_sub(self.report_at.bulk).cast_signed() >= 0 {
                    self.report_at.slot = place.next.slot;
                }
            }
            self.tail.slot = place.next.slot;
            // SAFETY: `place` keeps both parts inside the ring. The acquiring load saw them
            // published, and the producer leaves them alone until it hears that we are past them.
            let (header, payload) = unsafe { place.parts(header_len, len) };
            let appetite = sink.fragment(peer, header, payload);
            if self.tail.slot == self.report_at.slot {
                self.tail.store(self.ring.consumed());
                self.plan_report();
                return Ok(true);
            }
            if appetite == Appetite::Sated
                || (header_len + len <= INLINE && sink.skim(peer, self) == Appetite::Sated)
            {
                return Ok(false);
            }
        }
    }
}

/// The fragments that fit their slots, short of one that makes room.
impl Batch for Consumer {
    #[inline(always)]
    fn offer(&mut self, mut read: impl FnMut(&[u8], &[u8]) -> Option<Appetite>) -> Appetite {
        let (ring, mut at, mut appetite) = (self.ring, self.tail, Appetite::More);
        while appetite == Appetite::More
            && at.ahead(1).slot != self.report_at.slot
            && let Some((header_len, len)) = ring.published(at)
            && header_len + len <= INLINE
        {
            // SAFETY: as in `deliver`.
            let (header, payload) =
                unsafe { ring.place(at, header_len, len).parts(header_len, len) };
            let Some(answer) = read(header, payload) else { break };
            (at, appetite) = (at.ahead(1), answer);
        }
        self.tail = at;
        appetite
    }
}
