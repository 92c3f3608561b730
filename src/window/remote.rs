//! A peer's window: attaching to it, and put and get.

use byway_pml::{AttachmentId, Entered, KeyId, RequestId, Route, Visitor};

use crate::transport::AnyBtl;
use crate::{
    Buffer, BufferMut, Endpoint, Envelope, Error, Peer, Place, Request, Result, Rights, Scope,
    Source, Status, Tag, Target,
};

/// The part of a peer's [`Window`](crate::Window) that a key opens, as the endpoint that
/// [attached](Endpoint::attach) it sees it.
///
/// A [`Place`] in it is an offset in bytes, or an offset and a [`Strided`](crate::Strided) layout.
/// An operation that is refused has changed nothing, and later ones are unharmed.
pub struct RemoteWindow {
    visitor: Visitor<AnyBtl>,
    id: AttachmentId,
    owner: Peer,
    len: usize,
    pub(super) has_nic_atomics: bool,
}

impl RemoteWindow {
    /// The peer whose memory it is.
    #[inline]
    pub fn owner(&self) -> Peer {
        self.owner
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(super) fn id_at(&self, endpoint: &Endpoint) -> Result<AttachmentId> {
        if !endpoint.handle.is_visited_by(&self.visitor) {
            return Err(Error::Misuse("another endpoint attached the window"));
        }
        Ok(self.id)
    }

    #[inline(always)]
    pub(super) fn status(&self, len: usize) -> Status {
        Envelope::new(self.owner, Tag(0)).status(len)
    }
}

impl Drop for RemoteWindow {
    fn drop(&mut self) {
        self.visitor.enter().into_iter().for_each(|mut engine| engine.release_attachment(self.id));
    }
}

impl std::fmt::Debug for RemoteWindow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RemoteWindow({} bytes of {})", self.len, self.owner)
    }
}

impl Endpoint {
    /// Opens a window by the bytes of a [`Key`](crate::Key), whose owner must be a peer or this
    /// endpoint. The owner checks the key, without making a call.
    pub fn attach(&self, key: &[u8]) -> Result<RemoteWindow> {
        let attaching = self.handle.enter()?.attach(key)?;
        self.finish_attaching(attaching)
    }

    /// As [`attach`](Self::attach), but fetches the key from its owner by its [id](crate::Key::id).
    pub fn attach_by_id(&self, owner: Peer, id: u64) -> Result<RemoteWindow> {
        let attaching = self.handle.enter()?.attach_by_id(owner, KeyId(id))?;
        self.finish_attaching(attaching)
    }

    fn finish_attaching(&self, (id, request): (AttachmentId, RequestId)) -> Result<RemoteWindow> {
        let attached = self.handle.finish_or_orphan(self.handle.enter()?, request);
        let (owner, len, has_nic_atomics) = self.handle.enter()?.describe_attachment(id);
        let window =
            RemoteWindow { visitor: self.handle.visitor(), id, owner, len, has_nic_atomics };
        attached.map(|_| window)
    }

    /// Waits for an operation on a borrowed buffer, if it has a request.
    #[inline(always)]
    pub(super) fn finish(&self, engine: Entered<AnyBtl>, started: Option<RequestId>) -> Result<()> {
        let Some(request) = started else { return Ok(()) };
        self.handle.finish_rare(engine, request).map(drop)
    }

