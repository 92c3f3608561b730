//! Attaching to a peer's window, and put and get.

use byway_pml::{Access, Action, AttachmentId, KeyId, OpId};

use super::waiter::{Waiter, block};
use crate::buffer::{source_of, target_of};
use crate::transport::{Core, Worker};
use crate::{
    Buffer, BufferMut, Endpoint, Error, MAX_OUTSTANDING, Peer, Place, RemoteWindow, Request,
    Result, Source, Target,
};

/// How many operations of a batch are checked in one stay in the engine, or started between two yields.
pub(super) const BATCH_STEP: usize = 256;

impl Endpoint {
    /// Opens a window by the bytes of a [`Key`](crate::Key), whose owner must be a peer or this
    /// endpoint. The owner checks the key, without making a call.
    pub fn attach(&self, key: &[u8]) -> Result<RemoteWindow> {
        block(attach(self, |core| core.attach(key)))
    }

    /// As [`attach`](Self::attach), but fetches the key from its owner by its [id](crate::Key::id).
    pub fn attach_by_id(&self, owner: Peer, id: u64) -> Result<RemoteWindow> {
        block(attach(self, |core| core.attach_by_id(owner, KeyId(id))))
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
        let (id, at, data) = (window.id_at(&self.worker)?, at.into(), data.into().convertor());
        // SAFETY: the data is borrowed until the outcome is taken.
        self.worker.run(
            #[inline(always)]
            |core, loan| unsafe { core.put(id, at, data, loan) },
        )
    }

    /// Fills `buffer` from a window.
    #[inline(always)]
    pub fn get<'a>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        buffer: impl Into<Target<'a>>,
    ) -> Result<()> {
        let (id, at, buffer) =
            (window.id_at(&self.worker)?, at.into(), buffer.into().into_convertor());
        // SAFETY: the buffer is borrowed until the outcome is taken.
        self.worker.run(
            #[inline(always)]
            |core, loan| unsafe { core.get(id, at, buffer, loan) },
        )
    }

    /// Does many puts, each to its own offset, all at once. If one is refused, none is done.
    pub fn put_batch(&self, window: &RemoteWindow, puts: &[(usize, Source)]) -> Result<()> {
        check_batch(
            &self.worker,
            window,
            puts.iter().map(|(at, data)| (*at, Action::Put(data.convertor()))),
        )?;
        self.scope(|scope| {
            puts.iter().try_for_each(|&(at, data)| scope.put(window, at, data).map(drop))
        })
    }

    /// Does many gets, each from its own offset, all at once. If one is refused, none is done.
    pub fn get_batch(&self, window: &RemoteWindow, gets: &mut [(usize, Target)]) -> Result<()> {
        let batch =
            gets.iter_mut().map(|(at, into)| (*at, Action::Get(into.reborrow().into_convertor())));
        check_batch(&self.worker, window, batch)?;
        self.scope(|scope| {
            gets.iter_mut()
                .try_for_each(|(at, into)| scope.get(window, *at, into.reborrow()).map(drop))
        })
    }

    /// Starts a [`put`](Self::put) of a buffer, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_put<'a, B: Buffer>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        buffer: B,
    ) -> Request<'_, B> {
        let (id, at) = (window.id_at(&self.worker), at.into());
        // SAFETY: the request keeps the buffer until the outcome is taken.
        Request::begin(
            &self.worker,
            (window.owner(), buffer),
            source_of,
            |core, memory, loan| unsafe { core.put(id?, at, memory, loan) },
        )
    }

    /// Starts a [`get`](Self::get) into a buffer, which the request gives back.
    #[must_use = "the request reports the outcome, and holds the buffer"]
    pub fn start_get<'a, B: BufferMut>(
        &self,
        window: &RemoteWindow,
        at: impl Into<Place<'a>>,
        buffer: B,
    ) -> Request<'_, B> {
        let (id, at) = (window.id_at(&self.worker), at.into());
        // SAFETY: the request keeps the buffer until the outcome is taken.
        Request::begin(
            &self.worker,
            (window.owner(), buffer),
            target_of,
            |core, memory, loan| unsafe { core.get(id?, at, memory, loan) },
        )
    }
}

pub(super) async fn attach(
    waiter: &impl Waiter,
    start: impl FnOnce(&mut Core) -> Result<(AttachmentId, OpId)>,
) -> Result<RemoteWindow> {
    let (id, operation) = waiter.worker().with(start)??;
    // From here on the window releases the attachment, however this ends.
    let mut window = RemoteWindow::new(waiter.worker(), id)?;
    waiter.finish(operation, ()).await.0?;
    window.learn_size().map(|()| window)
}

/// Says why any of a batch of puts or gets would be refused.
pub(super) fn check_batch(
    worker: &Worker,
    window: &RemoteWindow,
    batch: impl ExactSizeIterator<Item = (usize, Action)>,
) -> Result<()> {
    if batch.len() > MAX_OUTSTANDING / 2 {
        return Err(Error::Misuse("a batch can have at most 100,000 operations"));
    }
    let (id, mut batch) = (window.id_at(worker)?, batch.peekable());
    while batch.peek().is_some() {
        let step = Vec::from_iter(batch.by_ref().take(BATCH_STEP));
        let check = |core: &mut Core| {
            step.iter().try_for_each(|&(at, action)| {
                core.check_access(&Access::new(id, at.into(), action))
            })
        };
        worker.with(check)??;
    }
    Ok(())
}
