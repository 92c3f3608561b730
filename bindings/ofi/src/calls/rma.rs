//! fi_rma(3). A remote address is an offset in its region.

use super::{Flags, INJECTED, access, bytes, data_if};
use crate::boundary::only;
use crate::endpoint::Action;
use crate::errno::{Errno, Result};
use crate::sys::*;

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
        access(ep, (action, near), [it.addr, far.addr, far.key], (Flags::Given(flags), it.context))
    }
}

pub static OPS: fi_ops_rma = fi_ops_rma {
    read: call!(|ep, start, len, _region, from, at, key, context| {
        access(ep, (Action::Read, bytes(start, len)), [from, at, key], (Flags::Default, context))
    }),
    readv: call!(|ep, list, _regions, count, from, at, key, context| {
        access(ep, (Action::Read, only(list, count)?), [from, at, key], (Flags::Default, context))
    }),
    readmsg: call!(|ep, message, flags| by_message(ep, message, flags, |_| Action::Read)),
    write: call!(|ep, start, len, _region, to, at, key, context| {
        access(
            ep,
            (Action::Write(None), bytes(start, len)),
            [to, at, key],
            (Flags::Default, context),
        )
    }),
    writev: call!(|ep, list, _regions, n, to, at, key, context| {
        access(ep, (Action::Write(None), only(list, n)?), [to, at, key], (Flags::Default, context))
    }),
    writedata: call!(|ep, start, len, _region, data, to, at, key, context| {
        let write = (Action::Write(Some(data)), bytes(start, len));
        access(ep, write, [to, at, key], (Flags::Default, context))
    }),
    writemsg: call!(|ep, message, flags| by_message(ep, message, flags, Action::Write)),
    inject: call!(|ep, start, len, to, at, key| {
        access(ep, (Action::Write(None), bytes(start, len)), [to, at, key], INJECTED)
    }),
    injectdata: call!(|ep, start, len, data, to, at, key| {
        access(ep, (Action::Write(Some(data)), bytes(start, len)), [to, at, key], INJECTED)
    }),
    ..rest!(fi_ops_rma)
};
