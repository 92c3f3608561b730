//! A transfer's hold on a registration.

use std::ptr::NonNull;

use crate::{Access, MemoryRegion, ProtectionDomain, Provider, Result};

/// A registration for one transfer, which may come from the cache and go back to it.
pub struct Lease<P: Provider>(MemoryRegion<P>);

impl<P: Provider> Lease<P> {
    /// Finds or makes a registration that covers `memory` with at least these rights.
    ///
    /// # Errors
    ///
    /// As for [`MemoryRegion::register`].
    ///
    /// # Safety
    ///
    /// As for [`MemoryRegion::register`], until the lease is released. Nothing but `memory` may be
    /// reached through its region.
    pub unsafe fn new(
        domain: &ProtectionDomain<P>,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: the caller makes the same promise.
        unsafe { MemoryRegion::register(domain, memory, access) }.map(Self)
    }

    /// The registration, which may start before the memory that was asked for and end after it.
    #[inline]
    pub fn region(&self) -> &MemoryRegion<P> {
        &self.0
    }

    /// Whether the device was asked to register the memory.
    pub fn is_new(&self) -> bool {
        true
    }

    /// Whether the registration is the cache's, and so may outlive the lease.
    pub fn is_cached(&self) -> bool {
        false
    }

    /// Ends the lease. Once this returns `Ok`, no peer can write the memory through it.
    ///
    /// # Errors
    ///
    /// As for [`MemoryRegion::deregister`].
    pub fn release(self) -> Result<()> {
        self.0.deregister()
    }
}

impl<P: Provider> std::fmt::Debug for Lease<P> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Lease").field(self.region()).finish()
    }
}
