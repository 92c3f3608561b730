//! Flushes and locks.

use byway_pml::{AttachmentId, OpId, Started};

use super::waiter::{Waiter, block};
use crate::transport::{Core, WorkerRef};
use crate::{Endpoint, Error, LockKind, Peer, RemoteWindow, Result, SharedEndpoint};

impl Endpoint {
    /// Returns when every earlier operation on `peer`'s windows is complete, here and there.
    ///
    /// If a connection has ended with some of them in doubt, the next flush fails, even if the peer
    /// has connected again.
    #[inline(always)]
    pub fn flush(&self, peer: Peer) -> Result<()> {
        self.worker.run(
            #[inline(always)]
            |core, _| core.flush(peer),
        )
    }

    /// [Flushes](Self::flush) every peer at once. It also fails if, since the last such call, a
    /// peer has gone with operations unflushed.
    pub fn flush_all(&self) -> Result<()> {
        self.worker.run(|core, _| core.flush_all())
    }

    /// Returns when every earlier operation on `peer`'s windows is done with its buffer. Its
    /// request still has the outcome.
    pub fn flush_local(&self, peer: Peer) -> Result<()> {
        self.worker.run(|core, _| core.flush_local(Some(peer)))
    }

    /// [`flush_local`](Self::flush_local), for every peer.
    pub fn flush_local_all(&self) -> Result<()> {
        self.worker.run(|core, _| core.flush_local(None))
    }

    /// Waits for a lock on the whole of the window that `window` is a part of.
    ///
    /// Locks are granted in order of arrival, and keep out only those who lock too. The owner need
    /// make no call, and takes a lock itself by attaching its own key. A holder that dies lets go.
    pub fn lock<'a>(&'a self, window: &'a RemoteWindow, kind: LockKind) -> Result<WindowLock<'a>> {
        block(Claim::acquire(self, window, kind)).map(|claim| WindowLock(self, claim))
    }
}

/// A lock that has been asked for. Dropping it lets the lock go, once the earlier operations have ended.
struct Claim<'a> {
    worker: WorkerRef,
    attachment: AttachmentId,
    id: Option<OpId>,
    window: &'a RemoteWindow,
}

impl<'a> Claim<'a> {
    async fn acquire(
        waiter: &impl Waiter,
        window: &'a RemoteWindow,
        kind: LockKind,
    ) -> Result<Self> {
        let attachment = window.id_at(waiter.worker())?;
        let id = waiter.worker().with(|core| core.lock(attachment, kind))??;
        let claim = Self { worker: waiter.worker().reference(), attachment, id: Some(id), window };
        waiter.finish(id, ()).await.0.map(|_| claim)
    }

    fn release(&mut self, core: &mut Core) -> Result<Started> {
        self.id.take().map_or(Ok(Started::Done), |id| core.unlock(self.attachment, id))
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let _forked = self.id.map(|_| {
            self.worker.clone().with(|core| {
                let started = self.release(core);
                core.forget(started);
            })
        });
    }
}

/// A [lock](Endpoint::lock) on a window. Dropping it [unlocks](Self::unlock) it.
#[must_use = "dropping a lock releases it"]
pub struct WindowLock<'a>(&'a Endpoint, Claim<'a>);

impl WindowLock<'_> {
    /// [Flushes](Endpoint::flush) the window's owner, and then lets the lock go. If that times
    /// out, the lock is kept until the earlier operations end, and goes with no further call.
    pub fn unlock(mut self) -> Result<()> {
        self.0.worker.run(|core, _| self.1.release(core))
    }
}

impl Drop for WindowLock<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0.worker.run(|core, _| self.1.release(core))
            && error != Error::Forked
        {
            tracing::warn!(%error, "a window's lock was dropped, and its operations may be lost");
        }
    }
}

/// A [lock](SharedEndpoint::lock_async) on a window, for a task. Dropping it never blocks. The lock
/// then goes once the earlier operations have been flushed, with no further call.
#[must_use = "dropping a lock releases it"]
pub struct AsyncWindowLock<'a>(&'a SharedEndpoint, Claim<'a>);

impl<'a> AsyncWindowLock<'a> {
    pub(super) async fn acquire(
        endpoint: &'a SharedEndpoint,
        window: &'a RemoteWindow,
        kind: LockKind,
    ) -> Result<Self> {
        Claim::acquire(endpoint, window, kind).await.map(|claim| Self(endpoint, claim))
    }

    /// [Flushes](Endpoint::flush) the window's owner, and then lets the lock go.
    pub async fn unlock(mut self) -> Result<()> {
        self.0.run(|core| self.1.release(core)).await
    }
}

impl std::fmt::Debug for WindowLock<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("WindowLock").field(self.1.window).finish()
    }
}

impl std::fmt::Debug for AsyncWindowLock<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("AsyncWindowLock").field(self.1.window).finish()
    }
}
