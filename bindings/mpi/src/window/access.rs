//! Accesses with any datatypes.
//!
//! A target's datatype that is regular is one access of the core's. Any other is cut into runs of equal blocks at equal
//! distances, and each of those is one.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use byway::Strided;
use byway_btl::Convertor;
use byway_pml::{Access, Action, AttachmentId, Loan, OpId, Place, Started};

use super::regions::Region;
use super::{Flavor, Update, Win};
use crate::abi::*;
use crate::arguments::Count;
use crate::buffer::{Buffer, Keep};
use crate::datatype::{Datatype, Layout};
use crate::error::{Result, require};
use crate::handle::Ref;
use crate::library::Library;
use crate::request::{self, Active};
use crate::status::Status;
use crate::task;

/// After this many accesses that could not be done at once, the program waits for them. That bounds their memory.
const BURST: u32 = 4096;

/// Counts an access that is pending. A count that another thread overwrites does no harm.
fn pace(library: Library) -> Result {
    static STARTED: AtomicU32 = AtomicU32::new(0);
    let started = STARTED.load(Ordering::Relaxed).wrapping_add(1);
    STARTED.store(started, Ordering::Relaxed);
    if started.is_multiple_of(BURST)
        && let Started::Pending(id) = library.with(|core| core.flush_local(None))?
    {
        task::finish(library, id)??;
    }
    Ok(())
}

/// Leaves an access that has nothing to keep to the next flush.
#[inline(never)]
pub fn let_run(library: Library, id: OpId) -> Result {
    library.worker().with(|core| core.orphan(id, Box::new(())))?;
    pace(library)
}

/// The operations that a call has started, and the descriptions of its buffers. Dropping it leaves them to the next flush.
pub struct Pending {
    library: Library,
    operations: Vec<OpId>,
    keep: [Keep; 2],
}

impl Pending {
    async fn finish(mut self) -> Result<Status> {
        while let Some(id) = self.operations.pop() {
            task::outcome(self.library, id).await?;
        }
        Ok(Status::EMPTY)
    }

    pub fn request(mut self, win: MPI_Win) -> Result<MPI_Request> {
        let library = self.library;
        let active = match (&self.operations[..], &mut self.keep) {
            ([], _) => return Ok(request::COMPLETE),
            (&[id], [keep, None]) => {
                self.operations.clear();
                Active::operation(Started::Pending(id), keep.take())
            }
            _ => Active::task(library, self.finish()),
        };
        active.request(library, win)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        for &id in &self.operations {
            let _forked =
                self.library.worker().with(|core| core.orphan(id, Box::new(self.keep.clone())));
        }
    }
}

/// The target's side of a call.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub rank: c_int,
    pub displacement: i64,
    pub count: Count,
    pub datatype: Ref<'a, Datatype>,
    pub win: Ref<'a, Win>,
}

