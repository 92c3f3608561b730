//! From requests to packets.

use super::{Pace, Requester};
use crate::keys::{Sink, excerpt, transfer};
use crate::provider::Action;
use crate::roce::engine::path::{Marks, Outlet, Transmitter};
use crate::roce::engine::send_queue::{Data, Work};
use crate::roce::engine::{Resources, Time};
use crate::roce::wire::{Extent, Part, Request, Update, Verb};
use crate::{SendFlags, Status};

/// The most packets that one read request asks for. A responder sends a response as fast as it can,
/// so only a long read that is asked for in pieces obeys the window. The pieces are fixed, because
/// a repeated request must lie within its original.
const READ_PIECE: u32 = 16;
/// The most packets that go by without asking for an ACK.
const ASK_INTERVAL: u32 = 16;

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
            Action::Send { .. } | Action::Write { .. } => self.send_data(&work, shared, wire),
            _ => self.send_fetch(&work, wire),
        };
        let (packets, is_asking) = match outcome {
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
        if is_asking && is_new {
            self.timer.time(self.next, now);
        }
        self.next += packets;
        self.sent = self.sent.max(self.next);
        if is_asking {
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
            || unasked >= ASK_INTERVAL.min(allowance / 4)
            || after - self.acknowledged == allowance
    }

    /// Sends a packet of a send or write. Gives the sequence numbers that it took, and whether it
    /// will be answered.
    #[inline]
    fn send_data(
        &self,
        work: &Work,
        shared: &Resources,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> Result<Option<(u32, bool)>, Status> {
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
        Ok(Some((1, marks.wants_ack)))
    }

    /// As [`send_data`](Self::send_data), for a piece of a read or an atomic. It may have to wait.
    fn send_fetch(
        &mut self,
        work: &Work,
        wire: &mut Transmitter<'_, impl Outlet>,
    ) -> Result<Option<(u32, bool)>, Status> {
        let done = self.next - work.first;
        let packets = (work.end - self.next).min(READ_PIECE - done % READ_PIECE);
        if self.next >= self.sent {
            match usize::from(self.agreed.initiator_reads) {
                0 => return Err(Status::LocalOperation),
                limit if self.fetches.len() == limit => return Ok(None),
                _ => self.fetches.push_back(self.next + packets),
            }
        }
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
        Ok(Some((packets, true)))
    }
}
