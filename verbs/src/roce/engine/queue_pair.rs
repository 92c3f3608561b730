//! A queue pair: a requester and a responder on one path, which fail together.

use std::net::IpAddr;
use std::time::Duration;

use byway_driver::Mac;

use super::host::Host;
use super::path::{Marks, Outlet, Path, Transmitter};
use super::queues::CqId;
use super::requester::{Expiry, Requester};
use super::responder::{Inbox, Responder, Sign};
use super::send_queue::SendQueue;
use super::sequence::Sequence;
use super::window::Congestion;
use super::{DomainId, Resources, Time};
use crate::provider::{Route, SendRequest};
use crate::roce::wire::{Packet, Response, Verb};
use crate::{Completion, Event, PortSettings, PostError, Refusal, SendCapacity, Status};

/// The least time between two congestion notices to one peer, as in DCQCN.
const NOTICE_INTERVAL: Duration = Duration::from_micros(50);

/// What a queue pair is made from.
#[derive(Clone, Copy)]
pub struct Parts {
    pub domain: DomainId,
    pub send: SendCapacity,
    pub send_cq: CqId,
    pub inbox: Inbox,
    pub shares_receives: bool,
}

struct Connection {
    path: Path,
    requester: Requester,
    responder: Responder,
    /// Which half goes first the next time that it sends.
    replies_first: bool,
    owes_notice: bool,
    notify_after: Time,
}

pub struct QueuePair {
    pub parts: Parts,
    connection: Option<Connection>,
    /// It takes no more packets. It may still be sending the NAK that says why.
    has_failed: bool,
    /// Whether it is on the engine's lists of those with something to send, and with a deadline.
    pub is_ready: bool,
    pub is_timed: bool,
}

impl QueuePair {
    pub fn new(parts: Parts) -> Self {
        Self { parts, connection: None, has_failed: false, is_ready: false, is_timed: false }
    }

    pub fn is_new(&self) -> bool {
        self.connection.is_none() && !self.has_failed
    }

    pub fn connect(&mut self, path: Path, port: &PortSettings, route: &Route) {
        let Parts { domain, send, send_cq, inbox, .. } = self.parts;
        self.connection = Some(Connection {
            path,
            requester: Requester::new(SendQueue::new(send, inbox.qp, send_cq), domain, port, route),
            responder: Responder::new(inbox, domain, route),
            replies_first: true,
            owes_notice: false,
            notify_after: Time::ZERO,
        });
    }

    /// Frees what it has of the engine's, and gives the UDP port that it sent from.
    pub fn destroy(self, shared: &mut Resources) -> Option<u16> {
        if !self.parts.shares_receives {
            shared.receives.destroy(self.parts.inbox.rq);
        }
        let Connection { path, mut requester, mut responder, .. } = self.connection?;
        requester.drop_kept(shared);
        responder.drop_kept(shared);
        Some(path.envelope.flow().source_port())
    }

    /// Its path, while it takes packets.
    pub fn path(&mut self) -> Option<&mut Path> {
        self.connection.as_mut().filter(|_| !self.has_failed).map(|connection| &mut connection.path)
    }

    /// Takes a next hop's address, and says whether it is this one's. It counts after a failure
    /// too, since the NAK that says why may be waiting for it.
    pub fn learn(&mut self, next_hop: IpAddr, mac: Mac) -> bool {
        let connection = self.connection.as_mut().filter(|it| it.path.next_hop == next_hop);
        connection.map(|connection| connection.path.resolve(mac)).is_some()
    }

    pub fn deadline(&self) -> Time {
        self.connection.as_ref().map_or(Time::NEVER, |connection| connection.requester.deadline())
    }

    #[inline]
    pub fn post(
        &mut self,
        now: Time,
        requests: &[SendRequest],
        shared: &mut Resources,
    ) -> Result<(), PostError> {
        let Some(Connection { requester, .. }) = &mut self.connection else {
            return Err(PostError { posted: 0, refusal: Refusal::NotConnected });
        };
        let outcome = requests.iter().enumerate().try_for_each(|(posted, request)| {
            requester.post(now, request).map_err(|refusal| PostError { posted, refusal })
        });
        if self.has_failed {
            requester.fail(Status::Flushed, shared);
        }
        outcome
    }

