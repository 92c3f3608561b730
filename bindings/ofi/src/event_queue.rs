//! Event queues. Programs open one as a matter of course, but it stays empty: there are no
//! connections to announce, and every control operation is over when it returns.

use std::ffi::{c_int, c_void};

use crate::boundary::{Object, PLAIN, Unsupported, header, table, zeroed};
use crate::completion_queue::describe;
use crate::domain::{check_wait_object, wait};
use crate::errno::{Errno, Result};
use crate::fabric::Tie;
use crate::sys::*;

type Fid = Object<fid_eq, Tie>;

static FID: fi_ops = fi_ops { close: call!(|queue| Fid::close(queue, |_| Ok(()))), ..PLAIN };

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: call!(|_queue, _event, _buffer, _len, _flags| Err(Errno::AGAIN)),
    readerr: call!(|_queue, _entry, _flags| Err(Errno::AGAIN)),
    sread: call!(|_queue, _event, _buffer, _len, timeout, _flags| {
        wait(timeout, || None).ok_or(Errno::AGAIN)
    }),
    strerror: call!(|_queue, errno, data, buffer, len| Ok(describe(errno, data, buffer, len))),
    write: Unsupported::CALL,
    ..zeroed()
};

/// # Safety
/// `out` must be writable.
pub unsafe fn open(
    fabric: &Tie,
    attributes: &fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> Result<c_int> {
    Errno::NOSYS.unless(attributes.flags & FI_WRITE == 0)?;
    check_wait_object(attributes.wait_obj)?;
    let face = fid_eq { fid: header(FI_CLASS_EQ, &FID, context), ops: table(&OPS) };
    // SAFETY: passed on to the caller.
    unsafe { Fid::open(face, fabric.clone(), out) }
}
