//! One operation: its buffer, what it waits for, and its outcome.

use byway_btl::gpu::GpuRef;
use byway_btl::{Convertor, Source};

use super::{Loan, Notify};
use crate::types::{Context, Error, OpId, Peer, Result, Status, Violation};

/// What an operation needs from a peer before it can go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaits {
    Nothing,
    /// A message. The operation is in the queue of posted receives.
    Match,
    /// The peer's FIN or reply.
    Reply,
    /// This many more bytes.
    Bytes(usize),
}

/// The part of the PML that has more to do for an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    /// The operation is a receive that has all of its message, and no longer depends on the sender.
    Gpu,
    Bulk,
    Tag,
    /// The side of `rma` that accesses other endpoints' windows.
    Origin,
    /// The side of `rma` that serves this endpoint's windows.
    Owner,
    Coll,
    /// None has. The operation has no buffer, and is over once nothing holds it.
    Wait,
}

/// What runs when an operation is ready: a layer, and its index for its own state of the operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Continuation(pub Layer, pub usize);

/// How far an operation's caller had come when the protocol ended.
pub(super) enum Ending {
    /// The caller has yet to hear of an outcome.
    Now,
    /// The operation was detached, and the caller has not taken its outcome yet.
    Announced,
    Taken,
}

/// It fills two cache lines, so that thousands of posted receives stay in a core's own cache.
#[repr(align(64))]
pub struct Operation {
    pub(super) id: OpId,
    /// The slot that fell vacant before this one did.
    pub(super) next_vacant: u32,
    is_pending: bool,
    loan: Loan,
    /// It has failed or is detached, so its outcome is in `extras`.
    is_irregular: bool,
    /// Something must be done when it completes.
    pub(super) is_watched: bool,
    /// That is to put it in the queue of finished operations.
    pub(super) is_queued: bool,
    references: u32,
    awaits: Awaits,
    /// It stays at its start, and each use takes a slice of it.
    buffer: Convertor,
    /// Until the operation ends, `source` is the peer that it depends on.
    status: Status,
    pub(super) extras: Box<Extras>,
}

const _: () = assert!(size_of::<Operation>() == 128);

/// What a plain eager receive never touches. It stays with the slot.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) notify: Notify,
    continuation: Option<Continuation>,
    is_in_ready_list: bool,
    error: Option<Error>,
    /// The protocol runs on, though the caller has an outcome.
    is_detached: bool,
    is_taken: bool,
    is_severed: bool,
    /// `None` until any of the data may have moved.
    progress: Option<usize>,
    /// The buffer, once the operation has a copy of its own.
    copy: Option<Vec<u8>>,
    /// The bytes of an eager message that are not in the buffer yet, as that is a GPU's.
    kept: Vec<u8>,
    /// The last operation in this slot for which a GPU's stream was made to wait.
    stream_holder: Option<OpId>,
    /// For a receive that has a message, its own id, the message's context, and when it arrived.
    /// The time is 0 until there is a message.
    arrival: Option<(OpId, Context, u64)>,
}

impl Operation {
    pub(super) fn vacant(id: OpId, next_vacant: u32) -> Self {
        Self {
            id,
            next_vacant,
            is_pending: false,
            loan: Loan::Firm,
            is_irregular: false,
            is_watched: false,
            is_queued: false,
            references: 0,
            awaits: Awaits::Nothing,
            buffer: Convertor::EMPTY,
            status: Status::plain(Peer::ANY, 0),
            extras: Box::default(),
        }
    }

    #[inline(always)]
    pub(super) fn begin(&mut self, peer: Peer, buffer: Convertor, loan: Loan) {
        (self.is_pending, self.loan, self.buffer, self.status.source) = (true, loan, buffer, peer);
    }

    #[inline(always)]
    pub fn id(&self) -> OpId {
        self.id
    }

    pub fn peer(&self) -> Peer {
        self.status.source
    }

    #[inline(always)]
    pub fn status(&self) -> Status {
        self.status
    }

    #[inline(always)]
    pub fn set_status(&mut self, status: Status) {
        self.status = status;
    }

    /// Replaces the word that an atomic has yielded, which is the data of the status.
    pub fn replace_word(&mut self, word: Option<u64>) -> Option<u64> {
        std::mem::replace(&mut self.status.data, word)
    }

