//! All the control channels of one endpoint. Nothing here blocks.
//!
//! There is at most one *call* per peer. A call that we make rings a *line* to every candidate
//! address, and keeps the first on which the right endpoint answers.
//!
//! While a network is down, the end that makes a call keeps ringing: see [`outage`].

mod callers;
mod introduction;
mod outage;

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

/// Further callers wait in the kernel's backlog while this many have yet to prove themselves.
const MAX_UNPROVEN: usize = 256;
/// While they wait, those have only this fraction of the usual time. So a backlog of 4,096 silent
/// callers, which is the kernel's default limit, clears before a real one behind it gives up.
const CROWDED_FRACTION: u32 = 32;
/// The most sockets that one poll serves, so that a flood of callers cannot hold the engine.
const MAX_STEPS: usize = 1024;
const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
const NO_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// In the epoll set, lines go by their index, and everything else by one of these.
const LISTENER: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;

/// What happened to a call.
#[derive(Debug)]
pub enum Event {
    /// Both ends are authenticated. The call times out unless it is [settled](ConnectionManager::settle).
    Established(Role, Path),
    /// The peer sent a message.
    Message(Frame),
    /// A settled call has a new line. Messages that were sent on the old one may have been lost.
    Rerouted(Path),
    /// The call could not be made, or is over.
    Ended(ControlError),
}

