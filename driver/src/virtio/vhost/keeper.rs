//! The thread that keeps a port connected, so that no method of the port waits for a back end.

use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use byway_process::{Origin, Plugged, Uninherited, lock, spawn};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use super::handshake::Terms;
use super::notification::Kick;
use super::socket::Socket;
use crate::error::During;
use crate::virtio::queues::Queues;
use crate::{Error, Result};

/// How long a back end has to call a server, and to answer. DPDK calls once a second.
const PATIENCE: Duration = Duration::from_secs(3);
/// The time between attempts to connect.
const PAUSE: Duration = Duration::from_millis(50);

type Connection = Arc<Uninherited<UnixStream>>;

/// What a port shares with its keeper.
struct Shared {
    /// Those of a new back end, until the port takes them.
    queues: Mutex<Option<Queues<Kick>>>,
    has_queues: AtomicBool,
    is_connected: AtomicBool,
    /// Readable once the port is being dropped.
    closing: OwnedFd,
}

impl Shared {
    /// Waits until `source` is readable or the time is up. Says whether the port is still open.
    fn wait(&self, source: Option<BorrowedFd>, time: Option<Duration>) -> bool {
        let closing = self.closing.as_fd();
        let sources = [closing, source.unwrap_or(closing)];
        let mut sources = sources.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        let time = time.and_then(|time| Timespec::try_from(time).ok());
        _ = rustix::io::retry_on_intr(|| poll(&mut sources, time.as_ref()));
        sources[0].revents().is_empty()
    }
}

struct Watch {
    socket: Socket,
    terms: Arc<Terms>,
    shared: Arc<Shared>,
}

impl Watch {
    /// Starts a back end, if there is one and it answers in time.
    fn connect(&self) -> Result<(Connection, Queues<Kick>)> {
        if let Some(listener) = self.socket.listener() {
            self.shared.wait(Some(listener), Some(PATIENCE));
        }
        let connection = Arc::new(self.socket.meet()?);
        // The `vhost` crate outlasts any timeout on its socket, so another thread has to end its wait.
        let (_plugged, terms, stream) =
            (Plugged::streams(), self.terms.clone(), connection.clone());
        let handshake =
            spawn("byway-vhost", move || terms.start(&stream)).during("start a switch")?;
        let (start, mut is_late) = (Instant::now(), false);
        while !handshake.is_finished() && !is_late {
            is_late = start.elapsed() > PATIENCE
                || !self.shared.wait(None, Some(Duration::from_millis(1)));
        }
        if is_late && !handshake.is_finished() {
            _ = connection.shutdown(Shutdown::Both);
            _ = handshake.join();
            let remedy = "check that it runs, and that this is its vhost-user socket";
            return Err(Error::unusable(self.socket.name(), "the switch does not answer", remedy));
        }
        let queues = handshake.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok((connection, queues))
    }

    /// Tries until there is a back end or the port is dropped.
    fn reconnect(&self) -> Option<(Connection, Queues<Kick>)> {
        let mut reported = String::new();
        while self.shared.wait(None, Some(PAUSE)) {
            match self.connect().map_err(|error| error.to_string()) {
                Ok(started) => return Some(started),
                Err(error)
                    if error == reported || !self.shared.wait(None, Some(Duration::ZERO)) => {}
                Err(error) => {
                    tracing::warn!(error, "a port is waiting for its switch");
                    reported = error;
                }
            }
        }
        None
    }

    fn run(self, mut connection: Connection) {
        let Shared { has_queues, is_connected, .. } = &*self.shared;
        // A back end has nothing to say unasked, so a socket that is readable is at its end.
        while self.shared.wait(Some(connection.as_fd()), None) {
            is_connected.store(false, Ordering::Release);
            drop(connection);
            let Some((next, queues)) = self.reconnect() else { return };
            connection = next;
            let mut place = lock(&self.shared.queues);
            let _never_taken = place.replace(queues);
            has_queues.store(true, Ordering::Release);
            drop(place);
            is_connected.store(true, Ordering::Release);
            self.terms.interrupt.raise();
        }
    }
}

/// A port's side of its keeper. Dropping it hangs up.
pub struct Keeper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

impl Keeper {
    /// Starts the first back end, and gives its queues.
    pub fn start(socket: Socket, terms: Terms) -> Result<(Self, Queues<Kick>)> {
        let shared = Arc::new(Shared {
            queues: Mutex::new(None),
            has_queues: false.into(),
            is_connected: true.into(),
            closing: eventfd(0, EventfdFlags::CLOEXEC).during("make an eventfd")?,
        });
        let watch = Watch { socket, terms: terms.into(), shared: shared.clone() };
        let (connection, queues) = watch.connect()?;
        let thread = spawn("byway-vhost", || watch.run(connection)).during("watch a switch")?;
        Ok((Self { shared, thread: Some(thread), origin: Origin::here() }, queues))
    }

    pub fn is_connected(&self) -> bool {
        self.shared.is_connected.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub fn has_queues(&self) -> bool {
        self.shared.has_queues.load(Ordering::Relaxed)
    }

    pub fn take_queues(&self) -> Option<Queues<Kick>> {
        let mut place = lock(&self.shared.queues);
        self.shared.has_queues.store(false, Ordering::Relaxed);
        place.take()
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.origin.is_here() => {
                _ = rustix::io::write(&self.shared.closing, &1_u64.to_ne_bytes());
                _ = thread.join();
            }
            // A forked child has no such thread, and must leave its parent's running.
            thread => std::mem::forget(thread),
        }
    }
}
