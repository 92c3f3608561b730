//! Linux's userfaultfd, used only to hear of changes to mappings.
//!
//! Memory is watched in write-protect mode with nothing protected, so no page fault comes here.

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use byway_process::{Uninherited, is_out_of_descriptors};
use linux_raw_sys::general::{self as sys, uffd_msg, uffdio_range};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::log::Change;

/// What the kernel says of some pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Probe {
    /// They lie in one watched mapping, which is not shared memory, and every event has been read.
    Watched,
    /// They do not.
    Unwatched,
    /// Some watched mapping is changing, and its event may not have been read.
    Changing,
}

/// Room for the events of one read.
pub(super) type Events = [[u8; size_of::<uffd_msg>()]; 16];

pub(super) struct Userfaultfd(Uninherited<OwnedFd>);

impl Userfaultfd {
    /// The error is from [`explain`].
    pub fn open() -> io::Result<Self> {
        const OLD: &str = "it needs Linux 5.19, or 6.10 on Arm";
        let explain = |cause: io::Error| {
            let remedy = match Errno::from_io_error(&cause) {
                Some(Errno::INVAL) => OLD,
                _ => "allow that call in the container's seccomp profile",
            };
            explain("userfaultfd was refused", cause, remedy)
        };
        // Anyone may have one that hears of no page fault in the kernel.
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(sys::UFFD_USER_MODE_ONLY);
        // SAFETY: no page is ever filled or protected through it.
        let descriptor = byway_process::descriptor(|| unsafe { userfaultfd(flags) });
        let this = Self(Uninherited::new(descriptor.map_err(explain)?));

        let wanted = sys::UFFD_FEATURE_EVENT_UNMAP
            | sys::UFFD_FEATURE_EVENT_REMOVE
            | sys::UFFD_FEATURE_EVENT_REMAP
            | sys::UFFD_FEATURE_PAGEFAULT_FLAG_WP;
        let mut api =
            sys::uffdio_api { api: sys::UFFD_API.into(), features: wanted.into(), ioctls: 0 };
        // SAFETY: the argument is the request's.
        unsafe { ioctl(&this.0, UFFDIO_API, &mut api) }.map_err(|cause| explain(cause.into()))?;
        // The last is a sign of 5.19. Before it, a write after `mprotect` could move a pinned page's
        // owner to a copy with no event; and before 5.15, one event's end hid another's start.
        let needed = u64::from(wanted | sys::UFFD_FEATURE_WP_HUGETLBFS_SHMEM);
        if api.features & needed != needed {
            return Err(explain(Errno::INVAL.into()));
        }
        Ok(this)
    }

    /// Watches the mappings at these pages. It fails for files, for pages of hugetlbfs, and for what
    /// another userfaultfd watches. It changes nothing that this one watches already.
    pub fn register(&self, pages: &Range<usize>) -> Result<(), Errno> {
        let mode = sys::UFFDIO_REGISTER_MODE_WP.into();
        let mut request = sys::uffdio_register { range: range(pages), mode, ioctls: 0 };
        // SAFETY: the argument is the request's, and memory behaves as before in this mode.
        unsafe { ioctl(&self.0, UFFDIO_REGISTER, &mut request) }?;
        // Only hugetlbfs has no zero page.
        if request.ioctls & 1 << sys::_UFFDIO_ZEROPAGE == 0 { Err(Errno::INVAL) } else { Ok(()) }
    }

    /// Stops watching the mappings at these pages, unless it is another userfaultfd that does.
    pub fn unregister(&self, pages: &Range<usize>) {
        if self.register(pages).is_ok() {
            // SAFETY: the argument is the request's, and memory behaves as before.
            let _ = unsafe { ioctl(&self.0, UFFDIO_UNREGISTER, &mut range(pages)) };
        }
    }

    /// Closes it by putting `blank` under its number, which takes no lock and frees no memory.
    pub fn close(&self, blank: impl AsFd) {
        // SAFETY: the number is this one's, and stays open until it is dropped.
        unsafe { libc::dup3(blank.as_fd().as_raw_fd(), self.0.as_raw_fd(), libc::O_CLOEXEC) };
    }

    /// Asks for what only shared memory can do, to hear how it is refused.
    ///
    /// `UFFDIO_CONTINUE` looks first for changes under way, then for one watched mapping that has all
    /// the pages, and last at its kind (`mfill_atomic` in Linux's `mm/userfaultfd.c`).
    pub fn probe(&self, pages: &Range<usize>) -> Probe {
        let mut request = sys::uffdio_continue { range: range(pages), mode: 0, mapped: 0 };
        // SAFETY: the argument is the request's. At most, it maps pages as reading them would.
        match unsafe { ioctl(&self.0, UFFDIO_CONTINUE, &mut request) } {
            Err(Errno::INVAL) => Probe::Watched,
            Err(Errno::AGAIN) => Probe::Changing,
            _ => Probe::Unwatched,
        }
    }

    /// Sleeps until there may be an event or `other` is readable, and says whether it is.
    pub fn wait(&self, other: impl AsFd) -> bool {
        let mut both = [PollFd::new(&self.0, PollFlags::IN), PollFd::new(&other, PollFlags::IN)];
        // Whatever went wrong, the read that follows says if it matters.
        let _ = poll(&mut both, None);
        both[1].revents().contains(PollFlags::IN)
    }

    /// Takes the events that wait, which lets their threads go on.
    pub fn read<'a>(
        &self,
        events: &'a mut Events,
    ) -> Result<impl Iterator<Item = Change> + use<'a>, Errno> {
        let len = rustix::io::read(&self.0, events.as_flattened_mut())?;
        Ok(events[..len / size_of::<uffd_msg>()].iter().flat_map(decode))
    }
}

/// Leaves a shortage as it is, since that may pass. Any other failure is `Unsupported`, with a remedy.
pub(super) fn explain(failure: &str, cause: io::Error, remedy: &str) -> io::Error {
    if is_out_of_descriptors(&cause) || cause.kind() == io::ErrorKind::OutOfMemory {
        return cause;
    }
    io::Error::new(io::ErrorKind::Unsupported, format!("{failure} ({cause}); {remedy}"))
}

fn decode(bytes: &[u8; size_of::<uffd_msg>()]) -> impl Iterator<Item = Change> + use<> {
    // SAFETY: the sizes match, and a message and each member of its union are plain numbers.
    let (event, remove, remap) = unsafe {
        let message: uffd_msg = std::mem::transmute(*bytes);
        (u32::from(message.event), message.arg.remove, message.arg.remap)
    };
    let moved = |start: u64| Some(start..start.saturating_add(remap.len));
    let ranges = match event {
        sys::UFFD_EVENT_UNMAP | sys::UFFD_EVENT_REMOVE => [Some(remove.start..remove.end), None],
        // What was at the destination may have gone with no event, and it is watched again now.
        sys::UFFD_EVENT_REMAP => [moved(remap.from), moved(remap.to)],
        _ => [None, None],
    };
    ranges.into_iter().flatten().map(move |Range { start, end }| Change {
        pages: start as usize..end as usize,
        is_discard: event == sys::UFFD_EVENT_REMOVE,
    })
}

fn range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

/// # Safety
///
/// `argument` must be what the request takes, and the request must harm no memory.
pub(super) unsafe fn ioctl<T>(on: impl AsFd, request: u32, argument: &mut T) -> Result<(), Errno> {
    let argument: *mut c_void = std::ptr::from_mut(argument).cast();
    // SAFETY: the caller answers for the request.
    match unsafe { libc::ioctl(on.as_fd().as_raw_fd(), request as _, argument) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}
