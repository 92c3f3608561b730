//! The size of every pool and queue: what is wanted, cut to what the device allows.

use std::time::Duration;

use byway_verbs::{Atomics, Device, Provider, SendCapacity};

use super::credits::UNREAD_UPDATES;
use super::frame;
use super::port::VerbsSegment;
use crate::{Attributes, MAX_HEADER, MIN_EAGER_LIMIT, Rdma};

/// The most inline data that is asked for. It fills a ConnectX request to a 64-byte boundary.
pub(super) const INLINE: usize = 188;
/// Drivers round a send queue up to a power of two, some after adding one. The next size up would
/// take a link past 16 KiB.
const SEND_DEPTH: u32 = 15;
const COMPLETIONS: u32 = 8191;
const RECEIVE_BUFFERS: u32 = 255;
const WINDOW: u32 = 32;
const EAGER_LIMIT: usize = 8 << 10;
/// Below this, copying at both ends costs less than a handshake and two registrations.
const RENDEZVOUS_THRESHOLD: usize = 64 << 10;
/// Fragments queue behind a transfer, so one must not take long. And rxe renews a request's
/// retries only at an ACK, however far the NAKs show it to have come, so with 2% loss a write of
/// hundreds of packets uses them up. This is 16 packets, and still fills a fast link.
const MAX_TRANSFER: usize = 64 << 10;

/// The sizes in force on one device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    /// Bytes in the largest frame, and so in a buffer.
    pub(super) frame: usize,
    /// The receive buffers that a rail starts with, and the most that it may come to have.
    pub(super) receive_buffers: u32,
    pub(super) receive_depth: u32,
    /// The receive buffers left over when as many links as possible have filled their windows.
    pub(super) spare_receives: u32,
    /// The credits that each link is granted.
    pub(super) window: u32,
    /// The entries that the completion queue starts with.
    pub(super) completions: u32,
    pub(super) send_queue: SendCapacity,
}

impl Sizes {
    pub(super) fn of<P: Provider>(device: &Device<P>) -> byway_verbs::Result<Self> {
        let (limits, max_message) = (device.limits(), device.port().max_message as usize);
        let completions = COMPLETIONS.min(limits.completion_depth);
        let receive_buffers = RECEIVE_BUFFERS.min(limits.shared_depth).min(completions / 2);
        let unusable = |reason| byway_verbs::Error::Unusable {
            device: device.name().into(),
            reason,
            remedy: "choose another device, or TCP",
        };
        if receive_buffers <= UNREAD_UPDATES {
            return Err(unusable("it has no shared receive queue of a useful size".into()));
        }
        if max_message < frame::size(MAX_HEADER, MIN_EAGER_LIMIT) {
            return Err(unusable(format!("its largest message has only {max_message} bytes")));
        }
        let window = (receive_buffers / 2).saturating_sub(UNREAD_UPDATES).clamp(1, WINDOW);
        Ok(Self {
            frame: frame::size(MAX_HEADER, EAGER_LIMIT).min(max_message),
            receive_buffers,
            // On Byway's own engine a deep queue costs nothing until it is used, and pins nothing.
            receive_depth: device.port().engine.map_or(receive_buffers, |_| limits.shared_depth),
            spare_receives: receive_buffers % (window + UNREAD_UPDATES),
            window,
            completions,
            send_queue: SendCapacity {
                depth: SEND_DEPTH.min(limits.queue_depth),
                entries: 1,
                inline: INLINE as u32,
            },
        })
    }

    pub(super) fn attributes<P: Provider>(&self, device: &Device<P>) -> Attributes {
        let eager_limit = self.frame - frame::size(MAX_HEADER, 0);
        let max_message = device.port().max_message as usize;
        Attributes {
            kind: "verbs",
            name: format!("verbs:{}", device.name()),
            eager_limit,
            max_fragment: eager_limit,
            rendezvous_threshold: RENDEZVOUS_THRESHOLD.min(max_message),
            // Nominal, for a 100 Gb/s card.
            latency: Duration::from_micros(1),
            bandwidth: 12_500_000_000,
            exclusivity: 150,
            is_network: true,
            endurance: device.port().endurance(),
            rdma: Some(Rdma {
                segment_len: VerbsSegment::LEN,
                max_transfer: MAX_TRANSFER.min(max_message),
                unregistered_limit: eager_limit,
                put: true,
                get: true,
                atomics: device.limits().atomics != Atomics::None,
                map: false,
                cpu_driven: false,
            }),
        }
    }
}
