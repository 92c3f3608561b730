//! The way out for everything but the fast path: one turn at sending what a connection has queued.
//!
//! The backlog goes first, in order, on the first lane. Transfers follow, on any lane. A turn ends
//! when the lanes are busy or a few megabytes have moved, so that no peer starves another.

use byway_btl::{Btl, Convertor, Posted, Source, Token, Urgency};

use crate::bml::{Lane, Rails};
use crate::connection::{Connection, Farewell, Outgoing};
use crate::engine::State;
use crate::header::{Body, Header};
use crate::transfer::TransferId;
use crate::{Context, RequestId};

const TURN_BYTES: usize = 4 << 20;

/// What keeps a buffer while a BTL uses it.
#[derive(Clone, Copy)]
pub enum Holder {
    /// The request in this slot.
    Request(u32),
    Transfer(TransferId),
}

impl Holder {
    pub fn token(self, lane: usize) -> Token {
        let (is_transfer, index) = match self {
            Self::Request(index) => (0, index),
            Self::Transfer(TransferId(index)) => (1, index),
        };
        Token(u64::from(index) << 32 | (lane as u64) << 1 | is_transfer)
    }

    /// The holder and the lane that made a token.
    pub fn of(Token(token): Token) -> (Self, usize) {
        let index = (token >> 32) as u32;
        let holder =
            if token & 1 == 1 { Self::Transfer(TransferId(index)) } else { Self::Request(index) };
        (holder, (token as u32 >> 1) as usize)
    }
}

/// The lanes are busy, or the turn is over. Nothing was lost, and the step will be tried again.
pub struct Blocked;

pub struct Dispatch<'a, B> {
    pub rails: &'a mut Rails<B>,
    pub state: &'a mut State,
    pub connection: &'a mut Connection,
    /// The bytes that this turn has moved.
    moved: usize,
    /// Whether the backlog has more behind the item at hand.
    urgency: Urgency,
}

impl<'a, B: Btl> Dispatch<'a, B> {
    pub fn new(
        rails: &'a mut Rails<B>,
        state: &'a mut State,
        connection: &'a mut Connection,
    ) -> Self {
        Self { rails, state, connection, moved: 0, urgency: Urgency::Now }
    }

    /// Takes the turn, and says whether the connection needs another.
    pub fn run(mut self) -> bool {
        if !self.connection.is_open() {
            return false;
        }
        if self.recover().is_err() {
            return true;
        }
        match self.connection.farewell {
            Farewell::Heard => return self.answer_goodbye().is_err(),
            Farewell::Said => return false,
            Farewell::None | Farewell::Wanted => {}
        }
        let outcome = self.send_all();
        let asked = self.ask_for_ack();
        let connection = &mut *self.connection;
        if connection.backlog.is_empty()
            && connection.farewell == Farewell::None
            && connection.failover.is_none()
        {
            connection.express = connection.lanes[connection.first].eager_limit + 1;
        }
        outcome.and(asked).is_err()
    }

    fn ask_for_ack(&mut self) -> Result<(), Blocked> {
        if self.connection.tidy_copies(&mut self.state.store)
            && self.connection.farewell != Farewell::Said
        {
            self.send_control(Body::Ask {})?;
            self.connection.failover.iter_mut().for_each(|it| it.copies.mark_asked());
        }
        Ok(())
    }

    /// Holds a fragment back while there is no room for its copy.
    fn check_room(&self, is_ack: bool) -> Result<(), Blocked> {
        let Some(failover) = &self.connection.failover else { return Ok(()) };
        let (copies, store) = (&failover.copies, &self.state.store);
        let has_room = if is_ack { copies.has_room_for_ack(store) } else { copies.has_room(store) };
        has_room.then_some(()).ok_or(Blocked)
    }

    /// Notes that a fragment has left, and copies it if its lane may be lost.
    ///
    /// # Safety
    /// The payload must be readable.
    unsafe fn mark_sent(&mut self, lane: usize, header: &[u8], payload: Convertor) {
        self.connection.mark_sent();
        if let Some(failover) = &mut self.connection.failover {
            // SAFETY: passed on to the caller.
            unsafe { failover.copies.keep(&mut self.state.store, lane, header, payload) };
        }
    }

    fn send_all(&mut self) -> Result<(), Blocked> {
        if self.connection.owes_ack() {
            self.send_control(Body::Ack {})?;
        }
        self.send_backlog()?;
        self.run_transfers()?;
        if self.connection.farewell == Farewell::Wanted && self.connection.operations == 0 {
            self.send_goodbye()?;
            self.connection.farewell = Farewell::Said;
        }
        Ok(())
    }

    pub fn send_backlog(&mut self) -> Result<(), Blocked> {
        let (mut outcome, mut has_held) = (Ok(()), false);
        while let Some(outgoing) = self.connection.backlog.pop_front() {
            has_held |= !self.connection.backlog.is_empty();
            self.urgency = if has_held { Urgency::Hold } else { Urgency::Now };
            if let Err(unsent) = self.send_outgoing(outgoing) {
                self.connection.backlog.push_front(unsent);
                outcome = Err(Blocked);
                break;
            }
        }
        if has_held {
            self.urgency = Urgency::Now;
            self.rails[self.connection.first_rail].btl.push();
        }
        outcome
    }

