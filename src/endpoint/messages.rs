//! Blocking sends and receives, and looking at messages before they are received.

use crate::{Endpoint, Envelope, Error, Message, Pattern, Result, Source, Status, Target};

impl Endpoint {
    /// Sends a message, and returns when `data` may be changed.
    ///
    /// A short message is then on its way. A long or [synchronous](Envelope::synchronous) one has
    /// been taken by a receive, so two peers that both send first should use
    /// [`send_recv`](Self::send_recv).
    #[inline(always)]
    pub fn send<'a>(&self, to: impl Into<Envelope>, data: impl Into<Source<'a>>) -> Result<()> {
        self.worker.send(to.into(), data.into())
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
        self.worker.receive(from.into(), buffer.into())
    }

    /// Sends one message while it receives another, so that peers in a ring cannot block each other.
    pub fn send_recv<'a>(
        &self,
        to: impl Into<Envelope>,
        data: impl Into<Source<'a>>,
        from: impl Into<Pattern>,
        buffer: impl Into<Target<'a>>,
    ) -> Result<Status> {
        self.worker.exchange((to.into(), data.into()), (from.into(), buffer.into()))
    }

    /// Receives a message of unknown length. One longer than `limit` bytes is discarded, and
    /// reported as [`Truncated`](crate::Error::Truncated).
    pub fn recv_vec(&self, from: impl Into<Pattern>, limit: usize) -> Result<(Vec<u8>, Status)> {
        let pattern = from.into();
        loop {
            let message = self.claim(pattern)?;
            let mut bytes = vec![0; message.status().len.min(limit)];
            match message.recv(&mut bytes) {
                Err(Error::Withdrawn(_)) => {}
                outcome => return Ok((bytes, outcome?)),
            }
        }
    }

    /// Waits for a message that matches, and describes it without receiving it.
    pub fn probe(&self, from: impl Into<Pattern>) -> Result<Status> {
        let pattern = from.into();
        self.worker.wait(|core| core.probe(pattern))?
    }

    /// As [`probe`](Self::probe), but does not wait.
    pub fn try_probe(&self, from: impl Into<Pattern>) -> Result<Option<Status>> {
        let pattern = from.into();
        self.worker.test(|core| core.probe(pattern))?.transpose()
    }

    /// Waits for a message that matches, and sets it aside where no other receive can take it. This
    /// is MPI's matched probe.
    pub fn claim(&self, from: impl Into<Pattern>) -> Result<Message<'_>> {
        let pattern = from.into();
        Ok(Message::new(&self.worker, self.worker.wait(|core| core.claim(pattern))??))
    }

    /// As [`claim`](Self::claim), but does not wait.
    pub fn try_claim(&self, from: impl Into<Pattern>) -> Result<Option<Message<'_>>> {
        let pattern = from.into();
        let message = self.worker.test(|core| core.claim(pattern))?.transpose()?;
        Ok(message.map(|message| Message::new(&self.worker, message)))
    }
}
