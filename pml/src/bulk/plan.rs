//! Choosing how a transfer goes: on which lanes, registered how, or in fragments after all.
//!
//! Memory that must be pinned is taken a chunk at a time, so that one chunk is registered while
//! the last is on the wire, and a transfer of any length pins little. A buffer that may be recalled
//! is never registered or given to a device. Each of its chunks is staged in a copy, as are those of a
//! [GPU's](super::gpu) buffer that cannot go directly.

use byway_btl::gpu::GpuRef;
use byway_btl::{Access, Btl, Source};

use super::lanes::lanes_for;
use super::pieces::SMALLEST_PIECE;
use super::pinning::register;
use super::{Opcode, Queue, RemoteBuffer, Rest, Staging, Transfer};
use crate::channel::{Blocked, LaneSet, Outlet};
use crate::mem::CHUNK;
use crate::op::{Awaits, Loan};
use crate::wire::{Body, segments};

/// A peer's transfers wait while they have this much pinned or staged.
const MAX_PINNED: usize = 3 * CHUNK;
/// Shorter blocks go faster packed than by an operation each.
const SMALLEST_BLOCK: usize = 16 << 10;

impl Transfer {
    /// Chooses the lanes. A transfer that is too long to pin at once gives up the rest of its range. One that
    /// turns out to need staging is left unplanned.
    pub(super) fn plan<B: Btl>(
        &mut self,
        queue: &mut Queue,
        outlet: &mut Outlet<B>,
    ) -> Result<Option<Rest>, Blocked> {
        let (lanes, rest) = match self.opcode {
            Opcode::Flush => (self.plan_flush(queue, outlet), None),
            Opcode::Atomic(..) => (LaneSet::of(outlet.channel.lanes(), |_| true).first(), None),
            _ if matches!(self.remote, RemoteBuffer::List) => (self.plan_list(queue, outlet), None),
            Opcode::Get | Opcode::Put
                if let Some(gpu) =
                    outlet.ops[self.parent.id()].gpu().filter(|_| !self.is_staged) =>
            {
                let Some(planned) = self.plan_direct(outlet, gpu) else { return Ok(None) };
                planned
            }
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
    pub(super) fn rdma_lanes<B: Btl>(
        &self,
        outlet: &mut Outlet<B>,
        gpu: Option<GpuRef>,
    ) -> LaneSet {
        let lanes = lanes_for(outlet, (gpu, self.direction()), Some(&self.segments));
        if self.range.len() < 2 * SMALLEST_PIECE { lanes.first() } else { lanes }
    }

    /// The lanes that can move a transfer by RDMA, on all of which it is then ready to go.
    fn plan_rdma<B: Btl>(
        &mut self,
        queue: &mut Queue,
        outlet: &mut Outlet<B>,
    ) -> Result<(LaneSet, Option<Rest>), Blocked> {
        let mut lanes = self.rdma_lanes(outlet, None);
        let (parent, len) = (&mut outlet.ops[self.parent.id()], self.range.len());
        let (gpu, is_get) = (parent.gpu(), matches!(self.opcode, Opcode::Get));
        let is_contiguous = parent.buffer().address().is_some() || gpu.is_some();
        let span = match gpu {
            // Staging memory will take the place of this.
            Some(_) => Some((std::ptr::from_mut(&mut [][..]), len)),
            // SAFETY: the parent is held and not recalled, so its description is alive.
            None => unsafe { parent.slice(self.next, len).span() },
        };
        let remote_block = match self.remote {
            RemoteBuffer::Window(site) => site.layout.block_len(),
            _ if is_contiguous => len,
            _ => 0,
        };
        let is_coarse =
            |&(_, block): &(_, usize)| block.min(remote_block) >= len.min(SMALLEST_BLOCK);
        let all = outlet.channel.lanes();
        let Some((mut memory, block)) = span.filter(is_coarse).filter(|_| !lanes.is_empty()) else {
            return Ok((LaneSet::default(), None));
        };
        let any_lane =
            |test: &dyn Fn(byway_btl::Rdma) -> bool| lanes.iter().any(|lane| all[lane].can(test));
        let is_staged = gpu.is_some()
            || (parent.loan() == Loan::Recallable && any_lane(&|it| !it.cpu_driven || it.pins()));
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
            let Some(staged) = self.stage(outlet, len) else { return Ok(Default::default()) };
            memory = staged;
        } else if is_chunked {
            memory = std::ptr::slice_from_raw_parts_mut(memory.cast(), len);
        }
        if must_register {
            let access = Access { local_write: is_get, ..Access::default() };
            // SAFETY: the transfer keeps the memory, and revokes the handle when it ends.
            lanes = unsafe { register(outlet, lanes, &mut self.handle, (memory, None, access)) };
        }
        // What must be copied stays whole, since a sender serves only a few ranges at once.
        if lanes.is_empty() {
            self.staging.take_if(|_| self.downloaded == 0);
            return Ok((lanes, None));
        }
        self.pinned = if is_staged { len } else { self.handle.pinned() };
        queue.pinned += self.pinned;
        self.count_rdma(outlet);
        Ok((lanes, is_chunked.then(|| self.split(self.next + CHUNK, true))))
    }

    /// Gives the next `len` bytes a place in host memory that is the transfer's own, unless there is none to be had.
    fn stage<B: Btl>(&mut self, outlet: &mut Outlet<B>, len: usize) -> Option<*mut [u8]> {
        let parent = &mut outlet.ops[self.parent.id()];
        let staging = match (self.staging.take(), parent.gpu(), self.opcode) {
            (Some(downloaded), ..) => downloaded,
            (None, Some(gpu), _) => Staging::Pinned(outlet.gpus.stage(gpu, len).ok()?),
            (None, None, Opcode::Get) => {
                let mut room = outlet.pool.copy(&[], len);
                room.resize(len, 0);
                Staging::Copy(room)
            }
            // SAFETY: the parent is held and not recalled, so its buffer is readable.
            (None, None, _) => Staging::Copy(unsafe {
                outlet.pool.pack(&[], Source::from_convertor(parent.slice(self.next, len)))
            }),
        };
        if let Staging::Pinned(staged) = &staging
            && outlet.channel.is_network()
            && !outlet.registry.holds(staged.arena())
        {
            // If this fails, the piece is registered as any buffer is.
            // SAFETY: an arena outlasts the rails.
            let _ =
                unsafe { outlet.registry.insert(outlet.rails.btls_mut(), staged.arena(), None) };
        }
        Some(self.staging.insert(staging).memory())
    }

    /// Counts a transfer that has been planned to go by RDMA.
    pub(super) fn count_rdma<B: Btl>(&self, outlet: &mut Outlet<B>) {
        // A GPU's copy within one endpoint, such as of a collective's own part, takes no path to a peer.
        let is_on_gpu = self.pieces.gpu().is_some() || segments::is_on_gpu(&self.segments);
        if is_on_gpu && !outlet.channel.is_to_self() {
            *if outlet.channel.is_network() {
                &mut outlet.counters.gpu_rdma
            } else {
                &mut outlet.counters.gpu_ipc
            } += 1;
        }
        let is_get = matches!(self.opcode, Opcode::Get);
        *match self.remote {
            RemoteBuffer::Message(..) if is_get => &mut outlet.counters.rendezvous_get,
            RemoteBuffer::Message(..) => &mut outlet.counters.rendezvous_put,
            _ => &mut outlet.counters.window_rdma,
        } += 1;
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
