//! Ethernet frames in and out of a NIC, with no kernel on the data path.
//!
//! Every NIC is a [`Port`], which moves bursts of [`Frame`]s from its own [`Pool`]. The drivers for
//! PCI devices are written against [`pci::Function`], which [`vfio`] provides.

mod barrier;
mod copying;
pub mod e1000e;
mod error;
mod frame;
pub mod host;
mod open;
mod pages;
pub mod pci;
mod port;
#[cfg(feature = "testing")]
pub mod testing;
pub mod udp;
pub mod vfio;
pub mod virtio;
pub mod xdp;

pub use error::{Error, Result};
pub use frame::{Frame, Pool};
pub use open::{Model, open};
pub use port::{Armed, Counters, Gathered, Mac, Mapping, Options, Payload, Port, RingFormat};
pub use port::{HEADER_LEN, MAX_MTU};
