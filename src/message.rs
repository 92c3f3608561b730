//! Blocking sends and receives, and looking at messages before they are received.

use std::mem::ManuallyDrop;

use byway_pml::{Arrival, Entered};

use crate::{BufferMut, Endpoint, Envelope, Pattern, Request, Result, Source, Status, Target};

impl Endpoint {
    /// Sends a message, and returns when `data` may be changed.
    ///
    /// A short message is then on its way. A long or [synchronous](Envelope::synchronous) one has
    /// been taken by a receive, so two peers that both send first should use
    /// [`send_recv`](Self::send_recv).
    #[inline(always)]
    pub fn send<'a>(&self, to: impl Into<Envelope>, data: impl Into<Source<'a>>) -> Result<()> {
        self.handle.send(to.into(), data.into())
    }

    /// Receives the earliest message that matches.
    ///
    /// # Errors
    /// [`Truncated`](crate::Error::Truncated) if it is longer than `buffer`. The buffer then holds
    /// its start, and later messages are unharmed.
    #[inline]
    pub fn recv<'a>(
        &self,
        from: impl Into<Pattern>,
        buffer: impl Into<Target<'a>>,
    ) -> Result<Status> {
        self.handle.receive(from.into(), buffer.into())
    }

    /// Sends one message while it receives another, so that peers in a ring cannot block each other.
    pub fn send_recv<'a>(
        &self,
        to: impl Into<Envelope>,
        data: impl Into<Source<'a>>,
        from: impl Into<Pattern>,
        buffer: impl Into<Target<'a>>,
    ) -> Result<Status> {
        self.handle.exchange((to.into(), data.into()), (from.into(), buffer.into()))
    }

    /// Receives a message of unknown length. One longer than `limit` bytes is discarded, and
    /// reported as [`Truncated`](crate::Error::Truncated).
    pub fn recv_vec(&self, from: impl Into<Pattern>, limit: usize) -> Result<(Vec<u8>, Status)> {
        let message = self.claim(from)?;
        let mut bytes = vec![0; message.status().len.min(limit)];
        let status = message.recv(&mut bytes)?;
        Ok((bytes, status))
    }

    /// Waits for a message that matches, and describes it without receiving it.
    pub fn probe(&self, from: impl Into<Pattern>) -> Result<Status> {
        let pattern = from.into();
        self.handle.wait(|engine| engine.probe(pattern).transpose())?
    }

    /// As [`probe`](Self::probe), but does not wait.
    pub fn try_probe(&self, from: impl Into<Pattern>) -> Result<Option<Status>> {
        let pattern = from.into();
        self.handle.test(|engine| engine.probe(pattern).transpose())?.transpose()
    }

    /// Waits for a message that matches, and sets it aside where no other receive can take it. This
    /// is MPI's matched probe.
    pub fn claim(&self, from: impl Into<Pattern>) -> Result<Message<'_>> {
        let pattern = from.into();
        Ok(Message::new(self, self.handle.wait(|engine| engine.claim(pattern).transpose())??))
    }

    /// As [`claim`](Self::claim), but does not wait.
    pub fn try_claim(&self, from: impl Into<Pattern>) -> Result<Option<Message<'_>>> {
        let pattern = from.into();
        let arrival = self.handle.test(|engine| engine.claim(pattern).transpose())?.transpose()?;
        Ok(arrival.map(|arrival| Message::new(self, arrival)))
    }
}

/// A message that has been [claimed](Endpoint::claim). Dropping it discards the message.
#[must_use = "dropping a claimed message discards it"]
pub struct Message<'e> {
    endpoint: &'e Endpoint,
    arrival: ManuallyDrop<Arrival>,
}

impl<'e> Message<'e> {
    pub(crate) fn new(endpoint: &'e Endpoint, arrival: Arrival) -> Self {
        Self { endpoint, arrival: ManuallyDrop::new(arrival) }
    }

    /// Its sender, tag and length.
    pub fn status(&self) -> Status {
        self.arrival.status()
    }

    fn into_parts(self) -> (&'e Endpoint, Arrival) {
        let mut message = ManuallyDrop::new(self);
        // SAFETY: the message is never dropped, so the arrival is taken only here.
        (message.endpoint, unsafe { ManuallyDrop::take(&mut message.arrival) })
    }

    /// Receives it.
    pub fn recv<'a>(self, buffer: impl Into<Target<'a>>) -> Result<Status> {
        let buffer = buffer.into().into_convertor();
        let (endpoint, arrival) = self.into_parts();
        let mut engine = endpoint.handle.enter()?;
        // SAFETY: the buffer is borrowed until `finish_rare` has taken the outcome.
        let id = unsafe { engine.receive_arrival(arrival, buffer) };
        endpoint.handle.finish_rare(engine, id)
    }

    /// Starts to receive it. If the request is dropped, the message can be matched again.
    pub fn start_recv<B: BufferMut>(self, mut buffer: B) -> Request<'e, B> {
        let target = buffer.target().into_convertor();
        let (status, (endpoint, arrival)) = (self.status(), self.into_parts());
        // SAFETY: the request keeps the buffer until the outcome is taken.
        let start =
            |mut engine: Entered<_>| Some(unsafe { engine.receive_arrival(arrival, target) });
        Request::of(endpoint, endpoint.handle.enter().map(start), status, buffer)
    }
}

impl Drop for Message<'_> {
    /// The sender gets its credit or its buffer back, as after a truncated receive.
    fn drop(&mut self) {
        let Ok(mut engine) = self.endpoint.handle.enter() else { return };
        // SAFETY: the arrival is not used again.
        engine.discard(unsafe { ManuallyDrop::take(&mut self.arrival) });
    }
}

impl std::fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Message").field(&self.status()).finish()
    }
}
