//! MPICH's questions about GPUs. CUDA's pointers are recognised whenever its driver is loaded.

use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::Out;
use crate::error::{Result, require};

pub fn mpix_gpu_query_support(kind: c_int, is_supported: Out<c_int>) -> Result {
    let kinds = [MPIX_GPU_SUPPORT_CUDA, MPIX_GPU_SUPPORT_ZE, MPIX_GPU_SUPPORT_HIP];
    require!(kinds.contains(&kind), MPI_ERR_ARG, "there is no kind of GPU {kind}");
    is_supported.give(kind == MPIX_GPU_SUPPORT_CUDA)
}

pub fn mpix_query_cuda_support() -> c_int {
    1
}

pub fn mpix_query_hip_support() -> c_int {
    0
}

pub use self::mpix_query_hip_support as mpix_query_ze_support;