impl Remote<'_> {
    fn len(&self) -> Result<usize> {
        self.datatype.len(self.count.0)
    }

    fn pending(&self, keep: [Keep; 2]) -> Pending {
        Pending { library: self.win.library(), operations: Vec::new(), keep }
    }

    /// Fails unless what is sent fits in what takes it, as in a receive.
    fn check_fit(
        &self,
        (sent, from): (usize, &'static str),
        (room, to): (usize, &'static str),
    ) -> Result {
        let fits = sent <= room || self.rank == MPI_PROC_NULL;
        require!(
            fits,
            MPI_ERR_TYPE,
            "the {from} has {sent} bytes, but the {to} has room for {room}"
        );
        Ok(())
    }

    pub fn put(self, data: Buffer) -> Result<Pending> {
        self.check_fit((data.len(), "origin"), (self.len()?, "target"))?;
        self.start(Action::Put(data.convertor), [data.description, None], false)
    }

    pub fn get(self, mut buffer: Buffer) -> Result<Pending> {
        let len = self.len()?;
        self.check_fit((len, "target"), (buffer.len(), "origin"))?;
        // SAFETY: the buffer has its description.
        let filled = unsafe { buffer.convertor.slice(0, len) };
        self.start(Action::Get(filled), [buffer.description, None], false)
    }

    /// For a read, the operands are only a length.
    pub fn accumulate(
        self,
        update: Update,
        mut operands: Buffer,
        old: Option<Buffer>,
    ) -> Result<Pending> {
        let len = self.len()?;
        if let Some(old) = &old {
            self.check_fit((len, "target"), (old.len(), "result"))?;
            self.check_fit((len, "target"), (operands.len(), "origin"))?;
        } else {
            self.check_fit((operands.len(), "origin"), (len, "target"))?;
        }
        // SAFETY: the buffer has its description.
        operands.convertor = unsafe { operands.convertor.slice(0, len) };
        if update.has_hole || old.iter().chain([&operands]).any(|it| it.convertor.is_on_gpu()) {
            return self.accumulate_by_copies(update, &operands, old);
        }
        let (old, kept) = old.map(|it| (it.convertor, it.description)).unzip();
        // SAFETY: as above.
        let old = old.map(|mut it| unsafe { it.slice(0, len) });
        let action =
            Action::Accumulate { reduction: update.reduction, operands: operands.convertor, old };
        self.start(action, [operands.description, kept.flatten()], false)
    }

    /// The core combines only the host's memory, and elements that have their holes. The call waits for the copies.
    #[cold]
    fn accumulate_by_copies(
        self,
        Update { reduction, has_hole }: Update,
        operands: &Buffer,
        old: Option<Buffer>,
    ) -> Result<Pending> {
        let mut bytes = vec![0; operands.len()];
        operands.read(&mut bytes)?;
        if has_hole {
            bytes =
                bytes.as_chunks().0.iter().flat_map(|&it| Update::open_hole(it, [0; 2])).collect();
        }
        let mut fetched = vec![0; old.as_ref().map_or(0, |_| bytes.len())];
        let (operands, into) =
            (Buffer::over(&mut bytes).convertor, Buffer::over(&mut fetched).convertor);
        let action = Action::Accumulate { reduction, operands, old: old.as_ref().map(|_| into) };
        let copies = Arc::new((bytes, fetched));
        let pending = self.start(action, [Some(copies.clone()), None], has_hole)?;
        task::block_on(pending.library, pending.finish())?;
        if let Some(old) = old.filter(|_| self.rank != MPI_PROC_NULL) {
            let fetched = match has_hole {
                true => {
                    copies.1.as_chunks().0.iter().flat_map(|&it| Update::close_hole(it)).collect()
                }
                false => copies.1.clone(),
            };
            old.write(&fetched)?;
        }
        Ok(self.pending([None, None]))
    }

    /// The offset of the displacement, once all that the datatype reaches from there is known to be in range.
    fn checked_base(&self, rank: usize) -> Result<i64> {
        let (target, displacement) = (&self.win.epochs.targets[rank], self.displacement);
        let is_dynamic = self.win.exposure.flavor == Flavor::Dynamic;
        require!(
            displacement >= 0 || is_dynamic,
            MPI_ERR_DISP,
            "`target_disp` is {displacement}, which is negative"
        );
        let size = if is_dynamic { i64::MAX } else { target.size as i64 };
        let (base, (low, high)) = (
            i128::from(displacement) * i128::from(target.unit),
            self.datatype.reach(self.count.0)?,
        );
        let (low, high) = (base + i128::from(low), base + i128::from(high));
        let is_within = low >= 0 && high <= size.into();
        require!(
            is_within,
            MPI_ERR_RMA_RANGE,
            "bytes {low} to {high} are not all among the {size} of rank {rank}'s window"
        );
        Ok(base as i64)
    }

    fn start(self, action: Action, keep: [Keep; 2], has_holes: bool) -> Result<Pending> {
        let (len, epochs) = (action.local().remaining(), &self.win.get().epochs);
        let mut parts = Parts { action, done: 0, pending: self.pending(keep) };
        if self.datatype.dense_len(self.count.0) == Some(len)
            && let Some((window, offset)) = epochs.plainly_at(self.rank, self.displacement, len)
        {
            return parts.start(window, offset.into(), len).map(|()| parts.pending);
        }
        let Some(rank) = epochs.checked_rank(self.rank)? else { return Ok(parts.pending) };
        let attachment = epochs.open(rank)?;
        if len == 0 {
            return Ok(parts.pending);
        }
        let base = self.checked_base(rank)?;
        let mut runs = Runs { win: self.win.get(), rank, attachment, base, parts };
        let (datatype, count) = (self.datatype, self.count.0);
        if has_holes {
            runs.start_blocks(&mut with_holes(datatype.blocks(count)))?;
        } else if let Layout::Strided(offset, layout) = datatype.layout(count)?
            && layout.len() == len
            && (matches!(action, Action::Get(_)) || layout.check_disjoint().is_ok())
            && let (start, region) = runs.locate(offset)?
            && start + layout.extent() <= region.1.end
        {
            runs.start(&region, start, &layout)?;
        } else {
            runs.start_blocks(&mut datatype.blocks(count))?;
        }
        Ok(runs.parts.pending)
    }
}

/// A buffer that is good for as long as some bytes stay put.
/// Each `MPI_SHORT_INT` among some blocks, with its hole. One starts at every sixth byte of their data.
fn with_holes(blocks: impl Iterator<Item = (i64, usize)>) -> impl Iterator<Item = (i64, usize)> {
    let mut packed = 0_usize;
    blocks.flat_map(move |(offset, len)| {
        let first = packed.next_multiple_of(6) - packed;
        packed += len;
        (first..len).step_by(6).map(move |at| (offset + at as i64, 8))
    })
}

/// Finds where in a rank's window the runs of a datatype lie.
struct Runs<'a> {
    win: &'a Win,
    rank: usize,
    attachment: AttachmentId,
    base: i64,
    parts: Parts,
}

