//! A protection domain's part in the cache, and the requests that it makes.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::param::page_size;

use super::{Cache, Caching};
use crate::error::warn_of_copying;
use crate::{Access, DeviceInfo, Error, PortSettings, Provider};

/// A domain whose registrations may be kept. Dropping it deregisters them.
pub(crate) struct Tenant {
    pub(super) id: u64,
    pub(super) account: usize,
    /// The bytes that the account's registrations may pin, if this domain is to add one.
    pub(super) limit: usize,
    /// The device's name and the limit on locked memory, if that is what bounds the cache.
    memlock: Option<(String, u64)>,
    pages_on_demand: bool,
}

/// Memory that a domain wants registered, with rights that allow it to be kept.
#[derive(Clone)]
pub(crate) struct Request<'a> {
    pub tenant: &'a Tenant,
    pub bytes: Range<usize>,
    pub access: Access,
}

impl Tenant {
    /// Gives `None` if the device needs no cache, or cannot safely have one.
    pub(crate) fn new<P: Provider>(
        context: &P::Context,
        info: &DeviceInfo,
        port: &PortSettings,
    ) -> Option<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        (info.pins_pages && info.is_fork_safe).then_some(())?;
        let memlock = P::memlock_limit(context);
        let limit = port.cache.unwrap_or_else(|| default_limit(memlock));
        let memlock = memlock.filter(|_| port.cache.is_none() && limit < default_limit(None));
        (limit > 0).then(|| Self {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            account: P::memlock_account(context),
            limit,
            memlock: memlock.map(|bytes| (info.name.clone(), bytes)),
            pages_on_demand: info.limits.on_demand_paging,
        })
    }

    /// Notes that a buffer finds no room in the cache.
    #[cold]
    pub(super) fn turn_away(&self) {
        if let Some((device, limit)) = self.memlock.clone() {
            warn_of_copying(&Error::Memlock { device, action: "keep buffers registered", limit });
        }
    }

    pub(crate) fn caching(&self, memory: NonNull<[u8]>, access: Access) -> Caching {
        let cache = Cache::get();
        let request = self.request(memory, access, || cache.is_blind());
        request.map_or(Caching::Unwilling, |request| cache.guess(&request))
    }

    /// Gives `None` if such a registration may never be kept.
    pub(crate) fn request(
        &self,
        memory: NonNull<[u8]>,
        mut access: Access,
        is_blind: impl FnOnce() -> bool,
    ) -> Option<Request<'_>> {
        // A peer could write, through the old key, memory that has gone back to its owner.
        if memory.is_empty() || access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            return None;
        }
        let start = memory.addr().get();
        let end = start.checked_add(memory.len()).filter(|&end| end <= isize::MAX as usize)?;
        if (Request { tenant: self, bytes: start..end, access }).pages().len() > self.limit {
            self.turn_away();
            return None;
        }
        if is_blind() {
            // The key follows the address, so a peer could read whatever is mapped there next.
            if !self.pages_on_demand || access.contains(Access::REMOTE_READ) {
                return None;
            }
            access |= Access::ON_DEMAND;
        }
        Some(Request { tenant: self, bytes: start..end, access })
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        Cache::get().dismiss(self);
    }
}

impl Request<'_> {
    pub fn pages(&self) -> Range<usize> {
        pages(&self.bytes)
    }

    /// The rights to try for first. Today's source is often tomorrow's destination.
    pub fn widest(&self) -> Access {
        match self.access.contains(Access::ON_DEMAND) {
            true => self.access,
            false => self.access | Access::LOCAL_WRITE,
        }
    }

    /// About what registering the memory costs, which is as long as a hit is worth waiting for.
    pub fn patience(&self) -> Duration {
        Duration::from_nanos(20_000 + self.bytes.len() as u64 / 16)
    }
}

/// Half of what may be locked, so that queues and other libraries have room, and at most an eighth
/// of the host's memory.
fn default_limit(memlock: Option<u64>) -> usize {
    // SAFETY: it has no precondition.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    let most = usize::try_from(pages).unwrap_or(0) / 8 * page_size();
    memlock.map_or(most, |memlock| (memlock / 2).min(most as u64) as usize)
}

/// The whole pages that hold these bytes.
pub(super) fn pages(bytes: &Range<usize>) -> Range<usize> {
    let mask = page_size() - 1;
    bytes.start & !mask..(bytes.end + mask) & !mask
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

pub(super) fn includes(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}
