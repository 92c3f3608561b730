//! From requests to packets.

use super::{Pace, Requester};
use crate::keys::{Sink, excerpt, transfer};
use crate::provider::Action;
use crate::roce::engine::path::{Marks, Outlet, Transmitter};
use crate::roce::engine::send_queue::{Data, Work};
use crate::roce::engine::{Resources, Time};
use crate::roce::wire::{Extent, Part, Request, Update, Verb};
use crate::{SendFlags, Status};

/// The most packets that go by without asking for an ACK.
const MAX_UNASKED: u32 = 16;

/// A packet that has gone.
struct Sent {
    /// The sequence numbers that it took. A read takes those of its response.
    numbers: u32,
    will_be_answered: bool,
}

impl Requester {
    /// Sends the next packet, and says whether one could go.
    #[inline]
    pub fn transmit(
        &mut self,
        now: Time,
        shared: &mut Resources,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> Result<bool, Status> {
        let Some(&work) = self.queue.find(self.next) else { return Ok(false) };
        let is_fenced = work.flags.contains(SendFlags::FENCE)
            && self.fetches.front().is_some_and(|&end| end <= work.first);
        if self.next - self.acknowledged >= self.allowance() || is_fenced {
            return Ok(false);
        }
        let outcome = match work.action {
            _ if work.len > self.agreed.max_message => Err(Status::LocalLength),
            Action::Send { .. } | Action::Write { .. } => {
                self.send_data(&work, shared, wire).map(Some)
            }
            _ => self.send_fetch(&work, wire),
        };
        let Sent { numbers, will_be_answered } = match outcome {
            Ok(Some(sent)) => sent,
            Err(status) if work.first <= self.acknowledged => return Err(status),
            // Requests end in order, so a bad one waits until it is the oldest.
            Ok(None) | Err(_) => return Ok(false),
        };
        if self.asked <= self.acknowledged {
            self.timer.start(now);
        }
        let is_new = self.next >= self.sent;
        shared.counters.retransmissions += u64::from(!is_new);
        if will_be_answered && is_new {
            self.timer.time(self.next, now);
        }
        self.next += numbers;
        self.sent = self.sent.max(self.next);
        if will_be_answered {
            self.asked = self.next;
        }
        Ok(true)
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
    fn should_ask(&self, work: &Work) -> bool {
        let (after, allowance) = (self.next + 1, self.allowance());
        let is_awaited = after == work.end && work.flags.contains(SendFlags::SIGNALLED);
        let is_repeated_tail = after == self.sent || after == self.asked;
        let unasked = after - self.asked.clamp(self.acknowledged, self.next);
        is_awaited
            || is_repeated_tail
            || unasked >= MAX_UNASKED.min(allowance / 4)
            || after - self.acknowledged == allowance
    }

    /// Sends a packet of a send or write.
    #[inline]
    fn send_data(
        &self,
        work: &Work,
        shared: &Resources,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> Result<Sent, Status> {
        let (is_first, is_last) = (self.next == work.first, self.next + 1 == work.end);
        let offset = (self.next - work.first) * self.agreed.mtu.bytes();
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
            wants_ack: self.should_ask(work),
            is_solicited: completes_a_receive && work.flags.contains(SendFlags::SOLICITED),
        };
        let verb = Verb::Request(request);
        match self.queue.data(work) {
            Data::Inline(bytes) => wire.send(verb, self.next, marks, len, |payload| {
                payload.copy_from_slice(&bytes[offset as usize..][..len as usize]);
            }),
            Data::Registered(list) => {
                let sources = shared.keys.sources(self.domain, excerpt(list, offset, len));
                let sources = sources.ok_or(Status::LocalProtection)?;
                wire.send(verb, self.next, marks, len, |payload| {
                    transfer(sources, [Sink::from(payload)]);
                });
            }
        }
        Ok(Sent { numbers: 1, will_be_answered: marks.wants_ack })
    }

    /// Sends an atomic, or a piece of a read, unless too many are in flight.
    ///
    /// A responder sends as fast as it can, so a read obeys the window only if it is asked for in
    /// pieces. A repeated request ends where its original did, as the responder requires.
    fn send_fetch(
        &mut self,
        work: &Work,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> Result<Option<Sent>, Status> {
        let original = self.fetches.iter().find(|&&end| end > self.next);
        let end = match (original, usize::from(self.agreed.initiator_reads)) {
            (Some(&end), _) => end,
            (None, 0) => return Err(Status::LocalOperation),
            (None, limit) if self.fetches.len() == limit => return Ok(None),
            (None, _) => {
                *self.fetches.push_back_mut(work.end.min(self.next + self.window.size() / 2))
            }
        };
        let (done, packets) = (self.next - work.first, end - self.next);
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
        wire.send(Verb::Request(request), self.next, marks, 0, |_| {});
        Ok(Some(Sent { numbers: packets, will_be_answered: true }))
    }
}
