//! Non-blocking operations on borrowed buffers, inside a closure that waits for them all.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use byway_btl::Convertor;
use byway_pml::{Access, Action, Entered, Loan, Mode, OpId, Started};

use super::{Request, State, status_of_access};
use crate::transport::{AnyBtl, Core, Worker};
use crate::{
    Borrowed, Collective, Element, Envelope, Error, Group, Number, Op, Operands, Pattern, Place,
    RemoteWindow, Result, Source, Status, Target,
};

/// The longest list that is kept for the next scope.
const MAX_SPARE: usize = 1 << 16;

thread_local! {
    /// The last scope's list, so that the next one allocates nothing.
    static SPARE: Cell<Vec<OpId>> = const { Cell::new(Vec::new()) };
}

/// Makes a lifetime invariant, so that it names one scope and no other.
type Brand<'a> = PhantomData<fn(&'a ()) -> &'a ()>;

/// Starts operations that borrow their buffers; see [`Endpoint::scope`](crate::Endpoint::scope).
pub struct Scope<'scope, 'env: 'scope> {
    worker: &'env Worker,
    /// Every request that may still exist, oldest first.
    started: RefCell<Vec<OpId>>,
    _brands: (Brand<'scope>, Brand<'env>),
}

/// A buffer that any number of one scope's receives may name, and that nobody can read until the
/// scope ends. It then holds some mixture of their messages.
#[derive(Clone, Copy, Debug)]
pub struct Landing<'scope>(Convertor, Brand<'scope>);

/// Waits for the requests that nobody else has taken. It empties the list.
#[inline(never)]
fn drain(worker: &Worker, started: &mut Vec<OpId>) -> Result<()> {
    let (mut left, mut result) = (&started[..], Ok(()));
    let waited = worker.wait(|core| {
        while let [id, rest @ ..] = left {
            if core.take_success(*id).is_none() {
                (!core.is_pending(*id)).then_some(())?;
                result = std::mem::replace(&mut result, Ok(()))
                    .and(core.take(*id).transpose().map(drop));
            }
            left = rest;
        }
        Some(())
    });
    if let Err(why) = waited {
        return result.and(abort(worker, started, why));
    }
    started.clear();
    result
}

/// Cancels what it can, waits for the rest, and gives the first failure: `why`, for a cancelled one.
#[cold]
fn abort(worker: &Worker, started: &mut Vec<OpId>, why: Error) -> Result<()> {
    // Newest first, so that no message is sent whose predecessor was cancelled.
    for &id in started.iter().rev() {
        let _forked = worker.with(|core| core.cancel(id));
    }
    let end = |id| {
        let mut entered = worker.enter()?;
        match entered.core().exists(id) {
            false => Ok(()),
            true if why == Error::TimedOut => {
                drop(entered);
                worker.abort(id, Error::Cancelled).map(drop)
            }
            true => worker.finish(entered, id).map(drop),
        }
    };
    let outcome = started.drain(..).map(end).fold(Ok(()), Result::and);
    outcome.map_err(|it| if it == Error::Cancelled { why } else { it })
}

/// Ends whatever is left of a scope's requests.
struct Leaving<'a>(&'a Worker, &'a RefCell<Vec<OpId>>);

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

