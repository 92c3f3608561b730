//! The rings that an AF_XDP socket shares with the kernel.
//!
//! Each has one producer and one consumer, whose indices run freely. A side reads the other's index
//! with acquire and writes its own with release, which hands over the entries and their buffers.

use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::io::Result;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use rustix::net::xdp::XdpRingOffset;

use crate::sync::AtomicU32;

/// Some of the kernel's memory, mapped from a descriptor.
#[derive(Debug)]
pub struct Mapped(*mut [u8]);

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Mapped {}

impl Mapped {
    pub fn new(object: BorrowedFd<'_>, offset: u64, len: usize, access: ProtFlags) -> Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::POPULATE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let base = unsafe { mmap(ptr::null_mut(), len, access, flags, object, offset) }?;
        let mapped = Self(ptr::slice_from_raw_parts_mut(base.cast(), len));
        // A forked child's copy would keep a socket open, and its queue taken.
        // SAFETY: the range is ours, and its bytes do not change.
        unsafe { madvise(base, len, Advice::LinuxDontFork) }?;
        Ok(mapped)
    }

    #[inline]
    pub fn at<T>(&self, offset: usize) -> *mut T {
        self.0.cast::<u8>().wrapping_add(offset).cast()
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and nothing borrows from it any more.
        if let Err(error) = unsafe { munmap(self.0.cast(), self.0.len()) } {
            tracing::warn!(%error, "cannot unmap a ring");
        }
    }
}

/// A mapped ring of `T`.
#[derive(Debug)]
pub struct Ring<T> {
    _mapped: Mapped,
    /// Linux has had these since 5.4.
    flags: Option<*const AtomicU32>,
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
        let mapped = Mapped::new(socket, page_offset, len, ProtFlags::READ | ProtFlags::WRITE)?;
        let word = |offset: u64| mapped.at::<AtomicU32>(offset as usize).cast_const();
        Ok(Self {
            flags: layout.flags.map(word),
            producer: word(layout.producer),
            consumer: word(layout.consumer),
            entries: mapped.at(layout.desc as usize),
            size,
            _mapped: mapped,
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

    /// Whether the kernel has stopped looking at the ring, until a system call tells it to.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        // SAFETY: the flags are in our mapping, and the kernel writes them whole.
        let flags = self.ring.flags.map(|flags| unsafe { &*flags }.load(Relaxed));
        flags.is_none_or(|flags| flags & libc::XDP_RING_NEED_WAKEUP != 0)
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

    #[inline]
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
