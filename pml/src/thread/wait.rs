//! Waiting: spin, then yield, then sleep. Any activity starts that over.
//!
//! The owner sleeps on the rails' descriptors, so that traffic wakes it directly. Threads that share
//! a handle park instead, and the helper polls for them.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use byway_btl::{Armed, Btl, sleep_on};

use super::{Entered, Handle};
use crate::{Engine, Error, Result};

/// Longer than a round trip on any fast transport.
const SPIN: Duration = Duration::from_micros(30);
/// Many times the cost of a sleep and a wake-up.
const YIELD: Duration = Duration::from_micros(500);
/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_micros(5);
/// One that outlasts [`YIELD`] has met a thread that keeps the CPU for a whole time slice. A
/// sleeper gets it back sooner, so for this long waits sleep where they would have yielded.
const SULK: Duration = Duration::from_millis(100);
/// A nap is a quarter of the lull so far, up to this.
const LONGEST_NAP: Duration = Duration::from_millis(10);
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

impl<B: Btl> Handle<B> {
    /// Drives the engine until `ready` yields something, or the handle's deadline passes.
    #[inline]
    pub fn wait<T>(&self, ready: impl FnMut(&mut Engine<B>) -> Option<T>) -> Result<T> {
        self.wait_from(self.enter()?, self.deadline, ready).ok_or(Error::TimedOut)
    }

    /// As [`wait`](Self::wait), for something that can come about with no word to the engine, such as
    /// a store by a NIC or by another process. It sleeps only in naps.
    pub fn watch<T>(&self, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        self.wait_napping::<true, T>(self.enter()?, self.deadline, |_| ready())
            .ok_or(Error::TimedOut)
    }

    /// As [`wait`](Self::wait), but polls at most once.
    #[inline]
    pub fn test<T>(&self, mut ready: impl FnMut(&mut Engine<B>) -> Option<T>) -> Result<Option<T>> {
        let mut engine = self.enter()?;
        engine.end_burst();
        Ok(ready(&mut engine).or_else(|| {
            engine.progress();
            ready(&mut engine)
        }))
    }

    #[inline(always)]
    pub(crate) fn wait_from<'a, T>(
        &'a self,
        engine: Entered<'a, B>,
        deadline: Option<Instant>,
        ready: impl FnMut(&mut Engine<B>) -> Option<T>,
    ) -> Option<T> {
        self.wait_napping::<false, T>(engine, deadline, ready)
    }

    #[inline(always)]
    fn wait_napping<'a, const NAPS: bool, T>(
        &'a self,
        mut engine: Entered<'a, B>,
        deadline: Option<Instant>,
        mut ready: impl FnMut(&mut Engine<B>) -> Option<T>,
    ) -> Option<T> {
        engine.end_burst();
        let (mut lull, mut is_round_over) = (None, false);
        loop {
            if let Some(value) = ready(&mut engine) {
                return Some(value);
            }
            if is_round_over {
                engine = self.pause(engine, &mut lull, deadline, NAPS)?;
                is_round_over = false;
            } else {
                is_round_over = engine.spin();
            }
        }
    }

    /// Leaves the engine between two rounds of spinning, for as long as the lull warrants.
    #[cold]
    fn pause<'a>(
        &'a self,
        mut engine: Entered<'a, B>,
        lull: &mut Lull,
        deadline: Option<Instant>,
        naps: bool,
    ) -> Option<Entered<'a, B>> {
        let (now, activity) = (engine.now, engine.activity());
        if deadline.is_some_and(|deadline| deadline <= now) {
            return None;
        }
        lull.take_if(|&mut (_, since)| since != activity);
        let quiet = now - lull.get_or_insert((now, activity)).0;
        let station = engine.station();
        let is_sulking = now < station.sulks_until;
        if quiet >= if is_sulking { SPIN } else { YIELD } {
            let nap = naps.then(|| now + LONGEST_NAP.min(quiet / 4));
            return Some(self.sleep(engine, deadline.into_iter().chain(nap).min()));
        }
        let must_yield = !is_sulking && (quiet >= SPIN || station.is_crowded || !self.is_exclusive);
        drop(engine);
        if !must_yield {
            return Some(self.reenter());
        }
        std::thread::yield_now();
        let mut engine = self.reenter();
        let (station, away) = (engine.station(), now.elapsed());
        let was_crowded = std::mem::replace(&mut station.is_crowded, away > CROWDED);
        if was_crowded && away > YIELD {
            station.sulks_until = now + SULK;
        }
        Some(engine)
    }

    fn sleep<'a>(
        &'a self,
        mut engine: Entered<'a, B>,
        deadline: Option<Instant>,
    ) -> Entered<'a, B> {
        if !self.is_exclusive {
            if UNPARKER.try_with(|waker| engine.station().watch_activity(waker)).is_err() {
                // The thread is exiting, and can only keep polling.
                return engine;
            }
            self.shared.summon_helper();
            drop(engine);
            match deadline {
                Some(at) => std::thread::park_timeout(at.saturating_duration_since(Instant::now())),
                None => std::thread::park(),
            }
            return self.reenter();
        }
        self.shared.owner_bell.0.clear();
        let Armed::Until(timer) = engine.arm() else { return engine };
        engine.station().owner_is_asleep = true;
        drop(engine);
        sleep_on([self.descriptor()], timer.into_iter().chain(deadline).min());
        let mut engine = self.reenter();
        engine.station().owner_is_asleep = false;
        engine
    }

    /// The descriptor that [`arm`](Self::arm) prepares.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.everything.as_fd()
    }

    /// The activity of which the calling thread was last told.
    fn reported<'a>(engine: &'a mut Entered<'_, B>) -> &'a mut u64 {
        let reported = &mut engine.station().reported;
        // Threads come and go. One that is forgotten is only told of old news again.
        if reported.len() > MAX_IDLERS {
            reported.clear();
        }
        reported.entry(std::thread::current().id()).or_default()
    }

    /// Whether anything has happened since this, `idle` or `arm` last told this thread so.
    fn take_news(engine: &mut Entered<'_, B>) -> bool {
        let activity = engine.activity();
        std::mem::replace(Self::reported(engine), activity) != activity
    }

    /// Waits until something has happened since this thread's last such call.
    pub fn idle(&self) -> Result<()> {
        let mut engine = self.enter()?;
        let reported = *Self::reported(&mut engine);
        let is_news = |engine: &mut Engine<B>| (engine.activity() != reported).then_some(());
        self.wait_from(engine, self.deadline, is_news).ok_or(Error::TimedOut)?;
        Self::take_news(&mut self.reenter());
        Ok(())
    }

    /// Makes the descriptor readable at the next activity. Returns false if there has been some
    /// since the last such call, and then the caller must not sleep.
    pub fn arm(&self) -> bool {
        let Ok(mut engine) = self.enter() else { return false };
        self.shared.owner_bell.0.clear();
        // A BTL's timer is left to the helper, which stands in after a tick.
        let is_armed = engine.arm() != Armed::Busy;
        if Self::take_news(&mut engine) || !is_armed {
            return false;
        }
        engine.station().watch_activity(&self.shared.owner_bell.clone().into());
        true
    }
}
