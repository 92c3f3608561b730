//! The GPUs of a process, their memory and their streams.
//!
//! The vendor's driver is loaded when a GPU is first asked for, so a build needs no toolkit, and a host
//! with no GPU pays nothing. Only NVIDIA's driver is known so far, and no name here depends on it.
//!
//! ```no_run
//! let gpu = byway_gpu::Gpu::get(0)?;
//! let buffer = gpu.allocate(4096)?;
//! buffer.write(b"hello")?;
//! # Ok::<(), byway_btl::Error>(())
//! ```

mod cuda;
mod detector;
mod gpu;
#[cfg(feature = "testing")]
pub mod testing;

pub use byway_btl::gpu::{After, GpuBuffer, RdmaSupport, Stream};
pub use detector::Detector;
pub use gpu::{Gpu, OwnedStream};
