//! Why a port could not be opened, or has stopped.

use std::io;

/// The result of an operation on a port.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a port could not be opened, or has stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The host is not set up for it.
    #[error("{device}: {cause}; {remedy}")]
    Unusable {
        /// The NIC.
        device: String,
        /// What is wrong.
        cause: String,
        /// What to do about it.
        remedy: String,
    },
    /// A name or an option is not valid.
    #[error("{0}")]
    Invalid(String),
    /// The device broke its protocol. The port is of no further use.
    #[error("{device} is faulty: it reported {what}")]
    Faulty {
        /// The NIC.
        device: String,
        /// What it reported.
        what: &'static str,
    },
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was attempted, as a verb phrase.
        action: &'static str,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn unusable(
        device: impl ToString,
        cause: impl ToString,
        remedy: impl ToString,
    ) -> Self {
        Self::Unusable {
            device: device.to_string(),
            cause: cause.to_string(),
            remedy: remedy.to_string(),
        }
    }
}

/// Something impossible that a device reported, as the end of "it reported ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(pub &'static str);

impl Fault {
    #[cold]
    pub fn of(self, device: &str) -> Error {
        Error::Faulty { device: device.into(), what: self.0 }
    }
}

/// Names the action behind a failed system call.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System { action, cause: cause.into() })
    }
}
