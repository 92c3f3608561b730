//! Choosing how a transfer goes: on which lanes, registered how, or in fragments after all.
//!
//! Memory that must be pinned is taken a chunk at a time, so that one chunk is registered while
//! the last is on the wire, and a transfer of any length pins little.

use byway_btl::{Access, Btl, Rdma, Region};

use super::pieces::SMALLEST_PIECE;
use super::{Attempt, Far, Motion, Transfer, TransferId};
use crate::RequestId;
use crate::bml::{Grant, Lane, LaneSet, Rails, find_segment};
use crate::connection::Outgoing;
use crate::dispatch::{Blocked, Dispatch};
use crate::header::Body;
use crate::request::Awaits;

/// Registering this much takes about as long as sending it at 100 Gb/s.
pub const CHUNK: usize = 1 << 20;
/// A connection's transfers wait while they have this much pinned.
const MAX_PINNED: usize = 3 * CHUNK;
/// Shorter blocks go faster packed than by an operation each.
const SMALLEST_BLOCK: usize = 16 << 10;

/// Extends `grant` to each of `wanted` that will have it, and returns those.
///
/// # Safety
/// The memory must stay valid for the access until the grant is revoked.
unsafe fn register<B: Btl>(
    (rails, lanes): (&mut Rails<B>, &[Lane]),
    mut wanted: LaneSet,
    grant: &mut Grant,
    (memory, access): (*mut [u8], Access),
) -> LaneSet {
    for lane in wanted.iter() {
        let region = Region::new(memory, None, access);
        // SAFETY: passed on to the caller.
        if let Err(error) = unsafe { grant.extend(rails, lanes[lane].rail, region) } {
            tracing::debug!(%error, len = memory.len(), "copying, as the buffer is not registered");
            wanted.remove(lane);
        }
    }
    wanted
}

