//! Communicators that are made from groups alone. They need no session.

use std::ffi::{CStr, c_int};

use super::communicators::{Hints, NewComm};
use super::groups::member;
use super::intercommunicators::{join, meet};
use super::splits::{convene, give};
use crate::abi::*;
use crate::arguments::Deferred;
use crate::comm::{Comm, Traffic};
use crate::errhandler::Errhandler;
use crate::error::Result;
use crate::handle::{Kept, Ref};
use crate::processes::Processes;

/// Makes the communicator of a group, and gives the program what `finish` makes of that, the world and the tag.
fn create(
    (group, name): (Ref<Processes>, &CStr),
    (handler, new): (Ref<Errhandler>, NewComm),
    finish: &dyn Fn(Comm, &Comm, u32) -> Result<Comm>,
) -> Result {
    let world = Ref::<Comm>::named(MPI_COMM_WORLD, &"comm")?;
    // The handler hears of this call's errors too, so it needs a communicator from the start.
    let stand_in = Kept::new(Ref::<Comm>::named(MPI_COMM_SELF, &"comm")?.private_duplicate()?)?;
    stand_in.errhandler.set::<MPI_Comm>(handler)?;
    let tag = (byway_pml::digest(name.to_bytes().iter().map(|&it| it.into())) >> 32) as u32;
    let made =
        convene(&world, group.get().clone(), Traffic::NamedGroupSeed, tag).and_then(|comm| {
            let Some(mut comm) = comm else { return Ok(None) };
            comm.errhandler = stand_in.errhandler.clone();
            finish(comm, &world, tag).map(Some)
        });
    give(new, made.map_err(|error| error.on(stand_in.handle().into()).keeping(stand_in))?)
}

pub fn comm_create_from_group(
    group: Ref<Processes>,
    name: &CStr,
    _: Hints,
    handler: Ref<Errhandler>,
    new: NewComm,
) -> Result {
    create((group, name), (handler, new), &|comm, _, _| Ok(comm))
}

pub fn intercomm_create_from_groups(
    local: Ref<Processes>,
    local_leader: c_int,
    remote: Deferred<MPI_Group>,
    remote_leader: c_int,
    name: &CStr,
    _: Hints,
    handler: Ref<Errhandler>,
    new: NewComm,
) -> Result {
    if remote.get::<MPI_Group>()? == MPI_GROUP_EMPTY {
        return give(new, None);
    }
    create((local, name), (handler, new), &|side, world, tag| {
        join(&side, local_leader, &|note| {
            let leader = member(&*remote.get::<Ref<Processes>>()?, remote_leader)?;
            meet(world, (world.group.members()[leader as usize], Traffic::NamedLeaders, tag), note)
        })
    })
}
