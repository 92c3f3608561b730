//! Put, get and atomics, as work requests on a send queue that holds no frames.
//!
//! Local memory that is not registered travels inline, or bounces through a send buffer.

use byway_verbs::{Operation, Payload, Provider, RemoteAddress, RemoteKey, Sge};

use super::chain::{self, Chain};
use super::pool::Buffer;
use super::port::{Port, VerbsSegment};
use super::send_queue::{CompletionAction, SendQueue};
use super::shared::Shared;
use super::sizes::INLINE;
use crate::convertor::copy;
use crate::list::{CheckedList, Direction, start_alone};
use crate::{Atomic, Attempt, Convertor, Error, List, ListAttempt, Local, Posted, Remote, Token};

/// Bytes in an atomic's operand.
pub(super) const WORD: usize = size_of::<u64>();

/// Starts one operation on a link.
pub(super) struct OneSided<'a, P: Provider> {
    queue: &'a mut SendQueue<P>,
    shared: &'a mut Shared<P>,
    port: &'a Port<P>,
}

impl<'a, P: Provider> OneSided<'a, P> {
    pub(super) fn new(
        queue: &'a mut SendQueue<P>,
        shared: &'a mut Shared<P>,
        port: &'a Port<P>,
    ) -> Self {
        Self { queue, shared, port }
    }

    /// # Safety
    /// As for [`Btl::put`](crate::Btl::put).
    pub(super) unsafe fn put(mut self, local: Local, to: Remote, token: Token) -> Attempt {
        let (from, len) = (local.memory, local.memory.len());
        let to = self.locate(to, len)?;
        if len == 0 {
            return Ok(Some(Posted::Done));
        }
        if !self.queue.has_room(self.shared) {
            return Ok(None);
        }
        // The memory may be a window that others are writing, so it never becomes a slice.
        // SAFETY: the caller keeps the memory readable, and the place is cut to the same length.
        let fill = |place: &mut [u8]| unsafe { copy(from.cast(), place[..len].as_mut_ptr(), len) };
        let mut short = [0; INLINE];
        let (data, action, posted) = if len <= INLINE && self.queue.fits_inline(len) {
            fill(&mut short);
            (Payload::Inline(&[&short[..len]]), None, Posted::Done)
        } else if let Some(registration) = local.registration {
            let entry = chain::entry(self.port.region(registration), from.cast(), len);
            (Payload::Registered(&[entry]), Some(CompletionAction::Put(token)), Posted::Pending)
        } else {
            let Some((mut buffer, entry)) = self.bounce(len) else { return Ok(None) };
            fill(buffer.bytes_mut());
            (Payload::Registered(&[entry]), Some(CompletionAction::Free(buffer)), Posted::Done)
        };
        self.shared.counters.rdma_writes += 1;
        self.queue.post(Operation::Write { data, to, immediate: None }, action, self.shared);
        Ok(Some(posted))
    }

    /// # Safety
    /// As for [`Btl::get`](crate::Btl::get).
    pub(super) unsafe fn get(mut self, to: Local, from: Remote, token: Token) -> Attempt {
        let len = to.memory.len();
        if to.registration.is_some() && len > 0 {
            // SAFETY: passed on to the caller.
            let start = |list: List| unsafe { self.list(Direction::Read, list, token) };
            return start_alone((to, from), start);
        }
        let from = self.locate(from, len)?;
        if len == 0 {
            return Ok(Some(Posted::Done));
        }
        if !self.queue.has_room_to_read(self.shared) {
            return Ok(None);
        }
        let Some((buffer, entry)) = self.bounce(len) else { return Ok(None) };
        let target = Convertor::contiguous(to.memory.cast(), len);
        let action = CompletionAction::BouncedGet(token, buffer, target);
        self.shared.counters.rdma_reads += 1;
        self.queue.post(Operation::Read { into: &[entry], from }, Some(action), self.shared);
        Ok(Some(Posted::Pending))
    }

    /// # Safety
    /// As for [`Btl::put_list`](crate::Btl::put_list) or [`Btl::get_list`](crate::Btl::get_list).
    pub(super) unsafe fn list(self, direction: Direction, list: List, token: Token) -> ListAttempt {
        let Some(registration) = list.registration else {
            // SAFETY: passed on to the caller.
            return list.start_first(|local, remote| unsafe {
                match direction {
                    Direction::Read => self.get(local, remote, token),
                    Direction::Write => self.put(local, remote, token),
                }
            });
        };
        let segment = VerbsSegment::parse(list.remote.segment)?;
        let Some((route, count)) = self.queue.route(direction, list.pieces.len(), self.shared)
        else {
            return Ok(None);
        };
        let list = CheckedList::new(&list, &segment, (count, usize::MAX))?;
        self.check_length(list.iter().map(|piece| piece.len).fold(0, usize::max))?;
        let chain = Chain { direction, list, region: self.port.region(registration), segment };
        self.queue.post_chain(route, &chain, token, self.shared);
        Ok(Some((count, Posted::Pending)))
    }

    pub(super) fn atomic(mut self, op: Atomic, at: Remote, token: Token) -> Attempt {
        if !self.queue.qp().connection().is_some_and(|agreed| agreed.atomics) {
            return Err(Error::Unsupported("an atomic"));
        }
        let at = self.locate(at, WORD)?;
        // The peer's device would fail the queue pair over it.
        if !at.address.is_multiple_of(WORD as u64) {
            return Err(Error::Unsupported("an atomic on a misaligned word"));
        }
        if !self.queue.has_room_to_read(self.shared) {
            return Ok(None);
        }
        let Some((buffer, old)) = self.bounce(WORD) else { return Ok(None) };
        let operation = match op {
            Atomic::FetchAdd(add) => Operation::FetchAdd { at, add, old },
            Atomic::CompareSwap { expected, new } => {
                Operation::CompareSwap { at, expected, new, old }
            }
        };
        self.shared.counters.atomics += 1;
        self.queue.post(operation, Some(CompletionAction::Atomic(token, buffer)), self.shared);
        Ok(Some(Posted::Pending))
    }

    /// Checks a peer's segment, and finds `len` bytes in it.
    fn locate(&self, remote: Remote, len: usize) -> Result<RemoteAddress, Error> {
        let segment = VerbsSegment::parse(remote.segment)?;
        let address = segment.locate(remote.offset, len)?;
        self.check_length(len)?;
        Ok(RemoteAddress { address, key: RemoteKey(segment.key().get()) })
    }

    fn check_length(&self, len: usize) -> Result<(), Error> {
        if self.queue.qp().connection().is_some_and(|agreed| len > agreed.max_message as usize) {
            return Err(Error::Unsupported("a transfer past the peer's largest message"));
        }
        Ok(())
    }

    /// A send buffer to stand in for `len` bytes that are not registered.
    fn bounce(&mut self, len: usize) -> Option<(Buffer, Sge)> {
        let buffer = self.queue.take_buffer(self.shared)?;
        assert!(len <= buffer.bytes().len(), "{len} bytes need a registration");
        let entry = buffer.entry().truncated(len);
        Some((buffer, entry))
    }
}
