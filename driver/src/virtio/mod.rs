//! virtio-net, on the modern PCI transport. Section numbers are those of virtio 1.2.
//!
//! One queue receives and one transmits. Every offload is declined, so the header that precedes a
//! frame is all zeros but for the count of merged buffers.

mod local;
mod packed;
mod receiver;
mod ring;
mod split;
mod transmitter;
mod transport;

use std::os::fd::BorrowedFd;

use virtio_bindings::virtio_config::{
    VIRTIO_F_ACCESS_PLATFORM, VIRTIO_F_ORDER_PLATFORM, VIRTIO_F_RING_PACKED, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MTU, VIRTIO_NET_F_STATUS,
    VIRTIO_NET_S_LINK_UP,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use self::packed::Packed;
use self::receiver::Receiver;
use self::ring::{Buffers, Ring};
use self::split::Split;
use self::transmitter::Transmitter;
use self::transport::{Features, Transport};
use crate::pci::{Function, Registers};
use crate::{
    Armed, Counters, Error, Frame, Gathered, HEADER_LEN, MAX_MTU, Mac, Mapping, Options, Pool,
    PoolMut, Port, Result, RingFormat,
};

/// The vendor and device ids of a modern and of a transitional network device (§4.1.2).
pub const IDS: &[(u16, u16)] = &[(0x1af4, 0x1041), (0x1af4, 0x1000)];

/// `virtio_net_hdr` (§5.1.6).
const NET_HEADER: usize = 12;
const LINE: usize = 64;
const USUAL_MTU: usize = 1500;

/// The fields of `virtio_net_config` (§5.1.4).
const CONFIG_MAC: usize = 0;
const CONFIG_STATUS: usize = 6;
const CONFIG_MTU: usize = 10;

struct Queues<R, B> {
    receiver: Receiver<R, B>,
    transmitter: Transmitter<R, B>,
}

enum Format<B> {
    Split(Queues<Split, B>),
    Packed(Queues<Packed, B>),
}

/// Does the same with either format's queues.
macro_rules! with_queues {
    ($format:expr, $queues:ident => $work:expr) => {
        match $format {
            Format::Split($queues) => $work,
            Format::Packed($queues) => $work,
        }
    };
}

/// A virtio network device.
pub struct Virtio<F: Function> {
    // Dropped in this order: the device is reset, then loses its mappings, and then the memory goes.
    transport: Transport<F::Bar>,
    function: F,
    format: Format<F::Bar>,
    buffers: Buffers,
    features: Features,
    mac: Mac,
}

impl<F: Function> Virtio<F> {
    /// Resets the device and starts it (§3.1.1).
    pub fn open(mut function: F, options: &Options) -> Result<Self> {
        options.check()?;
        let transport = Transport::reset(&mut function)?;
        let features = choose_features(transport.offered(), options, function.name())?;
        let (mtu, features) = choose_mtu(&transport, features, options, function.name())?;
        transport.agree(features)?;
        let mac = match features.has(VIRTIO_NET_F_MAC) {
            true => transport.config(CONFIG_MAC, 1).map(Mac)?,
            // Unicast, and locally administered (§5.1.4.2).
            false => Mac(std::array::from_fn(|at| if at == 0 { 2 } else { fastrand::u8(..) })),
        };

        // A frame starts on a cache line. An odd number of lines spreads the starts over the cache.
        let stride = ((LINE + HEADER_LEN + mtu).div_ceil(LINE) | 1) * LINE;
        let count = 2 * usize::from(options.ring_size) + options.spare_frames;
        let pool = Pool::new(count, stride, LINE, HEADER_LEN + mtu)?;
        // SAFETY: the pool outlives the function, here if a step fails and later in the port.
        let buffers = Buffers { base: unsafe { function.map_dma(pool.memory())? }, pool, mtu };
        let (transport, mut function) = (transport, function);
        function.enable()?;
        let format = if features.has(VIRTIO_F_RING_PACKED) {
            let ring = Packed::new;
            Format::Packed(Queues::set_up(&transport, &mut function, ring, features, options)?)
        } else {
            let ring = |size| Split::new(size, features.has(VIRTIO_RING_F_EVENT_IDX));
            Format::Split(Queues::set_up(&transport, &mut function, ring, features, options)?)
        };
        let mut port = Self { transport, function, format, buffers, features, mac };
        port.transport.start();
        with_queues!(&mut port.format, it => it.receiver.refill(&mut port.buffers));
        Ok(port)
    }

    /// The format that was agreed.
    #[cfg(feature = "testing")]
    pub fn ring_format(&self) -> RingFormat {
        match self.format {
            Format::Split(_) => RingFormat::Split,
            Format::Packed(_) => RingFormat::Packed,
        }
    }

    fn reclaim(&mut self) -> Result<()> {
        with_queues!(&mut self.format, it => it.transmitter.reclaim(&mut self.buffers.pool))
            .map_err(|fault| fault.of(self.function.name()))
    }
}

fn choose_features(offered: Features, options: &Options, name: &str) -> Result<Features> {
    let require = |feature, cause, remedy| match offered.has(feature) {
        true => Ok(()),
        false => Err(Error::unusable(name, cause, remedy)),
    };
    require(VIRTIO_F_VERSION_1, "it is a legacy device", "give it disable-modern=off in QEMU")?;
    require(
        VIRTIO_F_ACCESS_PLATFORM,
        "it bypasses the IOMMU",
        "give it iommu_platform=on in QEMU",
    )?;
    if options.ring_format == Some(RingFormat::Packed) {
        require(VIRTIO_F_RING_PACKED, "it has no packed rings", "give it packed=on in QEMU")?;
    }
    if options.receive_piece.is_some() {
        require(VIRTIO_NET_F_MRG_RXBUF, "it cannot merge buffers", "give it mrg_rxbuf=on in QEMU")?;
    }
    let wanted = [
        VIRTIO_F_VERSION_1,
        VIRTIO_F_ACCESS_PLATFORM,
        VIRTIO_F_ORDER_PLATFORM,
        VIRTIO_NET_F_MAC,
        VIRTIO_NET_F_MTU,
        VIRTIO_NET_F_STATUS,
        VIRTIO_NET_F_MRG_RXBUF,
    ];
    // A packed ring does without event indices. QEMU 7.2 leaves its own stale there after a
    // transmit that had to wait, and then never asks for another doorbell.
    let is_packed =
        offered.has(VIRTIO_F_RING_PACKED) && options.ring_format != Some(RingFormat::Split);
    let ring = if is_packed { VIRTIO_F_RING_PACKED } else { VIRTIO_RING_F_EVENT_IDX };
    Ok(offered.among(wanted.into_iter().chain([ring])))
}

/// The MTU, and the features that go with it. To accept the device's own MTU is to promise buffers
/// for a frame of that size (§5.1.4.2), which smaller ones keep only if they can be merged.
fn choose_mtu(
    transport: &Transport<impl Registers>,
    features: Features,
    options: &Options,
    name: &str,
) -> Result<(usize, Features)> {
    if !features.has(VIRTIO_NET_F_MTU) {
        return Ok((options.mtu.unwrap_or(USUAL_MTU), features));
    }
    let most = usize::from(u16::from_le_bytes(transport.config(CONFIG_MTU, 2)?));
    match options.mtu.unwrap_or(most.clamp(68, MAX_MTU)) {
        mtu if mtu < most && !features.has(VIRTIO_NET_F_MRG_RXBUF) => {
            Ok((mtu, features.without(VIRTIO_NET_F_MTU)))
        }
        mtu if mtu <= most => Ok((mtu, features)),
        _ => Err(Error::unusable(name, format!("its MTU is {most}"), "raise host_mtu in QEMU")),
    }
}

impl<R: Ring, B: Registers> Queues<R, B> {
    fn set_up(
        transport: &Transport<B>,
        function: &mut impl Function,
        make_ring: impl Fn(u16) -> Result<R>,
        features: Features,
        options: &Options,
    ) -> Result<Self> {
        let mut queue = |index| transport.queue(function, index, options.ring_size, &make_ring);
        // Queue 0 receives and queue 1 transmits (§5.1.2).
        let (receiving, transmitting) = (queue(0)?, queue(1)?);
        let is_merging = features.has(VIRTIO_NET_F_MRG_RXBUF);
        let receiver = Receiver::new(receiving, is_merging, options.receive_piece);
        Ok(Self { receiver, transmitter: Transmitter::new(transmitting) })
    }
}

impl<F: Function> Port for Virtio<F> {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.buffers.mtu
    }

    fn is_link_up(&mut self) -> Result<bool> {
        self.transport.check_health()?;
        if !self.features.has(VIRTIO_NET_F_STATUS) {
            return Ok(true);
        }
        let status = u16::from_le_bytes(self.transport.config(CONFIG_STATUS, 2)?);
        Ok(u32::from(status) & VIRTIO_NET_S_LINK_UP != 0)
    }

    fn counters(&mut self) -> Counters {
        let mut counters = Counters::default();
        with_queues!(&self.format, it => {
            it.receiver.count(&mut counters);
            it.transmitter.count(&mut counters);
        });
        counters
    }

    #[inline(always)]
    fn pool(&mut self) -> PoolMut<'_> {
        PoolMut(&mut self.buffers.pool)
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, limit: usize) -> Result<usize> {
        with_queues!(&mut self.format, it => {
            it.transmitter.disarm();
            it.receiver.receive(&mut self.buffers, frames, limit)
        })
        .map_err(|fault| fault.of(self.function.name()))
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>) -> Result<usize> {
        self.reclaim()?;
        with_queues!(&mut self.format, it => it.transmitter.transmit(&self.buffers, frames))
    }

    unsafe fn map(&mut self, memory: *const [u8]) -> Result<Mapping> {
        // SAFETY: passed on to the caller.
        Ok(Mapping { memory, address: unsafe { self.function.map_dma(memory)? } })
    }

    fn unmap(&mut self, mapping: Mapping) -> Result<()> {
        self.function.unmap_dma(mapping.address, mapping.memory.len())
    }

    unsafe fn transmit_gathered(&mut self, frames: &mut Vec<Gathered>) -> Result<usize> {
        self.reclaim()?;
        with_queues!(&mut self.format, it => it.transmitter.transmit(&self.buffers, frames))
    }

    fn released(&mut self) -> Result<u64> {
        self.reclaim()?;
        Ok(with_queues!(&mut self.format, it => it.transmitter.released()))
    }

    fn arm(&mut self) -> Result<Armed> {
        self.function.clear_interrupt();
        self.transport.check_health()?;
        let is_quiet = with_queues!(&mut self.format, it => {
            it.receiver.arm(&mut self.buffers) & it.transmitter.arm()
        });
        Ok(if is_quiet { Armed::Quiet } else { Armed::Busy })
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.function.interrupt()
    }
}
