//! Direct access to a local peer's memory: the kernel's cross-memory copy, and mapping its files.
//!
//! The process id comes from the control socket, translated by the kernel, never from the peer.
//! The kernel checks no key, so a copy is made under the target's [`CopyGuard`], which lets the
//! target revoke a peer's access before it frees memory.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use rustix::fd::AsFd;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, test_kill_process};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::{During, Error};
use crate::iovecs::Iovecs;
use crate::ipc::{self, IpcSegment};
use crate::list::{CheckedList, Direction};
use crate::{Region, Segment, SharedMemory, sleep_on};

/// The most pieces in one copy, which leaves room for the canary.
pub const MAX_PIECES: usize = Iovecs::CAPACITY - 1;

/// The key to host memory: which of the owner's files holds the memory, if any does.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct FileKey {
    fd: U32,
    device: U64,
    /// Zero for memory that is in no file.
    inode: U64,
    /// Where in the file the segment starts.
    start: U64,
}

impl FileKey {
    /// What tells the file from all others, and where in it the segment starts.
    pub fn place(self) -> Option<([u64; 2], u64)> {
        (self.inode != 0).then(|| ([self.device.get(), self.inode.get()], self.start.get()))
    }
}

pub type SmSegment = Segment<FileKey>;

/// A segment of either kind of memory, as it travels.
pub type SegmentBytes = [u8; IpcSegment::LEN];

/// Reads a segment of host memory.
#[inline]
pub fn parse(bytes: &[u8]) -> Result<SmSegment, Error> {
    ipc::parse_on_host(bytes, IpcSegment::LEN)
}

pub fn describe(region: Region<'_>) -> Result<SegmentBytes, Error> {
    if let Some(gpu) = region.gpu {
        return Ok(zerocopy::transmute!(ipc::export(gpu, &region)?));
    }
    let mut key = FileKey::default();
    if let Some((file, start)) = region.file {
        let status = rustix::fs::fstat(file).during("inspect shared memory")?;
        let fd = std::os::fd::AsRawFd::as_raw_fd(&file) as u32;
        let (device, inode) = (status.st_dev.into(), status.st_ino.into());
        key = FileKey { fd: fd.into(), device, inode, start: (start as u64).into() };
    }
    let mut bytes = [0; _];
    bytes[..SmSegment::LEN].copy_from_slice(Segment::new(region.memory, key).as_bytes());
    Ok(bytes)
}

/// Guards one end's memory. Both flags are sequentially consistent, so either the peer sees
/// `revoked` or the owner sees `copying`.
#[repr(C, align(64))]
pub struct CopyGuard {
    copying: AtomicU32,
    revoked: AtomicU32,
}

impl CopyGuard {
    /// Keeps the owner waiting until the guard is lowered, and fails if it has revoked our access.
    pub fn raise(&self) -> Result<(), Error> {
        self.copying.store(1, Ordering::SeqCst);
        if self.revoked.load(Ordering::SeqCst) == 0 { Ok(()) } else { Err(Error::Closed) }
    }

    pub fn lower(&self) {
        self.copying.store(0, Ordering::Release);
    }

    /// Runs `copy` unless the owner has revoked our access. A guard that a GPU's copies have raised stays so.
    fn protect(&self, copy: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        let before = self.copying.load(Ordering::Relaxed);
        let result = self.raise().and_then(|()| copy());
        self.copying.store(before, Ordering::Release);
        result
    }
}

fn is_dead(pid: Pid) -> bool {
    // A pidfd also shows the death of a process that nobody has reaped.
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => sleep_on([process.as_fd()], Some(Instant::now())) == [true],
        Err(_) => test_kill_process(pid) == Err(Errno::SRCH),
    }
}

/// # Safety
/// As for [`PeerProcess::copy`].
#[inline(never)]
unsafe fn copy_by_kernel(
    (pid, canary): (Pid, u64),
    way: Direction,
    list: CheckedList,
    address: u64,
) -> io::Result<()> {
    let call = match way {
        Direction::Read => libc::process_vm_readv,
        Direction::Write => libc::process_vm_writev,
    };
    let (mut here, mut there, mut scratch) = (Iovecs::new(), Iovecs::new(), 0);
    here.push(&raw mut scratch, 1);
    there.push(canary as *mut u8, 1);
    for piece in list.iter() {
        here.push(piece.local, piece.len);
        there.push((address + piece.offset) as *mut u8, piece.len);
    }
    let (ours, theirs, pid) = (here.entries(), there.entries(), pid.as_raw_pid());
    // SAFETY: the peer's canary is there to be overwritten, and the caller vouches for the rest.
    match unsafe {
        call(pid, ours.as_ptr(), ours.len() as _, theirs.as_ptr(), theirs.len() as _, 0)
    } {
        -1 => Err(io::Error::last_os_error()),
        moved if moved as usize == here.bytes() => Ok(()),
        _ => Err(Errno::FAULT.into()),
    }
}

