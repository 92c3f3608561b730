//! Deadlines, events, and sleeping until there is news.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::{Endpoint, Event, Result};

/// A view of an endpoint in which every blocking call has a deadline. Futures have none.
///
/// At the deadline a call cancels its operation and gives [`Error::TimedOut`](crate::Error). It
/// returns only when nothing can touch its buffer any more, so a transfer that has begun runs to
/// its end, or to the peer's death, and then reports its own outcome. A peer that stays silent for
/// [`Config::close_timeout`](crate::Config::close_timeout) past the deadline is cut off.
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
    /// # Ok::<(), byway::StartError>(())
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
        let handle = ManuallyDrop::into_inner(unsafe { self.handle.view(deadline) });
        Timed(
            ManuallyDrop::new(Self { handle, address: self.address, launcher: None }),
            PhantomData,
        )
    }

    /// The oldest unread news of a peer joining or leaving, if there is any.
    pub fn try_event(&self) -> Option<Event> {
        self.handle.enter().ok()?.next_event()
    }

    /// Waits for news of a peer joining or leaving.
    pub fn event(&self) -> Result<Event> {
        self.handle.wait(|engine| engine.next_event())
    }

    /// Waits until anything has happened since this last returned on this thread: a message, a completion, an
    /// event. A loop that tries several things without blocking ends each turn with it.
    pub fn idle(&self) -> Result<()> {
        self.handle.idle()
    }

    /// Prepares for a sleep of your own on the endpoint's [descriptor](AsFd), which becomes
    /// readable when anything happens. `false` means that something has: look again, and do not
    /// sleep. One thread calls it before each sleep, and nobody reads the descriptor.
    #[must_use]
    pub fn arm(&self) -> bool {
        self.handle.arm()
    }
}

impl AsFd for Endpoint {
    /// The descriptor that [`arm`](Endpoint::arm) prepares.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.descriptor()
    }
}
