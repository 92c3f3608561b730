//! Memory that processes share. It lives in a memfd, so nothing is left in the file system.
//!
//! The file is sealed against shrinking, so no peer can make an access to it fault.

use std::ffi::c_void;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::{self, NonNull};

use byway_process::descriptor;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate};
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

use crate::error::{During, Error};

/// The most NUMA nodes that Linux can have.
const MAX_NODES: usize = 1024;
const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Which physical memory to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    huge_pages: bool,
    numa_node: Option<u32>,
}

impl Placement {
    /// Takes pages from the system's reserve of huge ones, which register and translate faster.
    pub fn huge_pages(self) -> Self {
        Self { huge_pages: true, ..self }
    }

    /// Takes pages from this NUMA node alone.
    pub fn on_node(self, node: u32) -> Self {
        Self { numa_node: Some(node), ..self }
    }
}

/// A shared mapping. Others may write it at any time, so it hands out only a raw pointer.
#[derive(Debug)]
pub struct SharedMemory {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for SharedMemory {}
// SAFETY: a reference gives only the raw pointer.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Makes `len` zeroed bytes, and the file through which peers can map them.
    pub fn create(name: &str, len: usize) -> Result<(Self, OwnedFd), Error> {
        Self::create_in(name, len, Placement::default())
    }

    /// As [`create`](Self::create), but in the given place. Huge pages round the length up.
    pub fn create_in(name: &str, len: usize, place: Placement) -> Result<(Self, OwnedFd), Error> {
        let (file, len) = make_file(name, len, place)?;
        Ok((Self::place(&file, len, place)?, file))
    }

    /// As [`create_in`](Self::create_in), except that the memory has no file if none can be made.
    /// Peers then cannot map it.
    pub fn allocate(
        name: &str,
        len: usize,
        place: Placement,
    ) -> Result<(Self, Option<OwnedFd>), Error> {
        let why = match make_file(name, len, place) {
            Ok((file, len)) => return Ok((Self::place(&file, len, place)?, Some(file))),
            Err(error) if place.huge_pages => return Err(error),
            Err(error) => error,
        };
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        let base = unsafe { mmap_anonymous(ptr::null_mut(), len, ACCESS, MapFlags::SHARED) };
        let memory = Self::mapped(base, len)?;
        place.numa_node.map_or(Ok(()), |node| memory.bind(node))?;
        tracing::warn!("peers on this host cannot map {len} bytes, and will copy them: {why}");
        Ok((memory, None))
    }

    fn place(file: &OwnedFd, len: usize, place: Placement) -> Result<Self, Error> {
        let memory = Self::map(file, len).map_err(|error| match error {
            Error::System { cause, .. } if place.huge_pages => Error::Unreachable(format!(
                "cannot get {} huge pages: {cause}; reserve more with `sysctl vm.nr_hugepages`",
                fstat(file).map_or(0, |status| len / status.st_blksize as usize)
            )),
            other => other,
        })?;
        place.numa_node.map_or(Ok(()), |node| memory.bind(node))?;
        if place.huge_pages && place.numa_node.is_some() {
            // The reserve does not know nodes, so a later first touch could get SIGBUS.
            memory.populate().during("get that many huge pages on that NUMA node")?;
        }
        Ok(memory)
    }

    /// Maps the first `len` bytes of a file that [`create`](Self::create) made.
    pub fn map(file: impl AsFd, len: usize) -> Result<Self, Error> {
        let sealed = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let size = fstat(&file).during("inspect shared memory")?.st_size;
        if !sealed || (size as u64) < len as u64 {
            return Err(Error::Malformed("shared memory that is too short, or could shrink"));
        }
        // SAFETY: the kernel chooses the address, so no existing mapping is replaced.
        Self::mapped(unsafe { mmap(ptr::null_mut(), len, ACCESS, MapFlags::SHARED, file, 0) }, len)
    }

