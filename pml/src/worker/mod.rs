//! Threads and waiting.
//!
//! An endpoint has one engine behind a [`BiasedLock`], and one progress thread. The owner drives the
//! engine whenever it waits. The progress thread serves the control channels, and stands in when
//! nobody has polled for a millisecond or so, or when a task or a parked thread needs it to.

mod blocking;
mod lock;
mod process;
mod progress;
mod state;
mod wait;

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, transmute};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use byway_btl::Btl;
use byway_btl::control::{Address, ConnectionManager, Incarnation, SILENCE_RANGE};

pub use self::lock::BiasedLock;
use self::state::Shared;
pub use self::state::{Entered, WorkerRef};
pub use self::wait::{Watch, wait_on_workers};
use crate::channel::Settings;
use crate::engine::{Core, Engine};
use crate::op::Loan;
use crate::types::{Error, Peer, Result};
use crate::unwind::without_unwinding;

/// How long the drop of a shared worker waits for its goodbyes, before it leaves them to the progress
/// thread. Peers that are running answer well within it.
const BRIEF_CLOSE: Duration = Duration::from_millis(20);

/// An engine and its progress thread. Dropping it closes the endpoint.
pub struct Worker<B: Btl> {
    shared: Arc<Shared<B>>,
    /// One thread at a time uses this worker, so it may have the lock's bias.
    is_exclusive: bool,
    loan: Loan,
    deadline: Option<Instant>,
    thread: Option<JoinHandle<()>>,
    not_sync: PhantomData<Cell<()>>,
}

fn system(error: impl ToString) -> Error {
    Error::System(error.to_string().into())
}

impl<B: Btl + 'static> Worker<B> {
    /// Opens an endpoint that listens on its own host.
    ///
    /// # Safety
    /// Its peers trust it as they do any endpoint. So it must leave their windows alone whenever they
    /// have been promised that, as between the fences of a group.
    pub unsafe fn open(btls: Vec<B>, settings: Settings) -> Result<Self> {
        let Settings { secret, incarnation, connect_timeout, silence_timeout, .. } = settings;
        if !SILENCE_RANGE.contains(&silence_timeout) {
            return Err(Error::Misuse("the silence timeout must be from 4 seconds to a day"));
        }
        let control =
            ConnectionManager::open(incarnation, secret, connect_timeout, silence_timeout)?;
        let shared = Arc::new(Shared::new(Engine::new(btls, settings, Box::new(control))?)?);
        byway_process::enrol(Arc::downgrade(&shared) as _);
        let mut worker = Self::guest(shared.clone());
        let run = move || without_unwinding(|| progress::run(&shared));
        worker.thread = Some(byway_process::spawn("byway-progress", run).map_err(system)?);
        worker.is_exclusive = true;
        Ok(worker)
    }

    /// Makes peers known whose addresses are fetched on first use. `directory` is asked for each by its
    /// place in the list. It runs on a thread of its own, so it may take its time.
    pub fn add_listed(
        &self,
        list: impl Iterator<Item = Incarnation>,
        mut directory: impl FnMut(u32) -> Result<Address, String> + Send + 'static,
    ) -> Result<Vec<Peer>> {
        let ((ask, questions), shared) = (mpsc::channel(), Arc::downgrade(&self.shared));
        let resolve = move || {
            for (peer, number) in questions {
                let answer = directory(number);
                shared.upgrade().inspect(|shared| shared.visit().core().resolved(peer, answer));
            }
        };
        byway_process::spawn("byway-lookup", || without_unwinding(resolve)).map_err(system)?;
        self.with(|core| {
            core.add_listed(list, Box::new(move |peer, number| _ = ask.send((peer, number))))
        })
    }
}

impl<B: Btl> Worker<B> {
    /// A worker that takes the lock for each entry, and closes nothing.
    fn guest(shared: Arc<Shared<B>>) -> Self {
        Self {
            shared,
            is_exclusive: false,
            loan: Loan::Firm,
            deadline: None,
            thread: None,
            not_sync: PhantomData,
        }
    }

    /// Makes every entry take the lock, after which `&self` may be used from many threads at once.
    pub fn share(&mut self) {
        self.is_exclusive = false;
        self.enter().into_iter().for_each(|mut entered| entered.engine().share());
    }

    /// A second view of this worker, whose waits end by `deadline` if it is the earlier.
    ///
    /// # Safety
    /// The view must be used as `&self` could be, and no longer.
    #[inline]
    pub unsafe fn view(&self, deadline: Option<Instant>) -> ManuallyDrop<Self> {
        // SAFETY: the copy is never dropped, and the caller keeps the original alive.
        let mut view = ManuallyDrop::new(unsafe { std::ptr::read(self) });
        view.deadline = self.deadline.into_iter().chain(deadline).min();
        view.loan = if view.deadline.is_some() { Loan::Recallable } else { Loan::Firm };
        view
    }

    /// When this worker's waits end.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The terms on which an operation must borrow its buffer, if it is to end at that deadline.
    #[inline(always)]
    pub fn loan(&self) -> Loan {
        self.loan
    }

