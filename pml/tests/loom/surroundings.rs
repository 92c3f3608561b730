//! The rest of what `sm` takes from its crate: private plumbing, and a signal that loom can see.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::Error;
use crate::sync::may_race;

/// A real eventfd.
pub struct Signal(byway_btl::Signal);

impl Signal {
    pub fn new() -> Result<Self, Error> {
        byway_btl::Signal::new().map(Self)
    }

    pub fn raise(&self) {
        may_race();
        self.0.raise();
    }

    pub fn clear(&self) {
        may_race();
        self.0.clear();
    }
}

impl From<OwnedFd> for Signal {
    fn from(eventfd: OwnedFd) -> Self {
        Self(eventfd.into())
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub mod convertor {
    pub fn prefetch<const TO_WRITE: bool>(_: *const u8) {}
}

pub mod control {
    pub fn random<const N: usize>() -> Result<[u8; N], crate::Error> {
        Ok(std::array::from_fn(|_| fastrand::u8(..)))
    }
}

pub mod error {
    pub use byway_btl::Error;

    pub trait During<T> {
        fn during(self, action: &'static str) -> Result<T, Error>;
    }

    impl<T, E: Into<std::io::Error>> During<T> for Result<T, E> {
        fn during(self, action: &'static str) -> Result<T, Error> {
            self.map_err(|cause| Error::System { action, cause: cause.into() })
        }
    }
}
