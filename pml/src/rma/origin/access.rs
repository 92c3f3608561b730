//! Starting an access: a put, a get or an accumulate.
//!
//! Each is checked in full before it touches a byte. On a mapped window it is then usually done at
//! once, and has no operation.

use std::ops::Range;

use byway_btl::Convertor;

use super::{AttachmentId, Origin};
use crate::bulk::Transfers;
use crate::channel::Base;
use crate::mem::{Number, Op, Reduction};
use crate::op::{Loan, Started};
use crate::rma::NOT_ON_GPU;
use crate::rma::memory::View;
use crate::sync::barrier;
use crate::types::{Error, NOT_THROUGH_NIC, Result, Rights, WindowBytes};
use crate::wire::{Body, Place};

/// A long accumulate lets go of the mutex after this many bytes, to give others a turn.
const TURN: usize = 256 << 10;

/// What an access does.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Writes this data.
    Put(Convertor),
    /// Fills this buffer.
    Get(Convertor),
    /// Combines numbers into the window.
    Accumulate {
        /// How, and of what type.
        reduction: Reduction,
        /// The numbers. Their blocks are whole elements, unless the reduction is unaligned.
        operands: Convertor,
        /// Where the old values go, if they are wanted.
        old: Option<Convertor>,
    },
}

/// An operation on a 64-bit word, which becomes visible only after the data of its put.
#[derive(Clone, Copy, Debug)]
pub struct Signal {
    /// Where the word is.
    pub offset: usize,
    /// What is done to it.
    pub op: Op<u64>,
    /// The operand.
    pub operand: u64,
}

/// One access to a window.
#[derive(Clone, Copy, Debug)]
pub struct Access<'a> {
    /// The window. It may still be attaching, and the access is then checked once that is done.
    pub window: AttachmentId,
    /// Where in it.
    pub at: Place<'a>,
    /// What is done there.
    pub action: Action,
    /// What follows a put.
    pub signal: Option<Signal>,
    /// The access is complete only once it is visible at the owner.
    pub is_flushed: bool,
    /// A right that the key must give, besides the one that the action needs.
    pub also_needs: Rights,
}

impl<'a> Access<'a> {
    /// An access that is complete when its buffers are free.
    #[inline(always)]
    pub fn new(window: AttachmentId, at: Place<'a>, action: Action) -> Self {
        Self { window, at, action, signal: None, is_flushed: false, also_needs: Rights::empty() }
    }
}

impl Action {
    /// The caller's side, which is as long as the place in the window.
    #[inline(always)]
    pub fn local(&self) -> Convertor {
        match *self {
            Self::Put(local) | Self::Get(local) | Self::Accumulate { operands: local, .. } => local,
        }
    }

    /// What it adds to the counts of one-sided traffic.
    pub(super) fn bytes(&self) -> WindowBytes {
        let mut bytes = WindowBytes::default();
        *match self {
            Self::Put(_) => &mut bytes.written,
            Self::Get(_) => &mut bytes.read,
            Self::Accumulate { .. } => &mut bytes.accumulated,
        } = self.local().remaining() as u64;
        bytes
    }

    /// Does a range of the action through a mapping. It says where it stopped, which is short of the
    /// end if the mutex could not be had.
    ///
    /// # Safety
    /// The place must be checked, the view alive, and the buffers lent.
    pub(super) unsafe fn apply(self, view: View, at: Place, range: Range<usize>) -> usize {
        let (mut local, len) = (self.local(), range.len());
        let mut window = at.within(view.base, local.remaining());
        // SAFETY: passed on to the caller. No reference leads into a window, and both a step and a
        // turn are whole elements.
        unsafe {
            match self {
                Self::Put(_) => {
                    window.slice(range.start, len).copy_from(local.slice(range.start, len))
                }
                Self::Get(_) => {
                    local.slice(range.start, len).copy_from(window.slice(range.start, len))
                }
                Self::Accumulate { reduction, mut old, .. } => {
                    let mut done = range.start;
                    while done < range.end {
                        let len = reduction.whole(TURN).min(range.end - done);
                        let old = old.as_mut().map(|old| old.slice(done, len));
                        if view
                            .try_accumulate(
                                window.slice(done, len),
                                reduction,
                                local.slice(done, len),
                                old,
                            )
                            .is_none()
                        {
                            return done;
                        }
                        done += len;
                    }
                }
            }
        }
        // Whatever the caller of a get goes on to read is then at least as new as what it got.
        barrier::after_observing();
        range.end
    }
}

