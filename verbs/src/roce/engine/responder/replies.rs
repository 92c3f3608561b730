//! What a responder owes its peer.
//!
//! Replies leave in the order of their requests, since one that overtook a read's would say that it
//! had been lost. However many packets ask for an ACK before the next transmission, one goes.

use std::collections::VecDeque;

use super::MAX_FETCHES;
use crate::RemoteAddress;
use crate::keys::{Sink, Source, transfer};
use crate::roce::engine::path::{Marks, Outlet, Transmitter};
use crate::roce::engine::sequence::Sequence;
use crate::roce::wire::{Aeth, Extent, Nak, Part, Response, Syndrome, Verb};

/// Room for all that a peer may have in flight, behind as many replays that it no longer needs.
const CAPACITY: usize = 2 * MAX_FETCHES as usize;

/// A response that has data.
pub(super) enum Fetch {
    /// What is left to read. The memory is read as each packet leaves.
    Read(Extent),
    /// What the word held.
    Atomic(u64),
}

struct Reply {
    first: Sequence,
    next: Sequence,
    fetch: Fetch,
    messages: u32,
}

pub(super) struct Replies {
    fetches: VecDeque<Reply>,
    /// An ACK or NAK, to follow them.
    verdict: Option<(Sequence, Syndrome)>,
    /// The latest packet of a send or write. An ACK names no other kind, because rxe would take
    /// that for a read's response, and complete the read without its data.
    latest: Sequence,
    /// How many messages have been carried out.
    messages: u32,
}

impl Replies {
    pub(super) fn new(first: Sequence) -> Self {
        let fetches = VecDeque::with_capacity(CAPACITY);
        Self { fetches, verdict: None, latest: first.previous(), messages: 0 }
    }

    pub(super) fn is_full(&self) -> bool {
        self.fetches.len() == CAPACITY
    }

    /// A packet of a send or write has been carried out.
    #[inline]
    pub(super) fn accept(&mut self, packet: Sequence, is_last: bool, wants_ack: bool) {
        self.latest = packet;
        self.messages = self.messages.wrapping_add(is_last.into());
        if wants_ack || self.verdict.is_some() {
            self.verdict = Some((packet, Syndrome::ACK));
        }
    }

    pub(super) fn owe_ack(&mut self) {
        self.verdict.get_or_insert((self.latest, Syndrome::ACK));
    }

    pub(super) fn refuse(&mut self, packet: Sequence, why: Syndrome) {
        self.verdict = Some((packet, why));
    }

    /// A read or atomic has been carried out. Its response acknowledges all before it.
    pub(super) fn push(&mut self, first: Sequence, fetch: Fetch) {
        self.messages = self.messages.wrapping_add(1);
        self.fetches.push_back(Reply { first, next: first, fetch, messages: self.messages });
        self.verdict = None;
    }

    /// Answers a request again. The peer has gone back to it, and would ignore any later response.
    pub(super) fn replay(&mut self, first: Sequence, fetch: Fetch) {
        self.fetches.retain(|reply| reply.next < first);
        if !self.is_full() {
            self.fetches.push_back(Reply { first, next: first, fetch, messages: self.messages });
        }
    }

    /// Sends the next packet, and says whether there was one. `read` checks a key.
    #[inline]
    pub(super) fn transmit<'a>(
        &mut self,
        mtu: u32,
        read: impl FnOnce(RemoteAddress, u32) -> Option<Source<'a>>,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> bool {
        let mut send = |packet, response, len, data: Option<Source<'_>>| {
            wire.send(Verb::Response(response), packet, Marks::default(), len, |payload| {
                transfer(data, [Sink::from(payload)]);
            });
        };
        let Some(reply) = self.fetches.front_mut() else {
            let Some((packet, syndrome)) = self.verdict.take() else { return false };
            send(packet, Response::Ack(Aeth { syndrome, messages: self.messages }), 0, None);
            return true;
        };
        let aeth = Aeth { syndrome: Syndrome::ACK, messages: reply.messages };
        match reply.fetch {
            Fetch::Atomic(old) => send(reply.next, Response::Atomic(aeth, old), 0, None),
            Fetch::Read(rest) => {
                let part = Part { is_first: reply.next == reply.first, is_last: rest.len <= mtu };
                let len = rest.len.min(mtu);
                if let Some(data) = read(rest.at, len) {
                    send(reply.next, Response::Read(part, aeth), len, Some(data));
                    if !part.is_last {
                        (reply.next, reply.fetch) = (reply.next + 1, Fetch::Read(rest.after(len)));
                        return true;
                    }
                } else {
                    // The key has been revoked since. A peer that has the data ignores this.
                    let syndrome = Syndrome::Nak(Nak::Access);
                    send(reply.next, Response::Ack(Aeth { syndrome, ..aeth }), 0, None);
                }
            }
        }
        self.fetches.pop_front();
        true
    }
}
