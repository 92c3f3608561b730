//! The futures of one-sided access. An operation that has started runs on if its future is dropped.

use byway_pml::{Access, Action, KeyId, Loan, Started};

use crate::buffer::{source_of, target_of};
use crate::endpoint::access::{BATCH_STEP, attach, check_batch};
use crate::endpoint::waiter::{Waiter, yield_now};
use crate::endpoint::window::{revoke, revoke_all, wait_signal};
use crate::{
    AsyncWindowLock, Buffer, BufferMut, Completion, Key, LockKind, Number, Op, Operands, Peer,
    Place, RemoteWindow, Result, SharedEndpoint, Window,
};

/// The bytes that a batch may copy through a mapping before it lets other tasks run.
const BATCH_BYTES: usize = 512 << 10;

impl SharedEndpoint {
    /// [`Endpoint::attach`](crate::Endpoint::attach), as a future.
    pub async fn attach_async(&self, key: &[u8]) -> Result<RemoteWindow> {
        attach(self, |core| core.attach(key)).await
    }

    /// [`Endpoint::attach_by_id`](crate::Endpoint::attach_by_id), as a future.
    pub async fn attach_by_id_async(&self, owner: Peer, id: u64) -> Result<RemoteWindow> {
        attach(self, |core| core.attach_by_id(owner, KeyId(id))).await
    }

    /// [`Endpoint::put_batch`](crate::Endpoint::put_batch), as a future that gives the buffers back.
    pub async fn put_batch_async<B: Buffer>(
        &self,
        window: &RemoteWindow,
        puts: Vec<(usize, B)>,
    ) -> (Result<()>, Vec<(usize, B)>) {
        let start = |at, buffer| self.start_put(window, at, buffer).into_future();
        self.batch(window, puts, |buffer| Action::Put(source_of(buffer)), start).await
    }

    /// [`Endpoint::get_batch`](crate::Endpoint::get_batch), as a future that gives the buffers back.
    pub async fn get_batch_async<B: BufferMut>(
        &self,
        window: &RemoteWindow,
        gets: Vec<(usize, B)>,
    ) -> (Result<()>, Vec<(usize, B)>) {
        let start = |at, buffer| self.start_get(window, at, buffer).into_future();
        self.batch(window, gets, |buffer| Action::Get(target_of(buffer)), start).await
    }

    async fn batch<B: Buffer>(
        &self,
        window: &RemoteWindow,
        mut batch: Vec<(usize, B)>,
        action: fn(&mut B) -> Action,
        start: impl Fn(usize, B) -> Completion<B>,
    ) -> (Result<()>, Vec<(usize, B)>) {
        let mut outcome = check_batch(
            &self.worker,
            window,
            batch.iter_mut().map(|(at, buffer)| (*at, action(buffer))),
        );
        let (mut started, mut bytes) = (Vec::new(), 0);
        for (at, mut buffer) in std::mem::take(&mut batch) {
            if outcome.is_err() {
                batch.push((at, buffer));
                continue;
            }
            bytes += action(&mut buffer).local().remaining().max(BATCH_BYTES / BATCH_STEP);
            started.push((at, start(at, buffer)));
            if bytes >= BATCH_BYTES {
                bytes = 0;
                yield_now().await;
            }
        }
        for (at, completion) in started {
            let (status, buffer) = completion.await;
            outcome = outcome.and(status.map(drop));
            batch.push((at, buffer));
            if batch.len().is_multiple_of(BATCH_STEP) {
                yield_now().await;
            }
        }
        (outcome, batch)
    }

    /// [`Endpoint::get_accumulate`](crate::Endpoint::get_accumulate), as a future that gives the old values.
    pub async fn get_accumulate_async<'a, T: Number>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        op: Op<T>,
        operands: Vec<T>,
    ) -> Result<Vec<T>> {
        let mut old = vec![T::new_zeroed(); operands.len()];
        let action = Operands::from(&operands).action(op, Some((&mut old).into()))?;
        let access = Access::new(window.id_at(&self.worker)?, at.into(), action);
        // SAFETY: both vectors are kept until the outcome is taken.
        let started = self.worker.with(|core| unsafe { core.access(access, Loan::Firm) })??;
        let Started::Pending(id) = started else { return Ok(old) };
        let (outcome, (_, old)) = self.finish(id, (operands, old)).await;
        outcome.map(|_| old)
    }

    /// [`Endpoint::fetch_op`](crate::Endpoint::fetch_op), as a future. A swap is [`Op::Replace`], and a
    /// compare-and-swap is [`Op::ReplaceIf`].
    pub async fn fetch_op_async<T: Number>(
        &self,
        window: &RemoteWindow,
        offset: usize,
        op: Op<T>,
        operand: T,
    ) -> Result<T> {
        self.get_accumulate_async(window, offset, op, vec![operand]).await.map(|old| old[0])
    }

    /// [`Endpoint::wait_signal`](crate::Endpoint::wait_signal), as a future.
    pub async fn wait_signal_async<B>(
        &self,
        window: &Window<B>,
        offset: usize,
        is_due: impl Fn(u64) -> bool,
    ) -> Result<u64> {
        wait_signal(self, window, offset, is_due).await
    }

    /// [`Endpoint::flush`](crate::Endpoint::flush), as a future.
    pub async fn flush_async(&self, peer: Peer) -> Result<()> {
        self.run(|core| core.flush(peer)).await
    }

    /// [`Endpoint::flush_all`](crate::Endpoint::flush_all), as a future.
    pub async fn flush_all_async(&self) -> Result<()> {
        self.run(|core| core.flush_all()).await
    }

    /// [`Endpoint::flush_local`](crate::Endpoint::flush_local), as a future.
    pub async fn flush_local_async(&self, peer: Peer) -> Result<()> {
        self.run(|core| core.flush_local(Some(peer))).await
    }

    /// [`Endpoint::flush_local_all`](crate::Endpoint::flush_local_all), as a future.
    pub async fn flush_local_all_async(&self) -> Result<()> {
        self.run(|core| core.flush_local(None)).await
    }

    /// [`Endpoint::lock`](crate::Endpoint::lock), as a future. Dropping that withdraws the request, or lets the
    /// lock go if it has been granted.
    pub async fn lock_async<'a>(
        &'a self,
        window: &'a RemoteWindow,
        kind: LockKind,
    ) -> Result<AsyncWindowLock<'a>> {
        AsyncWindowLock::acquire(self, window, kind).await
    }

    /// [`Endpoint::revoke`](crate::Endpoint::revoke), as a future.
    pub async fn revoke_async(&self, key: &Key) -> Result<()> {
        revoke(self, key).await
    }

    /// [`Endpoint::revoke_all`](crate::Endpoint::revoke_all), as a future.
    pub async fn revoke_all_async<B>(&self, window: &Window<B>) -> Result<()> {
        revoke_all(self, window).await
    }
}
