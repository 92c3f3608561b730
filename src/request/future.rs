//! Operations as futures. They need no particular runtime: the endpoint's progress thread polls the
//! transports for as long as a task waits, and wakes it.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use byway_btl::gpu::{GpuRef, Stream};
use byway_pml::OpId;

use super::{Request, State};
use crate::buffer::Lent;
use crate::transport::WorkerRef;
use crate::{Ownable, Result, Status};

/// A [`Request`] as a future, which yields the outcome and the buffer.
///
/// It does not borrow the endpoint, so it can be spawned. It is safe to drop: a receive's message goes to
/// the next receive that matches, in order, and anything else runs on unless it is
/// [cancelled](Self::cancel) first. It has no deadline, even if its request was started
/// [`within`](crate::Endpoint::within) one, so use the runtime's timeout.
#[must_use = "dropping a completion cancels a receive"]
pub struct Completion<B: Send + 'static> {
    worker: WorkerRef,
    state: State,
    buffer: Option<Lent<B>>,
}

impl<B: Send + 'static> Completion<B> {
    /// Waits for an operation that has been started, and keeps `buffer` for as long as that uses it.
    pub(crate) fn new(worker: WorkerRef, started: Result<OpId>, buffer: Lent<B>) -> Self {
        let state = started.map_or_else(|error| State::over(Err(error)), State::Pending);
        Self { worker, state, buffer: Some(buffer) }
    }

    /// Asks for the operation to end without effect, as [`Request::cancel`] does.
    ///
    /// Await the future to learn whether it did, and to get the buffer back. Or drop it, and the buffer is
    /// freed. A send that is waiting for its turn or for a receive ends within 0.1 s, even if its peer is stopped.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use byway::{Config, Endpoint, Error, Tag};
    /// # #[tokio::main] async fn main() -> byway::Result<()> {
    /// # let endpoint = Endpoint::open(&Config::default())?.share();
    /// # let client = endpoint.add_peer(&endpoint.address());
    /// let mut reply = endpoint.start_send((client, Tag(1)), vec![0_u8; 4 << 20]).into_future();
    /// if tokio::time::timeout(Duration::from_millis(10), &mut reply).await.is_err() {
    ///     reply.cancel();
    ///     assert_eq!(reply.await.0, Err(Error::Cancelled));
    /// }
    /// # Ok(()) }
    /// ```
    pub fn cancel(&mut self) {
        if let State::Pending(id) = self.state {
            let _forked = self.worker.with(|core| core.cancel(id));
        }
    }

    /// As [`Request::hold_stream`].
    pub fn hold_stream(&mut self, gpu: impl Into<GpuRef>, stream: Stream) -> Result<()> {
        let (State::Pending(id), gpu) = (&self.state, gpu.into()) else { return Ok(()) };
        self.worker.with(|core| core.hold_stream(*id, gpu, stream))?
    }
}

impl<B: Ownable> IntoFuture for Request<'_, B> {
    type Output = (Result<Status>, B);
    type IntoFuture = Completion<B>;

    fn into_future(mut self) -> Completion<B> {
        // To await is to wait, and a send that is complete already may be held back in a burst.
        let _forked = self.worker.with(|core| core.end_burst());
        Completion {
            worker: self.worker.reference(),
            state: std::mem::replace(&mut self.state, State::Unstarted),
            buffer: self.buffer.take().map(|owned| owned.buffer),
        }
    }
}

/// A buffer's bytes stay put when it moves, so moving the future does not move them.
impl<B: Send + 'static> Unpin for Completion<B> {}

impl<B: Send + 'static> Future for Completion<B> {
    type Output = (Result<Status>, B);

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        if let State::Pending(id) = self.state {
            self.state = State::over(ready!(self.worker.poll(id, task.waker())));
        }
        let done = self.state.report().zip(self.buffer.take().map(Lent::into_inner));
        Poll::Ready(done.expect("a completion was polled after it was ready"))
    }
}

impl<B: Send + 'static> Drop for Completion<B> {
    fn drop(&mut self) {
        if let State::Pending(id) = self.state {
            // Entering can panic, which must not free the buffer.
            let keep = ManuallyDrop::new(Box::new(self.buffer.take()) as Box<dyn Send>);
            self.worker.clean_up(move |core| core.orphan(id, ManuallyDrop::into_inner(keep)));
        }
    }
}

impl<B: Send + 'static> std::fmt::Debug for Completion<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Completion").field("outcome", &self.state.outcome()).finish_non_exhaustive()
    }
}
