//! Packed virtqueues (§2.8): one ring of descriptors, which the device overwrites as it uses them.

use std::hint::cold_path;

use virtio_bindings::virtio_ring::{
    VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_PACKED_DESC_F_AVAIL, VRING_PACKED_DESC_F_USED,
    VRING_PACKED_EVENT_FLAG_DISABLE, VRING_PACKED_EVENT_FLAG_ENABLE,
};

use super::ring::{Chains, Id, Part, Ring, Used};
use crate::Result;
use crate::error::Fault;
use crate::frame::Buffer;
use crate::pages::{Allocate, Pages};
use crate::sync::{barrier, read_volatile, write_volatile};

/// The flags, where a descriptor's last word has them.
const AVAILABLE: u32 = 1 << VRING_PACKED_DESC_F_AVAIL << 16;
const USED: u32 = 1 << VRING_PACKED_DESC_F_USED << 16;
const NEXT: u32 = VRING_DESC_F_NEXT << 16;
const WRITABLE: u32 = VRING_DESC_F_WRITE << 16;
/// The two event structures follow the ring, each on cache lines of its own.
const DEVICE_EVENT: usize = 128;

#[repr(C)]
struct Descriptor {
    address: u64,
    len: u32,
    /// The id, and in the high half the flags. One store publishes the descriptor.
    id_and_flags: u32,
}

/// A place in the ring.
#[derive(Clone, Copy)]
struct Cursor {
    descriptor: *mut Descriptor,
    /// The `AVAILABLE` and `USED` flags that mark it on this lap: the wrap counter of §2.8.1.
    mark: u32,
}

pub struct Packed {
    chains: Chains,
    /// Just past the last descriptor.
    end: *mut Descriptor,
    next_available: Cursor,
    next_used: Cursor,
    /// Boxed, since a ring is moved for each burst.
    pages: Box<Pages>,
}

// SAFETY: the pointers lead into the pages that the ring owns.
unsafe impl Send for Packed {}

impl Packed {
    /// `size` is a power of two.
    pub fn new(size: u16, allocate: Allocate) -> Result<Self> {
        let pages = allocate(size_of::<Descriptor>() * usize::from(size) + DEVICE_EVENT + 4)?;
        let descriptor = pages.as_ptr().cast::<Descriptor>();
        let mut ring = Self {
            chains: Chains::new(size),
            end: descriptor.wrapping_add(size.into()),
            next_available: Cursor { descriptor, mark: AVAILABLE },
            next_used: Cursor { descriptor, mark: AVAILABLE | USED },
            pages: pages.into(),
        };
        ring.set_interrupts(false);
        Ok(ring)
    }

    /// The place `count` descriptors on, which is at most a lap.
    #[inline(always)]
    fn advance(&self, Cursor { descriptor, mark }: Cursor, count: usize) -> Cursor {
        let descriptor = descriptor.wrapping_add(count);
        if descriptor < self.end {
            return Cursor { descriptor, mark };
        }
        cold_path();
        let descriptor = descriptor.wrapping_sub(self.chains.size());
        Cursor { descriptor, mark: mark ^ (AVAILABLE | USED) }
    }

    /// An event structure (§2.8.14): an offset and wrap counter, and in the high half the flags.
    #[inline(always)]
    fn event(&self, offset: usize) -> *mut u32 {
        self.end.wrapping_byte_add(offset).cast()
    }

    /// The next descriptor's id, if the device has used it.
    #[inline(always)]
    fn used_id(&self) -> Option<u32> {
        let Cursor { descriptor, mark } = self.next_used;
        // SAFETY: a cursor is within the ring.
        let word = unsafe { read_volatile(&raw const (*descriptor).id_and_flags) };
        (word & (AVAILABLE | USED) == mark).then_some(word & 0xffff)
    }
}

impl Ring for Packed {
    fn memory(&self) -> (&Pages, [usize; 3]) {
        let events = size_of::<Descriptor>() * self.chains.size();
        (&self.pages, [0, events, events + DEVICE_EVENT])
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
        let id = self.chains.take_id();
        self.chains.begin::<WRITE>(id, buffer, parts.len());
        // Backwards, since the device may take the chain as soon as it sees the first (§2.8.6).
        for (index, part) in parts.iter().enumerate().rev() {
            let first = self.next_available;
            let Cursor { descriptor, mark } =
                if index == 0 { first } else { self.advance(first, index) };
            let flags = mark
                | if WRITE { WRITABLE } else { 0 }
                | if index + 1 < parts.len() { NEXT } else { 0 };
            // SAFETY: a cursor is within the ring, and the device is done with this descriptor.
            unsafe {
                ((*descriptor).address, (*descriptor).len) = (part.address.0, part.len as u32);
                barrier::before_publishing();
                write_volatile(&raw mut (*descriptor).id_and_flags, flags | id.index() as u32);
            }
        }
        self.next_available = self.advance(self.next_available, parts.len());
        id
    }

    #[inline(always)]
    fn publish(&mut self) -> bool {
        barrier::full();
        // SAFETY: the event structure lies within the pages.
        let event = unsafe { read_volatile(self.event(DEVICE_EVENT)) };
        event >> 16 & 3 != VRING_PACKED_EVENT_FLAG_DISABLE
    }

    fn has_used(&self) -> bool {
        self.used_id().is_some()
    }

    #[inline(always)]
    fn pop<const WRITE: bool>(&mut self) -> Result<Option<Used>, Fault> {
        let Some(id) = self.used_id() else { return Ok(None) };
        barrier::after_observing();
        // SAFETY: a cursor is within the ring.
        let len = unsafe { read_volatile(&raw const (*self.next_used.descriptor).len) };
        let (used, extra) = self.chains.end::<WRITE>(id, len)?;
        self.next_used = self.advance(self.next_used, 1 + extra);
        self.chains.give_ids(used.id, used.id);
        Ok(Some(used))
    }

    fn set_interrupts(&mut self, are_wanted: bool) {
        let flags = if are_wanted {
            VRING_PACKED_EVENT_FLAG_ENABLE
        } else {
            VRING_PACKED_EVENT_FLAG_DISABLE
        };
        // SAFETY: the event structure lies within the pages.
        unsafe { write_volatile(self.event(0), flags << 16) };
    }
}
