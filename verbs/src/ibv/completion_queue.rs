//! Completion queues, each with a completion channel to itself.
//!
//! Destroying a queue blocks until its notifications are acknowledged, so each is acknowledged as
//! soon as it is read.

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{io, ptr};

use rustix::thread::sched_getcpu;

use super::context::{ALIBABA, BROADCOM, Context};
use super::object::{Object, check, check_ready, set_nonblocking, supported};
use super::sys;
use crate::{Completion, Wake};

type Channel = Object<sys::ibv_comp_channel, Context>;

/// A completion queue.
#[derive(Clone)]
pub struct Cq {
    object: Arc<Object<sys::ibv_cq, Channel>>,
    poll: sys::PollCq,
}

impl Cq {
    pub(super) fn new(context: &Context, depth: u32) -> io::Result<Self> {
        let depth = c_int::try_from(depth).map_err(|_| io::ErrorKind::InvalidInput)?;
        let (library, poll) = (context.library, supported(context.table().poll_cq)?);
        // Ranks on different CPUs are then woken through different interrupts.
        let vector = sched_getcpu() as c_int % context.completion_vectors();
        // SAFETY: the context is open, and the new channel holds it.
        let channel = unsafe {
            let raw = (library.ibv_create_comp_channel)(context.raw());
            Object::new(raw, library.ibv_destroy_comp_channel, context.clone())
        }?;
        // SAFETY: the context and the channel are alive, and the new queue holds both.
        let cq = unsafe {
            let raw = (library.ibv_create_cq)(
                context.raw(),
                depth,
                ptr::null_mut(),
                channel.raw(),
                vector,
            );
            Object::new(raw, library.ibv_destroy_cq, channel)
        };
        let cq = match cq {
            // erdma's provider gives this for any failure. The size is valid, so memory is short.
            Err(error)
                if error.raw_os_error() == Some(libc::EIO) && context.is_made_by(ALIBABA)? =>
            {
                Err(io::Error::from_raw_os_error(libc::ENOMEM))
            }
            other => other,
        }?;
        let cq = Self { object: Arc::new(cq), poll };
        set_nonblocking(cq.as_fd())?;
        Ok(cq)
    }

    pub(super) fn resize(&mut self, depth: u32) -> io::Result<()> {
        let depth = c_int::try_from(depth).map_err(|_| io::ErrorKind::InvalidInput)?;
        // When a resize fails, as it does at the limit on locked memory, Broadcom's provider frees
        // the ring that is still in use (`bnxt_re_resize_cq`).
        let is_safe = !self.context().is_made_by(BROADCOM)?;
        let resize = supported(self.context().library.ibv_resize_cq.filter(|_| is_safe))?;
        // SAFETY: the queue is alive, and the borrow keeps anyone from polling it meanwhile.
        check(unsafe { resize(self.raw(), depth) })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.object.raw()
    }

    fn channel(&self) -> &Channel {
        &self.object.parents
    }

    pub(super) fn context(&self) -> &Context {
        &self.channel().parents
    }

    #[inline]
    pub(super) fn poll(&mut self, batch: &mut [Completion]) -> io::Result<usize> {
        let room = c_int::try_from(batch.len()).unwrap_or(c_int::MAX);
        // SAFETY: `batch` has room for that many `ibv_wc`, and any bits make a valid `Completion`.
        let count = unsafe { (self.poll)(self.raw(), room, batch.as_mut_ptr()) };
        // A negative count is each driver's own code, and no `errno`.
        usize::try_from(count).map_err(|_| io::Error::from_raw_os_error(libc::EIO))
    }

    pub(super) fn arm(&mut self, wake: Wake) -> io::Result<()> {
        let notify = supported(self.context().table().req_notify_cq)?;
        // SAFETY: the queue is alive.
        match check(unsafe { notify(self.raw(), (wake == Wake::Solicited).into()) }) {
            // MANA cannot tell solicited messages from others.
            Err(error) if error.kind() == io::ErrorKind::Unsupported && wake != Wake::Always => {
                self.arm(Wake::Always)
            }
            other => other,
        }
    }

    pub(super) fn acknowledge(&mut self) -> io::Result<bool> {
        let (mut cq, mut user) = (ptr::null_mut(), ptr::null_mut());
        let (library, mut any) = (self.context().library, false);
        // SAFETY: the channel is alive, and both results are writable.
        while check_ready(unsafe {
            (library.ibv_get_cq_event)(self.channel().raw(), &mut cq, &mut user)
        })? {
            // SAFETY: the event was for this queue, the only one on the channel.
            unsafe { (library.ibv_ack_cq_events)(self.raw(), 1) };
            any = true;
        }
        Ok(any)
    }
}

impl AsFd for Cq {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel().raw()).fd) }
    }
}