    /// A way in for futures and windows.
    pub fn reference(&self) -> WorkerRef<B> {
        WorkerRef(self.shared.clone())
    }

    /// Whether `reference` leads to this endpoint.
    #[inline(always)]
    pub fn is_behind(&self, reference: &WorkerRef<B>) -> bool {
        Arc::ptr_eq(&self.shared, &reference.0)
    }

    /// Whether the two are views of one endpoint.
    #[inline(always)]
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Enters the engine, which fails only in a forked child, and in a reduction that the engine is running.
    #[inline(always)]
    pub fn enter(&self) -> Result<Entered<'_, B>> {
        // Neither can enter by the bias, so only the slow way has to check.
        match self.enter_by_bias() {
            Some(entered) => Ok(entered),
            None if self.shared.may_enter() => Ok(self.enter_slowly()),
            None => Err(self.shared.refusal()),
        }
    }

    /// Enters the engine for some calls.
    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce(&mut Core<B>) -> T) -> Result<T> {
        Ok(work(&mut self.enter()?.core()))
    }

    /// Enters again, within a call that has entered once.
    #[inline(always)]
    fn reenter(&self) -> Entered<'_, B> {
        self.enter_by_bias().unwrap_or_else(|| self.enter_slowly())
    }

    #[inline(always)]
    fn enter_by_bias(&self) -> Option<Entered<'_, B>> {
        // SAFETY: an exclusive worker is not `Sync`, and there is only one.
        self.is_exclusive.then(|| unsafe { self.shared.lock.try_enter() })?.map(Entered::new)
    }

    #[cold]
    fn enter_slowly(&self) -> Entered<'_, B> {
        if self.is_exclusive {
            // SAFETY: as in `enter_by_bias`.
            self.shared.arrive(unsafe { self.shared.lock.enter() })
        } else {
            self.shared.visit()
        }
    }

    /// Keeps something until the endpoint has closed. A forked child never drops it.
    pub fn keep_until_closed(&self, kept: Box<dyn Send>) {
        *self.shared.kept.lock() = Some(kept);
    }

    /// [Closes](Core::close) the endpoint, and waits for that.
    pub fn close(&self) -> Result<()> {
        let mut entered = self.enter()?;
        let id = entered.core().close();
        let outcome = self.finish(entered, id).map(drop);
        self.shared.drop_kept();
        self.shared.summon();
        outcome
    }

    /// Starts to close the endpoint, and leaves the rest to the progress thread if it takes a while.
    fn close_briefly(&self) -> Result<()> {
        let mut entered = self.enter()?;
        let id = entered.core().close();
        let outcome =
            self.wait_until(entered, Some(Instant::now() + BRIEF_CLOSE), |core| core.take(id));
        outcome.is_none().then(|| self.reenter().core().orphan(id, Box::new(())));
        self.shared.summon();
        outcome.transpose().map(drop)
    }
}

impl<B: Btl> Drop for Worker<B> {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.shared.callout.is_here() {
            let mut heir = Self::guest(self.shared.clone());
            (heir.thread, heir.is_exclusive) = (Some(thread), self.is_exclusive);
            // SAFETY: only `open` makes a worker with a thread, and there `B` is `'static`.
            let heir = unsafe { transmute::<Box<dyn Send + '_>, Box<dyn Send>>(Box::new(heir)) };
            return self.shared.callout.postpone(|| drop(heir));
        }
        // A task may be dropping a shared worker, and its runtime must not be blocked.
        let may_block =
            self.is_exclusive || self.with(|core| core.has_foreign_memory()) == Ok(true);
        match if may_block { self.close() } else { self.close_briefly() } {
            // The thread is the parent's, so there is nothing here to join or detach.
            Err(Error::Forked) => return std::mem::forget(thread),
            Err(error) => {
                let error = self.reenter().core().explain(&error);
                tracing::warn!("dropped an endpoint, and some of what it sent may be lost: {error}")
            }
            Ok(()) => {}
        }
        // A waker on the thread may drop the last worker. The thread cannot fail, as it aborts.
        if self.reenter().engine().is_finished()
            && thread.thread().id() != std::thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::lock::{BiasedLock, Guard};

    #[test]
    fn an_owner_and_visitors_never_overlap() {
        let (lock, stop) = (BiasedLock::new((0_u64, 0_u64)), AtomicBool::new(false));
        // Two separate increments, so that an overlap would show as a difference or a loss.
        let bump = |mut guard: Guard<(u64, u64)>| {
            assert_eq!(guard.0, guard.1);
            guard.0 = std::hint::black_box(guard.0) + 1;
            guard.1 = std::hint::black_box(guard.1) + 1;
        };
        let entries = std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..5000 {
                    bump(lock.lock());
                    std::thread::yield_now();
                }
                stop.store(true, Ordering::Relaxed);
            });
            let mut entries = 0;
            while !stop.load(Ordering::Relaxed) {
                // SAFETY: only this thread acts as the owner.
                bump(unsafe { lock.try_enter().unwrap_or_else(|| lock.enter()) });
                entries += 1;
            }
            entries
        });
        assert_eq!(*lock.lock(), (entries + 5000, entries + 5000));
    }
}
