//! Intercommunicators.

use std::ffi::c_int;

use byway::{Peer, Rank};

use super::communicators::NewComm;
use crate::abi::*;
use crate::arguments::{Deferred, Out};
use crate::comm::{Comm, Intercomm, Traffic, check_tag};
use crate::error::{Error, Result, fail, require};
use crate::handle::{Ref, publish};
use crate::processes::Processes;
use crate::{collective, notes, task};

fn sides(comm: &Comm) -> Result<&Intercomm> {
    let cause = "the communicator is not an intercommunicator";
    comm.inter.as_ref().ok_or_else(|| Error::new(MPI_ERR_COMM, cause))
}

pub fn comm_test_inter(comm: Ref<Comm>, flag: Out<c_int>) -> Result {
    flag.give(comm.inter.is_some())
}

pub fn comm_remote_size(comm: Ref<Comm>, size: Out<c_int>) -> Result {
    size.give(sides(&comm)?.remote.len() as c_int)
}

pub fn comm_remote_group(comm: Ref<Comm>, group: Out<MPI_Group>) -> Result {
    group.give(sides(&comm)?.remote.clone().publish()?)
}

/// A leader's exchange of notes with the other side's.
pub(super) fn meet(
    bridge: &Comm,
    (peer, traffic, tag): (Peer, Traffic, u32),
    note: Vec<i64>,
) -> Result<Vec<i64>> {
    let library = bridge.library;
    let send = notes::send(library, bridge.envelope(peer, traffic, tag), note);
    let answer = notes::receive(library, bridge.pattern(peer, traffic, tag))?;
    notes::finish(library, [send]).map(|()| answer)
}

/// Gives every member what its leader has found, or the class of its error. The others have found an empty note.
fn share(comm: &Comm, leader: Rank, found: Result<Vec<i64>>) -> Result<Vec<i64>> {
    let library = comm.library;
    let broadcast = |values: &mut [i64]| {
        task::block_on(library, collective::broadcast(library, &comm.group, leader, values))
    };
    let mut header = match &found {
        Ok(note) => [MPI_SUCCESS.into(), note.len() as i64],
        Err(error) => [error.class().into(), 0],
    };
    broadcast(&mut header)?;
    let (mut note, class) = (found?, header[0] as c_int);
    require!(class == MPI_SUCCESS, class, "the local leader could not reach the remote one");
    note.resize(header[1] as usize, 0);
    broadcast(&mut note).map(|()| note)
}

/// Joins one side to another. The leaders tell each other their sides' seeds and processes, by `exchange`.
pub(super) fn join(
    comm: &Comm,
    local_leader: c_int,
    exchange: &dyn Fn(Vec<i64>) -> Result<Vec<i64>>,
) -> Result<Comm> {
    let is_rank = comm.peer(local_leader).is_some();
    require!(
        is_rank,
        MPI_ERR_RANK,
        "`local_leader` is {local_leader}, which is no rank of the local group"
    );
    let (seed, local) = (comm.next_seed(), comm.processes().clone());
    let own = seed.into_iter().map(u64::cast_signed).chain(local.iter().map(|&it| it.into()));
    let found = if comm.rank() == local_leader { exchange(own.collect()) } else { Ok(Vec::new()) };
    let note = share(comm, Rank(local_leader as u32), found)?;
    let Some((their_seed, remote)) = note.split_first_chunk() else {
        fail!(MPI_ERR_INTERN, "the remote leader's message is too short")
    };
    let remote = Processes::from_iter(remote.iter().map(|&it| it as u32));
    if let Some(&shared) = remote.filtered(&local, true).first() {
        fail!(MPI_ERR_COMM, "rank {shared} of the world is in both the local and the remote group");
    }
    let seed = seed.min(their_seed.map(i64::cast_unsigned));
    comm.child(seed, local, Some(remote))
}

pub fn intercomm_create(
    comm: Ref<Comm>,
    local_leader: c_int,
    bridge: Deferred<MPI_Comm>,
    remote_leader: c_int,
    tag: c_int,
    new: NewComm,
) -> Result {
    comm.check_intra()?;
    let exchange = |note| {
        let bridge = bridge.get::<Ref<Comm>>()?.keep();
        let Some(peer) = bridge.peer(remote_leader) else {
            fail!(
                MPI_ERR_RANK,
                "`remote_leader` is {remote_leader}, which is no rank of `peer_comm`"
            )
        };
        meet(&bridge, (peer, Traffic::Leaders, check_tag(tag)?), note)
    };
    new.give(publish(join(&comm.keep(), local_leader, &exchange)?)?)
}

pub fn intercomm_merge(comm: Ref<Comm>, is_high: bool, new: NewComm) -> Result {
    let (library, comm) = (comm.library, comm.keep());
    let (Intercomm { remote, both, is_low, .. }, local, seed) =
        (sides(&comm)?, comm.processes(), comm.next_seed());
    let wishes =
        task::block_on(library, collective::allgather(library, both, &[u8::from(is_high)]))?;
    let (low, high) = if *is_low { (local, remote) } else { (remote, local) };
    let (low_wishes, high_wishes) = wishes.split_at(low.len());
    let is_agreed = |side: &[u8]| side.iter().all(|&it| it == side[0]);
    let are_agreed = is_agreed(low_wishes) && is_agreed(high_wishes);
    require!(are_agreed, MPI_ERR_ARG, "the processes of one side gave different values of `high`");
    let merged =
        if low_wishes[0] > high_wishes[0] { high.followed_by(low) } else { low.followed_by(high) };
    new.give(publish(comm.child(seed, merged, None)?)?)
}
