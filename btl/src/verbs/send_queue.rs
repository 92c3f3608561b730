//! A link's queue pair as a sender sees it: its slots, the frames that wait to be posted, which
//! requests are signalled, and what each completion releases.
//!
//! Requests are numbered from 1, and a completion retires its own request and all before it. A post
//! that holds a buffer or owes a report ends in a signalled request. The unsignalled tail that an
//! idle link keeps is shorter than half its queue, so a full queue always has a completion coming.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use byway_verbs::{
    Operation, Payload, Provider, QpAddress, QueuePair, Refusal, RemoteAddress, SendChain,
    SendFlags, Sge,
};

use super::chain::{self, Chain};
use super::frame;
use super::pool::Buffer;
use super::port::fault;
use super::reader::Reader;
use super::shared::Shared;
use crate::list::Direction;
use crate::{Convertor, Error, Link, Token};

/// The most frames that wait for one doorbell. More would leave the wire idle while they fill.
const CHAIN: usize = 4;

/// What is left to do when a request completes.
pub(super) enum CompletionAction {
    /// Free the buffer that it sent.
    Free(Buffer),
    /// Report a put from registered memory, or a chain of them.
    Put(Token),
    /// Report a chain of gets into registered memory, or puts that have been read back.
    Get(Token),
    /// Copy what was read to the caller's memory, and report the get.
    BouncedGet(Token, Buffer, Convertor),
    /// Report the word at the start of the buffer.
    Atomic(Token, Buffer),
    /// Report a flush.
    Flush(Token),
    /// Report that the link works.
    Probe,
}

impl CompletionAction {
    fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Free(buffer) | Self::BouncedGet(_, buffer, _) | Self::Atomic(_, buffer) => {
                Some(buffer)
            }
            Self::Put(_) | Self::Get(_) | Self::Flush(_) | Self::Probe => None,
        }
    }

    /// Whether the request counts against the limit on reads in flight.
    fn is_read(&self) -> bool {
        !matches!(self, Self::Free(_) | Self::Put(_))
    }
}

/// What the sink must hear of a request that has completed.
pub(super) enum Report {
    Completed(Token, u64),
    Probed,
}

/// The queue pair that a chain is to go on.
#[derive(Clone, Copy)]
pub(super) enum Route {
    Main,
    Reader,
}

/// A frame that has its buffer and its slot, and has yet to be posted.
struct HeldFrame {
    buffer: Buffer,
    len: usize,
}

pub(super) struct SendQueue<P: Provider> {
    qp: QueuePair<P>,
    /// It shares the long gets, and stops with the queue pair.
    reader: Option<Box<Reader<P>>>,
    link: Link,
    /// Whether the queue pair is in the error state.
    has_stopped: bool,
    /// Whether it is on Byway's own engine, where an acknowledgement costs as much as a message.
    is_on_engine: bool,
    /// Oldest first. The last may still grow.
    held: Vec<HeldFrame>,
    /// Slots that are not reserved.
    slots: u32,
    /// Send buffers that its frames and requests hold.
    buffers: u32,
    /// Reads and atomics in flight. A chain of reads counts as one.
    reads: u8,
    /// Requests posted since the last signalled one.
    tail: u32,
    longest_tail: u32,
    /// The numbers of the last request posted, and of the last retired.
    posted: u64,
    retired: u64,
    /// The numbers of the last write posted, and of the last flush retired.
    last_write: u64,
    last_flush: u64,
    /// The number of the last request whose completion the sink must hear of.
    last_reported: u64,
    /// The number of the last request of the last chain.
    last_chained: u64,
    actions: VecDeque<(u64, CompletionAction)>,
}