    /// Writes to a window, and returns when `data` may be changed. A [`flush`](Self::flush) makes
    /// the bytes visible there.
    #[inline(always)]
    pub fn put<'a>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        data: impl Into<Source<'a>>,
    ) -> Result<()> {
        self.put_by(window, at.into(), data.into(), Route::Fastest)
    }

    #[inline(always)]
    pub(super) fn put_by(
        &self,
        window: &RemoteWindow,
        at: Place,
        data: Source,
        route: Route,
    ) -> Result<()> {
        let id = window.id_at(self)?;
        let mut engine = self.handle.enter()?;
        // SAFETY: the data is borrowed until the outcome is taken.
        let started = unsafe { engine.put(id, at, data.convertor(), route)? };
        self.finish(engine, started)
    }

    /// Fills `buffer` from a window.
    #[inline(always)]
    pub fn get<'a>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        buffer: impl Into<Target<'a>>,
    ) -> Result<()> {
        let (id, at, buffer) = (window.id_at(self)?, at.into(), buffer.into().into_convertor());
        let mut engine = self.handle.enter()?;
        // SAFETY: the buffer is borrowed until the outcome is taken.
        let started = unsafe { engine.get(id, at, buffer)? };
        self.finish(engine, started)
    }

    /// Does many puts, each to its own offset, all at once. If one is refused, none is done.
    pub fn put_batch(&self, window: &RemoteWindow, puts: &[(usize, Source)]) -> Result<()> {
        self.check_batch(window, Rights::WRITE, puts.iter().map(|(at, data)| (*at, data.len())))?;
        self.scope(|scope| {
            puts.iter().try_for_each(|&(at, data)| scope.put(window, at, data).map(drop))
        })
    }

    /// Does many gets, each from its own offset, all at once. If one is refused, none is done.
    pub fn get_batch(&self, window: &RemoteWindow, gets: &mut [(usize, Target)]) -> Result<()> {
        self.check_batch(window, Rights::READ, gets.iter().map(|(at, into)| (*at, into.len())))?;
        self.scope(|scope| {
            gets.iter_mut()
                .try_for_each(|(at, into)| scope.get(window, *at, into.reborrow()).map(drop))
        })
    }

    fn check_batch(
        &self,
        window: &RemoteWindow,
        right: Rights,
        mut ranges: impl ExactSizeIterator<Item = (usize, usize)>,
    ) -> Result<()> {
        if ranges.len() > crate::MAX_OUTSTANDING / 2 {
            return Err(Error::Misuse("a batch can have at most 100,000 operations"));
        }
        let (id, mut engine) = (window.id_at(self)?, self.handle.enter()?);
        ranges.try_for_each(|(at, len)| engine.check_access(id, (at.into(), len), (right, 1)))
    }

    /// Starts a [`put`](Self::put) of a buffer, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_put<'a, B: Buffer>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        buffer: B,
    ) -> Request<'_, B> {
        let (at, data) = (at.into(), buffer.source().convertor());
        // SAFETY: the request keeps the buffer until the outcome is taken.
        let start = |id| unsafe { self.handle.enter()?.put(id, at, data, Route::Fastest) };
        let started = window.id_at(self).and_then(start);
        Request::of(self, started, window.status(data.remaining()), buffer)
    }

    /// Starts a [`get`](Self::get) into a buffer, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_get<'a, B: BufferMut>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        mut buffer: B,
    ) -> Request<'_, B> {
        let (at, into) = (at.into(), buffer.target().into_convertor());
        // SAFETY: the request keeps the buffer until the outcome is taken.
        let started =
            window.id_at(self).and_then(|id| unsafe { self.handle.enter()?.get(id, at, into) });
        Request::of(self, started, window.status(into.remaining()), buffer)
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a [`put`](Endpoint::put).
    #[inline]
    pub fn put<'a>(
        &'scope self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        data: impl Into<Source<'scope>>,
    ) -> Result<Request<'scope>> {
        let (id, at, data) = (window.id_at(self.endpoint())?, at.into(), data.into().convertor());
        let mut engine = self.endpoint().handle.enter()?;
        // SAFETY: the data is borrowed until the scope has taken the outcome.
        let started = unsafe { engine.put(id, at, data, Route::Fastest)? };
        Ok(self.adopt(engine, started, window.status(data.remaining())))
    }

    /// Starts a [`get`](Endpoint::get).
    #[inline]
    pub fn get<'a>(
        &'scope self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        buffer: impl Into<Target<'scope>>,
    ) -> Result<Request<'scope>> {
        let (id, at) = (window.id_at(self.endpoint())?, at.into());
        let buffer = buffer.into().into_convertor();
        let mut engine = self.endpoint().handle.enter()?;
        // SAFETY: the buffer is borrowed until the scope has taken the outcome.
        let started = unsafe { engine.get(id, at, buffer)? };
        Ok(self.adopt(engine, started, window.status(buffer.remaining())))
    }
}
