//! Writing a call of several steps once, for both its blocking form and its future.
//!
//! Such a call is an `async fn` over a [`Waiter`]. A [`SharedEndpoint`] waits by suspending the task. An
//! [`Endpoint`] waits by blocking, so its future is always ready, and [`block`] takes the value.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use byway_pml::{Loan, OpId, Started};

use crate::buffer::Lent;
use crate::transport::{Core, Worker};
use crate::{Completion, Endpoint, Result, SharedEndpoint, Status};

pub(super) trait Waiter {
    fn worker(&self) -> &Worker;

    /// Waits for an operation's outcome. `keep` lasts for as long as the operation may use it.
    async fn finish<K: Send + 'static>(&self, id: OpId, keep: K) -> (Result<Status>, K);

    /// Waits for a watch of a signal.
    async fn finish_watching(&self, id: OpId) -> Result<Status> {
        self.finish(id, ()).await.0
    }

    fn loan(&self) -> Loan {
        self.worker().loan()
    }

    /// Starts an operation that has no buffer, and waits for it.
    async fn run(&self, start: impl FnOnce(&mut Core) -> Result<Started>) -> Result<()> {
        let started = self.worker().with(start)??;
        match started {
            Started::Done => Ok(()),
            Started::Pending(id) => self.finish(id, ()).await.0.map(drop),
        }
    }
}

impl Waiter for Endpoint {
    fn worker(&self) -> &Worker {
        &self.worker
    }

    async fn finish<K: Send + 'static>(&self, id: OpId, keep: K) -> (Result<Status>, K) {
        (self.worker.enter().and_then(|entered| self.worker.finish(entered, id)), keep)
    }

    /// A thread that is spinning anyway can look at the word far more often than the engine does.
    async fn finish_watching(&self, id: OpId) -> Result<Status> {
        let outcome = self.worker.wait(|core| {
            core.look_at_signals();
            core.take(id)
        });
        outcome.unwrap_or_else(|why| self.worker.abort(id, why))
    }
}

impl Waiter for SharedEndpoint {
    fn worker(&self) -> &Worker {
        &self.worker
    }

    async fn finish<K: Send + 'static>(&self, id: OpId, keep: K) -> (Result<Status>, K) {
        Completion::new(self.worker.reference(), Ok(id), Lent::new(keep)).await
    }
}

/// Runs a call whose waiter is an [`Endpoint`].
pub(super) fn block<T>(call: impl Future<Output = T>) -> T {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("an endpoint waits by blocking"),
    }
}
