//! How the rings and registers reach what they share with a device or the kernel. `tests/loom`
//! compiles them against a model of this module.

pub use std::ptr::{read_volatile, write_volatile};
pub use std::sync::atomic::AtomicU32;

pub use byway_process::{barrier, racy};
