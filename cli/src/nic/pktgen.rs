//! `byway nic pktgen`: keeps a window of frames in flight to a forwarder, and judges what returns.
//!
//! Loss is a result. Wrong data is a failure, and so is a peer that falls silent.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use byway_driver::{Error, Frame, HEADER_LEN, Mac};
use clap::value_parser;

use super::ledger::{HORIZON, Ledger};
use super::pattern::{Pattern, SIZES};
use super::report;
use super::session::{self, Session};
use crate::output::Usage;
use crate::quantity;

const DEFAULT_COUNT: u64 = 100_000;
/// After this many timeouts in a row, the peer is taken to be gone.
const MAX_TIMEOUTS: u8 = 3;

/// The options of `byway nic pktgen`.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The forwarder's Ethernet address
    #[arg(long, value_name = "MAC", value_parser = mac)]
    to: Mac,

    /// A frame's bytes, or a range such as 60-1514 to draw them from
    #[arg(long, value_name = "BYTES", default_value = "60", value_parser = sizes)]
    size: RangeInclusive<usize>,

    /// Stop after this many frames [default: 100000, unless --seconds is given]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Frames to transmit at a time
    #[arg(long, value_name = "N", default_value = "32")]
    #[arg(value_parser = value_parser!(u16).range(1..=1024))]
    burst: u16,

    /// The most frames that are on their way at once
    #[arg(long, value_name = "N", default_value = "128")]
    #[arg(value_parser = value_parser!(u64).range(1..=HORIZON))]
    in_flight: u64,

    /// Give up on the frames in flight when none has come back for this long
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = quantity::seconds)]
    timeout: Duration,

    /// Decides the frames' sizes and bytes [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,

    #[command(flatten)]
    session: session::Options,
}

struct Generator {
    session: Session,
    pattern: Pattern,
    ledger: Ledger,
    /// Frames that are still to be made.
    remaining: u64,
    burst: u64,
    window: u64,
    arrived: Vec<Frame>,
    leaving: Vec<Frame>,
    /// From the start until the latest frame came back.
    elapsed: Duration,
}

impl Generator {
    /// Makes the next burst, once the last has left and the window has room for a whole one.
    fn generate(&mut self) {
        let count = self.burst.min(self.remaining);
        if !self.leaving.is_empty() || self.ledger.in_flight() + count > self.window {
            return;
        }
        let mut pool = self.session.port.pool();
        for number in self.ledger.sent..self.ledger.sent + count {
            let Some(mut frame) = pool.take(self.pattern.len(number)) else { break };
            self.pattern.write(number, pool.bytes_mut(&mut frame));
            self.leaving.push(frame);
            self.remaining -= 1;
        }
    }

    /// Takes one burst and sends one, and says whether any frame moved.
    fn step(&mut self) -> Result<bool, Error> {
        let received = self.session.port.receive(&mut self.arrived, self.burst as usize)?;
        let mut pool = self.session.port.pool();
        for frame in self.arrived.drain(..) {
            self.ledger.receive(self.pattern.judge(pool.bytes(&frame)));
            pool.give(frame);
        }
        self.generate();
        let sent = self.session.transmit(&mut self.leaving)?;
        self.ledger.send(sent);
        Ok(received + sent > 0)
    }

    /// Runs until every frame is back or written off. Says whether the peer answered to the end.
    fn run(&mut self, timeout: Duration) -> anyhow::Result<bool> {
        let start = Instant::now();
        let (mut deadline, mut timeouts) = (timeout, 0);
        while self.remaining > 0 || !self.leaving.is_empty() || self.ledger.in_flight() > 0 {
            if self.session.should_stop() {
                self.remaining = 0;
            }
            let verified = self.ledger.verified;
            let (has_moved, now) = (self.step()?, start.elapsed());
            if self.ledger.verified > verified {
                (self.elapsed, deadline, timeouts) = (now, now + timeout, 0);
            } else if now >= deadline {
                self.ledger.write_off();
                (deadline, timeouts) = (now + timeout, timeouts + 1);
                if timeouts == MAX_TIMEOUTS {
                    return Ok(false);
                }
            } else if !has_moved {
                self.session.idle()?;
            }
        }
        Ok(self.ledger.verified > 0 || self.ledger.sent == 0)
    }
}

pub fn main(options: Options) -> anyhow::Result<()> {
    let burst = u64::from(options.burst).min(options.in_flight);
    let session = Session::open(&options.session, burst as usize)?;
    let (port, longest) = (session.port.name(), HEADER_LEN + session.port.mtu());
    if *options.size.end() > longest {
        bail!(Usage(format!("{port} takes {longest} bytes at most; lower --size or raise --mtu")));
    }
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..));
    let unless_counted = if options.session.seconds.is_some() { u64::MAX } else { DEFAULT_COUNT };
    let mut generator = Generator {
        pattern: Pattern::new(session.port.mac(), options.to, options.size, seed),
        session,
        ledger: Ledger::new(),
        remaining: options.count.unwrap_or(unless_counted),
        burst,
        window: options.in_flight,
        arrived: Vec::with_capacity(burst as usize),
        leaving: Vec::with_capacity(burst as usize),
        elapsed: Duration::ZERO,
    };

    let was_answered = generator.run(options.timeout)?;
    let Generator { session, ledger, elapsed, .. } = generator;
    report::print(&ledger, &session.finish(ledger.verified, elapsed), options.session.json)?;
    ensure!(ledger.wrong == 0, "{} frames came back changed, with --seed {seed}", ledger.wrong);
    ensure!(was_answered, "{} does not answer; is `byway nic forward` running there?", options.to);
    Ok(())
}

fn mac(text: &str) -> Result<Mac, &'static str> {
    let byte = |digits| <[u8; 1] as hex::FromHex>::from_hex(digits).ok().map(|[byte]| byte);
    let bytes: Option<Vec<u8>> = text.trim().split(':').map(byte).collect();
    let bytes = bytes.and_then(|bytes| bytes.try_into().ok());
    bytes.map(Mac).ok_or("expected an Ethernet address such as 02:00:00:00:01:02")
}

fn sizes(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    match [least, most].map(|size| size.trim().parse().ok().filter(|size| SIZES.contains(size))) {
        [Some(least), Some(most)] if least <= most => Ok(least..=most),
        _ => Err(format!("expected a size, or a range, within {}-{}", SIZES.start(), SIZES.end())),
    }
}
