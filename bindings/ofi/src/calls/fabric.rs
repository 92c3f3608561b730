//! fi_fabric(3) and fi_eq(3). The fabric only opens domains and event queues.
//!
//! Programs open an event queue as a matter of course, but it stays empty: there are no connections to
//! announce, and every control operation is over when it returns.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use byway_pml::wait_on_workers;

use super::completion_queue::describe;
use super::{check_wait_object, deadline, domain};
use crate::boundary::{Object, Output, PLAIN, header, output, table, zeroed};
use crate::domain::FabricRef;
use crate::errno::Errno;
use crate::sys::*;

type Fid = Object<fid_fabric, FabricRef>;

static FID: fi_ops = fi_ops {
    close: call!(|fabric| Fid::close(fabric, |it| Errno::BUSY.unless(Arc::strong_count(it) == 1))),
    ..PLAIN
};

static OPS: fi_ops_fabric = fi_ops_fabric {
    domain: call!(|fabric, info, domain, context| {
        let info = info.as_ref().ok_or(Errno::INVAL)?;
        domain::open(Fid::inner(fabric)?, info, output(domain)?, context)
    }),
    eq_open: call!(|fabric, attributes, queue, context| {
        let attributes = attributes.as_ref().ok_or(Errno::INVAL)?;
        Errno::NOSYS.unless(attributes.flags & FI_WRITE == 0)?;
        check_wait_object(attributes.wait_obj)?;
        let base = fid_eq { fid: header(FI_CLASS_EQ, &QUEUE_FID, context), ops: table(&QUEUE_OPS) };
        Ok(EventQueue::open(base, Fid::inner(fabric)?.clone(), output(queue)?))
    }),
    ..rest!(fi_ops_fabric: passive_ep, wait_open, trywait)
};

pub fn open(out: Output<fid_fabric>, context: *mut c_void) -> c_int {
    let base =
        fid_fabric { fid: header(FI_CLASS_FABRIC, &FID, context), ops: table(&OPS), ..zeroed() };
    Fid::open(base, FabricRef::default(), out)
}

type EventQueue = Object<fid_eq, FabricRef>;

static QUEUE_FID: fi_ops =
    fi_ops { close: call!(|queue| EventQueue::close(queue, |_| Ok(()))), ..PLAIN };

static QUEUE_OPS: fi_ops_eq = fi_ops_eq {
    read: call!(|_queue, _event, _buffer, _len, _flags| Err(Errno::AGAIN)),
    readerr: call!(|_queue, _entry, _flags| Err(Errno::AGAIN)),
    sread: call!(|_queue, _event, _buffer, _len, timeout, _flags| {
        wait_on_workers(deadline(timeout), |_| None).ok_or(Errno::AGAIN)
    }),
    strerror: call!(|_queue, errno, data, buffer, len| Ok(describe(errno, data, buffer, len))),
    ..rest!(fi_ops_eq: write)
};
