//! Collectives.
//!
//! The arguments of a call of the program's become its [`plan`], by [`moves`] or [`reductions`].
//!
//! The functions here are for the library's own use, on plain values. Each takes its place among its group's calls
//! when it is first polled, so only the first step of a task may use a group that the program's calls use too.

pub mod moves;
pub mod plan;
pub mod reductions;
mod side;

use byway::{Element, Group, Rank, Target};
use byway_pml::{Buffers, Collective, CollectiveKind, Loan, Mode};

pub use self::reductions::{Operands, Shares};
pub use self::side::{DeferredCount, DeferredType, Side, buffer};
use crate::comm::Comm;
use crate::error::Result;
use crate::library::Library;
use crate::task;

/// Runs a collective in place. The future must be run to its end.
async fn in_place(
    library: Library,
    group: &Group,
    collective: Collective,
    values: Target<'_>,
) -> Result {
    let id = library.with(|core| {
        let buffers = Buffers { input: None, output: values.into_convertor() };
        // SAFETY: the values are borrowed until the outcome is taken.
        unsafe { core.collective(group, &collective, buffers, (Mode::NonBlocking, Loan::Firm)) }
    })?;
    Ok(task::outcome(library, id).await.map(drop)?)
}

pub async fn barrier(library: Library, group: &Group) -> Result {
    let nothing: &mut [u8] = &mut [];
    in_place(library, group, Collective::new(CollectiveKind::Barrier), nothing.into()).await
}

/// A blocking barrier of all a communicator's processes, on both sides if it has two.
#[inline(always)]
pub fn meet(comm: &Comm) -> Result {
    let collective = Collective::new(CollectiveKind::Barrier);
    match task::are_none() {
        // SAFETY: it has no buffers.
        true => unsafe { plan::run_directly(comm, &collective, Buffers::NONE) },
        false => task::block_on(comm.library, barrier(comm.library, comm.whole())),
    }
}

pub async fn broadcast<T: Element>(
    library: Library,
    group: &Group,
    root: Rank,
    values: &mut [T],
) -> Result {
    let collective = Collective { root, ..Collective::new(CollectiveKind::Broadcast) };
    in_place(library, group, collective, values.into()).await
}

/// Every member's values, in order of rank. Each gives as many.
pub async fn allgather<T: Element>(library: Library, group: &Group, own: &[T]) -> Result<Vec<T>> {
    let mut all = own.repeat(group.size() as usize);
    let collective = Collective::new(CollectiveKind::Allgather);
    in_place(library, group, collective, all.as_mut_slice().into()).await.map(|()| all)
}

/// Swaps each member's share of the values for the share that it has for this one.
pub async fn alltoall<T: Element>(library: Library, group: &Group, values: &mut [T]) -> Result {
    in_place(library, group, Collective::new(CollectiveKind::Alltoall), values.into()).await
}
