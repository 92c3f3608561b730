//! The descriptors by which a port and its back end wake each other.
//!
//! A descriptor that is passed on shares its flags, so the back end could make a read or a write of
//! an eventfd block for ever. The port therefore does neither to one that the back end has.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::net::{recv, send, socketpair};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::virtio::ring::Doorbell;

/// A queue's doorbell. The specification asks only for a descriptor that gives eight bytes for each
/// kick, and on a socket a call can be told not to block.
pub struct Kick {
    near: OwnedFd,
    far: OwnedFd,
}

impl Kick {
    /// The doorbell, and the back end's side of it in the type that the `vhost` crate sends.
    pub fn new() -> io::Result<(Self, EventFd)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (near, far) = socketpair(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        // SAFETY: the descriptor is open, and has no other owner.
        let theirs = unsafe { EventFd::from_raw_fd(far.try_clone()?.into_raw_fd()) };
        Ok((Self { near, far }, theirs))
    }
}

impl Doorbell for Kick {
    const IS_TO_PROCESS: bool = true;

    #[cold]
    fn ring(&self, _queue: u16) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let kick = || send(&self.near, &1_u64.to_ne_bytes(), flags);
        // Unread kicks pile up, where an eventfd would merge them. A back end that waits for an edge
        // needs a new one all the same.
        if kick() == Err(Errno::AGAIN) {
            _ = recv(&self.far, &mut [0; 8], RecvFlags::DONTWAIT);
            _ = kick();
        }
    }
}

/// A port's signal: the edges of two eventfds, which are never read.
pub struct Interrupt {
    edges: OwnedFd,
    /// The back end writes to this.
    pub call: EventFd,
    /// Only this process has this one.
    own: EventFd,
}

impl Interrupt {
    pub fn new() -> io::Result<Self> {
        let edges = epoll::create(CreateFlags::CLOEXEC)?;
        let watched = || -> io::Result<_> {
            let event = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?;
            // SAFETY: the eventfd is open.
            let source = unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) };
            epoll::add(&edges, source, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
            Ok(event)
        };
        Ok(Self { call: watched()?, own: watched()?, edges })
    }

    pub fn signal(&self) -> BorrowedFd<'_> {
        self.edges.as_fd()
    }

    pub fn raise(&self) {
        // It would take 2^64 writes to fail.
        _ = self.own.write(1);
    }

    pub fn clear(&self) {
        // A failure leaves the signal readable, which is allowed.
        _ = epoll::wait(&self.edges, &mut [MaybeUninit::uninit(); 2], Some(&Timespec::default()));
    }
}