impl Signal {
    /// The access to the word, whose operand is at `operand`.
    pub(super) fn action(&self, operand: &u64) -> Result<Action> {
        let operands =
            Convertor::contiguous(std::ptr::from_ref(operand).cast_mut().cast(), size_of::<u64>());
        Ok(Action::Accumulate { reduction: Reduction::of(self.op)?, operands, old: None })
    }
}

impl Origin {
    /// Checks an access in full. The window must have finished attaching.
    pub fn check(&mut self, base: &mut Base, access: &Access) -> Result<()> {
        self.check_action(base, access.window, access.at, access.action)?;
        if let Some(signal) = access.signal {
            self.check_action(base, access.window, signal.offset.into(), signal.action(&0)?)?;
        }
        let missing = access.also_needs - self.attachment(access.window).scope.rights;
        missing.is_empty().then_some(()).ok_or(Error::Forbidden(missing))
    }

    fn check_action(
        &mut self,
        base: &mut Base,
        id: AttachmentId,
        at: Place,
        action: Action,
    ) -> Result<()> {
        let (attachment, len) = (self.attachment(id), action.local().remaining());
        let (right, element) = match action {
            Action::Put(_) => (Rights::WRITE, 1),
            Action::Get(_) => (Rights::READ, 1),
            Action::Accumulate { reduction, .. } => (reduction.right(), reduction.alignment()),
        };
        // A window that was refused has no range to check against.
        let checked = attachment.scope.check(at, len, right, element);
        match (&attachment.ended, attachment.scope.rights.is_empty()) {
            (Some(why), true) => return Err(why.clone()),
            (ended, _) => checked.and(ended.clone().map_or(Ok(()), Err))?,
        }
        let Action::Accumulate { reduction, old, .. } = action else { return Ok(()) };
        let needs_alignment = attachment.nic.is_some() && reduction.is_unaligned();
        if needs_alignment || reduction.whole(len) != len {
            return Err(Error::Misaligned { element: reduction.element() });
        }
        if attachment.is_on_gpu
            || action.local().is_on_gpu()
            || old.is_some_and(|it| it.is_on_gpu())
        {
            return Err(NOT_ON_GPU);
        }
        if attachment.nic.is_some() {
            // A NIC reads a word atomically only by an atomic.
            attachment.scope.check(at, len, Rights::ATOMIC, element)?;
            let mut lanes =
                base.channels.get(attachment.owner).into_iter().flat_map(|it| it.lanes());
            if !lanes.any(|lane| !lane.is_standby() && Some(lane.remote_rail()) == attachment.nic) {
                return Err(NOT_THROUGH_NIC);
            }
        }
        match old.map(|old| old.remaining()) {
            Some(room) if room != len => Err(Error::LengthMismatch { origin: room, target: len }),
            _ => Ok(()),
        }
    }

