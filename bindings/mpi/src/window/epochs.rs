//! Epochs: when this rank may reach which part of a window, and when others may reach its own.
//!
//! A fence, a start or `MPI_Win_lock_all` only records what is allowed. A target's *gate* opens at the first access to
//! it, which attaches and locks if need be. So the cost of ending an epoch depends only on the targets that were used.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};

use byway::LockKind;
use byway_btl::Convertor;
use byway_pml::{AttachmentId, Loan, Mode, OpId, Started};
use byway_process::lock;
use foldhash::HashMap;

use super::target::{ACTIVE, CLOSED, OPENING, PASSIVE, Target};
use crate::abi::*;
use crate::collective;
use crate::comm::{Comm, Traffic};
use crate::error::{Result, fail, require};
use crate::library::Core;
use crate::processes::Processes;
use crate::task;

/// The tags of the messages that say that a target has posted, and that an origin has completed.
const POSTED: u32 = 0;
const COMPLETED: u32 = 1;

/// A flush of a mapped window needs nothing of the engine, but other ranks may. So one in this many polls it.
const FLUSHES_PER_POLL: u32 = 128;

/// The epoch in which this rank is an origin, unless that is a fence's.
#[derive(Default)]
enum Access {
    #[default]
    None,
    /// Its targets, in order.
    Started(Vec<usize>),
    /// How many targets are locked.
    Locked(usize),
    /// The kind is that of the lock which a gate takes as it opens.
    LockedAll(Option<LockKind>),
}

#[derive(Default)]
struct State {
    /// The last fence did not rule out accesses after it.
    is_fenced: bool,
    access: Access,
    /// The ranks whose gates are open, and the claims on their locks.
    opened: HashMap<usize, Option<OpId>>,
    /// After a post, the receives that tell when its origins have completed.
    posted: Option<Vec<OpId>>,
}

impl State {
    /// Fails if an epoch of access is under way.
    fn check_idle(&self) -> Result {
        let call = match self.access {
            Access::None if self.opened.is_empty() => return Ok(()),
            Access::None => "MPI_Win_fence",
            Access::Started(_) => "MPI_Win_complete",
            Access::Locked(_) => "MPI_Win_unlock",
            Access::LockedAll(_) => "MPI_Win_unlock_all",
        };
        fail!(MPI_ERR_RMA_SYNC, "an epoch on the window has yet to be ended by {call}")
    }

    fn check_not_posted(&self) -> Result {
        let cause = "an epoch on the window has yet to be ended by MPI_Win_wait";
        require!(self.posted.is_none(), MPI_ERR_RMA_SYNC, "{cause}");
        Ok(())
    }
}

pub struct Epochs {
    pub targets: Box<[Target]>,
    flushes: AtomicU32,
    state: Mutex<State>,
    /// The window's own.
    pub comm: Comm,
    /// The program can load and store in every rank's part, so no lock can be left until the first access.
    is_shared: bool,
}

impl Epochs {
    pub fn new(comm: Comm, targets: Box<[Target]>, is_shared: bool) -> Self {
        Self { targets, flushes: 0.into(), state: Mutex::default(), comm, is_shared }
    }

    /// A rank, unless it is `MPI_PROC_NULL`.
    pub fn checked_rank(&self, rank: c_int) -> Result<Option<usize>> {
        match self.comm.peer(rank) {
            Some(_) => Ok(Some(rank as usize)),
            None => self.comm.check_nobody(rank).map(|()| None),
        }
    }

    /// The attachment and the offset of a displacement, if the rank's gate is open and `len` bytes fit there.
    #[inline(always)]
    pub fn plainly_at(
        &self,
        rank: c_int,
        displacement: i64,
        len: usize,
    ) -> Option<(AttachmentId, usize)> {
        let target = self.targets.get(rank as u32 as usize).filter(|it| it.gate() >= ACTIVE)?;
        let offset = displacement.checked_mul(target.unit)? as usize;
        (offset <= target.size.checked_sub(len)?).then_some((target.attachment()?, offset))
    }

