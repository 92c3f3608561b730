//! The rendezvous: a message is announced, and moves when a receive has matched it.
//!
//! ```text
//! sender   -> Announce   with segments, if the data can be got
//! receiver    gets some of the data, and for the rest, if any:
//! receiver -> Clear      with segments, if the data can be put
//! sender   -> Data ..., or puts and then Written
//! receiver -> Finished
//! ```
//!
//! The receiver chooses. It gets everything if it can, unless the moving is done by CPUs. Then an
//! end that can map the other's buffer copies directly, or each takes half if both can. If neither
//! can, a [race](super::race) decides between halves and a pipeline. Any part that RDMA fails to
//! move is pipelined instead.
//!
//! A long buffer that is not registered yet is put in parts. Each end then registers one part while
//! others are on the wire, and neither has more than a few pinned.

use std::ops::Range;

use byway_btl::{Access, Btl};

use super::race::Way;
use super::receive::Content;
use crate::bml::{LaneSet, MAX_LANES, find_segment, is_segment_list};
use crate::clock::now;
use crate::connection::{Connection, MAX_OUTSTANDING, Outgoing};
use crate::dispatch::{Blocked, Dispatch};
use crate::engine::State;
use crate::error::Violation;
use crate::header::{Body, Label};
use crate::request::{Awaits, Requests, Sequel};
use crate::transfer::{CHUNK, Far, Motion, Transfer};
use crate::{Context, RequestId, Status};

/// Sends beyond this many to one peer are announced without being registered, which bounds what a
/// flood pins.
const MAX_REGISTERED: usize = 128;
/// A receiver asks for a message in a few ranges at most.
const MAX_CLEARS: u32 = 16;
/// The parts of one message that are under way at once.
const PARTS: usize = 3;

const WRITABLE: Access =
    Access { local_write: true, remote_read: false, remote_write: true, remote_atomic: false };

/// How directly a peer can reach a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Only through fragments.
    Packed,
    Contiguous,
    /// It also lies in a file that a local peer can map.
    Mappable,
}

impl From<u8> for Reach {
    fn from(byte: u8) -> Self {
        [Self::Contiguous, Self::Mappable]
            .into_iter()
            .find(|&reach| reach as u8 == byte)
            .unwrap_or(Self::Packed)
    }
}

/// What an announcement says of the sender's side.
pub struct Rendezvous {
    pub(super) send: RequestId,
    reach: Reach,
    segments: Vec<u8>,
}

impl Rendezvous {
    /// Binds the announced message to a receive. The caller schedules the connection.
    pub(super) fn begin(
        self,
        requests: &mut Requests,
        connection: &mut Connection,
        id: RequestId,
        status: Status,
    ) {
        let request = &mut requests[id];
        request.accept(status);
        request.extras.sequel = Sequel::Finish { send: self.send, is_raced: false };
        request.holds += 1;
        connection.operations += 1;
        connection.enqueue(Outgoing::Answer(id, self));
    }
}

fn check_segments(segments: &[u8]) -> Result<(), Violation> {
    is_segment_list(segments, MAX_LANES)
        .then_some(())
        .ok_or(Violation("a garbled list of segments"))
}

impl State {
    pub fn announced(
        &mut self,
        connection: &mut Connection,
        context: Context,
        status: Status,
        (send, reach): (RequestId, Reach),
        segments: &[u8],
    ) -> Result<(), Violation> {
        check_segments(segments)?;
        if connection.announced.len() >= MAX_OUTSTANDING || connection.announced.contains_key(&send)
        {
            return Err(Violation("too many announcements"));
        }
        let segments = self.pool.copy(segments, segments.len());
        let rendezvous = Rendezvous { send, reach, segments };
        if let Some(id) = self.match_posted(connection, context, &status) {
            rendezvous.begin(&mut self.requests, connection, id, status);
            connection.schedule(&mut self.agenda);
        } else {
            let node = self.store(connection, (context, status), Content::Announced(rendezvous));
            connection.announced.insert(send, node);
        }
        Ok(())
    }

    /// Drops an announcement at its sender's wish, unless it has been matched.
    pub fn withdrawn(&mut self, connection: &mut Connection, send: RequestId) {
        if let Some(node) = connection.announced.remove(&send) {
            self.unexpected.remove(node);
            connection.reply(Body::Withdrawn { send }, &mut self.agenda);
        }
    }

    /// Starts to move the range of a send that its receiver has asked for.
    pub fn cleared(
        &mut self,
        connection: &mut Connection,
        send: RequestId,
        (receive, base): (RequestId, usize),
        range: Range<usize>,
        segments: &[u8],
    ) -> Result<(), Violation> {
        check_segments(segments)?;
        let request = self.requests.named_by(connection.peer, send)?;
        let is_announced = request.extras.sequel == Sequel::Send && request.awaits == Awaits::Word;
        if !is_announced
            || range.is_empty()
            || base > range.start
            || range.end > request.buffer.remaining()
            || request.holds > MAX_CLEARS
        {
            return Err(Violation("a request for data that was not offered"));
        }
        let far = (Far::Message(receive, base), self.pool.copy(segments, segments.len()));
        let put = Transfer::new((connection.peer, send), Motion::Put, range, far);
        self.start_transfer(connection, put);
        Ok(())
    }
}

