//! An origin's operations: put, get, accumulate and atomics.
//!
//! Each is checked in full before it touches a byte. On a mapped window it is then done at once,
//! and has no request.

use std::sync::atomic::{Ordering, fence};

use byway_btl::{Atomic, Btl, Convertor, spill};

use super::control::NAP;
use super::memory::View;
use super::{AttachmentId, Number, Op, Place, Reduction, Rights, Site};
use crate::bml::Lane;
use crate::connection::Connection;
use crate::engine::{Engine, State};
use crate::header::Body;
use crate::request::{Awaits, Sequel};
use crate::transfer::{Far, Motion, Transfer};
use crate::{Error, RequestId, Result};

/// A long accumulate lets go of the lock after this many bytes, to give others a turn.
const TURN: usize = 256 << 10;
/// Beyond this many transfers to one peer, the caller of a put has to wait for it.
const MAX_COPIED_PUTS: usize = 64;

/// How a put that is not mapped may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// By RDMA if it can.
    Fastest,
    /// In fragments, which no later accumulate can overtake.
    InOrder,
}

impl State {
    /// Starts a request that uses an attachment.
    pub(super) fn start_using(
        &mut self,
        connection: &mut Connection,
        id: AttachmentId,
        buffer: Convertor,
    ) -> RequestId {
        self.attachment(id).users += 1;
        self.requests.start_operation(connection, buffer, Sequel::Access(id)).0
    }

    /// A put that may have to be redone would hold its data for a round trip. If it is short this
    /// gives it a copy and lets it run on alone, and says so.
    fn copy_if_held(&mut self, connection: &Connection, id: RequestId) -> bool {
        let request = &mut self.requests[id];
        let len = request.buffer.remaining();
        let is_short = |lane: &Lane| len <= lane.eager_limit && lane.rdma.is_some_and(|it| it.put);
        if connection.failover.is_none()
            || !is_short(&connection.lanes[connection.first])
            || connection.transfers.len() + connection.puts.held >= MAX_COPIED_PUTS
        {
            return false;
        }
        request.extras.copy = self.pool.copy(&[], len);
        request.extras.copy.resize(len, 0);
        let copy = Convertor::contiguous(request.extras.copy.as_mut_ptr(), len);
        // SAFETY: the request has just been lent its data, and keeps the copy until it retires.
        unsafe { copy.copy_from(std::mem::replace(&mut request.buffer, copy)) };
        self.copied += len;
        self.requests.orphan(id, Box::new(()));
        true
    }
}

impl<B: Btl> Engine<B> {
    /// Checks an operation on `len` bytes, in elements of size `element`, that needs `right`.
    pub fn check_access(
        &mut self,
        id: AttachmentId,
        (at, len): (Place, usize),
        (right, element): (Rights, usize),
    ) -> Result<()> {
        self.viewed(id, at, len, (right, element))?;
        self.check_attached(id)
    }

    /// Says why an attachment has ended, if it has.
    pub fn check_attached(&mut self, id: AttachmentId) -> Result<()> {
        self.state.attachment(id).ended.clone().map_or(Ok(()), Err)
    }

    /// Checks an operation, and gives the view to do it in if there is one.
    #[inline(always)]
    fn viewed(
        &mut self,
        id: AttachmentId,
        at: Place,
        len: usize,
        (right, element): (Rights, usize),
    ) -> Result<Option<View>> {
        let attachment = self.state.attachment(id);
        attachment.scope.check(at, len, right, element)?;
        Ok(attachment.view)
    }

    /// Starts a put. It is complete when the data is free again; a flush makes it visible.
    ///
    /// # Safety
    /// If there is a request, the data must stay readable until its outcome is taken.
    #[inline(always)]
    pub unsafe fn put(
        &mut self,
        id: AttachmentId,
        at: Place,
        data: Convertor,
        route: Route,
    ) -> Result<Option<RequestId>> {
        let len = data.remaining();
        let Some(view) = self.viewed(id, at, len, (Rights::WRITE, 1))? else {
            let motion = if route == Route::Fastest { Motion::Put } else { Motion::Stream };
            return self.start_access(id, motion, spill(at), spill(data));
        };
        // SAFETY: the place is mapped, and no reference leads into it. The caller lends the data.
        unsafe { at.within(view.base, len).copy_from(data) };
        self.state.protocols.window_mapped += 1;
        self.has_unfenced_stores = true;
        Ok(None)
    }

