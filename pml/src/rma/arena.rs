//! Memory that the processes of a host can map, with room behind it for the mutexes of its windows.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use byway_btl::{Placement, SharedMemory};

use super::mutex::Control;
use crate::types::{Error, Result};

/// Zeroed bytes, over which there can be any number of [windows](super::Memory::within).
pub struct Arena {
    mapping: SharedMemory,
    file: Option<OwnedFd>,
    len: usize,
}

/// What another process of the host needs to open an [`Arena`]: a process, its descriptor, a device and an inode.
pub type ArenaName = [u64; 4];

/// Where the mutex of an index lies, behind `len` bytes. No mapping reaches one that overflows.
fn mutex_offset(len: usize, index: usize) -> usize {
    let first = len.checked_next_multiple_of(align_of::<Control>()).unwrap_or(usize::MAX);
    first.saturating_add(index.saturating_mul(size_of::<Control>()))
}

impl Arena {
    /// Makes `len` bytes, and so many mutexes.
    pub fn allocate(len: usize, mutexes: usize, placement: Placement) -> Result<Self> {
        let size = mutex_offset(len, mutexes);
        let (mapping, file) = SharedMemory::allocate("byway-window", size, placement)?;
        Ok(Self { mapping, file, len })
    }

    /// Its name, which is good for as long as it lasts. It has none if it is in no file.
    pub fn name(&self) -> Option<ArenaName> {
        let file = self.file()?;
        let status = rustix::fs::fstat(file).ok()?;
        Some([std::process::id().into(), file.as_raw_fd() as u64, status.st_dev, status.st_ino])
    }

    /// Maps an arena of `len` bytes that another process has made.
    pub fn open([process, descriptor, device, inode]: ArenaName, len: usize) -> Result<Self> {
        let (mapping, file) =
            SharedMemory::open(process as u32, descriptor as u32, [device, inode])?;
        let arena = Self { mapping, file: Some(file), len };
        arena.mutex(0).map(|_| arena)
    }

    /// Closes its file if the process is short of descriptors. It then has no name, and peers that have not mapped it
    /// copy its bytes instead.
    pub fn sparing_descriptors(mut self) -> Self {
        if self.file.take_if(|it| byway_process::is_in_reserve(it.as_fd())).is_some() {
            byway_process::warn_once("descriptors for windows", || {
                "peers on this host cannot map further windows, and will copy, since three quarters \
                 of this process's descriptors are in use; raise `ulimit -n`"
                    .into()
            });
        }
        self
    }

    /// The bytes, which start on a page and at the start of the file.
    pub fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.mapping.as_ptr().cast(), self.len)
    }

    /// The file by which local peers may map it.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// Gives its pages back to the system, although a peer may still have them mapped.
    pub fn discard(mut self) {
        // SAFETY: no window is left here, and the bytes are handed out only as a raw pointer.
        unsafe { self.mapping.discard() };
    }

    pub(super) fn mutex(&self, index: usize) -> Result<*mut u8> {
        let (whole, offset) = (self.mapping.as_ptr(), mutex_offset(self.len, index));
        let fits = offset.saturating_add(size_of::<Control>()) <= whole.len();
        let found = fits.then(|| whole.cast::<u8>().wrapping_add(offset));
        found.ok_or(Error::Misuse("the shared memory has no room for the window's mutex"))
    }
}
