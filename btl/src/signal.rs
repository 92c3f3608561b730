//! Descriptors to sleep on: an event that another thread or process raises, and a wait for any.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::event::epoll::Event;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::error::{During, Error};

/// A descriptor that is readable from when it is raised until it is cleared.
#[derive(Debug)]
pub struct Signal(OwnedFd);

impl Signal {
    /// Makes a signal that is not raised.
    pub fn new() -> Result<Self, Error> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(Self)
            .during("make an eventfd")
    }

    /// Makes the descriptor readable.
    pub fn raise(&self) {
        // It fails only if the counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    /// Makes the descriptor unreadable.
    pub fn clear(&self) {
        // It fails only if the signal is clear already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl From<OwnedFd> for Signal {
    fn from(eventfd: OwnedFd) -> Self {
        Self(eventfd)
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until a descriptor is readable or the deadline passes, and says which are readable.
/// It may return early with none.
pub fn sleep_on<const N: usize>(fds: [BorrowedFd<'_>; N], deadline: Option<Instant>) -> [bool; N] {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let timeout = left.and_then(|left| Timespec::try_from(left).ok());
    // An interruption is just an early return.
    let _ = poll(&mut fds, timeout.as_ref());
    fds.map(|fd| !fd.revents().is_empty())
}

/// What is ready now in an epoll set. rustix's call leaves an argument that the kernel ignores
/// unset, which valgrind reports in every program that uses Byway.
pub(crate) fn ready_in(epoll: impl AsFd, events: &mut [MaybeUninit<Event>]) -> &[Event] {
    const { assert!(size_of::<Event>() == size_of::<libc::epoll_event>()) };
    let (start, room) = (events.as_mut_ptr(), events.len() as libc::c_int);
    // SAFETY: an `Event` is the kernel's struct, and the kernel writes as many as it says.
    unsafe {
        let count = libc::epoll_wait(epoll.as_fd().as_raw_fd(), start.cast(), room, 0);
        std::slice::from_raw_parts(start.cast(), count.try_into().unwrap_or(0))
    }
}
