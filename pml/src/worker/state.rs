//! What an endpoint's threads share: the engine, and who is asleep on it.
//!
//! Taking the mutex wakes the sleeping owner and the parked progress thread, because the caller may
//! add work. Entering by the bias need not, since whoever sleeps has withdrawn the bias or holds it.

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Wake, Waker};
use std::thread::ThreadId;
use std::time::Duration;

use byway_btl::{Btl, Signal};
use byway_process::Origin;
use foldhash::HashMap;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::lock::{BiasedLock, Guard};
use crate::engine::{Core, Engine};
use crate::op::{Callout, Deferred, Notify};
use crate::types::{Error, OpId, Result, Status};
use crate::unwind::without_unwinding;

/// The engine comes first, for the same reason as its layers do.
#[repr(C)]
pub struct WorkerState<B> {
    pub engine: Engine<B>,
    /// Woken by any activity after `watched_since`.
    watchers: Vec<Waker>,
    watched_since: u64,
    /// The progress thread sleeps with no tick, so it must be told when anyone returns.
    pub thread_is_parked: bool,
    /// The owner sleeps in a wait, on the rails' descriptors.
    pub owner_is_asleep: bool,
    /// The engine's activity when each thread was last told that there was news.
    pub reported: HashMap<ThreadId, u64>,
}

impl<B: Btl> WorkerState<B> {
    /// Has `waker` woken by the next activity.
    pub fn watch_activity(&mut self, waker: &Waker) {
        if self.watchers.is_empty() {
            self.watched_since = self.engine.activity();
        }
        if !self.watchers.iter().any(|known| known.will_wake(waker)) {
            self.watchers.push(waker.clone());
        }
    }

    pub fn unwatch_activity(&mut self, waker: &Waker) {
        self.watchers.retain(|known| !known.will_wake(waker));
    }

    pub fn has_watchers(&mut self) -> bool {
        !self.watchers.is_empty() || self.engine.ops().has_wakers()
    }
}

/// A signal that a waker raises.
pub struct Bell(pub Signal);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.raise();
    }
}

/// The way to the progress thread. To wake it is to have that poll at once, and for as long as anyone watches.
pub struct Summons {
    pub bell: Signal,
    /// Someone depends on the progress thread to poll, and will not do it themselves.
    pub is_raised: AtomicBool,
}

impl Wake for Summons {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_raised.swap(true, Ordering::Relaxed) {
            self.bell.raise();
        }
    }
}

pub struct Shared<B> {
    pub lock: BiasedLock<WorkerState<B>>,
    /// The rails' signals together.
    pub rails: OwnedFd,
    /// The rails' signals and the owner's bell: what the owner, or the user's own epoll, sleeps on.
    pub everything: OwnedFd,
    pub control: OwnedFd,
    pub owner_bell: Arc<Bell>,
    pub summons: Arc<Summons>,
    pub attended: Arc<AtomicBool>,
    pub callout: Arc<Callout>,
    /// What is dropped once the endpoint has closed.
    pub kept: parking_lot::Mutex<Option<Box<dyn Send>>>,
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
    pub fn new(mut engine: Engine<B>) -> Result<Self> {
        let owner_bell = Arc::new(Bell(Signal::new()?));
        let summons = Arc::new(Summons { bell: Signal::new()?, is_raised: false.into() });
        engine.summon_by(summons.clone().into());
        Ok(Self {
            rails: epoll_of(engine.signals())?,
            everything: epoll_of(engine.signals().chain([owner_bell.0.as_fd()]))?,
            control: epoll_of([engine.control_signal()].into_iter())?,
            owner_bell,
            summons,
            attended: engine.attended(),
            callout: engine.ops().callout(),
            kept: None.into(),
            origin: Origin::here(),
            close_timeout: engine.core().settings().close_timeout,
            lock: BiasedLock::new(WorkerState {
                engine,
                watchers: Vec::new(),
                watched_since: 0,
                thread_is_parked: false,
                owner_is_asleep: false,
                reported: HashMap::default(),
            }),
        })
    }

    /// Drops what was kept until the endpoint had closed. On return that is over, whoever did it.
    pub fn drop_kept(&self) {
        *self.kept.lock() = None;
    }

    /// Fails in a forked child, which must not touch its copy of the engine.
    pub fn check_origin(&self) -> Result<()> {
        if self.origin.is_here() { Ok(()) } else { Err(Error::Forked) }
    }

    /// Whether this thread may wait for the lock.
    #[cold]
    #[inline(never)]
    pub fn may_enter(&self) -> bool {
        self.origin.is_here() && !self.callout.is_here()
    }

    /// Why it may not.
    #[inline(always)]
    pub fn refusal(&self) -> Error {
        match self.origin.is_here() {
            true => Error::Misuse("a collective's reduction must not use its own endpoint"),
            false => Error::Forked,
        }
    }

    /// Wraps a guard that came through the mutex, for any thread but the progress thread.
    pub fn arrive<'a>(&'a self, mut guard: Guard<'a, WorkerState<B>>) -> Entered<'a, B> {
        if std::mem::take(&mut guard.thread_is_parked) {
            self.summons.bell.raise();
        }
        Entered::new(guard)
    }

