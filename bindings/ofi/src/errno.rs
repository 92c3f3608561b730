//! libfabric's error numbers, and the one that stands for each of Byway's errors.

use std::ffi::c_int;

use byway::Error;

use crate::sys::*;

pub type Result<T> = std::result::Result<T, Errno>;

/// A positive error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

impl Errno {
    pub const AGAIN: Self = Self(FI_EAGAIN as _);
    pub const AVAIL: Self = Self(FI_EAVAIL as _);
    pub const BADFLAGS: Self = Self(FI_EBADFLAGS as _);
    pub const BUSY: Self = Self(FI_EBUSY as _);
    pub const CANCELED: Self = Self(FI_ECANCELED as _);
    pub const DOMAIN: Self = Self(FI_EDOMAIN as _);
    pub const INVAL: Self = Self(FI_EINVAL as _);
    pub const IO: Self = Self(FI_EIO as _);
    pub const MSGSIZE: Self = Self(FI_EMSGSIZE as _);
    pub const NOAV: Self = Self(FI_ENOAV as _);
    pub const NOCQ: Self = Self(FI_ENOCQ as _);
    pub const NODATA: Self = Self(FI_ENODATA as _);
    pub const NOENT: Self = Self(FI_ENOENT as _);
    pub const NOKEY: Self = Self(FI_ENOKEY as _);
    pub const NOMEM: Self = Self(FI_ENOMEM as _);
    pub const NOMSG: Self = Self(FI_ENOMSG as _);
    pub const NOPROTOOPT: Self = Self(FI_ENOPROTOOPT as _);
    pub const NOSYS: Self = Self(FI_ENOSYS as _);
    pub const OPBADSTATE: Self = Self(FI_EOPBADSTATE as _);
    pub const OPNOTSUPP: Self = Self(FI_EOPNOTSUPP as _);
    pub const OTHER: Self = Self(FI_EOTHER as _);
    pub const TIMEDOUT: Self = Self(FI_ETIMEDOUT as _);
    pub const TOOSMALL: Self = Self(FI_ETOOSMALL as _);
    pub const TRUNC: Self = Self(FI_ETRUNC as _);

    pub fn of(error: &Error) -> Self {
        match error {
            Error::Unreachable { .. } => Self(FI_EHOSTUNREACH as _),
            Error::PeerLost { .. } => Self(FI_ECONNRESET as _),
            Error::PeerLeft(_) => Self(FI_ENOTCONN as _),
            Error::Forbidden(_) | Error::OutsideWindow { .. } => Self(FI_EACCES as _),
            Error::BadKey(_) | Error::Revoked(_) => Self::NOKEY,
            Error::Truncated { .. } => Self::TRUNC,
            Error::Cancelled => Self::CANCELED,
            Error::Backlog(_) => Self::AGAIN,
            Error::Misaligned { .. } | Error::Misuse(_) => Self::INVAL,
            _ => Self::IO,
        }
    }

    /// Fails with this unless all is well.
    #[inline(always)]
    pub fn unless(self, is_well: bool) -> Result<()> {
        if is_well { Ok(()) } else { Err(self) }
    }

    /// Prints the cause of a failure to set up, since the number alone cannot name it.
    pub fn explained(self, cause: impl std::fmt::Display) -> Self {
        byway_process::Stderr::print(format!("byway: {cause}\n"));
        self
    }
}