    /// Starts a get.
    ///
    /// # Safety
    /// If there is a request, the buffer must stay writable, and unread, until its outcome is taken.
    #[inline(always)]
    pub unsafe fn get(
        &mut self,
        id: AttachmentId,
        at: Place,
        buffer: Convertor,
    ) -> Result<Option<RequestId>> {
        let len = buffer.remaining();
        let Some(view) = self.viewed(id, at, len, (Rights::READ, 1))? else {
            return self.start_access(id, Motion::Get, spill(at), spill(buffer));
        };
        // SAFETY: the place is mapped, and the caller lends the buffer.
        unsafe { buffer.copy_from(at.within(view.base, len)) };
        // Whatever the caller goes on to read is then at least as new as this.
        fence(Ordering::Acquire);
        self.state.protocols.window_mapped += 1;
        Ok(None)
    }

    /// Starts an accumulate, which also fetches the old values if there is a buffer for them. The
    /// window's atomics must not be a NIC's.
    ///
    /// # Safety
    /// As for [`put`](Self::put) and [`get`](Self::get). The operands' blocks must be whole elements.
    pub unsafe fn accumulate<T: Number>(
        &mut self,
        id: AttachmentId,
        at: Place,
        (op, operands): (Op<T>, Convertor),
        old: Option<Convertor>,
    ) -> Result<Option<RequestId>> {
        let (len, reduction) = (operands.remaining(), Reduction::of(op));
        self.check_accumulate(id, (at, len), op, old.map(|old| old.remaining()))?;
        if self.state.attachment(id).view.is_some() {
            // SAFETY: the place is checked, and the caller lends the rest.
            unsafe { self.accumulate_mapped(id, at, (reduction, operands), old)? };
            return Ok(None);
        }
        let Some(old) = old.filter(|_| len > 0) else {
            return self.start_access(id, Motion::Accumulate(reduction, None), at, operands);
        };
        let attachment = self.state.attachment(id);
        let (owner, far) = (attachment.owner, Far::Window(Site::new(attachment.key, at, len)));
        self.operate(owner, |state, connection| {
            let whole = state.start_using(connection, id, old);
            state.requests[whole].awaits = Awaits::Bytes(len);
            let part = state.start_part(connection, whole, operands, None);
            let motion = Motion::Accumulate(reduction, Some(whole));
            state.start_transfer(
                connection,
                Transfer::new((owner, part), motion, 0..len, (far, Vec::new())),
            );
            Some(whole)
        })
    }

    /// While another process keeps the lock, this goes on serving the peers, so the mapping may end.
    ///
    /// # Safety
    /// As for [`accumulate`](Self::accumulate), which must have checked the place.
    unsafe fn accumulate_mapped(
        &mut self,
        id: AttachmentId,
        at: Place,
        (reduction, mut operands): (Reduction, Convertor),
        mut old: Option<Convertor>,
    ) -> Result<()> {
        let (len, mut done) = (operands.remaining(), 0);
        self.state.protocols.window_mapped += 1;
        while done < len {
            let attachment = self.state.attachment(id);
            let Some(view) = attachment.view else {
                return Err(attachment.ended.clone().unwrap_or(Error::PeerLeft(attachment.owner)));
            };
            // SAFETY: the place is mapped, and a turn is a whole number of elements.
            let turn = unsafe {
                let old = old.as_mut().map(|old| old.slice(done, TURN));
                let mut to = at.within(view.base, len);
                view.try_accumulate(
                    to.slice(done, TURN),
                    reduction,
                    operands.slice(done, TURN),
                    old,
                )
            };
            if turn.is_some() {
                done += TURN;
            } else {
                self.serve_control();
                self.progress();
                std::thread::sleep(NAP);
            }
        }
        Ok(())
    }

