//! Rights to registered memory, and the two ways of naming its bytes: [`Sge`] here and
//! [`RemoteAddress`] from a peer.

use std::mem::MaybeUninit;

use crate::{Atomics, Refusal};

bitflags::bitflags! {
    /// What may be done to a region, besides being the source of local sends and writes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u32 {
        /// It may take received messages and the results of reads and atomics.
        const LOCAL_WRITE = 1 << 0;
        /// Peers may write it. Verbs makes this imply `LOCAL_WRITE`.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may apply atomics to it, if the device has them. Implies `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 1 << 3;
        /// The device may reorder its writes to it, which is faster across PCIe. A completion still
        /// means that all of its bytes are there. A device that lacks this ignores it.
        const RELAXED_ORDERING = 1 << 20;
    }
}

impl Access {
    /// The device pins nothing, and follows the process's mappings. Only the cache asks for this.
    pub(crate) const ON_DEMAND: Self = Self::from_bits_retain(1 << 6);

    /// These rights as a device will accept them.
    pub(crate) fn for_device(mut self, atomics: Atomics) -> Self {
        if self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC) {
            self |= Self::LOCAL_WRITE;
        }
        if atomics == Atomics::None {
            self -= Self::REMOTE_ATOMIC;
        }
        // Other bits would ask for modes, such as on-demand paging, that safety does not allow for.
        self & Self::all()
    }
}

/// Names a region to its own device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct LocalKey(pub u32);

/// Names a region to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct RemoteKey(pub u32);

/// A place in a peer's region. The peer's device checks it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteAddress {
    /// The virtual address in the peer's process.
    pub address: u64,
    /// The key of the region that holds it.
    pub key: RemoteKey,
}

/// A scatter/gather entry: some bytes of a local region, from
/// [`MemoryRegion::sge`](crate::MemoryRegion::sge).
///
/// It does not keep the region alive. A send request that runs after the region has gone fails, or, if
/// the device has since reused the key, is held to the new region's range and rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)] // As `ibv_sge`.
pub struct Sge {
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) key: LocalKey,
}

impl Sge {
    /// The virtual address of its first byte.
    #[inline]
    pub fn address(self) -> u64 {
        self.address
    }

    /// Its length in bytes.
    #[inline]
    pub fn len(self) -> u32 {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The key of its region.
    #[inline]
    pub fn key(self) -> LocalKey {
        self.key
    }

    /// Its first `len` bytes, or all of them if it has fewer.
    #[inline]
    pub fn truncated(self, len: usize) -> Self {
        Self { len: len.min(self.len as usize) as u32, ..self }
    }

    /// What follows its first `len` bytes.
    #[inline]
    pub fn skip(self, len: usize) -> Self {
        let skipped = self.truncated(len).len;
        Self { address: self.address + u64::from(skipped), len: self.len - skipped, ..self }
    }

    /// Initialises the front of `room` with a list, and counts it. Empty entries are left out,
    /// because some devices read a length of 0 as 2 GiB.
    #[inline(always)]
    pub(crate) fn pack(
        list: impl IntoIterator<Item = Self>,
        room: &mut [MaybeUninit<Self>],
    ) -> Result<usize, Refusal> {
        let mut count = 0;
        for entry in list {
            if !entry.is_empty() {
                room.get_mut(count).ok_or(Refusal::TooManyEntries)?.write(entry);
                count += 1;
            }
        }
        Ok(count)
    }
}
