//! What a caller lends to an operation, and on what terms.

use byway_btl::{Convertor, Source};

/// The terms on which a caller lends its buffer, which limit the protocols that may move it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loan {
    /// Any protocol may be used, so a stopped peer can keep the buffer for as long as it is stopped.
    Firm,
    /// The peer gets no key to a send's buffer before a receive has matched it, so the send can be
    /// cancelled without the peer's answer.
    Cancellable,
    /// Neither a peer nor a device is ever given the buffer, so the operation can be abandoned at
    /// any moment. That can cost a copy. Calls that have a deadline use it.
    Recallable,
}

/// The buffer of a message that is about to be sent or received. Whoever made it has promised that it
/// lasts, so the layers that it passes through are safe code.
#[derive(Clone, Copy)]
pub struct Lent(Convertor);

impl Lent {
    /// # Safety
    /// The buffer must be valid now, and until each operation that is started with it has an outcome.
    /// That of a receive must stay unread meanwhile. An injected send has no use for it after its start.
    #[inline(always)]
    pub unsafe fn new(buffer: Convertor) -> Self {
        Self(buffer)
    }

    #[inline(always)]
    pub fn convertor(self) -> Convertor {
        self.0
    }

    #[inline(always)]
    pub fn source(&self) -> Source<'_> {
        // SAFETY: whoever made this has promised that the buffer is valid.
        unsafe { Source::from_convertor(self.0) }
    }
}
