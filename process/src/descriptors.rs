//! Keeping off descriptors 0 to 2, and leaving the program enough of the rest.
//!
//! A new descriptor gets the lowest free number. If a program has closed its standard streams and
//! still prints, its text would go into one of Byway's sockets, or into shared memory.

use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::{fmt, io};

use rustix::fs::{Mode, OFlags, fcntl_getfl, open};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

use crate::lifetime::{install_handlers, registry};

const FIRST_OWN: RawFd = 3;

/// While one lives, each closed standard stream has a plug in its place, which can be neither read
/// nor written. So even a descriptor that another library makes gets a higher number.
pub struct Plugged(());

impl Plugged {
    /// Puts the plugs in.
    pub fn streams() -> Self {
        install_handlers();
        let plugs = &mut registry().plugs;
        plugs.holders += 1;
        while let Ok(plug) = open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            && plug.as_raw_fd() < FIRST_OWN
        {
            plugs.numbers.push(plug.into_raw_fd());
        }
        Self(())
    }

    /// Moves a descriptor up if it has to, since a stream may have been closed only just now.
    pub fn lift(&self, descriptor: OwnedFd) -> io::Result<OwnedFd> {
        if descriptor.as_raw_fd() >= FIRST_OWN {
            return Ok(descriptor);
        }
        Ok(fcntl_dupfd_cloexec(descriptor, FIRST_OWN)?)
    }
}

impl Drop for Plugged {
    fn drop(&mut self) {
        let plugs = &mut registry().plugs;
        // A forked child starts with no holder.
        plugs.holders = plugs.holders.saturating_sub(1);
        while let Some(number) = plugs.numbers.pop_if(|_| plugs.holders == 0) {
            // SAFETY: the number is only inspected, and closed if the program has not replaced the plug.
            unsafe {
                let flags = fcntl_getfl(BorrowedFd::borrow_raw(number));
                flags.is_ok_and(|it| it.contains(OFlags::PATH)).then(|| libc::close(number));
            }
        }
    }
}

/// Makes a descriptor with `create`, under a number that is no standard stream's.
pub fn descriptor<T: From<OwnedFd> + Into<OwnedFd>, E: Into<io::Error>>(
    create: impl FnOnce() -> Result<T, E>,
) -> io::Result<T> {
    let plugged = Plugged::streams();
    plugged.lift(create().map_err(Into::into)?.into()).map(T::from)
}

/// Whether a descriptor is in the last quarter of those that the process may have, and so was made when all before
/// were in use. That quarter is kept for the program and for connections.
pub fn is_in_reserve(descriptor: BorrowedFd) -> bool {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    descriptor.as_raw_fd() as u64 >= limit - limit / 4
}

/// Whether a call failed for want of a descriptor.
pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS))
}

/// An error of the system's, with the limit that is likely to be behind it.
pub fn explained(error: &io::Error) -> impl fmt::Display {
    let remedy = match error.kind() {
        _ if is_out_of_descriptors(error) => "; raise `ulimit -n`",
        io::ErrorKind::OutOfMemory => "; see `ulimit -v`",
        io::ErrorKind::FileTooLarge => "; shared memory counts against `ulimit -f`",
        _ => "",
    };
    format!("{error}{remedy}")
}
