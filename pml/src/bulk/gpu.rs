//! Transfers of a GPU's memory.
//!
//! One goes *directly* if a BTL can move the GPU's own addresses. It is then a [list](super::list), so any layout
//! costs one call. Otherwise it is *staged* a chunk at a time, and each chunk goes as host memory would. The next
//! few chunks are downloaded while one is on the wire.

use byway_btl::gpu::GpuRef;
use byway_btl::{Access, Btl, Convertor};

use super::lanes::{Direction, lanes_for};
use super::list::Pieces;
use super::pinning::register;
use super::{Opcode, RemoteBuffer, Rest, Staging, Transfer, Transfers};
use crate::channel::{Base, Blocked, LaneSet, Outlet};
use crate::mem::CHUNK;
use crate::op::{Layer, Loan};
use crate::types::OpId;

/// Shorter blocks go faster packed by a kernel than listed one by one.
const SMALLEST_BLOCK: usize = 512;
/// The blocks in one list for a GPU. Listing them takes several times as long as a launch.
pub const GPU_BLOCKS: usize = 8192;
/// The transfers that are downloaded ahead of the first.
const AHEAD: usize = 3;
/// A peer's transfers wait while they have this much downloaded. It leaves the first some room.
const MAX_DOWNLOADED: usize = 2 * AHEAD * CHUNK;

/// Makes what a card has written to a GPU visible to its kernels, or fails the operation that it was for.
pub fn flush_gpu(base: &mut Base, id: OpId, gpu: Option<GpuRef>) {
    let Some(gpu) = gpu else { return };
    let peer = base.ops[id].peer();
    if base.channels.get(peer).is_some_and(|it| it.is_open() && it.is_network())
        && let Err(error) = gpu.flush_rdma_writes()
    {
        base.ops[id].fail(error.into());
    }
}

impl Transfer {
    /// The bytes that are left of the range, as our addresses and as offsets in the peer's segments, and the
    /// shortest block of either.
    fn ends<B: Btl>(&self, outlet: &mut Outlet<B>) -> Option<([Convertor; 2], usize)> {
        let (len, at) = (self.range.end - self.next, std::ptr::without_provenance_mut);
        // SAFETY: the parent is held and not recalled, so its description is alive. The site is our own.
        unsafe {
            let ours = outlet.ops[self.parent.id()].slice(self.next, len).addresses();
            let theirs = match &self.remote {
                RemoteBuffer::Window(site) => {
                    Convertor::strided(at(site.offset), &site.layout).slice(self.next, len)
                }
                RemoteBuffer::Message(_, base) => Convertor::contiguous(at(self.next - base), len),
                _ => return None,
            };
            Some(([ours, theirs], ours.span()?.1.min(theirs.span()?.1)))
        }
    }

    /// The lanes that would move the transfer directly. If there are none, it is staged from now on.
    fn direct_lanes<B: Btl>(&mut self, outlet: &mut Outlet<B>, gpu: GpuRef) -> LaneSet {
        let is_coarse = |(_, block): (_, usize)| block >= SMALLEST_BLOCK.min(self.range.len());
        let is_fit = !self.is_staged
            && matches!(self.opcode, Opcode::Get | Opcode::Put)
            && self.ends(outlet).is_some_and(is_coarse);
        let mut lanes = LaneSet::default();
        if is_fit {
            lanes = lanes_for(outlet, (Some(gpu), self.direction()), Some(&self.segments));
        }
        // A GPU's own copy ends soon whatever the peer does, but a send goes on to wait for its FIN.
        let is_send =
            matches!((self.opcode, self.remote), (Opcode::Put, RemoteBuffer::Message(..)));
        if outlet.ops[self.parent.id()].loan() == Loan::Recallable
            && !lanes.is_empty()
            && (is_send || outlet.channel.is_network())
        {
            byway_process::warn_once("staging for a deadline", || {
                "GPU memory is staged through the host for a call that has a deadline; \
                 start the operation without one, and bound only the wait for it"
                    .into()
            });
            lanes = LaneSet::default();
        }
        self.is_staged = lanes.is_empty();
        lanes
    }