impl<B: Btl> Dispatch<'_, B> {
    /// The memory of a contiguous request that its message fills.
    pub fn memory_of(&self, id: RequestId) -> Option<*mut [u8]> {
        let request = &self.state.requests[id];
        Some(std::ptr::slice_from_raw_parts_mut(request.buffer.address()?, request.received_len()))
    }

    /// Registers a request's buffer on each of `lanes` that will have it, and returns those.
    pub fn register(&mut self, id: RequestId, lanes: LaneSet, access: Access) -> LaneSet {
        let Some(memory) = self.memory_of(id) else { return LaneSet::default() };
        let grant = &mut self.state.requests[id].extras.grant;
        // SAFETY: a request keeps its buffer until it retires, which revokes the grant.
        unsafe { register((self.rails, &self.connection.lanes), lanes, grant, (memory, access)) }
    }

    /// Whether a request's buffer is too long to pin at once, and can be put in parts instead.
    pub fn wants_parts(&self, id: RequestId) -> bool {
        let is_apt = |lane: &Lane| lane.rdma.is_some_and(|rdma| rdma.put && rdma.pins());
        self.memory_of(id).is_some_and(|memory| {
            memory.len() > 2 * CHUNK
                && self.connection.lanes.iter().any(is_apt)
                && self.rails.registry.find(memory).is_none()
        })
    }

    pub(super) fn plan(&mut self, id: TransferId) -> Result<(), Blocked> {
        let motion = self.transfer(id).motion;
        let lanes = match motion {
            Motion::Flush if self.connection.puts.held > 0 => return Err(Blocked),
            Motion::Flush => self.plan_flush(id),
            Motion::Atomic(..) => LaneSet::of(&self.connection.lanes, |_| true).first(),
            Motion::Get | Motion::Put => match self.plan_rdma(id)? {
                lanes if lanes.is_empty() => self.plan_fragments(id),
                lanes => lanes,
            },
            Motion::Stream | Motion::Accumulate(..) => self.plan_fragments(id),
        };
        self.transfer(id).lanes = Some(lanes);
        Ok(())
    }

    fn plan_flush(&mut self, id: TransferId) -> LaneSet {
        let (transfer, puts) = (&mut self.state.transfers[id.0 as usize], &self.connection.puts);
        transfer.unflushed = LaneSet::of(&self.connection.lanes, |lane| {
            puts.some_direct && self.rails.attributes(lane.rail).rdma.is_some()
        });
        if puts.some_emulated {
            self.state.requests[transfer.request].awaits = Awaits::Word;
            self.connection.enqueue(Outgoing::Control(Body::Flush { request: transfer.request }));
        }
        LaneSet::default()
    }

    /// The lanes that can move a transfer by RDMA, on all of which it is then ready to go.
    fn plan_rdma(&mut self, id: TransferId) -> Result<LaneSet, Blocked> {
        let &mut Transfer { request, motion, far, next, ref range, .. } = self.transfer(id);
        let (len, mut buffer) = (range.len(), self.state.requests[request].buffer);
        // SAFETY: the transfer holds its request, which keeps the description alive.
        let span = unsafe { buffer.slice(next, len).span() };
        let far_block = match far {
            Far::Window(site) => site.layout.block_len(),
            _ if buffer.address().is_some() => len,
            _ => 0,
        };
        let is_coarse = |&(_, block): &(_, usize)| block.min(far_block) >= len.min(SMALLEST_BLOCK);
        let Some((memory, block)) = span.filter(is_coarse) else { return Ok(LaneSet::default()) };

        let (all, segments) =
            (&self.connection.lanes, &self.state.transfers[id.0 as usize].segments);
        let mut lanes = LaneSet::of(all, |lane| {
            lane.rdma.is_some_and(|rdma| if motion == Motion::Get { rdma.get } else { rdma.put })
                && find_segment(segments, lane.remote_rail).is_some()
        });
        if len < 2 * SMALLEST_PIECE {
            lanes = lanes.first();
        }
        let (longest, granted) = (block.min(far_block), &self.state.requests[request].extras.grant);
        let is_lacking = |lane: &Lane| {
            lane.rdma.is_some_and(|rdma: Rdma| longest > rdma.unregistered_limit)
                && granted.on(lane.rail).is_none()
        };
        if lanes.iter().any(|lane| is_lacking(&all[lane])) {
            lanes = self.pin(id, lanes, memory, buffer.address().is_some())?;
        }
        if !lanes.is_empty() {
            let protocols = &mut self.state.protocols;
            *match (far, motion) {
                (Far::Message(..), Motion::Get) => &mut protocols.rendezvous_get,
                (Far::Message(..), _) => &mut protocols.rendezvous_put,
                _ => &mut protocols.window_rdma,
            } += 1;
            if let (Far::Window(_), Motion::Put) = (far, motion) {
                let is_held = self.connection.failover.is_some();
                self.transfer(id).is_held = is_held;
                self.connection.puts.held += usize::from(is_held);
                self.connection.puts.some_direct |= !is_held;
            }
        }
        Ok(lanes)
    }

    /// Registers a transfer's memory, or its first chunk, and returns the lanes that took it.
    fn pin(
        &mut self,
        id: TransferId,
        lanes: LaneSet,
        mut memory: *mut [u8],
        is_contiguous: bool,
    ) -> Result<LaneSet, Blocked> {
        let whole = memory.len();
        if self.rails.registry.find(memory).is_none() {
            // One that is redone may have gone ahead of those that it would wait for.
            if self.connection.pinned >= MAX_PINNED && self.transfer(id).attempt == Attempt::First {
                return Err(Blocked);
            }
            if is_contiguous && memory.len() > CHUNK {
                memory = std::ptr::slice_from_raw_parts_mut(memory.cast(), CHUNK);
            }
        }
        let Transfer { motion, grant, .. } = &mut self.state.transfers[id.0 as usize];
        let access = Access { local_write: *motion == Motion::Get, ..Access::default() };
        // SAFETY: the transfer holds its request's buffer, and revokes the grant when it ends.
        let lanes = unsafe {
            register((self.rails, &self.connection.lanes), lanes, grant, (memory, access))
        };
        self.connection.pinned += grant.pinned();
        // What must be copied stays whole, since a sender serves only a few ranges at once.
        if memory.len() < whole && !lanes.is_empty() {
            let end = self.transfer(id).next + CHUNK;
            self.split(id, end);
        }
        Ok(lanes)
    }

    /// Has a transfer moved in fragments: ours if it is a put, and the peer's if it is a get.
    fn plan_fragments(&mut self, id: TransferId) -> LaneSet {
        let Transfer { request, motion, far, range, .. } = &mut self.state.transfers[id.0 as usize];
        let (request, offset, len) = (*request, range.start, range.len());
        let is_window = matches!(far, Far::Window(_));
        self.state.protocols.window_emulated += u64::from(is_window);
        let ask = match (*motion, *far) {
            (Motion::Get, Far::Message(send, _)) => {
                Outgoing::Clear { send, receive: request, offset, len, base: 0, by_put: false }
            }
            (Motion::Get, Far::Window(site)) => Outgoing::Control(Body::Get {
                site: site.describe(),
                position: offset,
                len,
                request,
            }),
            _ => {
                self.state.protocols.pipelined += u64::from(matches!(far, Far::Message(..)));
                self.connection.puts.some_emulated |=
                    is_window && !matches!(motion, Motion::Accumulate(_, Some(_)));
                if *motion == Motion::Put {
                    *motion = Motion::Stream;
                }
                // Accumulates are applied in order, so a second lane would only make them queue.
                let all = LaneSet::of(&self.connection.lanes, |_| true);
                let is_striped = *motion == Motion::Stream && len >= 2 * SMALLEST_PIECE;
                return if is_striped { all } else { all.first() };
            }
        };
        range.end = range.start;
        self.connection.enqueue(ask);
        LaneSet::default()
    }
}
