//! Ethernet frames in and out of a NIC, with no kernel on the data path.
//!
//! Every NIC is a [`Port`], which moves bursts of [`Frame`]s from its own [`Pool`]. [`open()`] gives
//! one by name, and [`host`] hands a NIC to VFIO and back. [`udp`] has sockets for hosts that allow
//! nothing better. The feature `testing` adds ports and devices for tests.

mod copying;
mod e1000e;
mod error;
mod frame;
pub mod host;
mod model;
mod open;
mod pages;
mod pci;
mod port;
mod sync;
#[cfg(feature = "testing")]
pub mod testing;
pub mod udp;
mod vfio;
mod virtio;
mod xdp;

pub use error::{Error, Result};
pub use frame::{Frame, Pool, PoolMut};
pub use model::Model;
pub use open::open;
pub use port::{Armed, Counters, Gathered, Mac, Mapping, Options, Payload, Port, RingFormat};
pub use port::{HEADER_LEN, MAX_MTU, QUEUE_PAIRS, ROCE_PORT};
