//! Sending: the fast path, and a send's life when it misses that.

use byway_btl::{Btl, Convertor, Descriptor, Sendi, Urgency, spill};

use super::back_pressure::MAX_UNATTENDED;
use super::line::Lined;
use super::{Messages, Task};
use crate::channel::{Base, Blocked, Held, Outlet, Rails};
use crate::gpu::Fence;
use crate::mem::MemoryHandle;
use crate::op::{Awaits, Lent, Loan, Ops, Started};
use crate::types::{Context, Envelope, Error, OpId, Peer, Result, Until, Violation};
use crate::unwind::without_unwinding;
use crate::wire::{Body, Label};

/// The most that injected sends, and short ones from a GPU, may keep in copies.
pub(super) const MAX_COPIED: usize = 64 << 20;

/// What the caller of a send does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It waits for the send, so nothing is held back.
    Blocking,
    /// It may start more, so all but the first of a burst may be coalesced.
    NonBlocking,
    /// It reuses the data at once. The data is copied if it cannot go now. With too many such
    /// copies about, the error is [`Error::Backlog`].
    Inject,
}

/// A message on the fast path. Its parts are borrowed so that they take no registers until needed.
pub type Outgoing<'a> = (&'a Envelope, &'a Lent);

/// How far a send has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// It waits for a GPU, or behind a send that does.
    Lined,
    /// It waits for its turn in the channel's queue.
    Queued,
    /// It is eager, and this many of its bytes have left.
    Eager(usize),
    /// Its RTS has left.
    Offered,
    /// A receive has matched it, and wants this many bytes.
    Matched(usize),
    /// Likewise, and this receive waits for our keys, which wait for their turn.
    Asked(usize, OpId),
    /// Its buffer has been recalled. The peer is told once its transfers have ended.
    Recalled,
    /// The peer has been told so.
    Withdrawn,
    Over,
}

pub(super) struct Send {
    pub context: Context,
    pub until: Until,
    pub stage: Stage,
    /// The registrations from which the peer may get.
    pub handle: MemoryHandle,
    /// The peer has been asked whether the send can be cancelled.
    pub is_cancelled: bool,
    /// What it has added to its peer's `unattended`, and to the bytes that are copied.
    pub unattended: usize,
    pub copied: usize,
    /// Only a send that has been in line has any.
    pub lined: Option<Box<Lined>>,
}

impl Messages {
    /// Sends a message at once if nothing must go before it, and the BTL can take it.
    #[inline(always)]
    pub fn try_send<B: Btl, const KEEPS_COPY: bool>(
        &mut self,
        (base, rails): (&mut Base, &mut Rails<B>),
        (envelope, data): Outgoing,
        (mode, loan): (Mode, &Loan),
    ) -> Option<Started> {
        match base.channels.send_eager::<B, KEEPS_COPY>(
            rails,
            envelope,
            data,
            mode == Mode::NonBlocking,
        ) {
            (Sendi::Sent, _) => {
                base.counters.inline += 1;
                Some(Started::Done)
            }
            (Sendi::Prepared(descriptor), urgency) => {
                let loan = if mode == Mode::Inject { Loan::Recallable } else { *loan };
                let (message, descriptor) = spill(((*envelope, *data), descriptor));
                Some(self.send_prepared((base, rails), message, (descriptor, urgency), loan))
            }
            (Sendi::Busy, _) => None,
        }
    }

    /// Sends the descriptor that `sendi` prepared. Only one that is in place needs an operation.
    #[inline(never)]
    fn send_prepared<B: Btl>(
        &mut self,
        (base, rails): (&mut Base, &mut Rails<B>),
        (envelope, data): (Envelope, Lent),
        prepared: (Descriptor, Urgency),
        loan: Loan,
    ) -> Started {
        base.counters.eager += 1;
        let mut outlet = base.outlet(rails, envelope.peer).expect("it has just taken a fragment");
        // SAFETY: the descriptor is the BTL's latest. If it is left pending, the send holds the data.
        let post = || unsafe { outlet.post_prepared(prepared, loan == Loan::Recallable) };
        let Some(lane) = without_unwinding(post) else { return Started::Done };
        let id = self.start_send(base, (envelope, data, loan), Stage::Over);
        let held = Held::Buffer(base.ops.hold(id));
        base.channels.get(envelope.peer).expect("it is open").hold(lane, held);
        Started::Pending(id)
    }

    fn start_send(
        &mut self,
        base: &mut Base,
        (envelope, data, loan): (Envelope, Lent, Loan),
        stage: Stage,
    ) -> OpId {
        let (Envelope { peer, context, until, .. }, data) = (envelope, data.convertor());
        let (handle, is_cancelled, unattended, copied, lined) = Default::default();
        let send = Send { context, until, stage, handle, is_cancelled, unattended, copied, lined };
        let id = base.start((peer, data, loan), self.add_task(Task::Send(send)));
        base.ops[id].set_status(envelope.status(data.remaining()));
        id
    }

