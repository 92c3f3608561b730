//! An operation as its caller sees it, and the ways in which a caller stops waiting for one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;

use fastrand::Rng;

use super::buffer::Buffer;
use super::run::World;
use crate::op::{Awaits, Notify};
use crate::{Error, Loan, OpId, Result, Status};

/// The ticks within which a cancellation takes effect, unless it must wait for the peer.
const PATIENCE: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interruption {
    Cancel,
    /// A deadline passes.
    Abandon,
    /// A future is dropped, whether or not it has an outcome by then.
    Drop,
}

/// How a caller lends its buffers, and what it does how many ticks after the start.
#[derive(Clone, Copy)]
pub struct Plan {
    pub loan: Loan,
    pub interruption: Option<(Interruption, u64)>,
}

impl Plan {
    /// A plan that is interrupted `fickleness` times in 16.
    pub fn random(rng: &mut Rng, fickleness: u8) -> Self {
        let loan = [Loan::Firm, Loan::Firm, Loan::Cancellable, Loan::Recallable][rng.usize(..4)];
        let how = [Interruption::Cancel, Interruption::Abandon, Interruption::Drop][rng.usize(..3)];
        let longest = 1 << rng.u8(..7);
        let interruption = (rng.u8(..16) < fickleness).then(|| (how, rng.u64(..longest)));
        let plan = Self { loan, interruption };
        if plan.is(Interruption::Abandon) { Self { loan: Loan::Recallable, ..plan } } else { plan }
    }

    pub fn is(&self, wanted: Interruption) -> bool {
        self.interruption.is_some_and(|(how, _)| how == wanted)
    }
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub struct Operation {
    rank: usize,
    id: OpId,
    pub plan: Plan,
    pub buffers: Vec<Buffer>,
    started: u64,
    woken: Option<Arc<Flag>>,
    /// When it was interrupted.
    interrupted: Option<u64>,
    /// It was still pending when a cancellation should have taken effect.
    is_overdue: bool,
}

impl Operation {
    pub fn new(world: &mut World, rank: usize, id: OpId, plan: Plan, buffers: Vec<Buffer>) -> Self {
        let woken = (plan.is(Interruption::Drop) || world.rng.bool()).then(Arc::<Flag>::default);
        if let Some(flag) = &woken {
            world.engine(rank).ops().notify(id, Notify::Wake(flag.clone().into()));
        }
        let started = world.tick();
        Self { rank, id, plan, buffers, started, woken, interrupted: None, is_overdue: false }
    }

    /// Cancels the operation, whatever the plan was.
    pub fn cancel(&mut self) {
        if self.interrupted.is_none() {
            self.plan.interruption = Some((Interruption::Cancel, 0));
        }
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.is_some()
    }

    pub fn is_pending(&self, world: &mut World) -> bool {
        world.engine(self.rank).ops().is_pending(self.id)
    }

    /// Says whether the caller is done with the operation, and its outcome unless it was dropped.
    pub fn poll(&mut self, world: &mut World) -> Option<Option<Result<Status>>> {
        let (rank, id, tick) = (self.rank, self.id, world.tick());
        if let Some((how, delay)) = self.plan.interruption
            && self.interrupted.is_none()
            && self.started + delay <= tick
        {
            self.interrupted = Some(tick);
            match how {
                Interruption::Cancel => world.core(rank).cancel(id),
                Interruption::Abandon => {
                    let outcome = world.core(rank).abandon(id);
                    return Some(Some(outcome.expect("an operation outlived its deadline")));
                }
                Interruption::Drop => {
                    world.core(rank).orphan(id, Box::new(std::mem::take(&mut self.buffers)));
                    return Some(None);
                }
            }
        }
        world.run_deferred(rank);
        let is_pending = self.is_pending(world);
        assert!(self.woken.iter().all(|it| it.0.load(Relaxed) != is_pending), "a wrong wake-up");
        let waited = self.interrupted.map(|at| tick - at);
        if is_pending || self.plan.is(Interruption::Drop) {
            let is_posted = world.engine(rank).ops()[id].awaits() == Awaits::Match;
            assert!(!is_posted || waited.is_none(), "a cancelled receive waits for a message");
            self.is_overdue = waited >= Some(PATIENCE);
            return None;
        }
        let outcome = world.engine(rank).core().take(id).expect("it is not pending");
        if outcome == Err(Error::Cancelled) {
            assert!(waited.is_some(), "an operation was cancelled by nobody");
        }
        Some(Some(outcome))
    }

    /// Checks that a send which has been cancelled did not wait for its receiver, unless it had to.
    pub fn check_promptness(&self, world: &mut World) {
        if self.plan.loan != Loan::Firm {
            assert!(!self.is_overdue, "a cancelled send waited for its receiver");
            if self.interrupted.is_some_and(|at| world.tick() >= at + PATIENCE) {
                world.count("interrupted: send cancelled without an answer");
            }
        }
    }
}
