//! The numbers that can be combined, and the names of the ways to combine them.

use byway::Op;
use byway_pml::ElementType;
use pyo3::prelude::*;

use crate::dtype::DType;
use crate::error::misuse;

/// Evaluates a `PyResult` with `$T` as the Rust type of a dtype's elements. Python has no numbers of 16-bit
/// floats, so only arrays are combined `with halves`.
macro_rules! with_number {
    (with halves $dtype:expr, $T:ident => $body:expr) => {
        $crate::number::with_number!($dtype, $T => $body, FLOAT 2 byway::f16, BFLOAT 2 byway::bf16)
    };
    ($dtype:expr, $T:ident => $body:expr $(, $code:ident $size:literal $type:ty)*) => {
        $crate::number::with_number!(@each $dtype, $T, $body,
            INT 1 i8, INT 2 i16, INT 4 i32, INT 8 i64, UINT 1 u8, UINT 2 u16, UINT 4 u32, UINT 8 u64,
            FLOAT 4 f32, FLOAT 8 f64 $(, $code $size $type)*)
    };
    (@each $dtype:expr, $T:ident, $body:expr, $($code:ident $size:literal $type:ty),*) => {
        match $dtype {
            $($crate::dtype::DType { code: $crate::dtype::code::$code, size: $size, .. } => {
                type $T = $type;
                $body
            })*
            other => Err($crate::error::wrong_dtype(format!(
                "this op takes {}, and not {other}",
                [$($crate::dtype::DType::new($crate::dtype::code::$code, $size).to_string()),*].join(", ")
            ))),
        }
    };
}
pub(crate) use with_number;

/// The type that the members of a collective agree on.
pub fn element_type(dtype: DType) -> ElementType {
    let number = || with_number!(with halves dtype, T => Ok(ElementType::of::<T>()));
    number().unwrap_or(ElementType::opaque(dtype.size))
}

/// The operation of this name.
pub fn op_named<T: Copy>(name: &str) -> PyResult<Op<T>> {
    use Op::*;
    let named = [
        ("sum", Sum),
        ("product", Product),
        ("min", Min),
        ("max", Max),
        ("and", And),
        ("or", Or),
        ("xor", Xor),
        ("replace", Replace),
        ("read", Read),
    ];
    named.iter().find(|it| it.0.eq_ignore_ascii_case(name.trim())).map(|it| it.1).ok_or_else(|| {
        misuse(format!("there is no op `{name}`; choose from: {}", named.map(|it| it.0).join(", ")))
    })
}
