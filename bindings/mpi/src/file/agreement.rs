//! The steps of a collective call on a file. If one rank's step fails, the call fails at every rank.

use std::ffi::{CStr, c_int};

use byway::Rank;

use crate::abi::*;
use crate::comm::Comm;
use crate::error::{Error, Result, require};
use crate::{collective, task};

/// Every rank's value, once all have one.
pub fn exchange(comm: &Comm, own: Result<i64>) -> Result<Vec<i64>> {
    let (library, group) = (comm.library, &comm.group);
    let words = own.as_ref().map_or_else(|error| [error.class().into(), 0], |&value| [0, value]);
    let all = task::block_on(library, collective::allgather(library, group, &words))?;
    let Some((rank, failed)) = all.chunks(2).enumerate().find(|it| it.1[0] != 0) else {
        return Ok(all.chunks(2).map(|it| it[1]).collect());
    };
    let mut cause = own.as_ref().err().map_or(Vec::new(), |it| it.to_string().into());
    cause.resize(MPI_MAX_ERROR_STRING as usize, 0);
    task::block_on(library, collective::broadcast(library, group, Rank(rank as u32), &mut cause))?;
    own?;
    let cause =
        String::from_utf8_lossy(CStr::from_bytes_until_nul(&cause).map_or(&cause, CStr::to_bytes));
    Err(Error::new(failed[0] as c_int, format_args!("at the file's rank {rank}, {cause}")))
}

/// Gives this rank's outcome, once all have succeeded.
pub fn agree<T>(comm: &Comm, own: Result<T>) -> Result<T> {
    exchange(comm, own.as_ref().map(|_| 0).map_err(Error::clone)).and(own)
}

/// Waits for every rank, and fails unless all have the same argument.
pub fn agree_on(comm: &Comm, name: &'static str, own: Result<i64>) -> Result {
    let all = exchange(comm, own)?;
    let (rank, first) = (all.iter().position(|it| *it != all[0]).unwrap_or(0), all[0]);
    require!(
        rank == 0,
        MPI_ERR_NOT_SAME,
        "`{name}` is {first} at rank 0, but {} at rank {rank}",
        all[rank]
    );
    Ok(())
}

/// Has the first rank take a step for all, and gives them its value.
pub fn at_first(comm: &Comm, step: impl FnOnce() -> Result<i64>) -> Result<i64> {
    exchange(comm, if comm.rank() == 0 { step() } else { Ok(0) }).map(|all| all[0])
}
