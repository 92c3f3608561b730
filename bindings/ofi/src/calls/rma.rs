//! fi_rma(3). A remote address is an offset in its region.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::{Flags, access, bytes, data_if};
use crate::boundary::{only, zeroed};
use crate::endpoint::{Access, Action};
use crate::errno::{Errno, Result};
use crate::sys::*;

fn describe(
    action: Action,
    bytes: iovec,
    [to, offset, key]: [u64; 3],
    context: *mut c_void,
) -> Access {
    Access { action, bytes, to, offset, key, context: context.expose_provenance() }
}

/// # Safety
/// As fi_rma(3) says.
unsafe fn by_message(
    ep: *mut fid_ep,
    message: *const fi_msg_rma,
    flags: u64,
    action: impl FnOnce(Option<u64>) -> Action,
) -> Result<isize> {
    // SAFETY: passed on to the caller.
    unsafe {
        let it = message.as_ref().ok_or(Errno::INVAL)?;
        let (near, far) = (only(it.msg_iov, it.iov_count)?, only(it.rma_iov, it.rma_iov_count)?);
        Errno::INVAL.unless(it.rma_iov_count == 1 && near.iov_len == far.len)?;
        let action = action(data_if(flags, it.data));
        access(
            ep,
            describe(action, near, [it.addr, far.addr, far.key], it.context),
            Flags::Given(flags),
        )
    }
}

pub static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: call!(|ep, start, len, _region, from, offset, key, context| {
        let read = describe(Action::Read, bytes(start, len), [from, offset, key], context);
        access(ep, read, Flags::Default)
    }),
    readv: call!(|ep, list, _regions, count, from, offset, key, context| {
        let read = describe(Action::Read, only(list, count)?, [from, offset, key], context);
        access(ep, read, Flags::Default)
    }),
    readmsg: call!(|ep, message, flags| by_message(ep, message, flags, |_| Action::Read)),
    write: call!(|ep, start, len, _region, to, offset, key, context| {
        let write = describe(Action::Write(None), bytes(start, len), [to, offset, key], context);
        access(ep, write, Flags::Default)
    }),
    writev: call!(|ep, list, _regions, count, to, offset, key, context| {
        let write = describe(Action::Write(None), only(list, count)?, [to, offset, key], context);
        access(ep, write, Flags::Default)
    }),
    writedata: call!(|ep, start, len, _region, data, to, offset, key, context| {
        let write =
            describe(Action::Write(Some(data)), bytes(start, len), [to, offset, key], context);
        access(ep, write, Flags::Default)
    }),
    writemsg: call!(|ep, message, flags| by_message(ep, message, flags, Action::Write)),
    inject: call!(|ep, start, len, to, offset, key| {
        let write = describe(Action::Write(None), bytes(start, len), [to, offset, key], null_mut());
        access(ep, write, Flags::Inject)
    }),
    injectdata: call!(|ep, start, len, data, to, offset, key| {
        let action = Action::Write(Some(data));
        access(
            ep,
            describe(action, bytes(start, len), [to, offset, key], null_mut()),
            Flags::Inject,
        )
    }),
    ..zeroed()
};
