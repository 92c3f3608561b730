//! Non-blocking operations.
//!
//! A request either owns its buffer, or belongs to a [`Scope`] that has borrowed it. Neither way
//! depends on a destructor: a forgotten request leaks its buffer, and a scope waits for all of its
//! operations whatever became of their requests.

mod future;
mod persistent;
mod scope;

use std::mem::ManuallyDrop;

use byway_btl::Convertor;
use byway_btl::gpu::{GpuRef, Stream};
use byway_pml::{Loan, OpId, Started};

pub use self::future::Completion;
pub(crate) use self::persistent::Recipe;
pub use self::scope::{Landing, Scope};
use crate::buffer::Lent;
use crate::transport::{Core, Worker};
use crate::{Envelope, Error, Ownable, Peer, Result, Status, Tag};

/// An operation that has been started. The endpoint's `wait` and `test` methods complete it, and
/// one that owns its buffer can also be awaited.
///
/// If a receive that owns its buffer is dropped before a wait or a test has found it over, its message
/// goes to the next receive that matches. A collective is cancelled, which closes its group. Anything else runs on. A [`Scope`]'s requests, whose `B` is `()`, may be dropped freely.
pub struct Request<'e, B = ()> {
    worker: &'e Worker,
    state: State,
    /// `None` in a scope, and once it has been given back.
    buffer: Option<Owned<B>>,
}

struct Owned<B> {
    buffer: Lent<B>,
    /// Lets the engine take the buffer over from a request that is dropped.
    erase: fn(Lent<B>) -> Box<dyn Send>,
    recipe: Option<Recipe<B>>,
}

/// An error that is dropped by value, so that a request which may hold one can live in registers.
#[derive(Clone)]
struct Failure(ManuallyDrop<Box<Error>>);

