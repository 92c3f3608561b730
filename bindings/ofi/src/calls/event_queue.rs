//! fi_eq(3). Programs open an event queue as a matter of course, but it stays empty: there are no
//! connections to announce, and every control operation is over when it returns.

use std::ffi::{c_int, c_void};

use byway_pml::wait_on_workers;

use super::completion_queue::describe;
use super::{check_wait_object, deadline};
use crate::boundary::{Object, Output, PLAIN, Unsupported, header, table, zeroed};
use crate::domain::FabricRef;
use crate::errno::{Errno, Result};
use crate::sys::*;

type Fid = Object<fid_eq, FabricRef>;

static FID: fi_ops = fi_ops { close: call!(|queue| Fid::close(queue, |_| Ok(()))), ..PLAIN };

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: call!(|_queue, _event, _buffer, _len, _flags| Err(Errno::AGAIN)),
    readerr: call!(|_queue, _entry, _flags| Err(Errno::AGAIN)),
    sread: call!(|_queue, _event, _buffer, _len, timeout, _flags| {
        wait_on_workers(deadline(timeout), |_| None).ok_or(Errno::AGAIN)
    }),
    strerror: call!(|_queue, errno, data, buffer, len| Ok(describe(errno, data, buffer, len))),
    write: Unsupported::CALL,
    ..zeroed()
};

pub fn open(
    fabric: &FabricRef,
    attributes: &fi_eq_attr,
    out: Output<fid_eq>,
    context: *mut c_void,
) -> Result<c_int> {
    Errno::NOSYS.unless(attributes.flags & FI_WRITE == 0)?;
    check_wait_object(attributes.wait_obj)?;
    let base = fid_eq { fid: header(FI_CLASS_EQ, &FID, context), ops: table(&OPS) };
    Ok(Fid::open(base, fabric.clone(), out))
}
