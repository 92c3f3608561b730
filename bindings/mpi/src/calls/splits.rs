//! Communicators of some of another's processes.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI64, Ordering};

use super::communicators::{Hints, NewComm};
use crate::abi::*;
use crate::arguments::Out;
use crate::comm::{Comm, Traffic, check_tag};
use crate::error::{Result, fail, require};
use crate::handle::{Ref, publish};
use crate::info::Info;
use crate::processes::Processes;
use crate::{collective, notes, task};

const RESOURCE_KEY: &str = "mpi_hw_resource_type";
/// The host, which is the one hardware resource that the library knows.
const SHARED_MEMORY: &str = "mpi_shared_memory";

/// Gives the program a new communicator, or the null one.
pub(super) fn give(new: NewComm, comm: Option<Comm>) -> Result {
    new.give(comm.map_or(Ok(MPI_COMM_NULL), publish)?)
}

/// The communicator of the processes that give this colour, in order of key. Of an intercommunicator there must be
/// some on both sides.
fn split(comm: Ref<Comm>, colour: Option<u64>, key: c_int) -> Result<Option<Comm>> {
    let (library, comm, seed) = (comm.library, comm.keep(), comm.next_seed());
    let process = library.world().rank().0;
    let own = [colour.is_some().into(), colour.unwrap_or(0) as i64, key.into(), process.into()];
    let bids = task::block_on(library, collective::allgather::<i64>(library, comm.whole(), &own))?;
    let mut bids = Vec::from_iter(bids.chunks(own.len()).filter(|bid| bid[..2] == own[..2]));
    bids.sort_by_key(|bid| bid[2]);
    let chosen = Processes::from_iter(bids.iter().map(|bid| bid[3] as u32));
    let remote = comm.inter.as_ref().map(|it| chosen.filtered(&it.remote, true));
    if colour.is_none() || remote.as_ref().is_some_and(|it| it.is_empty()) {
        return Ok(None);
    }
    comm.child(seed, chosen.filtered(comm.processes(), true), remote).map(Some)
}

pub fn comm_split(comm: Ref<Comm>, color: c_int, key: c_int, new: NewComm) -> Result {
    let colour = u64::try_from(color).ok();
    let is_valid = colour.is_some() || color == MPI_UNDEFINED;
    require!(is_valid, MPI_ERR_ARG, "`color` is {color}, which is negative");
    give(new, split(comm, colour, key)?)
}

pub fn comm_split_type(
    comm: Ref<Comm>,
    kind: c_int,
    key: c_int,
    info: Hints,
    new: NewComm,
) -> Result {
    let is_by_host = match kind {
        MPI_COMM_TYPE_SHARED | MPI_COMM_TYPE_HW_UNGUIDED => true,
        MPI_COMM_TYPE_HW_GUIDED | MPI_COMM_TYPE_RESOURCE_GUIDED => {
            let resource = info.and_then(|it| Info::get(&it, RESOURCE_KEY));
            resource.is_some_and(|it| it.trim().eq_ignore_ascii_case(SHARED_MEMORY))
        }
        MPI_UNDEFINED => false,
        _ => fail!(MPI_ERR_ARG, "there is no split type {kind}"),
    };
    let (host, size) = (comm.library.worker().with(|core| core.host())?, comm.size());
    let mut part = split(comm, is_by_host.then_some(host), key)?;
    if kind == MPI_COMM_TYPE_HW_UNGUIDED {
        // The standard wants a strict subset, or nothing.
        part = part.filter(|it| it.size() < size);
        info.filter(|_| part.is_some()).inspect(|it| it.set(RESOURCE_KEY, SHARED_MEMORY));
    }
    give(new, part)
}

pub fn get_hw_resource_info(resources: Out<MPI_Info>) -> Result {
    let info = Info::default();
    info.set(SHARED_MEMORY, "true");
    resources.give(publish(info)?)
}

/// This process's rank in a group, which must be a part of the communicator's local one.
fn rank_in(comm: &Comm, group: &Processes) -> Result<Option<usize>> {
    if let Some(&stranger) = group.filtered(comm.processes(), false).first() {
        fail!(
            MPI_ERR_GROUP,
            "the group has rank {stranger} of the world, and the communicator does not"
        );
    }
    Ok(group.own_rank(comm.library))
}

pub fn comm_create(comm: Ref<Comm>, group: Ref<Processes>, new: NewComm) -> Result {
    let (seed, rank) = (comm.next_seed(), rank_in(&comm, &group)?);
    let part = match comm.inter {
        // Neither side knows the other's group.
        Some(_) => split(comm, rank.map(|_| 0), rank.unwrap_or(0) as c_int),
        None => rank.map(|_| comm.child(seed, group.get().clone(), None)).transpose(),
    };
    give(new, part?)
}

/// The communicator of a group, if this process is in it.
///
/// Only the members call this, perhaps from several threads, so the parent's count of births is no use. Instead the
/// first member picks a number that it has never picked before, and that goes down a binary tree.
pub(super) fn convene(
    parent: &Comm,
    group: Processes,
    traffic: Traffic,
    tag: u32,
) -> Result<Option<Comm>> {
    static PICKED: AtomicI64 = AtomicI64::new(0);
    let (library, Some(rank)) = (parent.library, rank_in(parent, &group)?) else { return Ok(None) };
    let peer = |&process: &u32| library.world().members()[process as usize];
    let note = match rank.checked_sub(1) {
        Some(before) => {
            notes::receive(library, parent.pattern(peer(&group[before / 2]), traffic, tag))?
        }
        None => vec![PICKED.fetch_add(1, Ordering::Relaxed)],
    };
    let pass_on = |to| notes::send(library, parent.envelope(peer(to), traffic, tag), note.clone());
    notes::finish(library, group.iter().skip(2 * rank + 1).take(2).map(pass_on))?;
    // No communicator's key is odd, so no other kind of seed is like this.
    let seed = [1, note.first().map_or(0, |&it| it as u64)];
    parent.child(seed, group, None).map(Some)
}

pub fn comm_create_group(
    comm: Ref<Comm>,
    group: Ref<Processes>,
    tag: c_int,
    new: NewComm,
) -> Result {
    comm.check_intra()?;
    give(new, convene(&comm.keep(), group.get().clone(), Traffic::GroupSeed, check_tag(tag)?)?)
}
