//! The feature bits (§2.2), and the choice among them that every transport makes alike.

use virtio_bindings::virtio_config::{VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use crate::{Error, Options, Result, RingFormat};

#[derive(Clone, Copy)]
pub struct Features(pub u64);

/// What a user can do about a device that lacks a feature.
pub struct Remedies {
    pub legacy: &'static str,
    pub packed: &'static str,
    pub merging: &'static str,
}

impl Features {
    pub fn has(self, feature: u32) -> bool {
        self.0 >> feature & 1 == 1
    }

    pub fn without(self, feature: u32) -> Self {
        Self(self.0 & !(1 << feature))
    }

    /// Of those that the device `name` offers, the ones that `options` call for and the `others`.
    pub fn choose(
        self,
        others: &[u32],
        options: &Options,
        name: &str,
        remedies: &Remedies,
    ) -> Result<Self> {
        let is_packed = match options.ring_format {
            Some(format) => format == RingFormat::Packed,
            None => self.has(VIRTIO_F_RING_PACKED),
        };
        let must_merge = options.receive_piece.is_some();
        let needs = [
            (true, VIRTIO_F_VERSION_1, "it is a legacy device", remedies.legacy),
            (is_packed, VIRTIO_F_RING_PACKED, "it has no packed rings", remedies.packed),
            (must_merge, VIRTIO_NET_F_MRG_RXBUF, "it cannot merge buffers", remedies.merging),
        ];
        // A packed ring does without event indices. QEMU 7.2 leaves its own stale there after a
        // transmit that had to wait, and then never asks for another doorbell.
        let mut wanted = u64::from(!is_packed) << VIRTIO_RING_F_EVENT_IDX;
        for (_, feature, cause, remedy) in needs.into_iter().filter(|need| need.0) {
            if !self.has(feature) {
                return Err(Error::unusable(name, cause, remedy));
            }
            wanted |= 1 << feature;
        }
        Ok(Self(others.iter().fold(wanted, |bits, feature| bits | 1 << feature) & self.0))
    }
}
