//! The rings under loom, which tries the interleavings of a driver and its device, and the stale
//! reads that a weak memory model allows.
//!
//! The source files are the product's own. This crate stands in for theirs, so that what they take
//! from `crate::sync` is the model in [`sync`]. A loom cell stands for a buffer's bytes, so loom
//! finds any access to it that is not ordered after the other side's.

#[expect(dead_code, reason = "nothing fails here")]
#[path = "../../src/error.rs"]
mod error;
#[allow(dead_code, unfulfilled_lint_expectations, reason = "only a buffer's token is needed")]
#[path = "../../src/frame.rs"]
mod frame;
#[expect(dead_code, reason = "no memory is shared")]
#[path = "../../src/pages.rs"]
mod pages;

mod e1000e;
mod pci;
mod sync;
mod virtio;
mod xdp;

use std::os::fd::OwnedFd;

use self::error::{Error, Result};
use self::frame::Pool;

/// Checks `test` in every execution.
fn check(test: fn()) {
    loom::model(move || {
        sync::begin_execution();
        test();
    });
}

/// A file of zeros, to map in place of a device or a socket.
fn file(len: usize) -> OwnedFd {
    let file = rustix::fs::memfd_create("loom", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&file, len as u64).unwrap();
    file
}
