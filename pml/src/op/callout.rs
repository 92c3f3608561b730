//! The user's code that has to run inside the engine, which is a reduction.
//!
//! If that uses the same endpoint, it would wait for ever for the lock that its own thread holds. So the thread is
//! noted meanwhile, and the slow ways in refuse it.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Callout {
    /// The thread that is running such code, or 0. A thread looks only for what it has stored itself.
    thread: AtomicUsize,
    postponed: Mutex<Vec<Box<dyn Send>>>,
}

/// A number that no other living thread has.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Does its work when it is dropped.
struct Chore<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for Chore<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|work| work());
    }
}

impl Callout {
    /// Runs the user's code, which must not unwind. What that has postponed is done by dropping the second result.
    pub(super) fn run<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<Box<dyn Send>>) {
        self.thread.store(this_thread(), Ordering::Relaxed);
        let result = work();
        self.thread.store(0, Ordering::Relaxed);
        (result, std::mem::take(&mut self.postponed.lock()))
    }

    /// Whether the calling thread is in the engine already, to run the user's code.
    #[inline]
    pub fn is_here(&self) -> bool {
        let thread = self.thread.load(Ordering::Relaxed);
        thread != 0 && thread == this_thread()
    }

    /// Has that thread do some work once it has left the engine.
    pub fn postpone(&self, work: impl FnOnce() + Send + 'static) {
        self.postponed.lock().push(Box::new(Chore(Some(work))));
    }
}
