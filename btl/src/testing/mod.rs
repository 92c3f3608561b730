//! What it takes to test a BTL: a [`Bench`], on which [`conformance!`](crate::conformance) runs the suite.

mod bench;
#[doc(hidden)]
pub mod conformance;
#[doc(hidden)]
pub mod fuzz;
mod mock;
mod quirks;

pub(crate) use bench::PEER;
pub use bench::{Bench, End, Record};
#[doc(hidden)]
pub use mock::Mock;
#[doc(hidden)]
pub use quirks::{Fault, Probe, Quirks};