impl<'scope, 'env> Scope<'scope, 'env> {
    /// Does the work of [`Endpoint::scope`](crate::Endpoint::scope).
    #[inline]
    pub(crate) fn run<T>(
        worker: &'env Worker,
        work: impl for<'s> FnOnce(&'s Scope<'s, 'env>) -> Result<T>,
    ) -> Result<T> {
        let started = SPARE.try_with(Cell::take).unwrap_or_default().into();
        let scope = Scope { worker, started, _brands: Default::default() };
        // Nothing outside this function can forget the guard, so it always runs.
        let _guard = Leaving(worker, &scope.started);
        let value = work(&scope)?;
        drain(worker, &mut scope.started.borrow_mut()).map(|()| value)
    }

    /// Starts a send.
    #[inline(always)]
    pub fn send(
        &'scope self,
        to: impl Into<Envelope>,
        data: impl Into<Source<'scope>>,
    ) -> Result<Request<'scope>> {
        let (envelope, data) = (to.into(), data.into().convertor());
        // SAFETY: the data is borrowed until the scope has taken the outcome.
        self.start(
            envelope.status(data.remaining()),
            #[inline(always)]
            |core, loan| unsafe { core.send(envelope, data, Mode::NonBlocking, loan) },
        )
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
        let mut entered = self.worker.enter()?;
        // SAFETY: the buffer is borrowed, and unreadable, until the scope has taken the outcome.
        let id = unsafe { entered.core().receive(pattern, landing.0, self.worker.loan())? };
        Ok(self.track(entered, id))
    }

    /// Starts a [`collective`](crate::Endpoint::collective).
    pub fn collective<T: Element>(
        &'scope self,
        group: &Group,
        collective: &Collective<T>,
        buffers: impl Borrowed<'scope, T>,
    ) -> Result<Request<'scope>> {
        let (call, buffers) = (collective.untyped(), crate::collective::describe(buffers));
        // SAFETY: the buffers are borrowed until the scope has taken the outcome.
        let id = unsafe {
            crate::collective::start(self.worker, group, call, buffers, Mode::NonBlocking)?
        };
        Ok(self.track(self.worker.enter()?, id))
    }

    /// Starts a [`put`](crate::Endpoint::put).
    #[inline]
    pub fn put<'a>(
        &'scope self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        data: impl Into<Source<'scope>>,
    ) -> Result<Request<'scope>> {
        let (id, at, data) = (window.id_at(self.worker)?, at.into(), data.into().convertor());
        // SAFETY: the data is borrowed until the scope has taken the outcome.
        self.start(
            status_of_access(window.owner(), data.remaining()),
            #[inline(always)]
            |core, loan| unsafe { core.put(id, at, data, loan) },
        )
    }

    /// Starts a [`get`](crate::Endpoint::get).
    #[inline]
    pub fn get<'a>(
        &'scope self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        buffer: impl Into<Target<'scope>>,
    ) -> Result<Request<'scope>> {
        let (id, at, buffer) =
            (window.id_at(self.worker)?, at.into(), buffer.into().into_convertor());
        // SAFETY: the buffer is borrowed until the scope has taken the outcome.
        self.start(
            status_of_access(window.owner(), buffer.remaining()),
            #[inline(always)]
            |core, loan| unsafe { core.get(id, at, buffer, loan) },
        )
    }

    /// Starts an [`accumulate`](crate::Endpoint::accumulate).
    pub fn accumulate<'a, T: Number>(
        &'scope self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        op: Op<T>,
        operands: impl Into<Operands<'scope, T>>,
    ) -> Result<Request<'scope>> {
        self.combine(window, at.into(), operands.into().action(op, None)?)
    }

    /// Starts a [`get_accumulate`](crate::Endpoint::get_accumulate).
    pub fn get_accumulate<'a, T: Number>(
        &'scope self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        op: Op<T>,
        operands: impl Into<Operands<'scope, T>>,
        old: impl Into<Target<'scope>>,
    ) -> Result<Request<'scope>> {
        self.combine(window, at.into(), operands.into().action(op, Some(old.into()))?)
    }

    fn combine(&self, window: &RemoteWindow, at: Place, action: Action) -> Result<Request<'scope>> {
        let (access, status) = (
            Access::new(window.id_at(self.worker)?, at, action),
            status_of_access(window.owner(), action.local().remaining()),
        );
        // SAFETY: the buffers are borrowed until the scope has taken the outcome.
        self.start(status, |core, loan| unsafe { core.access(access, loan) })
    }

    /// Starts an operation that has `status` if it is done at once.
    #[inline(always)]
    fn start(
        &self,
        status: Status,
        start: impl FnOnce(&mut Core, Loan) -> Result<Started>,
    ) -> Result<Request<'scope>> {
        let mut entered = self.worker.enter()?;
        Ok(match start(&mut entered.core(), self.worker.loan())? {
            Started::Pending(id) => self.track(entered, id),
            Started::Done => {
                // With nothing left to drop, the result stays in registers.
                drop(entered);
                Request { worker: self.worker, state: State::Fresh(Ok(status)), buffer: None }
            }
        })
    }

    #[inline(always)]
    fn track(&self, mut entered: Entered<'_, AnyBtl>, id: OpId) -> Request<'scope> {
        let mut started = self.started.borrow_mut();
        if started.len() == started.capacity() {
            make_room(&mut started, entered.core());
        }
        started.push(id);
        drop((started, entered));
        Request { worker: self.worker, state: State::Pending(id), buffer: None }
    }
}

/// Forgets the requests that have been waited for, so that a long-lived scope stays small.
#[cold]
fn make_room(started: &mut Vec<OpId>, mut core: Core) {
    started.retain(|&id| core.exists(id));
    started.reserve(started.len().max(1));
}