    /// Does a put or a get at once, if the window is mapped, and says whether it did.
    ///
    /// # Safety
    /// The buffer must be valid for the call.
    #[inline(always)]
    pub unsafe fn copy_mapped<const IS_PUT: bool>(
        &mut self,
        id: AttachmentId,
        at: Place,
        local: Convertor,
    ) -> Result<bool> {
        let (len, attachment) = (local.remaining(), self.attachment(id));
        let is_allowed = len < attachment.copy_limits[usize::from(IS_PUT)] && !local.is_on_gpu();
        let Some(view) = attachment.view.filter(|_| is_allowed) else { return Ok(false) };
        attachment.scope.check_place(
            at,
            len,
            if IS_PUT { Rights::WRITE } else { Rights::READ },
            1,
        )?;
        match IS_PUT {
            true => attachment.uncounted.written += len as u64,
            false => attachment.uncounted.read += len as u64,
        }
        let (to, from) = match IS_PUT {
            true => (at.within(view.base, len), local),
            false => (local, at.within(view.base, len)),
        };
        // SAFETY: the place is mapped, and no reference leads into it. The caller lends the buffer.
        unsafe { to.copy_from(from) };
        match IS_PUT {
            true => self.has_unfenced_stores = true,
            // Whatever the caller goes on to read is then at least as new as this.
            false => barrier::after_observing(),
        }
        Ok(true)
    }

    /// Combines one element at once and gives its old value, if the window is mapped, its mutex can be
    /// had, and no earlier accumulate is waiting.
    #[inline(always)]
    pub fn fetch_op_mapped<T: Number>(
        &mut self,
        id: AttachmentId,
        offset: usize,
        (op, operand): (Op<T>, T),
    ) -> Result<Option<T>> {
        op.check()?;
        let (is_first, attachment) = (self.lined == 0, self.attachment(id));
        let Some(view) = attachment.view.filter(|_| is_first && attachment.nic.is_none()) else {
            return Ok(None);
        };
        attachment.scope.check(offset.into(), size_of::<T>(), op.right(), size_of::<T>())?;
        // SAFETY: the element is mapped.
        let old = unsafe { view.try_fetch_op(offset, op, operand) };
        Ok(old.inspect(|_| attachment.uncounted.accumulated += size_of::<T>() as u64))
    }

    /// Starts an access.
    ///
    /// # Safety
    /// The buffers must be valid now, and if the access is pending, until it has an outcome.
    pub unsafe fn access(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        mut access: Access,
        loan: Loan,
    ) -> Result<Started> {
        let (len, mut done) = (access.action.local().remaining(), 0);
        if !self.attachment(access.window).is_attaching {
            self.check(base, &access)?;
            let (is_short, is_first) = (len <= self.longest_step, self.lined == 0);
            let attachment = self.attachment(access.window);
            let is_atomic =
                access.signal.is_some() || matches!(access.action, Action::Accumulate { .. });
            let is_direct = is_short
                && !access.action.local().is_on_gpu()
                && (!is_atomic || (is_first && attachment.nic.is_none()));
            if let Some(view) = attachment.view.filter(|_| is_direct) {
                self.has_unfenced_stores = true;
                base.counters.window_mapped += 1;
                // SAFETY: the access is checked, and the caller lends its buffers.
                done = unsafe { access.action.apply(view, access.at, 0..len) };
                if let Some(Signal { offset, op, operand }) = access.signal
                    && self.fetch_op_mapped(access.window, offset, (op, operand))?.is_some()
                {
                    access.signal = None;
                    base.counters.window_mapped += 1;
                    self.wake_owner(base, access.window);
                }
            }
            if done == len && access.signal.is_none() {
                self.attachment(access.window).uncounted.add(access.action.bytes());
                access.is_flushed.then(|| self.fence_stores());
                return Ok(Started::Done);
            }
        }
        // SAFETY: passed on to the caller.
        unsafe { self.start_steps((base, transfers), access, done, loan) }
    }

    /// Wakes a window's owner, if it may be asleep on a signal that it would not hear change.
    pub(super) fn wake_owner(&mut self, base: &mut Base, id: AttachmentId) {
        let attachment = self.attachment(id);
        // SAFETY: the attachment keeps its mapping.
        let has_sleepers = attachment.mapped().is_some_and(|view| unsafe { view.has_sleepers() });
        if attachment.nic.is_some() || has_sleepers {
            base.channels.post(attachment.owner, Body::Ack {});
        }
    }
}
