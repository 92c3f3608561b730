//! An owner and its visitors at a lock.

use std::rc::Rc;

use loom::cell::Cell;
use loom::thread;

use crate::check;
use crate::lock::{BiasedLock, Guard};

/// Loom finds any access to the cell that is not ordered after the one before.
fn bump(count: Guard<Cell<usize>>) {
    count.set(count.get() + 1);
}

/// The owner starts with the bias if it can have it, and enters twice more.
fn contend<const VISITORS: usize, const VISITS: usize>() {
    let lock = Rc::new(BiasedLock::new(Cell::new(0)));
    // SAFETY: only this thread acts as the owner.
    let enter = || bump(unsafe { lock.try_enter().unwrap_or_else(|| lock.enter()) });
    enter();
    let visit = |lock: Rc<BiasedLock<_>>| {
        thread::spawn(move || (0..VISITS).for_each(|_| bump(lock.lock())))
    };
    let visitors = [(); VISITORS].map(|()| visit(lock.clone()));
    enter();
    enter();
    visitors.into_iter().for_each(|visitor| visitor.join().unwrap());
    assert_eq!(lock.lock().get(), 3 + VISITORS * VISITS);
}

#[test]
fn the_bias_is_withdrawn_and_taken_back_with_no_overlap() {
    check(5, true, contend::<1, 2>);
}

#[test]
fn a_second_visitor_relies_on_the_first_ones_barrier() {
    check(3, true, contend::<2, 1>);
}

#[test]
fn everyone_takes_the_mutex_where_membarrier_is_denied() {
    check(5, false, contend::<1, 2>);
}
