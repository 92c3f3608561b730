//! RoCEv2 in user space: InfiniBand's reliable connection over UDP, on any NIC.
//!
//! Its peer may be another such engine, Linux's soft-RoCE, or RoCE hardware. `docs/roce.md` is the
//! manual.
//!
//! ```
//! use byway_verbs::roce::{Progress, Roce};
//! use byway_verbs::{Device, PortOptions};
//!
//! let roce = Roce::open(&"udp/lo".parse()?, Progress::Thread)?;
//! let device = Device::open(&roce, None, &PortOptions::default())?;
//! assert_eq!(device.port().gid.gid.to_string(), "127.0.0.1");
//! # Ok::<(), byway_verbs::Error>(())
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | `provider` | The verbs, each of which takes the device's lock |
//! | `station`, `events` | What is behind that lock, and sleeping |
//! | `name`, `sharing`, `link` | Opening a NIC or a socket, and moving packets between it and the engine |
//! | `engine` | The protocol, with no I/O |
//! | `wire` | Packets |

mod engine;
mod events;
mod link;
mod name;
#[allow(unsafe_code)]
mod provider;
mod sharing;
mod station;
#[cfg(any(test, feature = "testing"))]
#[allow(unsafe_code)]
mod tests;
mod wire;

#[cfg(feature = "testing")]
pub use self::tests::fuzz;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::{fmt, io};

use byway_driver::Port;
use rustix::event::{PollFd, PollFlags, poll};

use self::link::Link;
pub use self::name::{IpSettings, LinkName};
use self::station::Station;
use crate::signal::Signal;
use crate::{Error, Result};

/// Who runs the engine. Until someone does, it acknowledges nothing and serves no request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Progress {
    /// Whoever polls or arms a completion queue, which is fastest. An armed queue's descriptor
    /// becomes readable whenever the engine has work, and only arming it again clears that.
    Caller,
    /// A thread of its own, so that it behaves like a card.
    Thread,
}

/// An engine on one port, as a [`Provider`](crate::Provider) of that one device. Clones share it.
#[derive(Clone)]
pub struct Roce(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    /// The engine's own thread, and the bell that it sleeps on.
    thread: Option<(JoinHandle<()>, Signal)>,
    /// Last, so that it is dropped once the port has closed.
    tenancy: Arc<()>,
}

struct Shared {
    station: Mutex<Station>,
    is_closing: AtomicBool,
}

impl Roce {
    /// Opens a link. If the process has that NIC open already, the two share an engine. Each UDP
    /// link has a socket of its own.
    ///
    /// # Errors
    ///
    /// If the host is not set up for it. The error gives the remedy.
    pub fn open(name: &LinkName, progress: Progress) -> Result<Self> {
        let open = || Self::start(Link::open(name)?, progress);
        match name {
            LinkName::Udp(..) => open(),
            _ => sharing::find_or_open(name, progress, open),
        }
    }

    /// Runs on any port that carries all of a NIC's frames.
    ///
    /// # Errors
    ///
    /// If the port's MTU is too small, or the process is out of descriptors.
    pub fn on(port: Box<dyn Port>, ip: IpSettings, progress: Progress) -> Result<Self> {
        Self::start(Link::on(port, ip)?, progress)
    }

    fn start(link: Link, progress: Progress) -> Result<Self> {
        let device = link.name.clone();
        let start = || {
            let station = Station::new(link)?.into();
            let shared = Arc::new(Shared { station, is_closing: false.into() });
            let thread =
                (progress == Progress::Thread).then(|| spawn(shared.clone())).transpose()?;
            Ok(Self(Arc::new(Handle { shared, thread, tenancy: Arc::new(()) })))
        };
        start().map_err(|cause| Error::Os { device, action: "start the RoCE engine", cause })
    }

    fn lock(&self) -> MutexGuard<'_, Station> {
        self.0.shared.lock()
    }

    fn has_thread(&self) -> bool {
        self.0.thread.is_some()
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Station> {
        // Dropping a handle while a panic unwinds must not panic again.
        byway_process::lock(&self.station)
    }
}

fn spawn(shared: Arc<Shared>) -> io::Result<(JoinHandle<()>, Signal)> {
    let bell = Signal::new()?;
    let (pillow, own_bell) = (shared.lock().pillow(&bell)?, bell.clone());
    let serve = move || {
        loop {
            own_bell.clear();
            let mut station = shared.lock();
            if shared.is_closing.load(Relaxed) || station.failure.is_some() {
                return;
            }
            station.doze(&own_bell);
            drop(station);
            // An interruption is just an early turn.
            let _ = poll(&mut [PollFd::new(&pillow, PollFlags::IN)], None);
        }
    };
    Ok((byway_process::spawn("byway-roce", serve)?, bell))
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some((thread, bell)) = self.thread.take() {
            self.shared.is_closing.store(true, Relaxed);
            bell.set();
            if thread.join().is_err() {
                tracing::error!("the RoCE engine's thread had panicked");
            }
        }
    }
}

impl fmt::Debug for Roce {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Roce").field(&self.lock().link.name).finish()
    }
}