    /// Opens a rank's gate, if an epoch allows that.
    pub fn open(&self, rank: usize) -> Result<AttachmentId> {
        let target = &self.targets[rank];
        loop {
            if let Some((attachment, _)) = self.plainly_at(rank as c_int, 0, 0) {
                return Ok(attachment);
            }
            let state = lock(&self.state);
            if target.gate() != CLOSED {
                drop(state);
                task::wait(self.comm.library, |_| (target.gate() != OPENING).then_some(()))?;
                continue;
            }
            let (gate, kind) = match &state.access {
                Access::None if state.is_fenced => (ACTIVE, None),
                Access::Started(ranks) if ranks.binary_search(&rank).is_ok() => (ACTIVE, None),
                &Access::LockedAll(kind) => (PASSIVE, kind),
                _ => fail!(MPI_ERR_RMA_SYNC, "no epoch on the window gives access to rank {rank}"),
            };
            self.open_as(state, rank, gate, kind)?;
        }
    }

    fn open_as(
        &self,
        state: MutexGuard<State>,
        rank: usize,
        gate: u8,
        kind: Option<LockKind>,
    ) -> Result {
        let target = &self.targets[rank];
        target.set_gate(OPENING);
        drop(state);
        let claim = target.attach_and_lock(self.comm.library, kind);
        let mut state = lock(&self.state);
        state.opened.extend(claim.iter().map(|&claim| (rank, claim)));
        target.set_gate(if claim.is_ok() { gate } else { CLOSED });
        drop(state);
        self.comm.library.worker().with(|core| core.note_activity())?;
        claim.map(drop)
    }

    /// Starts a step for each item, and waits for them all, even if some fail.
    fn for_all<T>(
        &self,
        items: impl IntoIterator<Item = T>,
        mut start: impl FnMut(&mut Core, T) -> byway::Result<Started>,
    ) -> Result {
        let (mut pending, mut outcome) = (Vec::new(), Ok(()));
        self.comm.library.worker().with(|core| {
            for item in items {
                match start(core, item) {
                    Ok(Started::Done) => {}
                    Ok(Started::Pending(id)) => pending.push(id),
                    Err(error) => outcome = Err(error.into()),
                }
            }
        })?;
        outcome.and(self.finish(pending))
    }

    fn finish(&self, operations: Vec<OpId>) -> Result {
        let finish = |id| Ok(task::finish(self.comm.library, id)?.map(drop)?);
        operations.into_iter().map(finish).fold(Ok(()), Result::and)
    }

    /// Closes gates, completes the accesses through them, and lets their locks go.
    fn close(&self, opened: impl IntoIterator<Item = (usize, Option<OpId>)>) -> Result {
        self.for_all(opened, |core, (rank, claim)| {
            let target = &self.targets[rank];
            target.set_gate(CLOSED);
            match target.attachment().zip(claim) {
                Some((id, claim)) => core.unlock(id, claim),
                None => core.flush(target.peer),
            }
        })
    }

    /// Ends the epoch of access, whatever its kind.
    pub fn close_all(&self) -> Result {
        let mut state = lock(&self.state);
        let opened = Vec::from_iter(state.opened.drain());
        state.access = Access::None;
        drop(state);
        self.close(opened)
    }

    /// Fails if any epoch but a fence's is under way.
    pub fn check_only_fenced(&self) -> Result {
        let state = lock(&self.state);
        if !matches!(state.access, Access::None) {
            state.check_idle()?;
        }
        state.check_not_posted()
    }

    pub fn barrier(&self) -> Result {
        collective::meet(&self.comm)
    }

    /// Even one that ends no epoch is a barrier, since the accesses after it do not wait for their targets.
    pub fn fence(&self, opens_epoch: bool) -> Result {
        self.check_only_fenced()?;
        let flushed = self.close_all();
        lock(&self.state).is_fenced = opens_epoch;
        flushed.and(self.barrier())
    }

