//! Byway's byte transfer layer: what it takes to write a transport.
//!
//! A BTL delivers fragments reliably to a peer, and may offer RDMA. [`Btl`] is the contract, and
//! [`Attributes`] is what a BTL declares about itself. A [`Source`] presents memory of any layout
//! to it, and a [`Segment`] opens memory to a peer. The feature `testing` adds the conformance suite.
//!
//! The built-in transports and the control channel are here too. They are hidden, and so is whatever
//! else only Byway's own crates use: hidden items may change in any release.

mod attributes;
mod contract;
#[doc(hidden)]
pub mod control;
mod convertor;
mod error;
#[doc(hidden)]
pub mod ip;
mod memory;
#[doc(hidden)]
pub mod own;
mod segment;
mod signal;
#[doc(hidden)]
pub mod sm;
mod sync;
#[doc(hidden)]
pub mod tcp;
#[cfg(feature = "testing")]
pub mod testing;
#[doc(hidden)]
pub mod verbs;

pub use attributes::*;
pub use contract::*;
#[doc(hidden)]
pub use convertor::{Blocks, Convertor, Description, MAX_LEVELS, Stretch};
pub use convertor::{Element, LayoutError, Source, Strided, Target};
pub use error::Error;
pub use memory::{Placement, SharedMemory};
pub use segment::*;
#[doc(hidden)]
pub use signal::{Signal, sleep_on};

/// Copies a value on its way from a fast path into a call that is not inlined.
///
/// Such a call takes a large value by address, and without the copy that puts the original on the
/// stack on the fast path too. Stores leave a core in order, so each one there waits behind the
/// last message's store to another core's cache line, and so does a load that spans two of them.
#[doc(hidden)]
#[inline(always)]
pub fn spill<T>(value: T) -> T {
    std::hint::black_box(value)
}