    /// Sends a message at once if it can, and otherwise queues it.
    #[inline(always)]
    pub fn send<B: Btl>(
        &mut self,
        (base, rails): (&mut Base, &mut Rails<B>),
        message: Outgoing,
        terms: (Mode, &Loan),
    ) -> Result<Started> {
        match self.try_send::<B, false>((base, rails), message, terms) {
            Some(started) => Ok(started),
            None => self.send_slowly((base, rails), &spill((*message.0, *message.1)), terms),
        }
    }

    #[inline(never)]
    fn send_slowly<B: Btl>(
        &mut self,
        (base, rails): (&mut Base, &mut Rails<B>),
        message: &(Envelope, Lent),
        (mode, loan): (Mode, &Loan),
    ) -> Result<Started> {
        match self.try_send::<B, true>((base, rails), (&message.0, &message.1), (mode, loan)) {
            Some(started) => Ok(started),
            None => self.queue_send(base, *message, (mode, *loan)).map(Started::Pending),
        }
    }

    /// Puts a send in its channel's queue.
    pub fn queue_send(
        &mut self,
        base: &mut Base,
        (envelope, data): (Envelope, Lent),
        (mode, loan): (Mode, Loan),
    ) -> Result<OpId> {
        base.channels.admit(envelope.peer)?;
        self.queue_admitted(base, (envelope, data), (mode, loan))
    }

    /// Sends a message that nobody waits for, as the end of an operation that its channel has admitted. So a
    /// goodbye that was waiting for that operation waits for this too.
    pub fn send_and_forget(
        &mut self,
        base: &mut Base,
        envelope: Envelope,
        mut bytes: Vec<u8>,
    ) -> Result<()> {
        // SAFETY: the send keeps the vector, whose bytes stay put.
        let data = unsafe { Lent::new(Convertor::contiguous(bytes.as_mut_ptr(), bytes.len())) };
        let id = self.queue_admitted(base, (envelope, data), (Mode::Blocking, Loan::Firm))?;
        self.orphan(base, id, Box::new(bytes));
        Ok(())
    }

    fn queue_admitted(
        &mut self,
        base: &mut Base,
        (envelope, data): (Envelope, Lent),
        (mode, loan): (Mode, Loan),
    ) -> Result<OpId> {
        let (peer, len) = (envelope.peer, data.source().len());
        if self.partners.of(peer).unattended >= MAX_UNATTENDED
            || (mode == Mode::Inject && self.copied >= MAX_COPIED)
        {
            return Err(Error::Backlog(peer));
        }
        let fence = match envelope.context {
            // The call has waited for the work that came before it, and must not wait for what came since.
            Context::COLLECTIVE => None,
            // SAFETY: the data is lent.
            _ => unsafe { Fence::before(data.convertor()) }?,
        };
        let must_wait = data.convertor().is_on_gpu() || !self.partners.of(peer).line.is_empty();
        if data.convertor().is_on_gpu() && mode == Mode::Inject {
            return Err(Error::Misuse("GPU memory cannot be injected"));
        }
        let id = self.start_send(base, (envelope, data, loan), Stage::Queued);
        // SAFETY: nothing has been given the data yet.
        if mode == Mode::Inject && !unsafe { self.copy_send(base, id) } {
            base.ops
                .abort(id, Error::System(format!("there is no memory to copy {len} bytes").into()));
        } else if must_wait {
            self.join_line(base, id, fence);
        } else {
            base.channels.post_operation(peer, base.ops.hold(id));
        }
        Ok(id)
    }

    /// Has a send run on from a copy of its data, unless there is no memory for that.
    ///
    /// # Safety
    /// No BTL and no peer may have been given the address of the data.
    pub(super) unsafe fn copy_send(&mut self, base: &mut Base, id: OpId) -> bool {
        let len = base.ops[id].status().len;
        // SAFETY: the send is pending, so its buffer is there. The caller vouches for the rest.
        let is_copied = unsafe { base.ops[id].copy_buffer(len, len) };
        if let Some(send) = self.send_of(&base.ops, id).filter(|_| is_copied) {
            send.copied += len;
            self.copied += len;
            self.mark_unattended(base, id);
        }
        is_copied
    }

    pub(super) fn send_of(&mut self, ops: &Ops, id: OpId) -> Option<&mut Send> {
        if let Task::Send(send) = self.task(ops, id)? { Some(send) } else { None }
    }

