//! The engine: it owns every layer, routes what arrives, and moves operations on. It never waits.
//!
//! A BTL's poll borrows the BTL, so what arrives can only change the [`Layers`]. Whatever must then
//! be sent, registered or torn down is a *chore*, and is done as soon as the poll returns.

mod calls;
mod gpus;
mod inbound;
mod shrink;
mod waits;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use byway_btl::{Armed, Btl};

pub use self::calls::Core;
use self::inbound::Inbound;
use self::shrink::Lull;
use self::waits::Wait;
use crate::bulk::Transfers;
use crate::channel::{Base, Blocked, Channels, Control, Rails, Settings};
use crate::clock::now;
use crate::coll::{Agreements, Collectives, Lower};
use crate::op::{Awaits, Continuation, Layer, OpRef, Ops};
use crate::rma::{Origin, Owner};
use crate::tag::Messages;
use crate::types::{Peer, Result};
use crate::unwind::without_unwinding;

/// The polls of the near rails between two of everything.
const SPINS_PER_ROUND: u32 = 128;
/// How often a busy engine does what is not urgent.
const TICK: Duration = Duration::from_millis(10);
/// The bytes that one round of turns may move, and the same when other threads may be waiting for
/// the engine. The second takes a few hundred microseconds at worst.
const BUDGET: usize = 4 << 20;
const SHARED_BUDGET: usize = 512 << 10;
/// Enough polls to empty any BTL of what a dead peer left, and a bound if it has not died.
const MAX_FINAL_POLLS: usize = 100_000;

/// Everything that a poll of a rail may change.
struct Layers {
    base: Base,
    transfers: Transfers,
    messages: Messages,
    origin: Origin,
    owner: Owner,
    collectives: Collectives,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// The goodbyes are being said.
    Closing,
    Closed,
}

/// An endpoint's whole state.
///
/// The layers come first, so that the fast path keeps one register for both addresses.
#[repr(C)]
pub struct Engine<B> {
    layers: Layers,
    rails: Rails<B>,
    spins: u32,
    now: Instant,
    next_tick: Instant,
    budget: usize,
    /// The operations that wait for channels to open or end.
    waits: Vec<(OpRef, Wait)>,
    agreements: Agreements,
    phase: Phase,
    /// Memory that the engine does not own is freed once it has closed.
    has_foreign_memory: bool,
    lull: Lull,
    /// Set by each full poll. The progress thread clears it, to learn whether anyone polls.
    attended: Arc<AtomicBool>,
    /// Has the progress thread poll at once.
    summons: Waker,
}

impl<B> Drop for Engine<B> {
    /// The rails go first, as they may still refer to memory that the layers own.
    fn drop(&mut self) {
        self.rails.drop_all();
    }
}

impl<B: Btl> Engine<B> {
    pub fn new(btls: Vec<B>, settings: Settings, control: Box<dyn Control>) -> Result<Self> {
        let (base, rails) = (Base::new(Channels::new(control, settings)?), Rails::new(btls)?);
        let (transfers, messages, origin, owner, collectives) = Default::default();
        Ok(Self {
            rails,
            layers: Layers { base, transfers, messages, origin, owner, collectives },
            spins: 0,
            now: now(),
            next_tick: now(),
            budget: BUDGET,
            waits: Vec::new(),
            agreements: Agreements::default(),
            phase: Phase::Open,
            has_foreign_memory: false,
            lull: Lull::default(),
            attended: Arc::default(),
            summons: Waker::noop().clone(),
        })
    }

    /// Keeps each stay in the engine short, since other threads may be waiting for it.
    pub fn share(&mut self) {
        self.budget = SHARED_BUDGET;
        self.layers.origin.limit_steps(SHARED_BUDGET);
    }

    /// The flag that each full poll sets.
    pub fn attended(&self) -> Arc<AtomicBool> {
        self.attended.clone()
    }

    /// Says how to have the progress thread poll at once.
    pub fn summon_by(&mut self, waker: Waker) {
        self.summons = waker;
    }

