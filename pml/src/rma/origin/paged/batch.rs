//! Batches: the parts of a paged transfer that are under way. Each goes in one of these ways.
//!
//! ```text
//! by RDMA            (no header)
//! by the owner's CPU CopyPages ->   <- Reply, or Declined
//! read in fragments  GetPages  ->   <- Data ...
//! write in fragments PutPages  ->   <- Room     Data ..., or Skip ->   <- Reply
//! ```
//!
//! Where CPUs do the moving, or cards are too fast for one CPU to feed, the owner's takes a share. An owner
//! that is stopped could not be kept from finishing what it has been given. So it gets neither a share nor any
//! bytes until it has answered, and until then an abort does not wait for it.

use byway_btl::gpu::GpuBuffer;
use byway_btl::{Convertor, Piece};
use zerocopy::IntoBytes;

use super::{Origin, Route, Task};
use crate::bulk::{Direction, Listed, Opcode, RemoteBuffer, Transfers};
use crate::channel::{Base, Ended, Lane};
use crate::op::{Awaits, Layer, Loan, OpRef, Ops};
use crate::rma::origin::{AttachmentId, UNASKED};
use crate::rma::pages::{Cut, HERE, THERE};
use crate::rma::{LONGEST_BATCH, MAX_BATCHES, Owner};
use crate::types::{Error, KeyId, OpId, Peer, Violation};
use crate::wire::pages::{Blocks, BothEnds};
use crate::wire::{Body, Site, segments};

/// Shorter blocks go faster packed than by RDMA, unless there are so few that only latency counts.
const SMALLEST_BLOCK: usize = 1 << 10;
const FEW_BLOCKS: usize = 16;
/// About what one core can hand to RDMA cards. The simulator's are slow.
const POSTS_A_SECOND: u64 = if cfg!(test) { 20_000 } else { 8_000_000 };
/// The batches that a GPU is given at once. It copies one while the next is being cut.
const GPU_BATCHES: usize = 3;

/// Whether an owner's CPU can be given a share of the copying.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Help {
    #[default]
    Unknown,
    Asked,
    /// It has answered since the queue was last empty.
    Awake,
    /// It cannot reach our memory.
    Never,
}

/// The batches that are under way with one owner.
#[derive(Default)]
pub(in crate::rma::origin) struct Flow {
    batches: Vec<(OpId, usize)>,
    help: Help,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It is new, or its last way has been declined.
    Idle,
    Rdma,
    Delegated,
    Fetching,
    AwaitingRoom,
    /// To this operation of the owner's.
    Streaming(OpId),
}

pub(in crate::rma::origin) struct Batch {
    /// It lets go early if the transfer is aborted while this batch can do no harm.
    transfer: Option<OpRef>,
    /// Which of the transfer's parts it is cut from.
    part: usize,
    direction: Direction,
    key: KeyId,
    window: AttachmentId,
    cut: Cut,
    /// Ours as addresses, and theirs as offsets.
    blocks: [Blocks; 2],
    /// What stands for the blocks and the cut's runs, if it was cut straight into pieces. Its start takes it.
    whole: Option<Vec<Piece>>,
    /// Ours again, if they are a GPU's and may go in fragments.
    view: Option<GpuBuffer>,
    route: Route,
    stage: Stage,
    is_aborted: bool,
}

impl Batch {
    fn block_count(&self) -> usize {
        self.blocks[HERE].as_slice().len().max(self.blocks[THERE].as_slice().len())
    }

    fn is_coarse(&self) -> bool {
        self.block_count() <= FEW_BLOCKS || self.cut.len() >= self.block_count() * SMALLEST_BLOCK
    }

    /// Whether links of this many bytes a second move its blocks faster than one core can post them.
    fn outruns_a_core(&self, bandwidth: u64) -> bool {
        bandwidth / (self.cut.len() / self.block_count()) as u64 > POSTS_A_SECOND
    }
}

/// The lanes that can move pages in this direction by RDMA.
fn rdma_lanes(
    base: &mut Base,
    peer: Peer,
    direction: Direction,
) -> impl Iterator<Item = &Lane> + Clone {
    let lanes = base.channels.get(peer).map_or(&[][..], |channel| channel.lanes());
    lanes.iter().filter(move |lane| lane.can(|it| direction.is_offered_by(it)))
}

impl Origin {
    fn batch(&mut self, index: usize) -> &mut Batch {
        let Task::Batch(batch) = &mut self.tasks[index] else { unreachable!("it is a batch") };
        batch
    }

