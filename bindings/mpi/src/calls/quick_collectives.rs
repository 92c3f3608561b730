//! The fast paths of the commonest blocking collectives, which make no plan.
//!
//! Each makes the same call of the core's as its plan would, since another rank may take the slow way.

use std::ffi::c_int;

use byway::Rank;
use byway_btl::Convertor;
use byway_pml::CollectiveKind::*;
use byway_pml::{Buffers, Collective};

use super::collectives::{allreduce_slowly, alltoall_slowly, bcast_slowly};
use crate::abi::*;
use crate::arguments::{Address, Count, Deferred};
use crate::buffer::Buffer;
use crate::collective::plan::run_directly;
use crate::collective::{DeferredCount, DeferredType, meet};
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::Result;
use crate::handle::Ref;
use crate::reduction::Operator;
use crate::task;

#[inline(always)]
fn is_plain(comm: &Comm) -> bool {
    comm.inter.is_none() && task::are_none()
}

/// So many parts, if they are one block of the host's memory and not empty.
#[inline(always)]
fn plain(
    address: Address,
    count: DeferredCount,
    parts: usize,
    datatype: &Datatype,
) -> Option<Convertor> {
    let count = count.natural()?.checked_mul(parts)?;
    Buffer::plain(address, Count(count), datatype).filter(|it| it.remaining() > 0)
}

/// An input and an output of one length.
#[inline(always)]
fn apart(input: Convertor, output: Convertor) -> Option<Buffers> {
    let fits = input.remaining() == output.remaining() && input.address() != output.address();
    fits.then_some(Buffers { input: Some(input), output })
}

pub fn barrier(comm: Ref<Comm>) -> Result {
    meet(&comm)
}

#[inline(always)]
pub fn bcast(
    buffer: Address,
    count: DeferredCount,
    datatype: DeferredType,
    root: c_int,
    comm: Ref<Comm>,
) -> Result {
    if is_plain(&comm)
        && comm.peer(root).is_some()
        && let Some(datatype) = Ref::look_up(datatype.unchecked())
        && let Some(output) = plain(buffer, count, 1, &datatype)
    {
        let collective = Collective { root: Rank(root as u32), ..Collective::new(Broadcast) };
        // SAFETY: the program lends its buffer until this returns.
        return unsafe { run_directly(&comm, &collective, Buffers { input: None, output }) };
    }
    bcast_slowly(buffer, count, datatype, root, comm)
}

#[inline(always)]
pub fn alltoall(
    sendbuf: Address,
    sendcount: DeferredCount,
    sendtype: DeferredType,
    recvbuf: Address,
    recvcount: DeferredCount,
    recvtype: DeferredType,
    comm: Ref<Comm>,
) -> Result {
    if is_plain(&comm)
        && let Some(sent) = Ref::look_up(sendtype.unchecked())
        && let Some(received) = Ref::look_up(recvtype.unchecked())
        && let Some(input) = plain(sendbuf, sendcount, comm.size(), &sent)
        && let Some(output) = plain(recvbuf, recvcount, comm.size(), &received)
        && let Some(buffers) = apart(input, output)
    {
        // SAFETY: the program lends its buffers until this returns.
        return unsafe { run_directly(&comm, &Collective::new(Alltoall), buffers) };
    }
    alltoall_slowly(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm)
}

#[inline(always)]
pub fn allreduce(
    sendbuf: Address,
    recvbuf: Address,
    count: DeferredCount,
    datatype: DeferredType,
    op: Deferred<MPI_Op>,
    comm: Ref<Comm>,
) -> Result {
    if is_plain(&comm)
        && let Some(datatype) = Ref::<Datatype>::look_up(datatype.unchecked())
        && let Some(output) = plain(recvbuf, count, 1, &datatype)
        && let Some(buffers) = match sendbuf.is_in_place() {
            true => Some(Buffers { input: None, output }),
            false => plain(sendbuf, count, 1, &datatype).and_then(|input| apart(input, output)),
        }
        && let Some(operator) = Operator::of(op.unchecked())
        && let Some(element) = datatype.element()
        && let combiner @ Some(_) = operator.vector_loop(element)
    {
        // SAFETY: the program lends its buffers until this returns.
        return unsafe {
            run_directly(&comm, &Collective { combiner, ..Collective::new(Allreduce) }, buffers)
        };
    }
    allreduce_slowly(sendbuf, recvbuf, count, datatype, op, comm)
}
