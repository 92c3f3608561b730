//! A signal and its data, when only one side takes the window's mutex.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use crate::check;
use crate::mutex::{Control, Process};
use crate::sync::{AtomicBool, Ordering, barrier};

/// The mutex is a new one, and so orders nothing by itself.
fn locked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a free mutex.
    let control: Control = unsafe { std::mem::zeroed() };
    control.try_locked(Process::this().0, work).unwrap()
}

/// Loom finds a read of the data that is not ordered after its write.
fn hand_over(raise: fn(&AtomicBool), is_raised: fn(&AtomicBool) -> bool) {
    let owners = Rc::new((Cell::new(0), AtomicBool::new(false)));
    let origins = owners.clone();
    let origin = thread::spawn(move || {
        origins.0.set(7);
        raise(&origins.1);
    });
    while !is_raised(&owners.1) {
        thread::yield_now();
    }
    assert_eq!(owners.0.get(), 7);
    origin.join().unwrap();
}

#[test]
fn a_get_that_sees_a_signal_is_followed_by_its_data() {
    let test = || {
        let get = |word: &AtomicBool| (word.load(Ordering::Relaxed), barrier::after_observing()).0;
        hand_over(|word| locked(|| word.store(true, Ordering::Relaxed)), get);
    };
    check(3, true, test);
}

#[test]
fn a_wait_that_sees_a_nics_signal_is_followed_by_its_data() {
    let test = || {
        let by_nic = |word: &AtomicBool| word.store(true, Ordering::Release);
        hand_over(by_nic, |word| locked(|| word.load(Ordering::Relaxed)));
    };
    check(3, true, test);
}
