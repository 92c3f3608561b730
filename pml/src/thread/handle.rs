//! The owner's handle on an endpoint: entering its engine, blocking calls, and closing.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use byway_btl::{Btl, Source, Target};

use super::helper;
use super::station::{Entered, Shared, Visitor};
use crate::unwind::without_unwinding;
use crate::{Engine, Envelope, Error, Mode, Pattern, Peer, RequestId, Result, Status};

/// An engine and its helper thread. Dropping it closes the endpoint.
pub struct Handle<B: Btl> {
    pub(super) shared: Arc<Shared<B>>,
    /// One thread at a time uses this handle, so it may have the gate's bias.
    pub(super) is_exclusive: bool,
    pub(super) deadline: Option<Instant>,
    helper: Option<JoinHandle<()>>,
    not_sync: PhantomData<Cell<()>>,
}

impl<B: Btl + 'static> Handle<B> {
    /// Starts the helper thread. A goodbye may later take up to `close_timeout`.
    pub fn start(engine: Engine<B>, close_timeout: Duration) -> Result<Self> {
        let shared = Arc::new(Shared::new(engine, close_timeout)?);
        byway_process::enrol(Arc::downgrade(&shared) as _);
        let helpers = shared.clone();
        let helper = byway_process::spawn("byway-helper", move || {
            without_unwinding(|| helper::run(&helpers))
        })
        .map_err(|error| Error::System(error.to_string().into()))?;
        let mut handle = Self::visiting(shared);
        (handle.is_exclusive, handle.helper) = (true, Some(helper));
        Ok(handle)
    }
}

impl<B: Btl> Handle<B> {
    /// A handle that takes the lock for each entry, and closes nothing.
    pub(super) fn visiting(shared: Arc<Shared<B>>) -> Self {
        Self { shared, is_exclusive: false, deadline: None, helper: None, not_sync: PhantomData }
    }

    /// Makes every entry take the lock, after which `&self` may be used from many threads at once.
    pub fn share(&mut self) {
        self.is_exclusive = false;
    }

    /// A second view of this handle, whose waits end by `deadline` if it is the earlier.
    ///
    /// # Safety
    /// The view must be used as `&self` could be, and no longer.
    #[inline]
    pub unsafe fn view(&self, deadline: Option<Instant>) -> ManuallyDrop<Self> {
        // SAFETY: the copy is never dropped, and the caller keeps the original alive.
        let mut view = ManuallyDrop::new(unsafe { std::ptr::read(self) });
        view.deadline = self.deadline.into_iter().chain(deadline).min();
        view
    }

    /// When this handle's waits end.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// A way in for futures and windows.
    pub fn visitor(&self) -> Visitor<B> {
        Visitor(self.shared.clone())
    }

    /// Whether `visitor` leads to this endpoint.
    #[inline(always)]
    pub fn is_visited_by(&self, visitor: &Visitor<B>) -> bool {
        Arc::ptr_eq(&self.shared, &visitor.0)
    }

