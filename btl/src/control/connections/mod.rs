//! All the control channels of one endpoint. Nothing here blocks.
//!
//! There is at most one *connection* per peer. To make one, we open a *stream* to every candidate
//! address, and keep the first on which the right endpoint answers. A connection is *settled* once
//! its owner has finished setting it up, and from then on it has no deadline.
//!
//! While a network is down, the end that made a connection keeps dialling: see [`dial`].

mod accept;
mod authentication;
mod dial;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use byway_process::{Plugged, Uninherited};
use foldhash::HashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use serde::Serialize;
use slab::Slab;
use socket2::Socket;

use super::address::{Host, random};
use super::channel::{Channel, Frame};

use super::handshake::{Greeting, Proof};
use super::listener;
use super::silence::Silence;
use super::{Address, ControlError, Incarnation, Listen, Reach, Secret};
use crate::error::{During, Error};
use crate::signal::ready_in;
use crate::{Path, Role, Signal};

/// Further callers wait in the kernel's backlog while this many have yet to authenticate.
const MAX_UNAUTHENTICATED: usize = 256;
/// While callers wait, each handshake has only this fraction of the usual time. So a backlog of 4,096
/// silent callers, which is the kernel's default limit, clears before a real one gives up.
const CROWDED_FRACTION: u32 = 32;
/// The most sockets that one poll serves, so that a flood of callers cannot hold the engine.
const MAX_STEPS: usize = 1024;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
const NO_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// In the epoll set, streams go by their index, and everything else by one of these.
const LISTENER: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;

/// What happened to a connection.
#[derive(Debug)]
pub enum Event {
    /// Both ends are authenticated. The connection times out unless it is
    /// [settled](ConnectionManager::settle).
    Established(Role, Path),
    /// The peer sent a message.
    Message(Frame),
    /// A settled connection has a new stream. Messages sent on the old one may have been lost.
    Rerouted(Path),
    /// The connection could not be made, or is over.
    Ended(ControlError),
}

enum Stage {
    /// We dialled, and await the greeting.
    Dialling {
        callee: Address,
        place: String,
    },
    /// We sent our claim, and await this proof.
    Claimed {
        callee: Incarnation,
        expected: Proof,
    },
    /// We answered and greeted, and await the caller's claim.
    Greeted {
        greeting: Greeting,
        deadline: Instant,
    },
    Established(Incarnation),
}

struct Stream {
    channel: Channel,
    stage: Stage,
}

#[derive(Default)]
struct Connection {
    streams: Vec<usize>,
    /// `None` once the connection is settled, unless it is reconnecting.
    deadline: Option<Instant>,
    /// The address that we dialled, unless the peer dialled us.
    callee: Option<Address>,
    is_settled: bool,
    crosses_network: bool,
    /// How it lost its stream, while it is reconnecting.
    loss: Option<ControlError>,
    /// Until when it dials again whenever it has no stream.
    redials_until: Option<Instant>,
    /// How its streams have failed, since it last dialled or was answered.
    failures: Vec<ControlError>,
    /// Its stream may have bytes that the peer's kernel has not acknowledged.
    is_sending: bool,
}

/// An endpoint's listeners and connections.
pub struct ConnectionManager {
    address: Address,
    epoll: OwnedFd,
    /// Ticks while anything has a deadline.
    timer: OwnedFd,
    is_ticking: bool,
    timeout: Duration,
    silence: Silence,
    listeners: Vec<Uninherited<Socket>>,
    /// A listener may have callers that we have not accepted.
    has_backlog: bool,
    /// The accepted streams whose handshakes are under way.
    unauthenticated: usize,
    /// A descriptor to close when the process has none left, so that a caller can be accepted and
    /// told why it is refused.
    reserve: Option<Signal>,
    /// Since when callers have waited for a descriptor.
    shortage: Option<Instant>,
    refusal: Option<String>,
    streams: Slab<Stream>,
    connections: HashMap<Incarnation, Connection>,
    events: VecDeque<(Incarnation, Event)>,
}

