//! Threads and waiting.
//!
//! An endpoint has one engine behind a [`Gate`], and one helper thread. The owner
//! drives the engine whenever it waits. The helper serves the control channels, and stands in when
//! nobody has polled for a millisecond or so, or when a task or a parked thread needs it to.

mod gate;
mod handle;
mod helper;
mod station;
mod wait;

pub use gate::Gate;
pub use handle::Handle;
pub use station::{Entered, Visitor};

/// Aborts the process if it is dropped. It guards code that must not unwind, because the engine
/// would be left with a pointer to a buffer that the unwinding frees. That is all that can run a
/// waker or a `tracing` subscriber.
struct NoUnwind;

impl Drop for NoUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}

#[inline(always)]
pub(crate) fn without_unwinding<T>(work: impl FnOnce() -> T) -> T {
    let guard = NoUnwind;
    let result = work();
    std::mem::forget(guard);
    result
}
