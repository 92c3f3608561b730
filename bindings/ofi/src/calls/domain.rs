//! fi_domain(3).

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::{
    DomainFid as Fid, address_vector, atomic, completion_queue, counter, endpoint, region,
};
use crate::boundary::{Output, PLAIN, header, output, table};
use crate::domain::{Domain, FabricRef};
use crate::errno::{Errno, Result};
use crate::sys::*;

static FID: fi_ops = fi_ops {
    close: call!(|domain| Fid::close(domain, |it| Errno::BUSY.unless(Arc::strong_count(it) == 1))),
    // No event is ever reported, so there is nothing to remember.
    bind: call!(|_domain, to, flags| {
        Errno::INVAL.unless(to.as_ref().is_some_and(|it| it.fclass as u32 == FI_CLASS_EQ))?;
        Errno::BADFLAGS.unless(flags == 0).map(|()| 0)
    }),
    ..PLAIN
};

static OPS: fi_ops_domain = fi_ops_domain {
    av_open: call!(|domain, attributes, out, context| {
        let attributes = attributes.as_mut().ok_or(Errno::INVAL)?;
        address_vector::open(Fid::inner(domain)?, attributes, output(out)?, context)
    }),
    cq_open: call!(|domain, attributes, out, context| {
        let attributes = attributes.as_mut().ok_or(Errno::INVAL)?;
        completion_queue::open(Fid::inner(domain)?, attributes, output(out)?, context)
    }),
    cntr_open: call!(|domain, attributes, out, context| {
        let attributes = attributes.as_ref().ok_or(Errno::INVAL)?;
        counter::open(Fid::inner(domain)?, attributes, output(out)?, context)
    }),
    endpoint: call!(|domain, info, out, context| {
        let info = info.as_ref().ok_or(Errno::INVAL)?;
        endpoint::open(Fid::inner(domain)?, info, output(out)?, context)
    }),
    query_atomic: call!(|_domain, datatype, op, attributes, flags| {
        atomic::query(datatype, op, flags, attributes.as_mut().ok_or(Errno::INVAL)?)
    }),
    ..rest!(fi_ops_domain: scalable_ep, poll_open, stx_ctx, srx_ctx, query_collective)
};

/// # Safety
/// As fi_domain(3) says.
pub unsafe fn open(
    fabric: &FabricRef,
    info: &fi_info,
    out: Output<fid_domain>,
    context: *mut c_void,
) -> Result<c_int> {
    // SAFETY: the caller vouches for the attributes.
    let threading = unsafe { info.domain_attr.as_ref() }.map(|domain| domain.threading);
    let domain = Domain::new(fabric.clone(), info.caps, threading == Some(FI_THREAD_DOMAIN))?;
    let fid = header(FI_CLASS_DOMAIN, &FID, context);
    let base = fid_domain { fid, ops: table(&OPS), mr: table(&region::OPS) };
    Ok(Fid::open(base, domain.into(), out))
}
