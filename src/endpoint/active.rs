//! Active messages: the tag names a handler at the receiver, which runs it when it serves.

use std::collections::HashMap;

use byway_pml::Context;

use crate::transport::Core;
use crate::{Buffer, Endpoint, Envelope, Error, Request, Result, Source, Status, Tag};

type Handler<'h> = Box<dyn FnMut(&Endpoint, Status, &[u8]) -> Result<()> + 'h>;

/// The functions that active messages call, by tag.
///
/// A handler runs only inside [`Endpoint::serve`] or [`Endpoint::try_serve`], on the thread that
/// called it, and may use the endpoint freely.
///
/// ```
/// # use byway::{Config, Endpoint, Handlers, Tag};
/// # let endpoint = Endpoint::open(&Config::default())?;
/// # let server = endpoint.add_peer(&endpoint.address());
/// const SHOUT: Tag = Tag(1);
/// let mut handlers = Handlers::new(1024);
/// handlers.on(SHOUT, |endpoint, call, text| {
///     endpoint.send((call.source, SHOUT), &text.to_ascii_uppercase())
/// });
///
/// endpoint.send_active((server, SHOUT), "hello")?;
/// endpoint.serve(&mut handlers)?;
/// assert_eq!(endpoint.recv_vec((server, SHOUT), 1024)?.0, b"HELLO");
/// # Ok::<(), byway::Error>(())
/// ```
pub struct Handlers<'h> {
    by_tag: HashMap<Tag, Handler<'h>>,
    limit: usize,
    /// Reused for each call's bytes.
    payload: Vec<u8>,
}

impl<'h> Handlers<'h> {
    /// No handlers yet. A call of more than `limit` bytes is discarded, and reported as
    /// [`Error::Truncated`].
    pub fn new(limit: usize) -> Self {
        Self { by_tag: HashMap::new(), limit, payload: Vec::new() }
    }

    /// Sets the handler for a tag. It gets the endpoint, the call's status and its bytes.
    pub fn on(
        &mut self,
        tag: Tag,
        handler: impl FnMut(&Endpoint, Status, &[u8]) -> Result<()> + 'h,
    ) -> &mut Self {
        self.by_tag.insert(tag, Box::new(handler));
        self
    }

    /// Takes the next call that is all here, and its bytes.
    pub(super) fn next_call(&mut self, core: &mut Core) -> Option<Result<Status>> {
        core.next_call(self.limit, &mut self.payload)
    }

    /// Runs the handler for a call whose bytes are in `payload`.
    pub(super) fn run(&mut self, endpoint: &Endpoint, call: Result<Status>) -> Result<Status> {
        let status = match call {
            Ok(status) | Err(Error::Truncated { status, .. }) => status,
            Err(error) => return Err(error),
        };
        let handler = self.by_tag.get_mut(&status.tag).ok_or(Error::NoHandler(status))?;
        handler(endpoint, call?, &self.payload).map(|()| status)
    }
}

impl Endpoint {
    /// Sends a message to the peer's handler for its tag. No receive can match it.
    pub fn send_active<'a>(
        &self,
        to: impl Into<Envelope>,
        data: impl Into<Source<'a>>,
    ) -> Result<()> {
        self.send(Context::ACTIVE.envelope(to.into()), data)
    }

    /// Starts a [`send_active`](Self::send_active) of a buffer, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_send_active<B: Buffer>(
        &self,
        to: impl Into<Envelope>,
        buffer: B,
    ) -> Request<'_, B> {
        self.start_send(Context::ACTIVE.envelope(to.into()), buffer)
    }

    /// Waits for an active message, runs its handler, and describes the call. An error concerns
    /// that one call, or is the handler's own, so serving can go on. Each sender's calls run in order,
    /// and one that is slow to deliver a long call holds up no other sender.
    pub fn serve(&self, handlers: &mut Handlers) -> Result<Status> {
        let call = self.worker.wait(|core| handlers.next_call(core));
        handlers.run(self, call?)
    }

    /// As [`serve`](Self::serve), but does not wait.
    pub fn try_serve(&self, handlers: &mut Handlers) -> Result<Option<Status>> {
        let call = self.worker.test(|core| handlers.next_call(core))?;
        call.map(|call| handlers.run(self, call)).transpose()
    }
}
