//! Sending: the fast path, and the eager protocol for what misses it.

use byway_btl::{Btl, Convertor, Descriptor, Posted, Sendi, Source, Urgency, spill};

use super::back_pressure::MAX_UNATTENDED;
use crate::connection::Outgoing;
use crate::dispatch::{Blocked, Dispatch, Holder};
use crate::engine::{Engine, State};
use crate::envelope::Until;
use crate::header::{Body, Eager, Label};
use crate::request::{Awaits, Sequel};
use crate::unwind::without_unwinding;
use crate::{Context, Envelope, Error, RequestId, Result};

/// The most that injected sends may keep in copies.
const MAX_COPIED: usize = 64 << 20;

/// Whether the caller waits for a send before it does anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It does, so nothing is held back.
    Blocking,
    /// It does not, so all but the first of a burst may be coalesced.
    NonBlocking,
}

impl<B: Btl> Engine<B> {
    /// Starts a send. There is no request if it is complete already.
    ///
    /// # Safety
    /// If there is a request, the data must stay readable until its outcome is taken.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        envelope: Envelope,
        data: Convertor,
        mode: Mode,
    ) -> Result<Option<RequestId>> {
        // SAFETY: passed on to the caller.
        unsafe { self.start_send::<false, false>(envelope, data, mode) }
    }

    /// Starts a send that keeps no hold on `bytes`, which are copied if they cannot go at once. With
    /// too many such copies about, the error is [`Error::Backlog`].
    #[inline(always)]
    pub fn inject(&mut self, envelope: Envelope, bytes: &[u8]) -> Result<Option<RequestId>> {
        let data = Convertor::contiguous(bytes.as_ptr().cast_mut(), bytes.len());
        // SAFETY: the bytes are borrowed for the call, and a request gets a copy.
        unsafe { self.start_send::<true, false>(envelope, data, Mode::Blocking) }
    }

    /// The fast path is compiled a second time, out of line, for connections that keep copies.
    #[inline(always)]
    unsafe fn start_send<const IS_INJECTED: bool, const IS_KEPT: bool>(
        &mut self,
        envelope: Envelope,
        data: Convertor,
        mode: Mode,
    ) -> Result<Option<RequestId>> {
        let len = data.remaining();
        if let Some(connection) = self.state.peers.connection(envelope.peer)
            && if IS_KEPT {
                connection.can_keep_at_once(len, &mut self.state.store)
            } else {
                len < connection.express
            }
            && connection.allowance.covers(len)
            && envelope.until == Until::Sent
        {
            let may_hold =
                mode == Mode::NonBlocking && std::mem::replace(&mut self.is_bursting, true);
            let urgency = if may_hold { Urgency::Hold } else { Urgency::Now };
            let header =
                Eager::new(connection.prefix(envelope.context), envelope.tag, envelope.data);
            let (header, rail) =
                (header.as_header(envelope.data.is_some()), &mut self.rails[connection.first_rail]);
            // SAFETY: the caller lends the data for at least this call.
            let mut source = unsafe { Source::from_convertor(data) };
            let outcome = rail.btl.sendi(connection.first_link, header, &mut source, urgency);
            if !matches!(outcome, Sendi::Busy) {
                rail.count(header.len(), len);
                connection.mark_sent();
                connection.allowance.spend(len);
                if IS_KEPT && let Some(failover) = &mut connection.failover {
                    let (store, lane) = (&mut self.state.store, connection.first);
                    // SAFETY: the caller lends the data for at least this call.
                    unsafe { failover.copies.keep(store, lane, header, data) };
                }
            }
            match outcome {
                Sendi::Sent => {
                    self.state.protocols.inline += 1;
                    return Ok(None);
                }
                Sendi::Prepared(descriptor) if IS_INJECTED && descriptor.in_place.is_some() => {
                    // SAFETY: the caller lends the data for this call.
                    return unsafe {
                        self.send_copy(spill(envelope), spill(data), Some(descriptor))
                    };
                }
                Sendi::Prepared(descriptor) => {
                    let (envelope, data, descriptor) = spill((envelope, data, descriptor));
                    // SAFETY: passed on to the caller.
                    return Ok(unsafe { self.send_prepared(envelope, data, descriptor, urgency) });
                }
                Sendi::Busy => {}
            }
        }
        if !IS_KEPT {
            // SAFETY: passed on to the caller.
            return unsafe { self.send_slowly::<IS_INJECTED>(spill(envelope), spill(data), mode) };
        }
        if IS_INJECTED {
            // SAFETY: the caller lends the data for this call.
            return unsafe { self.send_copy(envelope, data, None) };
        }
        self.queue_send(envelope, data).map(Some)
    }

    #[inline(never)]
    unsafe fn send_slowly<const IS_INJECTED: bool>(
        &mut self,
        envelope: Envelope,
        data: Convertor,
        mode: Mode,
    ) -> Result<Option<RequestId>> {
        // SAFETY: passed on to the caller.
        unsafe { self.start_send::<IS_INJECTED, true>(envelope, data, mode) }
    }

    /// Sends a copy of contiguous data, by the descriptor that `sendi` made for it if there is one.
    #[inline(never)]
    unsafe fn send_copy(
        &mut self,
        envelope: Envelope,
        data: Convertor,
        descriptor: Option<Descriptor>,
    ) -> Result<Option<RequestId>> {
        if descriptor.is_none() && self.state.copied >= MAX_COPIED {
            return self.admit(envelope.peer).and(Err(Error::Backlog(envelope.peer)));
        }
        let (start, len) = (data.address().expect("it is contiguous"), data.remaining());
        // SAFETY: the caller lends the data for this call.
        let mut copy = self.state.pool.copy(unsafe { std::slice::from_raw_parts(start, len) }, len);
        let data = Convertor::contiguous(copy.as_mut_ptr(), len);
        let started = match descriptor {
            Some(descriptor) => {
                let moved = Descriptor { in_place: Some(copy.as_ptr()), ..descriptor };
                // SAFETY: the request keeps the copy, which stays put, until it retires.
                Ok(unsafe { self.send_prepared(envelope, data, moved, Urgency::Now) })
            }
            None => self.queue_send(envelope, data).map(Some),
        };
        match started {
            Ok(Some(id)) if self.is_pending(id) => {
                self.state.copied += len;
                self.state.requests[id].extras.copy = copy;
                self.mark_unattended(id);
            }
            _ => self.state.pool.recycle(copy),
        }
        started
    }

    /// Sends the descriptor that `sendi` prepared. Only one that is in place can need a request.
    #[inline(never)]
    unsafe fn send_prepared(
        &mut self,
        envelope: Envelope,
        data: Convertor,
        descriptor: Descriptor,
        urgency: Urgency,
    ) -> Option<RequestId> {
        let State { peers, requests, protocols, .. } = &mut self.state;
        let connection = peers.connection(envelope.peer)?;
        protocols.eager += 1;
        let token = Holder::Request(requests.next_index()).token(connection.first);
        let btl = &mut self.rails[connection.first_rail].btl;
        // SAFETY: the descriptor is the BTL's latest. If it is pending, the request holds the data.
        let send = || unsafe { btl.send(connection.first_link, descriptor, token, urgency) };
        if without_unwinding(send) == Posted::Done {
            return None;
        }
        connection.mark_pending(connection.first, token);
        let (id, request) = requests.start_operation(connection, data, Sequel::Send);
        (request.status, request.holds) = (envelope.status(data.remaining()), 1);
        request.context = envelope.context;
        Some(id)
    }

    #[inline(never)]
    fn queue_send(&mut self, envelope: Envelope, data: Convertor) -> Result<RequestId> {
        let (peer, len) = (envelope.peer, data.remaining());
        let connection = self.state.peers.connection(peer);
        // A sender that never has to wait learns of returned credit only here.
        if connection.is_some_and(|it| it.is_clear_for(len) && !it.allowance.covers(len)) {
            self.progress();
        }
        if self.admit(peer)?.unattended >= MAX_UNATTENDED {
            return Err(Error::Backlog(peer));
        }
        let State { peers, requests, agenda, .. } = &mut self.state;
        let connection = peers.connection(peer).ok_or(Error::UnknownPeer(peer))?;
        let (id, request) = requests.start_operation(connection, data, Sequel::Send);
        request.status = envelope.status(len);
        (request.context, request.until) = (envelope.context, envelope.until);
        request.awaits = Awaits::Turn;
        connection.enqueue(Outgoing::Message(id));
        connection.schedule(agenda);
        self.do_chores();
        Ok(id)
    }

    /// Asks for a send or receive to end without effect. It does if nothing has matched it, and
    /// otherwise runs on; either way its outcome tells. An announced send needs the peer's answer.
    pub fn cancel(&mut self, id: RequestId) {
        let State { peers, requests, posted, agenda, .. } = &mut self.state;
        if !requests.is_pending(id) {
            return;
        }
        let request = &mut requests[id];
        match (request.awaits, peers.connection(request.status.source)) {
            (Awaits::Match, _) => posted.remove(id),
            (Awaits::Dropped(dropped), _) => {
                request.extras.order = 0;
                requests.set_heir(dropped, None);
                self.state.put_back(dropped);
            }
            (Awaits::Turn, Some(connection)) => {
                let is_it =
                    |item: &Outgoing| matches!(item, Outgoing::Message(queued) if *queued == id);
                let position = connection.backlog.iter().rposition(is_it);
                connection.backlog.remove(position.expect("a send that awaits its turn is queued"));
            }
            (Awaits::Word, Some(connection)) if request.extras.sequel == Sequel::Send => {
                connection.reply(Body::Withdraw { send: id }, agenda);
                return self.do_chores();
            }
            _ => return,
        }
        let request = &mut self.state.requests[id];
        request.awaits = Awaits::Nothing;
        request.fail(Error::Cancelled);
        self.state.requests.settle(id);
        self.state.activity += 1;
        self.do_chores();
    }
}

