//! Waiting: spin, then yield, then sleep. Any activity starts that over.
//!
//! There is one loop, [`wait`], for one worker or for several. The owner of a worker sleeps on the
//! rails' descriptors, so that traffic wakes it directly. A thread that shares a worker, or waits on
//! several, parks instead, and the progress threads poll for it.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use byway_btl::{Armed, Btl, sleep_on};

use super::{Entered, Worker};
use crate::engine::Core;
use crate::types::{Error, Result};

/// Longer than a round trip on any fast transport.
const SPIN: Duration = Duration::from_micros(30);
/// Many times the cost of a sleep and a wake-up.
const YIELD: Duration = Duration::from_micros(500);
/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_micros(5);
/// One that outlasts [`YIELD`] has met a thread that keeps the CPU for a whole time slice. A
/// sleeper gets it back sooner, so for this long waits sleep where they would have yielded.
const NO_YIELD: Duration = Duration::from_millis(100);
const MAX_IDLERS: usize = 1 << 14;

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    /// It is gone once the thread has begun to exit. The thread then polls where it would have parked.
    static UNPARKER: Waker = Arc::new(Unparker(std::thread::current())).into();
    /// The thread's last yield let another run, so spinning would only keep that one waiting.
    static IS_CROWDED: Cell<bool> = const { Cell::new(false) };
    /// Until then, the thread sleeps where it would have yielded.
    static NO_YIELD_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

fn park(deadline: Option<Instant>) {
    match deadline {
        Some(at) => std::thread::park_timeout(at.saturating_duration_since(Instant::now())),
        None => std::thread::park(),
    }
}

/// The workers that a thread waits on.
trait Workers: Copy {
    /// What the thread holds from one round of polls to the next.
    type Held;

    /// The time, and a number that changes with any activity.
    fn activity(self, held: &mut Self::Held) -> (Instant, u64);

    /// Whether other threads may want the same locks.
    fn is_shared(self) -> bool;

    /// Runs `pause` with no lock held.
    fn unlocked(self, held: Self::Held, pause: impl FnOnce()) -> Self::Held;

    /// Sleeps until there is activity or the deadline passes. It may return early.
    fn sleep(self, held: Self::Held, deadline: Option<Instant>) -> Self::Held;
}

/// The loop in which every blocking call waits. It runs `round` until that yields something, or the
/// deadline passes. With a value, it gives back what the last round held.
#[inline(always)]
fn wait<W: Workers, T>(
    (workers, mut held): (W, W::Held),
    deadline: Option<Instant>,
    mut round: impl FnMut(&mut W::Held) -> Option<T>,
) -> Option<(T, W::Held)> {
    let mut lull = None;
    loop {
        if let Some(value) = round(&mut held) {
            return Some((value, held));
        }
        held = pause(workers, held, &mut lull, deadline)?;
    }
}

/// Lets go of the workers between two rounds: for an instant, a yield or a sleep, as the `lull` grows.
/// That says since when, and since which activity, nothing has happened.
#[cold]
fn pause<W: Workers>(
    workers: W,
    mut held: W::Held,
    lull: &mut Option<(Instant, u64)>,
    deadline: Option<Instant>,
) -> Option<W::Held> {
    let (now, activity) = workers.activity(&mut held);
    if deadline.is_some_and(|deadline| deadline <= now) {
        return None;
    }
    lull.take_if(|&mut (_, since)| since != activity);
    let quiet = now - lull.get_or_insert((now, activity)).0;
    let may_yield = NO_YIELD_UNTIL.get().is_none_or(|until| until <= now);
    if quiet >= if may_yield { YIELD } else { SPIN } {
        return Some(workers.sleep(held, deadline));
    }
    Some(workers.unlocked(held, || {
        if may_yield && (quiet >= SPIN || IS_CROWDED.get() || workers.is_shared()) {
            std::thread::yield_now();
            let away = now.elapsed();
            if IS_CROWDED.replace(away > CROWDED) && away > YIELD {
                NO_YIELD_UNTIL.set(Some(now + NO_YIELD));
            }
        }
    }))
}