enum Stage {
    /// We dialled, and await the greeting.
    Ringing {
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

struct Line {
    channel: Channel,
    stage: Stage,
}

#[derive(Default)]
struct Call {
    lines: Vec<usize>,
    /// `None` once the call is settled, unless it needs a detour.
    deadline: Option<Instant>,
    /// Whom we called, unless the peer called us.
    callee: Option<Address>,
    is_settled: bool,
    crosses_network: bool,
    /// How it lost its line, while it needs a detour.
    loss: Option<ControlError>,
    /// Until when it rings again whenever it has no line.
    rings_until: Option<Instant>,
    /// How its lines have failed, since it last rang or was answered.
    failures: Vec<ControlError>,
    /// Its line may have bytes that the peer's kernel has not acknowledged.
    is_sending: bool,
}

/// An endpoint's listeners and calls.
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
    unproven: usize,
    /// A descriptor to give up, so that a caller can be told that there are no more.
    reserve: Option<Signal>,
    /// Since when callers have waited for a descriptor.
    shortage: Option<Instant>,
    refusal: Option<String>,
    lines: Slab<Line>,
    calls: HashMap<Incarnation, Call>,
    events: VecDeque<(Incarnation, Event)>,
}

impl ConnectionManager {
    /// Starts an incarnation, by default a random one, that listens on its own host. A call may take
    /// `timeout` to settle, and ends if its host is silent for `silence`, which is in
    /// [`SILENCE_RANGE`](super::SILENCE_RANGE).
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
            unproven: 0,
            reserve: Some(Signal::new()?),
            shortage: None,
            refusal: None,
            lines: Slab::new(),
            calls: HashMap::default(),
            events: VecDeque::new(),
        };
        manager.watch(&manager.timer, TIMER, EventFlags::IN).during("watch a timer")?;
        manager.add_listener(listener::listen_on_host(incarnation)?)?;
        Ok(manager)
    }

    /// Lets other hosts call as well. This changes the [`address`](Self::address).
    pub fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<(), Error> {
        listener::listen_on_network(listen, reach, &mut self.address)?
            .map_or(Ok(()), |socket| self.add_listener(socket))
    }

    /// Takes no more calls.
    pub fn stop_listening(&mut self) {
        self.listeners.clear();
    }

    /// This endpoint's address.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Calls a peer, unless there is a call with it already. Success is only the start: an
    /// [`Event`] follows.
    pub fn dial(&mut self, callee: &Address) -> Result<(), ControlError> {
        if self.calls.contains_key(&callee.incarnation()) {
            return Ok(());
        }
        let (deadline, rings_until) = (self.deadline(), Instant::now() + self.silence.0);
        let call = Call {
            deadline: Some(deadline),
            rings_until: Some(rings_until),
            callee: Some(*callee),
            ..Call::default()
        };
        self.calls.insert(callee.incarnation(), call);
        self.ring(callee).inspect_err(|_| _ = self.calls.remove(&callee.incarnation()))
    }

    /// Sends a message on an established call.
    pub fn send(
        &mut self,
        peer: Incarnation,
        message: &impl Serialize,
        descriptors: &[OwnedFd],
    ) -> Result<(), ControlError> {
        let call = self.calls.get_mut(&peer).filter(|call| call.loss.is_none());
        let call = call.ok_or(ControlError::HungUp)?;
        let line = *call.lines.first().ok_or(ControlError::HungUp)?;
        let may_detour = call.may_detour();
        call.is_sending = may_detour;
        let sent = self.lines[line].channel.send(message, descriptors);
        if !may_detour {
            return sent;
        }
        self.set_ticking(true);
        match sent {
            // The socket reports its failure only once, so no read would learn of it.
            Err(error @ (ControlError::Socket(_) | ControlError::Reset)) => {
                self.fail(line, error);
                Ok(())
            }
            sent => sent,
        }
    }

    /// Lifts a call's deadline.
    pub fn settle(&mut self, peer: Incarnation) {
        if let Some(call) = self.calls.get_mut(&peer) {
            (call.deadline, call.is_settled) = (None, true);
        }
    }

    /// Ends the call with a peer, if there is one. No event follows.
    pub fn hang_up(&mut self, peer: Incarnation) {
        for line in self.calls.remove(&peer).into_iter().flat_map(|call| call.lines) {
            self.remove_line(line);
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
            // One at a time, since serving a line may close others and reuse their indices.
            let mut ready = [std::mem::MaybeUninit::uninit()];
            match ready_in(&self.epoll, &mut ready).first()?.data.u64() {
                LISTENER => self.has_backlog = true,
                TIMER => self.expire(),
                line => self.serve(line as usize),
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

    fn add_line(&mut self, socket: Socket, stage: Stage) -> Result<usize, ControlError> {
        let index = self.lines.vacant_key();
        self.watch(&socket, index as u64, EventFlags::IN).map_err(std::io::Error::from)?;
        self.unproven += usize::from(matches!(stage, Stage::Greeted { .. }));
        Ok(self.lines.insert(Line { channel: Channel::new(socket), stage }))
    }

    fn remove_line(&mut self, index: usize) -> Stage {
        let Line { channel, stage } = self.lines.remove(index);
        // Closing would not take it out of the set while a forked child has a copy.
        let _ = epoll::delete(&self.epoll, &channel);
        self.unproven -= usize::from(matches!(stage, Stage::Greeted { .. }));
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
        let is_crowded = self.has_backlog && self.unproven >= MAX_UNPROVEN;
        let due =
            if is_crowded { now + self.timeout - self.timeout / CROWDED_FRACTION } else { now };
        let is_late =
            |line: &Line| matches!(line.stage, Stage::Greeted { deadline, .. } if deadline <= due);
        let silent: Vec<usize> =
            self.lines.iter().filter(|(_, line)| is_late(line)).map(|(index, _)| index).collect();
        for line in silent {
            self.remove_line(line);
        }
        for peer in self.calls_where(|call| call.deadline.is_some_and(|deadline| deadline <= now)) {
            let error = self.lateness(peer);
            self.hang_up(peer);
            self.events.push_back((peer, Event::Ended(error)));
        }
        self.ring_again();
        self.watch_senders();
        let is_waiting = self.calls.values().any(|call| call.deadline.is_some() || call.is_sending);
        self.set_ticking(is_waiting || self.unproven > 0 || self.has_backlog);
    }

    fn calls_where(&self, is_wanted: impl Fn(&Call) -> bool) -> Vec<Incarnation> {
        self.calls.iter().filter(|(_, call)| is_wanted(call)).map(|(&peer, _)| peer).collect()
    }

    /// Takes every frame that a line has.
    fn serve(&mut self, index: usize) {
        while let Some(line) = self.lines.get_mut(index) {
            let outcome = match line.channel.receive() {
                Ok(None) => return,
                Ok(Some(frame)) => self.advance(index, frame),
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                self.fail(index, error);
            }
        }
    }

    /// Closes a line, and with it the call if that was its last.
    fn fail(&mut self, index: usize, error: ControlError) {
        let (peer, error) = match (self.remove_line(index), error) {
            (Stage::Greeted { .. }, ControlError::WrongSecret) => {
                return self.note_refusal("its secret was wrong".into());
            }
            (Stage::Greeted { .. }, error) => return tracing::debug!(%error, "a caller left"),
            (Stage::Ringing { callee, place }, error) => (callee.incarnation(), error.at(place)),
            (Stage::Claimed { callee: peer, .. } | Stage::Established(peer), error) => {
                (peer, error)
            }
        };
        let Some(call) = self.calls.get_mut(&peer) else { return };
        call.lines.retain(|&line| line != index);
        call.failures.push(error);
        if let Err(error) = self.carry_on(peer) {
            self.end(peer, error);
        }
    }

    /// Ends a call that has no line.
    fn end(&mut self, peer: Incarnation, error: ControlError) {
        self.calls.remove(&peer);
        self.events.push_back((peer, Event::Ended(error)));
    }
}

impl AsFd for ConnectionManager {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