impl<B: Btl> Dispatch<'_, B> {
    /// Chooses a queued send's protocol, and sends its first fragment.
    pub fn begin_message(&mut self, id: RequestId) -> Result<(), Blocked> {
        let request = &mut self.state.requests[id];
        let (status, context, index) = (request.status, request.context, self.connection.first);
        let lane = &self.connection.lanes[index];
        let threshold = self.rails.attributes(lane.rail).rendezvous_threshold;
        // Scattered data goes in fragments either way, so a rendezvous has less to offer it.
        let is_short = status.len.div_ceil(request.buffer.address().map_or(2, |_| 1)) <= threshold;
        let (is_synchronous, is_confirmed) =
            (request.until == Until::Matched, request.until == Until::Delivered);
        if !is_short || is_synchronous || !self.connection.allowance.covers(status.len) {
            let is_short_of_credit = is_short && !is_synchronous;
            self.announce(id, !is_short)?;
            tracing::trace!(peer = %status.source, len = status.len, is_short_of_credit, "rendezvous");
            self.state.protocols.rendezvous += 1;
            self.state.protocols.short_of_credit += u64::from(is_short_of_credit);
            return Ok(());
        }

        let first = status.len.min(lane.eager_limit);
        // SAFETY: the request is pending, so its buffer is readable.
        let mut data = unsafe { Source::from_convertor(request.buffer.slice(0, first)) };
        let whole = Eager::new(self.connection.prefix(context), status.tag, status.data);
        let label = Label::of(&status);
        let body =
            if is_confirmed { Body::Confirm { label, send: id } } else { Body::First { label } };
        let opening = self.encode(body, context);
        let header = if first == status.len && !is_confirmed {
            whole.as_header(status.data.is_some())
        } else {
            opening.as_bytes()
        };
        // SAFETY: the request keeps its buffer while it is held.
        let is_inline =
            unsafe { self.send_fragment(index, header, &mut data, Holder::Request(id.index))? };
        self.connection.allowance.spend(status.len);
        let protocols = &mut self.state.protocols;
        *if is_inline && first == status.len {
            &mut protocols.inline
        } else {
            &mut protocols.eager
        } += 1;

        // The rest holds the request, and takes the message's place at the head of the backlog.
        let request = &mut self.state.requests[id];
        request.awaits = if is_confirmed { Awaits::Word } else { Awaits::Nothing };
        request.holds += 1;
        if let Err(rest) = self.continue_message(id, first) {
            self.connection.backlog.push_front(rest);
        }
        Ok(())
    }

    /// Sends an eager message from `offset` on, or gives back what is left of it.
    pub fn continue_message(&mut self, id: RequestId, offset: usize) -> Result<(), Outgoing> {
        let buffer = &mut self.state.requests[id].buffer;
        let len = buffer.remaining();
        // SAFETY: the request is pending, so its buffer is readable.
        let mut data = unsafe { Source::from_convertor(buffer.slice(offset, len)) };
        while !data.is_empty() {
            let header = self.encode(Body::More {}, Context::USER);
            // SAFETY: the request keeps its buffer while it is held.
            let sent = unsafe {
                self.send_fragment(
                    self.connection.first,
                    header.as_bytes(),
                    &mut data,
                    Holder::Request(id.index),
                )
            };
            sent.map_err(|Blocked| Outgoing::Rest(id, len - data.len()))?;
        }
        self.state.requests.release(id);
        Ok(())
    }
}
