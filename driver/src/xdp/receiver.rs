//! One receive queue: empty buffers go to the kernel, and come back as frames.

use libc::xdp_desc;

use super::ring::{Consumer, Producer};
use super::socket::Socket;
use super::umem::Umem;
use crate::error::Fault;
use crate::{Counters, Frame};

/// The buffers that keep a card's ring full while we hold a few bursts that we have yet to replace.
const MARGIN: usize = 128;

/// Buffers are lent this many at a time, because each lending takes cache lines from the kernel.
const BATCH: usize = 32;

/// How much a queue can hold.
#[derive(Clone, Copy, Debug)]
pub struct Depth {
    /// The frames that can wait for the program. A card that knows nothing of the RoCE engine's
    /// window sends hundreds at once.
    pub waiting: usize,
    /// The buffers that the kernel has. There are always enough left for the card's own ring, so a
    /// stopped program starves neither the kernel's traffic nor another port's.
    pub lent: usize,
}

impl Depth {
    /// For a card whose own ring has `card` descriptors, which is 0 if it will use none of ours.
    pub fn new(ring_size: u16, card: usize) -> Self {
        let waiting = 4 * usize::from(ring_size);
        Self { waiting, lent: waiting + if card > 0 { card + MARGIN } else { 0 } }
    }
}

#[derive(Debug)]
pub struct Receiver {
    fill: Producer<u64>,
    arrived: Consumer<xdp_desc>,
    /// How many buffers the kernel is short of.
    wanted: usize,
    /// How many it must be short of before it gets them, unless it runs out.
    batch: usize,
    pub socket: Socket,
}

impl Receiver {
    pub fn new(socket: Socket, depth: Depth) -> rustix::io::Result<Self> {
        let (fill, arrived) = socket.receive_rings(depth.lent as u32, depth.waiting as u32)?;
        Ok(Self { fill, arrived, wanted: depth.lent, batch: BATCH.min(depth.waiting / 8), socket })
    }

    pub fn has_frames(&self) -> bool {
        !self.arrived.is_empty()
    }

    /// Lends the kernel the buffers that it lacks, as far as the pool has any.
    pub fn lend(&mut self, umem: &mut Umem) {
        let buffers = std::iter::from_fn(|| umem.lend_empty()).take(self.wanted);
        self.wanted -= self.fill.produce(buffers);
    }

    /// Lends, and wakes a driver that had run out. Returns whether it had.
    #[inline]
    pub fn refill(&mut self, umem: &mut Umem, counters: &mut Counters) -> bool {
        let is_starved = self.fill.needs_wakeup();
        if is_starved || self.wanted >= self.batch {
            self.lend(umem);
        }
        if is_starved && self.fill.backlog() > 0 {
            counters.receive_doorbells += 1;
            self.socket.wake_driver();
        }
        is_starved
    }

    /// Appends frames until there are `end`.
    #[inline]
    pub fn receive(
        &mut self,
        umem: &mut Umem,
        frames: &mut Vec<Frame>,
        end: usize,
        counters: &mut Counters,
    ) -> Result<(), Fault> {
        let limit = end - frames.len();
        for descriptor in std::iter::from_fn(|| self.arrived.pop()).take(limit) {
            let frame = umem.reclaim(descriptor.addr)?;
            self.wanted += 1;
            let len = descriptor.len as usize;
            // The interface's MTU may be larger than the port's.
            if len > umem.pool.capacity() {
                counters.dropped += 1;
                umem.pool.give(frame);
                continue;
            }
            counters.received += 1;
            counters.received_bytes += len as u64;
            // SAFETY: the length is within the pool's capacity.
            frames.push(unsafe { frame.with_len(len) });
        }
        self.refill(umem, counters);
        Ok(())
    }
}