    /// A send that its receiver has named.
    pub(super) fn send_named_by(
        &mut self,
        ops: &mut Ops,
        peer: Peer,
        id: OpId,
    ) -> Result<&mut Send, Violation> {
        ops.named_by(peer, id)?;
        self.send_of(ops, id).ok_or(Violation("an answer to no question"))
    }

    /// Sends what a send has waited for its turn to send.
    pub fn transmit<B: Btl>(&mut self, outlet: &mut Outlet<B>, id: OpId) -> Result<(), Blocked> {
        let send = self.send_of(outlet.ops, id).expect("only sends are queued");
        if send.stage == Stage::Queued {
            send.begin(outlet, id)?;
        }
        if let Stage::Asked(total, receive) = send.stage {
            send.send_keys(outlet, id, (receive, total))?;
        }
        while let Stage::Eager(sent) = send.stage
            && sent < outlet.ops[id].status().len
        {
            send.stage = Stage::Eager(sent + outlet.continue_message(id, sent)?);
        }
        Ok(())
    }

    /// Takes the peer's last word on a send: its FIN, or its agreement to a withdrawal.
    pub(super) fn hear_fin(
        &mut self,
        base: &mut Base,
        peer: Peer,
        id: OpId,
        is_withdrawn: bool,
    ) -> Result<(), Violation> {
        let send = self.send_named_by(&mut base.ops, peer, id)?;
        let is_unsent =
            matches!(send.stage, Stage::Eager(sent) if sent < base.ops[id].status().len);
        if is_unsent || (base.ops[id].awaits() != Awaits::Reply && send.stage != Stage::Recalled) {
            return Err(Violation("an answer to no question"));
        }
        send.stage = Stage::Over;
        if is_withdrawn {
            base.ops[id].fail(Error::Cancelled);
        }
        base.ops.stop_waiting(id);
        Ok(())
    }

    pub(super) fn resume_send<B: Btl>(
        &mut self,
        base: &mut Base,
        rails: &mut Rails<B>,
        id: OpId,
        index: usize,
    ) {
        let (peer, is_severed) = (base.ops[id].peer(), base.ops[id].is_severed());
        if let (Task::Send(Send { stage: stage @ Stage::Recalled, .. }), false) =
            (&mut self.tasks[index], is_severed)
        {
            *stage = Stage::Withdrawn;
            base.ops[id].expect(Awaits::Reply);
            return base.channels.post(peer, Body::Withdraw { send: id, is_final: 1 });
        }
        if let Task::Send(Send { stage: Stage::Lined, .. }) = self.tasks[index]
            && !base.ops[id].is_given_up()
        {
            return self.resume_lined(base, rails, id);
        }
        let Task::Send(send) = self.tasks.remove(index) else { unreachable!("it is a send") };
        base.revoke(rails, send.handle);
        self.copied -= send.copied;
        base.finish(id);
        if send.unattended > 0 && !is_severed {
            self.relieve(base, peer, send.unattended);
        }
        if send.stage == Stage::Lined && !is_severed {
            self.advance_line(base, peer);
        }
    }
}

impl Send {
    /// Chooses the protocol, and sends the first fragment.
    fn begin<B: Btl>(&mut self, outlet: &mut Outlet<B>, id: OpId) -> Result<(), Blocked> {
        let (status, lane) = (outlet.ops[id].status(), outlet.channel.first_lane());
        let buffer = outlet.ops[id].buffer();
        let threshold = outlet.rails.attributes(lane.rail()).rendezvous_threshold;
        // Scattered data goes in fragments either way, so a rendezvous has less to offer it.
        let is_short = status.len.div_ceil(buffer.address().map_or(2, |_| 1)) <= threshold
            && !buffer.is_on_gpu();
        if !is_short || self.until == Until::Matched || !outlet.channel.has_credit_for(status.len) {
            let is_short_of_credit = is_short && self.until != Until::Matched;
            self.send_rts(outlet, id, !is_short)?;
            tracing::trace!(peer = %outlet.channel.who(), len = status.len, is_short_of_credit, "rendezvous");
            outlet.counters.rendezvous += 1;
            outlet.counters.short_of_credit += u64::from(is_short_of_credit);
            return Ok(());
        }
        let label = Label::of(&status);
        let body = match self.until {
            Until::Delivered => Some(Body::Confirm { label, send: id }),
            _ => (status.len > lane.eager_limit()).then_some(Body::First { label }),
        };
        let (sent, is_inline) = outlet.open_message(id, self.context, body)?;
        let counters = &mut *outlet.counters;
        *if is_inline && sent == status.len {
            &mut counters.inline
        } else {
            &mut counters.eager
        } += 1;
        if self.until == Until::Delivered {
            outlet.ops[id].expect(Awaits::Reply);
        }
        self.stage = Stage::Eager(sent);
        Ok(())
    }
}