    /// The bytes of a peer's batches that are at this stage.
    fn bytes_at(&mut self, peer: Peer, stage: Stage) -> usize {
        let batches = self.targets.of(peer).flow.batches.iter().map(|it| &self.tasks[it.1]);
        batches
            .map(|task| {
                if let Task::Batch(it) = task
                    && it.stage == stage
                {
                    it.cut.len()
                } else {
                    0
                }
            })
            .sum()
    }

    /// Starts as many of a peer's next batches as may be under way.
    pub(super) fn start_batches(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        owner: &Owner,
        peer: Peer,
    ) {
        while let Some(target) =
            self.targets.get(peer).filter(|it| it.flow.batches.len() < MAX_BATCHES)
        {
            let Some((_, first)) = target.queue.waiting.first_key_value() else {
                if target.flow.help == Help::Awake {
                    target.flow.help = Help::Unknown;
                }
                return;
            };
            let (transfer, uncut, help) = (first.id(), target.queue.uncut, target.flow.help);
            let index = base.ops[transfer].index_in(Layer::Origin).expect("it is a transfer");
            let under_way = target.flow.batches.len();
            match self.paged(index).next_part().route {
                Route::Host => {}
                Route::Ipc if under_way >= GPU_BATCHES => return,
                _ => {
                    let batch = self.cut_batch(base, owner, (transfer, index));
                    self.move_batch((base, transfers), owner, batch);
                    continue;
                }
            }
            let lanes = rdma_lanes(base, peer, self.paged(index).direction);
            let is_cpu_driven = lanes.clone().any(|lane| lane.can(|it| it.cpu_driven));
            let bandwidth: u64 = lanes.map(Lane::bandwidth).sum();
            let [ours, theirs] = [Stage::Rdma, Stage::Delegated].map(|it| self.bytes_at(peer, it));
            // The owner has no more waiting than is left for us, so the two end together. A CPU that copies
            // takes one batch at a time, and one that posts keeps as many under way as the owner does.
            let is_owners_turn = help == Help::Awake
                && theirs + LONGEST_BATCH < uncut
                && ours > if is_cpu_driven { 0 } else { theirs };
            if is_cpu_driven && ours > 0 && !is_owners_turn {
                return;
            }
            let (id, index) = self.cut_batch(base, owner, (transfer, index));
            let batch = self.batch(index);
            let wants_help =
                batch.is_coarse() && (is_cpu_driven || batch.outruns_a_core(bandwidth));
            if !(wants_help && is_owners_turn && self.delegate(base, owner, (id, index))) {
                self.move_batch((base, transfers), owner, (id, index));
            }
            if wants_help && help == Help::Unknown && uncut > 2 * LONGEST_BATCH {
                self.ask_for_help(base, peer);
            }
        }
    }

    /// Makes a batch of a transfer's next pages.
    fn cut_batch(
        &mut self,
        base: &mut Base,
        owner: &Owner,
        (transfer, index): (OpId, usize),
    ) -> (OpId, usize) {
        let peer = base.ops[transfer].peer();
        let limit = base.channels.get(peer).expect("it has a queue").first_lane().eager_limit();
        let paged = self.paged(index);
        let route = paged.next_part().route;
        let (part, limits @ [.., max_blocks]) = (&paged.parts[paged.next.0], route.limits(limit));
        let (key, cursor) = (part.key.0, &mut paged.next.1);
        let memory = owner.memory_of(key).expect("the transfer holds the key");
        let (start, size) = (memory.bytes().cast(), memory.bytes().len());
        let (cut, blocks, whole) = if route == Route::Ipc
            && let Some((cut, pieces)) = part.pages.cut_pieces(cursor, limits, start)
        {
            (cut, Default::default(), Some(pieces))
        } else {
            let cut = part.pages.cut(cursor, limits).expect("the part has pages left");
            let blocks =
                [cut.at(HERE).blocks(start, size, max_blocks), cut.at(THERE).offsets(max_blocks)];
            (cut, blocks.map(|it| it.expect("the pages have been checked")), None)
        };
        let len = cut.len();
        let (buffer, view) = match route {
            // Only the length is true, as it never goes in fragments.
            Route::Ipc => (Convertor::contiguous(std::ptr::dangling_mut(), len), None),
            // SAFETY: the pages have been checked against the memory.
            _ => unsafe { memory.listed(&blocks[HERE]) },
        };
        let batch = Batch {
            transfer: Some(base.ops.hold(transfer)),
            part: paged.next.0,
            direction: paged.direction,
            key,
            window: part.window,
            blocks,
            whole,
            view,
            route,
            cut,
            stage: Stage::Idle,
            is_aborted: false,
        };
        let then = self.add_task(Task::Batch(Box::new(batch)));
        let id = base.start((peer, buffer, Loan::Firm), then);
        base.ops.forget(id);
        self.targets.of(peer).flow.batches.push((id, then.1));
        self.count_cut(&mut base.ops, (peer, index), len);
        (id, then.1)
    }

