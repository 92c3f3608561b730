//! DLPack. `_dlpack.py` gets the capsule, and this reads it.
//!
//! The capsule is kept rather than consumed, so its own destructor runs the producer's deleter.

use std::ffi::c_void;

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;

use super::Described;
use crate::dtype::DType;
use crate::error::{translate, wrong_dtype};
use crate::layout::Layout;

/// `DLTensor`, which is also the start of the older `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. With none, the tensor is contiguous.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`, as of major version 1.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// The flags of a tensor that is read-only, and of one that is a copy, which it would be no use to fill.
const NOT_TO_BE_WRITTEN: u64 = 0b11;

/// Exports an object's memory, and gives what holds it. `refusal` is that of its buffer protocol.
#[cold]
pub fn export(
    object: &Bound<'_, PyAny>,
    refusal: Option<PyErr>,
) -> PyResult<(Py<PyAny>, Described)> {
    static EXPORT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let export = EXPORT.import(object.py(), "byway._dlpack", "export")?;
    let (capsule, is_known_writable): (Bound<'_, PyCapsule>, bool) =
        export.call1((object, refusal))?.extract()?;
    // SAFETY: a capsule of either name holds what DLPack says, for as long as it is not consumed.
    let memory = unsafe {
        if let Ok(versioned) = capsule.pointer_checked(Some(c"dltensor_versioned")) {
            let major = versioned.cast::<u32>().read();
            if major != 1 {
                return Err(PyBufferError::new_err(format!("DLPack {major} is not supported")));
            }
            let Versioned { tensor, flags, .. } = versioned.cast().as_ref();
            describe(tensor, flags & NOT_TO_BE_WRITTEN == 0)?
        } else {
            describe(
                capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref(),
                is_known_writable,
            )?
        }
    };
    Ok((capsule.into_any().unbind(), memory))
}

/// # Safety
/// The tensor must be live.
unsafe fn describe(tensor: &Tensor, is_writable: bool) -> PyResult<Described> {
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits == 0 || !bits.is_multiple_of(8) {
        return Err(wrong_dtype(format!("elements of {bits} bits are not whole bytes")));
    }
    let dtype = DType { code: tensor.code, size: bits / 8 };
    // SAFETY: a shape and strides have an entry for each dimension.
    let entries =
        |list: *const i64| (0..tensor.dimensions as usize).map(move |at| unsafe { *list.add(at) });
    let shape = Vec::from_iter(entries(tensor.shape).map(|count| count as usize));
    let mut layout = Layout::contiguous(dtype, &shape).map_err(translate)?;
    if !tensor.strides.is_null() {
        for (axis, stride) in layout.axes.iter_mut().zip(entries(tensor.strides)) {
            axis.stride = (stride as isize).saturating_mul(dtype.size as isize);
        }
    }
    let base = match layout.len() {
        0 => std::ptr::dangling_mut(),
        _ if tensor.data.is_null() => {
            return Err(PyBufferError::new_err("the tensor has no memory"));
        }
        _ => tensor.data.wrapping_add(tensor.byte_offset as usize),
    };
    Ok(Described { base, layout, is_writable })
}
