//! Memory that a device may touch at any moment.

use std::io;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// Zeroed anonymous pages, shared with no other allocation.
pub(crate) struct Mapping(NonNull<[u8]>);

impl Mapping {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) }?;
        let first = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = Self(NonNull::slice_from_raw_parts(first, len));
        // After a fork, older kernels would move the parent to a copy of a page on its next write,
        // and leave the device with the child's.
        // SAFETY: the range is this mapping, and the advice leaves its contents alone.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    pub(crate) fn memory(&self) -> NonNull<[u8]> {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, to which no reference is ever made.
        if let Err(error) = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) } {
            tracing::error!(%error, "cannot unmap a memory region");
        }
    }
}
