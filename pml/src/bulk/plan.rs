//! Choosing how a transfer goes: on which lanes, registered how, or in fragments after all.
//!
//! Memory that must be pinned is taken a chunk at a time, so that one chunk is registered while
//! the last is on the wire, and a transfer of any length pins little. A buffer that may be recalled
//! is never registered or given to a device. Each of its chunks is staged in a copy.

use byway_btl::{Access, Btl, Source};

use super::pieces::SMALLEST_PIECE;
use super::pinning::{CHUNK, register};
use super::{Opcode, Queue, RemoteBuffer, Rest, Transfer};
use crate::channel::{Blocked, Lane, LaneSet, Outlet};
use crate::op::{Awaits, Loan};
use crate::wire::{Body, segments};

/// A peer's transfers wait while they have this much pinned or staged.
const MAX_PINNED: usize = 3 * CHUNK;
/// Shorter blocks go faster packed than by an operation each.
const SMALLEST_BLOCK: usize = 16 << 10;

impl Transfer {
    /// Chooses the lanes. A transfer that is too long to pin at once gives up the rest of its range.
    pub(super) fn plan<B: Btl>(
        &mut self,
        queue: &mut Queue,
        outlet: &mut Outlet<B>,
    ) -> Result<Option<Rest>, Blocked> {
        let (lanes, rest) = match self.opcode {
            Opcode::Flush => (self.plan_flush(queue, outlet), None),
            Opcode::Atomic(..) => (LaneSet::of(outlet.channel.lanes(), |_| true).first(), None),
            _ if matches!(self.remote, RemoteBuffer::List) => (self.plan_list(queue, outlet), None),
            Opcode::Get | Opcode::Put => match self.plan_rdma(queue, outlet)? {
                (lanes, _) if lanes.is_empty() => (self.plan_fragments(outlet), None),
                planned => planned,
            },
            Opcode::Stream | Opcode::Accumulate { .. } => (self.plan_fragments(outlet), None),
        };
        self.lanes = Some((lanes, lanes.epoch(outlet.channel.lanes())));
        outlet.ops[self.parent.id()].advance(0);
        Ok(rest)
    }

    fn plan_flush<B: Btl>(&mut self, queue: &Queue, outlet: &mut Outlet<B>) -> LaneSet {
        self.covers = queue.written;
        self.unflushed = LaneSet::of(outlet.channel.lanes(), |lane| {
            queue.written.direct > queue.flushed.direct
                && outlet.rails.attributes(lane.rail()).rdma.is_some()
        });
        if queue.written.emulated > queue.flushed.emulated {
            outlet.ops[self.id].expect(Awaits::Reply);
            outlet.post(Body::Flush { op: self.id });
        }
        self.unflushed
    }

    /// The lanes that reach the remote buffer by RDMA, or the first of them if the range is too short to stripe.
    pub(super) fn rdma_lanes(&self, all: &[Lane]) -> LaneSet {
        let lanes = LaneSet::of(all, |lane| {
            lane.can(|rdma| if matches!(self.opcode, Opcode::Get) { rdma.get } else { rdma.put })
                && segments::find(&self.segments, lane.remote_rail()).is_some()
        });
        if self.range.len() < 2 * SMALLEST_PIECE { lanes.first() } else { lanes }
    }

