//! The control channel: how two endpoints find, authenticate and keep watch on each other.
//!
//! It is a Unix socket on one host and TCP otherwise. It carries no user data. It stays open for
//! the life of a connection, so that its closing reveals the peer's death.

mod address;
mod channel;
mod connections;
mod error;
#[cfg(feature = "testing")]
pub(crate) mod fuzz;
mod handshake;
mod listener;
mod lookup;
mod silence;

pub(crate) use address::random;
pub use address::{Address, AddressError, Host, Incarnation, Secret};
pub use channel::{Frame, peer_pid};
pub use connections::{ConnectionManager, Event};
pub use error::ControlError;
pub use listener::{HostMarker, Listen, Reach};
pub use lookup::Service;
pub use silence::SILENCE_RANGE;

/// The version of everything that crosses the wire. Endpoints that differ refuse each other.
pub const PROTOCOL_VERSION: u8 = 9;
