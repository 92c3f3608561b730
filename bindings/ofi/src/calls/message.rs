//! fi_msg(3) and fi_tagged(3).

use std::ffi::c_void;

use super::{Flags, INJECTED, bytes, data_if, enter};
use crate::boundary::only;
use crate::endpoint::{Receive, Send};
use crate::errno::{Errno, Result};
use crate::sys::*;

/// What any receive may be given. Every completion level holds once the data is in the buffer.
const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MORE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
const PROBE_FLAGS: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// The calls that an MPI makes for each message have this inlined, and the others share [`send`].
///
/// # Safety
/// As fi_msg(3) says.
#[inline(always)]
unsafe fn send_inline(
    (endpoint, to): (*mut fid_ep, fi_addr_t),
    bytes: iovec,
    [tag, data]: [Option<u64>; 2],
    (flags, context): (Flags, *mut c_void),
) -> Result<isize> {
    let send = Send { bytes, to, tag, data, context: context.expose_provenance() };
    // SAFETY: passed on to the caller.
    unsafe {
        enter(
            endpoint,
            #[inline(always)]
            |endpoint| endpoint.send(send, flags.resolve(endpoint)?),
        )
    }
}

#[inline(never)]
unsafe fn send(
    route: (*mut fid_ep, fi_addr_t),
    bytes: iovec,
    label: [Option<u64>; 2],
    manner: (Flags, *mut c_void),
) -> Result<isize> {
    // SAFETY: passed on to the caller.
    unsafe { send_inline(route, bytes, label, manner) }
}

/// # Safety
/// As fi_msg(3) says.
#[inline(always)]
unsafe fn receive(
    (endpoint, from): (*mut fid_ep, fi_addr_t),
    bytes: iovec,
    tag: Option<(u64, u64)>,
    (flags, context): (Option<u64>, *mut c_void),
) -> Result<isize> {
    let receive = Receive { bytes, from, tag, context: context.expose_provenance() };
    // SAFETY: passed on to the caller.
    unsafe {
        enter(
            endpoint,
            #[inline(always)]
            |endpoint| match flags {
                Some(flags) if flags & PROBE_FLAGS != 0 => endpoint.probe(receive, flags),
                _ => endpoint.receive(receive, flags.unwrap_or(endpoint.default_flags(FI_RECV))),
            },
        )
    }
}

pub static UNTAGGED: fi_ops_msg = fi_ops_msg {
    recv: call!(|ep, start, len, _region, from, context| {
        receive((ep, from), bytes(start, len), None, (None, context))
    }),
    recvv: call!(|ep, list, _regions, count, from, context| {
        receive((ep, from), only(list, count)?, None, (None, context))
    }),
    recvmsg: call!(|ep, message, flags| {
        Errno::BADFLAGS.unless(flags & !(RECEIVE_FLAGS | FI_MULTI_RECV) == 0)?;
        let it = message.as_ref().ok_or(Errno::INVAL)?;
        receive((ep, it.addr), only(it.msg_iov, it.iov_count)?, None, (Some(flags), it.context))
    }),
    send: call!(|ep, start, len, _region, to, context| {
        send((ep, to), bytes(start, len), [None, None], (Flags::Default, context))
    }),
    sendv: call!(|ep, list, _regions, count, to, context| {
        send((ep, to), only(list, count)?, [None, None], (Flags::Default, context))
    }),
    senddata: call!(|ep, start, len, _region, data, to, context| {
        send((ep, to), bytes(start, len), [None, Some(data)], (Flags::Default, context))
    }),
    sendmsg: call!(|ep, message, flags| {
        let it = message.as_ref().ok_or(Errno::INVAL)?;
        let (bytes, label) = (only(it.msg_iov, it.iov_count)?, [None, data_if(flags, it.data)]);
        send((ep, it.addr), bytes, label, (Flags::Given(flags), it.context))
    }),
    inject: call!(|ep, start, len, to| send((ep, to), bytes(start, len), [None, None], INJECTED)),
    injectdata: call!(|ep, start, len, data, to| {
        send((ep, to), bytes(start, len), [None, Some(data)], INJECTED)
    }),
    ..rest!(fi_ops_msg)
};

pub static TAGGED: fi_ops_tagged = fi_ops_tagged {
    recv: call!(|ep, start, len, _region, from, tag, ignore, context| {
        receive((ep, from), bytes(start, len), Some((tag, ignore)), (None, context))
    }),
    recvv: call!(|ep, list, _regions, count, from, tag, ignore, context| {
        receive((ep, from), only(list, count)?, Some((tag, ignore)), (None, context))
    }),
    recvmsg: call!(|ep, message, flags| {
        Errno::BADFLAGS.unless(flags & !(RECEIVE_FLAGS | PROBE_FLAGS) == 0)?;
        let it = message.as_ref().ok_or(Errno::INVAL)?;
        let has_buffer = flags & (FI_PEEK | FI_DISCARD) == 0;
        let bytes = only(it.msg_iov, if has_buffer { it.iov_count } else { 0 })?;
        receive((ep, it.addr), bytes, Some((it.tag, it.ignore)), (Some(flags), it.context))
    }),
    send: call!(|ep, start, len, _region, to, tag, context| {
        send((ep, to), bytes(start, len), [Some(tag), None], (Flags::Default, context))
    }),
    sendv: call!(|ep, list, _regions, count, to, tag, context| {
        send((ep, to), only(list, count)?, [Some(tag), None], (Flags::Default, context))
    }),
    senddata: call!(|ep, start, len, _region, data, to, tag, context| {
        send_inline((ep, to), bytes(start, len), [Some(tag), Some(data)], (Flags::Default, context))
    }),
    sendmsg: call!(|ep, message, flags| {
        let it = message.as_ref().ok_or(Errno::INVAL)?;
        let (bytes, data) = (only(it.msg_iov, it.iov_count)?, data_if(flags, it.data));
        send((ep, it.addr), bytes, [Some(it.tag), data], (Flags::Given(flags), it.context))
    }),
    inject: call!(|ep, start, len, to, tag| {
        send_inline((ep, to), bytes(start, len), [Some(tag), None], INJECTED)
    }),
    injectdata: call!(|ep, start, len, data, to, tag| {
        send_inline((ep, to), bytes(start, len), [Some(tag), Some(data)], INJECTED)
    }),
    ..rest!(fi_ops_tagged)
};
