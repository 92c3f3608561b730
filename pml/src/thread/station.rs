//! What an endpoint's threads share: the engine, and who is asleep on it.
//!
//! Whoever enters through the mutex rouses those who sleep on the belief that nothing will change.
//! A thread that goes to sleep has withdrawn the bias or holds it, so the fast entry need not look.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use byway_btl::{Btl, Signal};
use byway_process::Origin;
use foldhash::HashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::gate::{Gate, Guard};
use crate::request::Deferred;
use crate::unwind::without_unwinding;
use crate::{Engine, Error, RequestId, Result, Status};

pub struct Station<B> {
    pub engine: Engine<B>,
    /// Woken by any activity after `watched_since`.
    watchers: Vec<Waker>,
    watched_since: u64,
    /// The helper sleeps with no tick, so it must be told when anyone returns.
    pub helper_is_parked: bool,
    /// The owner sleeps in a wait, on the rails' descriptors.
    pub owner_is_asleep: bool,
    /// The last yield let another thread run, so spinning would only keep it waiting.
    pub is_crowded: bool,
    /// Until then, waits sleep where they would have yielded.
    pub sulks_until: Instant,
    /// The engine's activity when each thread was last told that there was news.
    pub reported: HashMap<ThreadId, u64>,
}

impl<B: Btl> Station<B> {
    /// Has `waker` woken by the next activity.
    pub fn watch_activity(&mut self, waker: &Waker) {
        if self.watchers.is_empty() {
            self.watched_since = self.engine.activity();
        }
        if !self.watchers.iter().any(|known| known.will_wake(waker)) {
            self.watchers.push(waker.clone());
        }
    }

    pub fn has_watchers(&self) -> bool {
        !self.watchers.is_empty() || self.engine.state.requests.tasks > 0
    }
}

/// A signal that a waker raises.
pub struct Bell(pub Signal);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.raise();
    }
}

pub struct Shared<B> {
    pub gate: Gate<Station<B>>,
    /// The rails' signals together.
    pub rails: OwnedFd,
    /// The rails' signals and the owner's bell: what the owner, or the user's own epoll, sleeps on.
    pub everything: OwnedFd,
    pub control: OwnedFd,
    pub owner_bell: Arc<Bell>,
    pub helper_bell: Signal,
    pub attended: Arc<AtomicBool>,
    /// Someone depends on the helper to poll, and will not do it themselves.
    pub is_summoned: AtomicBool,
    pub is_stopping: AtomicBool,
    pub origin: Origin,
    /// How long a goodbye may take.
    pub close_timeout: Duration,
}

fn epoll_of<'a>(fds: impl Iterator<Item = std::os::fd::BorrowedFd<'a>>) -> Result<OwnedFd> {
    let build = || {
        let set = epoll::create(CreateFlags::CLOEXEC)?;
        fds.into_iter()
            .try_for_each(|fd| epoll::add(&set, fd, EventData::new_u64(0), EventFlags::IN))?;
        Ok::<_, rustix::io::Errno>(set)
    };
    build().map_err(|errno| Error::System(format!("cannot make an epoll set: {errno}").into()))
}

impl<B: Btl> Shared<B> {
    pub fn new(engine: Engine<B>, close_timeout: Duration) -> Result<Self> {
        let owner_bell = Arc::new(Bell(Signal::new()?));
        Ok(Self {
            rails: epoll_of(engine.signals())?,
            everything: epoll_of(engine.signals().chain([owner_bell.0.as_fd()]))?,
            control: epoll_of([engine.control_signal()].into_iter())?,
            owner_bell,
            helper_bell: Signal::new()?,
            attended: engine.attended.clone(),
            is_summoned: false.into(),
            is_stopping: false.into(),
            origin: Origin::here(),
            close_timeout,
            gate: Gate::new(Station {
                engine,
                watchers: Vec::new(),
                watched_since: 0,
                helper_is_parked: false,
                owner_is_asleep: false,
                is_crowded: false,
                sulks_until: Instant::now(),
                reported: HashMap::default(),
            }),
        })
    }