    /// Plans a transfer that goes directly. It gives nothing if the transfer is staged instead.
    pub(super) fn plan_direct<B: Btl>(
        &mut self,
        outlet: &mut Outlet<B>,
        gpu: GpuRef,
    ) -> Option<(LaneSet, Option<Rest>)> {
        let mut lanes = Some(self.direct_lanes(outlet, gpu)).filter(|it| !it.is_empty())?;
        let ([mut ours, mut theirs], block) = self.ends(outlet)?;
        let len = self.range.len().min(block.saturating_mul(GPU_BLOCKS));
        let all = outlet.channel.lanes();
        if lanes.iter().any(|it| all[it].rdma_for(true).is_some_and(|it| it.pins())) {
            let access =
                Access { local_write: self.direction() == Direction::Read, ..Access::default() };
            // SAFETY: the transfer holds its parent, and revokes the handle when it ends.
            unsafe {
                let memory = ours.span()?.0;
                lanes = register(outlet, lanes, &mut self.handle, (memory, Some(gpu), access));
            }
        }
        self.is_staged = lanes.is_empty();
        (!self.is_staged).then_some(())?;
        // SAFETY: both descriptions are still alive.
        self.pieces = unsafe {
            Pieces::zip(outlet.channel.lanes(), gpu, [ours.slice(0, len), theirs.slice(0, len)])
        };
        outlet.ops[self.parent.id()].make_firm();
        self.count_rdma(outlet);
        Some((lanes, (len < self.range.len()).then(|| self.split(self.next + len, true))))
    }

    /// Whether its bytes leave a GPU through staging memory.
    pub(super) fn is_downloaded<B: Btl>(&mut self, outlet: &mut Outlet<B>) -> bool {
        let parent = &outlet.ops[self.parent.id()];
        let is_outward = matches!(self.opcode, Opcode::Put | Opcode::Stream)
            && !matches!(self.remote, RemoteBuffer::List);
        let gpu = parent.gpu().filter(|_| is_outward && !self.range.is_empty());
        gpu.is_some_and(|gpu| self.direct_lanes(outlet, gpu).is_empty())
    }
}

impl Transfers {
    /// Starts the downloads of a peer's first few transfers, as far as they all need one. It is blocked while the
    /// first waits for its own.
    pub(super) fn download_ahead<B: Btl>(&mut self, outlet: &mut Outlet<B>) -> Result<(), Blocked> {
        let (peer, mut outcome) = (outlet.channel.peer(), Ok(()));
        for place in 0..=AHEAD {
            let queue = self.queues.of(peer);
            let Some(id) = queue.waiting.get(place).map(|it| it.id()) else { break };
            let index = outlet.ops[id].index_in(Layer::Bulk).expect("it is a transfer");
            let transfer = &mut self.all[index];
            // The first is planned next. If that finds that a put cannot go directly, it comes back here.
            let may_go_directly =
                place == 0 && matches!(transfer.opcode, Opcode::Put) && !transfer.is_staged;
            if transfer.lanes.is_some() || may_go_directly || !transfer.is_downloaded(outlet) {
                break;
            }
            let has_room = queue.downloaded + CHUNK <= MAX_DOWNLOADED || transfer.is_redone;
            if transfer.staging.is_none() && outlet.ops[id].references() == 1 && has_room {
                let (start, len) = (transfer.next, transfer.range.len().min(CHUNK));
                let from = outlet.ops[transfer.parent.id()].slice(start, len);
                // SAFETY: the transfer holds its parent, and an abandoned parent first waits for the copy.
                let staged = unsafe { outlet.gpus.download(outlet.ops.hold(id), from) };
                (transfer.staging, transfer.downloaded) = (staged.map(Staging::Pinned), len);
                queue.downloaded += len;
                outlet.ops[id].make_firm();
                if len < transfer.range.len() {
                    let rest = transfer.split(start + len, true);
                    self.queue_rest(outlet, (index, place), rest);
                }
            }
            let has_staging = self.all[index].staging.is_some();
            if place == 0 && (!has_staging || outlet.ops[id].references() > 1) {
                outcome = Err(Blocked);
            }
            if !has_staging {
                break;
            }
        }
        outcome
    }
}
