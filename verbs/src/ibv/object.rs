//! Owning a libibverbs object, and reading the library's ways of reporting failure.
//!
//! An [`Object`] holds its parents, and drops them after it has been destroyed. That is all that
//! orders teardown.

use std::any::type_name;
use std::ffi::c_int;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

use crate::{PostError, Refusal};

type Destroy<T> = unsafe extern "C" fn(*mut T) -> c_int;

/// A live `T`, with whatever must outlive it.
pub(super) struct Object<T, Parents> {
    raw: NonNull<T>,
    destroy: Destroy<T>,
    pub(super) parents: Parents,
}

// SAFETY: libibverbs is thread-safe, and ties no object to the thread that made it.
unsafe impl<T, Parents: Send> Send for Object<T, Parents> {}
// SAFETY: as for `Send`.
unsafe impl<T, Parents: Sync> Sync for Object<T, Parents> {}

impl<T, Parents> Object<T, Parents> {
    /// Takes what a constructor has just returned: an object, or null with `errno` set.
    ///
    /// # Safety
    ///
    /// `raw` must be null or have no other owner, `destroy` must be its destructor, and `parents`
    /// must keep alive all that it refers to.
    pub(super) unsafe fn new(
        raw: *mut T,
        destroy: Destroy<T>,
        parents: Parents,
    ) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy, parents })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T, Parents> Drop for Object<T, Parents> {
    fn drop(&mut self) {
        // SAFETY: this is the object's only owner, and each of its children would hold it.
        if let Err(error) = check(unsafe { (self.destroy)(self.raw()) }) {
            tracing::error!(%error, object = type_name::<T>(), "cannot destroy a verbs object");
        }
    }
}

/// Reads a status. Most calls return the `errno`, some return -1 and set it, and some drivers
/// return it negated.
pub(super) fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Reads the status of a non-blocking read, and says whether it read anything.
pub(super) fn check_ready(status: c_int) -> io::Result<bool> {
    match check(status) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        other => other.map(|()| true),
    }
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fcntl_setfl(fd, fcntl_getfl(fd)? | OFlags::NONBLOCK)?)
}

/// Calls one of the posting functions with the head of a chain, which it only reads, and a place
/// for the first request that fails.
#[inline(always)]
pub(super) fn post<Request>(
    chain: &[Request],
    call: impl FnOnce(*const Request, &mut *const Request) -> c_int,
) -> Result<(), PostError> {
    if chain.is_empty() {
        return Ok(());
    }
    let mut failed = ptr::null();
    match call(chain.as_ptr(), &mut failed) {
        0 => Ok(()),
        status => Err(refused(chain, failed, status)),
    }
}

/// Takes the place of a posting function that a context's table lacks.
///
/// # Safety
///
/// `failed` must be writable.
pub(super) unsafe extern "C" fn cannot_post<Queue, Request>(
    _: *mut Queue,
    first: *const Request,
    failed: *mut *const Request,
) -> c_int {
    // SAFETY: the caller promises this.
    unsafe { failed.write(first) };
    libc::EOPNOTSUPP
}

/// A function that the library or a context's table may lack.
pub(super) fn supported<Function>(function: Option<Function>) -> io::Result<Function> {
    function.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))
}

#[cold]
fn refused<Request>(chain: &[Request], failed: *const Request, status: c_int) -> PostError {
    // A driver names no request when it queued them all and then the doorbell failed.
    let posted = chain.iter().take_while(|&request| !ptr::eq(request, failed)).count();
    let refusal = match status.saturating_abs() {
        libc::ENOMEM | libc::ENOSPC if posted < chain.len() => Refusal::Full,
        errno => Refusal::Device(errno),
    };
    PostError { posted, refusal }
}
