//! A pair of ports joined in memory, by a [`Wire`] in each direction.
//!
//! A burst costs one lock. As with a NIC, the CPU copies no frame: the ports and the wires have parts
//! of one pool, and trade its buffers. There is no system call unless an end sleeps.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use super::Wire;
use crate::copying::{Burst, Outbox};
use crate::error::During;
use crate::{
    Armed, Counters, Frame, Gathered, HEADER_LEN, Mac, Options, Pool, PoolMut, Port, Result,
};

/// One end of an in-memory link.
#[derive(Debug)]
pub struct MemoryPort {
    name: String,
    mac: Mac,
    pool: Pool,
    outgoing: Wire,
    incoming: Wire,
    bell: Arc<Bell>,
    peer_bell: Arc<Bell>,
    counters: Counters,
    outbox: Outbox,
}

impl MemoryPort {
    /// Two connected ports, with an MTU of 1500 unless the options give one. Each direction holds a
    /// ring's worth of frames, and is perfect until its [`wire`](Self::wire) is given faults, which
    /// `seed` then places.
    pub fn pair(options: &Options, seed: u64) -> Result<(Self, Self)> {
        options.check()?;
        let depth = usize::from(options.ring_size);
        let longest = HEADER_LEN + options.mtu.unwrap_or(1500);
        let count = depth + options.spare_frames;
        let total = 2 * (count + Wire::buffers(depth));
        let mut pool = Pool::new(total, longest.next_multiple_of(64), 0, longest)?;
        let wires = [seed, !seed].map(|seed| Wire::new(&mut pool, depth, seed));
        let bells = [Arc::new(Bell::new()?), Arc::new(Bell::new()?)];
        let mut end = |this: usize, peer: usize| Self {
            name: format!("memory/{this}"),
            mac: Mac([2, 0, 0, 0, 0, 1 + this as u8]),
            pool: pool.split_off(count),
            outgoing: wires[this].clone(),
            incoming: wires[peer].clone(),
            bell: bells[this].clone(),
            peer_bell: bells[peer].clone(),
            counters: Counters::default(),
            outbox: Outbox::new(depth),
        };
        Ok((end(0, 1), end(1, 0)))
    }

    /// The wire that it transmits on.
    pub fn wire(&self) -> Wire {
        self.outgoing.clone()
    }

    fn send(&mut self, burst: Burst<'_>) -> Result<usize> {
        let mut wire = self.outgoing.lock();
        let count = self.outbox.admit(burst, wire.room(), &mut self.pool, &mut self.counters)?;
        self.outbox.frames.drain(..).for_each(|frame| wire.push(frame, &mut self.pool));
        self.counters.transmit_doorbells += u64::from(count > 0);
        if !wire.is_empty() && mem::take(&mut wire.wake_receiver) {
            self.peer_bell.ring()?;
        }
        Ok(count)
    }
}

impl Port for MemoryPort {
    fn name(&self) -> &str {
        &self.name
    }

    fn mac(&self) -> Mac {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.pool.capacity() - HEADER_LEN
    }

    fn is_link_up(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn counters(&mut self) -> Counters {
        self.counters
    }

    fn pool(&mut self) -> PoolMut<'_> {
        PoolMut(&mut self.pool)
    }

    fn receive(&mut self, frames: &mut Vec<Frame>, limit: usize) -> Result<usize> {
        let mut wire = self.incoming.lock();
        let mut count = 0;
        while count < limit
            && let Some(frame) = wire.pop(&mut self.pool)
        {
            self.counters.received_bytes += frame.len() as u64;
            frames.push(frame);
            count += 1;
        }
        self.counters.received += count as u64;
        wire.wake_receiver = false;
        if wire.room() > 0 && mem::take(&mut wire.wake_sender) {
            self.peer_bell.ring()?;
        }
        Ok(count)
    }

    fn transmit(&mut self, frames: &mut Vec<Frame>) -> Result<usize> {
        self.send(Burst::whole(frames))
    }

    unsafe fn transmit_gathered(&mut self, frames: &mut Vec<Gathered>) -> Result<usize> {
        // SAFETY: our caller vouches for the payloads.
        self.send(unsafe { Burst::gathered(frames) })
    }

    fn released(&mut self) -> Result<u64> {
        Ok(self.outbox.released())
    }

    fn arm(&mut self) -> Result<Armed> {
        self.bell.clear()?;
        let mut wire = self.outgoing.lock();
        if self.outbox.take_news(wire.room()) {
            return Ok(Armed::Busy);
        }
        wire.wake_sender = self.outbox.was_cut_short();
        drop(wire);
        let mut wire = self.incoming.lock();
        wire.wake_receiver = wire.is_empty();
        Ok(if wire.wake_receiver { Armed::Quiet } else { Armed::Busy })
    }

    fn signal(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }
}

/// An eventfd that one end sleeps on.
#[derive(Debug)]
struct Bell(OwnedFd);

impl Bell {
    fn new() -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        eventfd(0, flags).map(Self).during("create a port's signal")
    }

    fn ring(&self) -> Result<()> {
        rustix::io::write(&self.0, &1u64.to_ne_bytes()).map(drop).during("wake a port")
    }

    fn clear(&self) -> Result<()> {
        match rustix::io::read(&self.0, &mut [0; 8]) {
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(error) => Err(error).during("clear a port's signal"),
        }
    }
}
