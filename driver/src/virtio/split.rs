//! Split virtqueues (§2.7): a table of descriptors, a ring of available chains, and one of used ones.

use std::hint::cold_path;

use virtio_bindings::virtio_ring::{
    VRING_AVAIL_F_NO_INTERRUPT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY,
};

use super::ring::{Chains, Id, Part, Ring, Used};
use crate::Result;
use crate::error::Fault;
use crate::frame::Buffer;
use crate::pages::{Allocate, Pages};
use crate::sync::{barrier, read_volatile, write_volatile};

/// Both rings start with flags and an index, and end with the other side's event index.
const FLAGS: usize = 0;
const INDEX: usize = 1;
const ENTRIES: usize = 2;

/// Whether an index that went from `old` to `new` has passed `event` (§2.7.10).
#[inline(always)]
fn has_passed(event: u16, old: u16, new: u16) -> bool {
    new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
}

/// Moves a count on to where its low bits are the device's `index`, unless that is past `most`.
#[inline(always)]
fn catch_up(count: usize, index: u16, most: usize) -> Option<usize> {
    Some(count + usize::from(index.wrapping_sub(count as u16))).filter(|&count| count <= most)
}

pub struct Split {
    chains: Chains,
    /// Each is an address, and then a length, flags and the next id.
    descriptors: *mut [u64; 2],
    available: *mut u16,
    /// Its entries are a 32-bit id and a 32-bit length.
    used: *mut u16,
    mask: usize,
    /// These count chains for ever. The device sees only their low 16 bits.
    next_available: usize,
    published: usize,
    next_used: usize,
    /// The device's index when it was last read.
    known_used: usize,
    has_event_index: bool,
    /// Boxed, since a ring is moved for each burst.
    pages: Box<Pages>,
}

// SAFETY: the pointers lead into the pages that the ring owns.
unsafe impl Send for Split {}

impl Split {
    /// `size` is a power of two.
    pub fn new(size: u16, has_event_index: bool, allocate: Allocate) -> Result<Self> {
        let count = usize::from(size);
        // What the device writes gets cache lines of its own.
        let (available, used) = (16 * count, (18 * count + 6).next_multiple_of(128));
        let pages = allocate(used + 8 * count + 6)?;
        let base = pages.as_ptr().cast::<u8>();
        let mut ring = Self {
            chains: Chains::new(size),
            descriptors: base.cast(),
            available: base.wrapping_add(available).cast(),
            used: base.wrapping_add(used).cast(),
            mask: count - 1,
            next_available: 0,
            published: 0,
            next_used: 0,
            known_used: 0,
            has_event_index,
            pages: pages.into(),
        };
        ring.set_interrupts(false);
        Ok(ring)
    }

    #[inline(always)]
    fn offer(&mut self, word: usize, value: u16) {
        // SAFETY: callers name words of the available ring.
        unsafe { write_volatile(self.available.add(word), value) };
    }

    #[inline(always)]
    fn observe(&self, word: usize) -> u16 {
        // SAFETY: callers name words of the used ring.
        unsafe { read_volatile(self.used.add(word)) }
    }
}

impl Ring for Split {
    fn memory(&self) -> (&Pages, [usize; 3]) {
        let base = self.descriptors.addr();
        (&self.pages, [0, self.available.addr() - base, self.used.addr() - base])
    }

    fn into_chains(self) -> Chains {
        self.chains
    }

    #[inline(always)]
    fn room(&self) -> usize {
        self.chains.room()
    }

    #[inline(always)]
    fn push<const WRITE: bool>(&mut self, buffer: Buffer, parts: &[Part]) -> Id {
        // A chain takes ids from the front of the free list, and so is linked already.
        let head = self.chains.take_id();
        let mut id = head;
        for (index, part) in parts.iter().enumerate() {
            let descriptor = self.descriptors.wrapping_add(id.index());
            let mut rest = if WRITE { VRING_DESC_F_WRITE } else { 0 };
            if index + 1 < parts.len() {
                id = self.chains.take_id();
                rest |= (id.index() as u32) << 16 | VRING_DESC_F_NEXT;
            }
            // SAFETY: the id is within the table, and the device is done with its descriptor.
            unsafe { descriptor.write([part.address.0, u64::from(rest) << 32 | part.len as u64]) };
        }
        self.chains.begin::<WRITE>(head, buffer, parts.len());
        self.offer(ENTRIES + (self.next_available & self.mask), head.index() as u16);
        self.next_available += 1;
        head
    }

    #[inline(always)]
    fn publish(&mut self) -> bool {
        let (old, new) = (self.published as u16, self.next_available as u16);
        self.published = self.next_available;
        barrier::before_publishing();
        self.offer(INDEX, new);
        barrier::full();
        match self.has_event_index {
            true => has_passed(self.observe(ENTRIES + 4 * self.chains.size()), old, new),
            false => u32::from(self.observe(FLAGS)) & VRING_USED_F_NO_NOTIFY == 0,
        }
    }

    fn has_used(&self) -> bool {
        self.observe(INDEX) != self.next_used as u16
    }

    #[inline(always)]
    fn pop<const WRITE: bool>(&mut self) -> Result<Option<Used>, Fault> {
        if self.next_used == self.known_used {
            cold_path();
            let index = self.observe(INDEX);
            barrier::after_observing();
            self.known_used = catch_up(self.known_used, index, self.next_available)
                .ok_or(Fault("more buffers used than it was given"))?;
            if self.next_used == self.known_used {
                return Ok(None);
            }
        }
        // SAFETY: the entry is masked into the ring, whose entries are aligned to four bytes.
        let (id, len) = unsafe {
            let entry = self.used.add(ENTRIES + 4 * (self.next_used & self.mask)).cast::<u32>();
            (read_volatile(entry), read_volatile(entry.add(1)))
        };
        let (used, extra) = self.chains.end::<WRITE>(id, len)?;
        self.next_used += 1;
        let last = (0..extra).fold(used.id, |id, _| self.chains.after(id));
        self.chains.give_ids(used.id, last);
        Ok(Some(used))
    }

    fn set_interrupts(&mut self, are_wanted: bool) {
        if self.has_event_index {
            // There is no way to ask for none, but an event just passed comes only once a lap.
            let event = (self.next_used as u16).wrapping_sub((!are_wanted).into());
            self.offer(ENTRIES + self.chains.size(), event);
        } else {
            self.offer(FLAGS, if are_wanted { 0 } else { VRING_AVAIL_F_NO_INTERRUPT as u16 });
        }
    }
}