    pub fn loan(&self) -> Loan {
        self.loan
    }

    /// Notes that a BTL has been given the buffer, whatever the terms were.
    pub fn make_firm(&mut self) {
        self.loan = Loan::Firm;
    }

    pub fn awaits(&self) -> Awaits {
        self.awaits
    }

    #[inline(always)]
    pub fn expect(&mut self, awaits: Awaits) {
        self.awaits = awaits;
    }

    /// Has the operation wait for `len` bytes, besides those that it waits for already.
    pub fn expect_bytes(&mut self, len: usize) {
        match &mut self.awaits {
            Awaits::Bytes(left) => *left += len,
            _ if len == 0 => {}
            awaits => *awaits = Awaits::Bytes(len),
        }
    }

    pub(super) fn count_bytes(&mut self, len: usize) -> Result<(), Violation> {
        self.awaits = match self.awaits {
            Awaits::Bytes(left) if left == len => Awaits::Nothing,
            Awaits::Bytes(left) if left > len => Awaits::Bytes(left - len),
            _ => return Err(Violation("more data than was asked for")),
        };
        Ok(())
    }

    pub fn continuation(&self) -> Option<Continuation> {
        self.extras.continuation
    }

    pub fn set_continuation(&mut self, continuation: Option<Continuation>) {
        self.extras.continuation = continuation;
    }

    /// The index of the operation's state in `layer`, if its continuation is there.
    pub fn index_in(&self, layer: Layer) -> Option<usize> {
        self.extras.continuation.filter(|it| it.0 == layer).map(|it| it.1)
    }

    pub(super) fn add_reference(&mut self) {
        self.references += 1;
    }

    pub(super) fn remove_reference(&mut self) {
        self.references -= 1;
    }

    /// How many [`OpRef`](super::OpRef)s hold it.
    pub fn references(&self) -> u32 {
        self.references
    }

    pub fn is_ready(&self) -> bool {
        self.awaits == Awaits::Nothing && self.references == 0
    }

    /// Says whether the operation was not in the ready list yet.
    pub(super) fn enter_ready_list(&mut self) -> bool {
        !std::mem::replace(&mut self.extras.is_in_ready_list, true)
    }

    /// Gives the continuation, unless the operation has been made to wait again meanwhile.
    pub(super) fn leave_ready_list(&mut self) -> Option<Continuation> {
        let was_listed = std::mem::take(&mut self.extras.is_in_ready_list);
        self.extras.continuation.filter(|_| was_listed && self.is_ready())
    }

    /// The whole buffer. Once that is [recalled](Self::is_recalled), only its length is true.
    pub fn buffer(&self) -> Convertor {
        self.buffer
    }

    /// The GPU that has the buffer, if one does.
    #[inline]
    pub fn gpu(&self) -> Option<GpuRef> {
        // SAFETY: as for `slice`.
        unsafe { self.buffer.gpu() }
    }

    /// Gives the operation another part of the memory that is kept for it.
    pub fn set_buffer(&mut self, buffer: Convertor) {
        self.buffer = buffer;
    }

    /// As much of a range of the buffer as exists.
    pub fn slice(&mut self, offset: usize, len: usize) -> Convertor {
        debug_assert!(!self.is_recalled());
        // SAFETY: the caller keeps a buffer's description until the operation has an outcome, and a
        // buffer that is recalled has no description.
        unsafe { self.buffer.slice(offset, len) }
    }

    /// As much of its message as the buffer holds.
    pub fn received_len(&self) -> usize {
        self.status.len.min(self.buffer.remaining())
    }

    /// The memory that the message fills, if the buffer is contiguous.
    pub fn memory(&self) -> Option<*mut [u8]> {
        Some(std::ptr::slice_from_raw_parts_mut(self.buffer.address()?, self.received_len()))
    }

    /// The same, for a peer to put to or get from, so it may be a GPU's.
    pub fn exposable(&self) -> Option<*mut [u8]> {
        // SAFETY: as for `slice`.
        let start = unsafe { self.buffer.addresses() }.address()?;
        Some(std::ptr::slice_from_raw_parts_mut(start, self.received_len()))
    }

    /// Keeps the next bytes of a message for a buffer that is a GPU's, as many as fit there.
    pub fn keep(&mut self, mut bytes: Source) {
        let (start, room) = (self.extras.kept.len(), self.received_len());
        self.extras.kept.resize(room.min(start + bytes.len()), 0);
        bytes.pack(&mut self.extras.kept[start..]);
    }

