//! Sockets that a forked child does not keep.
//!
//! Linux can close a descriptor on `exec`, but not on `fork`. A child that ran on with its copy of
//! a channel would hide its parent's death, and one with a listener would leave callers waiting.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use socket2::Socket;

type Sockets = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local! {
    /// Held across a fork, so that the child finds the set whole.
    static FORKING: Cell<Option<Sockets>> = const { Cell::new(None) };
}

fn sockets() -> Sockets {
    static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    // It fails only in a thread that is exiting.
    let _ = FORKING.try_with(|held| held.set(Some(sockets())));
}

extern "C" fn in_parent() {
    drop(FORKING.try_with(Cell::take));
}

extern "C" fn in_child() {
    let Ok(Some(mut sockets)) = FORKING.try_with(Cell::take) else { return };
    // Forgotten, since only async-signal-safe calls may be made here.
    let inherited = std::mem::ManuallyDrop::new(std::mem::take(&mut *sockets));
    let Ok(blank) = eventfd(0, EventfdFlags::CLOEXEC) else { return };
    for &socket in inherited.iter() {
        // SAFETY: the number stays open, so whatever owns it can still close it.
        unsafe { libc::dup3(blank.as_raw_fd(), socket, libc::O_CLOEXEC) };
    }
}

/// A socket that is this process's alone.
pub struct Uninherited(Socket);

impl Uninherited {
    pub fn new(socket: Socket) -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers do not unwind, and the child's neither allocates nor waits.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        sockets().insert(socket.as_raw_fd());
        Self(socket)
    }
}

impl Deref for Uninherited {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        sockets().remove(&self.0.as_raw_fd());
    }
}
