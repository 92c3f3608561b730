//! Messages that have been claimed, and are yet to be received.

use byway_pml::{Loan, Started, UnexpectedMessage};

use crate::buffer::{Lent, target_of};
use crate::transport::{Worker, WorkerRef};
use crate::{BufferMut, Completion, Request, Result, Status, Target};

const TAKEN: &str = "only receiving a message takes it";

/// A message that has been [claimed](crate::Endpoint::claim). Dropping it discards the message.
///
/// Receiving it gives [`Withdrawn`](crate::Error::Withdrawn) if its sender has taken it back meanwhile.
#[must_use = "dropping a claimed message discards it"]
pub struct Message<'e> {
    worker: &'e Worker,
    message: Option<UnexpectedMessage>,
}

impl<'e> Message<'e> {
    pub(crate) fn new(worker: &'e Worker, message: UnexpectedMessage) -> Self {
        Self { worker, message: Some(message) }
    }

    /// Its sender, tag and length.
    pub fn status(&self) -> Status {
        self.message.as_ref().expect(TAKEN).status()
    }

    /// Receives it.
    pub fn recv<'a>(mut self, buffer: impl Into<Target<'a>>) -> Result<Status> {
        let (buffer, mut entered) = (buffer.into().into_convertor(), self.worker.enter()?);
        let message = self.message.take().expect(TAKEN);
        // SAFETY: the buffer is borrowed until `finish` has taken the outcome.
        let id = unsafe { entered.core().receive_claimed(message, buffer, self.worker.loan()) };
        self.worker.finish(entered, id)
    }

    /// Starts to receive it. If the request is dropped, the message can be matched again.
    pub fn start_recv<B: BufferMut>(mut self, buffer: B) -> Request<'e, B> {
        let status = self.status();
        Request::begin(self.worker, (status.source, buffer), target_of, |core, target, loan| {
            let message = self.message.take().expect(TAKEN);
            // SAFETY: the request keeps the buffer until the outcome is taken.
            Ok(Started::Pending(unsafe { core.receive_claimed(message, target, loan) }))
        })
    }
}

impl Drop for Message<'_> {
    /// The sender gets its credit or its buffer back, as after a truncated receive.
    fn drop(&mut self) {
        self.message.take().map(|message| self.worker.with(|core| core.discard(message)));
    }
}

/// As a [`Message`], but it does not borrow its endpoint, so a task can keep it while it awaits.
#[must_use = "dropping a claimed message discards it"]
pub struct OwnedMessage {
    worker: WorkerRef,
    message: Option<UnexpectedMessage>,
}

impl OwnedMessage {
    pub(crate) fn new(worker: WorkerRef, message: UnexpectedMessage) -> Self {
        Self { worker, message: Some(message) }
    }

    /// Its sender, tag and length.
    pub fn status(&self) -> Status {
        self.message.as_ref().expect(TAKEN).status()
    }

    /// Starts to receive it. If the future is dropped, the message can be matched again.
    pub fn recv<B: BufferMut>(mut self, buffer: B) -> Completion<B> {
        let mut buffer = Lent::new(buffer);
        let (target, message) = (target_of(buffer.get()), self.message.take().expect(TAKEN));
        // SAFETY: the future keeps the buffer until the outcome is taken.
        let started =
            self.worker.with(|core| unsafe { core.receive_claimed(message, target, Loan::Firm) });
        Completion::new(self.worker.clone(), started, buffer)
    }
}

impl Drop for OwnedMessage {
    fn drop(&mut self) {
        if let Some(message) = self.message.take() {
            self.worker.clean_up(|core| core.discard(message));
        }
    }
}

impl std::fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Message").field(&self.status()).finish()
    }
}

impl std::fmt::Debug for OwnedMessage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("OwnedMessage").field(&self.status()).finish()
    }
}
