//! The port, which is the same on every transport.

use std::os::fd::BorrowedFd;

use super::queues::{Queues, with_pair};
use super::ring::{Buffers, Doorbell};
use crate::pages::Allocate;
use crate::pci::IoAddress;
use crate::{Armed, Counters, Frame, Gathered, HEADER_LEN, Mac, Mapping, Options, Pool};
use crate::{PoolMut, Port, Result};

const LINE: usize = 64;

/// The way to a device that has been started. Once this is dropped, the device must not touch the
/// process's memory.
pub trait Transport: Send {
    /// What tells the device of new chains.
    type Doorbell: Doorbell;

    /// The port's name, for errors.
    fn name(&self) -> &str;

    /// As [`Port::is_link_up`].
    fn is_link_up(&mut self) -> Result<bool>;

    /// Whether another device has taken the place of the one that has the port's queues.
    #[inline(always)]
    fn has_restarted(&self) -> bool {
        false
    }

    /// That device's queues.
    fn take_queues(&mut self) -> Option<Queues<Self::Doorbell>> {
        None
    }

    /// Says where the device sees a caller's memory, if it reads payloads in place.
    ///
    /// # Safety
    /// As for [`Port::map`].
    unsafe fn map(&mut self, _memory: *const [u8]) -> Result<IoAddress> {
        Ok(IoAddress(0))
    }

    /// Ends what [`map`](Self::map) began.
    fn unmap(&mut self, _mapping: Mapping) -> Result<()> {
        Ok(())
    }

    /// Readable once the device has interrupted or restarted.
    fn interrupt(&self) -> BorrowedFd<'_>;

    /// Makes the [`interrupt`](Self::interrupt) unreadable, and fails if its cause was a failure.
    fn acknowledge(&mut self) -> Result<()>;
}

/// Buffers for frames of this MTU, each with room for its header before it.
pub(super) fn pool(mtu: usize, options: &Options, allocate: Allocate) -> Result<Pool> {
    // A frame starts on a cache line. An odd number of lines spreads the starts over the cache.
    let stride = ((LINE + HEADER_LEN + mtu).div_ceil(LINE) | 1) * LINE;
    let count = 2 * usize::from(options.ring_size) + options.spare_frames;
    Pool::with_memory(allocate, count, stride, LINE, HEADER_LEN + mtu)
}

/// A virtio network device.
pub struct Virtio<T: Transport> {
    // Dropped in this order: the device stops, and then the memory goes.
    transport: T,
    queues: Queues<T::Doorbell>,
    buffers: Buffers,
    mac: Mac,
}

impl<T: Transport> Virtio<T> {
    pub(super) fn new(
        transport: T,
        queues: Queues<T::Doorbell>,
        buffers: Buffers,
        mac: Mac,
    ) -> Self {
        let mut port = Self { transport, queues, buffers, mac };
        port.refill();
        port
    }

    /// The format that was agreed.
    #[cfg(feature = "testing")]
    pub fn ring_format(&self) -> crate::RingFormat {
        match self.queues {
            Queues::Split(_) => crate::RingFormat::Split,
            Queues::Packed(_) => crate::RingFormat::Packed,
        }
    }

    fn refill(&mut self) {
        with_pair!(&mut self.queues, it => it.receiver.refill(&mut self.buffers));
    }

    #[inline(always)]
    fn follow_restart(&mut self) {
        if self.transport.has_restarted() {
            self.change_queues();
        }
    }

    /// Moves to a new device's queues. The frames in the old ones are lost, but not their buffers.
    #[cold]
    fn change_queues(&mut self) {
        let Some(queues) = self.transport.take_queues() else { return };
        let (old, pool) = (std::mem::replace(&mut self.queues, queues), &mut self.buffers.pool);
        with_pair!(old, old => with_pair!(&mut self.queues, new => {
            new.receiver.succeed(old.receiver, pool);
            new.transmitter.succeed(old.transmitter, pool);
        }));
        self.refill();
    }

    fn reclaim(&mut self) -> Result<()> {
        self.follow_restart();
        with_pair!(&mut self.queues, it => it.transmitter.reclaim(&mut self.buffers.pool))
            .map_err(|fault| fault.of(self.transport.name()))
    }
}

impl<T: Transport> Port for Virtio<T> {
    fn name(&self) -> &str {
        self.transport.name()
    }

    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.buffers.mtu
    }

    fn is_link_up(&mut self) -> Result<bool> {
        // In this order, a link that is up has buffers to receive into.
        let is_up = self.transport.is_link_up()?;
        self.follow_restart();
        Ok(is_up)
    }

    fn counters(&mut self) -> Counters {
        let mut counters = Counters::default();
        with_pair!(&self.queues, it => {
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
        self.follow_restart();
        with_pair!(&mut self.queues, it => {
            it.transmitter.disarm();
            it.receiver.receive(&mut self.buffers, frames, limit)
        })
        .map_err(|fault| fault.of(self.transport.name()))
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>) -> Result<usize> {
        self.reclaim()?;
        with_pair!(&mut self.queues, it => it.transmitter.transmit(&self.buffers, frames))
    }

    unsafe fn map(&mut self, memory: *const [u8]) -> Result<Mapping> {
        // SAFETY: passed on to the caller.
        Ok(Mapping { memory, address: unsafe { self.transport.map(memory)? } })
    }

    fn unmap(&mut self, mapping: Mapping) -> Result<()> {
        self.transport.unmap(mapping)
    }

    unsafe fn transmit_gathered(&mut self, frames: &mut Vec<Gathered>) -> Result<usize> {
        self.reclaim()?;
        with_pair!(&mut self.queues, it => it.transmitter.transmit(&self.buffers, frames))
    }

    fn released(&mut self) -> Result<u64> {
        self.reclaim()?;
        Ok(with_pair!(&mut self.queues, it => it.transmitter.released()))
    }

    fn arm(&mut self) -> Result<Armed> {
        // In this order, a restart that is not followed here leaves the signal readable.
        self.transport.acknowledge()?;
        self.follow_restart();
        let is_quiet = with_pair!(&mut self.queues, it => {
            it.receiver.arm(&mut self.buffers) & it.transmitter.arm()
        });
        Ok(if is_quiet { Armed::Quiet } else { Armed::Busy })
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.transport.interrupt()
    }
}
