//! Requests: the state of operations in flight.
//!
//! A request is complete when it awaits nothing and nothing holds it. Until then its buffer belongs
//! to the engine. A slot is left clean when it is freed, so starting a request writes little.

use std::collections::VecDeque;
use std::task::Waker;

use byway_btl::Convertor;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::bml::Grant;
use crate::connection::Connection;
use crate::envelope::Until;
use crate::error::Violation;
use crate::window::Afterwards;
use crate::{AttachmentId, Context, Error, KeyId, Peer, Result, Status};

/// Names a request, to the caller and on the wire. It is not valid after its outcome is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(8))]
pub struct RequestId {
    pub(crate) index: u32,
    generation: u32,
}

impl RequestId {
    /// A small number that no other request has until this one's outcome is taken.
    #[inline(always)]
    pub fn slot(self) -> usize {
        self.index as usize
    }
}

/// What a request needs from outside before it can complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaits {
    Nothing,
    /// A message. It is in the posted queue.
    Match,
    /// Its turn in the connection's backlog.
    Turn,
    /// The peer's word that it is over.
    Word,
    /// This many more bytes.
    Bytes(usize),
}

/// What must be done when a request is over. Any sequel counts against its connection's limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sequel {
    #[default]
    None,
    /// Nothing but that count.
    Send,
    /// Tell the sender of this rendezvous, and the connection's race if it is in that.
    Finish { send: RequestId, is_raced: bool },
    /// Map the window if it can be.
    Attach(AttachmentId),
    /// Let go of the attachment.
    Access(AttachmentId),
    /// Note that this many of the connection's puts are visible, and perhaps tell the peer.
    Flush { puts: u64, then: Afterwards },
    /// Let go of our own key, by which a peer's get was served.
    Serve(KeyId),
    /// Let go of the request that this is a part of, or else go on to its part at offset `next`.
    Part { whole: RequestId, next: Option<usize> },
}

/// Who hears of the completion, if it is neither a caller that asks nor the queue.
enum Watcher {
    Task(Waker),
    /// Nobody: the request frees itself, and what it was given to keep alive.
    Nobody(Box<dyn Send>),
}

/// The user's code, which may use the endpoint and so runs only once the engine has been left.
pub enum Deferred {
    Wake(Waker),
    Forget(Waker),
    Drop(Box<dyn Send>),
}

impl Deferred {
    pub fn run(self) {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::Forget(waker) => drop(waker),
            Self::Drop(kept) => drop(kept),
        }
    }
}

/// It fills two cache lines, so that thousands of posted receives stay in a core's own cache.
#[repr(align(64))]
pub struct Request {
    id: RequestId,
    is_pending: bool,
    has_failed: bool,
    /// Once complete, it joins the finished ones.
    is_queued: bool,
    /// It is queued, or has a watcher.
    is_watched: bool,
    pub context: Context,
    pub until: Until,
    /// The transfers and in-place sends that use the buffer.
    pub holds: u32,
    pub awaits: Awaits,
    /// It stays at its start; each use takes a slice of it.
    pub buffer: Convertor,
    /// While the request is pending, `source` is the peer that it depends on.
    pub status: Status,
    /// The slot that fell vacant before this one did.
    next_vacant: u32,
    pub extras: Box<Extras>,
}

const _: () = assert!(size_of::<Request>() == 128);

/// What a plain eager receive never touches. It stays with the slot.
#[derive(Default)]
pub struct Extras {
    error: Option<Error>,
    watcher: Option<Watcher>,
    pub sequel: Sequel,
    /// The buffer's registrations.
    pub grant: Grant,
    /// The buffer itself, if the send was injected.
    pub copy: Vec<u8>,
}

impl Request {
    /// Sets the outcome, unless there is an earlier failure.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.has_failed = true;
        self.extras.error.get_or_insert(error);
    }

    #[cold]
    fn take_failure(&mut self) -> Error {
        let (status, capacity) = (self.status, self.buffer.remaining());
        self.has_failed = false;
        self.extras.error.take().unwrap_or(Error::Truncated { status, capacity })
    }

    /// Takes on a matched message.
    #[inline(always)]
    pub fn accept(&mut self, status: Status) {
        self.status = status;
        self.awaits = Awaits::Nothing;
    }

    #[inline(always)]
    fn has_succeeded(&self) -> bool {
        !self.has_failed && self.status.len <= self.buffer.remaining()
    }

    #[inline(always)]
    fn vacate(&mut self, vacant: &mut u32) {
        let RequestId { index, generation } = self.id;
        self.id = RequestId { index, generation: generation.wrapping_add(1) };
        self.next_vacant = std::mem::replace(vacant, index);
    }

    /// As much of its message as the buffer holds.
    pub fn received_len(&self) -> usize {
        self.status.len.min(self.buffer.remaining())
    }

    /// Counts `len` bytes as arrived.
    pub fn count_bytes(&mut self, len: usize) -> Result<(), Violation> {
        self.awaits = match self.awaits {
            Awaits::Bytes(left) if left == len => Awaits::Nothing,
            Awaits::Bytes(left) if left > len => Awaits::Bytes(left - len),
            _ => return Err(Violation("more data than was asked for")),
        };
        Ok(())
    }
}

