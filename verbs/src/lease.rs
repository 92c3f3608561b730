//! A transfer's hold on a registration.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::cache::{Cache, Request};
use crate::error::warn_of_copying;
use crate::{Access, Error, MemoryRegion, ProtectionDomain, Provider, Result};

/// A registration for one transfer, which may come from the registration cache and stay in it.
///
/// One with [`REMOTE_WRITE`](Access::REMOTE_WRITE) or [`REMOTE_ATOMIC`](Access::REMOTE_ATOMIC) is
/// never cached. Dropping a lease releases it.
pub struct Lease<P: Provider> {
    region: Hold<P>,
    is_new: bool,
}

enum Hold<P: Provider> {
    /// The cache never saw it, and so it costs no allocation.
    Alone(MemoryRegion<P>),
    Shared(Arc<MemoryRegion<P>>),
}

impl<P: Provider> Lease<P> {
    /// Finds or makes a registration that covers `memory` with at least these rights.
    ///
    /// # Errors
    ///
    /// As for [`MemoryRegion::register`]. The first for want of locked memory is also a warning.
    ///
    /// # Safety
    ///
    /// As for [`MemoryRegion::register`], until the lease is released. Its region may be used only
    /// for `memory` and within `access`. The keys of a cached region outlive the lease, so no request
    /// that names it may still be able to run by then.
    pub unsafe fn new(
        domain: &ProtectionDomain<P>,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> Result<Self> {
        let access = access.for_device(domain.device().limits().atomics);
        if let Some(tenant) = domain.tenant()
            && let Some(request) = tenant.request(memory, access, || !Cache::get().can_watch(tenant))
            // SAFETY: the caller makes the same promise.
            && let Some(lease) = unsafe { Self::through_cache(domain, memory, request) }.inspect_err(warn_of_copying)?
        {
            return Ok(lease);
        }
        // SAFETY: the caller makes the same promise.
        let region = unsafe { MemoryRegion::register(domain, memory, access) }
            .inspect_err(warn_of_copying)?;
        Ok(Self { region: Hold::Alone(region), is_new: true })
    }

    /// Gives `None` if the memory is to be registered as it would be with no cache.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    unsafe fn through_cache(
        domain: &ProtectionDomain<P>,
        memory: NonNull<[u8]>,
        request: Request<'_>,
    ) -> Result<Option<Self>> {
        let cache = Cache::get();
        if let Some(region) = cache.find(&request).and_then(|region| region.downcast().ok()) {
            return Ok(Some(Self { region: Hold::Shared(region), is_new: false }));
        }
        let Some(ticket) = cache.prepare(&request) else { return Ok(None) };
        let domain = domain.without_cache();
        // SAFETY: the caller answers for the memory during this lease, and later callers during
        // theirs. In between, the device has pages of its own, or follows the mapping, and only a
        // peer's reads can reach them.
        let register = |access| unsafe {
            MemoryRegion::register_exactly(&domain, memory, access).map(|region| (region, access))
        };
        let (region, access) = match register(request.widest()) {
            // The memory may be read-only.
            Err(Error::Os { .. }) if request.widest() != request.access => {
                register(request.access)?
            }
            // A device may page only some kinds of memory on demand.
            Err(Error::Os { .. }) if request.access.contains(Access::ON_DEMAND) => return Ok(None),
            outcome => outcome?,
        };
        let region = Arc::new(region);
        cache.keep(&Request { access, ..request }, ticket, region.clone());
        Ok(Some(Self { region: Hold::Shared(region), is_new: true }))
    }

    /// The registration, which may start before the memory that was asked for and end after it.
    #[inline]
    pub fn region(&self) -> &MemoryRegion<P> {
        match &self.region {
            Hold::Alone(region) => region,
            Hold::Shared(region) => region,
        }
    }

    /// Whether the device was asked to register the memory.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// Ends the lease. Once this returns `Ok`, no peer can write the memory through it.
    ///
    /// # Errors
    ///
    /// As for [`MemoryRegion::deregister`].
    pub fn release(self) -> Result<()> {
        match self.region {
            Hold::Alone(region) => region.deregister(),
            Hold::Shared(region) => {
                Arc::into_inner(region).map_or(Ok(()), MemoryRegion::deregister)
            }
        }
    }
}

impl<P: Provider> fmt::Debug for Lease<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(self.region()).finish()
    }
}
