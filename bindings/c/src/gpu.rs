//! Which of the caller's pointers are a GPU's, and the order of operations with its streams.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

pub use byway::Detector;
use byway::{After, Gpu, GpuBuffer, Stream};

use crate::constants::AFTER_NOTHING;
use crate::result::{Code, Result};

/// Refuses a GPU's memory for an argument that the CPU reads or writes.
#[inline(always)]
pub fn host_only<T>(gpus: &Detector, memory: *mut [T], name: &str) -> Result<*mut [T]> {
    if gpus.is_on_gpu(memory) { Err(refusal(name)) } else { Ok(memory) }
}

#[cold]
#[inline(never)]
fn refusal(name: &str) -> Code {
    Code::invalid(format_args!(
        "`{name}` is GPU memory, which this call does not support; copy it to the host"
    ))
}

/// An `after`: null, `BYWAY_AFTER_NOTHING` or a stream. It can only have come from C, so a stream exists.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Order(Option<NonNull<c_void>>);

impl Order {
    pub fn is_given(self) -> bool {
        self.0.is_some()
    }
}

impl From<Order> for After {
    fn from(order: Order) -> Self {
        match order.0 {
            None => Self::Everything,
            Some(it) if it.addr().get() == AFTER_NOTHING => Self::Nothing,
            // SAFETY: see the type's comment.
            Some(stream) => Self::Stream(unsafe { Stream::from_raw(stream.as_ptr()) }),
        }
    }
}

/// A handle to the caller's memory on a GPU. It owns nothing, so it may be dropped inside the engine.
///
/// # Safety
/// The memory must stay allocated for as long as any call or operation uses it.
pub unsafe fn adopt(memory: *mut [u8], after: Order, name: &str) -> Result<GpuBuffer> {
    // SAFETY: passed on to the caller.
    let buffer = unsafe { Gpu::adopt(memory.addr() as u64, memory.len(), ()) };
    Ok(buffer.map_err(|why| Code::invalid(format_args!("`{name}`: {why}")))?.after(after))
}

/// The GPU that has a number.
pub fn numbered(gpu: c_int) -> Result<Gpu> {
    let negative = |_| Code::invalid(format_args!("there is no GPU {gpu}"));
    Gpu::get(gpu.try_into().map_err(negative)?).map_err(Code::invalid)
}