impl<P: Provider> SendQueue<P> {
    pub(super) fn new(
        qp: QueuePair<P>,
        reader: Option<QueuePair<P>>,
        link: Link,
        is_on_engine: bool,
    ) -> Self {
        let slots = qp.capacity().depth;
        Self {
            qp,
            reader: reader.map(Reader::new).map(Box::new),
            link,
            has_stopped: false,
            is_on_engine,
            held: Vec::with_capacity(CHAIN),
            slots,
            buffers: 0,
            reads: 0,
            tail: 0,
            longest_tail: slots.saturating_sub(1) / 2,
            posted: 0,
            retired: 0,
            last_write: 0,
            last_flush: 0,
            last_reported: 0,
            last_chained: 0,
            actions: VecDeque::with_capacity(slots as usize),
        }
    }

    #[inline(always)]
    pub(super) fn qp(&self) -> &QueuePair<P> {
        &self.qp
    }

    pub(super) fn reader(&self) -> Option<&QueuePair<P>> {
        self.reader.as_deref().map(Reader::qp)
    }

    /// Connects the queue pair, and gives what the two devices agreed on. The reader stays idle
    /// unless the peer has one too.
    pub(super) fn connect(
        &mut self,
        (peer, their_reader): (&QpAddress, Option<&QpAddress>),
        patience: Duration,
    ) -> Result<byway_verbs::Connection, Error> {
        let connect = |qp: &mut QueuePair<P>, peer| {
            qp.set_patience(patience);
            qp.connect(peer)
        };
        if let Some((reader, theirs)) = self.reader.as_mut().zip(their_reader) {
            connect(reader.qp_mut(), theirs)?;
        }
        Ok(connect(&mut self.qp, peer)?)
    }

    /// Posts receives on the queue pair's own queue. One that has stopped would only flush them.
    ///
    /// # Safety
    /// As for [`QueuePair::post_receives`].
    pub(super) unsafe fn post_receives(
        &mut self,
        receives: impl Iterator<Item = (u64, [Sge; 1])>,
        shared: &mut Shared<P>,
    ) {
        if !self.has_stopped
            // SAFETY: passed on to the caller.
            && let Err(error) = unsafe { self.qp.post_receives(receives) }
        {
            self.fail_post(error.refusal, shared);
        }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.has_stopped
    }

    /// Moves the queue pair to the error state.
    pub(super) fn stop(&mut self) {
        if mem::replace(&mut self.has_stopped, true) {
            return;
        }
        for qp in self.reader.as_deref_mut().map(Reader::qp_mut).into_iter().chain([&mut self.qp]) {
            // It fails only with the whole device, which then moves no more bytes either.
            if let Err(error) = qp.abort() {
                tracing::debug!(%error, "cannot stop a queue pair");
            }
        }
    }

    /// Stops the queue pair, and lists its first failure for a poll to report. If it is not yet
    /// connected, the caller hears of the failure from `connect` instead.
    #[cold]
    pub(super) fn fail(&mut self, error: Error, shared: &mut Shared<P>) {
        if !self.has_stopped && self.qp.connection().is_some() {
            shared.work.add_failure(self.link, error);
        }
        self.stop();
    }

    #[cold]
    #[inline(never)]
    fn fail_post(&mut self, refusal: Refusal, shared: &mut Shared<P>) {
        let error = fault(self.qp.device(), format_args!("cannot post a work request: {refusal}"));
        self.fail(error, shared);
    }

    #[inline(always)]
    pub(super) fn fits_inline(&self, len: usize) -> bool {
        len <= self.qp.capacity().inline as usize
    }

    #[inline(always)]
    pub(super) fn has_slot(&self) -> bool {
        self.slots > 0
    }

    /// Whether one more request has a slot here and an entry in the completion queue.
    #[inline(always)]
    pub(super) fn has_room(&self, shared: &Shared<P>) -> bool {
        self.has_slot() && shared.entries.has(1)
    }

    /// A device would queue a read past the limit, but would stall every fragment behind it.
    pub(super) fn has_room_to_read(&self, shared: &Shared<P>) -> bool {
        self.has_room(shared)
            && self.qp.connection().is_some_and(|agreed| self.reads < agreed.initiator_reads)
    }

