//! Waiting: spin, then yield, then sleep. Any activity starts that over.
//!
//! The owner sleeps on the rails' descriptors, so that traffic wakes it directly. Threads that share
//! a worker park instead, and the progress thread polls for them.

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
    static UNPARKER: Waker = Arc::new(Unparker(std::thread::current())).into();
}

/// Since when, and since which activity, nothing has happened.
type Lull = Option<(Instant, u64)>;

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

    /// The loop in which every blocking call waits.
    #[inline(always)]
    pub(super) fn wait_until<'a, T>(
        &'a self,
        mut entered: Entered<'a, B>,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Core<B>) -> Option<T>,
    ) -> Option<T> {
        entered.core().end_burst();
        let (mut lull, mut is_round_over) = (None, false);
        loop {
            if let Some(value) = ready(&mut entered.core()) {
                return Some(value);
            }
            if is_round_over {
                entered = self.pause(entered, &mut lull, deadline)?;
                is_round_over = false;
            } else {
                is_round_over = entered.engine().spin();
            }
        }
    }

    /// Leaves the engine between two rounds of spinning, for as long as the lull warrants.
    #[cold]
    fn pause<'a>(
        &'a self,
        mut entered: Entered<'a, B>,
        lull: &mut Lull,
        deadline: Option<Instant>,
    ) -> Option<Entered<'a, B>> {
        let (now, activity) = (entered.engine().now(), entered.engine().activity());
        if deadline.is_some_and(|deadline| deadline <= now) {
            return None;
        }
        lull.take_if(|&mut (_, since)| since != activity);
        let quiet = now - lull.get_or_insert((now, activity)).0;
        let state = entered.state();
        let may_not_yield = now < state.no_yield_until;
        if quiet >= if may_not_yield { SPIN } else { YIELD } {
            return Some(self.sleep(entered, deadline));
        }
        let must_yield =
            !may_not_yield && (quiet >= SPIN || state.is_crowded || !self.is_exclusive);
        drop(entered);
        if !must_yield {
            return Some(self.reenter());
        }
        std::thread::yield_now();
        let mut entered = self.reenter();
        let (state, away) = (entered.state(), now.elapsed());
        let was_crowded = std::mem::replace(&mut state.is_crowded, away > CROWDED);
        if was_crowded && away > YIELD {
            state.no_yield_until = now + NO_YIELD;
        }
        Some(entered)
    }

    fn sleep<'a>(
        &'a self,
        mut entered: Entered<'a, B>,
        deadline: Option<Instant>,
    ) -> Entered<'a, B> {
        if !self.is_exclusive {
            if UNPARKER.try_with(|waker| entered.state().watch_activity(waker)).is_err() {
                // The thread is exiting, and can only keep polling.
                return entered;
            }
            self.shared.summon();
            drop(entered);
            match deadline {
                Some(at) => std::thread::park_timeout(at.saturating_duration_since(Instant::now())),
                None => std::thread::park(),
            }
            return self.reenter();
        }
        self.shared.owner_bell.0.clear();
        let Armed::Until(timer) = entered.engine().arm() else { return entered };
        entered.state().owner_is_asleep = true;
        drop(entered);
        sleep_on([self.descriptor()], timer.into_iter().chain(deadline).min());
        let mut entered = self.reenter();
        entered.state().owner_is_asleep = false;
        entered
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
