//! virtio-net, on the modern PCI transport or on vhost-user. Section numbers are those of virtio 1.2.
//!
//! One queue receives and one transmits. Every offload is declined, so the header that precedes a
//! frame is all zeros but for the count of merged buffers.

mod features;
mod local;
pub mod net;
mod packed;
pub mod pci;
mod queues;
mod receiver;
mod ring;
mod split;
mod transmitter;
pub mod vhost;

/// The vendor and device ids of a modern and of a transitional network device (§4.1.2).
pub const IDS: &[(u16, u16)] = &[(0x1af4, 0x1041), (0x1af4, 0x1000)];

/// `virtio_net_hdr` (§5.1.6).
const NET_HEADER: usize = 12;
const USUAL_MTU: usize = 1500;
