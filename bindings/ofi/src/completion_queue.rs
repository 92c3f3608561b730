//! Completion queues. One grows as it must, so it is never overrun, and errors keep their place.

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};

use byway::Error;

use crate::boundary::copy_text;
use crate::errno::{Errno, Result};
use crate::info::MAX_ERROR_DATA;
use crate::sys::*;

/// An `fi_cq_tagged_entry`, of which every other format is a prefix. Pointers are exposed addresses.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
}

/// Marks an entry that has a [`Failure`]. libfabric leaves the bit to providers.
const FAILED: u64 = 1 << 63;

pub struct Failure {
    pub errno: Errno,
    /// The bytes that did not fit.
    pub overflow: usize,
    pub cause: Option<Error>,
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self { errno, overflow: 0, cause: None }
    }
}

#[derive(Default)]
pub struct CompletionQueue {
    entries: VecDeque<Entry>,
    failures: VecDeque<Failure>,
    format: fi_cq_format,
    can_wait: bool,
    signals: u64,
    /// The signals that have ended a wait. A later one ends the next wait.
    handled_signals: u64,
    /// The last failure's description, for a reader that brought no buffer.
    description: Vec<c_char>,
}

impl CompletionQueue {
    pub fn new(format: fi_cq_format, can_wait: bool) -> Self {
        Self { format, can_wait, ..Self::default() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn signal(&mut self) {
        self.signals += 1;
    }

    /// The error that ends a wait which has found no entry, if any. Each wait counts signals from its
    /// own `baseline`, which its first call sets, so that one signal ends them all.
    pub fn interruption(&mut self, baseline: &mut Option<u64>) -> Option<Errno> {
        if !self.can_wait {
            return Some(Errno::NOSYS);
        }
        let baseline = *baseline.get_or_insert(self.handled_signals);
        self.handled_signals = self.signals;
        (self.signals != baseline).then_some(Errno::AGAIN)
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        self.entries.push_back(entry);
    }

    pub fn push_failure(&mut self, entry: Entry, failure: Failure) {
        self.entries.push_back(Entry { flags: entry.flags | FAILED, ..entry });
        self.failures.push_back(failure);
    }

    /// # Safety
    /// `to` must have room for `count` entries of the queue's format.
    #[inline(always)]
    pub unsafe fn read(&mut self, to: *mut c_void, count: usize) -> Result<isize> {
        let first = self.entries.front().ok_or(Errno::AGAIN)?;
        Errno::AVAIL.unless(first.flags & FAILED == 0)?;
        // SAFETY: passed on to the caller.
        Ok(unsafe {
            match self.format {
                FI_CQ_FORMAT_TAGGED => self.read_as::<fi_cq_tagged_entry>(to.cast(), count),
                FI_CQ_FORMAT_DATA => self.read_as::<fi_cq_data_entry>(to.cast(), count),
                FI_CQ_FORMAT_MSG => self.read_as::<fi_cq_msg_entry>(to.cast(), count),
                _ => self.read_as::<fi_cq_entry>(to.cast(), count),
            }
        })
    }

    #[inline(always)]
    unsafe fn read_as<T>(&mut self, to: *mut T, count: usize) -> isize {
        const { assert!(size_of::<T>() <= size_of::<Entry>()) };
        let mut done = 0;
        while done < count
            && let Some(entry) = self.entries.pop_front_if(|entry| entry.flags & FAILED == 0)
        {
            // SAFETY: the caller has room, and a `T` is the start of an entry.
            unsafe { to.add(done).copy_from_nonoverlapping((&raw const entry).cast(), 1) };
            done += 1;
        }
        done as isize
    }

    /// Writes field by field, since the struct's length depends on the caller's version.
    ///
    /// # Safety
    /// `to` must be an error entry, whose `err_data` has `err_data_size` bytes.
    pub unsafe fn read_failure(&mut self, to: *mut fi_cq_err_entry) -> Result<isize> {
        let entry = self.entries.pop_front_if(|entry| entry.flags & FAILED != 0);
        let (entry, failure) =
            entry.and_then(|it| Some((it, self.failures.pop_front()?))).ok_or(Errno::AGAIN)?;
        // SAFETY: passed on to the caller. An error entry starts as a tagged one does.
        unsafe {
            to.cast::<Entry>().write(Entry { flags: entry.flags & !FAILED, ..entry });
            ((*to).olen, (*to).err, (*to).prov_errno) = (
                failure.overflow,
                failure.errno.0,
                failure.cause.as_ref().map_or(0, |_| failure.errno.0),
            );
            let (room, text) = ((*to).err_data_size, failure.cause.map(|cause| cause.to_string()));
            let len = match (text, room) {
                (None, 0) => {
                    (*to).err_data = std::ptr::null_mut();
                    0
                }
                (None, _) => 0,
                (Some(text), 0) => {
                    self.description.resize(MAX_ERROR_DATA, 0);
                    (*to).err_data = self.description.as_mut_ptr().cast();
                    copy_text(text.as_bytes(), (*to).err_data.cast(), MAX_ERROR_DATA)
                }
                (Some(text), _) => copy_text(text.as_bytes(), (*to).err_data.cast(), room),
            };
            // A caller that uses its entry again would take a size for a buffer of its own.
            if room != 0 {
                (*to).err_data_size = len;
            }
        }
        Ok(1)
    }
}
