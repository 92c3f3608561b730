//! The rings that an AF_XDP socket shares with the kernel.
//!
//! Each has one producer and one consumer, whose indices run freely. A side reads the other's index
//! with acquire and writes its own with release, which hands over the entries and their buffers.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustix::io::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::net::xdp::XdpRingOffset;

use crate::sync::AtomicU32;

/// A mapped ring of `T`.
#[derive(Debug)]
pub struct Ring<T> {
    mapping: *mut [u8],
    producer: *const AtomicU32,
    consumer: *const AtomicU32,
    entries: *mut T,
    size: u32,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl<T: Send> Send for Ring<T> {}

impl<T> Ring<T> {
    /// # Safety
    /// The socket must have an unused ring at `page_offset` with this layout and `size` entries.
    /// They must be laid out as `T`, of which any bytes are a value.
    pub unsafe fn map(
        socket: BorrowedFd<'_>,
        page_offset: u64,
        layout: XdpRingOffset,
        size: u32,
    ) -> Result<Self> {
        let len = layout.desc as usize + size as usize * size_of::<T>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let base = unsafe { mmap(ptr::null_mut(), len, access, flags, socket, page_offset) }?;
        let at = |offset: u64| base.wrapping_byte_add(offset as usize);
        Ok(Self {
            mapping: ptr::slice_from_raw_parts_mut(base.cast(), len),
            producer: at(layout.producer).cast(),
            consumer: at(layout.consumer).cast(),
            entries: at(layout.desc).cast(),
            size,
        })
    }

    fn producer(&self) -> &AtomicU32 {
        // SAFETY: the index is in our mapping, and the kernel reads and writes it whole.
        unsafe { &*self.producer }
    }

    fn consumer(&self) -> &AtomicU32 {
        // SAFETY: as for the producer's.
        unsafe { &*self.consumer }
    }

    /// Always within the mapping, as the kernel allows only sizes that are powers of two.
    fn entry(&self, index: u32) -> *mut T {
        self.entries.wrapping_add((index & (self.size - 1)) as usize)
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and nothing borrows from it any more.
        if let Err(error) = unsafe { munmap(self.mapping.cast(), self.mapping.len()) } {
            tracing::warn!(%error, "cannot unmap an AF_XDP ring");
        }
    }
}

/// A ring that we write and the kernel reads.
#[derive(Debug)]
pub struct Producer<T> {
    ring: Ring<T>,
    next: u32,
}

impl<T> Producer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        Self { ring, next: 0 }
    }

    /// The entries that the kernel has not yet said that it has read.
    pub fn backlog(&self) -> usize {
        self.next.wrapping_sub(self.ring.consumer().load(Acquire)) as usize
    }

    /// Publishes as many of `entries` as fit, draws no more than those, and returns their number.
    pub fn produce(&mut self, entries: impl Iterator<Item = T>) -> usize {
        let room = (self.ring.size as usize).saturating_sub(self.backlog());
        let first = self.next;
        for entry in entries.take(room) {
            // SAFETY: the kernel has finished with this entry, and will not look until we publish.
            unsafe { self.ring.entry(self.next).write(entry) };
            self.next = self.next.wrapping_add(1);
        }
        self.ring.producer().store(self.next, Release);
        self.next.wrapping_sub(first) as usize
    }
}

/// A ring that the kernel writes and we read.
#[derive(Debug)]
pub struct Consumer<T> {
    ring: Ring<T>,
    next: u32,
}

impl<T> Consumer<T> {
    pub fn new(ring: Ring<T>) -> Self {
        Self { ring, next: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.ring.producer().load(Acquire) == self.next
    }

    pub fn pop(&mut self) -> Option<T> {
        if self.is_empty() {
            return None;
        }
        // SAFETY: the kernel has published this entry, and leaves it alone until we move past it.
        let entry = unsafe { self.ring.entry(self.next).read() };
        self.next = self.next.wrapping_add(1);
        self.ring.consumer().store(self.next, Release);
        Some(entry)
    }
}
