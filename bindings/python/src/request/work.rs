//! What a request is doing. All of this can run without the interpreter.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use byway::{Error, Pattern, Result, Status, Stream};
use byway_btl::Convertor;
use byway_btl::gpu::GpuRef;
use byway_pml::{Loan, OpId};
use pyo3::prelude::*;

use crate::link::{Core, Link};

/// Makes the result of a request, as often as that is asked for.
pub type Value = Arc<dyn Fn(Python<'_>, &Arc<Link>) -> PyResult<Py<PyAny>> + Send + Sync>;

/// The result of a request that only succeeds.
pub fn nothing() -> Value {
    Arc::new(|py, _| Ok(py.None()))
}

/// Owns an operation's buffers, and runs once the operation has succeeded.
pub type Finish = Box<dyn FnOnce(Option<Status>) -> Value + Send>;

/// What an operation that has no result finishes with. `buffers` last until then.
pub fn keeping(buffers: impl Send + 'static) -> Finish {
    Box::new(move |_| {
        drop(buffers);
        nothing()
    })
}

/// What a receive was started with.
pub type Receive = (Pattern, Convertor);

/// Starts a receive. Any may be interrupted, and must then give its buffer back at once: a message that was
/// left there for the next receive would change when the program used the buffer again.
///
/// # Safety
/// The buffer must last until the operation has an outcome, or has been abandoned.
#[inline]
pub unsafe fn receive(core: &mut Core, (pattern, buffer): Receive) -> Result<OpId> {
    // SAFETY: passed on to the caller.
    unsafe { core.receive_returnably(pattern, buffer, Loan::Recallable) }
}

/// An operation of the engine, whose outcome has yet to be taken. Dropping it leaves its buffers with the engine,
/// but for that of a receive that holds no stream, which is free at once.
pub struct Operation {
    link: Arc<Link>,
    id: OpId,
    finish: Option<Finish>,
    receive: Option<Receive>,
}

impl Operation {
    pub fn new(link: Arc<Link>, id: OpId, finish: Finish, receive: Option<Receive>) -> Self {
        Self { link, id, finish: Some(finish), receive }
    }

    /// Whether giving it up ends it at once. A stream's work counts on the effect of a receive that holds it.
    fn is_returnable(&self, core: &mut Core) -> bool {
        self.receive.is_some() && !core.holds_a_stream(self.id)
    }

    /// Starts a receive again whose message has been withdrawn.
    fn repeat(&mut self) -> Result<()> {
        let same = self.receive.expect("only a receive's message is withdrawn");
        // SAFETY: `finish` still keeps the buffer.
        let again = self.link.worker().with(|core| unsafe { receive(core, same) });
        self.id = again??;
        Ok(())
    }

    fn end(&mut self, outcome: Result<Status>) -> Result<Value> {
        let finish = self.finish.take().expect("an operation ends once");
        outcome.map(|status| finish(Some(status)))
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if let Some(finish) = self.finish.take() {
            let _forked = self.link.worker().with(|core| {
                // Abandoning a receive that has ended would take its message.
                let is_abandoned = self.is_returnable(core) && core.is_pending(self.id);
                if !is_abandoned || core.abandon(self.id).is_none() {
                    core.orphan(self.id, Box::new(finish));
                }
            });
        }
    }
}

/// How a request looks for its outcome.
#[derive(Clone, Copy)]
pub enum Look {
    /// It asks the engine, and no more.
    Ask,
    /// It polls the transports too.
    Test,
    /// It also leaves the waker.
    Watch,
}

pub enum Work {
    Operation(Operation),
    /// A call of several steps, which owns all that it uses.
    Future(Pin<Box<dyn Future<Output = Result<Value>> + Send>>),
    Over(Result<Value>),
}

impl Work {
    /// The operation to wait for. With none, the waker tells when to look again.
    pub fn operation(&self) -> Option<OpId> {
        if let Self::Operation(operation) = self { Some(operation.id) } else { None }
    }

    pub fn outcome(&self) -> Option<Result<Value>> {
        if let Self::Over(outcome) = self { Some(outcome.clone()) } else { None }
    }

    /// Looks for the outcome. A receive that `may_repeat` waits on if its message is withdrawn.
    pub fn look(&mut self, look: Look, waker: &Waker, may_repeat: bool) {
        let found = match self {
            Self::Operation(operation) => loop {
                let (worker, id) = (operation.link.worker(), operation.id);
                let found = match look {
                    Look::Ask => worker.with(|core| core.take(id)),
                    Look::Test => worker.test(|core| core.take(id)),
                    Look::Watch => Ok(ready(worker.reference().poll(id, waker))),
                };
                match found.unwrap_or_else(|forked| Some(Err(forked))) {
                    Some(Err(Error::Withdrawn(_))) if may_repeat && operation.receive.is_some() => {
                        if let Err(error) = operation.repeat() {
                            break Some(operation.end(Err(error)));
                        }
                    }
                    found => break found.map(|outcome| operation.end(outcome)),
                }
            },
            Self::Future(future) => ready(future.as_mut().poll(&mut Context::from_waker(waker))),
            Self::Over(_) => None,
        };
        found.into_iter().for_each(|outcome| *self = Self::Over(outcome));
    }

    /// Holds a stream back until the work is over.
    pub fn hold_stream(&mut self, gpu: GpuRef, stream: Stream) -> Result<()> {
        match self {
            Self::Operation(it) => {
                it.link.worker().with(|core| core.hold_stream(it.id, gpu, stream))?
            }
            Self::Future(_) => Err(Error::Misuse("a call of several steps cannot hold a stream")),
            Self::Over(_) => Ok(()),
        }
    }

    /// Asks for the work to end without effect.
    pub fn cancel(&mut self) {
        match self {
            Self::Operation(it) => _ = it.link.worker().with(|core| core.cancel(it.id)),
            _ => self.abandon(Error::Cancelled),
        }
    }

    /// Cancels the work of a caller that was interrupted. A receive ends at once, and passes its message on.
    pub fn give_up(&mut self) {
        match self {
            Self::Operation(it)
                if it.link.worker().with(|core| it.is_returnable(core)) == Ok(true) =>
            {
                self.abandon(Error::Cancelled)
            }
            _ => self.cancel(),
        }
    }

    /// Ends work at the deadline that it was started with, which gives its buffers back at once.
    pub fn time_out(&mut self) {
        match self {
            Self::Operation(it) => {
                let outcome = it.link.worker().abort(it.id, Error::TimedOut);
                let is_withdrawn = matches!(outcome, Err(Error::Withdrawn(_)));
                *self =
                    Self::Over(it.end(if is_withdrawn { Err(Error::TimedOut) } else { outcome }));
            }
            _ => self.abandon(Error::TimedOut),
        }
    }

    /// Leaves whatever is still under way to the engine.
    pub fn abandon(&mut self, why: Error) {
        if !matches!(self, Self::Over(_)) {
            *self = Self::Over(Err(why));
        }
    }
}

fn ready<T>(poll: Poll<T>) -> Option<T> {
    if let Poll::Ready(value) = poll { Some(value) } else { None }
}
