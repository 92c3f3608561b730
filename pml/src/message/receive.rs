//! Receiving: posting, probing, and eager messages as they arrive.

use byway_btl::{Btl, Convertor, spill};

use super::Rendezvous;
use crate::connection::Connection;

use crate::engine::{Engine, State};
use crate::error::Violation;
use crate::header::Body;
use crate::matching::Node;
use crate::request::Awaits;
use crate::{Context, Error, Pattern, Peer, RequestId, Result, Status};

/// A message that no receive has taken yet.
pub struct Arrival {
    pub(super) status: Status,
    pub(super) context: Context,
    /// Its number in order of arrival.
    pub(super) order: u64,
    /// Of the connection that it came by.
    pub(super) epoch: u32,
    pub(super) content: Content,
}

pub(super) enum Content {
    Eager(Vec<u8>),
    Announced(Rendezvous),
    /// This receive matched it, and was then dropped.
    Returned(RequestId),
}

impl Arrival {
    /// Who sent it, its tag and its length.
    pub fn status(&self) -> Status {
        self.status
    }

    /// What it is filed under, if its context counts as this one.
    pub(super) fn key(&self, context: Context) -> Pattern {
        key(context, &self.status)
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
    ) -> Result<RequestId> {
        // SAFETY: passed on to the caller.
        let id = unsafe { self.receive(pattern, buffer)? };
        if self.state.requests[id].awaits == Awaits::Match {
            self.state.requests.make_returnable(id, pattern.context, None);
        }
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
        Some(self.state.remove_arrival(node))
    }

    /// Starts to receive a message that this engine gave out.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    #[inline(never)]
    pub unsafe fn receive_arrival(&mut self, arrival: Arrival, buffer: Convertor) -> RequestId {
        let (id, _) = self.state.requests.start(arrival.status.source, buffer);
        self.state.bind(id, arrival);
        if !self.state.agenda.is_empty() {
            self.do_chores();
        }
        id
    }

    /// Gives up a message that this engine gave out. Its sender gets its credit or its buffer back,
    /// as after a truncated receive.
    pub fn discard(&mut self, arrival: Arrival) {
        self.state.discard(arrival);
        self.do_chores();
    }

    /// Discards every message that `pattern` accepts.
    pub(crate) fn discard_all(&mut self, pattern: Pattern) {
        while let Some(arrival) = self.take_arrival(pattern) {
            self.state.discard(arrival);
        }
        self.do_chores();
    }
}

impl State {
    /// Gives a message to a receive.
    pub(super) fn bind(&mut self, id: RequestId, arrival: Arrival) {
        let Arrival { status, context, order, epoch, content } = arrival;
        let State { peers, requests, pool, agenda, .. } = self;
        requests.make_returnable(id, context, Some(order));
        match (content, peers.connection(status.source).filter(|it| it.epoch == epoch)) {
            (Content::Eager(bytes), connection) => {
                requests.deliver(id, status, &bytes);
                pool.recycle(bytes);
                if let Some(connection) = connection {
                    connection.ledger.unstore(status.len);
                    connection.give_back(status.len, agenda);
                }
            }
            (Content::Announced(rendezvous), Some(connection)) => {
                rendezvous.begin(requests, connection, id, status);
                connection.schedule(agenda);
            }
            (Content::Announced(_), None) => {
                let failure = peers.known(status.source).ok().and_then(|it| it.ending.clone());
                requests[id].accept(status);
                requests[id].fail(failure.map_or(Error::PeerLeft(status.source), |error| *error));
                requests.complete(id);
            }
            (Content::Returned(dropped), _) => requests.inherit(dropped, id),
        }
    }

    pub(super) fn discard(&mut self, arrival: Arrival) {
        if let Content::Returned(dropped) = arrival.content {
            return self.requests.discard_message(dropped);
        }
        let (id, _) = self.requests.start(arrival.status.source, Convertor::EMPTY);
        self.bind(id, arrival);
        self.requests.orphan(id, Box::new(()));
    }

    /// Takes a message out of matching.
    pub(super) fn remove_arrival(&mut self, node: Node) -> Arrival {
        let arrival = self.unexpected.remove(node);
        if let Content::Announced(rendezvous) = &arrival.content
            && let Some(connection) = self.peers.connection(arrival.status.source)
            && connection.epoch == arrival.epoch
        {
            connection.announced.remove(&rendezvous.send);
        }
        arrival
    }

    /// Gives back the memory of a peak of unexpected messages.
    pub fn shrink_unexpected(&mut self) {
        self.unexpected.shrink();
        for (node, arrival) in self.unexpected.iter() {
            if let Content::Announced(rendezvous) = &arrival.content
                && let Some(connection) = self.peers.connection(arrival.status.source)
                && connection.epoch == arrival.epoch
            {
                connection.announced.insert(rendezvous.send, node);
            }
        }
    }

    /// The receive that a new message matches.
    pub(super) fn match_posted(
        &mut self,
        connection: &Connection,
        context: Context,
        status: &Status,
    ) -> Option<RequestId> {
        let id = self.posted.take(key(connection.hold.file(context), status))?;
        self.requests[id].extras.order = self.requests.next_order();
        Some(id)
    }

    /// Keeps a new message that no receive has matched.
    pub(super) fn store(
        &mut self,
        connection: &Connection,
        (context, status): (Context, Status),
        content: Content,
    ) -> Node {
        self.protocols.unexpected += 1;
        let (order, epoch) = (self.requests.next_order(), connection.epoch);
        let arrival = Arrival { status, context, order, epoch, content };
        self.unexpected.push(arrival.key(connection.hold.file(context)), arrival)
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
        connection.assembly = Some(match self.match_posted(connection, context, &status) {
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
                if let Some(id) = self.match_posted(connection, context, &status) {
                    self.requests.deliver(id, status, &stored);
                    self.pool.recycle(stored);
                    connection.ledger.unstore(status.len);
                    connection.give_back(status.len, &mut self.agenda);
                } else {
                    self.store(connection, (context, status), Content::Eager(stored));
                }
            }
        }
        Ok(())
    }
}
