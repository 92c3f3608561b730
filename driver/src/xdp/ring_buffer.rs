//! The BPF ring buffer in which the XDP program leaves the frames that no AF_XDP socket takes.
//!
//! It is written from any receive queue and read by one port alone. Its layout is that of
//! kernel/bpf/ringbuf.c: a page with our position, a page with the kernel's, and then the records,
//! mapped twice over so that none wraps. A record starts with the kernel's header and our prefix.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize, fence};

use aya_obj::generated::{BPF_RINGBUF_BUSY_BIT, BPF_RINGBUF_HDR_SZ};
use rustix::mm::ProtFlags;

use super::bpf;
use super::ring::Mapped;
use crate::error::Fault;

/// The bytes before a frame in its record, which hold its length.
pub const PREFIX_LEN: usize = size_of::<u64>();
const HEADER_LEN: usize = BPF_RINGBUF_HDR_SZ as usize;

#[derive(Debug)]
pub struct RingBuffer {
    ours: Mapped,
    kernels: Mapped,
    /// Where the records start in the kernel's part.
    start: usize,
    size: usize,
    position: usize,
    map: OwnedFd,
}

impl RingBuffer {
    /// One of at least `size` bytes.
    pub fn new(size: usize) -> rustix::io::Result<Self> {
        let page = rustix::param::page_size();
        let size = size.max(page).next_power_of_two();
        let map = bpf::ring_buffer(size)?;
        let ours = Mapped::new(map.as_fd(), 0, page, ProtFlags::READ | ProtFlags::WRITE)?;
        let kernels = Mapped::new(map.as_fd(), page as u64, page + 2 * size, ProtFlags::READ)?;
        Ok(Self { ours, kernels, start: page, size, position: 0, map })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        // SAFETY: the kernel's position starts its part, and is written whole.
        unsafe { &*self.kernels.at::<AtomicUsize>(0) }.load(Acquire) == self.position
    }

    /// Whether it is empty, and the next record will make its descriptor readable.
    pub fn is_quiet(&self) -> bool {
        // The kernel wakes only a reader that it sees to have caught up.
        fence(SeqCst);
        self.is_empty()
    }

    /// Shows `take` the next frame, and moves past it if that returns true. Returns whether it did.
    pub fn read(&mut self, take: impl FnOnce(&[u8]) -> bool) -> Result<bool, Fault> {
        if self.is_empty() {
            return Ok(false);
        }
        let record = self.start + (self.position & (self.size - 1));
        // SAFETY: it is within the first copy of the records and aligned, and is written whole.
        let header = unsafe { &*self.kernels.at::<AtomicU32>(record) }.load(Acquire);
        if header & BPF_RINGBUF_BUSY_BIT != 0 {
            return Ok(false);
        }
        // SAFETY: the second copy follows the first, and the kernel has finished with the record.
        let len = unsafe { self.kernels.at::<u64>(record + HEADER_LEN).read() } as usize;
        let record_len = (HEADER_LEN + header as usize).next_multiple_of(8);
        if record_len > self.size || len.saturating_add(PREFIX_LEN) > header as usize {
            return Err(Fault("a frame that is longer than its record"));
        }
        let frame = self.kernels.at(record + HEADER_LEN + PREFIX_LEN);
        // SAFETY: it lies within the two copies, and stays as it is until we move past it.
        let is_taken = take(unsafe { std::slice::from_raw_parts(frame, len) });
        if is_taken {
            self.position = self.position.wrapping_add(record_len);
            // SAFETY: our position starts our page, and the kernel reads it whole.
            unsafe { &*self.ours.at::<AtomicUsize>(0) }.store(self.position, Release);
        }
        Ok(is_taken)
    }
}

impl AsFd for RingBuffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.as_fd()
    }
}