    /// How many writes there is room for, if a read is to follow them.
    pub(super) fn room_before_read(&self, shared: &Shared<P>) -> usize {
        match self.has_room_to_read(shared) {
            true => self.slots.min(shared.entries.free()) as usize - 1,
            false => 0,
        }
    }

    /// Follows the writes that were just posted with a read, and has that report them. So their segment
    /// cannot be given back while the read still needs it.
    #[inline(never)]
    pub(super) fn read_back(
        &mut self,
        (into, from): (Sge, RemoteAddress),
        token: Token,
        shared: &mut Shared<P>,
    ) {
        self.actions
            .pop_back_if(|(at, it)| *at == self.posted && matches!(it, CompletionAction::Put(_)));
        shared.counters.read_backs += 1;
        let read = Operation::Read { into: &[into], from };
        self.post(read, Some(CompletionAction::Get(token)), shared);
    }

    /// Where a chain for the first of `pieces` would go now, and how many it would take. Gets go to
    /// the reader if that has less to do, but never overtake a write.
    pub(super) fn route(
        &self,
        direction: Direction,
        pieces: usize,
        shared: &Shared<P>,
    ) -> Option<(Route, usize)> {
        let depth = self.qp.capacity().depth;
        let wanted = pieces.min(chain::longest(depth)) as u32;
        if direction == Direction::Read {
            let others = if self.needs_flush() { 0 } else { self.reads };
            if let Some(count) = self.reader.as_ref().and_then(|it| it.room(wanted, others, shared))
            {
                return Some((Route::Reader, count as usize));
            }
            self.has_room_to_read(shared).then_some(())?;
        }
        let room = self.slots.saturating_sub(chain::spared(depth)).min(shared.entries.free());
        // Only the end of another chain is sure to make more room, so a lone one takes what there is.
        let is_alone = self.last_chained <= self.retired && self.has_room(shared);
        let count = chain::length(wanted, room).or(is_alone.then_some(room.max(1)))?;
        Some((Route::Main, count as usize))
    }

    /// Posts a chain on the [route](Self::route) that was just found for it. There must be no held frame.
    pub(super) fn post_chain(
        &mut self,
        route: Route,
        chain: &Chain<P>,
        token: Token,
        shared: &mut Shared<P>,
    ) {
        let (count, counters) = (chain.len(), &mut shared.counters);
        let (counter, action) = match chain.direction {
            Direction::Read => (&mut counters.rdma_reads, CompletionAction::Get(token)),
            Direction::Write => (&mut counters.rdma_writes, CompletionAction::Put(token)),
        };
        *counter += u64::from(count);
        let posted = if let (Route::Reader, Some(reader)) = (route, &mut self.reader) {
            reader.read(chain, token, shared)
        } else {
            self.reserve_slots(count, shared);
            self.account_for_post(count, true, shared);
            self.await_last(action);
            self.last_chained = self.posted;
            if chain.direction == Direction::Write {
                self.last_write = self.posted;
            }
            chain.post(&mut self.qp, self.posted)
        };
        posted.unwrap_or_else(|refusal| self.fail_post(refusal, shared));
    }

    /// Ends the reader's oldest chain, which the device has completed.
    #[cold]
    pub(super) fn retire_shared_read(&mut self, shared: &mut Shared<P>) -> Option<Token> {
        self.reader.as_mut()?.retire(shared)
    }

    /// Whether a write has been posted that no completed flush has followed.
    pub(super) fn needs_flush(&self) -> bool {
        self.last_write > self.last_flush
    }

    /// Whether the pool has a buffer for this link as it is, without growing.
    #[inline]
    pub(super) fn finds_buffer(&self, shared: &Shared<P>) -> bool {
        shared.buffers.has_buffer_for(self.buffers)
    }

    /// Takes a send buffer, which must come back in a [`CompletionAction`].
    #[inline]
    pub(super) fn take_buffer(&mut self, shared: &mut Shared<P>) -> Option<Buffer> {
        shared.buffers.take(self.buffers).inspect(|_| self.buffers += 1)
    }

