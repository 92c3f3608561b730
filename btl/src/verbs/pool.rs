//! Registered buffers, each as large as the largest frame.
//!
//! A [`Buffer`] has one owner at a time. While a work request names it, the owner is a send queue
//! or the receive queue, which leaves its bytes alone until the request has completed. A [`Pool`]
//! is dropped only with the whole BTL, after the queue pairs.

use std::{ptr, slice};

use byway_verbs::{Access, Device, MemoryRegion, ProtectionDomain, Provider, Result, Sge};

const CACHE_LINE: usize = 64;

/// The exclusive right to one buffer of a pool.
pub(super) struct Buffer(Sge);

impl Buffer {
    /// Names the whole buffer for a work request.
    #[inline(always)]
    pub(super) fn entry(&self) -> &Sge {
        &self.0
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: the pool keeps the memory, and an owner reads it only while the device does not
        // write it.
        unsafe { slice::from_raw_parts(self.start(), self.0.len() as usize) }
    }

    #[inline(always)]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the pool keeps the memory, buffers do not overlap, and an owner writes one only
        // while no work request names it.
        unsafe { slice::from_raw_parts_mut(self.start(), self.0.len() as usize) }
    }

    #[inline(always)]
    fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0.address() as usize)
    }
}

/// The memory regions behind a set of buffers.
pub(super) struct Pool<P: Provider> {
    regions: Vec<MemoryRegion<P>>,
    /// Bytes in a buffer.
    size: usize,
    domain: ProtectionDomain<P>,
}

impl<P: Provider> Pool<P> {
    /// Makes a pool with no buffers yet.
    pub(super) fn new(domain: &ProtectionDomain<P>, size: usize) -> Self {
        Self { regions: Vec::new(), size, domain: domain.clone() }
    }

    pub(super) fn device(&self) -> &Device<P> {
        self.domain.device()
    }

    /// Registers one more region, and appends its `count` buffers to `buffers`.
    pub(super) fn grow(&mut self, count: usize, buffers: &mut Vec<Buffer>) -> Result<()> {
        let stride = self.size.next_multiple_of(CACHE_LINE);
        let region = MemoryRegion::new(&self.domain, count * stride, Access::LOCAL_WRITE)?;
        let entries = (0..count).filter_map(|index| region.sge(index * stride, self.size));
        buffers.extend(entries.map(Buffer));
        self.regions.push(region);
        Ok(())
    }

    /// Frees every region but the first. `buffers` must hold all of the pool's buffers.
    pub(super) fn shrink(&mut self, buffers: &mut Vec<Buffer>) {
        let first = self.regions[0].sge(0, 0).map(Sge::key);
        buffers.retain(|buffer| Some(buffer.0.key()) == first);
        self.regions.truncate(1);
    }
}
