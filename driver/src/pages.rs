//! Memory for a device to read and write.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::error::{During, Result};

const HUGE_PAGE: usize = 2 << 20;

/// [`Pages::new`] or [`Pages::shared`].
pub type Allocate = fn(usize) -> Result<Pages>;

/// Zeroed pages. A device may write them at any time, so they hand out only a raw pointer.
/// A clone is the same pages, which last until the last is dropped.
#[derive(Clone, Debug)]
pub struct Pages {
    base: NonNull<u8>,
    len: usize,
    owner: Arc<Owner>,
}

#[derive(Debug)]
struct Owner {
    base: NonNull<u8>,
    len: usize,
    file: Option<OwnedFd>,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Send for Owner {}
// SAFETY: nothing changes it, or follows its pointer, until it is dropped.
unsafe impl Sync for Owner {}

impl Pages {
    /// At least `len` bytes. They are huge pages, which spare the IOMMU's cache, if they would fill
    /// half of one and the system has some in reserve.
    pub fn new(len: usize) -> Result<Self> {
        let flags = MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        let huge = || Self::map(len.next_multiple_of(HUGE_PAGE), flags, None);
        let ordinary = || Self::map(whole_pages(len), MapFlags::empty(), None);
        if len >= HUGE_PAGE / 2 { huge().or_else(|_| ordinary()) } else { ordinary() }
    }

    /// At least `len` bytes that another process can map, through their [`file`](Self::file). That is
    /// sealed, since an access past the end of one that had been shrunk would kill us.
    pub fn shared(len: usize) -> Result<Self> {
        let len = whole_pages(len);
        let create = || {
            let file = memfd_create("byway-nic", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            ftruncate(&file, len as u64)?;
            fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
                .map(|()| file)
        };
        let file =
            byway_process::descriptor(create).during("make memory to share with a switch")?;
        Self::map(len, MapFlags::POPULATE, Some(file))
    }

    fn map(len: usize, flags: MapFlags, file: Option<OwnedFd>) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let base = unsafe {
            match &file {
                Some(file) => mmap(ptr::null_mut(), len, access, MapFlags::SHARED | flags, file, 0),
                None => mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE | flags),
            }
        }
        .during("allocate memory for a NIC")?;
        let start = NonNull::new(base.cast()).expect("mmap does not choose 0");
        let pages = Self { base: start, len, owner: Owner { base: start, len, file }.into() };
        // After a fork, our next store would otherwise move us to a copy that the device cannot see.
        // SAFETY: the range is ours, and its bytes do not change.
        unsafe { madvise(base, len, Advice::LinuxDontFork) }
            .during("keep a NIC's memory from children")?;
        Ok(pages)
    }

    /// The whole range, which starts and ends on a page.
    #[inline(always)]
    pub fn as_ptr(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.base.as_ptr(), self.len)
    }

    /// What another process maps, if they are [shared](Self::shared).
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.owner.file.as_ref().map(AsFd::as_fd)
    }
}

fn whole_pages(len: usize) -> usize {
    len.next_multiple_of(rustix::param::page_size())
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and only raw pointers into it remain.
        if let Err(error) = unsafe { munmap(self.base.as_ptr().cast(), self.len) } {
            tracing::warn!(%error, "cannot free a NIC's memory");
        }
    }
}
