//! Frames, and the pool of buffers that they live in.
//!
//! A [`Frame`] is the one token for its buffer: whoever holds it, the program or a driver on its
//! device's behalf, alone may touch the bytes. There is no reference count.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::pages::{Allocate, Pages};
use crate::{Error, Result};

/// An Ethernet frame, from its destination address to the end of its payload.
///
/// It must go back to its own port: by being transmitted, or to [`PoolMut::give`]. One that is dropped
/// is lost to the pool.
#[derive(Debug)]
#[must_use = "a frame that is dropped never returns to its pool"]
pub struct Frame {
    buffer: Buffer,
    len: u16,
    pool: NonZeroU64,
}

/// What a driver keeps of a frame while its device has it: the token, less its length and pool.
#[derive(Debug)]
pub struct Buffer(
    /// One more than the offset, so that an `Option` of it is no larger.
    NonZeroU32,
);

impl Buffer {
    fn at(offset: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(offset as u32))
    }

    /// Where a frame's first byte is in the pool's memory.
    #[inline(always)]
    pub fn offset(&self) -> usize {
        self.0.get() as usize - 1
    }
}

impl Frame {
    /// Its length in bytes.
    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "no frame that travels is empty")]
    pub fn len(&self) -> usize {
        self.len.into()
    }

    /// Where its first byte is in the pool's memory.
    #[inline(always)]
    pub(crate) fn offset(&self) -> usize {
        self.buffer.offset()
    }

    /// # Safety
    /// `len` must not exceed the pool's [`capacity`](Pool::capacity).
    #[inline(always)]
    pub(crate) unsafe fn with_len(self, len: usize) -> Self {
        Self { len: len as u16, ..self }
    }
}

/// A port's buffers. Each holds a whole frame. A method panics if it is given another pool's frame.
#[derive(Debug)]
pub struct Pool {
    idle: Vec<Buffer>,
    /// No other pool ever has the same.
    id: NonZeroU64,
    capacity: u16,
    pages: Pages,
}

impl Pool {
    /// `count` buffers, `stride` bytes apart, in each of which a frame of up to `capacity` bytes
    /// starts after `headroom`.
    pub(crate) fn new(
        count: usize,
        stride: usize,
        headroom: usize,
        capacity: usize,
    ) -> Result<Self> {
        Self::with_memory(Pages::new, count, stride, headroom, capacity)
    }

    /// As [`new`](Self::new), in memory of another kind.
    pub(crate) fn with_memory(
        allocate: Allocate,
        count: usize,
        stride: usize,
        headroom: usize,
        capacity: usize,
    ) -> Result<Self> {
        assert!(headroom + capacity <= stride && count > 0);
        let (Ok(size), Ok(capacity)) =
            (u32::try_from(count.saturating_mul(stride)), capacity.try_into())
        else {
            return Err(Error::Invalid(format!("{count} buffers of {stride} bytes exceed 4 GiB")));
        };
        let idle = (0..count).rev().map(|index| Buffer::at(index * stride + headroom)).collect();
        Ok(Self { idle, id: Self::new_id(), capacity, pages: allocate(size as usize)? })
    }

    fn new_id() -> NonZeroU64 {
        static POOLS: AtomicU64 = AtomicU64::new(0);
        NonZeroU64::MIN.saturating_add(POOLS.fetch_add(1, Ordering::Relaxed))
    }

    /// Makes a pool of `count` of its free buffers, with which it can [trade](Self::trade).
    #[cfg(feature = "testing")]
    pub(crate) fn split_off(&mut self, count: usize) -> Self {
        let idle = self.take_buffers(count).collect();
        Self { idle, id: Self::new_id(), capacity: self.capacity, pages: self.pages.clone() }
    }

    /// Makes a frame the other pool's, in return for one of its free buffers, which it must have.
    #[cfg(feature = "testing")]
    #[inline(always)]
    pub(crate) fn trade(&mut self, frame: Frame, other: &mut Self) -> Frame {
        assert!(std::ptr::eq(self.memory(), other.memory()), "the pools have different memory");
        self.check(&frame);
        self.idle.push(other.idle.pop().expect("the other pool has a free buffer"));
        Frame { pool: other.id, ..frame }
    }