impl Drop for Failure {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn free(_: Box<Error>) {}
        // SAFETY: the field is not used again.
        free(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

enum State {
    Pending(OpId),
    /// It is over, and no `wait_any` or `test_any` has picked it.
    Fresh(Result<Status, Failure>),
    Reported(Result<Status, Failure>),
    /// It is persistent, and has yet to be started.
    Unstarted,
}

impl State {
    /// The state of an operation that has `status` if it was done at once.
    #[inline(always)]
    fn of(started: Result<Started>, status: Status) -> Self {
        match started {
            Ok(Started::Pending(id)) => Self::Pending(id),
            other => Self::over(other.map(|_| status)),
        }
    }

    #[inline(always)]
    fn over(outcome: Result<Status>) -> Self {
        Self::Fresh(outcome.map_err(|error| Failure(ManuallyDrop::new(error.into()))))
    }

    #[inline]
    fn outcome(&self) -> Option<Result<Status>> {
        match self {
            Self::Pending(_) => None,
            Self::Unstarted => Some(Err(Error::Misuse("the request has not been started"))),
            Self::Fresh(outcome) | Self::Reported(outcome) => {
                Some(outcome.as_ref().copied().map_err(|failure| Error::clone(&failure.0)))
            }
        }
    }

    /// The outcome, which now counts as reported.
    #[inline]
    fn report(&mut self) -> Option<Result<Status>> {
        if let Self::Fresh(outcome) = self {
            *self = Self::Reported(outcome.clone());
        }
        self.outcome()
    }
}

/// The status of a one-sided operation on `len` bytes of a peer's window.
#[inline(always)]
fn status_of_access(peer: Peer, len: usize) -> Status {
    Envelope::new(peer, Tag(0)).status(len)
}

impl<'e, B: Ownable> Request<'e, B> {
    /// A request that has not been started.
    #[inline]
    pub(crate) fn new(worker: &'e Worker, buffer: B, recipe: Option<Recipe<B>>) -> Self {
        let (buffer, erase) = (Lent::new(buffer), |buffer| -> Box<dyn Send> { Box::new(buffer) });
        Self { worker, state: State::Unstarted, buffer: Some(Owned { buffer, erase, recipe }) }
    }

    /// Starts an operation with `peer`, and keeps its buffer. `describe` runs outside the engine, since it
    /// may be the user's code.
    pub(crate) fn begin(
        worker: &'e Worker,
        (peer, buffer): (Peer, B),
        describe: fn(&mut B) -> Convertor,
        start: impl FnOnce(&mut Core, Convertor, Loan) -> Result<Started>,
    ) -> Self {
        let mut request = Self::new(worker, buffer, None);
        let memory = describe(request.buffer().expect("it has not started"));
        let started = worker.with(|core| start(core, memory, worker.loan())).flatten();
        request.state = State::of(started, status_of_access(peer, memory.remaining()));
        request
    }

    /// Waits for the outcome, and gives the buffer back whatever that is.
    pub fn finish(mut self) -> (Result<Status>, B) {
        match (self.worker.enter(), &self.state) {
            (Ok(entered), &State::Pending(id)) => {
                self.state = State::over(self.worker.finish(entered, id))
            }
            (Ok(mut entered), _) => entered.core().end_burst(),
            (Err(forked), _) => self.state = State::over(Err(forked)),
        }
        let outcome = self.state.report().unwrap_or(Err(Error::TimedOut));
        (
            outcome,
            self.buffer
                .take()
                .expect("only `finish` and `into_future` take it")
                .buffer
                .into_inner(),
        )
    }

    /// The buffer, once a wait or a test has found the operation over.
    pub fn buffer(&mut self) -> Option<&mut B> {
        let is_free = !matches!(self.state, State::Pending(_));
        self.buffer.as_mut().filter(|_| is_free).map(|owned| owned.buffer.get())
    }
}

impl<B> Request<'_, B> {
    /// The outcome, once a wait or a test has found the operation over.
    pub fn outcome(&self) -> Option<Result<Status>> {
        self.state.outcome()
    }

    /// Asks for the operation to end without effect. It does if it has not begun to move data, which for
    /// a send or a receive means that nothing has matched it. Its outcome is then [`Error::Cancelled`].
    /// Otherwise it completes as usual.
    pub fn cancel(&mut self) {
        if let State::Pending(id) = self.state {
            let _forked = self.worker.with(|core| core.cancel(id));
        }
    }

    /// Makes the work that is queued on a GPU's stream from now on wait until the operation is over, without
    /// blocking the caller. That work runs whatever the outcome, which must still be looked at. If the request
    /// is dropped after this, even a receive runs on.
    pub fn hold_stream(&mut self, gpu: impl Into<GpuRef>, stream: Stream) -> Result<()> {
        let (State::Pending(id), gpu) = (&self.state, gpu.into()) else { return Ok(()) };
        self.worker.with(|core| core.hold_stream(*id, gpu, stream))?
    }

    pub(crate) fn belongs_to(&self, worker: &Worker) -> bool {
        self.worker.is_same(worker)
    }

    /// Takes the outcome from the engine if there is one, and says whether the operation is over.
    #[inline]
    pub(crate) fn update(&mut self, core: &mut Core) -> bool {
        let State::Pending(id) = self.state else { return true };
        core.take(id).map(|outcome| self.state = State::over(outcome)).is_some()
    }

    /// Whether it has been started, and no wait or test has reported its outcome.
    pub(crate) fn is_unreported(&self) -> bool {
        matches!(self.state, State::Pending(_) | State::Fresh(_))
    }

    /// The outcome, which now counts as reported.
    #[inline]
    pub(crate) fn report(&mut self) -> Option<Result<Status>> {
        self.state.report()
    }
}

impl<B> Drop for Request<'_, B> {
    #[inline(always)]
    fn drop(&mut self) {
        // The size lets the compiler see that a scope's request has nothing to do here.
        if size_of::<B>() > 0
            && let Some(owned) = self.buffer.take()
        {
            self.abandon(owned);
        }
    }
}

impl<B> Request<'_, B> {
    fn abandon(&self, Owned { buffer, erase, recipe }: Owned<B>) {
        match (&self.state, recipe) {
            (&State::Pending(id), _) => {
                // Entering can panic, which must not free the buffer.
                let keep = ManuallyDrop::new(erase(buffer));
                let _forked =
                    self.worker.with(|core| core.orphan(id, ManuallyDrop::into_inner(keep)));
            }
            (State::Fresh(Err(failure)), Some(Recipe::Send(to, _))) => {
                let _forked = self
                    .worker
                    .with(|core| core.note_unseen_refusal(to.status(0).source, &failure.0));
            }
            _ => {}
        }
    }
}

impl<B> std::fmt::Debug for Request<'_, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").field("outcome", &self.state.outcome()).finish_non_exhaustive()
    }
}
