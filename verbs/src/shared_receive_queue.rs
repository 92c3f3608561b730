//! Shared receive queues: one pool of receive buffers for many queue pairs.

use std::fmt;

use crate::{
    PostError, ProtectionDomain, Provider, ReceiveCapacity, ReceiveChain, Result, Sge, receive,
};

/// Receive buffers that any attached queue pair may take.
///
/// A queue pair that fails leaves the buffers that it has not taken to the others.
pub struct SharedReceiveQueue<P: Provider> {
    srq: P::Srq,
    capacity: ReceiveCapacity,
}

impl<P: Provider> SharedReceiveQueue<P> {
    /// Makes an empty queue.
    ///
    /// # Errors
    ///
    /// If `capacity` is beyond the device, or the queue's memory cannot be pinned.
    pub fn new(domain: &ProtectionDomain<P>, capacity: ReceiveCapacity) -> Result<Self> {
        let device = domain.device();
        let limits = device.limits();
        device.require("a shared receive queue's depth", capacity.depth, limits.shared_depth)?;
        device.require("a shared receive's entries", capacity.entries, limits.shared_entries)?;
        let srq = device
            .pin("create a shared receive queue", || P::create_srq(domain.handle(), capacity))?;
        Ok(Self { srq, capacity })
    }

    /// Posts receives, each an id and a scatter list, in chains of up to 32.
    ///
    /// # Errors
    ///
    /// If the queue fills up. Receives drawn from the iterator but not posted are dropped.
    ///
    /// # Safety
    ///
    /// Each entry's region must allow local writes, and must not be dropped while the receive's
    /// completion can still be polled. mlx5 delivers a short message inside its completion, and
    /// the poll then copies it to the entry's address without looking at the key.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn post<const N: usize>(
        &mut self,
        receives: impl IntoIterator<Item = (u64, [Sge; N])>,
    ) -> Result<(), PostError> {
        receive::post(receives, self.capacity, |chain| P::post_shared(&mut self.srq, chain))
    }

    /// Posts a chain's receives with one doorbell. The chain is left empty, even by an error.
    ///
    /// # Errors
    ///
    /// If the queue fills up part of the way.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post). Also, no entry may be empty, because some devices read a length
    /// of 0 as 2 GiB.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn post_chain(&mut self, chain: &mut ReceiveChain) -> Result<(), PostError> {
        chain.post(self.capacity, |requests| P::post_shared(&mut self.srq, requests))
    }

    pub(crate) fn handle(&self) -> &P::Srq {
        &self.srq
    }
}

impl<P: Provider> fmt::Debug for SharedReceiveQueue<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedReceiveQueue").field(&self.capacity).finish()
    }
}