    /// The longest frame.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.capacity.into()
    }

    /// The buffers that are free.
    pub fn available(&self) -> usize {
        self.idle.len()
    }

    #[inline(always)]
    pub(crate) fn take(&mut self, len: usize) -> Option<Frame> {
        let len = u16::try_from(len).ok().filter(|&len| len <= self.capacity)?;
        Some(Frame { buffer: self.idle.pop()?, len, pool: self.id })
    }

    /// `count` buffers, which must be [available](Self::available).
    #[inline(always)]
    pub(crate) fn take_buffers(&mut self, count: usize) -> impl Iterator<Item = Buffer> {
        self.idle.drain(self.idle.len() - count..)
    }

    /// The buffer of one of this pool's frames.
    #[inline(always)]
    pub(crate) fn buffer_of(&self, frame: Frame) -> Buffer {
        self.check(&frame);
        frame.buffer
    }

    /// A buffer's first `len` bytes.
    ///
    /// # Safety
    /// It must be this pool's, and `len` must not exceed the [`capacity`](Self::capacity).
    #[inline(always)]
    pub(crate) unsafe fn frame_in(&self, buffer: Buffer, len: usize) -> Frame {
        Frame { buffer, len: len as u16, pool: self.id }
    }

    /// # Safety
    /// The buffer must be this pool's.
    #[inline(always)]
    pub(crate) unsafe fn give_buffer(&mut self, buffer: Buffer) {
        let free = self.idle.len();
        // SAFETY: the list began with every buffer in it, so it has a place for this one.
        unsafe {
            self.idle.as_mut_ptr().add(free).write(buffer);
            self.idle.set_len(free + 1);
        }
    }

    pub(crate) fn copy(&mut self, bytes: &[u8]) -> Option<Frame> {
        let mut frame = self.take(bytes.len())?;
        self.bytes_mut(&mut frame).copy_from_slice(bytes);
        Some(frame)
    }

    #[inline(always)]
    pub(crate) fn give(&mut self, frame: Frame) {
        let buffer = self.buffer_of(frame);
        // SAFETY: it has just been found to be ours.
        unsafe { self.give_buffer(buffer) };
    }

    /// A frame's bytes.
    #[inline(always)]
    pub fn bytes<'a>(&'a self, frame: &'a Frame) -> &'a [u8] {
        // SAFETY: the frame lies within our memory, and its holder has lent it.
        unsafe { std::slice::from_raw_parts(self.start_of(frame), frame.len()) }
    }

    #[inline(always)]
    pub(crate) fn bytes_mut<'a>(&'a mut self, frame: &'a mut Frame) -> &'a mut [u8] {
        // SAFETY: as for `bytes`, and the loan is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start_of(frame), frame.len()) }
    }

    #[inline(always)]
    fn check(&self, frame: &Frame) {
        assert!(frame.pool == self.id, "the frame belongs to another port");
    }

    /// The address of a frame's first byte.
    #[inline(always)]
    pub(crate) fn start_of(&self, frame: &Frame) -> *mut u8 {
        self.check(frame);
        self.memory().cast::<u8>().wrapping_add(frame.offset())
    }

    pub(crate) fn pages(&self) -> &Pages {
        &self.pages
    }

    /// All the buffers.
    #[inline(always)]
    pub(crate) fn memory(&self) -> *mut [u8] {
        self.pages.as_ptr()
    }
}

/// A port's [`Pool`], lent so that frames can be taken, changed and given back.
///
/// It is no `&mut Pool`, which would let two ports' pools be swapped under their devices.
#[derive(Debug)]
pub struct PoolMut<'a>(pub(crate) &'a mut Pool);

impl PoolMut<'_> {
    /// A frame of `len` bytes of no particular value, unless that is too long or none is free.
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Option<Frame> {
        self.0.take(len)
    }

    /// A frame with a copy of `bytes`, unless they are too long or none is free.
    pub fn copy(&mut self, bytes: &[u8]) -> Option<Frame> {
        self.0.copy(bytes)
    }

    /// Frees a frame's buffer.
    #[inline(always)]
    pub fn give(&mut self, frame: Frame) {
        self.0.give(frame);
    }

    /// A frame's bytes, to change.
    #[inline(always)]
    pub fn bytes_mut<'a>(&'a mut self, frame: &'a mut Frame) -> &'a mut [u8] {
        self.0.bytes_mut(frame)
    }
}

impl std::ops::Deref for PoolMut<'_> {
    type Target = Pool;

    #[inline(always)]
    fn deref(&self) -> &Pool {
        self.0
    }
}
