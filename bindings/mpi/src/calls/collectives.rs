//! Collectives that move data.

use std::ffi::c_int;

use byway::Rank;
use byway_pml::{Buffers, Collective, CollectiveKind, Loan, Mode};

use crate::arguments::{Address, Count};
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::Result;
use crate::handle::Ref;
use crate::{collective, task};

pub fn barrier(comm: Ref<Comm>) -> Result {
    task::block_on(comm.library, collective::barrier(comm.library, &comm.group))
}

pub fn bcast(
    buffer: Address,
    count: Count,
    datatype: Ref<Datatype>,
    root: c_int,
    comm: Ref<Comm>,
) -> Result {
    let data = Buffer::new(buffer, count, datatype)?;
    let call = Collective { root: Rank(root as u32), ..Collective::new(CollectiveKind::Broadcast) };
    let buffers = Buffers { input: None, output: data.convertor };
    // SAFETY: the program lends its buffer until this returns.
    let id = comm.library.with(|core| unsafe {
        core.collective(&comm.group, &call, buffers, (Mode::Blocking, Loan::Firm))
    })?;
    Ok(task::finish(comm.library, id)?.map(drop)?)
}
