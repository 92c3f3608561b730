//! What `sm` synchronises with. `pml/tests/loom` compiles `sm` against a model of this module.

pub use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, compiler_fence, fence};

pub use rustix::thread::{MembarrierCommand, membarrier};
