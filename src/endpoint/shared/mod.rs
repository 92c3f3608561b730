//! An endpoint that many threads and tasks use at once.

mod collectives;
mod windows;

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::task::{Poll, Waker};

use byway_pml::{NO_PEER, Started};

use super::waiter::Waiter;
use crate::transport::Core;
use crate::{
    Endpoint, Error, Event, Handlers, OwnedMessage, Pattern, Peer, Result, StartError, Status,
};

/// An [`Endpoint`] behind a lock. Clones are the same endpoint.
///
/// The lock is never held while a thread waits, so one thread's receive does not block another's
/// send. A long call gives it up at short intervals.
///
/// Every call that can block has a future here, unless a [`Request`](crate::Request) for it can be awaited. The
/// futures work under any runtime, and can be spawned. Dropping one loses no message, leaks no lock, and
/// frees no buffer that is in use. They have no deadline, so use the runtime's timeout.
///
/// Dropping the last clone closes the endpoint, and blocks for at most 20 ms. If that is not enough, the goodbyes go
/// on in the background, and an exit of the process waits for them. To learn the outcome, [`close`](Self::close) it.
/// After a [`window_over`](Endpoint::window_over) it blocks until they are over, since that memory is only lent.
#[derive(Clone, Debug)]
pub struct SharedEndpoint(Arc<Locked>);

#[derive(Debug)]
struct Locked(Endpoint);

// SAFETY: `share` has made the worker take the lock on every entry, for good.
unsafe impl Sync for Locked {}

impl Endpoint {
    /// Makes the endpoint usable from many threads, at the price of a lock in each call.
    pub fn share(mut self) -> SharedEndpoint {
        self.worker.share();
        SharedEndpoint(Arc::new(Locked(self)))
    }
}

impl Deref for SharedEndpoint {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        &self.0.0
    }
}

impl SharedEndpoint {
    /// [Closes](Endpoint::close) the endpoint, for every clone. Whatever is still waiting then, and any later call,
    /// fails with [`Error::Closed`] or with the error of its peer. Messages that have arrived can still be received.
    pub fn close(&self) -> Result<()> {
        self.worker.close()
    }

    /// [`close`](Self::close), as a future. Closing goes on if that is dropped.
    pub async fn close_async(&self) -> Result<()> {
        self.run(|core| Ok(Started::Pending(core.close()))).await
    }

    /// [`Endpoint::connect`], as a future. The name is looked up on a thread of its own.
    pub async fn connect_async(&self, service: &str) -> Result<Peer, StartError> {
        let address = on_a_thread(self.lookup(service)?).await?;
        super::connect(self, service, address).await
    }

    /// [`Endpoint::transports_to`], as a future.
    pub async fn transports_to_async(&self, peer: Peer) -> Result<Vec<String>> {
        super::transports_to(self, peer).await
    }

    /// [`Endpoint::remove_peer`], as a future. The removal goes on if that is dropped.
    pub async fn remove_peer_async(&self, peer: Peer) -> Result<()> {
        self.run(|core| core.remove_peer(peer)).await
    }

    /// Waits until `look` finds something.
    async fn find<T>(&self, look: impl FnMut(&mut Core) -> Option<Result<T>>) -> Result<T> {
        self.worker.reference().find(look).await
    }

    /// [`Endpoint::event`], as a future. Once the endpoint is closed and every event has been read, it gives
    /// an [`Event::Left`] of no peer, with [`Error::Closed`].
    pub async fn event_async(&self) -> Event {
        self.find(|core| core.next_event()).await.unwrap_or_else(|why| Event::Left(NO_PEER, why))
    }

    /// [`Endpoint::probe`], as a future.
    pub async fn probe_async(&self, from: impl Into<Pattern>) -> Result<Status> {
        let pattern = from.into();
        self.find(|core| core.probe(pattern)).await
    }

    /// [`Endpoint::claim`], as a future.
    pub async fn claim_async(&self, from: impl Into<Pattern>) -> Result<OwnedMessage> {
        let pattern = from.into();
        let message = self.find(|core| core.claim(pattern)).await?;
        Ok(OwnedMessage::new(self.worker.reference(), message))
    }

    /// [`Endpoint::recv_vec`], as a future.
    pub async fn recv_vec_async(
        &self,
        pattern: impl Into<Pattern>,
        limit: usize,
    ) -> Result<(Vec<u8>, Status)> {
        let pattern = pattern.into();
        loop {
            let message = self.claim_async(pattern).await?;
            let status = message.status();
            if status.len > limit {
                return Err(Error::Truncated { status, capacity: limit });
            }
            match message.recv(vec![0; status.len]).await {
                (Err(Error::Withdrawn(_)), _) => {}
                (outcome, buffer) => return Ok((buffer, outcome?)),
            }
        }
    }

    /// [`Endpoint::serve`], as a future. It cannot move between threads, since handlers need not be able to.
    /// A task that must can use [`recv_active_async`](Self::recv_active_async).
    pub async fn serve_async(&self, handlers: &mut Handlers<'_>) -> Result<Status> {
        let call = self.find(|core| handlers.next_call(core)).await;
        handlers.run(self, call)
    }

    /// Waits for an active message, and gives its bytes instead of running a handler. One that is longer than
    /// `limit` is discarded, and reported as [`Error::Truncated`].
    pub async fn recv_active_async(&self, limit: usize) -> Result<(Vec<u8>, Status)> {
        let mut bytes = Vec::new();
        let status = self.find(|core| core.next_call(limit, &mut bytes)).await?;
        Ok((bytes, status))
    }
}

/// Runs something that blocks on a new thread, and waits for its result.
async fn on_a_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let ((tell, result), waker) = (mpsc::channel(), Arc::new(Mutex::new(Waker::noop().clone())));
    let theirs = waker.clone();
    let run = move || {
        let _unwanted = tell.send(work());
        theirs.lock().unwrap_or_else(PoisonError::into_inner).wake_by_ref();
    };
    byway_process::spawn("byway-lookup", run)
        .map_err(|error| Error::System(error.to_string().into()))?;
    poll_fn(move |task| {
        waker.lock().unwrap_or_else(PoisonError::into_inner).clone_from(task.waker());
        result.try_recv().map_or(Poll::Pending, |value| Poll::Ready(Ok(value)))
    })
    .await
}
