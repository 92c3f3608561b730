//! Which of the program's addresses are a GPU's. None is until the program has loaded CUDA's driver.

use std::cell::UnsafeCell;

use byway::{Detector, Gpu, GpuBuffer};

use crate::abi::*;
use crate::error::{Error, Result};

struct Global(UnsafeCell<Detector>);

// SAFETY: a detector is `Sync`, and only `watch` replaces it.
unsafe impl Sync for Global {}

static DETECTOR: Global = Global(UnsafeCell::new(Detector::always()));

#[inline(always)]
fn detector() -> &'static Detector {
    // SAFETY: no reference outlasts its call, and `watch` runs beside none.
    unsafe { &*DETECTOR.0.get() }
}

/// Stops asking about addresses, until the driver may have been loaded.
///
/// # Safety
/// No other thread may be in a call that takes a buffer.
pub unsafe fn watch() {
    // SAFETY: passed on to the caller.
    unsafe { *DETECTOR.0.get() = Detector::watching() };
}

/// Whether no address can be a GPU's. If this says no, [`adopt`] knows more.
#[inline(always)]
pub fn is_ruled_out() -> bool {
    detector().rules_out_gpus()
}

/// A handle to the program's memory if it begins on a GPU. It owns nothing, and its operations wait for all
/// the work that is queued there. It fails unless one allocation has all of it.
///
/// # Safety
/// The memory must stay allocated for as long as any call or operation uses the handle.
pub unsafe fn adopt(memory: *mut [u8]) -> Result<Option<GpuBuffer>> {
    let (start, len) = (memory.cast::<u8>(), memory.len());
    if !detector().is_on_gpu(memory) {
        return Ok(None);
    }
    // SAFETY: passed on to the caller.
    let buffer = unsafe { Gpu::adopt(start.addr() as u64, len, ()) };
    buffer.map(Some).map_err(|why| Error::new(MPI_ERR_BUFFER, why))
}
