//! One descriptor to sleep on for all of a port's sockets.
//!
//! A socket is readable for as long as its ring has a frame, so no wake-up can be lost. The kernel
//! does not reliably say when a stalled transmit queue can go on, so a timer stands in for that.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll;
use rustix::io::Result;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// A program that receives this many times for each source, and never sleeps, is polling. It then
/// pays to [ignore](Signal::ignore) the sockets until it next prepares to sleep.
const POLLING_ARRIVALS: usize = 32;

const NEVER: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
const SOON: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

#[derive(Debug)]
pub struct Signal {
    epoll: OwnedFd,
    timer: OwnedFd,
    is_timer_set: bool,
    /// The arrivals after which the program counts as polling, or 0 if it does.
    patience: usize,
}

impl Signal {
    pub fn new<'a>(sockets: impl Iterator<Item = BorrowedFd<'a>>) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let signal = Self { epoll, timer, is_timer_set: false, patience: 0 };
        signal.watch(std::iter::once(signal.timer.as_fd()))?;
        signal.watch(sockets).map(|()| signal)
    }

    /// Makes it readable whenever one of these is.
    pub fn watch<'a>(&self, mut sockets: impl Iterator<Item = BorrowedFd<'a>>) -> Result<()> {
        let (data, events) = (epoll::EventData::new_u64(0), epoll::EventFlags::IN);
        sockets.try_for_each(|socket| epoll::add(&self.epoll, socket, data, events))
    }

    /// Undoes that. The kernel takes locks for every frame of a socket that is watched.
    pub fn ignore<'a>(&self, mut sockets: impl Iterator<Item = BorrowedFd<'a>>) -> Result<()> {
        sockets.try_for_each(|socket| epoll::delete(&self.epoll, socket))
    }

    /// Says whether these arrivals are the ones that show the program to be polling.
    #[inline]
    pub fn note_arrivals(&mut self, count: usize) -> bool {
        let before = self.patience;
        self.patience = before.saturating_sub(count);
        before > 0 && self.patience == 0
    }

    /// The program prepares to sleep. Says whether it was polling, as it is at first.
    pub fn note_sleep(&mut self, sources: usize) -> bool {
        std::mem::replace(&mut self.patience, POLLING_ARRIVALS * sources) == 0
    }

    /// Clears the timer, and starts it again if `is_wanted`.
    pub fn reset_timer(&mut self, is_wanted: bool) -> Result<()> {
        if is_wanted || self.is_timer_set {
            let it_value = if is_wanted { SOON } else { NEVER };
            let setting = Itimerspec { it_interval: NEVER, it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting)?;
            self.is_timer_set = is_wanted;
        }
        Ok(())
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
