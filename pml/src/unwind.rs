//! Keeping a panic from unwinding through the engine.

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
pub fn without_unwinding<T>(work: impl FnOnce() -> T) -> T {
    let guard = NoUnwind;
    let result = work();
    std::mem::forget(guard);
    result
}
