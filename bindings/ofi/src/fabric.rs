//! The fabric, which only opens domains and event queues.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use crate::boundary::{Object, PLAIN, Unsupported, header, table, zeroed};
use crate::errno::{Errno, Result};
use crate::sys::*;
use crate::{domain, event_queue};

/// Each of a fabric's objects holds a clone, which keeps it from being closed.
pub type Tie = Arc<()>;

type Fid = Object<fid_fabric, Tie>;

static FID: fi_ops = fi_ops {
    close: call!(|fabric| Fid::close(fabric, |tie| Errno::BUSY.unless(Arc::strong_count(tie) == 1))),
    ..PLAIN
};

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: call!(|fabric, info, domain, context| {
        domain::open(Fid::inner(fabric)?, info.as_ref().ok_or(Errno::INVAL)?, domain, context)
    }),
    eq_open: call!(|fabric, attributes, queue, context| {
        let attributes = attributes.as_ref().ok_or(Errno::INVAL)?;
        event_queue::open(Fid::inner(fabric)?, attributes, queue, context)
    }),
    passive_ep: Unsupported::CALL,
    wait_open: Unsupported::CALL,
    trywait: Unsupported::CALL,
    ..zeroed()
};

/// # Safety
/// `out` must be writable.
pub unsafe fn open(out: *mut *mut fid_fabric, context: *mut c_void) -> Result<c_int> {
    let face =
        fid_fabric { fid: header(FI_CLASS_FABRIC, &FID, context), ops: table(&OPS), ..zeroed() };
    // SAFETY: passed on to the caller.
    unsafe { Fid::open(face, Tie::default(), out) }
}
