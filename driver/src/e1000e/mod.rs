//! A driver for Intel's 82574 gigabit controller, which QEMU emulates as `e1000e`.
//!
//! It uses one ring each way, legacy descriptors and no offloads. Registers have the names that
//! Intel's datasheet, Linux's driver and QEMU's model give them.

mod device;
mod receive;
mod registers;
mod ring;
mod transmit;

use std::os::fd::BorrowedFd;

use self::device::Device;
use self::receive::{BUFFER_UNIT, Receiver};
use self::registers::{CAUSE_RECEIVE, CAUSE_TRANSMIT};
use self::transmit::{Outgoing, Transmitter};
use crate::pci::{Function, IoAddress};
use crate::{Armed, Counters, Error, Frame, Gathered, HEADER_LEN, Mac, Mapping};
use crate::{Options, Pool, PoolMut, Port, Result};

/// The vendor and device ids that this drives.
pub const IDS: &[(u16, u16)] = &[(0x8086, 0x10d3)];

const DEFAULT_MTU: usize = 1500;

/// An 82574 as a [`Port`].
pub struct E1000e<F: Function> {
    // First, so that it stops and loses its mappings before the memory below is freed.
    device: Device<F>,
    receiver: Receiver,
    transmitter: Transmitter,
    pool: Pool,
    /// Where the device sees the pool's memory.
    base: IoAddress,
    mac: Mac,
    counters: Counters,
    is_armed: bool,
}

impl<F: Function> E1000e<F> {
    /// Resets the device, whatever it was doing, and starts it. Its link may take some seconds more
    /// to come up.
    ///
    /// # Errors
    /// If an option is not valid, the function is not an 82574, or the device does not respond.
    pub fn open(function: F, options: &Options) -> Result<Self> {
        options.check()?;
        let ids @ (vendor, model) = function.ids()?;
        if !IDS.contains(&ids) {
            let cause = format!("it is a {vendor:04x}:{model:04x}, not an Intel 82574");
            let remedy = "choose a NIC that `byway nic list` says Byway can drive";
            return Err(Error::unusable(function.name(), cause, remedy));
        }

        // Memory comes before the device, so that an early return also drops it after the device.
        let mtu = options.mtu.unwrap_or(DEFAULT_MTU);
        let longest = HEADER_LEN + mtu;
        let buffers = 2 * usize::from(options.ring_size) + options.spare_frames;
        let stride = longest.next_multiple_of(BUFFER_UNIT);
        let pool = Pool::new(buffers, stride, 0, longest)?;
        let receiver = Receiver::new(options, longest)?;
        let transmitter = Transmitter::new(options.ring_size, mtu)?;

        let mut device = Device::reset(function)?;
        let mac = device.mac()?;
        device.function.enable()?;
        device.route_interrupts();
        // SAFETY: the pool and both rings are dropped after the device, here and in `Self`.
        let base = unsafe {
            let base = device.function.map_dma(pool.memory())?;
            transmitter.start(&mut device)?;
            receiver.start(&mut device, longest)?;
            base
        };
        let counters = Counters::default();
        let mut port =
            Self { device, receiver, transmitter, pool, base, mac, counters, is_armed: false };
        port.refill();
        Ok(port)
    }

    #[inline(always)]
    fn refill(&mut self) {
        self.receiver.refill(&self.device, &mut self.pool, self.base, &mut self.counters);
    }

    #[inline(always)]
    fn send(&mut self, frames: &mut Vec<impl Outgoing>) -> Result<usize> {
        self.transmitter.send(frames, &self.device, &mut self.pool, self.base, &mut self.counters)
    }
}

impl<F: Function> Port for E1000e<F> {
    fn name(&self) -> &str {
        self.device.function.name()
    }

    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.pool.capacity() - HEADER_LEN
    }

    fn is_link_up(&mut self) -> Result<bool> {
        self.device.is_link_up()
    }

    fn counters(&mut self) -> Counters {
        self.counters.dropped += self.device.take_dropped();
        self.counters
    }

    fn pool(&mut self) -> PoolMut<'_> {
        PoolMut(&mut self.pool)
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, limit: usize) -> Result<usize> {
        if self.is_armed {
            self.is_armed = false;
            self.device.mask();
        }
        let mut count = 0;
        while count < limit {
            match self.receiver.next(&mut self.pool, &mut self.counters) {
                Ok(Some(frame)) => frames.push(frame),
                Err(fault) if count == 0 => return Err(self.device.faulty(fault)),
                // The frames before a fault are sound, and the next call meets it again.
                Ok(None) | Err(_) => break,
            }
            count += 1;
        }
        self.refill();
        Ok(count)
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>) -> Result<usize> {
        self.send(frames)
    }

    unsafe fn map(&mut self, memory: *const [u8]) -> Result<Mapping> {
        // SAFETY: passed on to the caller.
        let address = unsafe { self.device.function.map_dma(memory) }?;
        Ok(Mapping { memory, address })
    }

    fn unmap(&mut self, mapping: Mapping) -> Result<()> {
        self.device.function.unmap_dma(mapping.address, mapping.memory.len())
    }

    unsafe fn transmit_gathered(&mut self, frames: &mut Vec<Gathered>) -> Result<usize> {
        self.send(frames)
    }

    fn released(&mut self) -> Result<u64> {
        Ok(self.transmitter.released(&mut self.pool))
    }

    fn arm(&mut self) -> Result<Armed> {
        let transmit = if self.transmitter.is_awaited() { CAUSE_TRANSMIT } else { 0 };
        self.is_armed = true;
        self.device.unmask(CAUSE_RECEIVE | transmit)?;
        let has_news = self.transmitter.take_news(&mut self.pool);
        // The ring may have run dry while the program held every buffer, and then nothing arrives.
        self.refill();
        Ok(if has_news || self.receiver.has_arrivals() { Armed::Busy } else { Armed::Quiet })
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.device.function.interrupt()
    }
}
