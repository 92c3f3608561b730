//! Threads and waiting.
//!
//! An endpoint has one engine behind a [`Gate`], and one helper thread. The owner
//! drives the engine whenever it waits. The helper serves the control channels, and stands in when
//! nobody has polled for a millisecond or so, or when a task or a parked thread needs it to.

mod gate;
mod handle;
mod helper;
mod process;
mod station;
mod wait;

pub use gate::Gate;
pub use handle::Handle;
pub use station::{Entered, Visitor};

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::gate::{Gate, Guard};

    #[test]
    fn an_owner_and_visitors_never_overlap() {
        let (gate, stop) = (Gate::new((0_u64, 0_u64)), AtomicBool::new(false));
        // Two separate increments, so that an overlap would show as a difference or a loss.
        let bump = |mut guard: Guard<(u64, u64)>| {
            assert_eq!(guard.0, guard.1);
            guard.0 = std::hint::black_box(guard.0) + 1;
            guard.1 = std::hint::black_box(guard.1) + 1;
        };
        let entries = std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..5000 {
                    bump(gate.lock());
                    std::thread::yield_now();
                }
                stop.store(true, Ordering::Relaxed);
            });
            let mut entries = 0;
            while !stop.load(Ordering::Relaxed) {
                // SAFETY: only this thread acts as the owner.
                bump(unsafe { gate.try_enter().unwrap_or_else(|| gate.enter()) });
                entries += 1;
            }
            entries
        });
        assert_eq!(*gate.lock(), (entries + 5000, entries + 5000));
    }
}
