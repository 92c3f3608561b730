//! Ports and devices for tests, and the drivers by their own types. These may change in any release.

mod capture;
pub mod conformance;
mod function;
mod memory;
pub mod traffic;
mod vhost;
mod virtio;
mod wire;

pub use capture::Capture;
pub use function::{Device, FakeBar, FakeFunction, Host};
pub use memory::MemoryPort;
pub use vhost::BackEnd;
pub use virtio::{Lie, VirtioNet};
pub use wire::{Faults, Injected, Wire};

pub use crate::e1000e::E1000e;
pub use crate::virtio::net::Virtio;
pub use crate::virtio::pci::Pci;
pub use crate::xdp::Xdp;