    /// Sets a batch going by RDMA, unless that has been tried or would be slower than fragments.
    fn move_batch(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        owner: &Owner,
        (id, index): (OpId, usize),
    ) {
        let Task::Batch(batch) = &mut self.tasks[index] else { unreachable!("it is a batch") };
        let (attachment, there) = (&self.attachments[batch.window.index()], batch.cut.at(THERE));
        let (peer, is_read) = (attachment.owner, batch.direction == Direction::Read);
        let suits_rdma = match batch.route {
            Route::Host => {
                batch.is_coarse() && rdma_lanes(base, peer, batch.direction).next().is_some()
            }
            Route::Card => batch.is_coarse(),
            Route::Ipc => true,
            Route::Staged => false,
        };
        if batch.stage == Stage::Idle && suits_rdma {
            let gpu = owner.memory_of(batch.key).and_then(|memory| memory.gpu());
            batch.stage = Stage::Rdma;
            let listed = batch.whole.take().map_or(Listed::Ends(&batch.blocks), Listed::Whole);
            let remote = (listed, &attachment.segments[..]);
            let opcode = if is_read { Opcode::Get } else { Opcode::Put };
            return transfers.start_list(
                base,
                (id, opcode),
                remote,
                (owner.registrations_of(batch.key), gpu),
            );
        }
        let site = Site { key: attachment.key, offset: 0, layout: *there.page }.describe();
        let (position, len, op) = (there.position, there.len, id);
        let (stage, awaits, body) = match is_read {
            true => {
                (Stage::Fetching, Awaits::Bytes(len), Body::GetPages { site, position, len, op })
            }
            false => {
                (Stage::AwaitingRoom, Awaits::Reply, Body::PutPages { site, position, len, op })
            }
        };
        base.post_copy(peer, body, there.runs.as_bytes());
        base.ops[id].expect(awaits);
        base.counters.window_emulated += 1;
        batch.stage = stage;
    }

    /// Has the owner move a batch by its own RDMA, and says whether our segments were short enough for that.
    fn delegate(&mut self, base: &mut Base, owner: &Owner, (id, index): (OpId, usize)) -> bool {
        let Task::Batch(batch) = &mut self.tasks[index] else { unreachable!("it is a batch") };
        let (attachment, here, there) =
            (&self.attachments[batch.window.index()], batch.cut.at(HERE), batch.cut.at(THERE));
        let lanes = rdma_lanes(base, attachment.owner, batch.direction);
        let is_linked = |rail| lanes.clone().any(|lane| lane.rail() == rail);
        let segments = &segments::filter(owner.segments_of(batch.key), is_linked);
        drop(lanes);
        if segments.len() > BothEnds::SEGMENTS {
            self.targets.of(attachment.owner).flow.help = Help::Never;
            return false;
        }
        let ends = BothEnds {
            owner_runs: there.runs,
            origin_page: *here.page,
            origin_runs: here.runs,
            segments,
        };
        let body = Body::CopyPages {
            site: Site { key: attachment.key, offset: 0, layout: *there.page }.describe(),
            position: there.position,
            len: there.len,
            op: id,
            is_read: (batch.direction == Direction::Read).into(),
        };
        base.post_copy(attachment.owner, body, &ends.encode());
        base.ops[id].expect(Awaits::Reply);
        base.counters.window_delegated += 1;
        batch.stage = Stage::Delegated;
        true
    }

    /// Asks a question that any owner answers at once if it is running.
    fn ask_for_help(&mut self, base: &mut Base, peer: Peer) {
        let op = base.start((peer, Convertor::EMPTY, Loan::Firm), self.add_task(Task::AskForHelp));
        base.ops.forget(op);
        base.ops[op].expect(Awaits::Reply);
        base.channels.post(peer, Body::Flush { op });
        self.targets.of(peer).flow.help = Help::Asked;
    }

    pub(super) fn finish_asking_for_help(&mut self, base: &mut Base, id: OpId, index: usize) {
        self.tasks.remove(index);
        let target = self.targets.get(base.ops[id].peer()).filter(|_| !base.ops[id].is_severed());
        if let Some(target) = target.filter(|it| it.flow.help == Help::Asked) {
            target.flow.help = Help::Awake;
        }
        base.finish(id);
    }