    /// The lanes that can move a transfer by RDMA, on all of which it is then ready to go.
    fn plan_rdma<B: Btl>(
        &mut self,
        queue: &mut Queue,
        outlet: &mut Outlet<B>,
    ) -> Result<(LaneSet, Option<Rest>), Blocked> {
        let (parent, len) = (&mut outlet.ops[self.parent.id()], self.range.len());
        let (is_contiguous, is_get) =
            (parent.buffer().address().is_some(), matches!(self.opcode, Opcode::Get));
        // SAFETY: the parent is held and not recalled, so its description is alive.
        let span = unsafe { parent.slice(self.next, len).span() };
        let remote_block = match self.remote {
            RemoteBuffer::Window(site) => site.layout.block_len(),
            _ if is_contiguous => len,
            _ => 0,
        };
        let is_coarse =
            |&(_, block): &(_, usize)| block.min(remote_block) >= len.min(SMALLEST_BLOCK);
        let all = outlet.channel.lanes();
        let mut lanes = self.rdma_lanes(all);
        let Some((mut memory, block)) = span.filter(is_coarse).filter(|_| !lanes.is_empty()) else {
            return Ok((LaneSet::default(), None));
        };
        let any_lane =
            |test: &dyn Fn(byway_btl::Rdma) -> bool| lanes.iter().any(|lane| all[lane].can(test));
        let is_staged =
            parent.loan() == Loan::Recallable && any_lane(&|it| !it.cpu_driven || it.pins());
        let longest = if is_staged { len.min(CHUNK) } else { block }.min(remote_block);
        let must_register = any_lane(&|it| longest > it.unregistered_limit);
        let is_pinning = is_staged || (must_register && !outlet.registry.holds(memory));
        // One that is redone may have gone ahead of those that it would wait for.
        if is_pinning && queue.pinned >= MAX_PINNED && !self.is_redone {
            return Err(Blocked);
        }
        let is_chunked = is_pinning && (is_staged || is_contiguous) && len > CHUNK;
        let len = if is_chunked { CHUNK } else { len };
        if is_staged {
            let staging = self.staging.insert(match is_get {
                // SAFETY: the parent is held and not recalled, so its buffer is readable.
                false => unsafe {
                    outlet.pool.pack(&[], Source::from_convertor(parent.slice(self.next, len)))
                },
                true => outlet.pool.copy(&[], len),
            });
            staging.resize(len, 0);
            memory = std::ptr::from_mut(&mut staging[..]);
        } else if is_chunked {
            memory = std::ptr::slice_from_raw_parts_mut(memory.cast(), len);
        }
        if must_register {
            let access = Access { local_write: is_get, ..Access::default() };
            // SAFETY: the transfer keeps the memory, and revokes the handle when it ends.
            lanes = unsafe { register(outlet, lanes, &mut self.handle, (memory, access)) };
        }
        // What must be copied stays whole, since a sender serves only a few ranges at once.
        if lanes.is_empty() {
            self.staging = None;
            return Ok((lanes, None));
        }
        self.pinned = if is_staged { len } else { self.handle.pinned() };
        queue.pinned += self.pinned;
        *match self.remote {
            RemoteBuffer::Message(..) if is_get => &mut outlet.counters.rendezvous_get,
            RemoteBuffer::Message(..) => &mut outlet.counters.rendezvous_put,
            _ => &mut outlet.counters.window_rdma,
        } += 1;
        Ok((lanes, is_chunked.then(|| self.split(self.next + CHUNK, true))))
    }

    /// Has a transfer moved in fragments: ours if it is a put, and the peer's if it is a get.
    fn plan_fragments<B: Btl>(&mut self, outlet: &mut Outlet<B>) -> LaneSet {
        let (op, offset, len) = (self.parent.id(), self.range.start, self.range.len());
        outlet.counters.window_emulated +=
            u64::from(matches!(self.remote, RemoteBuffer::Window(_)));
        let request = match (self.opcode, self.remote) {
            (Opcode::Get, RemoteBuffer::Message(send, _)) => Body::Cts {
                send,
                receive: op,
                offset,
                len,
                base: 0,
                total: outlet.ops[op].received_len(),
            },
            (Opcode::Get, RemoteBuffer::Window(site)) => {
                Body::Get { site: site.describe(), position: offset, len, op }
            }
            (opcode, remote) => {
                outlet.counters.pipelined += u64::from(matches!(remote, RemoteBuffer::Message(..)));
                let all = LaneSet::of(outlet.channel.lanes(), |_| true);
                // Accumulates are applied in order, so a second lane would only make them queue.
                if let Opcode::Accumulate { .. } = opcode {
                    return all.first();
                }
                self.opcode = Opcode::Stream;
                return if len >= 2 * SMALLEST_PIECE { all } else { all.first() };
            }
        };
        self.range.end = offset;
        outlet.post(request);
        LaneSet::default()
    }
}
