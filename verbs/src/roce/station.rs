//! Everything of one device that is behind its lock: the link, the clock, and who is asleep.
//!
//! The engine runs only when it is given a turn. Whoever would sleep instead arms the port and a
//! timer, and watches both. A later turn disarms the port, and its taker may never come back. So the
//! taker is roused if it was among the sleepers, and the others are roused a moment later.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use byway_driver::Armed;
use foldhash::HashMap;
use rustix::event::epoll;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::engine::{CqId, Notice, Time};
use super::events::Events;
use super::link::Link;
use crate::Event;
use crate::signal::Signal;

/// How long sleepers rely on someone else's polling.
const RELIANCE: Duration = Duration::from_millis(2);

/// Whom to tell about a completion queue and its queue pairs.
pub struct Listener {
    pub bell: Signal,
    pub events: Arc<Events>,
}

pub struct Station {
    pub link: Link,
    epoch: Instant,
    /// Why the port can no longer be used.
    pub failure: Option<String>,
    pub listeners: HashMap<CqId, Listener>,

    /// The bells of those who doze.
    sleepers: Vec<Signal>,
    /// Whether the port and the timer are armed for them.
    is_armed: bool,
    timer: OwnedFd,
    timer_deadline: Time,
}

impl Station {
    pub fn new(link: Link) -> io::Result<Self> {
        Ok(Self {
            link,
            epoch: Instant::now(),
            failure: None,
            listeners: HashMap::default(),
            sleepers: Vec::new(),
            is_armed: false,
            timer: time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            timer_deadline: Time::NEVER,
        })
    }

    fn now(&self) -> Time {
        Time::ZERO + self.epoch.elapsed()
    }

    /// Runs the engine for a bounded time, for the poller of `cq`.
    #[inline]
    pub fn poll(&mut self, cq: CqId, bell: &Signal) {
        if !self.sleepers.is_empty() {
            if self.forget(bell) {
                self.link.engine.shared.completions.notify(cq);
            }
            if std::mem::take(&mut self.is_armed) && !self.sleepers.is_empty() {
                self.attempt(|this| this.set_timer(this.now() + RELIANCE));
            }
        }
        self.turn();
    }

    #[inline]
    fn turn(&mut self) {
        let epoch = self.epoch;
        self.attempt(|this| {
            this.link.turn(|| Time::ZERO + epoch.elapsed()).map_err(io::Error::other)
        });
        self.announce();
    }

    /// Changes the link or its engine, and sends what follows from that.
    #[inline]
    pub fn change<T>(&mut self, change: impl FnOnce(&mut Link, Time) -> T) -> T {
        let now = self.now();
        let outcome = change(&mut self.link, now);
        self.attempt(|this| this.link.flush(now).map_err(io::Error::other));
        self.announce();
        if self.is_armed && !self.sleepers.is_empty() {
            self.attempt(Self::arm);
        }
        outcome
    }

    /// Passes on the engine's notices.
    #[inline]
    pub fn announce(&mut self) {
        while let Some((cq, notice)) = self.link.engine.shared.completions.notices.pop_front() {
            match notice {
                Notice::Completion => self.listeners[&cq].bell.set(),
                Notice::Event(event) => self.listeners[&cq].events.push(event),
            }
        }
    }

    /// Does something to the port, unless it has failed. If this fails, so has the port.
    #[inline]
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> io::Result<()>) {
        if self.failure.is_none()
            && let Err(error) = work(self)
        {
            tracing::error!(device = self.link.name, %error, "a port has failed");
            self.failure = Some(error.to_string());
            for Listener { bell, events } in self.listeners.values() {
                events.push(Event::DeviceFailed);
                bell.set();
            }
        }
    }

    /// A descriptor for whoever [dozes](Self::doze) with this bell to sleep on.
    pub fn pillow(&self, bell: &Signal) -> io::Result<OwnedFd> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for source in [bell.as_fd(), self.link.signal(), self.timer.as_fd()] {
            epoll::add(&set, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        Ok(set)
    }

    /// Takes a turn, and has the bell's pillow become readable when another is due.
    pub fn doze(&mut self, bell: &Signal) {
        self.turn();
        if !self.sleepers.contains(bell) {
            self.sleepers.push(bell.clone());
        }
        self.attempt(Self::arm);
    }

    /// Takes a bell from among the sleepers', and says whether it was there.
    pub fn forget(&mut self, bell: &Signal) -> bool {
        self.sleepers.extract_if(.., |sleeper| sleeper == bell).next().is_some()
    }

    fn arm(&mut self) -> io::Result<()> {
        self.is_armed = true;
        self.set_timer(self.link.engine.deadline())?;
        if self.link.arm().map_err(io::Error::other)? == Armed::Busy {
            self.sleepers.drain(..).for_each(|sleeper| sleeper.set());
        }
        Ok(())
    }

    fn set_timer(&mut self, deadline: Time) -> io::Result<()> {
        if std::mem::replace(&mut self.timer_deadline, deadline) != deadline {
            // Zero stops the timer. Setting it also clears it.
            let left = match deadline {
                Time::NEVER => Duration::ZERO,
                _ => (deadline - self.now()).max(Duration::from_nanos(1)),
            };
            let it_value = Timespec::try_from(left).map_err(io::Error::other)?;
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
        }
        Ok(())
    }
}