/// A peer's process.
pub struct PeerProcess {
    pid: Option<Pid>,
    /// The peer can see our process.
    may_copy: bool,
    /// The address of its [canary](super::canary).
    canary: u64,
}

impl PeerProcess {
    /// A peer that cannot see our process could not wait for our copies, so we make none.
    pub fn new(pid: Option<Pid>, sees_us: bool, canary: u64) -> Self {
        if pid.is_none() || !sees_us {
            tracing::debug!("the peer is in another PID namespace, so sm will copy twice");
        }
        Self { pid, may_copy: sees_us, canary }
    }

    /// Its id, if we can see it.
    pub fn id(&self) -> Option<u32> {
        self.pid.map(|pid| pid.as_raw_pid() as u32)
    }

    /// Whether it can see our process, as it must to wait for our copies.
    pub fn sees_us(&self) -> bool {
        self.may_copy
    }

    /// Copies at most [`MAX_PIECES`] to or from the segment at the peer's `address`, which we may have
    /// `mapped` at one of ours.
    ///
    /// # Safety
    /// The local memory must be valid for the direction, and the peer must have granted the segment.
    pub unsafe fn copy(
        &self,
        copy_guard: &CopyGuard,
        direction: Direction,
        list: CheckedList,
        (address, mapped): (u64, Option<*mut u8>),
    ) -> Result<(), Error> {
        let Some(pid) = self.pid.filter(|_| self.may_copy) else {
            return Err(Error::Unsupported("single copy"));
        };
        // SAFETY: the caller vouches for both ranges, and the owner waits for the copy to end.
        copy_guard.protect(|| unsafe {
            match mapped {
                Some(there) => list.copy(direction, there),
                None => copy_by_kernel((pid, self.canary), direction, list, address)
                    .during("copy directly between processes")?,
            }
            Ok(())
        })
    }

    /// Revokes the peer's access to our memory, and says whether it has finished its last copy or
    /// is dead.
    pub fn shut_out(&self, ours: &CopyGuard) -> bool {
        ours.revoked.store(1, Ordering::SeqCst);
        ours.copying.load(Ordering::SeqCst) == 0 || self.pid.is_none_or(is_dead)
    }

    /// Maps the file behind one of the peer's segments.
    pub fn map(&self, segment: SmSegment) -> Result<SharedMemory, Error> {
        let key = segment.key();
        let Some((pid, (identity, _))) = self.id().zip(key.place()) else {
            return Err(Error::Unsupported("mapping"));
        };
        SharedMemory::open(pid, key.fd.get(), identity).map(|(mapping, _)| mapping)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sm::canary::Canary;
    use crate::{List, Piece, Remote};

    #[test]
    fn a_peer_in_mid_copy_is_shut_out_only_when_it_finishes_or_dies() {
        let ours = CopyGuard { copying: 0.into(), revoked: 0.into() };
        let peer = PeerProcess::new(Some(rustix::process::getpid()), true, 0);
        let copy = || {
            assert!(!peer.shut_out(&ours));
            Ok(())
        };
        assert!(ours.protect(copy).is_ok() && peer.shut_out(&ours));
        assert!(matches!(ours.protect(|| Ok(())), Err(Error::Closed)));

        ours.copying.store(1, Ordering::SeqCst);
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let peer = PeerProcess::new(Some(Pid::from_child(&child)), true, 0);
        let is_out_alive = peer.shut_out(&ours);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(!is_out_alive && peer.shut_out(&ours));
    }

    #[test]
    fn a_copy_moves_nothing_once_the_program_that_made_the_canary_is_gone() {
        let (canary, mut there) = (Canary::new().unwrap(), [0_u8; 4]);
        let us = (rustix::process::getpid(), canary.address());
        let segment = Segment::new(&raw mut there, ());
        let write = |mut bytes: [u8; 4]| {
            let pieces = [Piece { local: bytes.as_mut_ptr(), offset: 0, len: 4 }];
            let list = List::new(&pieces, None, Remote::new(&[], 0));
            let list = CheckedList::new(&list, &segment, (1, 4)).unwrap();
            // SAFETY: both arrays outlive the call.
            unsafe { copy_by_kernel(us, Direction::Write, list, segment.start()).is_ok() }
        };
        assert!(write([1; 4]));
        drop(canary);
        assert!(!write([2; 4]));
        assert_eq!(*std::hint::black_box(&there), [1; 4]);
    }
}
