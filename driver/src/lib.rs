//! Ethernet frames in and out of a NIC, with no kernel on the data path.
//!
//! Every NIC is a [`Port`], which moves bursts of [`Frame`]s from its own [`Pool`]. [`open()`] gives
//! one by name, and [`host`] hands a NIC to VFIO and back.
//!
//! The drivers' own types are hidden, and may change in any release. Those for PCI devices are written
//! against `pci::Function`, which `vfio` provides.

mod barrier;
mod copying;
#[doc(hidden)]
pub mod e1000e;
mod error;
mod frame;
pub mod host;
mod model;
mod open;
mod pages;
#[doc(hidden)]
pub mod pci;
mod port;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
#[doc(hidden)]
pub mod udp;
#[doc(hidden)]
pub mod vfio;
#[doc(hidden)]
pub mod virtio;
#[doc(hidden)]
pub mod xdp;

pub use error::{Error, Result};
pub use frame::{Frame, Pool, PoolMut};
pub use model::Model;
pub use open::open;
pub use port::{Armed, Counters, Gathered, Mac, Mapping, Options, Payload, Port, RingFormat};
pub use port::{HEADER_LEN, MAX_MTU, ROCE_PORT};