    #[inline(always)]
    fn reserve_slots(&mut self, count: u32, shared: &mut Shared<P>) {
        self.slots -= count;
        shared.entries.reserve(count);
    }

    #[inline(always)]
    pub(super) fn holds_frames(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether the held frames must be posted before another is started.
    pub(super) fn is_chain_full(&self) -> bool {
        self.held.len() == CHAIN
    }

    /// Starts an empty held frame, for which there must be room, unless there is no buffer for it.
    #[inline]
    pub(super) fn start_frame(&mut self, shared: &mut Shared<P>) -> bool {
        let Some(buffer) = self.take_buffer(shared) else { return false };
        self.reserve_slots(1, shared);
        self.held.push(HeldFrame { buffer, len: 0 });
        true
    }

    /// Whether the last held frame has room for `size` more bytes.
    #[inline(always)]
    pub(super) fn can_extend_frame(&self, size: usize) -> bool {
        self.held.last().is_some_and(|frame| frame.len + size <= frame.buffer.bytes().len())
    }

    /// Adds `size` bytes to the last held frame, for the caller to fill.
    #[inline(always)]
    pub(super) fn extend_frame(&mut self, size: usize) -> Option<&mut [u8]> {
        let HeldFrame { buffer, len } = self.held.last_mut()?;
        let start = mem::replace(len, *len + size);
        Some(&mut buffer.bytes_mut()[start..*len])
    }

    /// Posts the held frames, of which there must be some, with one doorbell. The first frame
    /// returns `credits`.
    pub(super) fn post_frames(&mut self, mut credits: u32, shared: &mut Shared<P>) {
        let (first, count) = (self.posted + 1, self.held.len() as u32);
        let holds_buffers = self.held.iter().any(|frame| !self.fits_inline(frame.len));
        let can_wait = self.is_on_engine && shared.buffers.can_lend_more(self.buffers);
        let mut last_flags = self.account_for_post(count, holds_buffers && !can_wait, shared);
        if holds_buffers && last_flags.is_empty() {
            // It still counts towards the tail, so one that is hurried follows before slots run out.
            shared.counters.signalled += 1;
            last_flags = SendFlags::SIGNALLED | SendFlags::UNHURRIED;
        }
        let mut chain = SendChain::new();
        let built =
            (first..).zip(&self.held).try_for_each(|(number, HeldFrame { buffer, len })| {
                let (start, kind) = frame::shorten(&buffer.bytes()[..*len]);
                let data = match self.fits_inline(*len) {
                    true => Payload::Inline(&[&buffer.bytes()[start..*len]]),
                    false => Payload::Registered(&[buffer.entry().truncated(*len).skip(start)]),
                };
                let flags = if number == self.posted { last_flags } else { SendFlags::empty() };
                let immediate = Some(kind | mem::take(&mut credits));
                chain.push(number, flags, Operation::Send { data, immediate })
            });
        let posted = built.and_then(|()| self.qp.post_chain(&mut chain).map_err(|it| it.refusal));
        let inline = self.qp.capacity().inline as usize;
        for (number, HeldFrame { buffer, len }) in (first..).zip(self.held.drain(..)) {
            if len <= inline {
                shared.counters.inline_sends += 1;
                shared.buffers.give_back(buffer);
                self.buffers -= 1;
            } else {
                self.actions.push_back((number, CompletionAction::Free(buffer)));
            }
        }
        posted.unwrap_or_else(|refusal| self.fail_post(refusal, shared));
    }

    /// Posts one request. There must be room for it, and no held frame.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        operation: Operation<'_, '_>,
        action: Option<CompletionAction>,
        shared: &mut Shared<P>,
    ) {
        self.reserve_slots(1, shared);
        let flags = self.account_for_post(1, action.is_some(), shared);
        if let Operation::Write { .. } = operation {
            self.last_write = self.posted;
        }
        if let Some(action) = action {
            self.await_last(action);
        }
        if let Err(refusal) = self.qp.post(self.posted, flags, operation) {
            self.fail_post(refusal, shared);
        }
    }

