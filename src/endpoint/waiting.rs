//! Deadlines, events, and sleeping until there is news.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::{Endpoint, Event, Result};

/// A view of an endpoint in which every blocking call has a deadline. Futures have none.
///
/// At the deadline a call gives [`Error::TimedOut`](crate::Error) and its buffers back, whatever its peer
/// is doing, and the peer is kept.
///
/// | The call | Has then |
/// |---|---|
/// | A send | Delivered nothing. A [confirmed](crate::Envelope::confirmed) one may yet arrive, whole |
/// | A receive | Lost no message. One that had begun to arrive goes to the next receive that matches |
/// | A get | Filled any part of its buffer |
/// | A put, an accumulate or an atomic | Taken effect in part, in whole or not at all, or may yet. A signal never shows without its data |
/// | A collective or a fence | Closed its group |
/// | A lock | Withdrawn its request |
/// | A flush, an unlock or a revocation | Been left to run on |
///
/// For that, no peer and no device is ever given the buffer of such a call. So a long transfer is copied once
/// more than it would be, except on `sm`.
pub struct Timed<'e>(ManuallyDrop<Endpoint>, PhantomData<&'e Endpoint>);

impl Deref for Timed<'_> {
    type Target = Endpoint;

    #[inline]
    fn deref(&self) -> &Endpoint {
        &self.0
    }
}

impl Endpoint {
    /// This endpoint, with a deadline on every wait.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use byway::{Config, Endpoint, Error, Tag};
    /// let endpoint = Endpoint::open(&Config::default())?;
    /// let outcome = endpoint.within(Duration::from_millis(5)).recv(Tag(1), &mut [0_u8; 8]);
    /// assert_eq!(outcome, Err(Error::TimedOut));
    /// # Ok::<(), byway::Error>(())
    /// ```
    #[inline]
    pub fn until(&self, deadline: Instant) -> Timed<'_> {
        self.timed(Some(deadline))
    }

    /// As [`until`](Self::until), with the deadline counted from now.
    #[inline]
    pub fn within(&self, patience: Duration) -> Timed<'_> {
        self.timed(Instant::now().checked_add(patience))
    }

    #[inline]
    fn timed(&self, deadline: Option<Instant>) -> Timed<'_> {
        // SAFETY: `Timed` borrows this endpoint, gives out only `&Endpoint`, and never drops it.
        let worker = ManuallyDrop::into_inner(unsafe { self.worker.view(deadline) });
        Timed(ManuallyDrop::new(Self { worker, address: self.address }), PhantomData)
    }

    /// The oldest unread news of a peer joining or leaving, if there is any.
    pub fn try_event(&self) -> Option<Event> {
        self.worker.with(|core| core.next_event()).ok()??.ok()
    }

    /// Waits for news of a peer joining or leaving.
    pub fn event(&self) -> Result<Event> {
        self.worker.wait(|core| core.next_event())?
    }

    /// Waits until anything has happened since this last returned on this thread: a message, a completion, an
    /// event. A loop that tries several things without blocking ends each turn with it.
    pub fn idle(&self) -> Result<()> {
        self.worker.idle()
    }

    /// Prepares for a sleep of your own on the endpoint's [descriptor](AsFd), which becomes
    /// readable when anything happens. `false` means that something has: look again, and do not
    /// sleep. One thread calls it before each sleep, and nobody reads the descriptor.
    #[must_use]
    pub fn arm(&self) -> bool {
        self.worker.arm()
    }
}

impl AsFd for Endpoint {
    /// The descriptor that [`arm`](Endpoint::arm) prepares.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.worker.descriptor()
    }
}