#[derive(Default)]
pub struct Requests {
    slots: Vec<Request>,
    /// The slot that last fell vacant, or if none is, the number of slots.
    vacant: u32,
    /// Requests that are over but for their sequel.
    pub retiring: Vec<RequestId>,
    pub deferred: Vec<Deferred>,
    pub finished: VecDeque<RequestId>,
    /// The pending requests that a task waits for.
    pub tasks: usize,
}

impl Requests {
    /// Starts a request that depends on `peer`. The caller sets what it awaits.
    #[inline(always)]
    pub fn start(&mut self, peer: Peer, buffer: Convertor) -> (RequestId, &mut Request) {
        if self.vacant as usize >= self.slots.len() {
            self.grow();
        }
        let request = &mut self.slots[self.vacant as usize];
        self.vacant = request.next_vacant;
        request.is_pending = true;
        request.buffer = buffer;
        request.status.source = peer;
        (request.id, request)
    }

    /// Starts a request that has a sequel, and so counts as one of the connection's operations.
    pub fn start_operation(
        &mut self,
        connection: &mut Connection,
        buffer: Convertor,
        sequel: Sequel,
    ) -> (RequestId, &mut Request) {
        connection.operations += 1;
        let (id, request) = self.start(connection.peer, buffer);
        request.status = Status::plain(connection.peer, buffer.remaining());
        request.extras.sequel = sequel;
        (id, request)
    }

    #[cold]
    fn grow(&mut self) {
        let index = self.vacant;
        self.slots.push(Request {
            id: RequestId { index, generation: 0 },
            is_pending: false,
            context: Context::USER,
            until: Until::Sent,
            holds: 0,
            awaits: Awaits::Nothing,
            buffer: Convertor::EMPTY,
            status: Status::plain(Peer::ANY, 0),
            extras: Box::default(),
            next_vacant: index.checked_add(1).expect("memory runs out first"),
            has_failed: false,
            is_queued: false,
            is_watched: false,
        });
    }

    /// The slot that the next request to start will have.
    pub fn next_index(&self) -> u32 {
        self.vacant
    }

    /// The request in a slot, as a completion token names it.
    pub fn id_at(&self, index: u32) -> RequestId {
        self.slots[index as usize].id
    }

    /// A pending request that a peer has named, and has the right to.
    pub fn named_by(&mut self, peer: Peer, id: RequestId) -> Result<&mut Request, Violation> {
        let is_theirs = |request: &&mut Request| {
            request.id == id && request.is_pending && request.status.source == peer
        };
        let found = self.slots.get_mut(id.index as usize).filter(is_theirs);
        found.ok_or(Violation("the name of a request that it has no part in"))
    }

    /// The pending requests that `wanted` picks by the peer that they depend on.
    pub fn pending(&self, wanted: impl Fn(Peer) -> bool) -> Vec<RequestId> {
        let pending =
            self.slots.iter().filter(|slot| slot.is_pending && wanted(slot.status.source));
        pending.map(|request| request.id).collect()
    }

    /// Whether the request's outcome has yet to be taken.
    #[inline(always)]
    pub fn exists(&self, id: RequestId) -> bool {
        self.slots.get(id.index as usize).is_some_and(|request| request.id == id)
    }

    #[inline(always)]
    pub fn is_pending(&self, id: RequestId) -> bool {
        self.slots.get(id.index as usize).is_some_and(|slot| slot.id == id && slot.is_pending)
    }

    /// Moves a request towards completion, if nothing is left that it needs.
    #[inline]
    pub fn settle(&mut self, id: RequestId) {
        let request = &self[id];
        if request.awaits == Awaits::Nothing && request.holds == 0 {
            match request.extras.sequel {
                Sequel::None => self.complete(id),
                _ => self.retiring.push(id),
            }
        }
    }

    /// Takes away one hold.
    pub fn release(&mut self, id: RequestId) {
        self[id].holds -= 1;
        self.settle(id);
    }

    /// Completes a receive with a whole message, or as much of it as fits.
    #[inline(always)]
    pub fn deliver(&mut self, id: RequestId, status: Status, bytes: &[u8]) {
        let request = &mut self[id];
        request.accept(status);
        request.is_pending = false;
        // SAFETY: the receive was pending, and nobody has heard otherwise, so its buffer is ours.
        unsafe { request.buffer.overwrite(bytes) };
        if request.is_watched {
            self.tell_watcher(id);
        }
    }

