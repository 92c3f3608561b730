//! What a binding remembers about the operations whose outcomes it has queued.

use crate::types::OpId;

/// A table that is longer than this is freed when it falls empty.
const LARGE: usize = 1 << 16;

/// A value for each of some operations, in a table that their slots index.
pub struct BySlot<T> {
    slots: Vec<Option<(OpId, T)>>,
    count: usize,
}

impl<T> Default for BySlot<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), count: 0 }
    }
}

impl<T> BySlot<T> {
    /// Gives a value to an operation that has none.
    #[inline(always)]
    pub fn insert(&mut self, id: OpId, value: T) {
        self.count += 1;
        match self.slots.get_mut(id.slot()) {
            Some(slot) => *slot = Some((id, value)),
            None => *self.grow(id.slot()) = Some((id, value)),
        }
    }

    #[cold]
    fn grow(&mut self, slot: usize) -> &mut Option<(OpId, T)> {
        self.slots.resize_with(slot + 1, || None);
        &mut self.slots[slot]
    }

    /// Takes the value of an operation that has one.
    #[inline(always)]
    pub fn take(&mut self, id: OpId) -> T {
        self.count -= 1;
        self.slots[id.slot()].take().expect("a queued operation is tracked").1
    }

    /// Whether no operation has a value.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The operations and their values, in the order of their slots.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &(OpId, T)> {
        self.slots.iter().flatten()
    }

    /// Gives back the memory of a peak, once that is over.
    #[inline(always)]
    pub fn shrink_after_a_peak(&mut self) {
        if self.slots.len() > LARGE && self.is_empty() {
            self.slots = Vec::new();
        }
    }
}