impl Runs<'_> {
    /// Where in the window an offset of the datatype's is, and the region that holds it.
    fn locate(&self, offset: i64) -> Result<(usize, Region)> {
        let (start, win) = (self.base.wrapping_add(offset) as usize, self.win);
        Ok(match win.exposure.flavor {
            Flavor::Dynamic => {
                (start, win.regions.locate(win.library(), (self.rank, self.attachment), start)?)
            }
            _ => (start, (self.attachment, 0..win.epochs.targets[self.rank].size)),
        })
    }

    fn start_blocks(&mut self, blocks: &mut dyn Iterator<Item = (i64, usize)>) -> Result {
        let mut next = blocks.next();
        while let (Some((offset, whole)), left @ 1..) =
            (next, self.parts.action.local().remaining() - self.parts.done)
        {
            let (start, region) = self.locate(offset)?;
            // A block goes on into another region if two were attached side by side.
            let room = region.1.end - start;
            let (block, mut count, mut stride) = (whole.min(left).min(room), 1, 0);
            next = if block < whole {
                Some((offset + block as i64, whole - block))
            } else {
                blocks.next()
            };
            while let Some((following, len)) = next
                && let Ok(distance) = usize::try_from(following - offset)
                && len == block
                && if count == 1 { distance >= block } else { distance == count * stride }
                && distance + block <= room
                && (count + 1) * block <= left
            {
                (stride, count, next) = (distance / count, count + 1, blocks.next());
            }
            self.start(&region, start, &Strided::of::<u8>(block, &[(count, stride)])?)?;
        }
        Ok(())
    }

    fn start(&mut self, (window, range): &Region, start: usize, layout: &Strided) -> Result {
        self.parts.start(*window, (start - range.start, layout).into(), layout.len())
    }
}

/// An action that is being started, a part at a time.
struct Parts {
    action: Action,
    /// The bytes that have been started.
    done: usize,
    pending: Pending,
}

impl Parts {
    fn start(&mut self, window: AttachmentId, at: Place, len: usize) -> Result {
        let library = self.pending.library;
        // SAFETY: `pending` keeps the descriptions.
        let part = |mut whole: Convertor| unsafe { whole.slice(self.done, len) };
        let mut action = match self.action {
            Action::Put(data) => Action::Put(part(data)),
            Action::Get(buffer) => Action::Get(part(buffer)),
            Action::Accumulate { reduction, operands, old } => {
                Action::Accumulate { reduction, operands: part(operands), old: old.map(part) }
            }
        };
        let started = library.with(|core| {
            // SAFETY: the program lends its buffers until it has synchronised, and `pending` keeps the descriptions.
            let mut start =
                |action| unsafe { core.access(Access::new(window, at, action), Loan::Firm) };
            match (start(action), &mut action) {
                (Err(byway::Error::Misaligned { .. }), Action::Accumulate { reduction, .. }) => {
                    *reduction = reduction.unaligned();
                    start(action)
                }
                (started, _) => started,
            }
        })?;
        self.done += len;
        let Started::Pending(id) = started else { return Ok(()) };
        self.pending.operations.push(id);
        pace(library)
    }
}
