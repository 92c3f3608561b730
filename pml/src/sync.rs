//! What the gate synchronises with. `tests/loom` compiles the gate against a model of this module.

pub use std::hint::spin_loop;
pub use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};

pub use parking_lot::RawMutex;
pub use rustix::thread::{MembarrierCommand, membarrier};
