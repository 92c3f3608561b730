//! The way in: the sink that every BTL polls into.
//!
//! A whole message that is next in sequence goes straight from the BTL's memory to its receive.
//! Anything else is put in order and then handed to the protocol that it belongs to. Whatever a
//! header names is checked first, and a header that fails costs the peer its connection.

use byway_btl::{Appetite, Batch, Error, Link, PeerIndex, Sink, Token};
use zerocopy::FromBytes;

use crate::bml::{Early, RailIndex, Turn};
use crate::connection::{Connection, Outgoing};
use crate::dispatch::Holder;
use crate::engine::{Incident, State};
use crate::error::Violation;
use crate::header::{Body, Eager, Prefix};
use crate::matching::Posted;
use crate::request::{Awaits, Requests};
use crate::{Context, LockKind, RequestId, Status};

const GARBLED: Violation = Violation("a header that makes no sense");
/// Well above what our own operations and the answers to a peer's can queue together.
const MAX_BACKLOG: usize = 4 * crate::MAX_OUTSTANDING;

pub struct Inbound<'a> {
    pub state: &'a mut State,
    /// The rail that is being polled.
    pub rail: RailIndex,
}

/// A fragment's payload.
#[derive(Clone, Copy)]
enum Payload<'a> {
    Here(&'a [u8]),
    /// This many bytes, which the BTL has already put where they belong.
    Landed(usize),
}

impl Inbound<'_> {
    /// Does `work` on a connection, and notes a violation.
    fn with_connection(
        &mut self,
        peer: PeerIndex,
        work: impl FnOnce(&mut State, &mut Connection) -> Result<(), Violation>,
    ) {
        let Some(mut connection) = self.state.peers.take(peer) else { return };
        if let Err(violation) = work(self.state, &mut connection) {
            self.state.incidents.push(Incident::Violation(connection.peer, violation));
            connection.sequence.halt();
        }
        if connection.tidy_copies(&mut self.state.store)
            || connection.owes_ack()
            || connection.is_over()
        {
            connection.schedule(&mut self.state.agenda);
        }
        self.state.activity += 1;
        self.state.peers.put(connection);
    }

    #[inline(never)]
    fn take_in(&mut self, peer: PeerIndex, header: &[u8], payload: Payload) {
        self.with_connection(peer, |state, connection| {
            state.order(connection, header, payload)?;
            if connection.backlog.len() > MAX_BACKLOG {
                return Err(Violation("question after question, and reads no answer"));
            }
            Ok(())
        });
    }

    fn link_changed(&mut self, peer: PeerIndex, link: Link, error: Option<Error>) {
        if let Some(connection) = self.state.peers.connection_at(peer) {
            let incident = Incident::Link(connection.peer, self.rail, link, error);
            self.state.incidents.push(incident);
        }
    }
}

/// Delivers a fragment if it is a whole message, due, and awaited.
#[inline(always)]
fn deliver_at_once(
    connection: &mut Connection,
    posted: &mut Posted,
    requests: &mut Requests,
    header: &[u8],
    payload: &[u8],
) -> Option<Appetite> {
    let ((prefix, tag, data), source) = (Eager::parse(header)?, connection.peer);
    connection.sequence.is_simply_next(prefix.sequence).then_some(())?;
    let id = posted.take(Context(prefix.context).pattern((source, tag).into()))?;
    connection.mark_received(&prefix);
    connection.ledger.release(payload.len());
    requests.deliver(id, Status { source, tag, len: payload.len(), data }, payload);
    Some(if posted.is_empty() { Appetite::Sated } else { Appetite::More })
}

/// As a function of its own, this loop has all the registers, and knows that its parts lie apart.
#[inline(never)]
fn deliver_batch(
    connection: &mut Connection,
    posted: &mut Posted,
    requests: &mut Requests,
    batch: &mut impl Batch,
) -> Appetite {
    batch.offer(
        #[inline(always)]
        |header, payload| deliver_at_once(connection, posted, requests, header, payload),
    )
}

