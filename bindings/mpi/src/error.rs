//! Why a call failed.

use std::ffi::c_int;
use std::fmt::{self, Display};
use std::sync::Arc;

use crate::abi::*;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// It is one word, so that a call's result fits in a register.
#[derive(Clone)]
pub struct Error(Box<Failure>);

#[derive(Clone)]
struct Failure {
    class: c_int,
    /// The class is a code of the program's own, which it expects back as it is.
    is_bare: bool,
    cause: String,
    subject: Option<Subject>,
    /// The subject itself, if nothing else may keep it.
    kept: Option<Arc<dyn Send + Sync>>,
}

/// The object whose error handler hears of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The call has none.
    None,
    Comm(MPI_Comm),
    Win(MPI_Win),
    File(MPI_File),
}

/// Returns an error of a class, with a cause that is formatted only then.
macro_rules! fail {
    ($class:expr, $($cause:tt)+) => {
        return Err($crate::error::Error::lazily($class, move || format!($($cause)+)))
    };
}

/// Fails unless a condition holds.
macro_rules! require {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::fail!($($error)+)
        }
    };
}

pub(crate) use {fail, require};

impl Error {
    #[cold]
    pub fn new(class: c_int, cause: impl Display) -> Self {
        let cause = cause.to_string();
        Self(Failure { class, is_bare: false, cause, subject: None, kept: None }.into())
    }

    /// One whose code comes from the program.
    pub fn bare(code: c_int, cause: impl Display) -> Self {
        let mut error = Self::new(code, cause);
        error.0.is_bare = true;
        error
    }

    /// Keeps the formatting out of the caller's code.
    #[cold]
    #[inline(never)]
    pub fn lazily(class: c_int, cause: impl FnOnce() -> String) -> Self {
        Self::new(class, cause())
    }

    /// The outcome of a function of the program's.
    pub fn check_callback(code: c_int, name: &str) -> Result {
        match code {
            MPI_SUCCESS => Ok(()),
            _ => {
                Err(Self::bare(code, format_args!("the program's {name} function returned {code}")))
            }
        }
    }

    /// Has it raised on this object, in place of the one that the call names.
    #[cold]
    pub fn on(mut self, subject: Subject) -> Self {
        self.0.subject.get_or_insert(subject);
        self
    }

    /// Has it keep its subject until it has been raised.
    pub fn keeping(mut self, subject: impl Send + Sync + 'static) -> Self {
        self.0.kept = Some(Arc::new(subject));
        self
    }

    /// The error of a call that finishes several requests, of which this is the first to have failed.
    pub fn in_status(mut self) -> Self {
        (self.0.class, self.0.is_bare) = (MPI_ERR_IN_STATUS, true);
        self
    }

    pub fn class(&self) -> c_int {
        self.0.class
    }

    /// Whether its code must be just its class.
    pub fn is_bare(&self) -> bool {
        self.0.is_bare
    }

    pub fn subject(&self) -> Option<Subject> {
        self.0.subject
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.cause.fmt(f)
    }
}

impl From<byway::Error> for Error {
    #[cold]
    #[inline(never)]
    fn from(error: byway::Error) -> Self {
        use byway::Error::*;
        let class = match &error {
            _ if error.gone_peer().is_some() => MPI_ERR_PROC_ABORTED,
            UnknownRank { .. } => MPI_ERR_RANK,
            Truncated { status, capacity } => {
                // The rank and the tag are in the status, as MPI has them.
                let cause =
                    format_args!("a message of {} bytes was cut to fit {capacity}", status.len);
                return Self::new(MPI_ERR_TRUNCATE, cause);
            }
            OutsideWindow { .. } | BadKey(_) | Revoked(_) => MPI_ERR_RMA_RANGE,
            Misaligned { .. } => MPI_ERR_DISP,
            Layout(_) | LengthMismatch { .. } => MPI_ERR_TYPE,
            Misuse(_) => MPI_ERR_ARG,
            _ => MPI_ERR_OTHER,
        };
        Self::new(class, error)
    }
}

impl From<byway::LayoutError> for Error {
    #[cold]
    fn from(error: byway::LayoutError) -> Self {
        Self::new(MPI_ERR_TYPE, error)
    }
}

impl Subject {
    /// The object whose handle is at an address, which may be null.
    ///
    /// # Safety
    /// Any other address must be readable.
    pub unsafe fn behind<H: Copy + Into<Self>>(handle: *mut H) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { handle.as_ref() }.map_or(Self::None, |&it| it.into())
    }
}

macro_rules! subjects {
    ($($variant:ident($handle:ty)),*) => {$(
        impl From<$handle> for Subject {
            #[inline(always)]
            fn from(handle: $handle) -> Self {
                Self::$variant(handle)
            }
        }
    )*};
}

subjects!(Comm(MPI_Comm), Win(MPI_Win), File(MPI_File));
