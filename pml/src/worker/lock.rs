//! A lock that is biased towards one thread, which enters with a plain store and a plain load.
//!
//! Any other thread takes the mutex, withdraws the bias, and runs `membarrier`. That acts as the
//! fence which the owner left out: either the owner sees that the bias is gone, or the visitor sees
//! that the owner is inside and waits. The owner gets the bias back through the mutex. Where
//! `membarrier` is denied there is never a bias, and everyone takes the mutex.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use crate::sync::*;

/// A lock that its owner enters with no atomic read-modify-write.
pub struct BiasedLock<T> {
    /// The owner has entered by the bias.
    is_inside: AtomicBool,
    /// Written only under the mutex.
    is_biased: AtomicBool,
    /// Whether the owner may have the bias. Used only under the mutex.
    may_bias: AtomicBool,
    /// Raw, so that a guard is two scalars, which the fast path keeps in registers.
    mutex: FairMutex,
    value: UnsafeCell<T>,
}

// SAFETY: the lock lets one thread at a time at the value, as a mutex does.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// The value, for as long as the lock is held.
pub struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    /// False if the owner entered by the bias.
    is_locked: bool,
    stays_on_its_thread: PhantomData<*mut T>,
}

impl<T> BiasedLock<T> {
    /// Puts a value behind a lock.
    pub fn new(value: T) -> Self {
        Self {
            is_inside: false.into(),
            is_biased: false.into(),
            may_bias: membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok().into(),
            mutex: FairMutex::new(),
            value: value.into(),
        }
    }

    #[inline(always)]
    fn guard(&self, is_locked: bool) -> Guard<'_, T> {
        Guard { lock: self, is_locked, stays_on_its_thread: PhantomData }
    }

    /// Enters by the bias, if the owner has it and is not inside already.
    ///
    /// # Safety
    /// Only one thread at a time may act as the owner.
    #[inline(always)]
    pub unsafe fn try_enter(&self) -> Option<Guard<'_, T>> {
        if self.is_inside.load(Ordering::Relaxed) {
            std::hint::cold_path();
            return None;
        }
        self.is_inside.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        // Dropping the guard clears the flag again.
        let guard = self.guard(false);
        self.is_biased.load(Ordering::Relaxed).then_some(guard)
    }

    /// Enters through the mutex, and takes the bias back.
    ///
    /// # Safety
    /// As for [`try_enter`](Self::try_enter).
    pub unsafe fn enter(&self) -> Guard<'_, T> {
        assert!(!self.is_inside.load(Ordering::Relaxed), "an endpoint was used from inside itself");
        let locked = self.lock();
        if !self.may_bias.load(Ordering::Relaxed) {
            return locked;
        }
        self.is_inside.store(true, Ordering::Relaxed);
        self.is_biased.store(true, Ordering::Relaxed);
        self.guard(false)
    }

    /// Makes every [`try_enter`](Self::try_enter) fail. It is for a forked child, where the thread
    /// that was inside may not exist.
    ///
    /// # Safety
    /// No thread may be inside, or else none may enter again.
    pub unsafe fn withdraw_bias(&self) {
        self.is_biased.store(false, Ordering::Relaxed);
        self.is_inside.store(false, Ordering::Relaxed);
    }

    /// Enters from any thread.
    pub fn lock(&self) -> Guard<'_, T> {
        self.mutex.lock();
        if self.is_biased.swap(false, Ordering::SeqCst) {
            if membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                // Denied since the lock was made. The owner's stores drain long before this ends.
                self.may_bias.store(false, Ordering::Relaxed);
                std::thread::sleep(Duration::from_millis(10));
            }
            for attempt in 0_u64.. {
                if !self.is_inside.load(Ordering::Acquire) {
                    break;
                }
                // The owner leaves every microsecond or so, unless it has lost its CPU to us.
                if attempt < 200 {
                    spin_loop()
                } else {
                    std::thread::sleep(Duration::from_micros(1))
                }
            }
        }
        self.guard(true)
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a guard that is given out is the only one, by the bias or by the mutex.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_locked {
            // SAFETY: `lock` took the mutex for this guard.
            unsafe { self.lock.mutex.unlock() };
        } else {
            self.lock.is_inside.store(false, Ordering::Release);
        }
    }
}
