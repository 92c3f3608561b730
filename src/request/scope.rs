//! Non-blocking operations on borrowed buffers, inside a closure that waits for them all.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use byway_btl::Convertor;
use byway_pml::{Engine, Entered, Mode, RequestId};

use super::{Request, State};
use crate::transport::AnyBtl;
use crate::{Endpoint, Envelope, Error, Pattern, Result, Source, Status, Target};

/// The longest list that is kept for the next scope.
const MAX_SPARE: usize = 1 << 16;

thread_local! {
    /// The last scope's list, so that the next one allocates nothing.
    static SPARE: Cell<Vec<RequestId>> = const { Cell::new(Vec::new()) };
}

/// Makes a lifetime invariant, so that it names one scope and no other.
type Brand<'a> = PhantomData<fn(&'a ()) -> &'a ()>;

/// Starts operations that borrow their buffers; see [`Endpoint::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    endpoint: &'env Endpoint,
    /// Every request that may still exist, oldest first.
    started: RefCell<Vec<RequestId>>,
    _brands: (Brand<'scope>, Brand<'env>),
}

/// A buffer that any number of one scope's receives may name, and that nobody can read until the
/// scope ends. It then holds some mixture of their messages.
#[derive(Clone, Copy, Debug)]
pub struct Landing<'scope>(Convertor, Brand<'scope>);

impl Endpoint {
    /// Runs `work`, and then waits for every operation that it started.
    ///
    /// The result is `work`'s, or else the first failure that no wait or test has taken. If `work`
    /// fails or panics, or the deadline passes, what has not matched yet is cancelled, and the rest
    /// run to their end. If the deadline cancels nothing, it is no failure. To learn which receives of a
    /// failed scope have their messages, wait for or test their requests in `work`.
    ///
    /// ```
    /// # use byway::{Config, Endpoint, Tag};
    /// # let endpoint = Endpoint::open(&Config::default())?;
    /// # let peer = endpoint.add_peer(&endpoint.address());
    /// let (outgoing, mut incoming) = (vec![7_u64; 100_000], vec![0_u64; 100_000]);
    /// endpoint.scope(|scope| {
    ///     scope.recv((peer, Tag(1)), &mut incoming)?;
    ///     scope.send((peer, Tag(1)), &outgoing)?;
    ///     Ok(())
    /// })?;
    /// assert_eq!(incoming, outgoing);
    /// # Ok::<(), byway::StartError>(())
    /// ```
    ///
    /// A buffer must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let endpoint = byway::Endpoint::open(&byway::Config::default()).unwrap();
    /// endpoint.scope(|scope| {
    ///     let mut buffer = [0_u8; 8];
    ///     scope.recv(byway::Tag(1), &mut buffer).map(drop)
    /// });
    /// ```
    #[inline]
    pub fn scope<'env, T>(
        &'env self,
        work: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        let started = SPARE.try_with(Cell::take).unwrap_or_default().into();
        let scope = Scope { endpoint: self, started, _brands: Default::default() };
        // Nothing outside this function can forget the guard, so it always runs.
        let _guard = Leaving(self, &scope.started);
        let value = work(&scope)?;
        drain(self, &mut scope.started.borrow_mut()).map(|()| value)
    }
}

/// Waits for the requests that nobody else has taken. It empties the list.
#[inline(never)]
fn drain(endpoint: &Endpoint, started: &mut Vec<RequestId>) -> Result<()> {
    let (mut left, mut result) = (&started[..], Ok(()));
    let waited = endpoint.handle.wait(|engine| {
        while let Some(&id) = left.first() {
            if engine.is_pending(id) {
                return None;
            }
            let taken = engine.take_successes(left);
            if taken == 0
                && let Some(Err(error)) = engine.take(id)
                && result.is_ok()
            {
                result = Err(error);
            }
            left = &left[taken.max(1)..];
        }
        Some(())
    });
    if let Err(why) = waited {
        return result.and(abort(endpoint, started, why));
    }
    started.clear();
    result
}