    /// Sends an item of the backlog, or gives back what is left of it.
    fn send_outgoing(&mut self, outgoing: Outgoing) -> Result<(), Outgoing> {
        let sent = match outgoing {
            Outgoing::Message(id) => self.begin_message(id),
            Outgoing::Rest(id, offset) => return self.continue_message(id, offset),
            Outgoing::Answer(id, rendezvous) => {
                self.answer(id, rendezvous);
                return Ok(());
            }
            Outgoing::Clear { send, receive, offset, len, base, by_put } => {
                let body = Body::Clear { send, receive, offset, len, base };
                self.send_with_segments(body, Context::USER, by_put.then_some(receive))
            }
            Outgoing::Part(whole, offset) => {
                self.ask_for_part(whole, offset);
                return Ok(());
            }
            Outgoing::Fetched { request, offset, bytes } => {
                return self.send_fetched(request, offset, bytes);
            }
            Outgoing::Found(request, key) => self.send_found(request, key),
            Outgoing::Control(body) => self.send_control(body),
        };
        sent.map_err(|Blocked| outgoing)
    }

    /// Counts bytes against the turn.
    pub fn spend(&mut self, len: usize) {
        self.moved += len;
        self.state.activity += 1;
    }

    pub fn is_spent(&self) -> bool {
        self.moved >= TURN_BYTES
    }

    #[inline(always)]
    pub fn encode(&self, body: Body, context: Context) -> Header {
        body.encode(self.connection.prefix(context))
    }

    /// Notes that a BTL has accepted an operation for `holder`.
    pub fn hold(&mut self, posted: Posted, holder: Holder, lane: usize) {
        if posted == Posted::Pending {
            self.connection.mark_pending(lane, holder.token(lane));
            match holder {
                Holder::Request(index) => {
                    let id = self.state.requests.id_at(index);
                    self.state.requests[id].holds += 1;
                }
                Holder::Transfer(id) => self.state.transfers[id.0 as usize].in_flight += 1,
            }
        }
    }

    /// How much of what is `left` the next fragment may take.
    ///
    /// Within a host, the receiver copies one fragment out while we copy the next in, and so ends
    /// about a fragment after us. They therefore shrink towards the end, unless more follows.
    fn fragment_len(&self, lane: &Lane, left: usize) -> usize {
        if self.rails.attributes(lane.rail).is_network || self.urgency == Urgency::Hold {
            return lane.max_fragment;
        }
        (left / 4).next_multiple_of(lane.eager_limit).max(lane.eager_limit).min(lane.max_fragment)
    }

    /// Sends one fragment with as much of `data` as fits, and moves `data` past that. Says whether
    /// the BTL took it with no descriptor.
    ///
    /// # Safety
    /// `holder` must keep the data readable for as long as it is held.
    pub unsafe fn send_fragment(
        &mut self,
        lane: usize,
        header: &[u8],
        data: &mut Source,
        holder: Holder,
    ) -> Result<bool, Blocked> {
        self.check_room(false)?;
        let (route, mut whole) = (&self.connection.lanes[lane], data.convertor());
        let most = self.fragment_len(route, whole.remaining());
        // SAFETY: the caller keeps the data, and `hold` makes the holder outlast a pending send.
        let (sent, len) = unsafe {
            let mut part = Source::from_convertor(whole.slice(0, most));
            let (rail, offered) = (&mut self.rails[route.rail], part.len());
            let sent = rail.send(route, header, &mut part, holder.token(lane), self.urgency);
            (sent, offered - part.len())
        };
        let (posted, is_inline) = sent.ok_or(Blocked)?;
        self.hold(posted, holder, lane);
        if let Holder::Transfer(_) = holder {
            self.connection.sequence.mark_quiet();
        }
        // SAFETY: both are parts of the caller's data.
        unsafe {
            self.mark_sent(lane, header, whole.slice(0, len));
            *data = Source::from_convertor(whole.slice(len, usize::MAX));
        }
        self.spend(len);
        Ok(is_inline)
    }

    /// Sends a header alone, on the first lane.
    pub fn send_control(&mut self, body: Body) -> Result<(), Blocked> {
        self.send_with(body, Context::USER, &[])
    }

    /// Sends a header on the first lane, with the segments of a request's buffer as its payload.
    pub fn send_with_segments(
        &mut self,
        body: Body,
        context: Context,
        request: Option<RequestId>,
    ) -> Result<(), Blocked> {
        let mut segments = Vec::new();
        if let Some(grant) = request
            .map(|id| &self.state.requests[id].extras.grant)
            .filter(|grant| !grant.is_empty())
        {
            segments = self.state.pool.copy(&[], byway_btl::MIN_EAGER_LIMIT);
            grant.write_segments(self.rails, &mut segments);
        }
        let sent = self.send_with(body, context, &segments);
        self.state.pool.recycle(segments);
        sent
    }

    /// Sends a header on the first lane, with a copy of a short payload.
    pub fn send_with(
        &mut self,
        body: Body,
        context: Context,
        payload: &[u8],
    ) -> Result<(), Blocked> {
        self.check_room(matches!(body, Body::Ack {} | Body::Ask {} | Body::Goodbye {}))?;
        let (header, link) = (self.encode(body, context), self.connection.first_link);
        let rail = &mut self.rails[self.connection.first_rail];
        rail.send_copy(link, header.as_bytes(), payload, self.urgency).ok_or(Blocked)?;
        let payload = Source::from(payload).convertor();
        self.connection.sequence.mark_quiet();
        // SAFETY: the payload is borrowed.
        unsafe { self.mark_sent(self.connection.first, header.as_bytes(), payload) };
        self.spend(0);
        Ok(())
    }
}
