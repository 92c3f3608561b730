//! Collectives. Every member of a group starts the same calls in the same order.

use byway_pml::{CollectiveKind, Combiner, ElementType, Mode};

use super::waiter::Waiter;
use crate::collective::{checked, describe, describe_owned, start};
use crate::request::Recipe;
use crate::{Borrowed, Collective, Element, Endpoint, Group, Owned, Rank, Request, Result};

impl Endpoint {
    /// Runs a collective. It returns only once every member has started the same one, and fails at all of them if
    /// they disagree on its kind, root, type, reduction or lengths.
    #[inline]
    pub fn collective<'a, T: Element>(
        &self,
        group: &Group,
        collective: &Collective<T>,
        buffers: impl Borrowed<'a, T>,
    ) -> Result<()> {
        let collective = checked(&self.worker, group, collective.untyped())?;
        // SAFETY: the buffers are borrowed until the call is over.
        unsafe { self.worker.collective(group, collective, describe(buffers), drop) }
    }

    /// Starts a collective on buffers that the request gives back. It moves on while the caller computes.
    #[must_use = "dropping the request cancels the collective, which closes its group"]
    pub fn start_collective<T: Element, B: Owned>(
        &self,
        group: &Group,
        collective: &Collective<T>,
        buffers: B,
    ) -> Request<'_, B> {
        self.prepare_collective(group, collective, buffers).begun()
    }

    /// Describes a collective, for [`Request::start`]. It takes its place among the group's calls each time it starts.
    #[must_use = "nothing happens until the request is started"]
    pub fn prepare_collective<T: Element, B: Owned>(
        &self,
        group: &Group,
        collective: &Collective<T>,
        buffers: B,
    ) -> Request<'_, B> {
        let call = Box::new((group.clone(), collective.untyped().clone()));
        Request::new(&self.worker, buffers, Some(Recipe::Collective(call, describe_owned)))
    }

    /// Returns once every member has called it.
    pub fn barrier(&self, group: &Group) -> Result<()> {
        self.collective(group, &Collective::barrier(), ())
    }

    /// Copies `root`'s `data` to every member.
    pub fn broadcast<T: Element>(&self, group: &Group, root: Rank, data: &mut [T]) -> Result<()> {
        self.collective(group, &Collective::broadcast(root), data)
    }

    /// Fills `all` with each member's `part`, in order of rank.
    pub fn allgather<T: Element>(&self, group: &Group, part: &[T], all: &mut [T]) -> Result<()> {
        self.collective(group, &Collective::allgather(), (part, all))
    }

    /// Replaces each element of `data` with all members' values for it, combined in order of rank.
    /// Every member gets the same bits. `function` should be associative, and runs on this thread.
    ///
    /// [`Collective::allreduce`] is quicker, with an [`Op`](crate::Op) or a function that commutes.
    pub fn allreduce<T: Element>(
        &self,
        group: &Group,
        data: &mut [T],
        function: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let mut call = byway_pml::Collective::new(CollectiveKind::Allreduce);
        call.combiner = Some(Combiner::by_caller(ElementType::of::<T>()));
        // SAFETY: the data is borrowed until the call is over, and the engine gives whole elements of it to combine.
        unsafe {
            self.worker.collective(group, &call, describe(data), |values| values.apply(&function))
        }
    }
}

/// Runs a collective that is one step of a longer call, and gives its buffers back.
pub(super) async fn run<T: Element, B: Owned>(
    waiter: &impl Waiter,
    group: &Group,
    collective: Collective<T>,
    mut buffers: B,
) -> Result<B> {
    let described = describe_owned(&mut buffers);
    // SAFETY: the waiter keeps the buffers until the call is over.
    let id =
        unsafe { start(waiter.worker(), group, collective.untyped(), described, Mode::Blocking)? };
    let (outcome, buffers) = waiter.finish(id, buffers).await;
    outcome.map(|_| buffers)
}

/// Every member's `part`, in order of rank.
pub(super) async fn allgather<T: Element>(
    waiter: &impl Waiter,
    group: &Group,
    part: &[T],
) -> Result<Vec<T>> {
    run(waiter, group, Collective::<T>::allgather(), part.repeat(group.members().len())).await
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