    /// Opens and maps the whole of a file that a process has open, if it has this device and inode.
    pub fn open(process: u32, fd: u32, identity: [u64; 2]) -> Result<(Self, OwnedFd), Error> {
        let check = |found: io::Result<fs::Metadata>| {
            let found = found.during("find a peer's shared memory")?;
            if [found.dev(), found.ino()] != identity {
                return Err(Error::Unreachable("the peer's shared memory is gone".into()));
            }
            Ok(found.len() as usize)
        };
        // Checked before opening as well, since to open some other file could have effects.
        let path = format!("/proc/{process}/fd/{fd}");
        check(fs::metadata(&path))?;
        let file = descriptor(|| File::options().read(true).write(true).open(path));
        let file = file.during("open a peer's shared memory")?;
        Ok((Self::map(&file, check(file.metadata())?)?, file.into()))
    }

    fn mapped(base: rustix::io::Result<*mut c_void>, len: usize) -> Result<Self, Error> {
        let base = base.during("map shared memory")?;
        let memory =
            Self { base: NonNull::new(base.cast()).expect("mmap does not choose address 0"), len };
        check_headroom().map(|()| memory).during("map shared memory")
    }

    fn bind(&self, node: u32) -> Result<(), Error> {
        let mut mask = [0_u64; MAX_NODES / 64];
        if let Some(word) = mask.get_mut(node as usize / 64) {
            *word = 1 << (node % 64);
        }
        // The kernel reads one bit fewer than it is told to.
        let (base, bits) = (self.base.as_ptr(), MAX_NODES + 1);
        // SAFETY: the range is ours and untouched, and the mask holds the bits that are read.
        match unsafe {
            libc::syscall(libc::SYS_mbind, base, self.len, libc::MPOL_BIND, &mask, bits, 0)
        } {
            0 => Ok(()),
            _ => Err(Error::Unreachable(format!(
                "cannot use NUMA node {node}: {}; `numactl --hardware` lists the nodes",
                io::Error::last_os_error()
            ))),
        }
    }

    fn populate(&self) -> rustix::io::Result<()> {
        let advice = rustix::mm::Advice::LinuxPopulateWrite;
        // SAFETY: the range is ours, and this changes none of its bytes.
        unsafe { rustix::mm::madvise(self.base.as_ptr().cast(), self.len, advice) }
    }

    /// Gives the pages back to the system, whoever else has them mapped. All then read as zeros.
    ///
    /// # Safety
    /// There must be no reference to the bytes, by any mapping of them.
    pub unsafe fn discard(&mut self) {
        let advice = rustix::mm::Advice::LinuxRemove;
        // SAFETY: the range is ours, and the caller says that nobody relies on its bytes.
        let outcome = unsafe { rustix::mm::madvise(self.base.as_ptr().cast(), self.len, advice) };
        if let Err(error) = outcome {
            tracing::debug!(%error, "cannot discard shared memory");
        }
    }

    /// The mapped range, which starts on a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.base.as_ptr(), self.len)
    }
}

/// Fails if little of a limited address space is left. A mapping that is refused has a fallback, but
/// an allocation on the heap that is refused ends the process.
fn check_headroom() -> rustix::io::Result<()> {
    let Some(limit) = getrlimit(Resource::As).current else { return Ok(()) };
    let len = (limit / 4).min(64 << 20) as usize;
    // SAFETY: the kernel chooses the address, and nothing uses the range before it is unmapped.
    unsafe {
        munmap(mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE)?, len)
    }
}

/// A sealed file of at least `len` bytes, and its length.
fn make_file(name: &str, len: usize, place: Placement) -> Result<(OwnedFd, usize), Error> {
    let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    flags.set(MemfdFlags::HUGETLB, place.huge_pages);
    let file =
        descriptor(|| rustix::fs::memfd_create(name, flags)).during("create shared memory")?;
    let page = fstat(&file).during("inspect shared memory")?.st_blksize as usize;
    let unit = if place.huge_pages { page } else { 1 };
    let len = len.checked_next_multiple_of(unit).unwrap_or(usize::MAX);
    // Past the limit, the kernel would also send SIGXFSZ.
    let fits = getrlimit(Resource::Fsize).current.is_none_or(|limit| len as u64 <= limit);
    let sized = if fits { ftruncate(&file, len as u64) } else { Err(Errno::FBIG) };
    sized.during("size shared memory")?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .during("seal shared memory")?;
    Ok((file, len))
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: this is the range that `map` mapped, and only raw pointers into it remain.
        if let Err(error) = unsafe { munmap(self.base.as_ptr().cast(), self.len) } {
            tracing::warn!(%error, "cannot unmap shared memory");
        }
    }
}
