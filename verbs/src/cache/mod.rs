//! The registration cache.

mod lease;

pub use lease::Lease;

/// What the registration cache would probably do with a [`Lease`] of some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// It has a registration that covers the memory.
    Cached,
    /// It would register the memory, and keep the registration.
    Willing,
    /// The memory would be registered for the one lease.
    Unwilling,
}
