//! An endpoint that many threads and tasks use at once.

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;

use crate::{Endpoint, Error, Event, Message, Pattern, Peer, Result, Status};

/// An [`Endpoint`] behind a lock. Clones are the same endpoint, and the last one closes it, which
/// can block for [`Config::close_timeout`](crate::Config::close_timeout).
///
/// The lock is never held while a thread waits, so one thread's receive does not block another's
/// send.
#[derive(Clone, Debug)]
pub struct SharedEndpoint(Arc<Locked>);

#[derive(Debug)]
struct Locked(Endpoint);

// SAFETY: `share` has made the handle take the lock on every entry, for good.
unsafe impl Sync for Locked {}

impl Endpoint {
    /// Makes the endpoint usable from many threads, at the price of a lock in each call.
    pub fn share(mut self) -> SharedEndpoint {
        self.handle.share();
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
    /// [`Endpoint::event`], as a future. Dropping it loses no event.
    pub async fn event_async(&self) -> Event {
        let visitor = self.handle.visitor();
        let event = poll_fn(|task| visitor.poll_until(task.waker(), |engine| engine.next_event()));
        event.await.unwrap_or_else(|forked| Event::Left(Peer::NOBODY, forked))
    }

    /// [`Endpoint::recv_vec`], as a future. Dropping it loses no message.
    pub async fn recv_vec_async(
        &self,
        pattern: impl Into<Pattern>,
        limit: usize,
    ) -> Result<(Vec<u8>, Status)> {
        let (visitor, pattern) = (self.handle.visitor(), pattern.into());
        let claim = poll_fn(|task| {
            visitor.poll_until(task.waker(), |engine| engine.claim(pattern).transpose())
        });
        let arrival = claim.await??;
        let status = arrival.status();
        if status.len > limit {
            drop(Message::new(self, arrival));
            return Err(Error::Truncated { status, capacity: limit });
        }
        let receive = Message::new(self, arrival).start_recv(vec![0; status.len]).into_future();
        let (outcome, buffer) = receive.await;
        Ok((buffer, outcome?))
    }
}
