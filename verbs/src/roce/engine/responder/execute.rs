//! Carrying out the expected packet. Its place in its message, its length and its key are all
//! checked before it touches memory.

use std::sync::atomic::Ordering::SeqCst;

use byway_process::barrier;

use super::replies::Fetch;
use super::{MAX_FETCHES, Obstacle, Responder};
use crate::keys::{Source, transfer};
use crate::roce::engine::{Resources, packets};
use crate::roce::wire::{Extent, Header, Part, Request, Update};
use crate::{Completion, Opcode, RemoteAddress};

/// A message of several packets, part of the way through.
#[derive(Clone, Copy)]
pub(super) enum Message {
    Send { id: u64, filled: u32 },
    Write { rest: Extent, len: u32 },
}

/// A receive whose message has ended.
struct Filled {
    id: u64,
    len: u32,
}

fn require(holds: bool) -> Result<(), Obstacle> {
    if holds { Ok(()) } else { Err(Obstacle::Invalid) }
}

impl Responder {
    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        header: &Header,
        request: Request,
        payload: &[u8],
        shared: &mut Resources,
    ) -> Result<(), Obstacle> {
        let (is_last, receive, opcode, immediate) = match request {
            Request::Send { part, immediate } => {
                (part.is_last, self.send(part, payload, shared)?, Opcode::Receive, immediate)
            }
            Request::Write { to, is_last, immediate } => {
                let receive = self.write(to, is_last, immediate.is_some(), payload, shared)?;
                (is_last, receive, Opcode::ReceiveWrite, immediate)
            }
            _ if self.message.is_some() || !payload.is_empty() => return Err(Obstacle::Invalid),
            Request::Read(_) | Request::Atomic(..) if self.replies.is_full() => {
                return Err(Obstacle::Busy);
            }
            Request::Read(extent) => return self.read(extent, shared),
            Request::Atomic(at, update) => return self.atomic(at, update, shared),
            Request::SendInvalidate { .. } | Request::Unknown(_) => return Err(Obstacle::Invalid),
        };
        if let Some(Filled { id, len }) = receive {
            let completion = Completion::success(id, self.inbox.qp, opcode, len, immediate);
            shared.completions.push(self.inbox.cq, completion, header.is_solicited);
        }
        self.replies.accept(self.expected, is_last, header.wants_ack);
        self.expected += 1;
        Ok(())
    }

    /// Every packet of a message but the last is full.
    fn check_len(&self, is_last: bool, payload: &[u8]) -> Result<u32, Obstacle> {
        let (len, mtu) = (payload.len() as u32, self.agreed.mtu.bytes());
        require(len == mtu || is_last && len < mtu).map(|()| len)
    }

    #[inline(always)]
    fn send(
        &mut self,
        part: Part,
        payload: &[u8],
        shared: &mut Resources,
    ) -> Result<Option<Filled>, Obstacle> {
        let len = self.check_len(part.is_last, payload)?;
        let (id, offset) = match (self.message, part.is_first) {
            (None, true) => (
                shared.receives.take(self.inbox.rq, &mut self.list).ok_or(Obstacle::NotReady)?,
                0,
            ),
            (Some(Message::Send { id, filled }), false) => (id, filled),
            _ => return Err(Obstacle::Invalid),
        };
        let filled = offset + len;
        self.message = Some(Message::Send { id, filled });
        let room = self.list.iter().map(|entry| entry.len).fold(0, u32::saturating_add);
        if filled > room.min(self.agreed.max_message) {
            return Err(Obstacle::ShortReceive);
        }
        shared
            .keys
            .scatter(self.inbox.rq_domain, &self.list, offset, payload)
            .ok_or(Obstacle::BadReceive)?;
        Ok(self.message.take_if(|_| part.is_last).map(|_| Filled { id, len: filled }))
    }

    #[inline(always)]
    fn write(
        &mut self,
        to: Option<Extent>,
        is_last: bool,
        takes_a_receive: bool,
        payload: &[u8],
        shared: &mut Resources,
    ) -> Result<Option<Filled>, Obstacle> {
        let part = self.check_len(is_last, payload)?;
        let (rest, len) = match (self.message, to) {
            (None, Some(whole)) => (whole, whole.len),
            (Some(Message::Write { rest, len }), None) => (rest, len),
            _ => return Err(Obstacle::Invalid),
        };
        require(if is_last { part == rest.len } else { part < rest.len })?;
        // All that remains is checked each time, so a write that will not fit changes nothing.
        let sink =
            shared.keys.remote_sink(self.domain, rest.at, rest.len).ok_or(Obstacle::Access)?;
        let take = || shared.receives.take(self.inbox.rq, &mut self.list).ok_or(Obstacle::NotReady);
        let receive = takes_a_receive.then(take).transpose()?;
        // As with a card, a program that watches memory for one write then finds the earlier ones.
        barrier::before_publishing();
        transfer([Source::from(payload)], [sink]);
        self.message = (!is_last).then(|| Message::Write { rest: rest.after(part), len });
        Ok(receive.map(|id| Filled { id, len }))
    }

    fn read(&mut self, extent: Extent, shared: &Resources) -> Result<(), Obstacle> {
        require(extent.len <= self.agreed.max_message)?;
        shared.keys.remote_source(self.domain, extent.at, extent.len).ok_or(Obstacle::Access)?;
        self.replies.push(self.expected, Fetch::Read(extent));
        self.expected += packets(extent.len, self.agreed.mtu.bytes());
        Ok(())
    }

    fn atomic(
        &mut self,
        at: RemoteAddress,
        update: Update,
        shared: &Resources,
    ) -> Result<(), Obstacle> {
        require(at.address.is_multiple_of(8))?;
        let word = shared.keys.remote_word(self.domain, at).ok_or(Obstacle::Access)?;
        let old = match update {
            Update::FetchAdd(add) => word.fetch_add(add, SeqCst),
            Update::CompareSwap { expected, new } => {
                word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|found| found)
            }
        };
        if self.atomics.len() == usize::from(MAX_FETCHES) {
            self.atomics.pop_front();
        }
        self.atomics.push_back((self.expected, old));
        self.replies.push(self.expected, Fetch::Atomic(old));
        self.expected += 1;
        Ok(())
    }
}
