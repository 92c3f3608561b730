//! One direction of a pair: a ring with one producer and one consumer.
//!
//! Every fragment takes one slot, which is a cache line. A slot's first word holds the lengths and
//! a stamp, and storing that word publishes the fragment, so a small one costs a single line. What
//! does not fit the slot goes to a bulk area, where both ends work out the same place for it.
//!
//! The consumer reports how far it has come only now and then. It never sits on more than an
//! eighth of the bulk area or a quarter of the slots, so a full ring always has something to read.

use crate::convertor::{copy, prefetch};
use crate::sync::{AtomicU64, Ordering};
use crate::{Error, MAX_HEADER};

const LINE: usize = 64;
/// The bytes of a slot after its first word.
const INLINE: usize = LINE - size_of::<AtomicU64>();
const BULK: usize = 256 << 10;
pub const MAX_PAYLOAD: usize = 32 << 10;
// With the gap that wrapping leaves, it must fit an almost empty bulk area.
const _: () = assert!(MAX_PAYLOAD <= BULK / 8);

/// Enough slots to cover the time that a line takes to cross between distant cores.
const CLAIM_AHEAD: u32 = 16;

/// Both ends' positions count up for ever, and wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    slot: u32,
    bulk: u32,
}

impl Position {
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

/// The shared part of a ring: the consumer's position on its own lines, the slots, the bulk area.
#[derive(Clone, Copy)]
pub struct Ring {
    slots: *mut u8,
    mask: u32,
}

impl Ring {
    /// The bytes that a ring of `slots` slots takes.
    pub const fn size(slots: u32) -> usize {
        2 * LINE + slots as usize * LINE + BULK
    }

    /// # Safety
    /// `memory` must be [`size`](Self::size) bytes, aligned to a line and zeroed at first, that
    /// outlive the ring and serve one producer and one consumer. `slots` must be a power of two.
    pub unsafe fn new(memory: *mut u8, slots: u32) -> Self {
        Self { slots: memory.wrapping_add(2 * LINE), mask: slots - 1 }
    }

    #[inline(always)]
    fn consumed(&self) -> &AtomicU64 {
        // SAFETY: the ring's memory starts with this word, which is only accessed atomically.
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

    /// The lengths must be within [`MAX_HEADER`] and [`MAX_PAYLOAD`].
    #[inline(always)]
    fn place(&self, at: Position, header_len: usize, len: usize) -> Place {
        let inline = self.slot(at).wrapping_add(LINE - INLINE);
        let mut next = Position { slot: at.slot.wrapping_add(1), bulk: at.bulk };
        if header_len + len <= INLINE {
            return Place { header: inline, payload: inline.wrapping_add(header_len), next };
        }
        let spilled = if header_len > INLINE { MAX_HEADER } else { 0 };
        let size = spilled + len.next_multiple_of(LINE);
        let mut offset = at.bulk as usize % BULK;
        if offset + size > BULK {
            next.bulk = next.bulk.wrapping_add((BULK - offset) as u32);
            offset = 0;
        }
        next.bulk = next.bulk.wrapping_add(size as u32);
        let bulk = self.slots.wrapping_add((self.mask as usize + 1) * LINE + offset);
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
                || next.bulk.wrapping_sub(self.consumed.bulk) as usize <= BULK)
    }

    /// Writes the next fragment's header and returns the room for its payload, unless the ring is
    /// full. The consumer sees nothing until [`publish`](Self::publish).
    #[inline(always)]
    pub fn reserve(&mut self, header: &[u8], len: usize) -> Option<&mut [u8]> {
        assert!(header.len() <= MAX_HEADER && len <= MAX_PAYLOAD);
        let place = self.ring.place(self.head, header.len(), len);
        if !self.has_room_up_to(place.next) {
            self.consumed = Position::load(self.ring.consumed());
            self.blocked = !self.has_room_up_to(place.next);
            if self.blocked {
                return None;
            }
        }
        // SAFETY: `place` keeps both parts inside the ring, and the consumer is done with them.
        unsafe {
            copy(header.as_ptr(), place.header, header.len());
            Some(std::slice::from_raw_parts_mut(place.payload, len))
        }
    }

    /// Asks for the line of a slot that a burst is about to reach, so that the store to it does
    /// not have to wait for the consumer's core to give it up.
    #[inline(always)]
    pub fn claim_ahead(&self) {
        let ahead = Position { slot: self.head.slot.wrapping_add(CLAIM_AHEAD), ..self.head };
        prefetch::<true>(self.ring.slot(ahead));
    }

    /// Publishes the fragment that was last reserved, which had these lengths.
    #[inline(always)]
    pub fn publish(&mut self, header_len: usize, len: usize) {
        let next = self.ring.place(self.head, header_len, len).next;
        let word = u64::from(next.slot) << 32 | (header_len as u64) << 24 | len as u64;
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
    /// The position that the producer has been told.
    reported: Position,
}

/// What became of a fragment that [`Consumer::take`] lent out.
pub struct Taken<T> {
    pub answer: T,
    /// The producer was given room, and may be asleep waiting for it.
    pub made_room: bool,
}

impl Consumer {
    pub fn new(ring: Ring) -> Self {
        Self { ring, tail: Position::default(), reported: Position::default() }
    }

    /// The lengths of the next fragment, if it is published.
    #[inline(always)]
    fn published(&self) -> Option<(usize, usize)> {
        let word = self.ring.word(self.tail).load(Ordering::Acquire);
        ((word >> 32) as u32 == self.tail.slot.wrapping_add(1))
            .then_some(((word >> 24) as u8 as usize, word as usize & 0xff_ffff))
    }

    pub fn is_empty(&self) -> bool {
        self.published().is_none()
    }

    /// The fragments taken so far, wrapping.
    pub fn count(&self) -> u32 {
        self.tail.slot
    }

    /// Lends the next fragment's header and payload to `read`, and then frees them.
    #[inline(always)]
    pub fn take<T>(
        &mut self,
        read: impl FnOnce(&[u8], &[u8]) -> T,
    ) -> Result<Option<Taken<T>>, Error> {
        let Some((header_len, len)) = self.published() else { return Ok(None) };
        if header_len > MAX_HEADER || len > MAX_PAYLOAD {
            return Err(Error::Malformed("a fragment longer than a ring allows"));
        }
        let place = self.ring.place(self.tail, header_len, len);
        // SAFETY: `place` keeps both parts inside the ring. The acquiring load saw them published,
        // and the producer leaves them alone until our position passes them.
        let answer = unsafe {
            let header = std::slice::from_raw_parts(place.header, header_len);
            read(header, std::slice::from_raw_parts(place.payload, len))
        };
        self.tail = place.next;
        let made_room = self.tail.slot.wrapping_sub(self.reported.slot) > self.ring.mask / 4
            || self.tail.bulk.wrapping_sub(self.reported.bulk) as usize >= BULK / 8;
        if made_room {
            self.reported = self.tail;
            self.tail.store(self.ring.consumed());
        }
        Ok(Some(Taken { answer, made_room }))
    }
}
