//! Persistent requests: a send or receive that is described once and started many times.

use byway_btl::Target;
use byway_pml::Mode;

use super::{Buffer, BufferMut, Owned, Request, State};
use crate::{Endpoint, Envelope, Error, Pattern, Result};

/// What starting a request does.
pub enum Recipe<B> {
    Send(Envelope),
    Receive(Pattern, fn(&mut B) -> Target<'_>),
}

impl Endpoint {
    /// Describes a send, for [`Request::start`].
    #[inline]
    #[must_use = "nothing is sent until the request is started"]
    pub fn prepare_send<B: Buffer>(&self, to: impl Into<Envelope>, buffer: B) -> Request<'_, B> {
        Request::owning(self, State::Unstarted, buffer, Some(Recipe::Send(to.into())))
    }

    /// Describes a receive, for [`Request::start`].
    #[inline]
    #[must_use = "nothing is received until the request is started"]
    pub fn prepare_recv<B: BufferMut>(
        &self,
        from: impl Into<Pattern>,
        buffer: B,
    ) -> Request<'_, B> {
        Request::owning(
            self,
            State::Unstarted,
            buffer,
            Some(Recipe::Receive(from.into(), B::target)),
        )
    }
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
        let mut engine = self.endpoint.handle.enter()?;
        self.state = match *recipe {
            Recipe::Send(envelope) => {
                let data = buffer.source().convertor();
                // SAFETY: the request gives no access to its buffer while it is pending.
                let started = unsafe { engine.send(envelope, data, Mode::NonBlocking) };
                State::of(started, envelope.status(data.remaining()))
            }
            Recipe::Receive(pattern, target) => {
                // SAFETY: as above.
                let started =
                    unsafe { engine.receive_returnably(pattern, target(buffer).into_convertor()) };
                started.map_or_else(|error| State::over(Err(error)), State::Pending)
            }
        };
        Ok(())
    }

    #[inline]
    pub(super) fn begun(mut self) -> Self {
        if let Err(forked) = self.start() {
            self.state = State::over(Err(forked));
        }
        self
    }
}