// SAFETY: `landing` puts a hold on the request that owns the memory, which only `landed` or a
// disconnection takes away.
unsafe impl Sink for Inbound<'_> {
    #[inline(always)]
    fn fragment(&mut self, peer: PeerIndex, header: &[u8], payload: &[u8]) -> Appetite {
        let State { peers, posted, requests, agenda, activity, .. } = &mut *self.state;
        if let Some(connection) = peers.connection_at(peer)
            && let Some(appetite) = deliver_at_once(connection, posted, requests, header, payload)
        {
            connection.tell_of_credit(agenda);
            *activity += 1;
            return appetite;
        }
        self.take_in(peer, header, Payload::Here(payload));
        Appetite::More
    }

    #[inline(always)]
    fn skim(&mut self, peer: PeerIndex, batch: &mut impl Batch) -> Appetite {
        let State { peers, posted, requests, agenda, activity, .. } = &mut *self.state;
        let Some(connection) = peers.connection_at(peer) else { return Appetite::More };
        let due = connection.sequence.expected;
        let appetite = deliver_batch(connection, posted, requests, batch);
        connection.tell_of_credit(agenda);
        *activity += u64::from(connection.sequence.expected != due);
        appetite
    }

    fn landing(&mut self, peer: PeerIndex, header: &[u8], len: usize) -> Option<*mut u8> {
        let (prefix, Body::Data { request, offset }) = Body::decode(header)? else { return None };
        let connection = self.state.peers.connection_at(peer)?;
        connection.sequence.turn_of(prefix.sequence, false).ok().filter(|&it| it != Turn::Past)?;
        let source = connection.peer;
        let address = self.state.destination(source, request, offset, len).ok()?.address()?;
        self.state.peers.connection_at(peer)?.landings.push((self.rail, request));
        self.state.requests[request].holds += 1;
        Some(address)
    }

    fn landed(&mut self, peer: PeerIndex, header: &[u8], len: usize) {
        if let Some((_, Body::Data { request, .. })) = Body::decode(header)
            && let Some(Connection { landings, .. }) = self.state.peers.connection_at(peer)
            && let Some(position) = landings.iter().position(|&it| it == (self.rail, request))
        {
            landings.swap_remove(position);
        }
        self.take_in(peer, header, Payload::Landed(len));
    }

    fn completed(&mut self, peer: PeerIndex, token: Token, value: u64) {
        self.with_connection(peer, |state, connection| {
            connection.failover.iter_mut().for_each(|failover| failover.completed(token));
            state.complete_operation(connection, token, value);
            Ok(())
        });
    }

    fn link_up(&mut self, peer: PeerIndex, link: Link) {
        self.link_changed(peer, link, None);
    }

    fn link_down(&mut self, peer: PeerIndex, link: Link, error: Error) {
        self.link_changed(peer, link, Some(error));
    }
}

impl State {
    /// Notes that a lane is done with an operation.
    pub fn complete_operation(&mut self, connection: &mut Connection, token: Token, value: u64) {
        let (holder, lane) = Holder::of(token);
        connection.lanes[lane].in_flight -= 1;
        match holder {
            Holder::Request(index) => self.requests.release(self.requests.id_at(index)),
            Holder::Transfer(id) => self.transfer_advanced(connection, id, value),
        }
        if connection.is_over() {
            connection.schedule(&mut self.agenda);
        }
    }

    /// Acts on a fragment and on those that waited for it, or keeps it for its turn.
    fn order(
        &mut self,
        connection: &mut Connection,
        header: &[u8],
        payload: Payload,
    ) -> Result<(), Violation> {
        let (prefix, _) = Prefix::read_from_prefix(header).map_err(|_| GARBLED)?;
        let has_one_lane = connection.is_open() && connection.failover.is_none();
        if !has_one_lane && let Some((_, Body::Epochs { epochs })) = Body::decode(header) {
            self.hear_epochs(connection, prefix, epochs);
            return Ok(());
        }
        let turn = connection.sequence.turn_of(prefix.sequence, has_one_lane)?;
        if turn == Turn::Past {
            self.protocols.duplicates += 1;
            let may_repeat = connection.has_lost_a_lane() && matches!(payload, Payload::Here(_));
            return may_repeat.then_some(()).ok_or(Violation("the same fragment twice"));
        }
        if turn == Turn::Later {
            self.protocols.reordered += 1;
            let early = match (Body::decode(header), payload) {
                (Some((_, body)), _) if body.is_placed() => {
                    self.act(connection, prefix, body, payload)?;
                    Early::Done(prefix)
                }
                (_, Payload::Here(bytes)) => {
                    Early::Kept { header: header.into(), payload: bytes.into() }
                }
                (_, Payload::Landed(_)) => return Err(GARBLED),
            };
            return connection.sequence.keep(prefix.sequence, early);
        }
        self.act_in_turn(connection, header, payload)?;
        while let Some(early) = connection.sequence.take_due() {
            match early {
                Early::Done(prefix) => connection.mark_received(&prefix),
                Early::Kept { header, payload } => {
                    self.act_in_turn(connection, &header, Payload::Here(&payload))?;
                }
            }
        }
        Ok(())
    }

    fn act_in_turn(
        &mut self,
        connection: &mut Connection,
        header: &[u8],
        payload: Payload,
    ) -> Result<(), Violation> {
        if let (Some((prefix, tag, data)), Payload::Here(bytes)) = (Eager::parse(header), payload) {
            connection.mark_received(&prefix);
            let status = Status { source: connection.peer, tag, len: bytes.len(), data };
            return self.open_eager(connection, Context(prefix.context), status, bytes);
        }
        let (prefix, body) = Body::decode(header).ok_or(GARBLED)?;
        connection.mark_received(&prefix);
        self.act(connection, prefix, body, payload)
    }