    /// Has `action` done when the request that was numbered last completes.
    #[inline(always)]
    fn await_last(&mut self, action: CompletionAction) {
        if !matches!(action, CompletionAction::Free(_)) {
            self.last_reported = self.posted;
        }
        self.reads += u8::from(action.is_read());
        self.actions.push_back((self.posted, action));
    }

    /// Numbers and counts a post of `count` requests, and gives the flags for the last of them.
    #[inline(always)]
    fn account_for_post(&mut self, count: u32, awaited: bool, shared: &mut Shared<P>) -> SendFlags {
        self.posted += u64::from(count);
        shared.counters.doorbells += 1;
        shared.counters.chained_requests += u64::from(count - 1);
        if !awaited && self.tail + count <= self.longest_tail && shared.entries.extend_tail(count) {
            self.tail += count;
            return SendFlags::empty();
        }
        std::hint::cold_path();
        shared.entries.end_tail(mem::take(&mut self.tail));
        shared.counters.signalled += 1;
        SendFlags::SIGNALLED
    }

    /// Whether a request in flight will have a [`Report`].
    #[inline]
    pub(super) fn owes_reports(&self) -> bool {
        self.last_reported > self.retired
    }

    /// Frees the slots of the requests up to `number`, which came from the device.
    #[inline(always)]
    pub(super) fn retire(&mut self, number: u64, shared: &mut Shared<P>) {
        let count = number.min(self.posted).saturating_sub(self.retired);
        self.retired += count;
        self.slots += count as u32;
        shared.entries.release(count as u32);
    }

    /// Carries out the actions of retired requests, up to the next one that has a report.
    #[inline(always)]
    pub(super) fn next_report(&mut self, shared: &mut Shared<P>) -> Option<Report> {
        if self.actions.is_empty() { None } else { self.run_actions(shared) }
    }

    #[inline(never)]
    fn run_actions(&mut self, shared: &mut Shared<P>) -> Option<Report> {
        loop {
            let (number, action) = self.actions.pop_front_if(|(at, _)| *at <= self.retired)?;
            if let Some(report) = self.run_action(number, action, shared) {
                return Some(report);
            }
        }
    }

    fn run_action(
        &mut self,
        number: u64,
        mut action: CompletionAction,
        shared: &mut Shared<P>,
    ) -> Option<Report> {
        self.reads -= u8::from(action.is_read());
        let report = match &mut action {
            CompletionAction::Free(_) => None,
            CompletionAction::Put(token) | CompletionAction::Get(token) => {
                Some(Report::Completed(*token, 0))
            }
            CompletionAction::BouncedGet(token, buffer, target) => {
                // SAFETY: the target of a get stays writable until the get is reported.
                unsafe { target.unpack(buffer.bytes()) };
                Some(Report::Completed(*token, 0))
            }
            CompletionAction::Atomic(token, buffer) => {
                let old = buffer.bytes().first_chunk().expect("a buffer holds a word");
                Some(Report::Completed(*token, u64::from_ne_bytes(*old)))
            }
            CompletionAction::Flush(token) => {
                self.last_flush = number;
                Some(Report::Completed(*token, 0))
            }
            CompletionAction::Probe => Some(Report::Probed),
        };
        if let Some(buffer) = action.into_buffer() {
            self.buffers -= 1;
            shared.buffers.give_back(buffer);
        }
        report
    }

    /// Destroys the queue pair, and then gives back all that its frames and requests held.
    pub(super) fn destroy(self, shared: &mut Shared<P>) {
        shared.entries.release(self.qp.capacity().depth - self.slots);
        shared.entries.end_tail(self.tail);
        drop(self.qp);
        self.reader.into_iter().for_each(|reader| reader.destroy(shared));
        let posted = self.actions.into_iter().filter_map(|(_, action)| action.into_buffer());
        for buffer in posted.chain(self.held.into_iter().map(|frame| frame.buffer)) {
            shared.buffers.give_back(buffer);
        }
    }
}
