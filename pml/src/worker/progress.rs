//! The progress thread. It runs none of the user's code but wakers and reductions.
//!
//! The owner leaves the engine without a word, so the progress thread has to notice: it ticks, and takes
//! over when nobody has polled since the last tick. Having taken over, it sleeps on the rails with
//! no tick at all, until someone enters and rings its bell.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway_btl::{Armed, Btl, sleep_on};

use super::state::{Entered, Shared};

/// The tick doubles while the owner keeps polling, to disturb it less.
const FIRST_TICK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(8);
/// After traffic, the progress thread polls this much longer before it sleeps.
const LINGER: Duration = Duration::from_micros(30);

#[derive(Clone, Copy)]
enum Duty {
    /// Someone else is polling. Look again at this time, after a tick of this length.
    Watch(Instant, Duration),
    /// Nobody is: sleep on the rails, until a BTL's timer at the latest.
    StandIn(Option<Instant>),
    /// The owner sleeps on the rails itself.
    Rest,
    /// The endpoint has closed, and its links have drained.
    Stop,
}

impl Duty {
    fn watch(tick: Duration) -> Self {
        Self::Watch(Instant::now() + tick, tick)
    }
}

pub fn run<B: Btl>(shared: &Shared<B>) {
    let (bell, control) = (shared.summons.bell.as_fd(), shared.control.as_fd());
    let mut duty = Duty::watch(FIRST_TICK);
    loop {
        let [rang, has_control] = match duty {
            Duty::Watch(at, _) => sleep_on([bell, control], Some(at)),
            Duty::Rest => sleep_on([bell, control], None),
            Duty::Stop => return,
            Duty::StandIn(timer) => {
                let [rang, has_control, _] = sleep_on([bell, control, shared.rails.as_fd()], timer);
                [rang, has_control]
            }
        };
        if rang {
            shared.summons.bell.clear();
        }

        let is_unattended;
        (duty, is_unattended) = match duty {
            Duty::Watch(at, _) if Instant::now() < at => (duty, false),
            Duty::Watch(_, tick) => {
                (Duty::watch(LONGEST_TICK.min(2 * tick)), !shared.attended.swap(false, Relaxed))
            }
            _ if rang => {
                shared.attended.store(false, Relaxed);
                (Duty::watch(FIRST_TICK), false)
            }
            _ => (Duty::watch(FIRST_TICK), true),
        };
        let must_poll = is_unattended || shared.summons.is_raised.load(Relaxed);
        if must_poll || has_control {
            duty = work(shared, has_control, must_poll).unwrap_or(duty);
        }
    }
}

/// Enters the engine. Returns the next duty, unless that is to watch.
fn work<B: Btl>(shared: &Shared<B>, mut has_control: bool, must_poll: bool) -> Option<Duty> {
    let (mut is_first, mut linger_until) = (true, Instant::now());
    loop {
        let mut entered = Entered::new(shared.lock.lock());
        let (before, was_parked) = (entered.engine().activity(), entered.state().thread_is_parked);
        if std::mem::take(&mut has_control) {
            entered.engine().serve_control();
            if entered.state().owner_is_asleep {
                shared.owner_bell.0.raise();
            }
        }
        if entered.engine().is_closed() {
            let is_finished = entered.engine().is_finished();
            drop(entered);
            shared.drop_kept();
            if is_finished {
                return Some(Duty::Stop);
            }
            entered = Entered::new(shared.lock.lock());
        }
        let state = entered.state();
        if state.owner_is_asleep {
            state.thread_is_parked = true;
            return Some(Duty::Rest);
        }
        if !state.has_watchers() {
            shared.summons.is_raised.store(false, Relaxed);
        }
        // Parking at once is how a later turn learns that someone has been in meanwhile.
        state.thread_is_parked = must_poll && (is_first || was_parked);
        if !state.thread_is_parked {
            return None;
        }
        is_first = false;
        if entered.engine().now() < linger_until {
            entered.engine().progress();
        } else if let Armed::Until(timer) = entered.engine().arm() {
            return Some(Duty::StandIn(timer));
        }
        if entered.engine().activity() != before {
            linger_until = entered.engine().now() + LINGER;
        }
        // A collective's caller is likely to be computing, and to keep the CPU for a whole time slice.
        let may_yield = !entered.engine().has_collectives();
        drop(entered);
        // A long run of traffic must not keep out new connections, or the threads that we serve.
        [has_control] = sleep_on([shared.control.as_fd()], Some(Instant::now()));
        may_yield.then(std::thread::yield_now);
    }
}
