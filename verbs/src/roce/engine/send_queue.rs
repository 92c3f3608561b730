//! A send queue: the requests that are posted and not finished, and the packets that each takes.
//!
//! It keeps every request until its last packet is acknowledged, so that any packet can be built
//! again. All its memory is allocated when it is made.

use std::cell::Cell;
use std::collections::VecDeque;

use super::queues::{Completions, CqId};
use super::sequence::Sequence;
use crate::provider::{Action, SendRequest};
use crate::{
    Completion, LocalKey, Opcode, QpNumber, Refusal, SendCapacity, SendFlags, Sge, Status,
};

/// A request.
#[derive(Clone, Copy)]
pub struct Work {
    id: u64,
    pub action: Action,
    pub flags: SendFlags,
    /// `u32::MAX` if it is longer, which no port allows.
    pub len: u32,
    /// Its packets; for a read, those of the response.
    pub first: Sequence,
    pub end: Sequence,
    /// Where its inline data or its list is.
    slot: u32,
    /// `None` for inline data.
    entries: Option<u8>,
}

impl Work {
    /// Whether it is finished by a response of its own, and not by an ACK.
    pub fn fetches(&self) -> bool {
        !matches!(self.action, Action::Send { .. } | Action::Write { .. })
    }

    fn opcode(&self) -> Opcode {
        match self.action {
            Action::Send { .. } => Opcode::Send,
            Action::Write { .. } => Opcode::Write,
            Action::Read { .. } => Opcode::Read,
            Action::CompareSwap { .. } => Opcode::CompareSwap,
            Action::FetchAdd { .. } => Opcode::FetchAdd,
        }
    }
}

/// A request's local memory.
pub enum Data<'a> {
    Inline(&'a [u8]),
    Registered(&'a [Sge]),
}

pub struct SendQueue {
    works: VecDeque<Work>,
    /// Where in `works` the next packet to be sent probably is.
    cursor: Cell<usize>,
    capacity: SendCapacity,
    /// A slot in each for every request, used in turn.
    inline: Box<[u8]>,
    lists: Box<[Sge]>,
    next_slot: u32,
    qp: QpNumber,
    cq: CqId,
}

impl SendQueue {
    pub fn new(capacity: SendCapacity, qp: QpNumber, cq: CqId) -> Self {
        let depth = capacity.depth as usize;
        let unused = Sge { address: 0, len: 0, key: LocalKey(0) };
        Self {
            works: VecDeque::with_capacity(depth),
            cursor: Cell::new(0),
            capacity,
            inline: vec![0; depth * capacity.inline as usize].into(),
            lists: vec![unused; depth * capacity.entries as usize].into(),
            next_slot: 0,
            qp,
            cq,
        }
    }

    /// Copies a request, whose packets start at `first` if the queue is empty.
    #[inline]
    pub fn push(
        &mut self,
        request: &SendRequest,
        first: Sequence,
        mtu: u32,
    ) -> Result<(), Refusal> {
        if self.works.len() == self.capacity.depth as usize {
            return Err(Refusal::Full);
        }
        let slot = self.next_slot;
        self.next_slot = if slot + 1 < self.capacity.depth { slot + 1 } else { 0 };
        let (len, entries) = if let Some(pieces) = request.inline() {
            let room = &mut self.inline[(slot * self.capacity.inline) as usize..];
            let len = pieces.fold(0, |len, piece| {
                room[len..][..piece.len()].copy_from_slice(piece);
                len + piece.len()
            });
            (len as u32, None)
        } else {
            let list = request.entries();
            let room = &mut self.lists[(slot * self.capacity.entries) as usize..];
            room[..list.len()].copy_from_slice(list);
            (
                list.iter().map(|entry| entry.len).fold(0, u32::saturating_add),
                Some(list.len() as u8),
            )
        };
        let first = self.works.back().map_or(first, |last| last.end);
        let (id, action, flags) = (request.id(), request.action(), request.flags());
        let end = first + super::packets(len, mtu);
        self.works.extend([Work { id, action, flags, len, first, end, slot, entries }]);
        Ok(())
    }

    pub fn oldest(&self) -> Option<&Work> {
        self.works.front()
    }

    /// The request that a packet belongs to, which must not be finished.
    #[inline]
    pub fn find(&self, packet: Sequence) -> Option<&Work> {
        self.works.get(self.place_of(packet))
    }

    /// As [`find`](Self::find), but quick for the packet after the one that was last sought.
    #[inline(always)]
    pub fn seek(&self, packet: Sequence) -> Option<&Work> {
        let place = self.cursor.get();
        let (place, work) = match self.works.get(place) {
            Some(work) if (work.first..work.end).contains(&packet) => (place, work),
            _ => {
                let place = self.place_of(packet);
                (place, self.works.get(place)?)
            }
        };
        self.cursor.set(place + usize::from(packet + 1 == work.end));
        Some(work)
    }

    fn place_of(&self, packet: Sequence) -> usize {
        match self.works.back() {
            Some(last) if packet < last.end => {
                self.works.partition_point(|work| work.end <= packet)
            }
            _ => self.works.len(),
        }
    }

    #[inline]
    pub fn data(&self, work: &Work) -> Data<'_> {
        let start = |stride: u32| (work.slot * stride) as usize;
        match work.entries {
            None => Data::Inline(&self.inline[start(self.capacity.inline)..][..work.len as usize]),
            Some(count) => {
                Data::Registered(&self.lists[start(self.capacity.entries)..][..count.into()])
            }
        }
    }

    /// Completes the oldest request.
    #[inline(always)]
    pub fn finish(&mut self, completions: &mut Completions) {
        self.cursor.set(self.cursor.get().saturating_sub(1));
        let is_signalled = |work: &Work| work.flags.contains(SendFlags::SIGNALLED);
        if let Some(work) = self.works.pop_front().filter(is_signalled) {
            let success = Completion::success(work.id, self.qp, work.opcode(), work.len, None);
            completions.push(self.cq, success, false);
        }
    }

    /// Fails the oldest request with `status`, and flushes the others.
    pub fn fail(&mut self, mut status: Status, completions: &mut Completions) {
        for work in self.works.drain(..) {
            completions.push(self.cq, Completion::failure(work.id, self.qp, status), false);
            status = Status::Flushed;
        }
    }
}
