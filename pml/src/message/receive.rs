//! Receiving: posting, probing, and eager messages as they arrive.

use byway_btl::{Btl, Convertor, spill};

use super::Rendezvous;
use crate::connection::Connection;
use crate::credit::cost;
use crate::engine::{Engine, State};
use crate::error::Violation;
use crate::header::Body;
use crate::request::Awaits;
use crate::{Context, Error, Pattern, Peer, RequestId, Result, Status};

/// A message that no receive has taken yet.
pub struct Arrival {
    pub(super) status: Status,
    /// Of the connection that it came by.
    pub(super) epoch: u32,
    pub(super) content: Content,
}

pub(super) enum Content {
    Eager(Vec<u8>),
    Announced(Rendezvous),
}

impl Arrival {
    /// Who sent it, its tag and its length.
    pub fn status(&self) -> Status {
        self.status
    }
}

/// An eager message of which some fragments are here. They come one after another.
pub enum Assembly {
    /// It matched at once, and this many of its bytes are past.
    Matched(RequestId, usize),
    /// It did not. It is matched again when it is whole.
    Stored(Context, Status, Vec<u8>),
}

fn key(context: Context, status: &Status) -> Pattern {
    context.pattern((status.source, status.tag).into())
}

impl<B: Btl> Engine<B> {
    /// Starts a receive.
    ///
    /// # Safety
    /// The buffer must stay writable, and unread, until the request's outcome is taken.
    #[inline(always)]
    pub unsafe fn receive(&mut self, pattern: Pattern, buffer: Convertor) -> Result<RequestId> {
        if !self.state.unexpected.is_empty()
            && let Some(arrival) = self.take_arrival(spill(pattern))
        {
            // SAFETY: passed on to the caller.
            return Ok(unsafe { self.receive_arrival(arrival, spill(buffer)) });
        }
        self.watch_source(pattern.source)?;
        let (id, request) = self.state.requests.start(pattern.source, buffer);
        request.awaits = Awaits::Match;
        self.state.posted.push(pattern, id);
        Ok(id)
    }

    /// A connection is what reveals a peer's death, so whoever waits for one needs it.
    #[inline(always)]
    fn watch_source(&mut self, source: Peer) -> Result<()> {
        if self.state.peers.connection(source).is_none() && source != Peer::ANY {
            self.connect(source)?;
        }
        Ok(())
    }

    /// The status of the message that a receive with this pattern would take.
    pub fn probe(&mut self, pattern: Pattern) -> Result<Option<Status>> {
        match self.state.unexpected.find(&pattern) {
            Some(node) => Ok(Some(self.state.unexpected.get(node).status)),
            None => self.watch_source(pattern.source).map(|()| None),
        }
    }

    /// Takes that message out of matching, for [`receive_arrival`](Self::receive_arrival).
    pub fn claim(&mut self, pattern: Pattern) -> Result<Option<Arrival>> {
        match self.take_arrival(pattern) {
            None => self.watch_source(pattern.source).map(|()| None),
            claimed => Ok(claimed),
        }
    }

    #[inline(never)]
    pub(super) fn take_arrival(&mut self, pattern: Pattern) -> Option<Arrival> {
        let node = self.state.unexpected.find(&pattern)?;
        let arrival = self.state.unexpected.remove(node);
        if let Content::Announced(rendezvous) = &arrival.content
            && let Some(connection) = self.state.peers.connection(arrival.status.source)
            && connection.epoch == arrival.epoch
        {
            connection.announced.remove(&rendezvous.send);
        }
        Some(arrival)
    }

