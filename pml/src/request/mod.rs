//! Requests: the state of operations in flight.
//!
//! A request is complete when it awaits nothing and nothing holds it. Until then its buffer belongs
//! to the engine. A slot is left clean when it is freed, so starting a request writes little.

mod slots;
mod watcher;

use std::collections::VecDeque;

use byway_btl::Convertor;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::slots::END;
pub use self::watcher::Deferred;
use self::watcher::Watcher;
use crate::bml::Grant;
use crate::connection::Connection;
use crate::engine::Undelivered;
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
    /// The end of a dropped receive, whose message it takes over.
    Dropped(RequestId),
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

/// It fills two cache lines, so that thousands of posted receives stay in a core's own cache.
#[repr(align(64))]
pub struct Request {
    id: RequestId,
    is_pending: bool,
    has_failed: bool,
    /// Once complete, it joins the finished ones.
    is_queued: bool,
    /// It is queued, has a watcher, or must be numbered.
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
    /// What a send has added to its connection's `unattended`.
    pub unattended: usize,
    /// The request's own id, if it is a receive whose message goes back when it is dropped.
    returnable: Option<RequestId>,
    /// That message's number in order of arrival, or 0 while there is none.
    pub order: u64,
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

    #[cold]
    fn report_failure(&mut self, undelivered: &mut Undelivered) -> Error {
        undelivered.reported(self.take_failure())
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

pub struct Requests {
    slots: Vec<Request>,
    /// The slot that last fell vacant, or [`END`].
    vacant: u32,
    /// No request starts in this slot or a later one. It is at most the number of slots.
    limit: u32,
    /// Later than that of any slot which has been freed, so that no id repeats.
    first_generation: u32,
    /// The messages that have been given a number.
    numbered: u64,
    pub undelivered: Undelivered,
    /// Requests that are over but for their sequel.
    pub retiring: Vec<RequestId>,
    pub deferred: Vec<Deferred>,
    pub finished: VecDeque<RequestId>,
    /// The pending requests that a task waits for.
    pub tasks: usize,
}

impl Default for Requests {
    fn default() -> Self {
        let (slots, undelivered, retiring, deferred, finished) = Default::default();
        let (vacant, limit, first_generation, numbered, tasks) = (END, 0, 0, 0, 0);
        Self {
            slots,
            vacant,
            limit,
            first_generation,
            numbered,
            undelivered,
            retiring,
            deferred,
            finished,
            tasks,
        }
    }
}

impl Requests {
    /// Starts a request that depends on `peer`. The caller sets what it awaits.
    #[inline(always)]
    pub fn start(&mut self, peer: Peer, buffer: Convertor) -> (RequestId, &mut Request) {
        let index = self.next_index();
        // SAFETY: the index is below the limit, and so below the number of slots.
        let request = unsafe { self.slots.get_unchecked_mut(index as usize) };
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

    /// The slot that the next request to start will have.
    #[inline(always)]
    pub fn next_index(&mut self) -> u32 {
        if self.vacant >= self.limit {
            self.find_vacancy();
        }
        self.vacant
    }

    /// The number of a message that arrives now.
    pub fn next_order(&mut self) -> u64 {
        self.numbered += 1;
        self.numbered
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
        Some(match request.has_succeeded() {
            true => Ok(request.status),
            false => Err(request.report_failure(&mut self.undelivered)),
        })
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