/// Cancels what it can, waits for the rest, and gives the first failure: `why`, for a cancelled one.
#[cold]
fn abort(endpoint: &Endpoint, started: &mut Vec<RequestId>, why: Error) -> Result<()> {
    let mut engine = endpoint.handle.enter().inspect_err(|_| started.clear())?;
    started.retain(|&id| engine.has_request(id));
    // Newest first, so that no message is sent whose predecessor was cancelled.
    started.iter().rev().for_each(|&id| engine.cancel(id));
    drop(engine);
    let outcomes = started.drain(..).map(|id| endpoint.handle.abort(id).map(drop));
    outcomes.fold(Ok(()), Result::and).map_err(|it| if it == Error::Cancelled { why } else { it })
}

/// Ends whatever is left of a scope's requests.
struct Leaving<'a>(&'a Endpoint, &'a RefCell<Vec<RequestId>>);

impl Drop for Leaving<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut started = self.1.take();
        if !started.is_empty() {
            // The scope has failed already, for a reason that these outcomes would only hide.
            let _ = abort(self.0, &mut started, Error::Cancelled);
        }
        if started.capacity() > MAX_SPARE {
            return;
        }
        // A thread that is exiting has no next scope.
        let _ = SPARE.try_with(|spare| spare.set(started));
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a send.
    #[inline(always)]
    pub fn send(
        &'scope self,
        to: impl Into<Envelope>,
        data: impl Into<Source<'scope>>,
    ) -> Result<Request<'scope>> {
        let (envelope, data) = (to.into(), data.into().convertor());
        let mut engine = self.endpoint.handle.enter()?;
        // SAFETY: the data is borrowed until the scope has taken the outcome.
        let started = unsafe { engine.send(envelope, data, Mode::NonBlocking)? };
        Ok(self.adopt(engine, started, envelope.status(data.remaining())))
    }

    /// Starts a receive.
    #[inline(always)]
    pub fn recv(
        &'scope self,
        from: impl Into<Pattern>,
        buffer: impl Into<Target<'scope>>,
    ) -> Result<Request<'scope>> {
        self.recv_into(from, self.landing(buffer))
    }

    /// Turns a buffer into a target for many receives, whose bytes do not matter or are all alike.
    #[inline(always)]
    pub fn landing(&'scope self, buffer: impl Into<Target<'scope>>) -> Landing<'scope> {
        Landing(buffer.into().into_convertor(), PhantomData)
    }

    /// Starts a receive into a [`Landing`].
    #[inline(always)]
    pub fn recv_into(
        &'scope self,
        from: impl Into<Pattern>,
        landing: Landing<'scope>,
    ) -> Result<Request<'scope>> {
        let pattern = from.into();
        let mut engine = self.endpoint.handle.enter()?;
        // SAFETY: the buffer is borrowed, and unreadable, until the scope has taken the outcome.
        let id = unsafe { engine.receive(pattern, landing.0)? };
        Ok(self.track(engine, id))
    }

    pub(crate) fn endpoint(&self) -> &'scope Endpoint {
        self.endpoint
    }

    /// The request for an operation that has `status` if the engine needed none.
    ///
    /// It leaves the engine first. With nothing left to drop, the result stays in registers.
    #[inline(always)]
    pub(crate) fn adopt(
        &self,
        engine: Entered<'_, AnyBtl>,
        started: Option<RequestId>,
        status: Status,
    ) -> Request<'scope> {
        match started {
            Some(id) => self.track(engine, id),
            None => {
                drop(engine);
                Request { endpoint: self.endpoint, state: State::Fresh(Ok(status)), buffer: None }
            }
        }
    }

    #[inline(always)]
    fn track(&self, engine: Entered<'_, AnyBtl>, id: RequestId) -> Request<'scope> {
        let mut started = self.started.borrow_mut();
        if started.len() == started.capacity() {
            make_room(&mut started, &engine);
        }
        started.push(id);
        drop((started, engine));
        Request { endpoint: self.endpoint, state: State::Pending(id), buffer: None }
    }
}

/// Forgets the requests that have been waited for, so that a long-lived scope stays small.
#[cold]
fn make_room(started: &mut Vec<RequestId>, engine: &Engine<AnyBtl>) {
    started.retain(|&id| engine.has_request(id));
    started.reserve(started.len().max(1));
}
