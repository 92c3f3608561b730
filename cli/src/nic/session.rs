//! What `pktgen` and `forward` share: an open port, waiting on it, and being told to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::ensure;
use byway_driver::{Armed, Error, Frame, Port, RingFormat};
use clap::ValueEnum;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::report::Traffic;
use crate::output::Usage;
use crate::quantity;

/// Copper links take some seconds to negotiate.
const LINK_LIMIT: Duration = Duration::from_secs(20);
/// The longest sleep, and so how late a deadline may be noticed.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// The options of both commands.
#[derive(clap::Args)]
pub struct Options {
    /// vfio/ADDRESS, a bare PCI address, xdp/INTERFACE, vhost/SOCKET, or vhost-server/SOCKET
    port: String,

    /// Stop after this long
    #[arg(long, value_name = "T", value_parser = quantity::seconds)]
    pub seconds: Option<Duration>,

    /// The most bytes after a frame's Ethernet header [default: the NIC's]
    #[arg(long, value_name = "BYTES")]
    mtu: Option<usize>,

    /// The format of a virtio device's rings [default: packed, if it can]
    #[arg(long, value_name = "FORMAT")]
    ring: Option<Ring>,

    /// The descriptors in each ring
    #[arg(long, value_name = "N", default_value_t = byway_driver::Options::default().ring_size)]
    ring_size: u16,

    /// Make the device spread longer frames over buffers of this size
    #[arg(long, value_name = "BYTES")]
    receive_piece: Option<usize>,

    /// Poll when idle, instead of sleeping
    #[arg(long)]
    spin: bool,

    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Ring {
    Split,
    Packed,
}

impl Options {
    fn open(&self, burst: usize) -> anyhow::Result<Box<dyn Port>> {
        let mut options = byway_driver::Options::default();
        options.mtu = self.mtu;
        options.ring_size = self.ring_size;
        options.receive_piece = self.receive_piece;
        // One burst on its way in, and one on its way out.
        options.spare_frames = options.spare_frames.max(2 * burst);
        options.ring_format = self.ring.map(|ring| match ring {
            Ring::Split => RingFormat::Split,
            Ring::Packed => RingFormat::Packed,
        });
        byway_driver::open(&self.port, &options).map_err(|error| match error {
            Error::Invalid(message) => Usage(message).into(),
            other => other.into(),
        })
    }
}

/// A port whose link is up.
pub struct Session {
    pub port: Box<dyn Port>,
    spin: bool,
    /// Raised by a signal or a timer, so that a busy loop need not read the clock.
    stop: Arc<AtomicBool>,
    bursts: u64,
}

impl Session {
    pub fn open(options: &Options, burst: usize) -> anyhow::Result<Self> {
        let mut port = options.open(burst)?;
        let start = Instant::now();
        while !port.is_link_up()? {
            ensure!(start.elapsed() < LINK_LIMIT, "{} has no link; check its cable", port.name());
            thread::sleep(Duration::from_millis(20));
        }

        let stop = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, stop.clone())?;
        }
        if let Some(limit) = options.seconds {
            let stop = stop.clone();
            thread::Builder::new().spawn(move || {
                thread::sleep(limit);
                stop.store(true, Relaxed);
            })?;
        }
        Ok(Self { port, spin: options.spin, stop, bursts: 0 })
    }

    /// Whether time is up, or the user has interrupted.
    pub fn should_stop(&self) -> bool {
        self.stop.load(Relaxed)
    }

    /// Transmits what the ring has room for as one burst, and returns how many frames that was.
    pub fn transmit(&mut self, frames: &mut Vec<Frame>) -> Result<usize, Error> {
        let taken = self.port.transmit(frames)?;
        self.bursts += u64::from(taken > 0);
        Ok(taken)
    }

    /// Waits until there may be work.
    pub fn idle(&mut self) -> anyhow::Result<()> {
        if self.spin {
            std::hint::spin_loop();
        }
        if self.spin || self.port.arm()? == Armed::Busy {
            return Ok(());
        }
        match poll(&mut [PollFd::new(&self.port.signal(), PollFlags::IN)], Some(&NAP)) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(anyhow::Error::new(error).context("cannot wait for the port")),
        }
    }

    /// Closes the port, which moved `packets` in `elapsed`.
    pub fn finish(mut self, packets: u64, elapsed: Duration) -> Traffic {
        let counters = self.port.counters();
        Traffic::new(self.port.name(), counters, self.bursts, packets, elapsed)
    }
}
