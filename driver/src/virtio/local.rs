//! Keeping a ring's state in registers for the length of a burst.
//!
//! The compiler takes each barrier, and each way out of a loop, as a reason to store and reload
//! whatever is behind a reference. It does neither for a local variable.

use std::mem::ManuallyDrop;

/// A value that has moved into a local variable, and moves back when this is dropped.
struct Away<'a, T> {
    value: ManuallyDrop<T>,
    home: &'a mut T,
}

impl<T> Drop for Away<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the value is not used again here, and its home has only a stale copy to forget.
        unsafe { std::ptr::write(self.home, ManuallyDrop::take(&mut self.value)) };
    }
}

/// Does `work` on the value at `home`. Whatever `work` passes it to must be inlined.
#[inline(always)]
pub fn locally<T, O>(home: &mut T, work: impl FnOnce(&mut T) -> O) -> O {
    // SAFETY: nothing can see the original until the copy has replaced it, however `work` ends.
    let mut away = Away { value: ManuallyDrop::new(unsafe { std::ptr::read(home) }), home };
    work(&mut away.value)
}
