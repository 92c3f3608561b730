//! fi_atomic(3): those of libfabric's types and operations that Byway's accumulates have.

use std::ffi::{c_int, c_void};

use byway::{Number, Op};
use byway_btl::Convertor;
use byway_pml::Reduction;

use super::{Flags, INJECTED, access, bytes};
use crate::boundary::{array, only};
use crate::endpoint::Action;
use crate::errno::{Errno, Result};
use crate::info::MAX_ATOMIC;
use crate::sys::*;

/// The operands of a read, which ignores them. They are never written.
static mut ZEROS: [u8; MAX_ATOMIC] = [0; MAX_ATOMIC];

/// The three families of calls.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Plain,
    Fetch,
    Compare,
}

/// How an operation is done on a type.
struct Method {
    reduction: Reduction,
    size: usize,
    max_count: usize,
}

/// `expected` has the bits that a comparison looks for.
fn method_for<T: Number>(op: fi_op, family: Family, expected: u64) -> Option<Method> {
    let op = match (op, family) {
        (FI_CSWAP, Family::Compare) if T::IS_INTEGER => Op::ReplaceIf(T::from_word(expected)),
        (_, Family::Compare) => return None,
        (FI_ATOMIC_READ, Family::Fetch) => Op::Read,
        (FI_ATOMIC_WRITE, _) => Op::Replace,
        (FI_MIN, _) => Op::Min,
        (FI_MAX, _) => Op::Max,
        (FI_SUM, _) => Op::Sum,
        (FI_PROD, _) => Op::Product,
        (FI_BAND, _) => Op::And,
        (FI_BOR, _) => Op::Or,
        (FI_BXOR, _) => Op::Xor,
        _ => return None,
    };
    let size = size_of::<T>();
    let max_count = if family == Family::Compare { 1 } else { MAX_ATOMIC / size };
    Some(Method { reduction: Reduction::of(op).ok()?, size, max_count })
}

fn method(datatype: fi_datatype, op: fi_op, family: Family, expected: u64) -> Result<Method> {
    let method_for = match datatype {
        FI_INT8 => method_for::<i8>,
        FI_UINT8 => method_for::<u8>,
        FI_INT16 => method_for::<i16>,
        FI_UINT16 => method_for::<u16>,
        FI_INT32 => method_for::<i32>,
        FI_UINT32 => method_for::<u32>,
        FI_INT64 => method_for::<i64>,
        FI_UINT64 => method_for::<u64>,
        FI_FLOAT => method_for::<f32>,
        FI_DOUBLE => method_for::<f64>,
        _ => return Err(Errno::OPNOTSUPP),
    };
    method_for(op, family, expected).ok_or(Errno::OPNOTSUPP)
}

/// `fi_query_atomic`.
pub fn query(
    datatype: fi_datatype,
    op: fi_op,
    flags: u64,
    out: &mut fi_atomic_attr,
) -> Result<c_int> {
    let family = match flags {
        0 => Family::Plain,
        FI_FETCH_ATOMIC => Family::Fetch,
        FI_COMPARE_ATOMIC => Family::Compare,
        _ => return Err(if flags & FI_TAGGED == 0 { Errno::BADFLAGS } else { Errno::OPNOTSUPP }),
    };
    let Method { size, max_count, .. } = method(datatype, op, family, 0)?;
    (out.size, out.count) = (size, max_count);
    Ok(0)
}

fn validate(
    datatype: fi_datatype,
    op: fi_op,
    family: Family,
    count: Option<&mut usize>,
) -> Result<c_int> {
    *count.ok_or(Errno::INVAL)? = method(datatype, op, family, 0)?.max_count;
    Ok(0)
}

/// A call's arrays. Only a fetch has the second, and only a comparison the third.
#[derive(Clone, Copy)]
struct Arrays(fi_ioc, Option<fi_ioc>, Option<fi_ioc>);

fn elements(start: *const c_void, count: usize) -> fi_ioc {
    fi_ioc { addr: start.cast_mut(), count }
}

/// # Safety
/// As fi_atomic(3) says.
unsafe fn atomic(
    ep: *mut fid_ep,
    Arrays(mut operands, old, expected): Arrays,
    place: [u64; 3],
    (datatype, op): (fi_datatype, fi_op),
    (mut flags, context): (Flags, *mut c_void),
) -> Result<isize> {
    let family = expected.map_or(old.map_or(Family::Plain, |_| Family::Fetch), |_| Family::Compare);
    let Method { mut reduction, size, max_count } = method(datatype, op, family, 0)?;
    if let Some(old) = old.filter(|_| op == FI_ATOMIC_READ) {
        operands = elements((&raw const ZEROS).cast(), old.count);
        if let Flags::Given(flags) = &mut flags {
            *flags &= !FI_INJECT;
        }
    }
    Errno::MSGSIZE.unless(operands.count <= max_count)?;
    let is_whole = |it: &fi_ioc| it.count == operands.count && !it.addr.is_null();
    Errno::INVAL.unless(operands.count > 0 && old.iter().chain(&expected).all(is_whole))?;
    let (len, mut bits) = (operands.count * size, [0; 8]);
    // SAFETY: passed on to the caller. A comparison has one element.
    unsafe {
        if let Some(expected) = expected {
            bits[..size].copy_from_slice(array(expected.addr.cast(), size)?);
            reduction = method(datatype, op, family, u64::from_le_bytes(bits))?.reduction;
        }
        let old = old.map(|old| Convertor::contiguous(old.addr.cast(), len));
        let action = Action::Atomic { reduction, old };
        access(ep, (action, bytes(operands.addr, len)), place, (flags, context))
    }
}

