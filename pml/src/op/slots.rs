//! The slots that operations live in. The table grows one slot at a time, and shrinks after a peak.
//!
//! An operation cannot move, since peers name it by its slot. So the table first stops giving out
//! its upper slots, and frees them once the operations in them have ended.

use super::Operation;
use crate::types::OpId;

/// Ends the list of vacant slots.
const END: u32 = u32::MAX;
/// The `next_vacant` of a vacant slot that is not on that list.
const SET_ASIDE: u32 = u32::MAX - 1;
/// A table of this many slots is not worth shrinking.
const SMALL: usize = 4096;

pub struct Slots {
    all: Vec<Operation>,
    /// The slot that last fell vacant, or [`END`].
    vacant: u32,
    /// No operation starts in this slot or a later one. It is at most the number of slots.
    limit: u32,
    /// Later than that of any slot which has been freed, so that no id repeats.
    first_generation: u32,
}

impl Default for Slots {
    fn default() -> Self {
        Self { all: Vec::new(), vacant: END, limit: 0, first_generation: 0 }
    }
}

impl Slots {
    #[inline(always)]
    pub fn occupy(&mut self) -> &mut Operation {
        if self.vacant >= self.limit {
            self.find_vacancy();
        }
        // SAFETY: the index is below the limit, and so below the number of slots.
        let slot = unsafe { self.all.get_unchecked_mut(self.vacant as usize) };
        self.vacant = slot.next_vacant;
        slot
    }

    #[inline(always)]
    pub fn find(&mut self, id: OpId) -> Option<&mut Operation> {
        self.all.get_mut(id.slot()).filter(|slot| slot.id == id)
    }

    /// Frees an operation's slot if it `is_over`, and gives what is left in the slot.
    #[inline(always)]
    pub fn vacate_if(
        &mut self,
        id: OpId,
        is_over: impl FnOnce(&Operation) -> bool,
    ) -> Option<&Operation> {
        let slot = self.all.get_mut(id.slot()).filter(|slot| is_over(slot) && slot.id == id)?;
        slot.id.generation = id.generation.wrapping_add(1);
        slot.next_vacant = std::mem::replace(&mut self.vacant, id.index);
        Some(slot)
    }

    pub fn vacate(&mut self, id: OpId) {
        self.vacate_if(id, |_| true);
    }

    /// How many slots hold an operation. None may have been set aside.
    #[cfg(test)]
    pub fn occupied(&self) -> usize {
        let next = |&at: &u32| self.all.get(at as usize).map(|slot| slot.next_vacant);
        self.all.len() + 1 - std::iter::successors(Some(self.vacant), next).count()
    }

    /// Puts a slot that is below the limit at the head of the list.
    #[cold]
    fn find_vacancy(&mut self) {
        while self.vacant >= self.limit && self.vacant != END {
            self.set_aside_first();
        }
        while self.vacant == END {
            if self.limit as usize == self.all.len() {
                assert!(self.limit < SET_ASIDE, "memory runs out first");
                let id = OpId { index: self.limit, generation: self.first_generation };
                self.all.push(Operation::vacant(id, SET_ASIDE));
            }
            let next = &mut self.all[self.limit as usize].next_vacant;
            if *next == SET_ASIDE {
                *next = std::mem::replace(&mut self.vacant, self.limit);
            }
            self.limit += 1;
        }
    }

    fn set_aside_first(&mut self) {
        let first = &mut self.all[self.vacant as usize];
        self.vacant = std::mem::replace(&mut first.next_vacant, SET_ASIDE);
    }

    /// Whether [`shrink`](Self::shrink) is likely to help, judged by a sample of the slots.
    pub fn is_oversized(&self) -> bool {
        let sample = || self.all.iter().step_by(self.all.len() / 16);
        self.all.len() > SMALL
            && sample().filter(|slot| slot.is_active()).count() <= 2
            && (self.limit as usize > SMALL || self.all.last().is_some_and(|it| !it.is_active()))
    }

    /// Frees the vacant slots at the top, and keeps new operations near the bottom.
    pub fn shrink(&mut self) {
        while self.vacant != END {
            self.set_aside_first();
        }
        while let Some(slot) = self.all.pop_if(|slot| slot.next_vacant == SET_ASIDE) {
            self.first_generation = self.first_generation.max(slot.id.generation);
        }
        self.all.shrink_to_fit();
        // The list is empty, so each new operation raises this as far as it must.
        self.limit = 0;
    }
}

impl std::ops::Deref for Slots {
    type Target = [Operation];

    #[inline(always)]
    fn deref(&self) -> &[Operation] {
        &self.all
    }
}

impl std::ops::DerefMut for Slots {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Operation] {
        &mut self.all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::op::Ops;

    fn end(ops: &mut Ops, id: OpId) {
        ops.complete(id);
        assert!(ops.take(id).is_some());
    }

    #[test]
    fn an_operation_that_is_started_over_and_over_does_not_pin_the_top_of_the_table() {
        let mut ops = Ops::default();
        let peak = Vec::from_iter((0..10 * SMALL).map(|_| ops.start_local(None)));
        assert!(!ops.is_oversized());
        peak.iter().for_each(|&id| end(&mut ops, id));
        let mut steady = ops.start_local(None);
        for _ in 0..2 {
            assert!(ops.is_oversized());
            ops.shrink();
            assert!(!ops.is_oversized() && ops.is_pending(steady));
            end(&mut ops, steady);
            steady = ops.start_local(None);
        }
        assert_eq!(ops.slots.len(), 1);
        (0..10 * SMALL).for_each(|_| _ = ops.start_local(None));
        assert!(peak.iter().all(|&id| !ops.exists(id)), "an old id came back to life");
    }
}
