//! From `byway_type` and `byway_op` to Rust's types and operations.

use std::ffi::{c_int, c_void};

use byway::{Number, Op};

use crate::constants::*;
use crate::gpu::{Detector, host_only};
use crate::result::{Code, Result};

/// Evaluates a result with `$T` as the type that a `byway_type` names.
macro_rules! with_type {
    ($kind:expr, $T:ident => $body:expr) => {
        with_type!($kind, $T => $body; INT8 i8, UINT8 u8, INT16 i16, UINT16 u16, INT32 i32, UINT32 u32,
            INT64 i64, UINT64 u64, FLOAT f32, DOUBLE f64, FLOAT16 byway::f16, BFLOAT16 byway::bf16)
    };
    ($kind:expr, $T:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $kind {
            $($crate::constants::$name => {
                type $T = $type;
                $body
            })*
            other => Err($crate::numbers::unknown_type(other, &[$(stringify!($name)),*])),
        }
    };
}
pub(crate) use with_type;

#[cold]
pub fn unknown_type(kind: c_int, names: &[&str]) -> Code {
    Code::invalid(format_args!("the type {kind} is none of BYWAY_{}", names.join(", BYWAY_")))
}

/// # Safety
/// Unless it is null, `number` must lead to a `T`.
pub unsafe fn read<T: Number>(number: *const c_void, gpus: &Detector, name: &str) -> Result<T> {
    host_only(gpus, std::ptr::slice_from_raw_parts_mut(number.cast_mut(), 1), name)?;
    // SAFETY: passed on to the caller.
    (!number.is_null())
        .then(|| unsafe { number.cast::<T>().read_unaligned() })
        .ok_or_else(|| Code::null(name))
}

/// The operation that a `byway_op` names. It asks for the `scalar` only if it needs one.
pub fn operation<T: Number>(op: c_int, scalar: impl FnOnce() -> Result<T>) -> Result<Op<T>> {
    let op = match op {
        SUM => Op::Sum,
        PRODUCT => Op::Product,
        MIN => Op::Min,
        MAX => Op::Max,
        AND => Op::And,
        OR => Op::Or,
        XOR => Op::Xor,
        REPLACE => Op::Replace,
        NO_OP => Op::Read,
        SCALED_SUM => Op::ScaledSum(scalar()?),
        REPLACE_IF => Op::ReplaceIf(scalar()?),
        MIN_LOC..=OWN_COMMUTATIVE => {
            return Err(Code::invalid(format_args!("the operation {op} is only for collectives")));
        }
        other => return Err(Code::invalid(format_args!("{other} is not a byway_op"))),
    };
    op.check()?;
    Ok(op)
}

/// For a call that has nowhere to take a scalar from.
pub fn no_scalar<T>() -> Result<T> {
    Err(Code::invalid("this call cannot do an operation that has a scalar"))
}
