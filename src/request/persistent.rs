//! Persistent requests: a send, receive or collective that is described once and started many times.

use byway_btl::Convertor;
use byway_pml::{Buffers, Collective, Loan, Mode};

use super::{Owned, Request, State};
use crate::{Envelope, Error, Group, Ownable, Pattern, Result};

/// What starting a request does.
pub enum Recipe<B> {
    Send(Envelope, fn(&mut B) -> Convertor),
    Receive(Pattern, fn(&mut B) -> Convertor),
    /// It is an error if its reduction made no sense.
    Collective(Box<(Group, Result<Collective>)>, fn(&mut B) -> Buffers),
}

impl<B: Ownable> Request<'_, B> {
    /// Starts a prepared send, receive or collective, or starts one again once a wait or a test has found it
    /// over. Between two runs its [`buffer`](Self::buffer) may be read and changed.
    #[inline]
    pub fn start(&mut self) -> Result<()> {
        if matches!(self.state, State::Pending(_)) {
            return Err(Error::Misuse("the request is still under way"));
        }
        let Some(Owned { buffer, recipe: Some(recipe), .. }) = &mut self.buffer else {
            return Err(Error::Misuse(
                "only a send, a receive or a collective can be started again",
            ));
        };
        let loan = self.worker.loan();
        self.state = match *recipe {
            Recipe::Collective(ref call, describe) => {
                let (buffers, (group, collective)) = (describe(buffer.get()), &**call);
                // SAFETY: the request gives no access to its buffers while it is pending.
                let started = unsafe {
                    crate::collective::start(
                        self.worker,
                        group,
                        collective,
                        buffers,
                        Mode::NonBlocking,
                    )
                };
                started.map_or_else(|error| State::over(Err(error)), State::Pending)
            }
            Recipe::Send(envelope, describe) => {
                let (data, loan) = (
                    describe(buffer.get()),
                    if loan == Loan::Firm { Loan::Cancellable } else { loan },
                );
                // SAFETY: as above.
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
