//! Byway's byte transfer layer: what it takes to write a transport.
//!
//! A BTL delivers fragments reliably to a peer, and may offer RDMA. [`Btl`] is the contract, and
//! [`Attributes`] is what a BTL declares about itself. A [`Source`] presents memory of any layout
//! to it, and a [`Segment`] opens memory to a peer. The feature `testing` adds the conformance suite.
//!
//! The built-in transports are [`own`], [`sm`], [`tcp`] and [`verbs`], and [`control`] and [`ip`]
//! connect them. Programs use these modules through the `byway` crate, and their items may change in
//! any release. The items at this crate's root stay compatible.

mod attributes;
mod contract;
pub mod control;
mod convertor;
mod error;
mod iovecs;
pub mod ip;
mod ipc;
mod list;
mod memory;
pub mod own;
mod segment;
mod signal;
pub mod sm;
mod sync;
pub mod tcp;
#[cfg(feature = "testing")]
pub mod testing;
pub mod verbs;

pub use attributes::*;
pub use contract::*;
pub use convertor::{
    Blocks, Convertor, Description, Element, LayoutError, MAX_LEVELS, Nested, Source, Stretch,
    Strided, Target, gpu,
};
pub use error::Error;
pub use memory::{Placement, SharedMemory};
pub use segment::*;
pub use signal::{Signal, sleep_on};

/// Copies a value on its way from a fast path into a call that is not inlined.
///
/// Such a call takes a large value by address, and without the copy that puts the original on the
/// stack on the fast path too. Stores leave a core in order, so each one there waits behind the
/// last message's store to another core's cache line, and so does a load that spans two of them.
#[inline(always)]
pub fn spill<T>(value: T) -> T {
    std::hint::black_box(value)
}