impl<B: Btl> Dispatch<'_, B> {
    fn reach_of(&self, id: RequestId) -> Reach {
        match self.memory_of(id) {
            None => Reach::Packed,
            Some(memory) if self.rails.registry.is_mappable(memory) => Reach::Mappable,
            Some(_) => Reach::Contiguous,
        }
    }

    /// Announces a send. Only a long one is worth RDMA.
    pub(super) fn announce(&mut self, id: RequestId, is_long: bool) -> Result<(), Blocked> {
        let request = &self.state.requests[id];
        let (label, context) = (Label::of(&request.status), request.context);
        let reach = if is_long { self.reach_of(id) } else { Reach::Packed };
        if reach != Reach::Packed
            && self.connection.operations <= MAX_REGISTERED
            && !self.wants_parts(id)
        {
            let lanes =
                LaneSet::of(&self.connection.lanes, |lane| lane.rdma.is_some_and(|it| it.get));
            self.register(id, lanes, Access { remote_read: true, ..Access::default() });
        }
        let body = Body::Announce { label, send: id, reach: reach as u8 };
        self.send_with_segments(body, context, Some(id))?;
        self.state.requests[id].awaits = Awaits::Word;
        Ok(())
    }

    /// Chooses how a matched message comes, and sets that going.
    pub fn answer(&mut self, receive: RequestId, rendezvous: Rendezvous) {
        let Rendezvous { send, reach, segments } = rendezvous;
        let request = &mut self.state.requests[receive];
        let len = request.received_len();
        let is_direct = reach != Reach::Packed && len > 0 && request.buffer.address().is_some();
        request.awaits = if len > 0 { Awaits::Bytes(len) } else { Awaits::Nothing };

        let lanes = &self.connection.lanes;
        let mut can_get = is_direct
            && lanes.iter().any(|lane| {
                lane.rdma.is_some_and(|it| it.get)
                    && find_segment(&segments, lane.remote_rail).is_some()
            });
        let can_map = lanes.iter().any(|lane| lane.rdma.is_some_and(|it| it.map));
        let mut put_lanes = LaneSet::of(lanes, |lane| {
            is_direct && lane.rdma.is_some_and(|it| it.put && (it.cpu_driven || !can_get))
        });
        if is_direct && !can_get && self.wants_parts(receive) {
            tracing::trace!(peer = %self.connection.peer, len, "matched a rendezvous, in parts");
            self.state.pool.recycle(segments);
            return self.begin_parts(receive, len);
        }
        if can_get && !put_lanes.is_empty() {
            let [theirs, ours] =
                [reach, self.reach_of(receive)].map(|it| can_map && it == Reach::Mappable);
            let is_split = !theirs && !ours && self.enter_race(receive, send) == Way::Split;
            can_get = theirs || is_split;
            put_lanes = if ours || is_split { put_lanes } else { LaneSet::default() };
        }
        let by_put = !self.register(receive, put_lanes, WRITABLE).is_empty();
        let ours = match (can_get, by_put) {
            (false, _) => 0,
            (true, true) => (len / 2) & !4095,
            (true, false) => len,
        };
        tracing::trace!(peer = %self.connection.peer, len, by_get = ours, by_put, "matched a rendezvous");

        if ours < len {
            let clear =
                Outgoing::Clear { send, receive, offset: ours, len: len - ours, base: 0, by_put };
            self.connection.backlog.push_front(clear);
        }
        if ours > 0 {
            let far = (Far::Message(send, 0), segments);
            let get = Transfer::new((self.connection.peer, receive), Motion::Get, 0..ours, far);
            self.state.start_transfer(self.connection, get);
        } else {
            self.state.pool.recycle(segments);
        }
        self.state.requests.release(receive);
    }

    fn enter_race(&mut self, receive: RequestId, send: RequestId) -> Way {
        let request = &mut self.state.requests[receive];
        request.extras.sequel = Sequel::Finish { send, is_raced: true };
        self.connection.race.get_or_insert_default().enter(request.received_len(), now())
    }

    /// Queues the first parts of a receive of `len` bytes. A queued part holds the whole.
    fn begin_parts(&mut self, whole: RequestId, len: usize) {
        self.state.requests[whole].awaits = Awaits::Nothing;
        for offset in (0..len).step_by(CHUNK).take(PARTS) {
            self.state.requests[whole].holds += 1;
            self.connection.enqueue(Outgoing::Part(whole, offset));
        }
        self.state.requests.release(whole);
    }

    /// Makes a receive of its own for the part at `offset`, which will queue a later part in turn.
    pub fn ask_for_part(&mut self, whole: RequestId, offset: usize) {
        let request = &mut self.state.requests[whole];
        let Sequel::Finish { send, .. } = request.extras.sequel else {
            unreachable!("it is a rendezvous")
        };
        let end = request.received_len();
        let (len, next) = (CHUNK.min(end - offset), offset + PARTS * CHUNK);
        // SAFETY: the whole is held, so its buffer is there.
        let buffer = unsafe { request.buffer.slice(offset, len) };
        let receive =
            self.state.start_part(self.connection, whole, buffer, (next < end).then_some(next));
        self.state.requests[receive].awaits = Awaits::Bytes(len);
        self.state.requests.release(whole);

        let lanes = LaneSet::of(&self.connection.lanes, |lane| lane.rdma.is_some_and(|it| it.put));
        let by_put = !self.register(receive, lanes, WRITABLE).is_empty();
        let clear = Outgoing::Clear { send, receive, offset, len, base: offset, by_put };
        self.connection.backlog.push_front(clear);
    }
}
