//! Moving a planned transfer, a piece at a time.
//!
//! Striping needs no estimate of rates: each lane has only a few pieces in flight, and the next
//! piece goes to a lane that has room. So each carries in proportion to what it achieves.

use byway_btl::{Atomic, Attempt, Btl, Local, Remote, Source};

use super::{Far, Motion, Transfer, TransferId};
use crate::Context;
use crate::bml::{LaneSet, RailIndex, find_segment};
use crate::dispatch::{Blocked, Dispatch, Holder};
use crate::header::Body;
use crate::window::{MAX_FETCHING, NOT_THROUGH_NIC};

/// The pieces that a lane may have in flight, when it is alone and when it shares a transfer.
const DEPTH_ALONE: u32 = 64;
const DEPTH_STRIPED: u32 = 3;
/// A striped transfer is cut in this many pieces, within these sizes.
const PIECES: usize = 32;
pub const SMALLEST_PIECE: usize = 32 << 10;
const LARGEST_PIECE: usize = 1 << 20;

impl Transfer {
    /// Where the byte at `self.next` belongs by the peer's `rail`, and how many may follow it there.
    fn far_end(&self, rail: RailIndex) -> Option<(Remote<'_>, usize)> {
        let (offset, room) = match self.far {
            Far::Window(site) => {
                let stretch = site.layout.stretch(self.next);
                (site.offset + stretch.start, stretch.len)
            }
            Far::Message(_, base) => (self.next - base, usize::MAX),
            Far::Get(_) | Far::Nowhere => return None,
        };
        let start = find_segment(&self.segments, rail)?;
        Some((Remote::new(start.segment, start.offset.saturating_add(offset as u64)), room))
    }
}

