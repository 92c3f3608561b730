//! The time, which in a test may be the simulator's.

use std::time::Instant;

#[inline(always)]
pub fn now() -> Instant {
    #[cfg(test)]
    if let Some(now) = crate::simulation::NOW.get() {
        return now;
    }
    Instant::now()
}
