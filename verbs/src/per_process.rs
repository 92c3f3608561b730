//! A static of which each process has its own.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use byway_process::Origin;

/// A forked child starts with the default, and leaves alone its parent's value, whose locks may be
/// held for ever.
pub(crate) struct PerProcess<T>(AtomicPtr<(Origin, T)>, PhantomData<T>);

impl<T: Default> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    pub(crate) fn get(&self) -> &T {
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: only leaked values are stored.
            if let Some((_, value)) = unsafe { current.as_ref() }.filter(|it| it.0.is_here()) {
                return value;
            }
            let new = Box::into_raw(Box::new((Origin::here(), T::default())));
            if self.0.compare_exchange(current, new, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: it was just made, and never shared.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
