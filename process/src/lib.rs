//! What every layer of Byway needs in order to live in a process that is not its own: one that may
//! fork, exit, block signals or close its streams at any moment, and whose memory others write.
//!
//! **This crate is Byway's inside, and may change in any release.**

pub mod barrier;
mod descriptors;
mod lifetime;
mod lock;
pub mod racy;
mod signals;
mod warning;

pub use descriptors::{Plugged, descriptor, explained, is_in_reserve, is_out_of_descriptors};
pub use lifetime::{Origin, Resident, Uninherited, enrol, without_fork};
pub use lock::lock;
pub use signals::{Stderr, spawn, unblock};
pub use warning::warn_once;
