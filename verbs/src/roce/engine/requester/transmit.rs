//! From requests to packets.

use std::ops::Range;

use super::{Pace, Requester};
use crate::keys::{Source, excerpt};
use crate::provider::Action;
use crate::roce::engine::path::{Marks, Outlet, Transmitter};
use crate::roce::engine::reorder::REACH;
use crate::roce::engine::send_queue::{Data, Work};
use crate::roce::engine::sequence::Sequence;
use crate::roce::engine::{Resources, Time};
use crate::roce::wire::{Extent, Part, Request, Update, Verb};
use crate::{SendFlags, Status};

/// The most packets that go by without asking for an ACK.
const MAX_UNASKED: u32 = 64;

impl Requester {
    /// Sends the next packet, and says whether one could go.
    #[inline]
    pub fn transmit(
        &mut self,
        now: Time,
        shared: &mut Resources,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> Result<bool, Status> {
        let lost = self.losses.due();
        let packet = lost.as_ref().map_or(self.next, |lost| lost.start);
        let Some(work) = self.queue.seek(packet) else { return Ok(false) };
        // A lost packet does not wait for the window if no other is on its way again.
        let room = self.allowance().saturating_sub(self.in_flight(work));
        if room == 0 && (lost.is_none() || self.losses.resent() > 0) {
            self.window.was_full = true;
            return Ok(false);
        }
        let is_fenced = work.flags.contains(SendFlags::FENCE)
            && self.fetches.front().is_some_and(|&end| end <= work.first);
        if lost.is_none() && (is_fenced || packet - self.acknowledged >= REACH) {
            return Ok(false);
        }
        let (is_oldest, mut end) = (work.first <= self.acknowledged, packet + 1);
        let outcome = if work.len > self.agreed.max_message {
            Err(Status::LocalLength)
        } else if work.fetches() {
            let Some(piece_end) = self.fetch_end(work, packet) else { return Ok(false) };
            end = lost.as_ref().map_or(piece_end, |lost| lost.end.min(piece_end));
            self.send_fetch(work, packet..end, wire).map(|()| true)
        } else {
            let wants_ack = room <= 1
                || lost.as_ref().map_or_else(|| self.should_ask(work), |lost| lost.end == end);
            self.send_data(work, packet, wants_ack, shared, wire).map(|()| wants_ack)
        };
        let will_be_answered = match outcome {
            Ok(will_be_answered) => will_be_answered,
            Err(status) if is_oldest => return Err(status),
            // Requests end in order, so a bad one waits until it is the oldest.
            Err(_) => return Ok(false),
        };
        let is_new = packet >= self.sent;
        if is_new && work.fetches() {
            self.fetches.push_back(end);
        }
        shared.counters.retransmissions += u64::from(!is_new);
        if lost.is_some() || self.asked <= self.acknowledged {
            self.timer.start(now);
        }
        if lost.is_some() {
            self.losses.note_resent(packet..end, self.sent);
            self.asked = self.asked.max(end);
            return Ok(true);
        }
        if will_be_answered && is_new {
            self.timer.time(packet, now);
        }
        (self.next, self.sent) = (end, self.sent.max(end));
        if will_be_answered {
            self.asked = end;
        }
        Ok(true)
    }

    /// The packets on their way, in either direction, that count against a packet of this request.
    #[inline]
    fn in_flight(&self, work: &Work) -> u32 {
        // A read that the responder has only kept has its whole response still to come.
        let done = match work.fetches() {
            true => self.acknowledged.max(self.answered),
            false => self.delivered(),
        };
        self.next.max(done) - done + self.losses.resent()
    }

    /// How many packets may be in flight.
    fn allowance(&self) -> u32 {
        match self.pace {
            Pace::Free => self.window.size(),
            Pace::Probing | Pace::Resuming => 1,
            Pace::Paused => 0,
        }
    }

    /// Whether the next packet of a send or write asks for an ACK. One that nobody waits for does
    /// not, which halves the packets in a conversation.
    #[inline(always)]
    fn should_ask(&self, work: &Work) -> bool {
        let (after, urgency) =
            (self.next + 1, work.flags & (SendFlags::SIGNALLED | SendFlags::UNHURRIED));
        let is_awaited = after == work.end && urgency == SendFlags::SIGNALLED;
        let is_repeated_tail = after == self.sent || after == self.asked;
        let unasked = after - self.asked.clamp(self.acknowledged, self.next);
        is_awaited || is_repeated_tail || unasked >= MAX_UNASKED.min(self.allowance() / 4)
    }

    /// Sends a packet of a send or write.
    #[inline]
    fn send_data(
        &self,
        work: &Work,
        packet: Sequence,
        wants_ack: bool,
        shared: &Resources,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> Result<(), Status> {
        let (is_first, is_last) = (packet == work.first, packet + 1 == work.end);
        let offset = (packet - work.first) * self.agreed.mtu.bytes();
        let len = self.agreed.mtu.bytes().min(work.len - offset);
        let (request, completes_a_receive) = match work.action {
            Action::Write { to, immediate } => {
                let to = is_first.then_some(Extent { at: to, len: work.len });
                let immediate = immediate.filter(|_| is_last);
                (Request::Write { to, is_last, immediate }, immediate.is_some())
            }
            Action::Send { immediate } => {
                let (part, immediate) = (Part { is_first, is_last }, immediate.filter(|_| is_last));
                (Request::Send { part, immediate }, is_last)
            }
            _ => unreachable!("only sends and writes have data"),
        };
        let marks = Marks {
            wants_ack,
            is_solicited: completes_a_receive && work.flags.contains(SendFlags::SOLICITED),
        };
        let verb = Verb::Request(request);
        let whole = match self.queue.data(work) {
            Data::Inline(bytes) => Source::from(&bytes[offset as usize..][..len as usize]),
            Data::Registered(list) => {
                match shared.keys.source_in_first(self.domain, list, offset, len) {
                    Some(whole) => whole,
                    None => {
                        std::hint::cold_path();
                        let pieces = shared.keys.sources(self.domain, excerpt(list, offset, len));
                        wire.send(verb, packet, marks, len, pieces.ok_or(Status::LocalProtection)?);
                        return Ok(());
                    }
                }
            }
        };
        wire.send(verb, packet, marks, len, [whole]);
        Ok(())
    }

    /// Where the atomic or the piece of a read that has this packet ends, unless it is a new one and
    /// too many are in flight.
    ///
    /// A responder sends as fast as it can, so a read obeys the window only if it is asked for in
    /// pieces. A repeated request ends where its original did, as the responder requires.
    fn fetch_end(&self, work: &Work, packet: Sequence) -> Option<Sequence> {
        let has_room = self.fetches.len() < usize::from(self.agreed.initiator_reads.max(1));
        let new = has_room.then(|| work.end.min(packet + self.window.size() / 2));
        self.fetches.iter().copied().find(|&end| end > packet).or(new)
    }

    /// Sends an atomic, or asks for some packets of a read.
    fn send_fetch(
        &self,
        work: &Work,
        Range { start, end }: Range<Sequence>,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> Result<(), Status> {
        if self.agreed.initiator_reads == 0 {
            return Err(Status::LocalOperation);
        }
        let (done, packets) = (start - work.first, end - start);
        let request = match work.action {
            Action::Read { from } => {
                let mtu = self.agreed.mtu.bytes();
                let rest = Extent { at: from, len: work.len }.after(done * mtu);
                Request::Read(Extent { len: rest.len.min(packets * mtu), ..rest })
            }
            Action::CompareSwap { at, expected, new } => {
                Request::Atomic(at, Update::CompareSwap { expected, new })
            }
            Action::FetchAdd { at, add } => Request::Atomic(at, Update::FetchAdd(add)),
            _ => unreachable!("only reads and atomics fetch"),
        };
        let marks = Marks { wants_ack: true, is_solicited: false };
        wire.send(Verb::Request(request), start, marks, 0, None);
        Ok(())
    }
}
