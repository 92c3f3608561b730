//! `byway nic forward`: sends each frame back, with its Ethernet addresses swapped.
//!
//! Only frames for the port's own address go back: a reflected broadcast would have a source that
//! no frame may have. While frames flow, the loop neither allocates nor reads the clock.

use std::fmt;
use std::time::{Duration, Instant};

use byway_driver::{Counters, Error, Frame, HEADER_LEN, Mac};
use serde::Serialize;

use super::report::{self, Tally};
pub use super::session::Options;
use super::session::Session;
use crate::output::complain;

const BURST: usize = 32;

#[derive(Default, Serialize)]
struct Counts {
    forwarded: u64,
    /// For another address, or too long to send.
    foreign: u64,
}

impl Tally for Counts {
    fn loss(&self, counters: &Counters) -> (u64, u64) {
        let offered = counters.received + counters.dropped - self.foreign;
        (offered - self.forwarded, offered)
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} forwarded, {} foreign", self.forwarded, self.foreign)
    }
}

struct Forwarder {
    session: Session,
    mac: Mac,
    longest: usize,
    arrived: Vec<Frame>,
    /// Turned round, and waiting for room in the ring.
    leaving: Vec<Frame>,
    counts: Counts,
}

impl Forwarder {
    /// Moves one burst, and says whether there was anything to move.
    fn step(&mut self) -> Result<bool, Error> {
        let received = self.session.port.receive(&mut self.arrived, BURST - self.leaving.len())?;
        let mut pool = self.session.port.pool();
        for mut frame in self.arrived.drain(..) {
            if frame.len() <= self.longest && turn_round(pool.bytes_mut(&mut frame), self.mac) {
                self.leaving.push(frame);
            } else {
                self.counts.foreign += 1;
                pool.give(frame);
            }
        }
        let sent = self.session.transmit(&mut self.leaving)?;
        self.counts.forwarded += sent as u64;
        Ok(received + sent > 0)
    }

    /// Forwards until told to stop. Returns the time from the first frame to the last.
    fn run(&mut self) -> anyhow::Result<Duration> {
        while self.counts.forwarded == 0 && !self.session.should_stop() {
            if !self.step()? {
                self.session.idle()?;
            }
        }
        let (start, mut elapsed) = (Instant::now(), Duration::ZERO);
        while !self.session.should_stop() {
            let before = self.counts.forwarded;
            while self.step()? && !self.session.should_stop() {}
            if self.counts.forwarded > before {
                elapsed = start.elapsed();
            }
            self.session.idle()?;
        }
        Ok(elapsed)
    }
}

/// Swaps a frame's addresses, if it is for `own`.
fn turn_round(frame: &mut [u8], own: Mac) -> bool {
    match frame.first_chunk_mut::<HEADER_LEN>() {
        Some(header) if header[..6] == own.0 => {
            header.copy_within(6..12, 0);
            header[6..12].copy_from_slice(&own.0);
            true
        }
        _ => false,
    }
}

pub fn main(options: Options) -> anyhow::Result<()> {
    let session = Session::open(&options, BURST)?;
    let (mac, longest) = (session.port.mac(), HEADER_LEN + session.port.mtu());
    complain(format_args!("forwarding frames for {mac} on {}", session.port.name()));
    let (arrived, leaving) = (Vec::with_capacity(BURST), Vec::with_capacity(BURST));
    let counts = Counts::default();
    let mut forwarder = Forwarder { session, mac, longest, arrived, leaving, counts };

    let elapsed = forwarder.run()?;
    let Forwarder { session, counts, .. } = forwarder;
    report::print(&counts, &session.finish(counts.forwarded, elapsed), options.json)
}