impl<'a, B: Btl> Workers for &'a Worker<B> {
    type Held = Entered<'a, B>;

    fn activity(self, entered: &mut Self::Held) -> (Instant, u64) {
        (entered.engine().now(), entered.engine().activity())
    }

    fn is_shared(self) -> bool {
        !self.is_exclusive
    }

    fn unlocked(self, entered: Self::Held, pause: impl FnOnce()) -> Self::Held {
        drop(entered);
        pause();
        self.reenter()
    }

    fn sleep(self, mut entered: Self::Held, deadline: Option<Instant>) -> Self::Held {
        if !self.is_exclusive {
            let is_watching = self.wake_at_activity(&mut entered);
            return self.unlocked(entered, || _ = is_watching.then(|| park(deadline)));
        }
        self.shared.owner_bell.0.clear();
        let Armed::Until(timer) = entered.engine().arm() else { return entered };
        entered.state().owner_is_asleep = true;
        let until = timer.into_iter().chain(deadline).min();
        let mut entered = self.unlocked(entered, || _ = sleep_on([self.descriptor()], until));
        entered.state().owner_is_asleep = false;
        entered
    }
}

/// Any number of workers, behind a lock of the caller's. Each round names them to a [`Watch`].
#[derive(Clone, Copy)]
struct Several;

/// One round of [`wait_on_workers`], which must be told of whatever could end the wait.
#[derive(Default)]
pub struct Watch {
    /// The sum of the workers' activities.
    activity: u64,
    /// This thread's, if it parks after this round.
    waker: Option<Waker>,
    /// The last round left the waker with the workers.
    was_watching: bool,
}

impl Watch {
    /// Has the worker's activity keep the thread awake, or wake it. Call this before looking at the
    /// worker, or else activity between the two would be missed.
    pub fn add<B: Btl>(&mut self, worker: &Worker<B>) {
        let Ok(mut entered) = worker.enter() else { return };
        self.activity += entered.engine().activity();
        if self.waker.is_some() {
            worker.wake_at_activity(&mut entered);
        } else if self.was_watching {
            // Otherwise the progress thread would go on polling for a thread that is awake.
            let _ = UNPARKER.try_with(|waker| entered.state().unwatch_activity(waker));
        }
    }

    /// Adds the thread's waker to a list if it is about to sleep, for events that are no worker's.
    pub fn add_waker_to(&self, wakers: &mut Vec<Waker>) {
        let is_new = |waker: &&Waker| !wakers.iter().any(|known| known.will_wake(waker));
        wakers.extend(self.waker.as_ref().filter(is_new).cloned());
    }
}

impl Workers for Several {
    type Held = Watch;

    fn activity(self, watch: &mut Watch) -> (Instant, u64) {
        (Instant::now(), watch.activity)
    }

    fn is_shared(self) -> bool {
        true
    }

    fn unlocked(self, watch: Watch, pause: impl FnOnce()) -> Watch {
        pause();
        Watch { was_watching: watch.waker.is_some(), ..Watch::default() }
    }

    /// It takes one more round to hand out the waker, and only then may the thread park.
    fn sleep(self, watch: Watch, deadline: Option<Instant>) -> Watch {
        match watch.waker {
            None => Watch { waker: UNPARKER.try_with(Waker::clone).ok(), ..Watch::default() },
            Some(_) => self.unlocked(watch, || park(deadline)),
        }
    }
}

/// Waits on any number of workers until `round` yields something, or the deadline passes. Each round
/// [adds](Watch::add) the workers to its watch, and polls them. No lock is held between two rounds.
pub fn wait_on_workers<T>(
    deadline: Option<Instant>,
    round: impl FnMut(&mut Watch) -> Option<T>,
) -> Option<T> {
    wait((Several, Watch::default()), deadline, round).map(|it| it.0)
}

