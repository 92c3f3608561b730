//! Protection domains. A key works only on the queue pairs of the domain that it was made in.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::{Caching, Device, Provider, Result};

/// A set of memory regions and the queues that may use them. Clones share it.
pub struct ProtectionDomain<P: Provider>(Arc<Shared<P>>);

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
        Ok(Self(Arc::new(Shared { pd, device: device.clone() })))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device<P> {
        &self.0.device
    }

    /// Guesses, with no system call, what the cache would do with a lease of this memory.
    pub fn caching(&self, _memory: NonNull<[u8]>) -> Caching {
        Caching::Unwilling
    }

    /// The bytes that the registration cache may keep pinned, or 0 if this domain has no cache.
    pub fn cache_limit(&self) -> usize {
        0
    }

    pub(crate) fn handle(&self) -> &P::Pd {
        &self.0.pd
    }
}

impl<P: Provider> Clone for ProtectionDomain<P> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<P: Provider> fmt::Debug for ProtectionDomain<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ProtectionDomain").field(self.device()).finish()
    }
}
