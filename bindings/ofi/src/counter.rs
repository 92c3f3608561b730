//! Counters of completed operations.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use crate::boundary::{Object, PLAIN, header, table, zeroed};
use crate::domain::{Domain, Member, check_wait_object, wait};
use crate::errno::{Errno, Result};
use crate::sys::*;

#[derive(Default)]
pub struct Counter {
    pub successes: u64,
    pub failures: u64,
    /// The failures that a read or a wait has told of. Any other ends a new wait.
    reported: u64,
    /// How often setting the failures has changed them, which may bring back an earlier number.
    resets: u64,
    can_wait: bool,
    pub endpoints: Vec<usize>,
}

impl Counter {
    /// How a wait for `threshold` ends, if it does. Each wait has a `baseline` from its first look,
    /// so that no other thread's call can hide a failure from it.
    fn verdict(
        &mut self,
        threshold: u64,
        baseline: &mut Option<[u64; 2]>,
    ) -> Option<Result<c_int>> {
        let baseline = *baseline.get_or_insert([self.reported, self.resets]);
        if !self.can_wait {
            return Some(Err(Errno::INVAL));
        }
        if self.successes >= threshold {
            return Some(Ok(0));
        }
        (baseline != [self.report_failures(), self.resets]).then_some(Err(Errno::AVAIL))
    }

    fn set_failures(&mut self, count: u64) {
        self.resets += u64::from(count != self.failures);
        (self.failures, self.reported) = (count, self.reported.min(count));
    }

    fn report_failures(&mut self) -> u64 {
        self.reported = self.failures;
        self.failures
    }
}

pub type Fid = Object<fid_cntr, Member>;

/// Moves the counter's endpoints on, and then does `work`.
///
/// # Safety
/// As fi_cntr(3) says.
unsafe fn with<T>(counter: *mut fid_cntr, work: impl FnOnce(&mut Counter) -> T) -> Result<T> {
    // SAFETY: passed on to the caller.
    unsafe {
        let Member { domain, key } = Fid::inner(counter)?;
        domain.data(|state| {
            state.progress(0, |sinks| &sinks.counters[*key].endpoints);
            Ok(work(&mut state.sinks.counters[*key]))
        })
    }
}

/// # Safety
/// As fi_cntr(3) says.
unsafe fn change(counter: *mut fid_cntr, change: impl FnOnce(&mut Counter)) -> Result<c_int> {
    // SAFETY: passed on to the caller.
    unsafe { with(counter, change) }.map(|()| 0)
}

static FID: fi_ops = fi_ops {
    close: call!(|counter| Fid::close(counter, |it| it.domain.control(|state| {
        Errno::BUSY.unless(state.sinks.counters[it.key].endpoints.is_empty())?;
        state.sinks.counters.remove(it.key);
        Ok(())
    }))),
    ..PLAIN
};

static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: call!(|counter| with(counter, |it| it.successes)),
    readerr: call!(|counter| with(counter, Counter::report_failures)),
    add: call!(|counter, n| change(counter, |it| it.successes = it.successes.wrapping_add(n))),
    adderr: call!(|counter, n| change(counter, |it| it.failures = it.failures.wrapping_add(n))),
    set: call!(|counter, n| change(counter, |it| it.successes = n)),
    seterr: call!(|counter, n| change(counter, |it| it.set_failures(n))),
    wait: call!(|counter, threshold, timeout| {
        let mut baseline = None;
        let look = || {
            with(counter, |it| it.verdict(threshold, &mut baseline))
                .unwrap_or_else(|it| Some(Err(it)))
        };
        wait(timeout, look).unwrap_or(Err(Errno::TIMEDOUT))
    }),
    ..zeroed()
};

/// # Safety
/// `out` must be writable.
pub unsafe fn open(
    domain: &Arc<Domain>,
    attributes: &fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> Result<c_int> {
    check_wait_object(attributes.wait_obj)?;
    Errno::NOSYS.unless(attributes.events == FI_CNTR_EVENTS_COMP)?;
    Errno::BADFLAGS.unless(attributes.flags == 0)?;
    let counter = Counter { can_wait: attributes.wait_obj != FI_WAIT_NONE, ..Default::default() };
    let member = domain.admit(|state| state.sinks.counters.insert(counter));
    let face = fid_cntr { fid: header(FI_CLASS_CNTR, &FID, context), ops: table(&OPS) };
    // SAFETY: passed on to the caller.
    unsafe { Fid::open(face, member, out) }
}