    /// Fails in a forked child, which must not touch its copy of the engine.
    pub fn check_origin(&self) -> Result<()> {
        if self.origin.is_here() { Ok(()) } else { Err(Error::Forked) }
    }

    /// Wraps a guard that came through the mutex, for any thread but the helper.
    pub fn arrive<'a>(&'a self, mut guard: Guard<'a, Station<B>>) -> Entered<'a, B> {
        if std::mem::take(&mut guard.helper_is_parked) {
            self.helper_bell.raise();
        }
        Entered::new(guard)
    }

    /// Enters from a thread that is not the owner.
    pub fn visit(&self) -> Entered<'_, B> {
        let guard = self.gate.lock();
        if guard.owner_is_asleep {
            self.owner_bell.0.raise();
        }
        self.arrive(guard)
    }

    /// Has the helper poll from now on, for as long as anyone watches. Call it from inside.
    pub fn summon_helper(&self) {
        if !self.is_summoned.swap(true, Ordering::Relaxed) {
            self.helper_bell.raise();
        }
    }
}

/// The engine, entered. Leaving it runs what was `Deferred`.
pub struct Entered<'a, B: Btl>(ManuallyDrop<Guard<'a, Station<B>>>);

impl<'a, B: Btl> Entered<'a, B> {
    #[inline(always)]
    pub(super) fn new(guard: Guard<'a, Station<B>>) -> Self {
        Self(ManuallyDrop::new(guard))
    }

    #[inline(always)]
    pub(super) fn station(&mut self) -> &mut Station<B> {
        &mut self.0
    }

    #[cold]
    fn leave_and_wake(mut guard: Guard<'_, Station<B>>) {
        let mut deferred = std::mem::take(&mut guard.engine.state.requests.deferred);
        if guard.watched_since != guard.engine.activity() {
            deferred.extend(guard.watchers.drain(..).map(Deferred::Wake));
        }
        drop(guard);
        without_unwinding(|| deferred.into_iter().for_each(Deferred::run));
    }
}

impl<B: Btl> Deref for Entered<'_, B> {
    type Target = Engine<B>;

    #[inline(always)]
    fn deref(&self) -> &Engine<B> {
        &self.0.engine
    }
}

impl<B: Btl> DerefMut for Entered<'_, B> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine<B> {
        &mut self.0.engine
    }
}

impl<B: Btl> Drop for Entered<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let guard = unsafe { ManuallyDrop::take(&mut self.0) };
        if guard.watchers.len() | guard.engine.state.requests.deferred.len() != 0 {
            Self::leave_and_wake(guard);
        }
    }
}

/// A way into an endpoint's engine from any thread, for things that outlive a call: futures and
/// windows. It keeps the engine's memory alive, but not its connections.
pub struct Visitor<B>(pub(super) Arc<Shared<B>>);

impl<B: Btl> Visitor<B> {
    /// Fails in a forked child, as [`enter`](Self::enter) would.
    pub fn check_origin(&self) -> Result<()> {
        self.0.check_origin()
    }

    /// Enters the engine. This takes a lock, and interrupts an owner that has the bias.
    pub fn enter(&self) -> Result<Entered<'_, B>> {
        self.check_origin().map(|()| self.0.visit())
    }

    /// Polls a request for a future.
    pub fn poll(&self, id: RequestId, waker: &Waker) -> Poll<Result<Status>> {
        let waker = waker.clone();
        let mut engine = self.enter()?;
        engine.progress();
        if let Some(outcome) = engine.take(id) {
            return Poll::Ready(outcome);
        }
        engine.watch(id, waker);
        self.0.summon_helper();
        Poll::Pending
    }

    /// Polls a condition for a future. Any activity wakes the task to look again.
    pub fn poll_until<T>(
        &self,
        waker: &Waker,
        ready: impl FnOnce(&mut Engine<B>) -> Option<T>,
    ) -> Poll<Result<T>> {
        let mut engine = self.enter()?;
        engine.progress();
        ready(&mut engine).map_or_else(
            || {
                engine.station().watch_activity(waker);
                self.0.summon_helper();
                Poll::Pending
            },
            |value| Poll::Ready(Ok(value)),
        )
    }
}
