//! A device's two queues, in whichever format was agreed.

use virtio_bindings::virtio_config::VIRTIO_F_RING_PACKED;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use super::features::Features;
use super::packed::Packed;
use super::receiver::Receiver;
use super::ring::{Doorbell, Queue, Ring};
use super::split::Split;
use super::transmitter::Transmitter;
use crate::pages::{Allocate, Pages};
use crate::{Options, Result};

/// How a transport tells its device of a queue.
pub trait Setup {
    type Doorbell: Doorbell;

    /// Gives memory that the device can be shown.
    const ALLOCATE: Allocate;

    /// How many descriptors queue `index` is to have: a power of two, and no more than `wanted`.
    fn size(&mut self, _index: u16, wanted: u16) -> Result<u16> {
        Ok(wanted)
    }

    /// Shows the device a ring, whose descriptor, driver and device areas are at these offsets.
    fn attach(
        &mut self,
        index: u16,
        size: u16,
        ring: (&Pages, [usize; 3]),
    ) -> Result<Self::Doorbell>;
}

pub struct Pair<R, D> {
    pub receiver: Receiver<R, D>,
    pub transmitter: Transmitter<R, D>,
}

pub enum Queues<D> {
    Split(Pair<Split, D>),
    Packed(Pair<Packed, D>),
}

/// Does the same with either format's pair.
macro_rules! with_pair {
    ($queues:expr, $pair:ident => $work:expr) => {
        match $queues {
            Queues::Split($pair) => $work,
            Queues::Packed($pair) => $work,
        }
    };
}
pub(super) use with_pair;

impl<D: Doorbell> Queues<D> {
    /// Makes both queues, which are empty.
    pub fn new<S: Setup<Doorbell = D>>(
        setup: &mut S,
        features: Features,
        options: &Options,
    ) -> Result<Self> {
        Ok(if features.has(VIRTIO_F_RING_PACKED) {
            let ring = |size| Packed::new(size, S::ALLOCATE);
            Self::Packed(Pair::new(setup, ring, features, options)?)
        } else {
            let ring = |size| Split::new(size, features.has(VIRTIO_RING_F_EVENT_IDX), S::ALLOCATE);
            Self::Split(Pair::new(setup, ring, features, options)?)
        })
    }
}

impl<R: Ring, D: Doorbell> Pair<R, D> {
    fn new(
        setup: &mut impl Setup<Doorbell = D>,
        make_ring: impl Fn(u16) -> Result<R>,
        features: Features,
        options: &Options,
    ) -> Result<Self> {
        let mut queue = |index| -> Result<_> {
            let size = setup.size(index, options.ring_size)?;
            let ring = make_ring(size)?;
            let doorbell = setup.attach(index, size, ring.memory())?;
            Ok(Queue::new(ring, doorbell, index))
        };
        // Queue 0 receives and queue 1 transmits (§5.1.2).
        let (receiving, transmitting) = (queue(0)?, queue(1)?);
        let is_merging = features.has(VIRTIO_NET_F_MRG_RXBUF);
        let receiver = Receiver::new(receiving, is_merging, options.receive_piece);
        Ok(Self { receiver, transmitter: Transmitter::new(transmitting) })
    }
}
