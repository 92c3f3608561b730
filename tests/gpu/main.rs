//! GPU memory as the library's users see it. It runs on the stand-in driver, or with `BYWAY_TEST_GPU=real` on a
//! real GPU.
//!
//! A test that holds a stream, runs a slow kernel or reads the stand-in's counts has a process of its own.

#[macro_use]
#[path = "../library/rig/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "the library's tests use the rest")]
mod rig;

mod collectives;
mod failures;
mod order;
mod paths;
mod traffic;

use byway::{Endpoint, GpuBuffer, Source, Target, Window};
use byway_gpu::testing::{count, gpu};

/// Longer than any transport sends unasked, and than several chunks of staging.
const LONG: usize = (3 << 20) + 4099;

/// Whether each of two ends is a GPU's.
const MIXES: [[bool; 2]; 3] = [[true, true], [true, false], [false, true]];

fn on_gpu(bytes: &[u8]) -> GpuBuffer {
    let buffer = gpu().allocate(bytes.len()).unwrap();
    buffer.write(bytes).unwrap();
    buffer
}

fn bytes_of(buffer: &GpuBuffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.read(&mut bytes).unwrap();
    bytes
}

fn window_of(endpoint: &Endpoint, is_on_gpu: bool, bytes: &[u8]) -> Window {
    let window = match is_on_gpu {
        true => endpoint.gpu_window(gpu().allocate(bytes.len()).unwrap()).unwrap(),
        false => endpoint.window(bytes.len()).unwrap(),
    };
    window.write(0, bytes).unwrap();
    window
}

fn contents(window: &Window) -> Vec<u8> {
    let mut bytes = vec![0; window.size()];
    window.read(0, &mut bytes).unwrap();
    bytes
}

/// Waits until this process has no other's memory mapped. Only the stand-in can tell.
fn await_no_mapping() {
    rig::eventually(|| count("ipc_mappings").unwrap_or(0) == 0);
    assert_eq!(count("violations").unwrap_or(0), 0);
}

/// A buffer of either kind.
enum Either {
    Host(Vec<u8>),
    Gpu(GpuBuffer),
}

impl Either {
    fn new(is_on_gpu: bool, bytes: &[u8]) -> Self {
        if is_on_gpu { Self::Gpu(on_gpu(bytes)) } else { Self::Host(bytes.into()) }
    }

    fn source(&self) -> Source<'_> {
        match self {
            Self::Host(bytes) => bytes.into(),
            Self::Gpu(buffer) => buffer.into(),
        }
    }

    fn target(&mut self) -> Target<'_> {
        match self {
            Self::Host(bytes) => bytes.into(),
            Self::Gpu(buffer) => buffer.into(),
        }
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Host(bytes) => bytes.clone(),
            Self::Gpu(buffer) => bytes_of(buffer),
        }
    }
}
