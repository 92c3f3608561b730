//! Receives whose bytes are combined straight out of the BTL's memory, and never reach their buffers.
//!
//! That saves a collective a copy. It is done for as much of an eager message of several fragments as it can be,
//! from the start. The rest arrives in the buffer as usual, for the collective to combine.

use crate::mem::Combination;
use crate::types::OpId;

/// A whole number of any built-in reduction's elements.
const UNIT: usize = 64;

pub struct Merge {
    pub receive: OpId,
    pub kernel: unsafe fn(Combination),
    /// What the collective would combine once the message is whole.
    pub values: Combination,
    /// The message is the left operand, and not the right.
    pub is_left: bool,
}

/// Each merge, and the bytes that it has combined.
#[derive(Default)]
pub struct Merges(Vec<(Merge, usize)>);

impl Merges {
    /// # Safety
    /// The values must be fit for the kernel, and be used by nothing else, until the merge is [ended](Self::end).
    pub unsafe fn add(&mut self, merge: Merge) {
        self.0.push((merge, 0));
    }

    /// Ends a receive's merge if it has one, and gives the values that are left to combine.
    pub fn end(&mut self, receive: OpId) -> Option<Combination> {
        let place = self.0.iter().position(|(merge, _)| merge.receive == receive)?;
        let (Merge { values: Combination { left, right, to, len }, .. }, done) =
            self.0.swap_remove(place);
        let (left, right) = (left.wrapping_add(done), right.wrapping_add(done));
        Some(Combination { left, right, to: to.wrapping_add(done), len: len - done })
    }

    /// Combines the bytes that have come for `offset` of a receive, and says whether it has.
    #[inline]
    pub(super) fn take(&mut self, receive: OpId, offset: usize, bytes: &[u8]) -> bool {
        let Some((merge, done)) = self.0.iter_mut().find(|(merge, _)| merge.receive == receive)
        else {
            return false;
        };
        let (Combination { left, right, to, len }, end) = (merge.values, offset + bytes.len());
        if *done != offset || end > len || (end < len && end % UNIT != 0) {
            return false;
        }
        let (left, right) = match merge.is_left {
            true => (bytes.as_ptr(), right.wrapping_add(offset)),
            false => (left.wrapping_add(offset), bytes.as_ptr()),
        };
        // SAFETY: these are whole elements within the values, which whoever added the merge has vouched for.
        unsafe {
            (merge.kernel)(Combination {
                left,
                right,
                to: to.wrapping_add(offset),
                len: bytes.len(),
            })
        };
        *done = end;
        true
    }
}
