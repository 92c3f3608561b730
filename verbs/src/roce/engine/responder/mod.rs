//! The half of a queue pair that carries out the peer's requests (§9.7.4, §9.7.5).
//!
//! It carries out each packet once, in order, and keeps none. What lies ahead of the expected one
//! is dropped, and what lies behind is answered again.

mod execute;
mod replies;

use std::collections::VecDeque;

use self::execute::Message;
use self::replies::{Fetch, Replies};
use super::path::{Outlet, Transmitter};
use super::queues::{CqId, RqId};
use super::sequence::Sequence;
use super::{DomainId, Resources, packets};
use crate::provider::Route;
use crate::roce::wire::{Header, Nak, Request, Syndrome};
use crate::{Completion, Connection, Event, QpNumber, Sge, Status};

/// The reads and atomics that a peer may have in flight.
pub const MAX_FETCHES: u8 = 16;
/// The code for 0.64 ms.
const NOT_READY: Syndrome = Syndrome::NotReady(12);

/// Where a queue pair's receives come from and go.
#[derive(Clone, Copy)]
pub struct Inbox {
    pub qp: QpNumber,
    pub rq: RqId,
    /// The queue pair's own, unless its receive queue is shared.
    pub rq_domain: DomainId,
    pub cq: CqId,
}

/// Why a request was not carried out.
#[derive(Clone, Copy)]
enum Obstacle {
    /// No receive is posted. The peer tries again.
    NotReady,
    /// It breaks the protocol, or asks for what is not served.
    Invalid,
    /// Its key does not cover it.
    Access,
    /// The message is longer than its receive.
    ShortReceive,
    /// The receive's key does not cover it.
    BadReceive,
}

/// What a request says about the connection.
pub enum Sign {
    /// Nothing that the responder has not dealt with.
    None,
    /// The peer has missed an answer.
    Repetition,
    /// The queue pair must fail. Here is the event that says why, unless a completion has.
    Breach(Option<Event>),
}

pub struct Responder {
    inbox: Inbox,
    domain: DomainId,
    agreed: Connection,

    expected: Sequence,
    /// The last packet that came ahead of the expected one, which has been asked for.
    last_ahead: Option<Sequence>,
    /// The send or write that has begun and not ended.
    message: Option<Message>,
    /// The scatter list of the receive that was taken last.
    list: Vec<Sge>,
    /// What the latest atomics found, since they must not be applied again.
    atomics: VecDeque<(Sequence, u64)>,
    replies: Replies,
}

impl Responder {
    pub fn new(inbox: Inbox, domain: DomainId, route: &Route) -> Self {
        let expected = Sequence::first(route.receive_psn);
        Self {
            inbox,
            domain,
            agreed: route.connection,
            expected,
            last_ahead: None,
            message: None,
            list: Vec::with_capacity(super::MAX_ENTRIES as usize),
            atomics: VecDeque::with_capacity(MAX_FETCHES.into()),
            replies: Replies::new(expected),
        }
    }

    #[inline]
    pub fn receive(
        &mut self,
        header: &Header,
        request: Request,
        payload: &[u8],
        shared: &mut Resources,
    ) -> Sign {
        let packet = self.expected.nearest(header.psn);
        if packet < self.expected {
            shared.counters.duplicates += 1;
            self.repeat(packet, header, request, shared);
            return Sign::Repetition;
        }
        let is_fetch = matches!(request, Request::Read(_) | Request::Atomic(..));
        if packet > self.expected || is_fetch && self.replies.is_full() {
            shared.counters.out_of_order += 1;
            // One NAK serves until the requester has gone back and lost the packet again.
            if self.last_ahead.replace(packet).is_none_or(|last| packet <= last) {
                self.replies.refuse(self.expected, Syndrome::Nak(Nak::Sequence));
            }
            return Sign::None;
        }
        self.last_ahead = None;
        self.execute(header, request, payload, shared)
            .map_or_else(|why| self.refuse(why, shared), |()| Sign::None)
    }

    /// Answers a request that has been carried out. It may be a relic from the network, so nothing
    /// that is wrong with it ends the queue pair.
    fn repeat(
        &mut self,
        packet: Sequence,
        header: &Header,
        request: Request,
        shared: &mut Resources,
    ) {
        let mtu = self.agreed.mtu.bytes();
        match request {
            Request::Read(extent) if packet + packets(extent.len, mtu) > self.expected => {}
            Request::Read(extent) => {
                shared.counters.replayed_reads += 1;
                self.replies.replay(packet, Fetch::Read(extent));
            }
            Request::Atomic(..) => {
                if let Some(&(_, old)) = self.atomics.iter().find(|(saved, _)| *saved == packet) {
                    shared.counters.replayed_atomics += 1;
                    self.replies.replay(packet, Fetch::Atomic(old));
                }
            }
            _ if header.wants_ack => self.replies.owe_ack(),
            _ => {}
        }
    }

    #[cold]
    fn refuse(&mut self, obstacle: Obstacle, shared: &mut Resources) -> Sign {
        let qp = self.inbox.qp;
        let (nak, status, event) = match obstacle {
            Obstacle::NotReady => {
                self.last_ahead = Some(self.expected);
                self.replies.refuse(self.expected, NOT_READY);
                return Sign::None;
            }
            Obstacle::Invalid => {
                (Nak::InvalidRequest, Status::Flushed, Some(Event::InvalidRequest(qp)))
            }
            Obstacle::Access => (Nak::Access, Status::Flushed, Some(Event::AccessViolation(qp))),
            Obstacle::ShortReceive => (Nak::InvalidRequest, Status::LocalLength, None),
            Obstacle::BadReceive => (Nak::Operation, Status::LocalProtection, None),
        };
        shared.counters.refused_requests += 1;
        self.replies.refuse(self.expected, Syndrome::Nak(nak));
        self.abandon(status, shared);
        Sign::Breach(event)
    }

    /// Fails the receive that a send has begun to fill.
    pub fn abandon(&mut self, status: Status, shared: &mut Resources) {
        if let Some(Message::Send { id, .. }) = self.message.take() {
            let failure = Completion::failure(id, self.inbox.qp, status);
            shared.completions.push(self.inbox.cq, failure, false);
        }
    }

    /// Forgets the replies that it owes, and so reads no more memory.
    pub fn fall_silent(&mut self) {
        self.replies = Replies::new(self.expected);
    }

    /// Sends the next reply, and says whether there was one.
    #[inline]
    pub fn transmit(
        &mut self,
        shared: &Resources,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> bool {
        let read = |at, len| shared.keys.remote_source(self.domain, at, len);
        self.replies.transmit(self.agreed.mtu.bytes(), read, wire)
    }
}