    /// Takes an owner's `Room`, `Declined` or `Reply` for a batch.
    pub(in crate::rma::origin) fn hear_about_batch(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        (id, index): (OpId, usize),
        body: Body,
    ) -> Result<(), Violation> {
        let (peer, batch) = (base.ops[id].peer(), self.batch(index));
        match (body, batch.stage) {
            (Body::Room { sink, .. }, Stage::AwaitingRoom) if batch.is_aborted => {
                base.channels.post(peer, Body::Skip { sink });
            }
            (Body::Room { sink, .. }, Stage::AwaitingRoom) => {
                batch.stage = Stage::Streaming(sink);
                let stream = (id, Opcode::Stream, 0..batch.cut.len());
                transfers.start(base, stream, (RemoteBuffer::Origin(sink), &[]));
                return Ok(());
            }
            (Body::Declined { .. }, Stage::Delegated) if base.ops[id].awaits() == Awaits::Reply => {
                batch.stage = Stage::Idle;
                self.targets.of(peer).flow.help = Help::Never;
            }
            (Body::Reply { .. }, Stage::Delegated | Stage::Streaming(_)) => {}
            _ => return Err(UNASKED),
        }
        base.ops.hear_reply(peer, id)
    }

    /// Ends a batch that has nothing under way, or has it go another way if it has been declined.
    pub(super) fn resume_batch(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        owner: &Owner,
        (id, index): (OpId, usize),
    ) {
        let (operation, batch) = (&mut base.ops[id], self.batch(index));
        let is_declined = Transfers::take_refusal(operation) || batch.stage == Stage::Idle;
        if is_declined && !batch.is_aborted && !operation.is_severed() {
            if batch.route != Route::Ipc {
                return self.move_batch((base, transfers), owner, (id, index));
            }
            let transfer = batch.transfer.as_ref().expect("it has not been aborted").id();
            let part = batch.part;
            self.stage_from(&mut base.ops, transfer, part);
        }
        let (operation, batch) = (&base.ops[id], self.batch(index));
        let failure = operation.error().filter(|_| !batch.is_aborted && !operation.is_severed());
        let (failure, transfer) = (failure.cloned(), batch.transfer.take());
        // An aborted batch can outlast its window, and so have the last handle to that memory.
        batch.view.take().into_iter().for_each(|view| base.ops.drop_later(Box::new(view)));
        if let Some(transfer) = transfer {
            if let Some(why) = failure {
                let index =
                    base.ops[transfer.id()].index_in(Layer::Origin).expect("it is a transfer");
                self.abort_transfer((base, transfers), (transfer.id(), index), why);
            }
            base.ops.release(transfer);
        }
        self.tasks.remove(index);
        if !base.ops[id].is_severed() {
            self.targets.of(base.ops[id].peer()).flow.batches.retain(|it| it.0 != id);
        }
        base.finish(id);
    }

    /// Stops the batches of a transfer as far as they can be stopped.
    pub(super) fn recall_batches(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        peer: Peer,
        transfer: OpId,
    ) {
        for (id, index) in self.targets.of(peer).flow.batches.clone() {
            let batch = self.batch(index);
            if batch.transfer.as_ref().is_none_or(|it| it.id() != transfer) {
                continue;
            }
            batch.is_aborted = true;
            // Otherwise it would wait behind whatever else is queued for the peer.
            if transfers.withdraw(&mut base.ops, id)
                && let Stage::Streaming(sink) = batch.stage
            {
                base.channels.post(peer, Body::Skip { sink });
                base.ops.stop_waiting(id);
            }
            if matches!(batch.stage, Stage::Rdma | Stage::Fetching) {
                // SAFETY: no BTL keeps a scattered buffer's address for fragments that arrive. One that has it
                // for RDMA holds the batch, which goes on holding the transfer and so the window.
                unsafe { base.ops.detach(id, Err(Error::Aborted)) };
            }
            if batch.stage == Stage::Fetching && batch.view.is_some() {
                base.gpus.follow_uploads(&mut base.ops, transfer);
            }
            if matches!(batch.stage, Stage::Fetching | Stage::AwaitingRoom) {
                batch.transfer.take().into_iter().for_each(|transfer| base.ops.release(transfer));
            }
        }
    }

    /// Keeps the batches that a peer was copying until its links have drained.
    pub(in crate::rma::origin) fn keep_delegated(
        &mut self,
        ops: &mut Ops,
        flow: Flow,
        ended: &mut Ended,
    ) {
        for (id, index) in flow.batches {
            (self.batch(index).stage == Stage::Delegated).then(|| ended.keep(ops.hold(id)));
        }
    }
}