    /// Starts to receive a message that this engine gave out.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    #[inline(never)]
    pub unsafe fn receive_arrival(&mut self, arrival: Arrival, buffer: Convertor) -> RequestId {
        let Arrival { status, epoch, content } = arrival;
        let State { peers, requests, pool, agenda, abandoned, .. } = &mut self.state;
        let (id, request) = requests.start(status.source, buffer);
        match (content, peers.connection(status.source).filter(|it| it.epoch == epoch)) {
            (Content::Eager(bytes), connection) => {
                requests.deliver(id, status, &bytes);
                pool.recycle(bytes);
                if let Some(connection) = connection {
                    connection.ledger.unstore(status.len);
                    connection.give_back(status.len, agenda);
                } else {
                    *abandoned = abandoned.saturating_sub(cost(status.len));
                }
            }
            (Content::Announced(rendezvous), Some(connection)) => {
                rendezvous.begin(requests, connection, id, status);
                connection.schedule(agenda);
            }
            (Content::Announced(_), None) => {
                *abandoned = abandoned.saturating_sub(cost(0));
                let failure = peers.known(status.source).ok().and_then(|it| it.ending.clone());
                request.fail(failure.map_or(Error::PeerLeft(status.source), |error| *error));
                requests.complete(id);
            }
        }
        if !agenda.is_empty() {
            self.do_chores();
        }
        id
    }
}

impl State {
    /// Accounts for the unexpected messages of a connection that has ended.
    ///
    /// An announcement stays, to fail the receive that would have had it, unless it is a guest's
    /// with no whole message that could take its place.
    pub fn abandon_messages(&mut self, connection: &mut Connection, is_guest: bool) {
        if let Some(Assembly::Stored(_, status, _)) = connection.assembly.take() {
            connection.ledger.unstore(status.len);
        }
        if is_guest && connection.ledger.stored() == 0 {
            connection.announced.drain().for_each(|(_, node)| _ = self.unexpected.remove(node));
        }
        self.abandoned += connection.ledger.stored() + connection.announced.len() * cost(0);
    }

    /// The receive that a new message matches.
    pub(super) fn match_posted(&mut self, context: Context, status: &Status) -> Option<RequestId> {
        self.posted.take(key(context, status))
    }

    pub(super) fn store(&mut self, context: Context, arrival: Arrival) -> crate::matching::Node {
        self.protocols.unexpected += 1;
        self.unexpected.push(key(context, &arrival.status), arrival)
    }

    /// Takes the first fragment of an eager message, which may be all of it.
    pub fn open_eager(
        &mut self,
        connection: &mut Connection,
        context: Context,
        status: Status,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        if connection.assembly.is_some() {
            return Err(Violation("a message inside another"));
        }
        connection.assembly = Some(match self.match_posted(context, &status) {
            Some(id) => {
                let request = &mut self.requests[id];
                request.accept(status);
                request.holds += 1;
                Assembly::Matched(id, 0)
            }
            None => {
                connection.ledger.store(status.len)?;
                Assembly::Stored(context, status, self.pool.copy(&[], status.len))
            }
        });
        self.continue_eager(connection, bytes)
    }

    /// Takes the next bytes of the eager message under way.
    pub fn continue_eager(
        &mut self,
        connection: &mut Connection,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let left = match &mut connection.assembly {
            Some(Assembly::Matched(id, past)) => {
                let request = &mut self.requests[*id];
                // SAFETY: the receive is pending, and a slice stops at the end of its buffer.
                unsafe { request.buffer.slice(*past, bytes.len()).unpack(bytes) };
                *past += bytes.len();
                request.status.len.checked_sub(*past)
            }
            Some(Assembly::Stored(_, status, stored)) => {
                let left = (status.len - stored.len()).checked_sub(bytes.len());
                left.inspect(|_| stored.extend_from_slice(bytes))
            }
            None => None,
        };
        let left = left.ok_or(Violation("more of a message than it has"))?;
        if let Some(request) = connection.unconfirmed.take_if(|_| left == 0) {
            connection.reply(Body::Finished { request }, &mut self.agenda);
        }
        match connection.assembly.take_if(|_| left == 0) {
            None => {}
            Some(Assembly::Matched(id, len)) => {
                self.requests.release(id);
                connection.give_back(len, &mut self.agenda);
            }
            Some(Assembly::Stored(context, status, stored)) => {
                if let Some(id) = self.match_posted(context, &status) {
                    self.requests.deliver(id, status, &stored);
                    self.pool.recycle(stored);
                    connection.ledger.unstore(status.len);
                    connection.give_back(status.len, &mut self.agenda);
                } else {
                    let (epoch, content) = (connection.epoch, Content::Eager(stored));
                    self.store(context, Arrival { status, epoch, content });
                }
            }
        }
        Ok(())
    }
}
