//! A model of both crates' `sync` modules.
//!
//! `membarrier` makes every thread fence wherever it is, so it is a fence on both sides: at the
//! call, and at each `compiler_fence`. Where it is denied, a `compiler_fence` is nothing.
//!
//! Loom's atomics cannot lie in shared memory. A word there holds the number of one instead, which
//! it draws when it is first used, and which is then the same through every mapping.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

pub use loom::hint::spin_loop;
pub use loom::sync::atomic::{AtomicBool, Ordering, fence};
pub use rustix::thread::MembarrierCommand;

type Word = Rc<loom::sync::atomic::AtomicU64>;

/// More than two ends with the smallest rings use.
const WORDS: usize = 16;

// Loom runs all of an execution's threads on the one that calls it.
thread_local! {
    static HAS_MEMBARRIER: Cell<bool> = const { Cell::new(false) };
    static POOL: RefCell<Vec<Word>> = const { RefCell::new(Vec::new()) };
    static DRAWN: Cell<u32> = const { Cell::new(0) };
}

/// Makes the words before any thread starts, as a fresh mapping's zeros are.
pub fn begin_execution(has_membarrier: bool) {
    HAS_MEMBARRIER.set(has_membarrier);
    POOL.set((0..=WORDS).map(|_| Word::default()).collect());
    DRAWN.set(0);
}

/// Lets loom try the other order of two threads' next steps, which it cannot see into.
pub fn may_race() {
    POOL.with_borrow(|pool| pool[0].clone()).fetch_add(1, Ordering::Relaxed);
}

pub fn membarrier(_: MembarrierCommand) -> rustix::io::Result<()> {
    HAS_MEMBARRIER.get().then(|| fence(Ordering::SeqCst)).ok_or(rustix::io::Errno::PERM)
}

pub fn compiler_fence(order: Ordering) {
    if HAS_MEMBARRIER.get() {
        fence(order);
    }
}

/// The window mutex's own test runs here too, outside any execution, where there is nothing to order.
pub mod barrier {
    use super::{Ordering, POOL, fence};

    fn order(ordering: Ordering) {
        if POOL.with_borrow(|pool| !pool.is_empty()) {
            fence(ordering);
        }
    }

    pub fn before_publishing() {
        order(Ordering::Release);
    }

    pub fn after_observing() {
        order(Ordering::Acquire);
    }
}

macro_rules! shared_atomic {
    ($name:ident, $type:ty) => {
        #[repr(transparent)]
        pub struct $name(Cell<$type>);

        impl $name {
            /// # Safety
            /// As for the real one, and the word must start as zero.
            pub unsafe fn from_ptr<'a>(word: *mut $type) -> &'a Self {
                // SAFETY: passed on to the caller.
                unsafe { &*word.cast() }
            }

            fn word(&self) -> Word {
                if self.0.get() == 0 {
                    DRAWN.set(DRAWN.get() + 1);
                    self.0.set(DRAWN.get().into());
                }
                POOL.with_borrow(|pool| pool[self.0.get() as usize].clone())
            }

            pub fn load(&self, order: Ordering) -> $type {
                self.word().load(order) as $type
            }
        }
    };
}

shared_atomic!(AtomicU32, u32);
shared_atomic!(AtomicU64, u64);

impl AtomicU64 {
    pub fn store(&self, value: u64, order: Ordering) {
        self.word().store(value, order);
    }
}

impl AtomicU32 {
    pub fn swap(&self, value: u32, order: Ordering) -> u32 {
        self.word().swap(value.into(), order) as u32
    }

    pub fn compare_exchange(
        &self,
        old: u32,
        new: u32,
        success: Ordering,
        failure: Ordering,
    ) -> Result<u32, u32> {
        let outcome = self.word().compare_exchange(old.into(), new.into(), success, failure);
        outcome.map(|was| was as u32).map_err(|was| was as u32)
    }
}

/// Loom's mutex. It is made at the first lock, which must come before any thread starts.
#[derive(Default)]
pub struct FairMutex {
    guard: Cell<Option<loom::sync::MutexGuard<'static, ()>>>,
    mutex: OnceCell<Box<loom::sync::Mutex<()>>>,
}

impl FairMutex {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn lock(&self) {
        // SAFETY: the mutex is boxed, and is dropped after the guard.
        let mutex = unsafe { &*std::ptr::from_ref(&**self.mutex.get_or_init(Box::default)) };
        self.guard.set(mutex.lock().ok());
    }

    pub unsafe fn unlock(&self) {
        self.guard.take();
    }
}
