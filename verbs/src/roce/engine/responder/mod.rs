//! The half of a queue pair that carries out the peer's requests (§9.7.4, §9.7.5).
//!
//! It carries out each packet once, and in order. What lies behind the expected one is answered
//! again. What lies ahead is kept if the peer is an engine, and otherwise dropped.

mod execute;
mod replies;

use std::collections::VecDeque;

use self::execute::Message;
use self::replies::{Fetch, Replies};
use super::path::{Outlet, Transmitter};
use super::queues::{CqId, RqId};
use super::reorder::{HORIZON, Reorder};
use super::report::Report;
use super::sequence::Sequence;
use super::{DomainId, Resources, packets};
use crate::provider::Route;
use crate::roce::wire::{Header, Nak, Request, Syndrome, Verb};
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
    /// Too many responses are waiting to leave. The peer tries again.
    Busy,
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
    /// Whether the peer is an engine, and its packets that have overtaken the expected one.
    is_selective: bool,
    early: Reorder<Header>,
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
            is_selective: route.engine_port.is_some(),
            early: Reorder::new(),
            message: None,
            list: Vec::with_capacity(super::MAX_ENTRIES as usize),
            atomics: VecDeque::with_capacity(MAX_FETCHES.into()),
            replies: Replies::new(expected),
        }
    }

    #[inline(always)]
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
            self.repeat(packet, header.wants_ack, request, shared);
            return Sign::Repetition;
        }
        if packet > self.expected {
            self.keep_or_drop(packet, *header, payload, shared);
            return Sign::None;
        }
        self.last_ahead = None;
        let mut outcome = self.execute(header, request, payload, shared);
        if outcome.is_ok() && !self.early.is_empty() {
            outcome = self.catch_up(header.wants_ack, shared);
        }
        outcome.map_or_else(|why| self.refuse(why, shared), |()| Sign::None)
    }

    /// Takes a packet that has overtaken the expected one.
    #[cold]
    fn keep_or_drop(
        &mut self,
        packet: Sequence,
        header: Header,
        payload: &[u8],
        shared: &mut Resources,
    ) {
        shared.counters.out_of_order += 1;
        let (mtu, follows_a_gap) = (self.agreed.mtu.bytes(), self.early.end() != Some(packet));
        let end = match header.verb {
            Verb::Request(Request::Read(extent)) => packet + packets(extent.len, mtu),
            _ => packet + 1,
        };
        let may_keep =
            self.is_selective && self.last_ahead.is_none() && payload.len() <= mtu as usize;
        if may_keep
            && end - self.expected <= HORIZON
            && self.early.keep(packet..end, header, payload, &mut shared.spares)
        {
            if follows_a_gap || header.wants_ack {
                self.replies.owe_ack();
            }
        // One NAK serves until the requester has gone back and lost the packet again.
        } else if self.last_ahead.replace(packet).is_none_or(|last| packet <= last) {
            self.drop_kept(shared);
            self.replies.refuse(self.expected, Syndrome::Nak(Nak::Sequence));
        }
    }

    /// Carries out the packets that have been waiting for the one before them.
    #[cold]
    fn catch_up(&mut self, was_asked: bool, shared: &mut Resources) -> Result<(), Obstacle> {
        let first = self.expected;
        while let Some((header, payload)) = self.early.take(self.expected, &mut shared.spares) {
            let Verb::Request(request) = header.verb else {
                unreachable!("it keeps only requests")
            };
            let outcome = self.execute(&header, request, &payload, shared);
            shared.spares.give_back(payload);
            outcome?;
        }
        // The requester is waiting to hear that the gap has closed, or of the next one.
        if self.expected != first || was_asked {
            self.replies.owe_ack();
        }
        Ok(())
    }

    pub fn drop_kept(&mut self, shared: &mut Resources) {
        self.early.clear(&mut shared.spares);
    }

    /// Answers a request that has been carried out. It may be a relic from the network, so nothing
    /// that is wrong with it ends the queue pair.
    fn repeat(
        &mut self,
        packet: Sequence,
        wants_ack: bool,
        request: Request,
        shared: &mut Resources,
    ) {
        let mtu = self.agreed.mtu.bytes();
        match request {
            Request::Read(extent) if packet + packets(extent.len, mtu) > self.expected => {}
            Request::Read(extent) => {
                shared.counters.replayed_reads += 1;
                self.replay(packet, Fetch::Read(extent));
            }
            Request::Atomic(..) => {
                if let Some(&(_, old)) = self.atomics.iter().find(|(saved, _)| *saved == packet) {
                    shared.counters.replayed_atomics += 1;
                    self.replay(packet, Fetch::Atomic(old));
                }
            }
            _ if wants_ack => self.replies.owe_ack(),
            _ => {}
        }
    }

    /// Answers a read or an atomic again, unless it has merely been waiting for its first answer.
    fn replay(&mut self, first: Sequence, fetch: Fetch) {
        if !self.replies.has_yet_to_start(first) {
            // Any other peer has gone back to it, and would ignore a later response.
            if !self.is_selective {
                self.replies.forget_from(first);
            }
            self.replies.replay(first, fetch);
        }
    }

    #[cold]
    fn refuse(&mut self, obstacle: Obstacle, shared: &mut Resources) -> Sign {
        let qp = self.inbox.qp;
        let mut send_back = |why| {
            self.drop_kept(shared);
            self.last_ahead = Some(self.expected);
            self.replies.refuse(self.expected, why);
            Sign::None
        };
        let (nak, status, event) = match obstacle {
            Obstacle::NotReady => return send_back(NOT_READY),
            Obstacle::Busy => return send_back(Syndrome::Nak(Nak::Sequence)),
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

    /// Fails the receive that a send has begun to fill, and drops the packets that it has kept.
    pub fn abandon(&mut self, status: Status, shared: &mut Resources) {
        self.drop_kept(shared);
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
        let report = || {
            let has_kept = !self.early.is_empty();
            has_kept.then(|| (self.expected, Report::new(self.expected, self.early.numbers())))
        };
        self.replies.transmit_data(self.agreed.mtu.bytes(), read, wire)
            || self.replies.transmit_verdict(report, wire)
    }
}
