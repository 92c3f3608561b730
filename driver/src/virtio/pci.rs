//! The PCI transport (§4.1): finding the device's structures, status, features, and making queues.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_ACKNOWLEDGE, VIRTIO_CONFIG_S_DRIVER, VIRTIO_CONFIG_S_DRIVER_OK,
    VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_ACCESS_PLATFORM,
    VIRTIO_F_ORDER_PLATFORM,
};
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MTU, VIRTIO_NET_F_STATUS,
    VIRTIO_NET_S_LINK_UP,
};

use super::USUAL_MTU;
use super::features::{Features, Remedies};
use super::net::{self, Transport, Virtio};
use super::queues::{Queues, Setup};
use super::ring::Buffers;
use crate::error::Fault;
use crate::pages::{Allocate, Pages};
use crate::pci::{Function, IoAddress, Registers, Word, capabilities};
use crate::{Error, MAX_MTU, Mac, Mapping, Options, Result};

const VENDOR_CAPABILITY: u8 = 0x09;
/// The kinds of structure that a capability can point at (§4.1.4).
const COMMON: u8 = 1;
const NOTIFY: u8 = 2;
const DEVICE: u8 = 4;

/// The fields of `virtio_pci_common_cfg` (§4.1.4.3).
const DEVICE_FEATURE_SELECT: usize = 0;
const DEVICE_FEATURE: usize = 4;
const DRIVER_FEATURE_SELECT: usize = 8;
const DRIVER_FEATURE: usize = 12;
const CONFIG_VECTOR: usize = 16;
const STATUS: usize = 20;
const GENERATION: usize = 21;
const QUEUE_SELECT: usize = 22;
const QUEUE_SIZE: usize = 24;
const QUEUE_VECTOR: usize = 26;
const QUEUE_ENABLE: usize = 28;
const QUEUE_NOTIFY_OFFSET: usize = 30;
const QUEUE_AREAS: usize = 32;
const COMMON_LEN: usize = 56;

/// The fields of `virtio_net_config` (§5.1.4).
const CONFIG_MAC: usize = 0;
const CONFIG_STATUS: usize = 6;
const CONFIG_MTU: usize = 10;

const WANTED: [u32; 6] = [
    VIRTIO_F_ACCESS_PLATFORM,
    VIRTIO_F_ORDER_PLATFORM,
    VIRTIO_NET_F_MAC,
    VIRTIO_NET_F_MTU,
    VIRTIO_NET_F_STATUS,
    VIRTIO_NET_F_MRG_RXBUF,
];
const IN_QEMU: Remedies = Remedies {
    legacy: "give it disable-modern=off in QEMU",
    packed: "give it packed=on in QEMU",
    merging: "give it mrg_rxbuf=on in QEMU",
};

const RESET_TIME: Duration = Duration::from_secs(2);
/// Room for two frames of three parts.
const SMALLEST_QUEUE: u16 = 8;

/// One of the device's structures, which has been checked to lie within its bank.
struct Structure<B> {
    bar: B,
    start: usize,
    len: usize,
}

impl<B: Registers> Structure<B> {
    /// The first structure of a kind that can be mapped, and the word after its capability. A device
    /// may list one in I/O space ahead of the same in memory (virtio 1.2, 4.1.4).
    fn find(function: &mut impl Function<Bar = B>, kind: u8) -> Result<(Self, usize)> {
        let mut found =
            Err(Error::unusable(function.name(), "it is a legacy device", IN_QEMU.legacy));
        for capability in capabilities(function, VENDOR_CAPABILITY)? {
            if found.is_err()
                && capability.len() >= 16
                && capability[3] == kind
                && capability[4] <= 5
            {
                // SAFETY: the driver owns the function, and the registers never leave it.
                found = unsafe { function.map_bar(capability[4]) }.map(|bar| (bar, capability));
            }
        }
        let (bar, capability) = found?;
        let word = |at: usize| {
            let bytes = capability.get(at..).and_then(|rest| rest.first_chunk());
            bytes.map_or(0, |&bytes| u32::from_le_bytes(bytes) as usize)
        };
        let (start, len) = (word(8), word(12));
        if start + len > bar.size() || start % if kind == NOTIFY { 2 } else { 4 } != 0 {
            return Err(Fault("a structure outside its registers").of(function.name()));
        }
        Ok((Self { bar, start, len }, word(16)))
    }

    fn read<T: Word>(&self, field: usize) -> T {
        self.bar.read(self.start + field)
    }

    fn write<T: Word>(&self, field: usize, value: T) {
        self.bar.write(self.start + field, value);
    }
}

/// A device's registers. Dropping them resets it.
struct Controls<B: Registers> {
    common: Structure<B>,
    notify: Structure<B>,
    notify_multiplier: usize,
    device: Structure<B>,
    name: String,
}