    /// Checks an accumulate, and the room for its old values if it fetches them.
    pub fn check_accumulate<T: Number>(
        &mut self,
        id: AttachmentId,
        (at, len): (Place, usize),
        op: Op<T>,
        room: Option<usize>,
    ) -> Result<()> {
        op.check()?;
        self.check_access(id, (at, len), (op.right(), size_of::<T>()))?;
        if self.state.attachment(id).nic.is_some() {
            // A NIC reads a word atomically only by an atomic.
            self.check_access(id, (at, len), (Rights::ATOMIC, size_of::<T>()))?;
            self.check_link_through_nic(id)?;
        }
        match room {
            Some(room) if room != len => Err(Error::LengthMismatch { origin: room, target: len }),
            _ => Ok(()),
        }
    }

    /// Combines one element if the window is mapped and its lock can be had, and gives its old
    /// value. The window's atomics must not be a NIC's.
    #[inline(always)]
    pub fn fetch_op_mapped<T: Number>(
        &mut self,
        id: AttachmentId,
        offset: usize,
        (op, operand): (Op<T>, T),
    ) -> Result<Option<T>> {
        op.check()?;
        let need = (op.right(), size_of::<T>());
        let Some(view) = self.viewed(id, offset.into(), size_of::<T>(), need)? else {
            return Ok(None);
        };
        // SAFETY: the element is mapped.
        let old = unsafe { view.try_fetch_op(offset, op, operand) };
        self.state.protocols.window_mapped += u64::from(old.is_some());
        Ok(old)
    }

    /// Starts an atomic by the window's NIC. The old word is the data of the request's status.
    pub fn nic_atomic(&mut self, id: AttachmentId, offset: usize, op: Atomic) -> Result<RequestId> {
        self.check_access(id, (offset.into(), 8), (Rights::ATOMIC, 8))?;
        let rail = self.state.attachment(id).nic.ok_or(Error::Misuse("the window has no NIC"))?;
        // The word comes back in the status, so the buffer only has a length.
        let word = Convertor::contiguous(std::ptr::dangling_mut(), 8);
        let started = self.start_access(id, Motion::Atomic(op, rail), offset.into(), word)?;
        Ok(started.expect("a word is not empty"))
    }

    /// Wakes the window's owner, if it may be asleep on a signal that it would not hear change.
    pub fn nudge(&mut self, id: AttachmentId) -> Result<()> {
        let attachment = self.state.attachment(id);
        fence(Ordering::SeqCst);
        // SAFETY: the view is mapped.
        let sleepers = |view: View| unsafe { (*view.control).sleepers.load(Ordering::Relaxed) };
        if attachment.nic.is_none() && attachment.view.is_none_or(|view| sleepers(view) == 0) {
            return Ok(());
        }
        let owner = attachment.owner;
        self.operate(owner, |state, connection| connection.reply(Body::Ack {}, &mut state.agenda))
    }

    #[inline(never)]
    fn start_access(
        &mut self,
        id: AttachmentId,
        motion: Motion,
        at: Place,
        buffer: Convertor,
    ) -> Result<Option<RequestId>> {
        self.check_attached(id)?;
        let (owner, len) = (self.state.attachment(id).owner, buffer.remaining());
        if len == 0 {
            return Ok(None);
        }
        self.operate(owner, |state, connection| {
            let request = state.start_using(connection, id, buffer);
            let is_copied = motion == Motion::Put && state.copy_if_held(connection, request);
            match motion {
                Motion::Get => state.requests[request].awaits = Awaits::Bytes(len),
                Motion::Atomic(..) => {}
                _ => connection.puts.started += 1,
            }
            let attachment = &state.attachments[id.0 as usize];
            let segments = state.pool.copy(&attachment.segments, attachment.segments.len());
            let far = (Far::Window(Site::new(attachment.key, at, len)), segments);
            state.start_transfer(connection, Transfer::new((owner, request), motion, 0..len, far));
            (!is_copied).then_some(request)
        })
    }
}
