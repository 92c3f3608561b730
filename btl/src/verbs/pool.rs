//! Pools of registered buffers, each as large as the largest frame.
//!
//! A pool is one memory region, pinned when the BTL opens. It never grows.

use std::slice;

use byway_verbs::{Access, MemoryRegion, ProtectionDomain, Provider, Sge};

const CACHE_LINE: usize = 64;

/// One buffer of a pool, by its offset. Only a pool makes one, so it is always in range.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer(u32);

impl Buffer {
    /// What [`Pool::find`] knows it by.
    pub(super) fn id(self) -> u32 {
        self.0
    }
}

pub(super) struct Pool<P: Provider> {
    region: MemoryRegion<P>,
    /// Bytes in a buffer.
    size: usize,
    /// A stack, so that the next buffer is the one most likely to be in the cache.
    free: Vec<Buffer>,
}

impl<P: Provider> Pool<P> {
    pub(super) fn new(
        domain: &ProtectionDomain<P>,
        count: u32,
        size: usize,
    ) -> byway_verbs::Result<Self> {
        let stride = size.next_multiple_of(CACHE_LINE);
        let region = MemoryRegion::new(domain, count as usize * stride, Access::LOCAL_WRITE)?;
        let free = (0..count).rev().map(|index| Buffer(index * stride as u32)).collect();
        Ok(Self { region, size, free })
    }

    #[inline]
    pub(super) fn take(&mut self) -> Option<Buffer> {
        self.free.pop()
    }

    #[inline]
    pub(super) fn give_back(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        self.free.is_empty()
    }

    #[inline]
    pub(super) fn available(&self) -> usize {
        self.free.len()
    }

    /// Takes every free buffer, whole.
    #[inline]
    pub(super) fn take_all(&mut self) -> impl Iterator<Item = (Buffer, Sge)> {
        let (region, size) = (&self.region, self.size);
        self.free.drain(..).map(move |buffer| (buffer, entry(region, buffer, size)))
    }

    /// The buffer that a device names in a completion, if it lies within the pool.
    #[inline]
    pub(super) fn find(&self, id: u32) -> Option<Buffer> {
        (id as usize + self.size <= self.region.len()).then_some(Buffer(id))
    }

    /// Names the first `len` bytes of a buffer for a work request.
    #[inline]
    pub(super) fn entry(&self, buffer: Buffer, len: usize) -> Sge {
        entry(&self.region, buffer, len)
    }

    /// # Safety
    /// `buffer` must be of this pool, and no unfinished work request may name it.
    #[inline(always)]
    pub(super) unsafe fn bytes(&self, buffer: Buffer) -> &[u8] {
        // SAFETY: the buffer lies within the region, and the device is not writing it.
        unsafe { slice::from_raw_parts(self.start(buffer), self.size) }
    }

    /// # Safety
    /// As for [`bytes`](Self::bytes).
    #[inline(always)]
    pub(super) unsafe fn bytes_mut(&mut self, buffer: Buffer) -> &mut [u8] {
        // SAFETY: the buffer lies within the region, and the device is not using it.
        unsafe { slice::from_raw_parts_mut(self.start(buffer), self.size) }
    }

    #[inline(always)]
    fn start(&self, buffer: Buffer) -> *mut u8 {
        self.region.as_ptr().as_ptr().wrapping_add(buffer.0 as usize)
    }
}

#[inline]
fn entry<P: Provider>(region: &MemoryRegion<P>, buffer: Buffer, len: usize) -> Sge {
    region.sge(buffer.0 as usize, len).expect("a buffer lies within its pool")
}
