//! Collectives. Every member of a group makes the same calls in the same order.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use byway_btl::Convertor;
use byway_pml::Collective;

use super::waiter::{Waiter, block};
use crate::{Element, Endpoint, Group, Rank, Result, Source, Target};

impl Endpoint {
    /// Returns once every member has called it.
    pub fn barrier(&self, group: &Group) -> Result<()> {
        // SAFETY: it has no buffer.
        block(unsafe { run(self, group, Collective::Barrier, ()) }).0
    }

    /// Copies `root`'s `data` to every member.
    pub fn broadcast<T: Element>(&self, group: &Group, root: Rank, data: &mut [T]) -> Result<()> {
        let data = Target::from(data).into_convertor();
        // SAFETY: the data is borrowed until the call is over.
        block(unsafe { run(self, group, Collective::Broadcast { root, data }, ()) }).0
    }

    /// Fills `all` with each member's `part`, in order of rank.
    pub fn allgather<T: Element>(&self, group: &Group, part: &[T], all: &mut [T]) -> Result<()> {
        let (part, all) = (Source::from(part).convertor(), Target::from(all).into_convertor());
        // SAFETY: both are borrowed until the call is over.
        block(unsafe { run(self, group, Collective::Allgather { part, all }, ()) }).0
    }

    /// Replaces each element of `data` with all members' values for it, combined in order of rank.
    /// Every member gets the same bits. `combine` should be associative.
    pub fn allreduce<T: Element>(
        &self,
        group: &Group,
        data: &mut [T],
        combine: impl Fn(T, T) -> T,
    ) -> Result<()> {
        // SAFETY: the data is borrowed until the call is over.
        block(unsafe { allreduce(self, group, Target::from(data).into_convertor(), (), combine) })
    }
}

/// Runs a collective that combines nothing.
///
/// # Safety
/// Its buffers must be contiguous, and either be in `keep`, or be borrowed while `waiter` blocks.
pub(super) async unsafe fn run<K: Send + 'static>(
    waiter: &impl Waiter,
    group: &Group,
    collective: Collective,
    keep: K,
) -> (Result<()>, K) {
    // SAFETY: passed on to the caller.
    let started =
        waiter.worker().with(|core| unsafe { core.collective(group, collective, waiter.loan()) });
    match started.flatten() {
        Ok(id) => {
            let (outcome, keep) = waiter.finish(id, keep).await;
            (outcome.map(drop), keep)
        }
        Err(error) => (Err(error), keep),
    }
}

/// Every member's `part`, in order of rank.
pub(super) async fn allgather<T: Element>(
    waiter: &impl Waiter,
    group: &Group,
    part: &[T],
) -> Result<Vec<T>> {
    let mut vector = part.repeat(group.members().len());
    let (part, all) = (Source::from(part).convertor(), Target::from(&mut vector).into_convertor());
    // SAFETY: the part is copied at the start, and the vector is kept.
    let (outcome, vector) =
        unsafe { run(waiter, group, Collective::Allgather { part, all }, vector) }.await;
    outcome.map(|()| vector)
}

/// [`Endpoint::allreduce`] of a vector.
pub(super) async fn allreduce_vec<T: Element>(
    waiter: &impl Waiter,
    group: &Group,
    mut vector: Vec<T>,
    combine: impl Fn(T, T) -> T,
) -> Result<Vec<T>> {
    // SAFETY: the vector is kept.
    unsafe { allreduce(waiter, group, Target::from(&mut vector).into_convertor(), vector, combine) }
        .await
}

/// Runs steps that the other members wait for. If they panic or are dropped, the group is closed.
pub(super) async fn as_member<T>(
    waiter: &impl Waiter,
    group: &Group,
    steps: impl Future<Output = T>,
) -> T {
    let unfinished = Unfinished(waiter, group);
    let outcome = steps.await;
    std::mem::forget(unfinished);
    outcome
}

/// Closes a group unless it is forgotten.
struct Unfinished<'a, W: Waiter>(&'a W, &'a Group);

impl<W: Waiter> Drop for Unfinished<'_, W> {
    fn drop(&mut self) {
        let _forked = self.0.worker().with(|core| core.leave_group(self.1));
    }
}

/// # Safety
/// As for [`run`]. `data` is whole elements of type `T`.
async unsafe fn allreduce<T: Element, K: Send + 'static>(
    waiter: &impl Waiter,
    group: &Group,
    data: Convertor,
    keep: K,
    combine: impl Fn(T, T) -> T,
) -> Result<K> {
    let len = data.remaining().checked_div(size_of::<T>()).unwrap_or(0);
    let mut kept = (keep, vec![T::new_zeroed(); len]);
    let collective =
        Collective::Allreduce { data, theirs: Target::from(&mut kept.1).into_convertor() };
    // SAFETY: passed on to the caller, and the partner's values are kept too.
    let mut id = waiter
        .worker()
        .with(|core| unsafe { core.collective(group, collective, waiter.loan()) })??;
    let unfinished = Unfinished(waiter, group);
    let outcome = loop {
        let outcome;
        (outcome, kept) = waiter.finish(id, kept).await;
        let Ok(Some(they_are_lower)) = outcome.as_ref().map(|status| status.data.map(|it| it == 1))
        else {
            break outcome;
        };
        // SAFETY: the caller vouches for the elements, and the call does not use them until it is continued.
        let (ours, theirs) = unsafe {
            (
                from_raw_parts_mut(data.address().expect("it is contiguous").cast::<T>(), len),
                from_raw_parts(kept.1.as_ptr(), len),
            )
        };
        for (ours, &theirs) in ours.iter_mut().zip(theirs) {
            *ours = if they_are_lower { combine(theirs, *ours) } else { combine(*ours, theirs) };
        }
        id = waiter.worker().with(|core| core.continue_allreduce(group, waiter.loan()))??;
    };
    std::mem::forget(unfinished);
    outcome.map(|_| kept.0)
}