impl<B: Btl> Worker<B> {
    /// Drives the engine until `ready` yields something, or the worker's deadline passes.
    #[inline]
    pub fn wait<T>(&self, ready: impl FnMut(&mut Core<B>) -> Option<T>) -> Result<T> {
        self.wait_until(self.enter()?, self.deadline, ready).ok_or(Error::TimedOut)
    }

    /// As [`wait`](Self::wait), but polls at most once.
    #[inline]
    pub fn test<T>(&self, mut ready: impl FnMut(&mut Core<B>) -> Option<T>) -> Result<Option<T>> {
        self.with(|core| {
            core.end_burst();
            ready(core).or_else(|| {
                core.progress();
                ready(core)
            })
        })
    }

    /// As [`wait`](Self::wait), from inside the engine and with any deadline.
    #[inline(always)]
    pub(super) fn wait_until<'a, T>(
        &'a self,
        entered: Entered<'a, B>,
        deadline: Option<Instant>,
        ready: impl FnMut(&mut Core<B>) -> Option<T>,
    ) -> Option<T> {
        self.wait_inside(entered, deadline, ready).map(|it| it.0)
    }

    /// The same, and it stays inside the engine unless the deadline passes.
    #[inline(always)]
    pub(super) fn wait_inside<'a, T>(
        &'a self,
        mut entered: Entered<'a, B>,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Core<B>) -> Option<T>,
    ) -> Option<(T, Entered<'a, B>)> {
        entered.core().end_burst();
        wait(
            (self, entered),
            deadline,
            #[inline(always)]
            |entered| {
                let mut is_round_over = false;
                loop {
                    match ready(&mut entered.core()) {
                        None if !is_round_over => is_round_over = entered.engine().spin(),
                        outcome => return outcome,
                    }
                }
            },
        )
    }

    /// Has the progress thread poll, and unpark this thread at the next activity. It says whether it will.
    fn wake_at_activity(&self, entered: &mut Entered<'_, B>) -> bool {
        let watching = UNPARKER.try_with(|waker| entered.state().watch_activity(waker));
        watching.map(|()| self.shared.summon()).is_ok()
    }

    /// The descriptor that [`arm`](Self::arm) prepares.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.everything.as_fd()
    }

    /// The activity of which the calling thread was last told.
    fn reported<'a>(entered: &'a mut Entered<'_, B>) -> &'a mut u64 {
        let reported = &mut entered.state().reported;
        // Threads come and go. One that is forgotten is only told of old news again.
        if reported.len() > MAX_IDLERS {
            reported.clear();
        }
        reported.entry(std::thread::current().id()).or_default()
    }

    /// Whether anything has happened since this, `idle` or `arm` last told this thread so.
    fn take_news(entered: &mut Entered<'_, B>) -> bool {
        let activity = entered.engine().activity();
        std::mem::replace(Self::reported(entered), activity) != activity
    }

    /// Waits until something has happened since this thread's last such call.
    pub fn idle(&self) -> Result<()> {
        let mut entered = self.enter()?;
        let reported = *Self::reported(&mut entered);
        let is_news = |core: &mut Core<B>| {
            (core.activity() != reported).then_some(Ok(())).or(core.nothing_yet())
        };
        self.wait_until(entered, self.deadline, is_news).ok_or(Error::TimedOut)??;
        Self::take_news(&mut self.reenter());
        Ok(())
    }

    /// Makes the descriptor readable at the next activity. Returns false if there has been some
    /// since the last such call, and then the caller must not sleep.
    pub fn arm(&self) -> bool {
        let Ok(mut entered) = self.enter() else { return false };
        self.shared.owner_bell.0.clear();
        // A BTL's timer is left to the progress thread, which stands in after a tick.
        let is_armed = entered.engine().arm() != Armed::Busy;
        if Self::take_news(&mut entered) || !is_armed {
            return false;
        }
        entered.state().watch_activity(&self.shared.owner_bell.clone().into());
        true
    }
}
