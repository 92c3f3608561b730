//! Flushes and locks.

use byway_pml::{AttachmentId, RequestId};

use crate::{Endpoint, Error, LockKind, Peer, RemoteWindow, Result};

impl Endpoint {
    /// Returns when every earlier operation on `peer`'s windows is complete, here and there.
    ///
    /// If a connection has ended with some of them in doubt, the next flush fails, even if the peer
    /// has connected again.
    #[inline(always)]
    pub fn flush(&self, peer: Peer) -> Result<()> {
        let is_flushed = self.handle.enter()?.is_flushed(peer);
        if is_flushed { Ok(()) } else { self.flush_slowly(peer) }
    }

    #[inline(never)]
    fn flush_slowly(&self, peer: Peer) -> Result<()> {
        self.flush_local(peer)?;
        let started = self.handle.enter()?.flush(peer);
        let flushed = started.and_then(|it| it.map_or(Ok(()), |request| self.await_word(request)));
        self.handle.enter()?.take_lost_puts(peer).and(flushed)
    }

    /// [Flushes](Self::flush) every peer at once. It also fails if, since the last such call, a
    /// peer has gone with operations unflushed.
    pub fn flush_all(&self) -> Result<()> {
        let mut engine = self.handle.enter()?;
        let started: Vec<_> =
            engine.unflushed_peers().into_iter().map(|it| engine.flush(it)).collect();
        drop(engine);
        // Every request is waited for, whatever became of the others.
        let wait = |started: Result<Option<_>>| started?.map_or(Ok(()), |it| self.await_word(it));
        let flushed = started.into_iter().map(wait).fold(self.flush_local_all(), Result::and);
        self.handle.enter()?.take_any_lost_puts().and(flushed)
    }

    /// Returns when every earlier operation on `peer`'s windows is done with its buffer. Its
    /// request still has the outcome.
    pub fn flush_local(&self, peer: Peer) -> Result<()> {
        self.await_accesses(Some(peer))
    }

    /// [`flush_local`](Self::flush_local), for every peer.
    pub fn flush_local_all(&self) -> Result<()> {
        self.await_accesses(None)
    }

    fn await_accesses(&self, peer: Option<Peer>) -> Result<()> {
        let mut pending = self.handle.enter()?.pending_accesses(peer);
        self.handle.wait(|engine| {
            while pending.pop_if(|&mut request| !engine.is_pending(request)).is_some() {}
            pending.is_empty().then_some(())
        })
    }

    fn await_word(&self, request: RequestId) -> Result<()> {
        self.handle.finish_or_orphan(self.handle.enter()?, request).map(drop)
    }

    /// Waits for a lock on the whole of the window that `window` is a part of.
    ///
    /// Locks are granted in order of arrival, and keep out only those who lock too. The owner need
    /// make no call, and takes a lock itself by attaching its own key. A holder that dies lets go.
    pub fn lock<'a>(&'a self, window: &'a RemoteWindow, kind: LockKind) -> Result<WindowLock<'a>> {
        let id = window.id_at(self)?;
        let claim = self.handle.enter()?.lock(id, kind)?;
        let granted = self.await_word(claim).and_then(|()| self.handle.enter()?.check_attached(id));
        if let Err(error) = granted {
            // If this cannot start, the connection is gone and the claim with it.
            let mut engine = self.handle.enter()?;
            engine.unlock(id, claim).into_iter().for_each(|it| engine.orphan(it, Box::new(())));
            return Err(error);
        }
        Ok(WindowLock { endpoint: self, owner: window.owner(), id, claim: Some(claim) })
    }
}

/// A [lock](Endpoint::lock) on a window. Dropping it [unlocks](Self::unlock) it.
#[derive(Debug)]
#[must_use = "dropping a lock releases it"]
pub struct WindowLock<'a> {
    endpoint: &'a Endpoint,
    owner: Peer,
    id: AttachmentId,
    claim: Option<RequestId>,
}

impl WindowLock<'_> {
    /// [Flushes](Endpoint::flush) the window's owner, and then lets the lock go. If that times
    /// out, the lock is kept until the earlier operations end, and goes with no further call.
    pub fn unlock(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Some(claim) = self.claim.take() else { return Ok(()) };
        let local = self.endpoint.flush_local(self.owner);
        let flush = self.endpoint.handle.enter()?.unlock(self.id, claim);
        let flushed = local.and(flush.and_then(|flush| self.endpoint.await_word(flush)));
        self.endpoint.handle.enter()?.take_lost_puts(self.owner).and(flushed)
    }
}

impl Drop for WindowLock<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.release()
            && error != Error::Forked
        {
            tracing::warn!(%error, "a window's lock was dropped, and its operations may be lost");
        }
    }
}
