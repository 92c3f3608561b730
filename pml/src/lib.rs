//! Byway's point-to-point messaging layer.
//!
//! An [`Engine`] holds an endpoint's whole state: matching, the message protocols and one-sided
//! operations. It never blocks, and knows its transports only through the BTL contract; the `bml`
//! module picks among them for each peer. A [`Handle`] adds the threads and the waiting.
//!
//! **This crate is Byway's inside, and may change in any release.** Use `byway`, which re-exports the
//! types that a program needs.

#![doc(hidden)]

#[cfg(not(all(target_endian = "little", target_pointer_width = "64")))]
compile_error!("Byway's wire format is that of a 64-bit little-endian host");

mod bml;
mod clock;
pub mod collective;
mod connection;
mod counters;
mod credit;
mod dispatch;
mod engine;
mod envelope;
mod error;
mod failover;
#[cfg(any(test, feature = "testing"))]
pub mod fuzz;
mod header;
mod inbound;
mod matching;
mod message;
mod peer;
mod pool;
mod request;
#[cfg(test)]
mod simulation;
mod sync;
mod thread;
mod transfer;
mod unwind;
mod window;

pub use bml::MAX_RAILS;
pub use connection::MAX_OUTSTANDING;
pub use counters::{Counters, Protocols, RailCounters};
pub use credit::CREDIT_RANGE;
pub use engine::{Engine, Event, Settings};
pub use envelope::{Context, Envelope, Pattern, Status, Tag};
pub use error::{Error, Result};
pub use message::{Arrival, Mode};
pub use peer::{Directory, Peer};
pub use request::RequestId;
pub use thread::{Entered, Gate, Handle, Visitor};
pub use window::{
    Atomics, AttachmentId, KeyId, LockKind, Memory, Number, Op, Place, Rights, Route,
};
