//! Moving frames between an engine and a NIC.

use std::ops::Range;

use byway_driver::host::Neighbours;
use byway_driver::{Frame, Mac, PoolMut, Port, Result};

use super::Arrivals;
use crate::roce::engine::{Engine, Outlet, Path, Time};

/// The most frames in one call to the port.
const BURST: usize = 32;
/// The most bursts that one call takes, and that one sends. A long response must not keep out what
/// arrives.
const BURSTS_IN: usize = 4;
const BURSTS_OUT: usize = 2;

pub struct Nic {
    pub port: Box<dyn Port>,
    /// The packets that are for this engine have this MAC address, and one of these numbers.
    own: (Mac, Range<u32>),
    /// The kernel's table, if the kernel finds neighbours for the port.
    neighbours: Option<Neighbours>,
    arrived: Vec<Frame>,
    /// Frames that the port has yet to take.
    leaving: Vec<Frame>,
}

impl Nic {
    pub fn new(port: Box<dyn Port>, neighbours: Option<Neighbours>) -> Self {
        let (arrived, leaving) = (Vec::with_capacity(BURST), Vec::with_capacity(BURST));
        Self { own: (port.mac(), port.queue_pairs()), port, neighbours, arrived, leaving }
    }

    pub fn is_blocked(&self) -> bool {
        !self.leaving.is_empty()
    }

    #[inline]
    pub fn receive(&mut self, engine: &mut Engine, clock: impl Fn() -> Time) -> Result<Arrivals> {
        let mut count = self.port.receive(&mut self.arrived, BURST)?;
        if count == 0 {
            return Ok(Arrivals::None);
        }
        let now = clock();
        self.deliver(engine, now);
        for _ in 1..BURSTS_IN {
            if count == BURST {
                count = self.port.receive(&mut self.arrived, BURST)?;
                self.deliver(engine, now);
            }
        }
        Ok(if count < BURST { Arrivals::All(now) } else { Arrivals::Some(now) })
    }

    fn deliver(&mut self, engine: &mut Engine, now: Time) {
        let mut pool = self.port.pool();
        for frame in self.arrived.drain(..) {
            engine.receive(now, pool.bytes(&frame));
            pool.give(frame);
        }
    }

    #[inline]
    pub fn flush(&mut self, engine: &mut Engine, now: Time) -> Result<()> {
        for _ in 0..BURSTS_OUT {
            if !engine.has_output() && !self.is_blocked() {
                break;
            }
            let Self { port, own, arrived, leaving, .. } = self;
            let mut burst = Burst { pool: port.pool(), own, arrived, leaving };
            while burst.room() > 0
                && let Some(bytes) = engine.host.transmit()
            {
                // The answer to a ping may be too long for the port, if that came with no tag.
                burst.leaving.extend(burst.pool.copy(&bytes));
            }
            engine.transmit(now, &mut burst);
            if !self.arrived.is_empty() {
                self.deliver(engine, now);
            }
            if !engine.host.questions.is_empty() {
                self.ask_kernel(engine);
            }
            if self.is_blocked() && self.port.transmit(&mut self.leaving)? == 0 {
                break;
            }
        }
        Ok(())
    }

    #[cold]
    fn ask_kernel(&mut self, engine: &mut Engine) {
        while let Some(peer) = engine.host.questions.pop() {
            match self.neighbours.as_mut().map(|neighbours| neighbours.find(peer)) {
                Some(Ok(Some(mac))) => engine.learn(peer, mac),
                // It is asked again, and other peers are none the worse.
                Some(Err(error)) => tracing::warn!(%peer, %error, "cannot find a next hop"),
                _ => {}
            }
        }
    }
}

/// The frames for one doorbell.
struct Burst<'a> {
    pool: PoolMut<'a>,
    own: &'a (Mac, Range<u32>),
    arrived: &'a mut Vec<Frame>,
    leaving: &'a mut Vec<Frame>,
}

impl Outlet for Burst<'_> {
    #[inline]
    fn room(&self) -> usize {
        (BURST - self.leaving.len() - self.arrived.len()).min(self.pool.available())
    }

    #[inline(always)]
    fn packet(&mut self, Path { envelope, peer, .. }: &Path, len: usize) -> &mut [u8] {
        let frame = self.pool.take(envelope.len() + len);
        let frame = frame.expect("there is room, and no frame exceeds the MTU");
        // A switch does not send a frame back where it came from.
        let is_own = envelope.next_hop() == self.own.0 && self.own.1.contains(&peer.0);
        let frames = if is_own { &mut *self.arrived } else { &mut *self.leaving };
        envelope.wrap(self.pool.bytes_mut(frames.push_mut(frame)))
    }
}
