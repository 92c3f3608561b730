//! Keeping an array's memory in place for as long as the engine may use it.
//!
//! The engine lets go on any thread, and never takes the interpreter. So what it lets go of only joins a list,
//! which the next call from Python sweeps. The list has no lock, which a fork could find held.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyWeakrefReference};
use smallvec::SmallVec;

use super::Array;

/// Far more views of views than any program makes. The bound is for a `base` that leads in a circle.
const MAX_BASES: usize = 16;

pub type Pins = SmallVec<[Py<PyAny>; 2]>;

/// Closes the ways of freeing an object's memory that its export leaves open.
///
/// NumPy resizes an exported array if it is told not to count references, but never one that has a weak
/// reference. Nor does an array hold an export of its base, which may be a `bytearray` or an `mmap`.
pub fn pin(object: &Bound<'_, PyAny>) -> Pins {
    let (py, mut pins, mut holder) = (object.py(), Pins::new(), object.clone());
    for depth in 0..MAX_BASES {
        if depth > 0 {
            pins.extend(PyMemoryView::from(&holder).ok().map(|it| it.into_any().unbind()));
        }
        if holder.is_exact_instance_of::<PyBytes>() || holder.is_exact_instance_of::<PyByteArray>()
        {
            break;
        }
        pins.extend(PyWeakrefReference::new(&holder).ok().map(|it| it.into_any().unbind()));
        let is_view = holder.is_exact_instance_of::<PyMemoryView>();
        match holder.getattr(if is_view { intern!(py, "obj") } else { intern!(py, "base") }) {
            Ok(base) if !base.is_none() => holder = base,
            _ => break,
        }
    }
    pins
}

struct Node {
    array: Array,
    _pins: Pins,
    next: *mut Node,
}

/// What has been let go of, and waits for the interpreter.
static RETURNED: AtomicPtr<Node> = AtomicPtr::new(null_mut());

/// An array that any thread can hold and drop.
pub struct Kept(NonNull<Node>);

// SAFETY: other threads only read the array's description, and never touch its Python objects.
unsafe impl Send for Kept {}
// SAFETY: as above.
unsafe impl Sync for Kept {}

impl Kept {
    pub(super) fn new(array: Array, _pins: Pins) -> Self {
        Self(Box::leak(Box::new(Node { array, _pins, next: null_mut() })).into())
    }
}

impl std::ops::Deref for Kept {
    type Target = Array;

    fn deref(&self) -> &Array {
        // SAFETY: the node is this one's until it is dropped.
        unsafe { &self.0.as_ref().array }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let node = self.0.as_ptr();
        RETURNED.update(Ordering::Release, Ordering::Relaxed, |next| {
            // SAFETY: no other thread can see the node until it heads the list.
            unsafe { (*node).next = next };
            node
        });
    }
}

/// Releases the arrays that have been let go of. That runs Python code, so no lock may be held.
#[inline]
pub fn sweep(_: Python<'_>) {
    if RETURNED.load(Ordering::Relaxed).is_null() {
        return;
    }
    let mut next = RETURNED.swap(null_mut(), Ordering::Acquire);
    while !next.is_null() {
        // SAFETY: the swap has made the whole list this thread's.
        next = unsafe { Box::from_raw(next) }.next;
    }
}

/// Sweeps when it is dropped. It is the last field of each Python object that can keep an array.
pub struct Sweeper;

impl Drop for Sweeper {
    fn drop(&mut self) {
        Python::attach(sweep);
    }
}
