//! Questions about a communicator, and its duplication and end.

use std::ffi::{CStr, c_int};

use super::buffered::flush;
use crate::abi::*;
use crate::arguments::{InOut, Out, TextOut};
use crate::comm::Comm;
use crate::error::Result;
use crate::handle::{Kept, Ref, publish};
use crate::info::Info;
use crate::library::Library;
use crate::{collective, request, task};

/// Hints about a communicator are accepted, and none is used.
pub(super) type Hints<'a> = Option<Ref<'a, Info>>;
pub(super) type NewComm<'a> = Out<'a, MPI_Comm>;

pub fn comm_rank(comm: Ref<Comm>, rank: Out<c_int>) -> Result {
    rank.give(comm.rank())
}

pub fn comm_size(comm: Ref<Comm>, size: Out<c_int>) -> Result {
    size.give(comm.size() as c_int)
}

pub fn comm_group(comm: Ref<Comm>, group: Out<MPI_Group>) -> Result {
    group.give(comm.processes().clone().publish()?)
}

/// An intercommunicator's remote group is never its local one, so it is unequal to any intracommunicator.
pub fn comm_compare(first: Ref<Comm>, second: Ref<Comm>, result: Out<c_int>) -> Result {
    let local = first.processes().compare(second.processes());
    result.give(match local.max(first.remote_processes().compare(second.remote_processes())) {
        MPI_IDENT if first.handle() != second.handle() => MPI_CONGRUENT,
        worse => worse,
    })
}

/// No process is ever spawned.
pub fn comm_get_parent(parent: NewComm) -> Result {
    Library::get()?;
    parent.give(MPI_COMM_NULL)
}

pub fn comm_set_name(comm: Ref<Comm>, name: &CStr) -> Result {
    comm.name.set(name);
    Ok(())
}

pub fn comm_get_name(comm: Option<Ref<Comm>>, name: TextOut, len: Out<c_int>) -> Result {
    match comm {
        Some(comm) => comm.name.write_to(name, len),
        None => len.give(name.write_text("MPI_COMM_NULL", MPI_MAX_OBJECT_NAME as usize)?),
    }
}

pub fn comm_set_info(_: Ref<Comm>, _: Hints) -> Result {
    Ok(())
}

pub fn comm_get_info(_: Ref<Comm>, used: Out<MPI_Info>) -> Result {
    let info = Info::default();
    info.set("mpi_memory_alloc_kinds", "mpi,system");
    used.give(publish(info)?)
}

pub fn comm_dup(comm: Ref<Comm>, new: NewComm) -> Result {
    new.set(MPI_COMM_NULL);
    let mut copy = comm.private_duplicate()?;
    copy.topology = comm.topology.clone();
    let copy = Kept::new(copy)?;
    let copied = comm.keep().attributes.copy_to(comm.handle(), &copy.attributes);
    copied.inspect_err(|_| drop(copy.attributes.delete_all(copy.handle())))?;
    new.give(copy.lend())
}

pub fn comm_dup_with_info(comm: Ref<Comm>, _: Hints, new: NewComm) -> Result {
    comm_dup(comm, new)
}

/// A duplicate takes no communication, so it is complete at once.
pub fn comm_idup(comm: Ref<Comm>, new: NewComm, request: Out<MPI_Request>) -> Result {
    comm_dup(comm, new)?;
    request.give(request::COMPLETE)
}

pub fn comm_idup_with_info(
    comm: Ref<Comm>,
    _: Hints,
    new: NewComm,
    request: Out<MPI_Request>,
) -> Result {
    comm_idup(comm, new, request)
}

pub fn comm_free(handle: InOut<MPI_Comm>) -> Result {
    let comm = Ref::<Comm>::named(handle.get(), &"comm")?.keep();
    comm.as_ref().check_lent()?;
    // A delete function may still use the communicator, and its buffer.
    comm.attributes.delete_all(comm.handle())?;
    task::block_on(comm.library, flush(comm.library, &comm.allowance))?;
    request::keep_for_requests(comm.as_ref())?;
    comm.as_ref().take_back()?;
    handle.set(MPI_COMM_NULL);
    Ok(())
}

pub fn comm_disconnect(handle: InOut<MPI_Comm>) -> Result {
    let comm = Ref::<Comm>::named(handle.get(), &"comm")?.keep();
    comm_free(handle)?;
    collective::meet(&comm).map_err(|error| error.keeping(comm))
}
