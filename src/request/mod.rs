//! Non-blocking operations.
//!
//! A request either owns its buffer, or belongs to a [`Scope`] that has borrowed it. Neither way
//! depends on a destructor: a forgotten request leaks its buffer, and a scope waits for all of its
//! operations whatever became of their requests.

mod buffer;
mod future;
mod persistent;
mod scope;
mod wait;

use std::mem::ManuallyDrop;

use byway_pml::{Engine, RequestId};

pub(crate) use self::buffer::sealed;
pub use self::buffer::{Buffer, BufferMut, Section};
pub use self::future::Completion;
use self::persistent::Recipe;
pub use self::scope::{Landing, Scope};
use crate::transport::AnyBtl;
use crate::{Endpoint, Envelope, Error, Pattern, Result, Status};

/// An operation that has been started. The endpoint's `wait` and `test` methods complete it, and
/// one that owns its buffer can also be awaited.
///
/// If a receive that owns its buffer is dropped before a wait or a test has found it over, its message
/// goes to the next receive that matches. Anything else runs on. A [`Scope`]'s requests, whose `B` is `()`, may be dropped freely.
pub struct Request<'e, B = ()> {
    endpoint: &'e Endpoint,
    state: State,
    /// `None` in a scope, and once it has been given back.
    buffer: Option<Owned<B>>,
}

struct Owned<B> {
    buffer: B,
    /// Lets the engine take the buffer over from a request that is dropped.
    erase: fn(B) -> Box<dyn Send>,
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
    Pending(RequestId),
    /// It is over, and no `wait_any` or `test_any` has picked it.
    Fresh(Result<Status, Failure>),
    Reported(Result<Status, Failure>),
    /// It is persistent, and has yet to be started.
    Unstarted,
}

impl State {
    /// The state of an operation that has `status` if it needed no request.
    #[inline(always)]
    fn of(started: Result<Option<RequestId>>, status: Status) -> Self {
        match started {
            Ok(Some(id)) => Self::Pending(id),
            other => Self::over(other.map(|_| status)),
        }
    }

    #[inline(always)]
    fn over(outcome: Result<Status>) -> Self {
        Self::Fresh(outcome.map_err(|error| Failure(ManuallyDrop::new(error.into()))))
    }

    /// Takes the outcome from the engine if there is one, and says whether the operation is over.
    #[inline]
    fn update(&mut self, engine: &mut Engine<AnyBtl>) -> bool {
        let Self::Pending(id) = *self else { return true };
        engine.take(id).map(|outcome| *self = Self::over(outcome)).is_some()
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

impl Endpoint {
    /// Starts to send a buffer, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_send<B: Buffer>(&self, to: impl Into<Envelope>, buffer: B) -> Request<'_, B> {
        self.prepare_send(to, buffer).begun()
    }

    /// Starts to receive into a buffer, which the request gives back.
    #[must_use = "dropping the request cancels the receive"]
    pub fn start_recv<B: BufferMut>(&self, from: impl Into<Pattern>, buffer: B) -> Request<'_, B> {
        self.prepare_recv(from, buffer).begun()
    }
}

impl<'e, B: Buffer> Request<'e, B> {
    fn owning(endpoint: &'e Endpoint, state: State, buffer: B, recipe: Option<Recipe<B>>) -> Self {
        let erase = |buffer| -> Box<dyn Send> { Box::new(buffer) };
        Self { endpoint, state, buffer: Some(Owned { buffer, erase, recipe }) }
    }

    /// Keeps the buffer of an operation that has `status` if it needed no request.
    pub(crate) fn of(
        endpoint: &'e Endpoint,
        started: Result<Option<RequestId>>,
        status: Status,
        buffer: B,
    ) -> Self {
        Self::owning(endpoint, State::of(started, status), buffer, None)
    }

    /// Waits for the outcome, and gives the buffer back whatever that is.
    pub fn finish(mut self) -> (Result<Status>, B) {
        let handle = &self.endpoint.handle;
        match (handle.enter(), &self.state) {
            (Ok(engine), &State::Pending(id)) => {
                self.state = State::over(handle.finish_rare(engine, id))
            }
            (Ok(mut engine), _) => engine.end_burst(),
            (Err(forked), _) => self.state = State::over(Err(forked)),
        }
        let outcome = self.state.report().unwrap_or(Err(Error::TimedOut));
        (outcome, self.buffer.take().expect("only `finish` and `into_future` take it").buffer)
    }

    /// The buffer, once a wait or a test has found the operation over.
    pub fn buffer(&mut self) -> Option<&mut B> {
        let is_free = !matches!(self.state, State::Pending(_));
        self.buffer.as_mut().filter(|_| is_free).map(|owned| &mut owned.buffer)
    }
}

impl<B> Request<'_, B> {
    /// The outcome, once a wait or a test has found the operation over.
    pub fn outcome(&self) -> Option<Result<Status>> {
        self.state.outcome()
    }

    /// Asks for a send or receive to end without effect. It does if nothing has matched it, and its
    /// outcome is then [`Error::Cancelled`]. Otherwise it completes as usual.
    pub fn cancel(&mut self) {
        if let State::Pending(id) = self.state
            && let Ok(mut engine) = self.endpoint.handle.enter()
        {
            engine.cancel(id);
        }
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
                if let Ok(mut engine) = self.endpoint.handle.enter() {
                    engine.orphan(id, ManuallyDrop::into_inner(keep));
                }
            }
            (State::Fresh(Err(failure)), Some(Recipe::Send(to))) => {
                if let Ok(mut engine) = self.endpoint.handle.enter() {
                    engine.note_unseen_refusal(to.status(0).source, &failure.0);
                }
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
