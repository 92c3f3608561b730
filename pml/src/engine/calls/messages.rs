//! Sending and receiving.

use byway_btl::{Btl, Convertor, spill};

use super::Core;
use crate::engine::Layers;
use crate::gpu::Fence;
use crate::op::{Awaits, Lent, Loan, Started};
use crate::tag::{Mode, Outgoing, UnexpectedMessage};
use crate::types::{Envelope, Error, OpId, Pattern, Peer, Result, Status};

impl<B: Btl> Core<'_, B> {
    /// Starts a send.
    ///
    /// # Safety
    /// The data must be readable now. If the send is pending, and not [injected](Mode::Inject), the data
    /// must stay so until the send has an outcome.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        envelope: Envelope,
        data: Convertor,
        mode: Mode,
        loan: Loan,
    ) -> Result<Started> {
        // SAFETY: passed on to the caller.
        let data = unsafe { Lent::new(data) };
        if data.convertor().is_on_gpu() {
            return self
                .send_from_gpu(&spill((envelope, data)), (mode, loan))
                .map(Started::Pending);
        }
        match self.try_send((&envelope, &data), (mode, &loan)) {
            Some(started) => Ok(started),
            None => self.send_slowly(&spill((envelope, data)), mode, loan),
        }
    }

    #[inline(never)]
    pub(crate) fn send_from_gpu(
        &mut self,
        &message: &(Envelope, Lent),
        terms: (Mode, Loan),
    ) -> Result<OpId> {
        self.start(|it, _| it.messages.queue_send(&mut it.base, message, terms))
    }

    /// The fast path of [`send`](Self::send), for host memory. If it gives nothing, it has done nothing.
    #[inline(always)]
    pub(crate) fn try_send(&mut self, message: Outgoing, terms: (Mode, &Loan)) -> Option<Started> {
        let (Layers { base, messages, .. }, rails) = (&mut self.0.layers, &mut self.0.rails);
        messages.try_send::<B, false>((base, rails), message, terms)
    }

    #[inline(never)]
    fn send_slowly(
        &mut self,
        (envelope, data): &(Envelope, Lent),
        mode: Mode,
        loan: Loan,
    ) -> Result<Started> {
        self.send_or_queue((envelope, data), (mode, &loan))
    }

    /// What follows [`try_send`](Self::try_send): the fast path of a channel with failover, or the queue.
    #[inline(always)]
    pub(crate) fn send_or_queue(
        &mut self,
        message: Outgoing,
        (mode, loan): (Mode, &Loan),
    ) -> Result<Started> {
        let (Layers { base, messages, .. }, rails) = (&mut self.0.layers, &mut self.0.rails);
        match messages.try_send::<B, true>((base, rails), message, (mode, loan)) {
            Some(started) => Ok(started),
            None => self.queue_send(message, (mode, *loan)).map(Started::Pending),
        }
    }

    #[inline(never)]
    fn queue_send(&mut self, (&envelope, &data): Outgoing, terms: (Mode, Loan)) -> Result<OpId> {
        let (channel, len) = (self.0.layers.base.channels.get(envelope.peer), data.source().len());
        // A sender that never has to wait learns of returned credit only here.
        if channel.is_some_and(|it| it.is_clear_for(len) && !it.has_credit_for(len)) {
            self.0.progress();
        }
        self.start(|it, _| it.messages.queue_send(&mut it.base, (envelope, data), terms))
    }

    /// Records that a send to `peer` was refused, and dropped before anyone had seen why.
    pub fn note_unseen_refusal(&mut self, peer: Peer, why: &Error) {
        // That a guest has left is told by its event.
        if !matches!(why, Error::UnknownPeer(_) | Error::Closed) {
            tracing::warn!("a send that was dropped has failed: {}", self.explain(why));
            self.0.layers.base.channels.note_undelivered(peer, why);
        }
    }

    /// Starts a receive.
    ///
    /// # Safety
    /// The buffer must stay writable, and unread, until the receive has an outcome.
    #[inline(always)]
    pub unsafe fn receive(
        &mut self,
        pattern: Pattern,
        buffer: Convertor,
        loan: Loan,
    ) -> Result<OpId> {
        // SAFETY: passed on to the caller.
        self.receive_and::<false>(pattern, unsafe { Lent::new(buffer) }, loan)
    }

    /// As [`receive`](Self::receive). If it `POLLS`, a receive that must wait polls the quickest rail once.
    #[inline(always)]
    pub(crate) fn receive_and<const POLLS: bool>(
        &mut self,
        pattern: Pattern,
        buffer: Lent,
        loan: Loan,
    ) -> Result<OpId> {
        if buffer.convertor().is_on_gpu() {
            return self.receive_on_gpu(&spill((pattern, buffer, loan)));
        }
        let Layers { base, messages, .. } = &mut self.0.layers;
        if let Some(id) = messages.receive_unexpected(base, pattern, buffer, loan) {
            self.0.catch_up();
            return Ok(id);
        }
        let id = messages.post(base, pattern, buffer, loan)?;
        if POLLS {
            self.end_burst();
            self.0.poll_quickest();
        }
        Ok(id)
    }

    #[inline(never)]
    fn receive_on_gpu(&mut self, &(pattern, buffer, loan): &(Pattern, Lent, Loan)) -> Result<OpId> {
        self.start(|Layers { base, messages, .. }, _| {
            // SAFETY: the buffer is lent.
            let fence = unsafe { Fence::before(buffer.convertor()) }?;
            let id = messages.receive(base, pattern, buffer, loan)?;
            // Even a whole message takes time to upload, and is given back if the receive is abandoned meanwhile.
            if base.ops[id].awaits() == Awaits::Match {
                base.ops[id].set_arrival(pattern.context, 0);
            }
            base.gpus.order(&mut base.ops, id, fence);
            Ok(id)
        })
    }

    /// As [`receive`](Self::receive), for a receive that may be [orphaned](Self::orphan). Its message
    /// then goes to the next that matches.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    #[inline]
    pub unsafe fn receive_returnably(
        &mut self,
        pattern: Pattern,
        buffer: Convertor,
        loan: Loan,
    ) -> Result<OpId> {
        // SAFETY: passed on to the caller.
        let id = unsafe { self.receive(pattern, buffer, loan)? };
        let receive = &mut self.0.ops()[id];
        if receive.awaits() == Awaits::Match {
            receive.set_arrival(pattern.context, 0);
        }
        Ok(id)
    }

    /// Ends a receive with this error, unless a message has matched it.
    pub fn fail_unmatched(&mut self, id: OpId, error: &Error) {
        let Layers { base, messages, .. } = &mut self.0.layers;
        messages.unpost(&mut base.ops, id, error);
        base.gpus.review_fences();
        self.0.do_chores();
    }

    /// The status of the message that a receive with this pattern would take, once there is one. It is
    /// an error if none can come any more.
    pub fn probe(&mut self, pattern: Pattern) -> Option<Result<Status>> {
        let Layers { base, messages, .. } = &mut self.0.layers;
        messages.probe(base, pattern).transpose().or_else(|| self.nothing_yet())
    }

    /// As [`probe`](Self::probe), and takes the message out of matching. It must then be given to
    /// [`receive_claimed`](Self::receive_claimed) or [`discard`](Self::discard).
    pub fn claim(&mut self, pattern: Pattern) -> Option<Result<UnexpectedMessage>> {
        let Layers { base, messages, .. } = &mut self.0.layers;
        messages.claim(base, pattern).transpose().or_else(|| self.nothing_yet())
    }

    /// Starts to receive a message that this endpoint has claimed. If the buffer's GPU refuses, the receive
    /// fails and the message can be matched again.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    pub unsafe fn receive_claimed(
        &mut self,
        message: UnexpectedMessage,
        buffer: Convertor,
        loan: Loan,
    ) -> OpId {
        let Layers { base, messages, .. } = &mut self.0.layers;
        // SAFETY: passed on to the caller.
        let (fence, buffer) = unsafe { (Fence::before(buffer), Lent::new(buffer)) };
        let id = match fence {
            Ok(fence) => {
                let id = messages.receive_claimed(base, message, buffer, loan);
                base.gpus.order(&mut base.ops, id, fence);
                id
            }
            Err(error) => {
                messages.offer(base, message);
                let id = base.ops.start_local(None);
                base.ops.abort(id, error);
                id
            }
        };
        self.0.catch_up();
        id
    }

    /// Gives up a message that this endpoint has claimed. Its sender gets its credit or its buffer
    /// back, as after a truncated receive.
    pub fn discard(&mut self, message: UnexpectedMessage) {
        self.0.layers.messages.discard(&mut self.0.layers.base, message);
        self.0.catch_up();
    }

    /// The next active message that is all here. Its bytes, cut to `limit`, replace those in `bytes`.
    pub fn next_call(&mut self, limit: usize, bytes: &mut Vec<u8>) -> Option<Result<Status>> {
        let call = self.0.layers.messages.next_call(&mut self.0.layers.base, limit, bytes);
        self.0.catch_up();
        let channels = &mut self.0.layers.base.channels;
        call.map(|call| call.map_err(|error| channels.reported(error)))
            .or_else(|| self.nothing_yet())
    }
}
