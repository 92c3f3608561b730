//! Blocking calls. Each starts an operation, and waits for its outcome.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use byway_btl::{Btl, Source, Target, spill};

use super::{Entered, Worker};
use crate::coll::{Buffers, Collective, Group};
use crate::engine::Core;
use crate::mem::{Combination, Combiner};
use crate::op::{Lent, Loan, Started};
use crate::tag::Mode;
use crate::types::{Envelope, Error, OpId, Pattern, Result, Status};
use crate::unwind::without_unwinding;

impl<B: Btl> Worker<B> {
    /// Starts an operation on this worker's [loan](Self::loan), and [finishes](Self::finish) it.
    #[inline(always)]
    pub fn run(&self, start: impl FnOnce(&mut Core<B>, Loan) -> Result<Started>) -> Result<()> {
        let mut entered = self.enter()?;
        match start(&mut entered.core(), self.loan)? {
            Started::Done => Ok(()),
            Started::Pending(id) => self.finish(entered, id).map(drop),
        }
    }

    /// Waits for an operation's outcome. At the deadline the operation is [abandoned](Core::abandon),
    /// and unless it had done its work, the outcome is [`Error::TimedOut`].
    #[inline(never)]
    pub fn finish(&self, entered: Entered<'_, B>, id: OpId) -> Result<Status> {
        let mut entered = self.wait_for(entered, id);
        if let Some(outcome) = entered.core().take(id) {
            return outcome;
        }
        drop(entered);
        self.abort(id, Error::TimedOut)
    }

    /// Waits until an operation has an outcome, or the deadline passes. The caller takes the outcome
    /// itself, since copying that through memory would add to every message's latency.
    #[inline(never)]
    fn wait_for<'a>(&'a self, entered: Entered<'a, B>, id: OpId) -> Entered<'a, B> {
        without_unwinding(
            #[inline(always)]
            || {
                let is_over = |core: &mut Core<B>| (!core.is_pending(id)).then_some(());
                self.wait_inside(entered, self.deadline, is_over)
                    .map_or_else(|| self.reenter(), |it| it.1)
            },
        )
    }

    /// Abandons an operation, and waits for its outcome whatever the deadline. That takes time only if
    /// its loan is not recallable. If the operation was cut short, the outcome is `why`.
    #[cold]
    pub fn abort(&self, id: OpId, why: Error) -> Result<Status> {
        let mut entered = self.enter()?;
        let outcome = without_unwinding(|| {
            entered
                .core()
                .abandon(id)
                .or_else(|| self.wait_until(entered, None, |core| core.take(id)))
        });
        outcome
            .expect("the wait has no deadline")
            .map_err(|it| if it == Error::Cancelled { why } else { it })
    }

    /// Sends a message, and returns when the data is free.
    #[inline(always)]
    pub fn send(&self, envelope: Envelope, data: Source) -> Result<()> {
        // SAFETY: the data is borrowed until the outcome is taken.
        let (mut entered, data) = (self.enter()?, unsafe { Lent::new(data.convertor()) });
        if data.convertor().is_on_gpu() {
            let terms = (Mode::Blocking, self.loan);
            let id = entered.core().send_from_gpu(&spill((envelope, data)), terms)?;
            return self.finish(entered, id).map(drop);
        }
        match entered.core().try_send((&envelope, &data), (Mode::Blocking, &self.loan)) {
            Some(Started::Done) => Ok(()),
            Some(Started::Pending(id)) => self.finish(entered, id).map(drop),
            None => self.send_slowly(entered, &spill((envelope, data))),
        }
    }

    #[inline(never)]
    fn send_slowly(
        &self,
        mut entered: Entered<'_, B>,
        (envelope, data): &(Envelope, Lent),
    ) -> Result<()> {
        match entered.core().send_or_queue((envelope, data), (Mode::Blocking, &self.loan))? {
            Started::Done => Ok(()),
            Started::Pending(id) => self.finish(entered, id).map(drop),
        }
    }

    /// Receives a message.
    #[inline]
    pub fn receive(&self, pattern: Pattern, buffer: Target) -> Result<Status> {
        self.receive_inline(pattern, buffer)
    }

