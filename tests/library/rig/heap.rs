//! What the process uses: its heap, by a counting allocator, and its resident memory.
//!
//! The figures cover every thread, progress threads included, so a test that reads them runs
//! [`alone`](super::isolation::alone).

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// How the heap changed.
#[derive(Debug)]
pub struct Growth {
    /// The blocks allocated or resized, whether or not they were freed again.
    pub allocations: isize,
    pub blocks: isize,
    pub bytes: isize,
}

pub fn growth(work: impl FnOnce()) -> Growth {
    let region = Region::new(ALLOCATOR);
    work();
    let change = region.change();
    Growth {
        allocations: (change.allocations + change.reallocations) as isize,
        blocks: change.allocations as isize - change.deallocations as isize,
        bytes: change.bytes_allocated as isize - change.bytes_deallocated as isize,
    }
}

/// The most bytes that have ever been resident at once.
pub fn peak_resident() -> usize {
    status("VmHWM:")
}

/// The bytes that are resident now.
pub fn resident() -> usize {
    status("VmRSS:")
}

/// A size from `/proc/self/status`, in bytes.
pub fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}