impl<B: Btl> Dispatch<'_, B> {
    /// Starts the next piece on a lane that has room, trying the one longest unused first.
    pub(super) fn start_piece(
        &mut self,
        id: TransferId,
        mut lanes: LaneSet,
    ) -> Result<(), Blocked> {
        if self.is_spent() {
            return Err(Blocked);
        }
        let &mut Transfer { ref range, next, motion, .. } = self.transfer(id);
        let (range, mut depth) = (range.clone(), DEPTH_ALONE);
        let mut len = range.end - next;
        // Lanes may have gone or come back since the plan, and only RDMA is tied to its own.
        if !matches!(motion, Motion::Get | Motion::Put) {
            let active = LaneSet::of(&self.connection.lanes, |_| true);
            lanes = if lanes.is_several() { active } else { active.first() };
        }
        if lanes.is_several() {
            len = len.min((range.len() / PIECES).clamp(SMALLEST_PIECE, LARGEST_PIECE));
            depth = DEPTH_STRIPED;
        }
        for lane in lanes.iter_after(self.connection.last_lane) {
            if self.connection.lanes[lane].in_flight >= depth {
                continue;
            }
            let started = match motion {
                Motion::Get | Motion::Put => self.move_piece(id, lane, len),
                Motion::Atomic(operation, rail) => {
                    self.start_atomic(id, operation, rail).map(|()| len)
                }
                _ => self.stream_piece(id, lane, len),
            };
            if let Ok(len) = started {
                self.transfer(id).next += len;
                self.connection.last_lane = lane;
                self.rails[self.connection.lanes[lane].rail].counters.bulk_bytes += len as u64;
                return Ok(());
            }
        }
        Err(Blocked)
    }

    fn stream_piece(
        &mut self,
        id: TransferId,
        lane: usize,
        mut len: usize,
    ) -> Result<usize, Blocked> {
        let &mut Transfer { request, motion, far, next: position, .. } = self.transfer(id);
        let is_fetching = matches!(motion, Motion::Accumulate(_, Some(_)));
        let body = match (far, motion) {
            (Far::Message(request, base), _) => Body::Data { request, offset: position - base },
            (Far::Get(request), _) => Body::Data { request, offset: position },
            (Far::Window(site), Motion::Accumulate(reduction, reply)) => {
                // A fragment takes all of a payload this short, so it ends between two elements.
                len = len.min(self.connection.lanes[lane].eager_limit.min(MAX_FETCHING) & !7);
                if is_fetching && self.connection.fetching + len > MAX_FETCHING {
                    return Err(Blocked);
                }
                let (site, reduction) = (site.describe(), reduction.describe());
                let (reply, is_fetching) = (reply.unwrap_or(request), is_fetching.into());
                Body::Accumulate { site, position, reduction, reply, is_fetching }
            }
            (Far::Window(site), _) => Body::Put { site: site.describe(), position },
            (Far::Nowhere, _) => unreachable!("a flush has no pieces"),
        };
        let header = self.encode(body, Context::USER);
        // SAFETY: the transfer holds its request, which keeps the buffer readable.
        let sent = unsafe {
            let mut data =
                Source::from_convertor(self.state.requests[request].buffer.slice(position, len));
            self.send_fragment(lane, header.as_bytes(), &mut data, Holder::Transfer(id))?;
            len - data.len()
        };
        self.connection.fetching += if is_fetching { sent } else { 0 };
        Ok(sent)
    }

    fn move_piece(&mut self, id: TransferId, lane: usize, len: usize) -> Result<usize, Blocked> {
        match self.attempt_piece(id, lane, len) {
            (_, Ok(None)) => Err(Blocked),
            (len, Ok(Some(posted))) => {
                self.hold(posted, Holder::Transfer(id), lane);
                self.spend(len);
                let transfer = &mut self.state.transfers[id.0 as usize];
                let counters = &mut self.rails[self.connection.lanes[lane].rail].counters;
                if transfer.motion == Motion::Get {
                    counters.get_bytes += len as u64;
                } else {
                    counters.put_bytes += len as u64;
                    // A window's puts are flushed when the user asks, unless they are held.
                    if transfer.is_held || matches!(transfer.far, Far::Message(..)) {
                        transfer.unflushed.insert(lane);
                    }
                }
                Ok(len)
            }
            (_, Err(error)) => {
                tracing::info!(peer = %self.connection.peer, %error, "copying from now on, as RDMA failed");
                self.connection.lanes[lane].rdma = None;
                let next = self.transfer(id).next;
                self.split(id, next).segments.clear();
                Ok(0)
            }
        }
    }

    /// Tries to put or get up to `len` bytes, and says how many that was.
    fn attempt_piece(&mut self, id: TransferId, lane: usize, len: usize) -> (usize, Attempt) {
        let (transfer, route) =
            (&self.state.transfers[id.0 as usize], &self.connection.lanes[lane]);
        let Some((rdma, (remote, room))) = route.rdma.zip(transfer.far_end(route.remote_rail))
        else {
            return (0, Err(byway_btl::Error::Unsupported("RDMA")));
        };
        let request = &mut self.state.requests[transfer.request];
        let len = len.min(room).min(rdma.max_transfer);
        // SAFETY: the transfer holds its request, and some of its range is left.
        let near = unsafe { request.buffer.slice(transfer.next, len).stretch() };
        let local = Local::new(
            std::ptr::slice_from_raw_parts_mut(near.start, near.len),
            transfer.grant.on(route.rail).or(request.extras.grant.on(route.rail)),
        );
        let (btl, token) = (&mut self.rails[route.rail].btl, Holder::Transfer(id).token(lane));
        // SAFETY: the range lies within the request's buffer, which the transfer holds until its
        // operations complete. The peer keeps the segment until we say that we are done.
        let attempt = unsafe {
            match transfer.motion {
                Motion::Get => btl.get(route.link, local, remote, token),
                _ => btl.put(route.link, local, remote, token),
            }
        };
        (near.len, attempt)
    }

    /// Nothing can stand in for a NIC's atomic, so one that cannot be done fails its request.
    fn start_atomic(&mut self, id: TransferId, op: Atomic, rail: RailIndex) -> Result<(), Blocked> {
        let (transfer, lanes) = (&self.state.transfers[id.0 as usize], &self.connection.lanes);
        let (request, holder) = (transfer.request, Holder::Transfer(id));
        let lane = LaneSet::of(lanes, |lane| lane.remote_rail == rail).iter().next();
        let failure = match lane.zip(transfer.far_end(rail)) {
            None if self.connection.expects_back(rail) => return Err(Blocked),
            None => NOT_THROUGH_NIC,
            Some((lane, (at, _))) => {
                let btl = &mut self.rails[lanes[lane].rail].btl;
                // SAFETY: the peer keeps the segment until we detach.
                match unsafe { btl.atomic(lanes[lane].link, op, at, holder.token(lane)) } {
                    Ok(posted) => {
                        self.hold(posted.ok_or(Blocked)?, holder, lane);
                        self.state.protocols.window_rdma += 1;
                        return Ok(());
                    }
                    Err(error) => error.into(),
                }
            }
        };
        self.state.requests[request].fail(failure);
        Ok(())
    }
}
