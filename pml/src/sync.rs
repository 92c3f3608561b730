//! What the biased lock and a window's mutex synchronise with. `tests/loom` compiles them against a
//! model of this module.

pub use std::hint::spin_loop;
use std::sync::atomic::AtomicU32;
pub use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::time::Duration;

pub use byway_process::barrier;
use parking_lot::lock_api::{RawMutex, RawMutexFair, RawMutexTimed};
pub use rustix::thread::{MembarrierCommand, membarrier};

/// How long a thread may be passed over by others that take a [`FairMutex`] again and again.
const PATIENCE: Duration = Duration::from_micros(100);

/// A mutex that is handed to the longest waiter while any has waited long. Handing it over always
/// would cost a wake-up for each entry.
pub struct FairMutex {
    raw: parking_lot::RawMutex,
    starving: AtomicU32,
}

impl FairMutex {
    pub fn new() -> Self {
        Self { raw: parking_lot::RawMutex::INIT, starving: 0.into() }
    }

    pub fn lock(&self) {
        if !self.raw.try_lock_for(PATIENCE) {
            self.starving.fetch_add(1, Ordering::Relaxed);
            self.raw.lock();
            self.starving.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// # Safety
    /// The caller must hold the mutex.
    #[inline(never)]
    pub unsafe fn unlock(&self) {
        // SAFETY: passed on to the caller.
        unsafe {
            if self.starving.load(Ordering::Relaxed) > 0 {
                self.raw.unlock_fair()
            } else {
                self.raw.unlock()
            }
        }
    }
}
