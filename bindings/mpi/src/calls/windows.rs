//! Making and freeing windows and their memory, and what a window says of itself.

use std::ffi::{CStr, c_int, c_void};

use crate::abi::*;
use crate::arguments::{Address, InOut, Out, TextOut, Wide};
use crate::attributes;
use crate::boundary;
use crate::comm::Comm;
use crate::errhandler::Errhandler;
use crate::error::{Result, fail};
use crate::handle::{Ref, publish};
use crate::info::Info;
use crate::label::Label;
use crate::window::{Exposure, Flavor, Win, memory};

/// The hints that a window has, and their defaults. It keeps its promises whatever they say.
const HINTS: [(&str, &str); 6] = [
    ("no_locks", "false"),
    ("accumulate_ordering", "rar,raw,war,waw"),
    ("accumulate_ops", "same_op_no_op"),
    ("mpi_accumulate_granularity", "0"),
    ("same_size", "false"),
    ("same_disp_unit", "false"),
];
const NONCONTIGUOUS: &str = "alloc_shared_noncontig";

fn may_pad(info: Option<&Info>) -> bool {
    info.and_then(|it| it.get(NONCONTIGUOUS))
        .is_some_and(|it| it.trim().eq_ignore_ascii_case("true"))
}

fn take_hints(win: &Win, info: Option<Ref<Info>>) {
    for (key, default) in HINTS {
        let value = info.as_deref().and_then(|it| it.get(key)).or_else(|| win.hints.get(key));
        win.hints.set(key, value.as_deref().unwrap_or(default));
    }
}

fn give(
    win: Win,
    info: Option<Ref<Info>>,
    base: Option<Out<*mut c_void>>,
    to: Out<MPI_Win>,
) -> Result {
    take_hints(&win, info);
    base.inspect(|it| it.set(win.exposure.base()));
    to.give(publish(win)?)
}

pub fn alloc_mem(size: i64, info: Option<Ref<Info>>, base: Out<*mut c_void>) -> Result {
    base.give(
        memory::allocate(memory::checked_size(size)?, memory::alignment(info.as_deref())?)?.cast(),
    )
}

pub fn free_mem(base: Address) -> Result {
    memory::free(base.get())
}

pub fn win_create(
    base: Address,
    size: i64,
    unit: i64,
    info: Option<Ref<Info>>,
    comm: Ref<Comm>,
    to: Out<MPI_Win>,
) -> Result {
    give(Win::new(&comm, unit, |comm| Exposure::create(comm.library, base, size))?, info, None, to)
}

pub fn win_allocate(
    size: i64,
    unit: i64,
    info: Option<Ref<Info>>,
    comm: Ref<Comm>,
    base: Out<*mut c_void>,
    to: Out<MPI_Win>,
) -> Result {
    let expose =
        |comm: &Comm| Exposure::allocate(comm.library, size, memory::alignment(info.as_deref())?);
    give(Win::new(&comm, unit, expose)?, info, Some(base), to)
}

pub fn win_allocate_shared(
    size: i64,
    unit: i64,
    info: Option<Ref<Info>>,
    comm: Ref<Comm>,
    base: Out<*mut c_void>,
    to: Out<MPI_Win>,
) -> Result {
    let may_pad = may_pad(info.as_deref());
    let win = Win::new(&comm, unit, |comm| Exposure::shared(comm, size, may_pad))?;
    win.hints.set(NONCONTIGUOUS, may_pad.to_string());
    give(win, info, Some(base), to)
}

pub fn win_create_dynamic(info: Option<Ref<Info>>, comm: Ref<Comm>, to: Out<MPI_Win>) -> Result {
    give(Win::new(&comm, 1, |comm| Exposure::dynamic(comm.library))?, info, None, to)
}

pub fn win_attach(win: Ref<Win>, base: Address, size: i64) -> Result {
    win.exposure.attach(base, size)
}

pub fn win_detach(win: Ref<Win>, base: Address) -> Result {
    win.exposure.detach(base)
}

pub fn win_free(handle: InOut<MPI_Win>) -> Result {
    let win = Ref::<Win>::named(handle.get(), &"win")?;
    win.check_lent()?;
    win.epochs.check_only_fenced()?;
    win.attributes.delete_all(win.handle())?;
    let win = win.take_back()?;
    handle.set(MPI_WIN_NULL);
    win.close().map_err(|error| error.keeping(win))
}

/// In a window that is not shared, a rank has only its own part, and the others' seem empty. An empty part has an
/// address only if the parts lie side by side.
pub fn win_shared_query(
    win: Ref<Win>,
    rank: c_int,
    size: Out<i64>,
    unit: Wide,
    base: Out<*mut c_void>,
) -> Result {
    if win.exposure.flavor == Flavor::Dynamic {
        fail!(MPI_ERR_RMA_FLAVOR, "a dynamic window has no memory to share");
    }
    let (targets, own) = (&win.epochs.targets, win.epochs.comm.rank() as usize);
    let start = |rank| win.exposure.base_of(rank).or((rank == own).then(|| win.exposure.base()));
    let first = || targets.iter().position(|it| it.size > 0);
    let rank = win.epochs.checked_rank(rank)?.or_else(first).unwrap_or(0);
    let start = start(rank).filter(|_| targets[rank].size > 0 || !may_pad(Some(&win.hints)));
    size.set(start.map_or(0, |_| targets[rank].size as i64));
    base.set(start.unwrap_or_default());
    unit.give(Some(targets[rank].unit))
}

pub fn win_get_group(win: Ref<Win>, group: Out<MPI_Group>) -> Result {
    group.give(win.epochs.comm.processes().clone().publish()?)
}

pub fn win_set_info(win: Ref<Win>, info: Option<Ref<Info>>) -> Result {
    take_hints(&win, info);
    Ok(())
}

pub fn win_get_info(win: Ref<Win>, info: Out<MPI_Info>) -> Result {
    info.give(publish(win.hints.clone())?)
}

pub fn win_set_name(win: Ref<Win>, name: &CStr) -> Result {
    win.name.set(name);
    Ok(())
}

pub fn win_get_name(win: Option<Ref<Win>>, name: TextOut, len: Out<c_int>) -> Result {
    win.as_deref().map_or(&Label::new("MPI_WIN_NULL"), |it| &it.name).write_to(name, len)
}

pub fn win_get_attr(
    win: Ref<Win>,
    keyval: c_int,
    value: Out<*mut c_void>,
    flag: Out<c_int>,
) -> Result {
    match win.predefined_attribute(keyval) {
        Some((found, _)) => attributes::give(Some(found), value, flag),
        None => win.attributes.get(keyval, value, flag),
    }
}

pub fn win_set_attr(win: Ref<Win>, keyval: c_int, value: Address) -> Result {
    win.attributes.set(win.handle(), keyval, value)
}

pub fn win_delete_attr(win: Ref<Win>, keyval: c_int) -> Result {
    win.attributes.delete(win.handle(), keyval)
}

pub fn win_get_errhandler(win: Ref<Win>, handler: Out<MPI_Errhandler>) -> Result {
    win.errhandler.get(handler)
}

pub fn win_set_errhandler(win: Ref<Win>, handler: Ref<Errhandler>) -> Result {
    win.errhandler.set::<MPI_Win>(handler)
}

pub fn win_call_errhandler(win: Ref<Win>, code: c_int) -> Result {
    boundary::call_errhandler("MPI_Win_call_errhandler", win.handle(), code)
}
