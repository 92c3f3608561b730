//! Everything of one device that is behind its lock: the link, the clock, and who is asleep.
//!
//! The engine runs only when it is given a turn. Whoever would sleep instead watches the port's
//! signal and a timer. Any turn or post makes those stale, so it rouses the sleepers.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use byway_driver::Armed;
use foldhash::HashMap;
use rustix::event::epoll;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::engine::{CqId, Engine, Notice, Time};
use super::link::Link;
use crate::Event;
use crate::signal::Signal;

pub struct Station {
    pub link: Link,
    epoch: Instant,
    /// Why the port can no longer be used.
    pub failure: Option<String>,

    /// Each completion queue's own signal.
    pub bells: HashMap<CqId, Signal>,
    events: VecDeque<Event>,
    /// Set while there is an event.
    pub event_signal: Signal,

    sleepers: Vec<Signal>,
    timer: OwnedFd,
    timer_deadline: Time,
}

impl Station {
    pub fn new(link: Link) -> io::Result<Self> {
        Ok(Self {
            link,
            epoch: Instant::now(),
            failure: None,
            bells: HashMap::default(),
            events: VecDeque::new(),
            event_signal: Signal::new()?,
            sleepers: Vec::new(),
            timer: time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            timer_deadline: Time::NEVER,
        })
    }

    fn now(&self) -> Time {
        Time::ZERO + self.epoch.elapsed()
    }

    /// Runs the engine for a bounded time.
    #[inline]
    pub fn turn(&mut self) {
        let epoch = self.epoch;
        self.run(|link| link.turn(|| Time::ZERO + epoch.elapsed()));
    }

    /// Changes the engine, and sends what follows from that.
    #[inline]
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Engine, Time) -> T) -> T {
        let now = self.now();
        let outcome = change(&mut self.link.engine, now);
        self.run(|link| link.flush(now));
        outcome
    }

    #[inline]
    fn run(&mut self, work: impl FnOnce(&mut Link) -> byway_driver::Result<()>) {
        if self.failure.is_none()
            && let Err(error) = work(&mut self.link)
        {
            self.fail(error.to_string());
        }
        if !self.sleepers.is_empty() {
            self.sleepers.drain(..).for_each(|sleeper| sleeper.set());
        }
        self.announce();
    }

    /// Passes on the engine's notices.
    #[inline]
    pub fn announce(&mut self) {
        while let Some(notice) = self.link.engine.shared.completions.notices.pop_front() {
            match notice {
                Notice::Completion(cq) => self.bells[&cq].set(),
                Notice::Event(event) => self.raise(event),
            }
        }
    }

    #[cold]
    fn fail(&mut self, cause: String) {
        tracing::error!(device = self.link.name, cause, "a port has failed");
        self.failure = Some(cause);
        self.raise(Event::DeviceFailed);
        self.bells.values().for_each(Signal::set);
    }

    fn raise(&mut self, event: Event) {
        self.events.push_back(event);
        self.event_signal.set();
    }

    pub fn next_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front()?;
        if self.events.is_empty() {
            self.event_signal.clear();
        }
        Some(event)
    }

    /// A descriptor for whoever [dozes](Self::doze) with this bell to sleep on.
    pub fn pillow(&self, bell: &Signal) -> io::Result<OwnedFd> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in [bell.as_fd(), self.link.port.signal(), self.timer.as_fd()] {
            epoll::add(&set, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(set)
    }

    /// Takes a turn, and has the bell's pillow become readable when another is due.
    pub fn doze(&mut self, bell: &Signal) {
        self.sleepers.retain(|sleeper| sleeper != bell);
        self.turn();
        match self.arm() {
            Ok(Armed::Quiet) if !self.link.is_busy() => self.sleepers.push(bell.clone()),
            Ok(_) => bell.set(),
            Err(error) if self.failure.is_none() => self.fail(error.to_string()),
            Err(_) => {}
        }
    }

    fn arm(&mut self) -> io::Result<Armed> {
        let deadline = self.link.engine.deadline();
        if deadline != self.timer_deadline {
            // Zero stops the timer. Setting it also clears it.
            let left = match deadline {
                Time::NEVER => Duration::ZERO,
                _ => (deadline - self.now()).max(Duration::from_nanos(1)),
            };
            let it_value = Timespec::try_from(left).map_err(io::Error::other)?;
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
            self.timer_deadline = deadline;
        }
        self.link.port.arm().map_err(io::Error::other)
    }
}
