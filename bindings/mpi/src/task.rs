//! Calls of several steps, and the waits that advance them.
//!
//! The engine moves its operations on by itself. What must be done between two operations, or on one of the program's
//! threads, is written as a future. A blocking call runs that with [`block_on`]. Any other makes it a [`Task`], and
//! since a peer may be waiting for its next step, every wait and test of the program's polls every task.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use byway_pml::{OpId, Started};
use byway_process::lock;

use crate::error::Result;
use crate::library::{Core, Library};
use crate::status::Outcome;

type Steps = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The tasks that no thread is polling, oldest first.
static IDLE: Mutex<Vec<Steps>> = Mutex::new(Vec::new());
/// How many there are in all, and [`THREADED`].
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
/// Another thread may spawn one at any moment.
const THREADED: usize = 1 << 63;
/// The tests that have found nothing. It need not be exact, so threads may race to count.
static IN_VAIN: AtomicUsize = AtomicUsize::new(0);
/// A program that tests in a loop gives up its CPU this often, as a wait would, in case a rank that it needs shares it.
const TESTS_PER_YIELD: usize = 128;

/// Has the outcome of a future, once there is one. The future runs on if this is dropped.
#[derive(Clone)]
pub struct Task(Arc<OnceLock<Outcome>>);

fn poll<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

impl Task {
    /// Runs a future until it first has to wait, so its first operations are in the order of the program's calls.
    pub fn spawn(
        library: Library,
        steps: impl Future<Output = impl Into<Outcome>> + Send + 'static,
    ) -> Self {
        let task = Self(Arc::default());
        let outcome = task.0.clone();
        let mut steps: Steps = Box::pin(async move {
            let ended = steps.await.into();
            if outcome.get_or_init(|| ended).result.is_err() {
                let _forked = library.worker().with(|core| core.note_failure());
            }
        });
        if poll(steps.as_mut()).is_pending() {
            UNFINISHED.fetch_add(1, Ordering::Relaxed);
            lock(&IDLE).push(steps);
            let _forked = library.worker().with(|core| core.note_activity());
        }
        task
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.0.get()
    }
}

/// Says that the program's threads may be in several calls at once.
pub fn expect_threads() {
    UNFINISHED.fetch_or(THREADED, Ordering::Relaxed);
}

/// Whether there are none, and can be none before this call returns, so that it may use the worker's own waits.
#[inline(always)]
pub fn are_none() -> bool {
    UNFINISHED.load(Ordering::Relaxed) == 0
}

#[inline(always)]
fn are_any() -> bool {
    UNFINISHED.load(Ordering::Relaxed) & !THREADED != 0
}

/// Polls each task once, outside the engine. It gives the engine's activity from before that.
fn advance(library: Library) -> Result<u64> {
    let before = library.worker().with(|core| core.activity())?;
    // No lock is held meanwhile, since a task may run a function of the program's.
    let mut tasks = std::mem::take(&mut *lock(&IDLE));
    let polled = tasks.len();
    if polled > 0 {
        tasks.retain_mut(|steps| poll(steps.as_mut()).is_pending());
        let finished = polled - tasks.len();
        UNFINISHED.fetch_sub(finished, Ordering::Relaxed);
        lock(&IDLE).splice(..0, tasks);
        // Another thread may wait for one that has finished, or may have found none to poll when there was news.
        library.worker().with(|core| {
            (finished > 0 || core.activity() != before).then(|| core.note_activity())
        })?;
    }
    Ok(before)
}

/// Drives the engine and the tasks until `ready` yields something.
#[inline(always)]
pub fn wait<T>(library: Library, mut ready: impl FnMut(&mut Core) -> Option<T>) -> Result<T> {
    let mut value = library.worker().wait(
        #[inline(always)]
        |core| if are_any() { Some(None) } else { ready(core).map(Some) },
    )?;
    if let Some(value) = value {
        return Ok(value);
    }
    wait_among_tasks(library, &mut |core| {
        value = ready(core);
        value.is_some()
    })?;
    Ok(value.expect("the wait is over"))
}

#[inline(never)]
fn wait_among_tasks(library: Library, is_over: &mut dyn FnMut(&mut Core) -> bool) -> Result {
    loop {
        let seen = advance(library)?;
        let news = |core: &mut Core| match is_over(core) {
            true => Some(true),
            false => (core.activity() != seen).then_some(false),
        };
        if library.worker().wait(news)? {
            return Ok(());
        }
    }
}

/// As [`wait`], but polls at most once.
#[inline(always)]
pub fn test<T>(library: Library, ready: impl FnMut(&mut Core) -> Option<T>) -> Result<Option<T>> {
    if are_any() {
        advance(library)?;
    }
    let value = library.worker().test(ready)?;
    if value.is_none() {
        let in_vain = IN_VAIN.load(Ordering::Relaxed) + 1;
        IN_VAIN.store(in_vain, Ordering::Relaxed);
        in_vain.is_multiple_of(TESTS_PER_YIELD).then(std::thread::yield_now);
    }
    Ok(value)
}

/// Waits for an operation's outcome.
pub fn finish(library: Library, id: OpId) -> Result<byway::Result<byway::Status>> {
    wait(library, |core| core.take(id))
}

/// Runs a future to its end.
pub fn block_on<T>(library: Library, steps: impl Future<Output = Result<T>>) -> Result<T> {
    let mut steps = pin!(steps);
    loop {
        let seen = advance(library)?;
        if let Poll::Ready(result) = poll(steps.as_mut()) {
            return result;
        }
        library.worker().wait(|core| (core.activity() != seen).then_some(()))?;
    }
}

/// The future form of [`wait`]. What `ready` gives may change only with the engine's activity.
pub fn until<T>(
    library: Library,
    mut ready: impl FnMut(&mut Core) -> Option<T> + Send,
) -> impl Future<Output = byway::Result<T>> + Send {
    poll_fn(move |_| {
        library.worker().with(&mut ready).transpose().map_or(Poll::Pending, Poll::Ready)
    })
}

/// The future form of [`finish`]. It must be run to its end, since the operation has a buffer until then.
pub async fn outcome(library: Library, id: OpId) -> byway::Result<byway::Status> {
    until(library, move |core| core.take(id)).await?
}

/// The same, for what may have been done at once.
pub async fn completion(library: Library, started: Started) -> Result {
    if let Started::Pending(id) = started {
        outcome(library, id).await?;
    }
    Ok(())
}