    pub fn lock(&self, rank: usize, kind: Option<LockKind>) -> Result {
        let mut state = lock(&self.state);
        let others = match state.access {
            Access::Locked(count) => count,
            _ => state.check_idle().map(|()| 0)?,
        };
        let is_closed = self.targets[rank].gate() == CLOSED;
        require!(is_closed, MPI_ERR_RMA_SYNC, "rank {rank} of the window is locked already");
        state.access = Access::Locked(others + 1);
        self.open_as(state, rank, PASSIVE, kind)
            .inspect_err(|_| Self::count_unlock(&mut lock(&self.state)))
    }

    fn count_unlock(state: &mut State) {
        state.access = match state.access {
            Access::Locked(count @ 2..) => Access::Locked(count - 1),
            _ => Access::None,
        };
    }

    pub fn unlock(&self, rank: usize) -> Result {
        let mut state = lock(&self.state);
        let is_locked = matches!(state.access, Access::Locked(_));
        let Some(opened) = is_locked.then(|| state.opened.remove_entry(&rank)).flatten() else {
            fail!(MPI_ERR_RMA_SYNC, "rank {rank} of the window has not been locked by MPI_Win_lock")
        };
        Self::count_unlock(&mut state);
        drop(state);
        self.close([opened]).and_then(|()| self.poll_now_and_then())
    }

    /// The first lock waits its turn. The rest are taken in the order of use, so they go ahead of exclusive ones that
    /// wait, which could otherwise leave two ranks waiting for each other.
    pub fn lock_all(&self, is_locking: bool) -> Result {
        let mut state = lock(&self.state);
        state.check_idle()?;
        state.access = Access::LockedAll(is_locking.then_some(LockKind::SharedAhead));
        let (own, kind) = (self.comm.rank() as usize, is_locking.then_some(LockKind::Shared));
        let mut at_once = 0..if self.is_shared && is_locking { self.targets.len() } else { 0 };
        let locked = self.open_as(state, own, PASSIVE, kind);
        let locked = locked.and_then(|()| at_once.try_for_each(|rank| self.open(rank).map(drop)));
        locked.inspect_err(|_| _ = self.close_all())
    }

    pub fn unlock_all(&self) -> Result {
        let is_locked = matches!(lock(&self.state).access, Access::LockedAll(_));
        require!(is_locked, MPI_ERR_RMA_SYNC, "the window has not been locked by MPI_Win_lock_all");
        self.close_all().and_then(|()| self.poll_now_and_then())
    }

    /// Lets a program that spins on a window serve other ranks, and its own tasks.
    #[inline(always)]
    pub fn poll_now_and_then(&self) -> Result {
        // A count that another thread overwrites does no harm.
        let flushes = self.flushes.load(Ordering::Relaxed).wrapping_add(1);
        self.flushes.store(flushes, Ordering::Relaxed);
        if flushes.is_multiple_of(FLUSHES_PER_POLL) { self.poll() } else { Ok(()) }
    }

    #[cold]
    #[inline(never)]
    fn poll(&self) -> Result {
        task::test(self.comm.library, |_| None::<()>).map(drop)
    }

    #[inline(always)]
    pub fn flush(&self, rank: c_int, is_local: bool) -> Result {
        let library = self.comm.library;
        let Some(target) = self.targets.get(rank as u32 as usize).filter(|it| it.gate() == PASSIVE)
        else {
            return self.flush_unused(rank);
        };
        let started = target.start_flush(&mut library.worker().enter()?.core(), is_local)?;
        match started {
            Started::Done => self.poll_now_and_then(),
            Started::Pending(id) => self.finish_flush(id, target),
        }
    }

    #[inline(never)]
    fn finish_flush(&self, id: OpId, target: &Target) -> Result {
        task::finish(self.comm.library, id)??;
        self.comm.library.with(|core| target.check_attached(core))
    }

    #[cold]
    fn flush_unused(&self, rank: c_int) -> Result {
        let is_allowed = self.checked_rank(rank)?.is_none()
            || matches!(lock(&self.state).access, Access::LockedAll(_));
        require!(is_allowed, MPI_ERR_RMA_SYNC, "rank {rank} of the window is not locked");
        self.poll_now_and_then()
    }

