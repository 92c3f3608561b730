//! Protection domains. A key works only on the queue pairs of the domain that it was made in.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::cache::Tenant;
use crate::{Access, Caching, Device, Provider, Result};

/// A set of memory regions and the queues that may use them. Clones share it.
pub struct ProtectionDomain<P: Provider> {
    /// The cache's own regions do not hold this, so the last of the user's handles evicts them.
    tenant: Option<Arc<Tenant>>,
    shared: Arc<Shared<P>>,
}

struct Shared<P: Provider> {
    pd: P::Pd,
    device: Device<P>,
}

impl<P: Provider> ProtectionDomain<P> {
    /// Makes an empty domain.
    ///
    /// # Errors
    ///
    /// If the device has no more.
    pub fn new(device: &Device<P>) -> Result<Self> {
        let pd = P::create_pd(device.context())
            .map_err(|cause| device.error("create a protection domain", cause))?;
        let shared = Arc::new(Shared { pd, device: device.clone() });
        let tenant = Tenant::new::<P>(device.context(), device.info(), device.port());
        if device.info().pins_pages && !device.info().is_fork_safe && device.port().cache != Some(0)
        {
            byway_process::warn_once("no cache on this host", || {
                "there is no registration cache, so long transfers are slower, since libibverbs does \
                 not report that this kernel copies pinned pages on fork; use Linux 5.13 and \
                 rdma-core 35 or later, or set BYWAY_VERBS_CACHE=0 to do without"
                    .into()
            });
        }
        Ok(Self { tenant: tenant.map(Arc::new), shared })
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device<P> {
        &self.shared.device
    }

    /// Guesses, with no system call, what the cache would do with a [`Lease`](crate::Lease) of this
    /// memory. Ask at most twice for one transfer: a full cache takes each call as a sign of reuse.
    pub fn caching(&self, memory: NonNull<[u8]>, access: Access) -> Caching {
        self.tenant().map_or(Caching::Unwilling, |tenant| tenant.caching(memory, access))
    }

    pub(crate) fn tenant(&self) -> Option<&Tenant> {
        self.tenant.as_deref()
    }

    /// The handle for a region that the cache will hold.
    pub(crate) fn without_cache(&self) -> Self {
        Self { tenant: None, shared: Arc::clone(&self.shared) }
    }

    pub(crate) fn handle(&self) -> &P::Pd {
        &self.shared.pd
    }
}

impl<P: Provider> Clone for ProtectionDomain<P> {
    fn clone(&self) -> Self {
        Self { tenant: self.tenant.clone(), shared: Arc::clone(&self.shared) }
    }
}

impl<P: Provider> fmt::Debug for ProtectionDomain<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(self.device()).finish()
    }
}