    /// Whether the two are views of one endpoint.
    #[inline(always)]
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Enters the engine, which fails only in a forked child.
    #[inline(always)]
    pub fn enter(&self) -> Result<Entered<'_, B>> {
        // A child has no bias, so only the slow way has to check.
        match self.enter_by_bias() {
            Some(engine) => Ok(engine),
            None if self.shared.origin.is_here() => Ok(self.enter_slowly()),
            None => Err(Error::Forked),
        }
    }

    /// Enters again, within a call that has entered once.
    #[inline(always)]
    pub(crate) fn reenter(&self) -> Entered<'_, B> {
        self.enter_by_bias().unwrap_or_else(|| self.enter_slowly())
    }

    #[inline(always)]
    fn enter_by_bias(&self) -> Option<Entered<'_, B>> {
        // SAFETY: an exclusive handle is not `Sync`, and there is only one.
        self.is_exclusive.then(|| unsafe { self.shared.gate.try_enter() })?.map(Entered::new)
    }

    #[cold]
    fn enter_slowly(&self) -> Entered<'_, B> {
        if self.is_exclusive {
            // SAFETY: as in `enter_by_bias`.
            self.shared.arrive(unsafe { self.shared.gate.enter() })
        } else {
            self.shared.visit()
        }
    }

    /// Waits for a request whose buffer is borrowed. At the deadline it is cancelled, but this
    /// returns only when the buffer is free, and then a request that could not be cancelled has its
    /// own outcome.
    #[inline(always)]
    pub fn finish(&self, engine: Entered<'_, B>, id: RequestId) -> Result<Status> {
        without_unwinding(
            #[inline(always)]
            || match self.wait_from(engine, self.deadline, |engine| engine.take(id)) {
                Some(outcome) => outcome,
                None => self.abort(id).map_err(|error| match error {
                    Error::Cancelled => Error::TimedOut,
                    other => other,
                }),
            },
        )
    }

    /// Cancels a request, and waits for its outcome whatever the deadline. A peer that stays silent
    /// for as long as a goodbye may take is cut off, since nothing else can free the buffer.
    #[cold]
    pub fn abort(&self, id: RequestId) -> Result<Status> {
        without_unwinding(|| {
            let mut engine = self.enter()?;
            engine.cancel(id);
            loop {
                let (pulse, patience) = (engine.pulse_of(id), self.shared.close_timeout);
                let deadline = Instant::now().checked_add(patience);
                if let Some(outcome) = self.wait_from(engine, deadline, |engine| engine.take(id)) {
                    return outcome;
                }
                engine = self.reenter();
                let is_silent = engine.is_pending(id) && engine.pulse_of(id) == pulse;
                if let Some((peer, _)) = pulse.filter(|_| is_silent) {
                    engine
                        .fail(peer, format!("it did not answer for {patience:?} past a deadline"));
                }
            }
        })
    }

    /// [`finish`](Self::finish), for a request that there seldom is.
    #[inline(never)]
    pub fn finish_rare(&self, engine: Entered<'_, B>, id: RequestId) -> Result<Status> {
        self.finish(engine, id)
    }

    /// Waits for a request that has no buffer. At the deadline it is left to run on.
    #[inline(never)]
    pub fn finish_or_orphan(&self, engine: Entered<'_, B>, id: RequestId) -> Result<Status> {
        self.wait_from(engine, self.deadline, |engine| engine.take(id)).unwrap_or_else(|| {
            self.reenter().orphan(id, Box::new(()));
            Err(Error::TimedOut)
        })
    }

    /// Sends a message, and returns when the data is free.
    #[inline(always)]
    pub fn send(&self, envelope: Envelope, data: Source) -> Result<()> {
        let mut engine = self.enter()?;
        // SAFETY: the data is borrowed until the outcome is taken.
        match unsafe { engine.send(envelope, data.convertor(), Mode::Blocking)? } {
            None => Ok(()),
            Some(id) => self.finish_rare(engine, id).map(drop),
        }
    }

    /// Receives a message.
    #[inline]
    pub fn receive(&self, pattern: Pattern, buffer: Target) -> Result<Status> {
        let mut engine = self.enter()?;
        // SAFETY: the buffer is borrowed until the outcome is taken.
        let id = unsafe { engine.receive(pattern, buffer.into_convertor())? };
        self.finish(engine, id)
    }

    /// Sends one message while it receives another, so that two peers cannot block each other.
    pub fn exchange(
        &self,
        (envelope, data): (Envelope, Source),
        (pattern, buffer): (Pattern, Target),
    ) -> Result<Status> {
        // SAFETY: the buffer is borrowed until the outcome is taken, on either path.
        let id = unsafe { self.enter()?.receive(pattern, buffer.into_convertor())? };
        without_unwinding(|| match self.send(envelope, data) {
            Ok(()) => self.finish_rare(self.reenter(), id),
            Err(error) => Err(match self.abort(id) {
                Ok(status) | Err(Error::Truncated { status, .. }) => {
                    Error::OnlyReceived { status, cause: error.into() }
                }
                Err(_) => error,
            }),
        })
    }

    /// Waits for the goodbyes said to `peers`.
    fn await_goodbyes(&self, mut peers: Vec<Peer>) -> Result<()> {
        let patience = self.shared.close_timeout;
        let deadline = Instant::now().checked_add(patience).into_iter().chain(self.deadline).min();
        let all_gone = |engine: &mut Engine<B>| {
            while peers.pop_if(|&mut peer| !engine.has_connection(peer)).is_some() {}
            peers.is_empty().then_some(())
        };
        self.wait_from(self.reenter(), deadline, all_gone).ok_or(Error::TimedOut).inspect_err(
            |_| {
                tracing::warn!(
                    "{} did not take all that was sent to it in time",
                    peers[peers.len() - 1]
                );
            },
        )
    }

    /// Delivers what was sent to a peer, disconnects it, and forgets it. The peer is removed even if
    /// that takes too long or the connection breaks.
    pub fn remove_peer(&self, peer: Peer) -> Result<()> {
        let is_known = self.enter()?.state.peers.known(peer).map(drop);
        self.reenter().say_goodbye(peer);
        let in_time = self.await_goodbyes(vec![peer]);
        let delivered = self.reenter().remove_peer(peer);
        in_time.and(delivered).and(is_known)
    }

    /// Does for every peer what [`remove_peer`](Self::remove_peer) does, and stops the helper.
    pub fn close(&mut self) -> Result<()> {
        let Some(helper) = self.helper.take() else { return Ok(()) };
        if let Err(forked) = self.shared.check_origin() {
            // The thread is the parent's, so there is nothing here to join or detach.
            std::mem::forget(helper);
            return Err(forked);
        }
        let peers = self.reenter().begin_closing();
        let in_time = self.await_goodbyes(peers);
        self.shared.is_stopping.store(true, Ordering::Relaxed);
        self.shared.helper_bell.raise();
        let delivered = self.reenter().finish_closing();
        // A waker on the helper may drop the last handle. The helper cannot fail, as it aborts.
        if helper.thread().id() != std::thread::current().id() {
            let _ = helper.join();
        }
        delivered.and(in_time)
    }
}

impl<B: Btl> Drop for Handle<B> {
    fn drop(&mut self) {
        match self.close() {
            Ok(()) | Err(Error::Forked) => {}
            Err(error) => {
                tracing::warn!("dropped an endpoint, and some of what it sent may be lost: {error}")
            }
        }
    }
}