    pub fn flush_all(&self, is_local: bool) -> Result {
        let state = lock(&self.state);
        let is_locked = matches!(state.access, Access::Locked(_) | Access::LockedAll(_));
        require!(is_locked, MPI_ERR_RMA_SYNC, "no rank of the window is locked");
        let targets = Vec::from_iter(state.opened.keys().map(|&rank| &self.targets[rank]));
        drop(state);
        self.for_all(&targets, |core, target| target.start_flush(core, is_local))?;
        self.comm.library.with(|core| targets.iter().try_for_each(|it| it.check_attached(core)))?;
        self.poll_now_and_then()
    }

    /// The ranks in the window of a group's processes, in order.
    fn ranks_of(&self, group: &Processes) -> Result<Vec<usize>> {
        let ranks =
            group.iter().map(|&it| self.comm.processes().rank_of(it)).collect::<Option<Vec<_>>>();
        let Some(mut ranks) = ranks else {
            fail!(MPI_ERR_GROUP, "the group has a process that the window has not")
        };
        ranks.sort_unstable();
        Ok(ranks)
    }

    /// Sends each rank an empty message, and does not wait for that.
    fn tell(&self, ranks: &[usize], tag: u32) -> Result {
        self.for_all(ranks, |core, &rank| {
            let to = self.comm.envelope(self.targets[rank].peer, Traffic::Program, tag);
            // SAFETY: it has no bytes.
            let started =
                unsafe { core.send(to, Convertor::EMPTY, Mode::NonBlocking, Loan::Firm) }?;
            core.forget(Ok(started));
            core.end_burst();
            Ok(Started::Done)
        })
    }

    fn listen(&self, core: &mut Core, rank: usize, tag: u32) -> byway::Result<OpId> {
        let from = self.comm.pattern(self.targets[rank].peer, Traffic::Program, tag);
        // SAFETY: it has no bytes.
        unsafe { core.receive(from, Convertor::EMPTY, Loan::Firm) }
    }

    pub fn post(&self, group: &Processes) -> Result {
        let (origins, mut state) = (self.ranks_of(group)?, lock(&self.state));
        state.check_not_posted()?;
        state.posted = Some(Vec::new());
        drop(state);
        for &rank in &origins {
            let receive = self.comm.library.with(|core| self.listen(core, rank, COMPLETED))?;
            lock(&self.state).posted.get_or_insert_default().push(receive);
        }
        self.tell(&origins, POSTED)
    }

    /// Returns once every target has posted, as the standard allows.
    pub fn start(&self, group: &Processes) -> Result {
        let (targets, mut state) = (self.ranks_of(group)?, lock(&self.state));
        state.check_idle()?;
        state.access = Access::Started(targets.clone());
        drop(state);
        self.for_all(targets, |core, rank| self.listen(core, rank, POSTED).map(Started::Pending))
    }

    pub fn complete(&self) -> Result {
        let targets = match &mut lock(&self.state).access {
            Access::Started(targets) => std::mem::take(targets),
            _ => fail!(MPI_ERR_RMA_SYNC, "MPI_Win_start has not been called on the window"),
        };
        self.close_all().and(self.tell(&targets, COMPLETED))
    }

    /// Ends the epoch that a post began, and says whether it did. It does unless it may not wait, and would have to.
    pub fn end_post(&self, may_wait: bool) -> Result<bool> {
        let Some(receives) = lock(&self.state).posted.take() else {
            fail!(MPI_ERR_RMA_SYNC, "MPI_Win_post has not been called on the window")
        };
        let have_ended =
            |core: &mut Core| receives.iter().all(|&it| !core.is_pending(it)).then_some(());
        if may_wait || task::test(self.comm.library, have_ended)?.is_some() {
            return self.finish(receives).map(|()| true);
        }
        lock(&self.state).posted = Some(receives);
        Ok(false)
    }
}