    /// Takes a packet that its [`path`](Self::path) carried.
    #[inline(always)]
    pub fn receive(
        &mut self,
        now: Time,
        packet: &Packet<'_>,
        host: &mut Host,
        shared: &mut Resources,
    ) {
        let Some(connection) = &mut self.connection else { return };
        let (Packet { header, payload, .. }, Inbox { qp, cq, .. }) = (packet, self.parts.inbox);
        // An acknowledgement is too small to blame.
        if packet.flow.met_congestion()
            && !matches!(header.verb, Verb::Congestion | Verb::Response(Response::Ack(_)))
        {
            connection.note_mark(now, matches!(header.verb, Verb::Response(_)), shared);
        }
        match header.verb {
            Verb::Request(request) => {
                match connection.responder.receive(header, request, payload, shared) {
                    // A message whose completion was lost must not be acknowledged.
                    Sign::None if shared.completions.has_overrun(cq) => {
                        shared.completions.raise(cq, Event::QueuePairFailed(qp));
                        self.abort(shared);
                    }
                    Sign::None => {}
                    // Perhaps the next hop has changed.
                    Sign::Repetition => connection.path.ask(now, host),
                    Sign::Breach(event) => {
                        event.into_iter().for_each(|event| shared.completions.raise(cq, event));
                        self.fail(Status::Flushed, shared);
                    }
                }
            }
            Verb::Response(response) => {
                let requester = &mut connection.requester;
                if let Err(status) = requester.receive(now, header.psn, response, payload, shared) {
                    self.fail(status, shared);
                }
            }
            Verb::Congestion => {
                shared.counters.congestion_notices += 1;
                connection.requester.back_off(Congestion::Mark);
            }
        }
    }

    /// Acts on the deadline having passed.
    pub fn expire(&mut self, now: Time, host: &mut Host, shared: &mut Resources) {
        let Some(connection) = &mut self.connection else { return };
        match connection.requester.expire(now, shared) {
            Ok(Expiry::Unanswered) => connection.path.ask(now, host),
            Ok(Expiry::Routine) => {}
            Err(status) => self.fail(status, shared),
        }
    }

    /// Sends up to `quota` packets, for which there must be room, and counts them.
    #[inline]
    pub fn transmit(
        &mut self,
        now: Time,
        quota: usize,
        host: &mut Host,
        shared: &mut Resources,
        outlet: &mut impl Outlet,
    ) -> usize {
        let Some(connection) = &mut self.connection else { return 0 };
        if !connection.path.is_resolved {
            connection.path.ask(now, host);
            return 0;
        }
        let wire = &mut Transmitter { path: &connection.path, outlet };
        let mut sent = 0;
        if std::mem::take(&mut connection.owes_notice) {
            wire.send(Verb::Congestion, Sequence::default(), Marks::default(), 0, None);
            sent += 1;
        }
        // A half that uses up the quota goes second the next time, so that neither a long read nor a
        // long write starves the other.
        for is_reply in [connection.replies_first, !connection.replies_first] {
            while sent < quota {
                let outcome = match is_reply {
                    true => Ok(connection.responder.transmit(shared, wire)),
                    false => connection.requester.transmit(now, shared, wire),
                };
                match outcome {
                    Ok(true) => sent += 1,
                    Ok(false) => break,
                    Err(status) => {
                        self.fail(status, shared);
                        // What it has received is still to be acknowledged.
                        return sent + self.transmit(now, quota - sent, host, shared, outlet);
                    }
                }
                if sent == quota {
                    connection.replies_first = !is_reply;
                }
            }
        }
        sent
    }

    /// Moves to the error state, and stops reading memory for the peer.
    pub fn abort(&mut self, shared: &mut Resources) {
        self.fail(Status::Flushed, shared);
        if let Some(connection) = &mut self.connection {
            connection.responder.fall_silent();
        }
    }

    /// Moves to the error state. The oldest request ends with `status`, and the rest are flushed.
    #[cold]
    fn fail(&mut self, status: Status, shared: &mut Resources) {
        if std::mem::replace(&mut self.has_failed, true) {
            return;
        }
        if let Some(connection) = &mut self.connection {
            connection.requester.fail(status, shared);
            connection.responder.abandon(Status::Flushed, shared);
        }
        if self.parts.shares_receives {
            let Inbox { qp, cq, .. } = self.parts.inbox;
            shared.completions.raise(cq, Event::LastReceiveTaken(qp));
        }
        self.flush_receives(shared);
    }

    /// If it has failed, flushes the receives on its own queue.
    pub fn flush_receives(&self, shared: &mut Resources) {
        let Inbox { qp, rq, cq, .. } = self.parts.inbox;
        let mut list = Vec::new();
        while self.has_failed
            && !self.parts.shares_receives
            && let Some(id) = shared.receives.take(rq, &mut list)
        {
            shared.completions.push(cq, Completion::failure(id, qp, Status::Flushed), false);
        }
    }
}

impl Connection {
    #[cold]
    fn note_mark(&mut self, now: Time, is_response: bool, shared: &mut Resources) {
        shared.counters.congestion_marks += 1;
        if now >= self.notify_after {
            (self.owes_notice, self.notify_after) = (true, now + NOTICE_INTERVAL);
        }
        // It is this end's window that paces the responses to its reads.
        if is_response {
            self.requester.back_off(Congestion::Mark);
        }
    }
}