    pub fn note_held_stream(&mut self) {
        self.extras.stream_holder = Some(self.id);
    }

    /// Whether work on a GPU has been queued to follow it.
    pub fn holds_a_stream(&self) -> bool {
        self.extras.stream_holder == Some(self.id)
    }

    pub fn take_kept(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.extras.kept)
    }

    /// Where `len` bytes that the peer sends for `offset` belong. A recalled buffer takes none.
    pub fn destination(&mut self, offset: usize, len: usize) -> Result<Convertor, Violation> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.buffer.remaining());
        match self.awaits {
            Awaits::Bytes(left) if fits && len <= left => Ok(self.fill(offset, len)),
            _ => Err(Violation("data that was not asked for")),
        }
    }

    /// A range of the buffer that is about to be written. A recalled buffer has none.
    pub fn fill(&mut self, offset: usize, len: usize) -> Convertor {
        self.extras.progress = self.extras.progress.max(Some(offset + len));
        if self.is_recalled() { Convertor::EMPTY } else { self.slice(offset, len) }
    }

    /// Has a receive whose message was withdrawn wait for another.
    pub fn restart(&mut self, source: Peer, context: Context) {
        (self.status, self.awaits) = (Status::plain(source, 0), Awaits::Match);
        self.extras.progress = None;
        self.set_arrival(context, 0);
    }

    /// Notes that the data has begun to move, and that `len` more bytes of it are sure to arrive.
    pub fn advance(&mut self, len: usize) {
        *self.extras.progress.get_or_insert(0) += len;
    }

    /// The bytes that have been [advanced](Self::advance) over, or the end of those that have been
    /// [filled](Self::fill). There is none until the data has begun to move.
    pub fn progress(&self) -> Option<usize> {
        self.extras.progress
    }

    /// Moves the operation to a buffer of its own, of `len` bytes, whose first `filled` are copied
    /// from the caller's. It fails if that memory cannot be had, or if a GPU that has the bytes fails.
    ///
    /// # Safety
    /// The caller's buffer must still be there, and nothing else may be reading or writing it.
    pub unsafe fn copy_buffer(&mut self, len: usize, filled: usize) -> bool {
        let mut copy = Vec::new();
        if copy.try_reserve_exact(len).is_err() {
            return false;
        }
        let own = Convertor::contiguous(copy.as_mut_ptr(), len);
        let from = match self.extras.kept.is_empty() {
            true => self.slice(0, filled),
            false => Source::from(&self.extras.kept).convertor(),
        };
        // SAFETY: the vector has the room, and the caller vouches for the buffer.
        if unsafe { own.copy_now(from) }.is_err() {
            return false;
        }
        (self.buffer, self.loan, self.extras.kept) = (own, Loan::Firm, Vec::new());
        (self.extras.copy, self.is_irregular) = (Some(copy), true);
        true
    }

    /// Whether the buffer is a [copy](Self::copy_buffer).
    pub fn owns_buffer(&self) -> bool {
        self.extras.copy.is_some()
    }

    /// Notes that a receive has matched a message that arrived at `time`. With a time of 0, the
    /// receive has no message yet, and the time of its completion will count.
    pub fn set_arrival(&mut self, context: Context, time: u64) {
        self.extras.arrival = Some((self.id, context, time));
        self.is_watched |= time == 0;
    }

    /// The context of a receive's message and when it arrived, if that is known.
    pub fn arrival(&self) -> Option<(Context, u64)> {
        let arrival = self.extras.arrival.filter(|&(id, _, time)| id == self.id && time != 0);
        arrival.map(|(_, context, time)| (context, time))
    }

    /// Gives a time to a message that the fast path has delivered, since that records none.
    pub(super) fn stamp_arrival(&mut self, now: u64) {
        if let (Some((_, _, time @ 0)), None) = (&mut self.extras.arrival, &self.extras.error) {
            *time = now;
        }
    }

    /// Sets the outcome, unless there is one already.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        if !self.extras.is_detached {
            self.is_irregular = true;
            self.extras.error.get_or_insert(error);
        }
    }

    /// Takes back the error that was to be the outcome.
    pub fn clear_error(&mut self) {
        self.extras.error = None;
    }

    pub fn error(&self) -> Option<&Error> {
        self.extras.error.as_ref()
    }

    /// Fails the operation because its connection has ended.
    pub fn sever(&mut self, error: Error) {
        self.fail(error);
        (self.awaits, self.extras.is_severed) = (Awaits::Nothing, true);
    }

    /// Whether its connection has ended. Any connection that the peer has now is another.
    pub fn is_severed(&self) -> bool {
        self.extras.is_severed
    }

    pub(super) fn detach(&mut self, outcome: Result<()>) {
        if self.extras.copy.is_none() {
            self.buffer = Convertor::contiguous(std::ptr::dangling_mut(), self.buffer.remaining());
        }
        outcome.unwrap_or_else(|error| self.fail(error));
        (self.is_pending, self.is_irregular, self.extras.is_detached) = (false, true, true);
    }

    /// Whether the caller has taken its buffer back while the protocol runs on.
    pub fn is_recalled(&self) -> bool {
        self.extras.is_detached && self.extras.copy.is_none()
    }

    /// Whether the operation should start nothing more.
    pub fn is_given_up(&self) -> bool {
        self.is_recalled() || self.is_severed() || self.extras.error.is_some()
    }

    /// Whether nothing more is to be moved to or from the caller's buffer.
    pub fn has_left_buffer(&self) -> bool {
        self.is_given_up() || self.owns_buffer()
    }

    /// Whether the caller has yet to get an outcome.
    #[inline(always)]
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// Whether the protocol has yet to end.
    pub(super) fn is_active(&self) -> bool {
        self.is_pending || (self.is_irregular && self.extras.is_detached)
    }

    #[inline(always)]
    pub(super) fn is_taken(&self) -> bool {
        self.is_irregular && self.extras.is_taken
    }

    pub(super) fn end(&mut self) -> Ending {
        let extras = &mut *self.extras;
        (extras.continuation, extras.progress, extras.kept) = (None, None, Vec::new());
        (extras.is_severed, extras.is_in_ready_list) = (false, false);
        match (std::mem::take(&mut extras.is_detached), std::mem::take(&mut extras.is_taken)) {
            (false, _) => {
                self.is_pending = false;
                Ending::Now
            }
            (true, false) => Ending::Announced,
            (true, true) => {
                (self.is_irregular, extras.copy) = (false, None);
                Ending::Taken
            }
        }
    }

    /// Gives a receive a whole message, which ends it unless its buffer is a GPU's. Says whether there is more to do.
    #[inline(always)]
    pub(super) fn end_with(&mut self, status: Status, bytes: &[u8]) -> bool {
        #[cold]
        #[inline(never)]
        fn in_general(this: &mut Operation, bytes: &[u8]) -> bool {
            this.is_pending = this.buffer.is_on_gpu();
            match this.is_pending {
                true => this.keep(bytes.into()),
                // SAFETY: as below.
                false => unsafe { this.buffer().unpack(bytes) },
            }
            true
        }
        (self.status, self.awaits, self.is_pending) = (status, Awaits::Nothing, false);
        // SAFETY: the receive was pending, and nobody has heard otherwise, so its buffer is ours.
        match unsafe { self.buffer.overwrite(bytes) } {
            true => self.is_watched,
            false => in_general(self, bytes),
        }
    }

    #[inline(always)]
    pub(super) fn has_simply_succeeded(&self) -> bool {
        !self.is_pending && !self.is_irregular && self.status.len <= self.buffer.remaining()
    }

    /// Whether it has an outcome, and that is an error other than its caller's own cancelling.
    pub(super) fn has_failed(&self) -> bool {
        let is_cut = self.status.len > self.buffer.remaining();
        let error = self.is_irregular.then(|| self.error()).flatten();
        !self.is_pending && error.map_or(is_cut, |it| !matches!(it, Error::Cancelled))
    }

    pub(super) fn take_outcome(&mut self) -> Result<Status> {
        let (status, capacity) = (self.status, self.buffer.remaining());
        if self.extras.is_detached {
            self.extras.is_taken = true;
        } else {
            (self.is_irregular, self.extras.copy) = (false, None);
        }
        match self.extras.error.take() {
            Some(error) => Err(error),
            None if status.len > capacity => Err(Error::Truncated { status, capacity }),
            None => Ok(status),
        }
    }
}