impl ConnectionManager {
    /// Starts an incarnation, by default a random one, that listens on its own host. A connection
    /// may take `timeout` to settle, and ends if the peer's host is silent for `silence`, which is
    /// in [`SILENCE_RANGE`](super::SILENCE_RANGE).
    pub fn open(
        incarnation: Option<Incarnation>,
        secret: Secret,
        timeout: Duration,
        silence: Duration,
    ) -> Result<Self, Error> {
        let _plugged = Plugged::streams();
        let incarnation = incarnation.unwrap_or(Incarnation(u64::from_le_bytes(random()?)));
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags);
        let mut manager = Self {
            address: Address::new(Host::this(), incarnation, secret),
            epoll: epoll::create(CreateFlags::CLOEXEC).during("make an epoll set")?,
            timer: timer.during("make a timer")?,
            is_ticking: false,
            timeout,
            silence: Silence(silence),
            listeners: Vec::new(),
            has_backlog: false,
            unauthenticated: 0,
            reserve: Some(Signal::new()?),
            shortage: None,
            refusal: None,
            streams: Slab::new(),
            connections: HashMap::default(),
            events: VecDeque::new(),
        };
        manager.watch(&manager.timer, TIMER, EventFlags::IN).during("watch a timer")?;
        manager.add_listener(listener::listen_on_host(incarnation)?)?;
        Ok(manager)
    }

    /// Lets other hosts connect as well. This changes the [`address`](Self::address).
    pub fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<(), Error> {
        listener::listen_on_network(listen, reach, &mut self.address)?
            .map_or(Ok(()), |socket| self.add_listener(socket))
    }

    /// Accepts no more connections.
    pub fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// This endpoint's address.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Starts to connect to a peer, unless there is a connection with it already. After `Ok`, an
    /// [`Event`] tells the outcome.
    pub fn dial(&mut self, callee: &Address) -> Result<(), ControlError> {
        if self.connections.contains_key(&callee.incarnation()) {
            return Ok(());
        }
        let (deadline, redials_until) = (self.deadline(), Instant::now() + self.silence.0);
        let connection = Connection {
            deadline: Some(deadline),
            redials_until: Some(redials_until),
            callee: Some(*callee),
            ..Connection::default()
        };
        self.connections.insert(callee.incarnation(), connection);
        self.open_streams(callee)
            .inspect_err(|_| _ = self.connections.remove(&callee.incarnation()))
    }

    /// Sends a message on an established connection.
    pub fn send(
        &mut self,
        peer: Incarnation,
        message: &impl Serialize,
        descriptors: &[OwnedFd],
    ) -> Result<(), ControlError> {
        let connection =
            self.connections.get_mut(&peer).filter(|connection| connection.loss.is_none());
        let connection = connection.ok_or(ControlError::HungUp)?;
        let stream = *connection.streams.first().ok_or(ControlError::HungUp)?;
        let may_reconnect = connection.may_reconnect();
        connection.is_sending = may_reconnect;
        let sent = self.streams[stream].channel.send(message, descriptors);
        if !may_reconnect {
            return sent;
        }
        self.set_ticking(true);
        match sent {
            // The socket reports its failure only once, so no read would learn of it.
            Err(error @ (ControlError::Socket(_) | ControlError::Reset)) => {
                self.fail(stream, error);
                Ok(())
            }
            sent => sent,
        }
    }

    /// Marks a connection as set up, which lifts its deadline.
    pub fn settle(&mut self, peer: Incarnation) {
        if let Some(connection) = self.connections.get_mut(&peer) {
            (connection.deadline, connection.is_settled) = (None, true);
        }
    }

    /// Ends the connection with a peer, if there is one. No event follows.
    pub fn hang_up(&mut self, peer: Incarnation) {
        for stream in
            self.connections.remove(&peer).into_iter().flat_map(|connection| connection.streams)
        {
            self.remove_stream(stream);
        }
        self.events.retain(|&(about, _)| about != peer);
    }

    /// The next event. While the connection manager's descriptor is readable, there may be one.
    pub fn poll(&mut self) -> Option<(Incarnation, Event)> {
        for _ in 0..MAX_STEPS {
            if !self.events.is_empty() {
                break;
            }
            self.accept();
            // One at a time, since serving a stream may close others and reuse their indices.
            let mut ready = [std::mem::MaybeUninit::uninit()];
            match ready_in(&self.epoll, &mut ready).first()?.data.u64() {
                LISTENER => self.has_backlog = true,
                TIMER => self.expire(),
                stream => self.serve(stream as usize),
            }
        }
        self.events.pop_front()
    }

    fn watch(&self, fd: impl AsFd, name: u64, flags: EventFlags) -> rustix::io::Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(name), flags)
    }

    fn add_listener(&mut self, socket: Socket) -> Result<(), Error> {
        self.watch(&socket, LISTENER, EventFlags::IN | EventFlags::ET)
            .during("watch a listener")?;
        self.listeners.push(Uninherited::new(socket));
        Ok(())
    }

    fn add_stream(&mut self, socket: Socket, stage: Stage) -> Result<usize, ControlError> {
        let index = self.streams.vacant_key();
        self.watch(&socket, index as u64, EventFlags::IN).map_err(std::io::Error::from)?;
        self.unauthenticated += usize::from(matches!(stage, Stage::Greeted { .. }));
        Ok(self.streams.insert(Stream { channel: Channel::new(socket), stage }))
    }

    fn remove_stream(&mut self, index: usize) -> Stage {
        let Stream { channel, stage } = self.streams.remove(index);
        // Closing would not take it out of the set while a forked child has a copy.
        let _ = epoll::delete(&self.epoll, &channel);
        self.unauthenticated -= usize::from(matches!(stage, Stage::Greeted { .. }));
        stage
    }

    /// The deadline for something that starts now.
    fn deadline(&mut self) -> Instant {
        self.set_ticking(true);
        Instant::now() + self.timeout
    }

    fn set_ticking(&mut self, ticking: bool) {
        if std::mem::replace(&mut self.is_ticking, ticking) != ticking {
            let period = if ticking { TICK } else { NO_TIME };
            let setting = Itimerspec { it_interval: period, it_value: period };
            rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)
                .expect("the timer and its period are valid");
        }
    }

    fn expire(&mut self) {
        let _ticks = rustix::io::read(&self.timer, &mut [0; 8]);
        let now = Instant::now();
        let is_crowded = self.has_backlog && self.unauthenticated >= MAX_UNAUTHENTICATED;
        let due =
            if is_crowded { now + self.timeout - self.timeout / CROWDED_FRACTION } else { now };
        let is_late = |stream: &Stream| match stream.stage {
            Stage::Greeted { deadline, .. } => deadline <= due,
            _ => false,
        };
        let silent: Vec<usize> = self
            .streams
            .iter()
            .filter(|(_, stream)| is_late(stream))
            .map(|(index, _)| index)
            .collect();
        for stream in silent {
            self.remove_stream(stream);
        }
        for peer in self
            .peers_where(|connection| connection.deadline.is_some_and(|deadline| deadline <= now))
        {
            let error = self.timeout_error(peer);
            self.hang_up(peer);
            self.events.push_back((peer, Event::Ended(error)));
        }
        self.redial();
        self.watch_senders();
        let is_waiting = self
            .connections
            .values()
            .any(|connection| connection.deadline.is_some() || connection.is_sending);
        self.set_ticking(is_waiting || self.unauthenticated > 0 || self.has_backlog);
    }

    fn peers_where(&self, is_wanted: impl Fn(&Connection) -> bool) -> Vec<Incarnation> {
        self.connections
            .iter()
            .filter(|(_, connection)| is_wanted(connection))
            .map(|(&peer, _)| peer)
            .collect()
    }

    /// Takes every frame that a stream has.
    fn serve(&mut self, index: usize) {
        while let Some(stream) = self.streams.get_mut(index) {
            let outcome = match stream.channel.receive() {
                Ok(None) => return,
                Ok(Some(frame)) => self.advance(index, frame),
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                self.fail(index, error);
            }
        }
    }

    /// Closes a stream, and with it the connection if that was its last stream.
    fn fail(&mut self, index: usize, error: ControlError) {
        let (peer, error) = match (self.remove_stream(index), error) {
            (Stage::Greeted { .. }, ControlError::WrongSecret) => {
                return self.note_refusal("its secret was wrong".into());
            }
            (Stage::Greeted { .. }, error) => return tracing::debug!(%error, "a caller left"),
            (Stage::Dialling { callee, place }, error) => (callee.incarnation(), error.at(place)),
            (Stage::Claimed { callee: peer, .. } | Stage::Established(peer), error) => {
                (peer, error)
            }
        };
        let Some(connection) = self.connections.get_mut(&peer) else { return };
        connection.streams.retain(|&stream| stream != index);
        connection.failures.push(error);
        if let Err(error) = self.check_streams(peer) {
            self.end(peer, error);
        }
    }

    /// Ends a connection that has no stream.
    fn end(&mut self, peer: Incarnation, error: ControlError) {
        self.connections.remove(&peer);
        self.events.push_back((peer, Event::Ended(error)));
    }
}

impl AsFd for ConnectionManager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