    /// Completes a request that has no sequel and no registration left.
    #[inline(always)]
    pub fn complete(&mut self, id: RequestId) {
        let request = &mut self[id];
        request.is_pending = false;
        if request.is_watched {
            self.tell_watcher(id);
        }
    }

    #[inline(never)]
    fn tell_watcher(&mut self, id: RequestId) {
        let request = &mut self[id];
        request.is_watched = false;
        if std::mem::take(&mut request.is_queued) {
            self.finished.push_back(id);
        } else {
            self.release_watcher(id);
        }
    }

    #[cold]
    fn release_watcher(&mut self, id: RequestId) {
        match self.replace_watcher(id, None) {
            None => {}
            Some(Watcher::Task(waker)) => self.deferred.push(Deferred::Wake(waker)),
            Some(Watcher::Nobody(keep)) => self.discard(id, keep),
        }
    }

    /// Frees a complete request that nobody watches.
    fn discard(&mut self, id: RequestId, keep: Box<dyn Send>) {
        self.take(id);
        if size_of_val(&*keep) > 0 {
            self.deferred.push(Deferred::Drop(keep));
        }
    }

    fn replace_watcher(&mut self, id: RequestId, watcher: Option<Watcher>) -> Option<Watcher> {
        self.tasks += usize::from(matches!(watcher, Some(Watcher::Task(_))));
        let old = std::mem::replace(&mut self[id].extras.watcher, watcher);
        self.tasks -= usize::from(matches!(old, Some(Watcher::Task(_))));
        old
    }

    /// Has `waker` woken when the pending request completes.
    pub fn watch(&mut self, id: RequestId, waker: Waker) {
        self.hand_over(id, Watcher::Task(waker));
    }

    /// Has a request that nobody watches join the finished ones once it is complete.
    #[inline(always)]
    pub fn queue(&mut self, id: RequestId) {
        match &mut self[id] {
            request if request.is_pending => (request.is_watched, request.is_queued) = (true, true),
            _ => self.finished.push_back(id),
        }
    }

    fn hand_over(&mut self, id: RequestId, watcher: Watcher) {
        (self[id].is_watched, self[id].is_queued) = (true, false);
        if let Some(Watcher::Task(waker)) = self.replace_watcher(id, Some(watcher)) {
            self.deferred.push(Deferred::Forget(waker));
        }
    }

    /// Lets a request free itself, and `keep`, when it completes.
    pub fn orphan(&mut self, id: RequestId, keep: Box<dyn Send>) {
        if self.is_pending(id) {
            self.hand_over(id, Watcher::Nobody(keep));
        } else {
            self.discard(id, keep);
        }
    }

    /// Takes the oldest finished request if it succeeded, with no [`Error`] to carry about.
    #[inline(always)]
    pub fn take_success(&mut self) -> Option<(RequestId, Status)> {
        let id = *self.finished.front()?;
        let request = &mut self.slots[id.slot()];
        if !request.has_succeeded() {
            return None;
        }
        request.vacate(&mut self.vacant);
        self.finished.pop_front();
        Some((id, request.status))
    }

    /// Frees the first of `ids`, up to one that has not succeeded, and says how many that was.
    #[inline(never)]
    pub fn take_successes(&mut self, ids: &[RequestId]) -> usize {
        let (slots, mut vacant) = (&mut self.slots[..], self.vacant);
        let take = |id: &&RequestId| {
            let slot = slots.get_mut(id.slot());
            slot.filter(|it| it.id == **id && !it.is_pending && it.has_succeeded())
                .map(|request| request.vacate(&mut vacant))
                .is_some()
        };
        let taken = ids.iter().take_while(take).count();
        self.vacant = vacant;
        taken
    }

    /// The outcome of a request if it is complete, which frees it.
    #[inline(always)]
    pub fn take(&mut self, id: RequestId) -> Option<Result<Status>> {
        let slot = self.slots.get_mut(id.index as usize);
        let request = slot.filter(|request| !request.is_pending && request.id == id)?;
        request.vacate(&mut self.vacant);
        Some(if request.has_succeeded() { Ok(request.status) } else { Err(request.take_failure()) })
    }
}

impl std::ops::Index<RequestId> for Requests {
    type Output = Request;

    #[inline(always)]
    fn index(&self, id: RequestId) -> &Request {
        &self.slots[id.index as usize]
    }
}

impl std::ops::IndexMut<RequestId> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, id: RequestId) -> &mut Request {
        &mut self.slots[id.index as usize]
    }
}