    /// Enters from a thread that is not the owner.
    pub fn visit(&self) -> Entered<'_, B> {
        let guard = self.lock.lock();
        if guard.owner_is_asleep {
            self.owner_bell.0.raise();
        }
        self.arrive(guard)
    }

    /// Has the progress thread poll from now on, for as long as anyone watches.
    pub fn summon(&self) {
        self.summons.wake_by_ref();
    }
}

/// An engine that has been entered. Leaving it wakes tasks, and drops the buffers that are free.
pub struct Entered<'a, B: Btl>(ManuallyDrop<Guard<'a, WorkerState<B>>>);

impl<'a, B: Btl> Entered<'a, B> {
    #[inline(always)]
    pub(super) fn new(guard: Guard<'a, WorkerState<B>>) -> Self {
        Self(ManuallyDrop::new(guard))
    }

    #[inline(always)]
    pub(super) fn state(&mut self) -> &mut WorkerState<B> {
        &mut self.0
    }

    #[inline(always)]
    pub(super) fn engine(&mut self) -> &mut Engine<B> {
        &mut self.0.engine
    }

    /// The engine's calls.
    #[inline(always)]
    pub fn core(&mut self) -> Core<'_, B> {
        self.0.engine.core()
    }

    #[cold]
    fn leave_and_wake(mut guard: Guard<'_, WorkerState<B>>) {
        let mut deferred = guard.engine.ops().take_deferred();
        if guard.watched_since != guard.engine.activity() {
            deferred.extend(guard.watchers.drain(..).map(Deferred::Wake));
        }
        drop(guard);
        without_unwinding(|| deferred.into_iter().for_each(Deferred::run));
    }
}

impl<B: Btl> Drop for Entered<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut guard = unsafe { ManuallyDrop::take(&mut self.0) };
        if guard.watchers.len() | guard.engine.ops().deferred_count() != 0 {
            Self::leave_and_wake(guard);
        }
    }
}

/// A way into an endpoint's engine from any thread, for things that outlive a call: futures and
/// windows. It keeps the engine's memory alive, but not its connections.
pub struct WorkerRef<B>(pub(super) Arc<Shared<B>>);

impl<B: Btl> WorkerRef<B> {
    /// Fails in a forked child, as [`enter`](Self::enter) would.
    pub fn check_origin(&self) -> Result<()> {
        self.0.check_origin()
    }

    /// Whether the two lead to one endpoint.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Enters the engine. This takes a lock, and interrupts an owner that has the bias.
    pub fn enter(&self) -> Result<Entered<'_, B>> {
        if self.0.may_enter() { Ok(self.0.visit()) } else { Err(self.0.refusal()) }
    }

    /// Enters the engine for some calls.
    pub fn with<T>(&self, work: impl FnOnce(&mut Core<B>) -> T) -> Result<T> {
        Ok(work(&mut self.enter()?.core()))
    }

    /// Enters the engine for what a drop has to do. In a reduction that is done later, and in a forked child never.
    pub fn clean_up(&self, work: impl FnOnce(&mut Core<B>) + Send + 'static)
    where
        B: 'static,
    {
        if self.0.callout.is_here() {
            let worker = self.clone();
            self.0.callout.postpone(move || _ = worker.with(work));
        } else {
            let _forked = self.with(work);
        }
    }

    /// Polls an operation for a future. Its completion wakes the task.
    pub fn poll(&self, id: OpId, waker: &Waker) -> Poll<Result<Status>> {
        let waker = waker.clone();
        self.poll_or(
            |core| core.take(id),
            |state| state.engine.ops().notify(id, Notify::Wake(waker)),
        )
    }

    /// Repeats a call that looks for something until it finds it. Any activity wakes the task to look again.
    pub async fn find<T>(
        &self,
        mut look: impl FnMut(&mut Core<B>) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut watcher = Watcher { worker: self, waker: None };
        poll_fn(|task| {
            // Looking can itself complete something, which must count as news.
            let since = Cell::new(0);
            let look = |core: &mut Core<B>| {
                since.set(core.activity());
                look(core)
            };
            let found = self.poll_or(look, |state| {
                state.watch_activity(task.waker());
                state.watched_since = state.watched_since.min(since.get());
            });
            watcher.waker = found.is_pending().then(|| task.waker().clone());
            found
        })
        .await
    }

    fn poll_or<T>(
        &self,
        mut ready: impl FnMut(&mut Core<B>) -> Option<Result<T>>,
        watch: impl FnOnce(&mut WorkerState<B>),
    ) -> Poll<Result<T>> {
        let mut entered = self.enter()?;
        let mut core = entered.core();
        core.end_burst();
        let found = ready(&mut core).or_else(|| {
            core.progress();
            ready(&mut core)
        });
        found.map(Poll::Ready).unwrap_or_else(|| {
            watch(entered.state());
            self.0.summon();
            Poll::Pending
        })
    }
}

/// Takes the waker of a future that is dropped off the list, which only activity would otherwise clear.
struct Watcher<'a, B: Btl> {
    worker: &'a WorkerRef<B>,
    waker: Option<Waker>,
}

impl<B: Btl> Drop for Watcher<'_, B> {
    fn drop(&mut self) {
        if let Some(waker) = self.waker.take() {
            let _forked = self.worker.enter().map(|mut it| it.state().unwatch_activity(&waker));
            // The task may have another future that counted on the same entry.
            waker.wake();
        }
    }
}

impl<B> Clone for WorkerRef<B> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
