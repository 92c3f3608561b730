//! Persistent requests: a send or receive that is described once and started many times.

use byway_btl::Convertor;
use byway_pml::{Loan, Mode};

use super::{Owned, Request, State};
use crate::buffer::source_of;
use crate::{Buffer, Envelope, Error, Pattern, Result};

/// What starting a request does.
pub enum Recipe<B> {
    Send(Envelope),
    Receive(Pattern, fn(&mut B) -> Convertor),
}

impl<B: Buffer> Request<'_, B> {
    /// Starts a prepared send or receive, or starts one again once a wait or a test has found it
    /// over. Between two runs its [`buffer`](Self::buffer) may be read and changed.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        if matches!(self.state, State::Pending(_)) {
            return Err(Error::Misuse("the request is still under way"));
        }
        let Some(Owned { buffer, recipe: Some(recipe), .. }) = &mut self.buffer else {
            return Err(Error::Misuse("only a send or a receive can be started again"));
        };
        let loan = self.worker.loan();
        self.state = match *recipe {
            Recipe::Send(envelope) => {
                let (data, loan) = (
                    source_of(buffer.get()),
                    if loan == Loan::Firm { Loan::Cancellable } else { loan },
                );
                // SAFETY: the request gives no access to its buffer while it is pending.
                let started = self
                    .worker
                    .with(|core| unsafe { core.send(envelope, data, Mode::NonBlocking, loan) })?;
                State::of(started, envelope.status(data.remaining()))
            }
            Recipe::Receive(pattern, describe) => {
                let target = describe(buffer.get());
                // SAFETY: as above.
                let started = self
                    .worker
                    .with(|core| unsafe { core.receive_returnably(pattern, target, loan) })?;
                started.map_or_else(|error| State::over(Err(error)), State::Pending)
            }
        };
        Ok(())
    }

    #[inline]
    pub(crate) fn begun(mut self) -> Self {
        if let Err(forked) = self.start() {
            self.state = State::over(Err(forked));
        }
        self
    }
}
