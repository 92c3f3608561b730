//! Counters of completed operations.

use crate::errno::{Errno, Result};

#[derive(Default)]
pub struct Counter {
    successes: u64,
    failures: u64,
    /// The failures that a read or a wait has reported. A later one ends the next wait.
    reported: u64,
    /// How often setting the failures has changed them, which may bring back an earlier number.
    resets: u64,
    can_wait: bool,
}

impl Counter {
    pub fn new(can_wait: bool) -> Self {
        Self { can_wait, ..Self::default() }
    }

    pub fn successes(&self) -> u64 {
        self.successes
    }

    pub fn report_failures(&mut self) -> u64 {
        self.reported = self.failures;
        self.failures
    }

    #[inline(always)]
    pub fn add_successes(&mut self, count: u64) {
        self.successes = self.successes.wrapping_add(count);
    }

    pub fn add_failures(&mut self, count: u64) {
        self.failures = self.failures.wrapping_add(count);
    }

    pub fn set_successes(&mut self, count: u64) {
        self.successes = count;
    }

    pub fn set_failures(&mut self, count: u64) {
        self.resets += u64::from(count != self.failures);
        (self.failures, self.reported) = (count, self.reported.min(count));
    }

    /// How a wait for `threshold` ends, if it does. Each wait counts failures from its own `baseline`,
    /// which its first call sets, so that no other thread's call can hide one from it.
    pub fn outcome(
        &mut self,
        threshold: u64,
        baseline: &mut Option<[u64; 2]>,
    ) -> Option<Result<()>> {
        let baseline = *baseline.get_or_insert([self.reported, self.resets]);
        if !self.can_wait {
            return Some(Err(Errno::INVAL));
        }
        if self.successes >= threshold {
            return Some(Ok(()));
        }
        (baseline != [self.report_failures(), self.resets]).then_some(Err(Errno::AVAIL))
    }
}
