//! Requests as futures. They need no particular runtime: the endpoint's helper thread polls the
//! transports for as long as a task waits, and wakes it.

use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use byway_pml::Visitor;

use super::{Buffer, Request, State};
use crate::transport::AnyBtl;
use crate::{Result, Status};

/// A [`Request`] as a future, which yields the outcome and the buffer.
///
/// It does not borrow the endpoint, so it can be spawned. It is safe to drop: a receive's
/// message goes to the next receive that matches, in order, and anything else runs on. It has no deadline, even if its request was
/// started [`within`](crate::Endpoint::within) one: use the runtime's timeout.
#[must_use = "dropping a completion cancels a receive"]
pub struct Completion<B: Buffer> {
    visitor: Visitor<AnyBtl>,
    state: State,
    buffer: Option<B>,
}

impl<B: Buffer> IntoFuture for Request<'_, B> {
    type Output = (Result<Status>, B);
    type IntoFuture = Completion<B>;

    fn into_future(mut self) -> Completion<B> {
        // To await is to wait, and a send that is complete already may be held back in a burst.
        self.endpoint.handle.enter().into_iter().for_each(|mut engine| engine.end_burst());
        Completion {
            visitor: self.endpoint.handle.visitor(),
            state: std::mem::replace(&mut self.state, State::Unstarted),
            buffer: self.buffer.take().map(|owned| owned.buffer),
        }
    }
}

/// The buffer's bytes are on the heap, so moving the future does not move them.
impl<B: Buffer> Unpin for Completion<B> {}

impl<B: Buffer> Future for Completion<B> {
    type Output = (Result<Status>, B);

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        if let State::Pending(id) = self.state {
            self.state = State::over(ready!(self.visitor.poll(id, task.waker())));
        }
        let done = self.state.report().zip(self.buffer.take());
        Poll::Ready(done.expect("a completion was polled after it was ready"))
    }
}

impl<B: Buffer> Drop for Completion<B> {
    fn drop(&mut self) {
        if let State::Pending(id) = self.state {
            // Entering can panic, which must not free the buffer.
            let keep = ManuallyDrop::new(Box::new(self.buffer.take()) as Box<dyn Send>);
            if let Ok(mut engine) = self.visitor.enter() {
                engine.orphan(id, ManuallyDrop::into_inner(keep));
            }
        }
    }
}
