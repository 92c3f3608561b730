//! fi_fabric(3). The fabric only opens domains and event queues.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::{domain, event_queue};
use crate::boundary::{Object, Output, PLAIN, Unsupported, header, output, table, zeroed};
use crate::domain::FabricRef;
use crate::errno::Errno;
use crate::sys::*;

type Fid = Object<fid_fabric, FabricRef>;

static FID: fi_ops = fi_ops {
    close: call!(|fabric| Fid::close(fabric, |it| Errno::BUSY.unless(Arc::strong_count(it) == 1))),
    ..PLAIN
};

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: call!(|fabric, info, domain, context| {
        domain::open(
            Fid::inner(fabric)?,
            info.as_ref().ok_or(Errno::INVAL)?,
            output(domain)?,
            context,
        )
    }),
    eq_open: call!(|fabric, attributes, queue, context| {
        let attributes = attributes.as_ref().ok_or(Errno::INVAL)?;
        event_queue::open(Fid::inner(fabric)?, attributes, output(queue)?, context)
    }),
    passive_ep: Unsupported::CALL,
    wait_open: Unsupported::CALL,
    trywait: Unsupported::CALL,
    ..zeroed()
};

pub fn open(out: Output<fid_fabric>, context: *mut c_void) -> c_int {
    let base =
        fid_fabric { fid: header(FI_CLASS_FABRIC, &FID, context), ops: table(&OPS), ..zeroed() };
    Fid::open(base, FabricRef::default(), out)
}