    /// Whether any collective is under way.
    pub fn has_collectives(&self) -> bool {
        self.layers.collectives.is_busy()
    }

    /// The time of the last full poll.
    pub fn now(&self) -> Instant {
        self.now
    }

    #[inline(always)]
    pub fn ops(&mut self) -> &mut Ops {
        &mut self.layers.base.ops
    }

    #[cfg(any(test, feature = "testing"))]
    pub fn parts(&mut self) -> (&mut Base, &mut Rails<B>) {
        (&mut self.layers.base, &mut self.rails)
    }

    /// What each layer still keeps.
    #[cfg(test)]
    pub fn leftovers(&self) -> [usize; 10] {
        let Layers { base, transfers, messages, origin, owner, collectives } = &self.layers;
        let (copies, remains) = base.channels.leftovers();
        [
            base.ops.leftovers(),
            base.registry.leftovers(),
            copies,
            remains,
            transfers.leftovers(),
            messages.leftovers(),
            origin.leftovers(),
            owner.leftovers(),
            collectives.leftovers(),
            base.gpus.leftovers(),
        ]
    }

    /// A number that changes whenever something happens.
    #[inline(always)]
    pub fn activity(&self) -> u64 {
        self.layers.base.ops.activity() + self.layers.messages.activity()
    }

    /// Polls every rail once, looks at every timer, and does what follows from that.
    #[inline(never)]
    pub fn progress(&mut self) {
        self.attended.store(true, Ordering::Relaxed);
        self.now = now();
        without_unwinding(|| {
            let (layers, now) = (&mut self.layers, self.now);
            layers.base.channels.forget_burst();
            self.rails.each_linked(|rail, btl| btl.poll(now, &mut Inbound { layers, rail }));
            if now >= self.next_tick {
                self.tick();
            }
            let Layers { base, transfers, messages, origin, owner, .. } = &mut self.layers;
            base.channels.expire(&mut self.rails, now);
            if base.channels.is_time_to_report(now, base.counters.window_mapped) {
                origin.count_mapped(base, None);
                base.channels.report_to_all();
            }
            messages.expire(base, now);
            origin.expire((base, transfers), now);
            owner.expire(base, now);
            self.review_waits();
            // The chores may have torn down the channel of a group's member.
            let Layers { base, messages, collectives, .. } = &mut self.layers;
            if collectives.expire(base, messages, now) | self.agreements.review(base, messages) {
                self.do_chores();
            }
        });
    }

    #[cold]
    fn tick(&mut self) {
        self.next_tick = self.now + TICK;
        self.shrink_after_a_peak();
        // The rails that stand by may bring word that the others have failed.
        let (layers, now) = (&mut self.layers, self.now);
        self.rails.each_standby(|rail, btl| btl.poll(now, &mut Inbound { layers, rail }));
    }

