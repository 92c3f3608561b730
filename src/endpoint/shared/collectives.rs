//! The futures of collectives and fences. Dropping one part-way closes its group, as a deadline does.

use crate::endpoint::collective::{allgather, run};
use crate::{
    Collective, Element, Group, GroupWindow, Rank, Reduction, RemoteWindow, Result, SharedEndpoint,
    Window,
};

impl SharedEndpoint {
    /// [`Endpoint::barrier`](crate::Endpoint::barrier), as a future.
    pub async fn barrier_async(&self, group: &Group) -> Result<()> {
        run(self, group, Collective::barrier(), Vec::<u8>::new()).await.map(drop)
    }

    /// [`Endpoint::broadcast`](crate::Endpoint::broadcast), as a future. Every member gives a vector of the
    /// same length, and gets the root's.
    pub async fn broadcast_async<T: Element>(
        &self,
        group: &Group,
        root: Rank,
        data: Vec<T>,
    ) -> Result<Vec<T>> {
        run(self, group, Collective::<T>::broadcast(root), data).await
    }

    /// [`Endpoint::allgather`](crate::Endpoint::allgather), as a future that gives every member's part.
    pub async fn allgather_async<T: Element>(&self, group: &Group, part: &[T]) -> Result<Vec<T>> {
        allgather(self, group, part).await
    }

    /// [`Endpoint::allreduce`](crate::Endpoint::allreduce), as a future. `function` runs as that of [`Reduction::ordered`] does.
    pub async fn allreduce_async<T: Element>(
        &self,
        group: &Group,
        data: Vec<T>,
        function: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        run(self, group, Collective::allreduce(Reduction::ordered(function)), data).await
    }

    /// [`Endpoint::group_window`](crate::Endpoint::group_window), as a future.
    pub async fn group_window_async<B>(
        &self,
        group: &Group,
        window: Window<B>,
    ) -> Result<GroupWindow<B>> {
        GroupWindow::new(self, group, window).await
    }

    /// [`Endpoint::window_at`](crate::Endpoint::window_at), as a future.
    pub async fn window_at_async<'w, B>(
        &self,
        windows: &'w GroupWindow<B>,
        rank: Rank,
    ) -> Result<&'w RemoteWindow> {
        windows.member(self, rank).await
    }

    /// [`Endpoint::fence`](crate::Endpoint::fence), as a future.
    pub async fn fence_async<B>(&self, windows: &GroupWindow<B>) -> Result<()> {
        windows.fence(self).await
    }

    /// [`Endpoint::compute`](crate::Endpoint::compute), as a future. If that is dropped part-way, this member
    /// cannot use the windows again.
    pub async fn compute_async<B, T: Element, R>(
        &self,
        windows: &mut GroupWindow<B>,
        work: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        windows.compute(self, work).await
    }
}