/// # Safety
/// As fi_atomic(3) says.
unsafe fn by_message(
    ep: *mut fid_ep,
    message: *const fi_msg_atomic,
    [old, expected]: [Option<fi_ioc>; 2],
    flags: u64,
) -> Result<isize> {
    Errno::BADFLAGS.unless(flags & FI_REMOTE_CQ_DATA == 0)?;
    // SAFETY: passed on to the caller.
    unsafe {
        let it = message.as_ref().ok_or(Errno::INVAL)?;
        let operands = only(it.msg_iov, if it.op == FI_ATOMIC_READ { 0 } else { it.iov_count })?;
        let far = only(it.rma_iov, it.rma_iov_count)?;
        Errno::INVAL.unless(far.count == old.unwrap_or(operands).count)?;
        let (place, manner) = ([it.addr, far.addr, far.key], (Flags::Given(flags), it.context));
        atomic(ep, Arrays(operands, old, expected), place, (it.datatype, it.op), manner)
    }
}

#[rustfmt::skip]
pub static OPS: fi_ops_atomic = fi_ops_atomic {
    write: call!(|ep, start, count, _region, to, offset, key, datatype, op, context| {
        let arrays = Arrays(elements(start, count), None, None);
        atomic(ep, arrays, [to, offset, key], (datatype, op), (Flags::Default, context))
    }),
    writev: call!(|ep, list, _regions, count, to, offset, key, datatype, op, context| {
        let arrays = Arrays(only(list, count)?, None, None);
        atomic(ep, arrays, [to, offset, key], (datatype, op), (Flags::Default, context))
    }),
    writemsg: call!(|ep, message, flags| by_message(ep, message, [None, None], flags)),
    inject: call!(|ep, start, count, to, offset, key, datatype, op| {
        let arrays = Arrays(elements(start, count), None, None);
        atomic(ep, arrays, [to, offset, key], (datatype, op), INJECTED)
    }),
    readwrite: call!(|ep, start, count, _a, old, _b, to, offset, key, datatype, op, context| {
        let arrays = Arrays(elements(start, count), Some(elements(old, count)), None);
        atomic(ep, arrays, [to, offset, key], (datatype, op), (Flags::Default, context))
    }),
    readwritev: call!(|
        ep, list, _a, count, old, _b, olds, to, offset, key, datatype, op, context
    | {
        let operands = only(list, if op == FI_ATOMIC_READ { 0 } else { count })?;
        let arrays = Arrays(operands, Some(only(old, olds)?), None);
        atomic(ep, arrays, [to, offset, key], (datatype, op), (Flags::Default, context))
    }),
    readwritemsg: call!(|ep, message, old, _regions, olds, flags| {
        by_message(ep, message, [Some(only(old, olds)?), None], flags)
    }),
    compwrite: call!(|
        ep, start, n, _a, expected, _b, old, _c, to, at, key, datatype, op, context
    | {
        let arrays =
            Arrays(elements(start, n), Some(elements(old, n)), Some(elements(expected, n)));
        atomic(ep, arrays, [to, at, key], (datatype, op), (Flags::Default, context))
    }),
    compwritev: call!(|
        ep, list, _a, n, expected, _b, m, old, _c, olds, to, at, key, datatype, op, context
    | {
        let arrays = Arrays(only(list, n)?, Some(only(old, olds)?), Some(only(expected, m)?));
        atomic(ep, arrays, [to, at, key], (datatype, op), (Flags::Default, context))
    }),
    compwritemsg: call!(|ep, message, expected, _a, count, old, _b, olds, flags| {
        by_message(ep, message, [Some(only(old, olds)?), Some(only(expected, count)?)], flags)
    }),
    writevalid: call!(|_ep, datatype, op, n| validate(datatype, op, Family::Plain, n.as_mut())),
    readwritevalid: call!(|_ep, datatype, op, n| validate(datatype, op, Family::Fetch, n.as_mut())),
    compwritevalid: call!(|_ep, datatype, op, n| validate(datatype, op, Family::Compare, n.as_mut())),
    ..rest!(fi_ops_atomic)
};
