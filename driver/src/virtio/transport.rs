//! The PCI transport (§4.1): finding the device's structures, status, features, and making queues.

use std::time::{Duration, Instant};

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_ACKNOWLEDGE, VIRTIO_CONFIG_S_DRIVER, VIRTIO_CONFIG_S_DRIVER_OK,
    VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
};

use super::ring::{Queue, Ring};
use crate::error::Fault;
use crate::pci::{Function, Registers, Word, capabilities};
use crate::{Error, Result};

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

const RESET_TIME: Duration = Duration::from_secs(2);
/// Room for two frames of three parts.
const SMALLEST_QUEUE: u16 = 8;

#[derive(Clone, Copy)]
pub struct Features(u64);

impl Features {
    pub fn has(self, feature: u32) -> bool {
        self.0 >> feature & 1 == 1
    }

    pub fn without(self, feature: u32) -> Self {
        Self(self.0 & !(1 << feature))
    }

    pub fn among(self, wanted: impl Iterator<Item = u32>) -> Self {
        Self(wanted.fold(0, |bits, feature| bits | 1 << feature) & self.0)
    }
}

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
        let remedy = "give it disable-modern=off in QEMU";
        let mut found = Err(Error::unusable(function.name(), "it is a legacy device", remedy));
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
pub struct Transport<B: Registers> {
    common: Structure<B>,
    notify: Structure<B>,
    notify_multiplier: usize,
    device: Structure<B>,
    name: String,
}

impl<B: Registers> Transport<B> {
    /// Stops whatever the device was doing, and tells it that it has a driver.
    pub fn reset(function: &mut impl Function<Bar = B>) -> Result<Self> {
        let (common, _) = Structure::find(function, COMMON)?;
        if common.len < COMMON_LEN {
            return Err(Fault("a structure that is too short").of(function.name()));
        }
        let (notify, notify_multiplier) = Structure::find(function, NOTIFY)?;
        let (device, _) = Structure::find(function, DEVICE)?;
        let transport =
            Self { common, notify, notify_multiplier, device, name: function.name().into() };
        transport.stop()?;
        transport.add_status(VIRTIO_CONFIG_S_ACKNOWLEDGE);
        transport.add_status(VIRTIO_CONFIG_S_DRIVER);
        Ok(transport)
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

    pub fn check_health(&self) -> Result<()> {
        match self.status() & VIRTIO_CONFIG_S_NEEDS_RESET {
            0 => Ok(()),
            _ => Err(self.fault("an error from which only a reset recovers")),
        }
    }

    pub fn offered(&self) -> Features {
        let half = |select: u32| {
            self.common.write(DEVICE_FEATURE_SELECT, select);
            u64::from(self.common.read::<u32>(DEVICE_FEATURE)) << (32 * select)
        };
        Features(half(0) | half(1))
    }

    pub fn agree(&self, Features(features): Features) -> Result<()> {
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
    pub fn config<const N: usize>(&self, field: usize, width: usize) -> Result<[u8; N]> {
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

    /// Makes a queue of at most `size` descriptors, which interrupts on vector 0 (§4.1.5.1.3).
    pub fn queue<R: Ring>(
        &self,
        function: &mut impl Function,
        index: u16,
        size: u16,
        make_ring: impl FnOnce(u16) -> Result<R>,
    ) -> Result<Queue<R, B>> {
        self.common.write(QUEUE_SELECT, index);
        let most = self.common.read::<u16>(QUEUE_SIZE);
        if most < SMALLEST_QUEUE {
            return Err(self.fault("a queue that is missing or tiny"));
        }
        let offset =
            usize::from(self.common.read::<u16>(QUEUE_NOTIFY_OFFSET)) * self.notify_multiplier;
        if offset + 2 > self.notify.len || !offset.is_multiple_of(2) {
            return Err(self.fault("a doorbell outside its registers"));
        }
        for vector in [QUEUE_VECTOR, CONFIG_VECTOR] {
            self.common.write(vector, 0_u16);
            if self.common.read::<u16>(vector) != 0 {
                return Err(self.fault("that it cannot use an interrupt vector"));
            }
        }

        let size = size.min(1 << most.ilog2());
        let ring = make_ring(size)?;
        let (memory, areas) = ring.memory();
        // SAFETY: the device works on no ring until it is started, by when the port holds this one
        // and will drop it after the function.
        let base = unsafe { function.map_dma(memory)? };
        self.common.write(QUEUE_SIZE, size);
        for (field, area) in (QUEUE_AREAS..).step_by(8).zip(areas) {
            let address = (base + area).0;
            self.common.write(field, address as u32);
            self.common.write(field + 4, (address >> 32) as u32);
        }
        self.common.write(QUEUE_ENABLE, 1_u16);
        Ok(Queue::new(ring, (self.notify.bar.clone(), self.notify.start + offset), index))
    }

    /// Lets the device use its queues.
    pub fn start(&self) {
        self.add_status(VIRTIO_CONFIG_S_DRIVER_OK);
    }
}

impl<B: Registers> Drop for Transport<B> {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            tracing::warn!(%error, "the IOMMU will have to stop the device");
        }
    }
}
