//! Communicators.

use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::Out;
use crate::comm::Comm;
use crate::error::Result;
use crate::handle::Ref;

pub fn comm_rank(comm: Ref<Comm>, rank: Out<c_int>) -> Result {
    rank.give(comm.rank())
}

pub fn comm_size(comm: Ref<Comm>, size: Out<c_int>) -> Result {
    size.give(comm.size() as c_int)
}

pub fn comm_group(comm: Ref<Comm>, group: Out<MPI_Group>) -> Result {
    group.give(comm.processes().clone().publish()?)
}