    /// Polls the near rails once, and does the chores. It says whether they spent their budget.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let (layers, now) = (&mut self.layers, self.now);
        without_unwinding(
            #[inline(always)]
            || {
                self.rails.each_near(
                    #[inline(always)]
                    |rail, btl| btl.poll(now, &mut Inbound { layers, rail }),
                )
            },
        );
        self.catch_up()
    }

    /// As [`poll`](Self::poll), for the one rail on which a message is likeliest to be waiting.
    #[inline(always)]
    fn poll_quickest(&mut self) {
        if let (Some((rail, btl)), layers) = (self.rails.quickest(), &mut self.layers) {
            without_unwinding(
                #[inline(always)]
                || btl.poll(self.now, &mut Inbound { layers, rail }),
            );
        }
        self.catch_up();
    }

    /// Does the chores if there are any, and says whether they spent their budget.
    #[inline(always)]
    fn catch_up(&mut self) -> bool {
        let base = &self.layers.base;
        base.channels.ready_count() | base.ops.ready_count() != 0 && self.do_chores()
    }

    /// One turn of a busy wait, which is a [`poll`](Self::poll). Now and then, and after a lot of work,
    /// it is a whole [`progress`](Self::progress) instead, and returns true.
    #[inline(always)]
    pub fn spin(&mut self) -> bool {
        self.spins += 1;
        if self.spins >= SPINS_PER_ROUND {
            self.spins = 0;
            self.progress();
            return true;
        }
        if self.poll() {
            self.spins = SPINS_PER_ROUND;
        }
        false
    }

    /// Deals with everything that the control channels have.
    pub fn serve_control(&mut self) {
        while let Some(ended) =
            without_unwinding(|| self.layers.base.channels.serve_control(&mut self.rails))
        {
            self.ops().note_activity();
            if let Some((peer, cause)) = ended {
                self.take_last_fragments(peer);
                self.layers.base.channels.fail(peer, cause);
            }
            without_unwinding(|| self.deal_with_events());
        }
        without_unwinding(|| self.review_waits());
    }

    /// Takes in what a peer sent before it went.
    fn take_last_fragments(&mut self, peer: Peer) {
        let pulse = |engine: &mut Self| engine.layers.base.channels.get(peer).map(|it| it.pulse());
        for _ in 0..MAX_FINAL_POLLS {
            let before = pulse(self);
            self.rails.pause(false);
            self.progress();
            if pulse(self) == before {
                break;
            }
        }
    }

    /// Tears down what has failed, runs the continuations that are due, and gives each scheduled
    /// channel a turn. It says whether the turns spent their budget.
    #[inline(never)]
    fn do_chores(&mut self) -> bool {
        without_unwinding(|| {
            let mut is_spent = false;
            if self.layers.base.gpus.is_busy() {
                self.poll_gpus();
            }
            loop {
                self.deal_with_events();
                self.resume_ready();
                is_spent |= self.layers.base.channels.ready_count() > 0 && self.take_turns();
                if !self.layers.base.channels.has_deferred_events() {
                    break;
                }
            }
            if self.layers.base.gpus.is_busy() {
                self.launch_on_gpus();
            }
            is_spent
        })
    }

    #[inline]
    fn deal_with_events(&mut self) {
        while let Layers { base, .. } = &mut self.layers
            && let Some(peer) = base.channels.next_failure(&mut self.rails, &mut base.ops)
        {
            self.tear_down(peer);
        }
    }

    /// Hands each operation that is ready to the layer that has more to do for it.
    fn resume_ready(&mut self) {
        let (Layers { base, transfers, messages, origin, owner, collectives }, rails) =
            (&mut self.layers, &mut self.rails);
        while let Some((id, Continuation(layer, index))) = base.ops.next_ready() {
            match layer {
                Layer::Gpu => base.gpus.resume(&mut base.ops, id),
                Layer::Bulk => transfers.resume(base, rails, index),
                Layer::Tag => messages.resume((base, transfers), rails, (id, index)),
                Layer::Origin => {
                    origin.resume((base, transfers, messages), (rails, owner), (id, index))
                }
                Layer::Owner => owner.resume(base, rails, (id, index)),
                Layer::Coll => {
                    collectives.resume(&mut Lower { base, rails, messages }, (id, index))
                }
                Layer::Wait => base.ops.complete(id),
            }
        }
    }

    /// Gives each scheduled channel one turn, and says whether they spent the budget. The channels that
    /// got none of that go first in the next round.
    fn take_turns(&mut self) -> bool {
        self.layers.base.channels.begin_round(self.budget);
        let mut served = None;
        while let Some(peer) = self.layers.base.channels.next_turn() {
            let is_blocked = self.take_turn(peer).is_err();
            self.layers.base.channels.end_turn(peer, is_blocked);
            if let (0, blocked) = self.layers.base.channels.round() {
                served.get_or_insert(blocked);
            }
            self.resume_ready();
        }
        self.layers.base.channels.end_round(served.unwrap_or(0));
        served.is_some()
    }

    fn take_turn(&mut self, peer: Peer) -> Result<(), Blocked> {
        let mut is_first = true;
        loop {
            let Layers { base, transfers, messages, .. } = &mut self.layers;
            let Some(mut outlet) = base.outlet(&mut self.rails, peer) else { return Ok(()) };
            if std::mem::take(&mut is_first) && !outlet.begin_turn()? {
                return Ok(());
            }
            let queue = outlet.send_queue(|outlet, id| messages.transmit(outlet, id));
            match queue.and_then(|()| transfers.advance(&mut outlet)) {
                Ok(false) if outlet.ops.ready_count() == 0 => return outlet.end_turn(Ok(())),
                Err(blocked) => return outlet.end_turn(Err(blocked)),
                // What a transfer has to tell the peer should not wait for the transfers behind it.
                Ok(_) => self.resume_ready(),
            }
        }
    }

    /// Has every layer let go of a channel that has failed, and fails whatever depended on it.
    #[cold]
    fn tear_down(&mut self, peer: Peer) {
        // What is already over keeps its own outcome.
        self.resume_ready();
        let Layers { base, transfers, messages, origin, owner, .. } = &mut self.layers;
        origin.count_mapped(base, Some(peer));
        base.channels.prune_names(|| messages.unread());
        let Some(mut ended) = base.take_down(&mut self.rails, peer) else { return };
        let (posted, severed): (Vec<_>, Vec<_>) = (base.ops.active(|it| it == peer).into_iter())
            .filter(|&id| base.ops[id].index_in(Layer::Gpu).is_none())
            .partition(|&id| base.ops[id].awaits() == Awaits::Match);
        let held = Vec::from_iter(severed.iter().map(|&id| {
            base.ops[id].sever(ended.error.clone());
            base.ops.hold(id)
        }));
        messages.disconnect(base, &mut ended, &severed);
        origin.disconnect((base, transfers), &mut ended, &severed);
        owner.disconnect(base, &mut ended);
        transfers.disconnect(&mut base.ops, peer);
        posted.into_iter().for_each(|id| _ = messages.unpost(&mut base.ops, id, &ended.error));
        held.into_iter().for_each(|operation| base.ops.release(operation));
        base.gpus.review_fences();
        base.channels.bury(ended);
        messages.bound_departed(base);
    }

    /// Prepares to sleep until one of the [`signals`](Self::signals) is readable.
    pub fn arm(&mut self) -> Armed {
        let before = self.activity();
        self.next_tick = self.now;
        self.progress();
        let mut armed =
            if self.activity() == before { Armed::Until(self.timer()) } else { Armed::Busy };
        if self.rails.is_paused() {
            return armed;
        }
        // A rail with no link has a descriptor too, which only arming or polling it will clear.
        for (rail, btl) in self.rails.btls_mut() {
            let Armed::Until(earliest) = armed else { break };
            armed = without_unwinding(|| match btl.arm() {
                Armed::Until(timer) => Armed::Until(timer.into_iter().chain(earliest).min()),
                Armed::Busy => {
                    btl.poll(self.now, &mut Inbound { layers: &mut self.layers, rail });
                    Armed::Busy
                }
            });
        }
        armed
    }

    /// When some layer next has something to do, even if nothing arrives.
    pub fn timer(&self) -> Option<Instant> {
        let Layers { base, messages, origin, owner, collectives, .. } = &self.layers;
        let layers = [
            base.channels.timer(&self.rails),
            base.gpus.timer(self.now),
            messages.timer(),
            origin.timer(),
            owner.timer(self.now),
        ];
        let own = self.waits.iter().map(|(_, wait)| wait.deadline());
        layers.into_iter().chain([collectives.timer(), self.lull.end()]).chain(own).flatten().min()
    }

    /// The rails' descriptors.
    pub fn signals(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rails.btls().filter_map(|(_, btl)| btl.signal())
    }

    /// Readable when there is work for [`serve_control`](Self::serve_control).
    pub fn control_signal(&self) -> BorrowedFd<'_> {
        self.layers.base.channels.control_signal()
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    /// Whether it is closed, and no link or GPU could still touch its memory.
    pub fn is_finished(&self) -> bool {
        self.is_closed() && self.rails.timer().is_none() && !self.layers.base.gpus.has_work()
    }
}
