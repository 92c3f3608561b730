//! Completion queues. One grows as it must, so it is never overrun, and errors keep their place.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use byway::Error;

use crate::boundary::{Object, PLAIN, copy_text, header, table, zeroed};
use crate::domain::{Domain, Member, check_wait_object, wait};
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

/// A read that would find nothing polls this many more times, for about a round trip between cores.
/// An MPI's own loop around the read is many polls long, and may yield the CPU.
const LINGER: u32 = 32;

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
    pub endpoints: Vec<usize>,
    format: fi_cq_format,
    can_wait: bool,
    signals: u64,
    /// The signals that have ended a wait. Any other ends the next.
    heeded: u64,
    /// The last failure's description, for a reader that brought no buffer.
    description: Vec<c_char>,
}

impl CompletionQueue {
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
    unsafe fn read(&mut self, to: *mut c_void, count: usize) -> Result<isize> {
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
    unsafe fn read_failure(&mut self, to: *mut fi_cq_err_entry) -> Result<isize> {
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

/// `fi_cq_strerror`: an error's data is its description, unless it has none.
///
/// # Safety
/// `data` must be null or the data of the error with this `prov_errno`, and `buffer` null or `room`
/// bytes.
pub unsafe fn describe(
    prov_errno: c_int,
    data: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: passed on to the caller.
    unsafe {
        let text = (prov_errno != 0 && !data.is_null()).then(|| CStr::from_ptr(data.cast()));
        let text = text.filter(|text| !text.is_empty()).unwrap_or(c"the error number says it all");
        if copy_text(text.to_bytes(), buffer, room) > 0 { buffer } else { text.as_ptr() }
    }
}

/// # Safety
/// As fi_cq(3) says.
#[inline(always)]
unsafe fn read(queue: &Member, to: *mut c_void, count: usize) -> Result<isize> {
    // SAFETY: passed on to the caller.
    unsafe {
        queue.domain.data(
            #[inline(always)]
            |state| {
                let it = &state.sinks.queues[queue.key];
                let lingers = it.entries.is_empty() && it.endpoints.len() == 1;
                state.progress(
                    if lingers { LINGER } else { 0 },
                    #[inline(always)]
                    |sinks| &sinks.queues[queue.key].endpoints,
                );
                state.sinks.queues[queue.key].read(to, count)
            },
        )
    }
}

/// # Safety
/// As fi_cq(3) says.
unsafe fn await_entries(
    queue: &Member,
    to: *mut c_void,
    count: usize,
    timeout: c_int,
) -> Result<isize> {
    // Each wait counts from its own start, so that one signal ends them all.
    let mut baseline = None;
    let mut must_stop = |queue: &mut CompletionQueue| {
        if !queue.can_wait {
            return Some(Err(Errno::NOSYS));
        }
        let baseline = *baseline.get_or_insert(queue.heeded);
        queue.heeded = queue.signals;
        (queue.signals != baseline).then_some(Err(Errno::AGAIN))
    };
    // SAFETY: passed on to the caller.
    let look = || unsafe {
        match read(queue, to, count) {
            Err(Errno::AGAIN) => queue.domain.data(|it| must_stop(&mut it.sinks.queues[queue.key])),
            outcome => Some(outcome),
        }
    };
    wait(timeout, look).unwrap_or(Err(Errno::AGAIN))
}

/// `FI_SOURCE` is not offered.
///
/// # Safety
/// `sources` must have room for as many as were read.
unsafe fn without_sources(read: isize, sources: *mut fi_addr_t) -> isize {
    // SAFETY: passed on to the caller.
    (0..read).for_each(|n| unsafe { sources.offset(n).write(FI_ADDR_UNSPEC) });
    read
}

pub type Fid = Object<fid_cq, Member>;

static FID: fi_ops = fi_ops {
    close: call!(|queue| Fid::close(queue, |it| it.domain.control(|state| {
        Errno::BUSY.unless(state.sinks.queues[it.key].endpoints.is_empty())?;
        state.sinks.queues.remove(it.key);
        Ok(())
    }))),
    ..PLAIN
};

static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: call!(|queue, to, count| read(Fid::inner(queue)?, to, count)),
    readfrom: call!(|queue, to, count, sources| {
        Ok(without_sources(read(Fid::inner(queue)?, to, count)?, sources))
    }),
    readerr: call!(|queue, to, _flags| {
        let Member { domain, key } = Fid::inner(queue)?;
        domain.data(|state| state.sinks.queues[*key].read_failure(to))
    }),
    sread: call!(|queue, to, count, _condition, timeout| {
        await_entries(Fid::inner(queue)?, to, count, timeout)
    }),
    sreadfrom: call!(|queue, to, count, sources, _condition, timeout| {
        Ok(without_sources(await_entries(Fid::inner(queue)?, to, count, timeout)?, sources))
    }),
    signal: call!(|queue| {
        let Member { domain, key } = Fid::inner(queue)?;
        domain.control(|state| state.sinks.queues[*key].signals += 1);
        Ok(0)
    }),
    strerror: call!(|_queue, errno, data, buffer, len| Ok(describe(errno, data, buffer, len))),
    ..zeroed()
};

/// # Safety
/// `out` must be writable.
pub unsafe fn open(
    domain: &Arc<Domain>,
    attributes: &mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> Result<c_int> {
    check_wait_object(attributes.wait_obj)?;
    Errno::BADFLAGS.unless(attributes.flags & !FI_AFFINITY == 0)?;
    Errno::NOSYS.unless(attributes.format <= FI_CQ_FORMAT_TAGGED)?;
    attributes.format = attributes.format.max(FI_CQ_FORMAT_CONTEXT);
    let (format, can_wait) = (attributes.format, attributes.wait_obj != FI_WAIT_NONE);
    let queue = CompletionQueue { format, can_wait, ..Default::default() };
    let member = domain.admit(|state| state.sinks.queues.insert(queue));
    let face = fid_cq { fid: header(FI_CLASS_CQ, &FID, context), ops: table(&OPS) };
    // SAFETY: passed on to the caller.
    unsafe { Fid::open(face, member, out) }
}