    fn act(
        &mut self,
        connection: &mut Connection,
        prefix: Prefix,
        body: Body,
        payload: Payload,
    ) -> Result<(), Violation> {
        let peer = connection.peer;
        let bytes = match (payload, body) {
            (Payload::Here(bytes), _) => bytes,
            (Payload::Landed(len), Body::Data { request, .. }) => {
                self.requests[request].count_bytes(len)?;
                self.requests.release(request);
                return Ok(());
            }
            (Payload::Landed(_), _) => return Err(GARBLED),
        };
        match body {
            Body::First { label } => {
                self.open_eager(connection, Context(prefix.context), label.status(peer), bytes)
            }
            Body::Confirm { label, send } => {
                connection.unconfirmed = Some(send);
                self.open_eager(connection, Context(prefix.context), label.status(peer), bytes)
            }
            Body::More {} => self.continue_eager(connection, bytes),
            Body::Announce { label, send, reach } => {
                let status = label.status(peer);
                self.announced(
                    connection,
                    Context(prefix.context),
                    status,
                    (send, reach.into()),
                    bytes,
                )
            }
            Body::Clear { send, receive, offset, len, base } => self.cleared(
                connection,
                send,
                (receive, base),
                offset..offset.saturating_add(len),
                bytes,
            ),
            Body::Data { request, offset } | Body::Fetched { request, offset } => {
                if let Body::Fetched { .. } = body {
                    connection.fetching = connection.fetching.saturating_sub(bytes.len());
                }
                let mut destination = self.destination(peer, request, offset, bytes.len())?;
                // SAFETY: the request is pending, so its buffer is ours to write.
                unsafe { destination.unpack(bytes) };
                self.count_bytes(connection, request, bytes.len())
            }
            Body::Written { request, len } => self.count_bytes(connection, request, len),
            Body::Finished { request } => self.hear_word(connection, request, None),
            Body::Withdraw { send } => {
                self.withdrawn(connection, send);
                Ok(())
            }
            Body::Withdrawn { send } => {
                self.hear_word(connection, send, Some(crate::Error::Cancelled))
            }
            Body::Ack {} => Ok(()),
            Body::Ask {} => {
                connection.sequence.make_overdue();
                Ok(())
            }
            Body::Epochs { .. } => Err(Violation("word that its only link is lost")),
            Body::Goodbye {} => {
                self.hear_goodbye(connection);
                Ok(())
            }
            Body::Attach { request, key, digest } => {
                let is_granted = self.windows.admit(peer, key, Some(digest)).into();
                connection.reply(Body::Attached { request, is_granted }, &mut self.agenda);
                Ok(())
            }
            Body::Attached { request, is_granted } => {
                self.attached(connection, request, is_granted != 0)
            }
            Body::Find { request, key } => {
                let key = self.windows.admit(peer, key, None).then_some(key);
                connection.enqueue(Outgoing::Found(request, key));
                connection.schedule(&mut self.agenda);
                Ok(())
            }
            Body::Found { request } => self.found(connection, request, bytes),
            Body::Detach { key } => self.detached(peer, key),
            Body::Revoke { key } => {
                self.revoked(connection, key);
                Ok(())
            }
            Body::Put { site, position } => self.windows.apply_put(peer, (site, position), bytes),
            Body::Get { site, position, len, request } => {
                self.serve_get(connection, (site, position), (len, request))
            }
            Body::Accumulate { site, position, reduction, reply, is_fetching } => {
                let reply = (is_fetching != 0).then_some(reply);
                self.apply_accumulate(connection, (site, position), (reduction, reply), bytes)
            }
            Body::Lock { key, request, is_exclusive } => {
                let kind = if is_exclusive != 0 { LockKind::Exclusive } else { LockKind::Shared };
                self.lock_requested(peer, key, request, kind)
            }
            Body::Unlock { key, request } => {
                self.unlock_requested(peer, key, request);
                Ok(())
            }
            Body::Flush { request } => {
                self.answer_flush(connection, request);
                Ok(())
            }
        }
    }

    /// Where `len` bytes that a peer sends for a request belong.
    fn destination(
        &mut self,
        peer: crate::Peer,
        id: RequestId,
        offset: usize,
        len: usize,
    ) -> Result<byway_btl::Convertor, Violation> {
        let request = self.requests.named_by(peer, id)?;
        let fits = offset.checked_add(len).is_some_and(|end| end <= request.buffer.remaining());
        match request.awaits {
            Awaits::Bytes(left) if fits && len <= left => {
                // SAFETY: the request is pending, so its description is alive.
                Ok(unsafe { request.buffer.slice(offset, len) })
            }
            _ => Err(Violation("data that was not asked for")),
        }
    }

    fn count_bytes(
        &mut self,
        connection: &Connection,
        id: RequestId,
        len: usize,
    ) -> Result<(), Violation> {
        self.requests.named_by(connection.peer, id)?.count_bytes(len)?;
        self.requests.settle(id);
        Ok(())
    }

    /// Ends a request that awaited the peer's word.
    pub fn hear_word(
        &mut self,
        connection: &Connection,
        id: RequestId,
        failure: Option<crate::Error>,
    ) -> Result<(), Violation> {
        let request = self.requests.named_by(connection.peer, id)?;
        if request.awaits != Awaits::Word {
            return Err(Violation("an answer to no question"));
        }
        request.awaits = Awaits::Nothing;
        failure.into_iter().for_each(|error| request.fail(error));
        self.requests.settle(id);
        Ok(())
    }
}
