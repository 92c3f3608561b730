//! fi_cntr(3).

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use byway_pml::wait_on_workers;

use super::{check_wait_object, deadline};
use crate::boundary::{Object, Output, PLAIN, header, table};
use crate::counter::Counter;
use crate::domain::{Domain, Handle, Objects};
use crate::errno::{Errno, Result};
use crate::sys::*;

pub type Fid = Object<fid_cntr, Handle>;

/// Polls the endpoints that are bound to a counter, and gives the counter.
fn poll(objects: &mut Objects, key: usize) -> &mut Counter {
    objects.progress(0, |completions| completions.counters.endpoints(key));
    &mut objects.completions.counters[key]
}

/// # Safety
/// As fi_cntr(3) says.
unsafe fn change(counter: *mut fid_cntr, change: fn(&mut Counter, u64), n: u64) -> Result<c_int> {
    // SAFETY: passed on to the caller.
    unsafe {
        let Handle { domain, key } = Fid::inner(counter)?;
        domain.data(|objects| {
            change(poll(objects, *key), n);
            objects.wake_sleepers();
        });
    }
    Ok(0)
}

static FID: fi_ops = fi_ops {
    close: call!(|counter| Fid::close(counter, |it| {
        it.domain.control(|objects| objects.completions.counters.remove(it.key))
    })),
    ..PLAIN
};

static OPS: fi_ops_cntr = fi_ops_cntr {
    read: call!(|counter| {
        let Handle { domain, key } = Fid::inner(counter)?;
        Ok(domain.data(|objects| poll(objects, *key).successes()))
    }),
    readerr: call!(|counter| {
        let Handle { domain, key } = Fid::inner(counter)?;
        Ok(domain.data(|objects| poll(objects, *key).report_failures()))
    }),
    add: call!(|counter, n| change(counter, Counter::add_successes, n)),
    adderr: call!(|counter, n| change(counter, Counter::add_failures, n)),
    set: call!(|counter, n| change(counter, Counter::set_successes, n)),
    seterr: call!(|counter, n| change(counter, Counter::set_failures, n)),
    wait: call!(|counter, threshold, timeout| {
        let (&Handle { ref domain, key }, mut baseline) = (Fid::inner(counter)?, None);
        let outcome = wait_on_workers(deadline(timeout), |watch| {
            domain.data(|objects| {
                objects.watch(watch, |completions| completions.counters.endpoints(key));
                poll(objects, key).outcome(threshold, &mut baseline)
            })
        });
        outcome.unwrap_or(Err(Errno::TIMEDOUT)).map(|()| 0)
    }),
    ..rest!(fi_ops_cntr)
};

pub fn open(
    domain: &Arc<Domain>,
    attributes: &fi_cntr_attr,
    out: Output<fid_cntr>,
    context: *mut c_void,
) -> Result<c_int> {
    check_wait_object(attributes.wait_obj)?;
    Errno::NOSYS.unless(attributes.events == FI_CNTR_EVENTS_COMP)?;
    Errno::BADFLAGS.unless(attributes.flags == 0)?;
    let counter = Counter::new(attributes.wait_obj != FI_WAIT_NONE);
    let handle = domain.insert(|objects| objects.completions.counters.insert(counter));
    let base = fid_cntr { fid: header(FI_CLASS_CNTR, &FID, context), ops: table(&OPS) };
    Ok(Fid::open(base, handle, out))
}
