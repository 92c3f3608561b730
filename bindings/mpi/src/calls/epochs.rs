//! Synchronising on windows.

use std::ffi::c_int;

use byway::LockKind;

use crate::abi::*;
use crate::arguments::Out;
use crate::error::{Result, fail, require};
use crate::handle::Ref;
use crate::processes::Processes;
use crate::window::Win;

fn check_assertions(given: c_int, allowed: c_int) -> Result {
    let others = given & !allowed;
    require!(
        others == 0,
        MPI_ERR_ASSERT,
        "`assert` has the bits {others:#x}, which this call does not take"
    );
    Ok(())
}

pub fn win_fence(assertions: c_int, win: Ref<Win>) -> Result {
    let allowed = MPI_MODE_NOSTORE | MPI_MODE_NOPUT | MPI_MODE_NOPRECEDE | MPI_MODE_NOSUCCEED;
    check_assertions(assertions, allowed | MPI_MODE_NOCHECK)?;
    win.epochs.fence(assertions & MPI_MODE_NOSUCCEED == 0)
}

pub fn win_post(group: Ref<Processes>, assertions: c_int, win: Ref<Win>) -> Result {
    check_assertions(assertions, MPI_MODE_NOCHECK | MPI_MODE_NOSTORE | MPI_MODE_NOPUT)?;
    win.epochs.post(&group)
}

pub fn win_start(group: Ref<Processes>, assertions: c_int, win: Ref<Win>) -> Result {
    check_assertions(assertions, MPI_MODE_NOCHECK)?;
    win.epochs.start(&group)
}

pub fn win_complete(win: Ref<Win>) -> Result {
    win.epochs.complete()
}

pub fn win_wait(win: Ref<Win>) -> Result {
    win.epochs.end_post(true).map(drop)
}

pub fn win_test(win: Ref<Win>, flag: Out<c_int>) -> Result {
    flag.give(win.epochs.end_post(false)?)
}

pub fn win_lock(kind: c_int, rank: c_int, assertions: c_int, win: Ref<Win>) -> Result {
    let kind = match kind {
        MPI_LOCK_SHARED => LockKind::Shared,
        MPI_LOCK_EXCLUSIVE => LockKind::Exclusive,
        _ => fail!(MPI_ERR_LOCKTYPE, "there is no type of lock {kind}"),
    };
    check_assertions(assertions, MPI_MODE_NOCHECK)?;
    let kind = (assertions == 0).then_some(kind);
    win.epochs.checked_rank(rank)?.map_or(Ok(()), |rank| win.epochs.lock(rank, kind))
}

pub fn win_unlock(rank: c_int, win: Ref<Win>) -> Result {
    win.epochs.checked_rank(rank)?.map_or(Ok(()), |rank| win.epochs.unlock(rank))
}

pub fn win_lock_all(assertions: c_int, win: Ref<Win>) -> Result {
    check_assertions(assertions, MPI_MODE_NOCHECK)?;
    win.epochs.lock_all(assertions == 0)
}

pub fn win_unlock_all(win: Ref<Win>) -> Result {
    win.epochs.unlock_all()
}

#[inline(always)]
pub fn win_flush(rank: c_int, win: Ref<Win>) -> Result {
    win.epochs.flush(rank, false)
}

#[inline(always)]
pub fn win_flush_local(rank: c_int, win: Ref<Win>) -> Result {
    win.epochs.flush(rank, true)
}

pub fn win_flush_all(win: Ref<Win>) -> Result {
    win.epochs.flush_all(false)
}

pub fn win_flush_local_all(win: Ref<Win>) -> Result {
    win.epochs.flush_all(true)
}

/// A window has one copy, so only the order of this CPU's loads and stores is at stake.
pub fn win_sync(win: Ref<Win>) -> Result {
    byway_process::barrier::full();
    win.epochs.poll_now_and_then()
}
