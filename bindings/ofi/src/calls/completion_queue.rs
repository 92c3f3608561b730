//! fi_cq(3).

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;

use byway_pml::wait_on_workers;

use super::{check_wait_object, deadline};
use crate::boundary::{Object, Output, PLAIN, copy_text, header, table};
use crate::completion_queue::CompletionQueue;
use crate::domain::{Domain, Handle, Objects};
use crate::errno::{Errno, Result};
use crate::sys::*;

/// A read that would find nothing polls this many more times, for about a round trip between cores.
/// An MPI's own loop around the read is many polls long, and may yield the CPU.
const LINGER: u32 = 32;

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

/// Polls the endpoints that are bound to a queue, and gives the queue.
#[inline(always)]
fn poll(objects: &mut Objects, key: usize) -> &mut CompletionQueue {
    let queues = &objects.completions.queues;
    let lingers = queues[key].is_empty() && queues.endpoints(key).len() == 1;
    objects.progress(
        if lingers { LINGER } else { 0 },
        #[inline(always)]
        |completions| completions.queues.endpoints(key),
    );
    &mut objects.completions.queues[key]
}

/// # Safety
/// As fi_cq(3) says.
#[inline(always)]
unsafe fn read(queue: &Handle, to: *mut c_void, count: usize) -> Result<isize> {
    // SAFETY: passed on to the caller.
    unsafe {
        queue.domain.data(
            #[inline(always)]
            |objects| poll(objects, queue.key).read(to, count),
        )
    }
}

/// # Safety
/// As fi_cq(3) says.
unsafe fn await_entries(
    &Handle { ref domain, key }: &Handle,
    to: *mut c_void,
    count: usize,
    timeout: c_int,
) -> Result<isize> {
    let mut baseline = None;
    // SAFETY: passed on to the caller.
    let outcome = wait_on_workers(deadline(timeout), |watch| unsafe {
        domain.data(|objects| {
            objects.watch(watch, |completions| completions.queues.endpoints(key));
            let queue = poll(objects, key);
            match queue.read(to, count) {
                Err(Errno::AGAIN) => queue.interruption(&mut baseline).map(Err),
                outcome => Some(outcome),
            }
        })
    });
    outcome.unwrap_or(Err(Errno::AGAIN))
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

pub type Fid = Object<fid_cq, Handle>;

static FID: fi_ops = fi_ops {
    close: call!(|queue| Fid::close(queue, |it| {
        it.domain.control(|objects| objects.completions.queues.remove(it.key))
    })),
    ..PLAIN
};

static OPS: fi_ops_cq = fi_ops_cq {
    read: call!(|queue, to, count| read(Fid::inner(queue)?, to, count)),
    readfrom: call!(|queue, to, count, sources| {
        Ok(without_sources(read(Fid::inner(queue)?, to, count)?, sources))
    }),
    readerr: call!(|queue, to, _flags| {
        let Handle { domain, key } = Fid::inner(queue)?;
        domain.data(|objects| objects.completions.queues[*key].read_failure(to))
    }),
    sread: call!(|queue, to, count, _condition, timeout| {
        await_entries(Fid::inner(queue)?, to, count, timeout)
    }),
    sreadfrom: call!(|queue, to, count, sources, _condition, timeout| {
        Ok(without_sources(await_entries(Fid::inner(queue)?, to, count, timeout)?, sources))
    }),
    signal: call!(|queue| {
        let Handle { domain, key } = Fid::inner(queue)?;
        domain.control(|objects| objects.completions.queues[*key].signal());
        Ok(0)
    }),
    strerror: call!(|_queue, errno, data, buffer, len| Ok(describe(errno, data, buffer, len))),
    ..rest!(fi_ops_cq)
};

pub fn open(
    domain: &Arc<Domain>,
    attributes: &mut fi_cq_attr,
    out: Output<fid_cq>,
    context: *mut c_void,
) -> Result<c_int> {
    check_wait_object(attributes.wait_obj)?;
    Errno::BADFLAGS.unless(attributes.flags & !FI_AFFINITY == 0)?;
    Errno::NOSYS.unless(attributes.format <= FI_CQ_FORMAT_TAGGED)?;
    attributes.format = attributes.format.max(FI_CQ_FORMAT_CONTEXT);
    let queue = CompletionQueue::new(attributes.format, attributes.wait_obj != FI_WAIT_NONE);
    let handle = domain.insert(|objects| objects.completions.queues.insert(queue));
    let base = fid_cq { fid: header(FI_CLASS_CQ, &FID, context), ops: table(&OPS) };
    Ok(Fid::open(base, handle, out))
}
