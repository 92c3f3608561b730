//! The `op` of a collective.

use std::borrow::Cow;

use byway_pml::Combiner;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::dtype::{DType, code};
use crate::error::{translate, wrong_dtype};
use crate::number::{element_type, op_named, with_number};

/// How a collective combines elements.
pub enum How<'py> {
    Named(Cow<'static, str>),
    Function(Bound<'py, PyAny>),
}

impl<'py> FromPyObject<'_, 'py> for How<'py> {
    type Error = PyErr;

    fn extract(op: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        match op.extract::<&str>() {
            Ok(name) => Ok(Self::Named(name.trim().to_lowercase().into())),
            Err(_) if op.is_callable() => Ok(Self::Function(op.to_owned())),
            Err(_) => Err(PyTypeError::new_err(format!(
                "expected the name of an op or a function of two arrays, and not {:?}",
                *op
            ))),
        }
    }
}

impl How<'_> {
    pub const SUM: Self = Self::Named(Cow::Borrowed("sum"));

    pub fn combiner(&self, dtype: DType) -> PyResult<Combiner> {
        let Self::Named(name) = self else { return Ok(Combiner::by_caller(element_type(dtype))) };
        let (dtype, name) = match (dtype.code, &**name) {
            (_, "minloc" | "maxloc") => return locating(name == "minloc", dtype),
            // As in NumPy, a sum of booleans is one too.
            (code::BOOL, "sum") => (DType::BYTE, "or"),
            (code::BOOL, name) => (DType::BYTE, name),
            (code::COMPLEX, "sum") => (DType::new(code::FLOAT, dtype.size / 2), "sum"),
            (_, name) => (dtype, name),
        };
        with_number!(with halves dtype, T => Combiner::of(op_named::<T>(name)?).map_err(translate))
    }
}

/// The combiner that finds the least value and its index, or else the greatest.
fn locating(is_least: bool, dtype: DType) -> PyResult<Combiner> {
    macro_rules! try_each {
        ($($T:ty: $value:literal $index:literal),*) => {$(
            let format = concat!("T{", $value, ":value:", $index, ":index:}");
            if dtype == DType::of_format(format.as_bytes(), 2 * size_of::<$T>())? {
                return Ok(if is_least { Combiner::min_loc::<$T>() } else { Combiner::max_loc::<$T>() });
            }
        )*};
    }
    try_each!(f32: "f" "I", i32: "i" "I", u32: "I" "I", f64: "d" "Q", i64: "q" "Q", u64: "Q" "Q");
    Err(wrong_dtype(format!(
        "minloc and maxloc need records of a 32- or 64-bit `value` and an unsigned `index` as wide, \
         such as [(\"value\", \"f8\"), (\"index\", \"u8\")], and not {dtype}"
    )))
}
