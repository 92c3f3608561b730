//! The calls that an entered engine offers. None of them waits.
//!
//! A call that takes time starts an operation and gives its [`OpId`]. Whoever started it must then
//! [take](Core::take) its outcome, [abandon](Core::abandon) it, or [orphan](Core::orphan) it.

mod collectives;
mod messages;
mod peers;
mod shrink;
mod windows;

use byway_btl::Btl;
use byway_btl::gpu::{GpuRef, Stream};

use super::{Engine, Layers};
use crate::op::{Continuation, Layer, Loan, Notify, Started};
use crate::types::{Error, OpId, Result, Status};
use crate::unwind::without_unwinding;

/// The calls of an endpoint whose engine has been entered.
pub struct Core<'a, B>(&'a mut Engine<B>);

impl<B> Engine<B> {
    #[inline(always)]
    pub fn core(&mut self) -> Core<'_, B> {
        Core(self)
    }
}

impl<B: Btl> Core<'_, B> {
    /// Runs the start of an operation, and then the chores that it has made.
    fn start<T>(
        &mut self,
        start: impl FnOnce(&mut Layers, &mut crate::channel::Rails<B>) -> Result<T>,
    ) -> Result<T> {
        let started = without_unwinding(|| start(&mut self.0.layers, &mut self.0.rails));
        self.0.catch_up();
        started.map_err(|error| self.0.layers.base.channels.reported(error))
    }

    /// What a call that looks for something gives when there is nothing yet.
    pub fn nothing_yet<T>(&self) -> Option<Result<T>> {
        self.0.is_closed().then_some(Err(Error::Closed))
    }

    /// Polls every rail once, and does what follows from that.
    pub fn progress(&mut self) {
        self.0.progress();
    }

    /// One turn of a busy wait. Most are cheaper than [`progress`](Self::progress).
    #[inline(always)]
    pub fn spin(&mut self) {
        self.0.spin();
    }

    /// Hands over whatever the BTLs hold back for coalescing.
    #[inline(always)]
    pub fn end_burst(&mut self) {
        self.0.layers.base.channels.end_burst(&mut self.0.rails);
    }

    /// A number that changes whenever something happens.
    #[inline(always)]
    pub fn activity(&self) -> u64 {
        self.0.activity()
    }

    /// Counts as [activity](Self::activity) a change in a binding's own state, which a thread may be waiting for.
    pub fn note_activity(&mut self) {
        self.0.ops().note_activity();
    }

    /// A number that changes whenever an operation fails or a peer is lost, and seldom otherwise. It spares whoever
    /// waits for many operations from asking each whether it [has failed](Self::has_failed).
    #[inline(always)]
    pub fn failures(&self) -> u64 {
        self.0.layers.base.ops.failures() + self.losses()
    }

    /// Counts among the [failures](Self::failures) one of a binding's own.
    pub fn note_failure(&mut self) {
        self.0.ops().note_failure();
    }

    /// Whether the operation has ended with an error, other than by being cancelled. Its outcome stays.
    pub fn has_failed(&mut self, id: OpId) -> bool {
        self.0.ops().has_failed(id)
    }

    /// Takes an operation whose peer is this endpoint itself as far as it can go, however many turns that takes. It
    /// stops early only where a GPU has yet to do its part. Any other operation is left alone.
    pub fn settle_loopback(&mut self, id: OpId) {
        let state = |engine: &mut Engine<B>| {
            let base = &mut engine.layers.base;
            (base.ops.is_pending(id) && !base.gpus.has_work()).then_some(())?;
            let channel = base.channels.get(base.ops[id].peer()).filter(|it| it.is_to_self())?;
            Some((channel.is_scheduled(), channel.pulse()))
        };
        while let Some(before @ (was_scheduled, _)) = state(self.0) {
            self.0.progress();
            if !was_scheduled && state(self.0) == Some(before) {
                break;
            }
        }
    }

    /// Has something of the user's dropped once the engine has been left.
    pub fn drop_later(&mut self, kept: Box<dyn Send>) {
        self.0.ops().drop_later(kept);
    }

    /// Whether the operation's outcome has yet to be taken.
    #[inline(always)]
    pub fn exists(&mut self, id: OpId) -> bool {
        self.0.ops().exists(id)
    }

    /// Whether the operation has no outcome yet.
    #[inline(always)]
    pub fn is_pending(&mut self, id: OpId) -> bool {
        self.0.ops().is_pending(id)
    }

    /// The operation's outcome if it has one, after which the id is void and the buffer free.
    #[inline(always)]
    pub fn take(&mut self, id: OpId) -> Option<Result<Status>> {
        match self.take_success(id) {
            Some(status) => Some(Ok(status)),
            None if self.is_pending(id) => None,
            None => self.take_slowly(id),
        }
    }

    /// As [`take`](Self::take), but quicker, and only for a plain success.
    #[inline(always)]
    pub fn take_success(&mut self, id: OpId) -> Option<Status> {
        self.0.ops().take_success(id)
    }

    #[cold]
    fn take_slowly(&mut self, id: OpId) -> Option<Result<Status>> {
        let base = &mut self.0.layers.base;
        let peer = base.ops.exists(id).then(|| base.ops[id].peer())?;
        let outcome = base.ops.take(id)?.inspect_err(|it| base.channels.count_failure(peer, it));
        Some(outcome.map_err(|error| base.channels.reported(error)))
    }

    /// Has [`next_finished`](Self::next_finished) give the operation's outcome, and nothing else.
    #[inline(always)]
    pub fn queue_outcome(&mut self, id: OpId) {
        self.0.ops().notify(id, Notify::Queue);
    }

    /// Whether there is a queued outcome.
    #[inline(always)]
    pub fn has_finished(&mut self) -> bool {
        self.0.ops().first_finished().is_some()
    }

    /// [Takes](Self::take) the oldest queued outcome.
    #[inline(always)]
    pub fn next_finished(&mut self) -> Option<(OpId, Result<Status>)> {
        let id = self.0.ops().first_finished()?;
        self.0.ops().pop_finished();
        Some((id, self.take(id)?))
    }

    /// The same, but quicker, and only if that outcome is a plain success.
    #[inline(always)]
    pub fn next_success(&mut self) -> Option<(OpId, Status)> {
        let id = self.0.ops().first_finished()?;
        let status = self.take_success(id)?;
        self.0.ops().pop_finished();
        Some((id, status))
    }

    /// Holds back the work that is queued on a GPU's stream from now on, until the operation has an outcome,
    /// whatever that is.
    pub fn hold_stream(&mut self, id: OpId, gpu: GpuRef, stream: Stream) -> Result<()> {
        if self.is_pending(id) {
            self.0.layers.base.gpus.hold_stream(id, gpu, stream)?;
        }
        self.exists(id).then(|| self.0.ops()[id].note_held_stream());
        Ok(())
    }

    /// Whether a stream has been [held](Self::hold_stream) for an operation whose outcome has yet to be taken.
    pub fn holds_a_stream(&mut self, id: OpId) -> bool {
        self.exists(id) && self.0.ops()[id].holds_a_stream()
    }

    /// Asks for an operation to end with [`Error::Cancelled`]. It does if it has not begun to move data,
    /// and otherwise runs on. Either way its outcome tells, and must still be taken.
    ///
    /// An operation that has no buffer, such as a flush, always ends, though its effect may still come
    /// about. A collective that is cancelled closes its group. A paged transfer ends with
    /// [`Error::Aborted`], however far it has come.
    pub fn cancel(&mut self, id: OpId) {
        self.end_early(id, false);
    }

    /// Ends an operation at its deadline. If its loan is [recallable](Loan::Recallable), this gives its
    /// outcome, whatever its peer is doing. Otherwise it is only cancelled, and may have none yet.
    pub fn abandon(&mut self, id: OpId) -> Option<Result<Status>> {
        self.end_early(id, true).or_else(|| self.take(id))
    }

    fn end_early(&mut self, id: OpId, is_late: bool) -> Option<Result<Status>> {
        if !self.is_pending(id) {
            return None;
        }
        if self.0.hasten(id, is_late) {
            self.0.progress();
            return None;
        }
        let end =
            |Layers { base, transfers, messages, origin, owner, collectives, .. }: &mut Layers,
             _: &mut _| {
                let may_cut = is_late && base.ops[id].loan() == Loan::Recallable;
                base.gpus.review_fences();
                if may_cut && base.ops[id].buffer().is_on_gpu() {
                    base.gpus.finish_copies();
                }
                match base.ops[id].continuation() {
                    Some(Continuation(Layer::Origin, index)) => {
                        origin.cancel((base, transfers), (id, index), may_cut)
                    }
                    Some(Continuation(Layer::Coll, index)) => {
                        collectives.cancel(base, messages, (id, index), may_cut);
                    }
                    Some(Continuation(Layer::Wait, _)) => {
                        // SAFETY: it has no buffer.
                        unsafe { base.ops.detach(id, Err(Error::Cancelled)) };
                        owner.end_watches(&mut base.ops, Some(id), &Error::Cancelled);
                    }
                    _ if may_cut => return Ok(messages.abandon(base, id)),
                    _ => messages.cancel(base, id),
                }
                Ok(None)
            };
        let outcome = self.start(end).ok()?;
        // A fence that has been dropped, or a copy that has been waited for, may have been all that held it.
        self.0.layers.base.gpus.is_busy().then(|| self.0.do_chores());
        outcome
    }

    /// Gives up on an operation's outcome. `keep`, which may own its buffer, lives as long as that is in
    /// use. A receive ends without losing a message, a collective is cancelled, and the rest run on.
    /// So does whatever [holds a stream](Self::hold_stream), since the work there is to use its result.
    pub fn orphan(&mut self, id: OpId, keep: Box<dyn Send>) {
        // Ids repeat after 2³² uses of a slot, so a scope may have taken this outcome for its own.
        if !self.exists(id) {
            return self.0.ops().drop_later(keep);
        }
        let layer = self.0.ops()[id].continuation().map(|it| it.0);
        if layer == Some(Layer::Wait)
            || (layer == Some(Layer::Coll) && !self.0.ops()[id].holds_a_stream())
        {
            self.cancel(id);
        }
        let _ = self.start(|Layers { base, messages, .. }, _| {
            match layer {
                None | Some(Layer::Gpu | Layer::Tag) => messages.orphan(base, id, keep),
                Some(_) => base.ops.notify(id, Notify::Forget(keep)),
            }
            Ok(())
        });
    }

    /// [Orphans](Self::orphan) what a call has started, if that has no buffer of the caller's.
    pub fn forget(&mut self, started: Result<Started>) {
        if let Ok(Started::Pending(id)) = started {
            self.orphan(id, Box::new(()));
        }
    }
}