impl<B: Registers> Controls<B> {
    /// Stops whatever the device was doing, and tells it that it has a driver.
    fn reset(function: &mut impl Function<Bar = B>) -> Result<Self> {
        let (common, _) = Structure::find(function, COMMON)?;
        if common.len < COMMON_LEN {
            return Err(Fault("a structure that is too short").of(function.name()));
        }
        let (notify, notify_multiplier) = Structure::find(function, NOTIFY)?;
        let (device, _) = Structure::find(function, DEVICE)?;
        let controls =
            Self { common, notify, notify_multiplier, device, name: function.name().into() };
        controls.stop()?;
        controls.add_status(VIRTIO_CONFIG_S_ACKNOWLEDGE);
        controls.add_status(VIRTIO_CONFIG_S_DRIVER);
        Ok(controls)
    }

    fn fault(&self, what: &'static str) -> Error {
        Fault(what).of(&self.name)
    }

    /// A reset is over when the status reads 0 (§4.1.4.3.2).
    fn stop(&self) -> Result<()> {
        self.common.write(STATUS, 0_u8);
        let start = Instant::now();
        while self.status() != 0 {
            if start.elapsed() > RESET_TIME {
                return Err(self.fault("no end to its reset"));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn status(&self) -> u32 {
        self.common.read::<u8>(STATUS).into()
    }

    fn add_status(&self, bit: u32) {
        self.common.write(STATUS, (self.status() | bit) as u8);
    }

    fn check_health(&self) -> Result<()> {
        match self.status() & VIRTIO_CONFIG_S_NEEDS_RESET {
            0 => Ok(()),
            _ => Err(self.fault("an error from which only a reset recovers")),
        }
    }

    fn offered(&self) -> Features {
        let half = |select: u32| {
            self.common.write(DEVICE_FEATURE_SELECT, select);
            u64::from(self.common.read::<u32>(DEVICE_FEATURE)) << (32 * select)
        };
        Features(half(0) | half(1))
    }

    fn agree(&self, Features(features): Features) -> Result<()> {
        for select in [0_u32, 1] {
            self.common.write(DRIVER_FEATURE_SELECT, select);
            self.common.write(DRIVER_FEATURE, (features >> (32 * select)) as u32);
        }
        self.add_status(VIRTIO_CONFIG_S_FEATURES_OK);
        match self.status() & VIRTIO_CONFIG_S_FEATURES_OK {
            0 => Err(self.fault("that it cannot work with features that it offered")),
            _ => Ok(()),
        }
    }

    /// Reads a field of the device's own structure, `width` bytes at a time (§4.1.3.1), until it
    /// has not changed meanwhile (§2.5.1).
    fn config<const N: usize>(&self, field: usize, width: usize) -> Result<[u8; N]> {
        if field + N > self.device.len {
            return Err(self.fault("a structure that is too short"));
        }
        let byte = |at: usize| match width {
            1 => self.device.read(field + at),
            _ => self.device.read::<u16>(field + at / 2 * 2).to_le_bytes()[at % 2],
        };
        let attempt = |_| {
            let (generation, bytes) =
                (self.common.read::<u8>(GENERATION), std::array::from_fn(byte));
            (self.common.read::<u8>(GENERATION) == generation).then_some(bytes)
        };
        (0..100).find_map(attempt).ok_or_else(|| self.fault("a configuration that never settles"))
    }

    /// The MTU, and the features that go with it. To accept the device's own MTU is to promise
    /// buffers for a frame of that size (§5.1.4.2), which smaller ones keep only if they can be merged.
    fn choose_mtu(&self, features: Features, options: &Options) -> Result<(usize, Features)> {
        if !features.has(VIRTIO_NET_F_MTU) {
            return Ok((options.mtu.unwrap_or(USUAL_MTU), features));
        }
        let most = usize::from(u16::from_le_bytes(self.config(CONFIG_MTU, 2)?));
        match options.mtu.unwrap_or(most.clamp(68, MAX_MTU)) {
            mtu if mtu < most && !features.has(VIRTIO_NET_F_MRG_RXBUF) => {
                Ok((mtu, features.without(VIRTIO_NET_F_MTU)))
            }
            mtu if mtu <= most => Ok((mtu, features)),
            _ => Err(Error::unusable(
                &self.name,
                format!("its MTU is {most}"),
                "raise host_mtu in QEMU",
            )),
        }
    }
}

impl<B: Registers> Drop for Controls<B> {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            tracing::warn!(%error, "the IOMMU will have to stop the device");
        }
    }
}

/// A virtio device that is a PCI function.
pub struct Pci<F: Function> {
    // Dropped in this order: the device is reset, and then loses its mappings.
    controls: Controls<F::Bar>,
    function: F,
    has_link_status: bool,
}

impl<F: Function> Pci<F> {
    /// Resets the device and starts it (§3.1.1).
    pub fn open(mut function: F, options: &Options) -> Result<Virtio<Self>> {
        options.check()?;
        let controls = Controls::reset(&mut function)?;
        let features = controls.offered().choose(&WANTED, options, function.name(), &IN_QEMU)?;
        if !features.has(VIRTIO_F_ACCESS_PLATFORM) {
            let remedy = "give it iommu_platform=on in QEMU";
            return Err(Error::unusable(function.name(), "it bypasses the IOMMU", remedy));
        }
        let (mtu, features) = controls.choose_mtu(features, options)?;
        controls.agree(features)?;
        let mac = match features.has(VIRTIO_NET_F_MAC) {
            true => controls.config(CONFIG_MAC, 1).map(Mac)?,
            // Unicast, and locally administered (§5.1.4.2).
            false => Mac(std::array::from_fn(|at| if at == 0 { 2 } else { fastrand::u8(..) })),
        };

        let pool = net::pool(mtu, options, Self::ALLOCATE)?;
        // SAFETY: the pool outlives the function, here if a step fails and later in the port.
        let base = unsafe { function.map_dma(pool.memory())? };
        let buffers = Buffers { pool, base, mtu };
        let has_link_status = features.has(VIRTIO_NET_F_STATUS);
        let mut pci = Self { controls, function, has_link_status };
        pci.function.enable()?;
        let queues = Queues::new(&mut pci, features, options)?;
        pci.controls.add_status(VIRTIO_CONFIG_S_DRIVER_OK);
        Ok(Virtio::new(pci, queues, buffers, mac))
    }
}

impl<F: Function> Setup for Pci<F> {
    type Doorbell = (F::Bar, usize);

