//! What a responder owes its peer.
//!
//! Replies leave in the order of their requests, since one that overtook a read's would say that it
//! had been lost. However many packets ask for an ACK before the next transmission, one goes.

use std::collections::VecDeque;

use super::MAX_FETCHES;
use crate::RemoteAddress;
use crate::keys::Source;
use crate::roce::engine::path::{Marks, Outlet, Transmitter};
use crate::roce::engine::report::Report;
use crate::roce::engine::sequence::Sequence;
use crate::roce::wire::{Aeth, Extent, Nak, Part, Response, Syndrome, Verb};

/// A replay is dropped if this many replies are waiting, so that there is room for all the new
/// requests that a peer may have in flight.
const REPLAY_LIMIT: usize = 2 * MAX_FETCHES as usize;
const CAPACITY: usize = REPLAY_LIMIT + MAX_FETCHES as usize;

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
    is_replay: bool,
}

impl Reply {
    fn new(first: Sequence, fetch: Fetch, messages: u32, is_replay: bool) -> Self {
        Self { first, next: first, fetch, messages, is_replay }
    }
}

pub(super) struct Replies {
    /// They leave in this order: these, the ACK, the NAK.
    fetches: VecDeque<Reply>,
    owes_ack: bool,
    nak: Option<(Sequence, Syndrome)>,
    /// The latest packet of a send or write. An ACK names no other kind, because rxe would take
    /// that for a read's response, and complete the read without its data.
    latest: Sequence,
    is_latest_acknowledged: bool,
    /// How many messages have been carried out.
    messages: u32,
}

impl Replies {
    pub(super) fn new(first: Sequence) -> Self {
        Self {
            fetches: VecDeque::with_capacity(CAPACITY),
            owes_ack: false,
            nak: None,
            latest: first.previous(),
            is_latest_acknowledged: true,
            messages: 0,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.fetches.len() == CAPACITY
    }

    /// A packet of a send or write has been carried out.
    #[inline]
    pub(super) fn accept(&mut self, packet: Sequence, is_last: bool, wants_ack: bool) {
        (self.latest, self.is_latest_acknowledged, self.nak) = (packet, false, None);
        self.messages = self.messages.wrapping_add(is_last.into());
        self.owes_ack |= wants_ack;
    }

    pub(super) fn owe_ack(&mut self) {
        self.owes_ack = true;
    }

    /// A NAK acknowledges all before it, but only an ACK renews rxe's retries, and without one it
    /// ignores the next NAK. So any progress gets both.
    pub(super) fn refuse(&mut self, packet: Sequence, why: Syndrome) {
        self.owes_ack |= !self.is_latest_acknowledged;
        self.nak = Some((packet, why));
    }

    /// A read or atomic has been carried out. Its response acknowledges all before it.
    pub(super) fn push(&mut self, first: Sequence, fetch: Fetch) {
        self.messages = self.messages.wrapping_add(1);
        self.fetches.push_back(Reply::new(first, fetch, self.messages, false));
        (self.owes_ack, self.is_latest_acknowledged, self.nak) = (false, true, None);
    }

    pub(super) fn has_yet_to_start(&self, first: Sequence) -> bool {
        self.fetches.iter().any(|reply| (reply.first, reply.next) == (first, first))
    }

    pub(super) fn forget_from(&mut self, first: Sequence) {
        self.fetches.retain(|reply| reply.next < first);
    }

    /// Answers a request again, ahead of the first answers to later ones, which the peer would
    /// have to keep until it came.
    pub(super) fn replay(&mut self, first: Sequence, fetch: Fetch) {
        if self.fetches.len() < REPLAY_LIMIT {
            let earlier = |reply: &Reply| reply.is_replay || reply.next < first;
            let place = self.fetches.iter().rposition(earlier).map_or(0, |last| last + 1);
            self.fetches.insert(place, Reply::new(first, fetch, self.messages, true));
        }
    }

    /// Sends the next ACK or NAK, and says whether there was one. If `report` gives a report on the
    /// packets from some number on, that goes in place of an ACK.
    #[inline]
    pub(super) fn transmit_verdict(
        &mut self,
        report: impl FnOnce() -> Option<(Sequence, Report)>,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> bool {
        if !self.owes_ack && self.nak.is_none() {
            return false;
        }
        let (owes_ack, report) = (std::mem::take(&mut self.owes_ack), report());
        self.is_latest_acknowledged |= owes_ack;
        let (packet, syndrome, bytes) = match (self.nak.take_if(|_| !owes_ack), &report) {
            (Some((packet, why)), _) => (packet, why, &[][..]),
            (None, Some((first, report))) => {
                (*first, Syndrome::Nak(Nak::Sequence), report.as_bytes())
            }
            (None, None) => (self.latest, Syndrome::ACK, &[][..]),
        };
        let verb = Verb::Response(Response::Ack(Aeth { syndrome, messages: self.messages }));
        wire.send(verb, packet, Marks::default(), bytes.len() as u32, [Source::from(bytes)]);
        true
    }

    /// Sends the next packet of a response that has data, and says whether there was one. `read`
    /// checks a key.
    #[inline]
    pub(super) fn transmit_data<'a>(
        &mut self,
        mtu: u32,
        read: impl Fn(RemoteAddress, u32) -> Option<Source<'a>>,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> bool {
        let is_in_trains = wire.path.ignores_ids;
        let mut send = |packet, response, len, data: Option<Source<'_>>| {
            wire.send(Verb::Response(response), packet, Marks::default(), len, data);
            true
        };
        while let Some(reply) = self.fetches.pop_front() {
            let aeth = Aeth { syndrome: Syndrome::ACK, messages: reply.messages };
            let rest = match reply.fetch {
                Fetch::Atomic(old) => {
                    return send(reply.next, Response::Atomic(aeth, old), 0, None);
                }
                Fetch::Read(rest) => rest,
            };
            let part = Part { is_first: reply.next == reply.first, is_last: rest.len <= mtu };
            let len = rest.len.min(mtu);
            if let Some(data) = read(rest.at, len) {
                if !part.is_last {
                    let (next, fetch) = (reply.next + 1, Fetch::Read(rest.after(len)));
                    self.fetches.push_front(Reply { next, fetch, ..reply });
                }
                // An engine has no use for the AETH of a first or last packet, which would make
                // that longer than the others, and so break a train.
                let is_plain = is_in_trains && len == mtu;
                let part = if is_plain { Part { is_first: false, is_last: false } } else { part };
                return send(reply.next, Response::Read(part, aeth), len, Some(data));
            }
            // The key has died since. rxe takes a NAK amid a response for the read's successful
            // end, so a peer that may have some of it is left to run out of retries.
            if part.is_first && !reply.is_replay {
                let syndrome = Syndrome::Nak(Nak::Access);
                return send(reply.next, Response::Ack(Aeth { syndrome, ..aeth }), 0, None);
            }
        }
        false
    }
}
