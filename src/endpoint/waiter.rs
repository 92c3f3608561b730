//! Writing a call of several steps once, for both its blocking form and its future.
//!
//! Such a call is an `async fn` over a [`Waiter`]. A [`SharedEndpoint`] waits by suspending the task. An
//! [`Endpoint`] waits by blocking, so its future is always ready, and [`block`] takes the value.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use byway_pml::{OpId, Started};

use crate::buffer::Lent;
use crate::transport::{Core, Worker};
use crate::{Completion, Endpoint, Error, Result, SharedEndpoint, Status};

pub(super) trait Waiter {
    fn worker(&self) -> &Worker;

    /// Waits for an operation's outcome. `keep` lasts for as long as the operation may use it.
    async fn finish<K: Send + 'static>(&self, id: OpId, keep: K) -> (Result<Status>, K);

    /// Waits for a watch of a signal.
    async fn finish_watching(&self, id: OpId) -> Result<Status> {
        self.finish(id, ()).await.0
    }

    /// Goes between two steps of a call that might never have to wait, and so would neither see its deadline
    /// nor let other tasks run.
    async fn pause(&self) -> Result<()>;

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

    async fn pause(&self) -> Result<()> {
        let is_late = self.worker.deadline().is_some_and(|at| at <= Instant::now());
        if is_late { Err(Error::TimedOut) } else { Ok(()) }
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

    async fn pause(&self) -> Result<()> {
        yield_now().await;
        Ok(())
    }
}

/// Runs a call whose waiter is an [`Endpoint`].
pub(super) fn block<T>(call: impl Future<Output = T>) -> T {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => value,
        Poll::Pending => unreachable!("an endpoint waits by blocking"),
    }
}

/// Lets the runtime's other tasks run.
pub(super) async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|task| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