    const ALLOCATE: Allocate = Pages::new;

    /// This also selects the queue, for `attach`.
    fn size(&mut self, index: u16, wanted: u16) -> Result<u16> {
        self.controls.common.write(QUEUE_SELECT, index);
        match self.controls.common.read::<u16>(QUEUE_SIZE) {
            ..SMALLEST_QUEUE => Err(self.controls.fault("a queue that is missing or tiny")),
            most => Ok(wanted.min(1 << most.ilog2())),
        }
    }

    /// The queue interrupts on vector 0 (§4.1.5.1.3).
    fn attach(
        &mut self,
        _index: u16,
        size: u16,
        (pages, areas): (&Pages, [usize; 3]),
    ) -> Result<(F::Bar, usize)> {
        let Controls { common, notify, notify_multiplier, .. } = &self.controls;
        let offset = usize::from(common.read::<u16>(QUEUE_NOTIFY_OFFSET)) * notify_multiplier;
        if offset + 2 > notify.len || !offset.is_multiple_of(2) {
            return Err(self.controls.fault("a doorbell outside its registers"));
        }
        for vector in [QUEUE_VECTOR, CONFIG_VECTOR] {
            common.write(vector, 0_u16);
            if common.read::<u16>(vector) != 0 {
                return Err(self.controls.fault("that it cannot use an interrupt vector"));
            }
        }

        // SAFETY: the device works on no ring until it is started, by when the port holds this one
        // and will drop it after the function.
        let base = unsafe { self.function.map_dma(pages.as_ptr())? };
        common.write(QUEUE_SIZE, size);
        for (field, area) in (QUEUE_AREAS..).step_by(8).zip(areas) {
            let address = (base + area).0;
            common.write(field, address as u32);
            common.write(field + 4, (address >> 32) as u32);
        }
        common.write(QUEUE_ENABLE, 1_u16);
        Ok((notify.bar.clone(), notify.start + offset))
    }
}

impl<F: Function> Transport for Pci<F> {
    type Doorbell = (F::Bar, usize);

    fn name(&self) -> &str {
        self.function.name()
    }

    fn is_link_up(&mut self) -> Result<bool> {
        self.controls.check_health()?;
        if !self.has_link_status {
            return Ok(true);
        }
        let status = u16::from_le_bytes(self.controls.config(CONFIG_STATUS, 2)?);
        Ok(u32::from(status) & VIRTIO_NET_S_LINK_UP != 0)
    }

    unsafe fn map(&mut self, memory: *const [u8]) -> Result<IoAddress> {
        // SAFETY: passed on to the caller.
        unsafe { self.function.map_dma(memory) }
    }

    fn unmap(&mut self, mapping: Mapping) -> Result<()> {
        self.function.unmap_dma(mapping.address, mapping.memory.len())
    }

    fn interrupt(&self) -> BorrowedFd<'_> {
        self.function.interrupt()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.function.clear_interrupt();
        self.controls.check_health()
    }
}