    /// The same, for a caller that is itself little more than this.
    #[inline(always)]
    pub fn receive_inline(&self, pattern: Pattern, buffer: Target) -> Result<Status> {
        // SAFETY: the buffer is borrowed until the outcome is taken.
        let (mut entered, buffer) = (self.enter()?, unsafe { Lent::new(buffer.into_convertor()) });
        let id = entered.core().receive_and::<true>(pattern, buffer, self.loan)?;
        if let Some(status) = entered.core().take_success(id) {
            drop(entered);
            return Ok(status);
        }
        let (again, mut entered) = (spill((pattern, buffer)), self.wait_for(entered, id));
        let Some(status) = entered.core().take_success(id) else {
            return self.finish_receiving(entered, id, again);
        };
        drop(entered);
        Ok(status)
    }

    /// Finishes a receive, and starts it again if the sender withdraws its message.
    #[inline(never)]
    fn finish_receiving<'a>(
        &'a self,
        mut entered: Entered<'a, B>,
        mut id: OpId,
        (pattern, buffer): (Pattern, Lent),
    ) -> Result<Status> {
        loop {
            match self.finish(entered, id) {
                Err(Error::Withdrawn(_)) => entered = self.reenter(),
                outcome => return outcome,
            }
            id = entered.core().receive_and::<false>(pattern, buffer, self.loan)?;
        }
    }

    /// Runs a collective. If its combiner is the [caller's](crate::Combiner::by_caller), `combine` does that work,
    /// outside the engine.
    ///
    /// # Safety
    /// As for [`Core::collective`], until this returns.
    #[inline]
    pub unsafe fn collective(
        &self,
        group: &Group,
        collective: &Collective,
        buffers: Buffers,
        mut combine: impl FnMut(Combination),
    ) -> Result<()> {
        let mut entered = self.enter()?;
        // SAFETY: passed on to the caller, and every way out takes the outcome.
        let Started::Pending(id) =
            (unsafe { entered.core().run_collective(group, collective, &buffers, self.loan)? })
        else {
            return Ok(());
        };
        if collective.combiner.as_ref().is_some_and(Combiner::is_by_caller) {
            entered = self.combine_for(entered, id, &mut combine);
        }
        self.finish(entered, id).map(drop)
    }

    /// Combines values for a collective, until it is over or the deadline passes.
    fn combine_for<'a>(
        &'a self,
        mut entered: Entered<'a, B>,
        id: OpId,
        combine: &mut dyn FnMut(Combination),
    ) -> Entered<'a, B> {
        loop {
            let next = |core: &mut Core<B>| match core.is_pending(id) {
                true => core.next_combination(id).map(Some),
                false => Some(None),
            };
            let (values, held) =
                match without_unwinding(|| self.wait_inside(entered, self.deadline, next)) {
                    // The call keeps its memory while it is held, even if another thread finds that it has failed.
                    Some((Some(values), mut entered)) => (values, entered.engine().ops().hold(id)),
                    Some((None, entered)) => return entered,
                    None => return self.reenter(),
                };
            let combined = catch_unwind(AssertUnwindSafe(|| combine(values)));
            entered = self.reenter();
            entered.engine().ops().release(held);
            if let Err(panic) = combined {
                drop(entered);
                let _ = self.abort(id, Error::Cancelled);
                resume_unwind(panic);
            }
            entered.core().finish_combination(id);
        }
    }

    /// Sends one message while it receives another, so that two peers cannot block each other.
    pub fn exchange(
        &self,
        (envelope, data): (Envelope, Source),
        (pattern, buffer): (Pattern, Target),
    ) -> Result<Status> {
        // SAFETY: the buffer is borrowed until the outcome is taken, on either path.
        let buffer = unsafe { Lent::new(buffer.into_convertor()) };
        let id = self.enter()?.core().receive_and::<false>(pattern, buffer, self.loan)?;
        without_unwinding(|| match self.send(envelope, data) {
            Ok(()) => self.finish_receiving(self.reenter(), id, (pattern, buffer)),
            Err(error) => Err(match self.abort(id, Error::Cancelled) {
                Ok(status) | Err(Error::Truncated { status, .. }) => {
                    Error::OnlyReceived { status, cause: error.into() }
                }
                Err(_) => error,
            }),
        })
    }
}
