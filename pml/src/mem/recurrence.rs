//! Telling a buffer that a program uses again and again from one that it uses once.
//!
//! Only the first kind repays a place in a BTL's registration cache. This remembers the addresses of
//! buffers that were not in the cache, and so pins nothing.

use foldhash::HashMap;

use crate::types::OpId;

/// With this many buffers on record, it starts again.
const MOST: usize = 1 << 13;

/// A buffer's address, and whether peers are to read it. A cache may have it for one use only.
pub(super) type Use = (usize, bool);

struct Misses {
    count: u8,
    /// The operation that was counted last. One that is held up asks again.
    last: OpId,
}

#[derive(Default)]
pub(super) struct Recurrence(HashMap<Use, Misses>);

impl Recurrence {
    /// Counts a miss, and says whether to try the cache: at the second, fourth, eighth and so on. An
    /// address that is mapped afresh each time never hits, and so is tried ever more seldom.
    pub(super) fn miss(&mut self, buffer: Use, id: OpId) -> bool {
        if self.0.len() == MOST {
            self.0.clear();
        }
        let misses = self.0.entry(buffer).or_insert(Misses { count: 1, last: id });
        if std::mem::replace(&mut misses.last, id) != id {
            misses.count = misses.count.wrapping_add(1);
        }
        misses.count > 1 && misses.count.is_power_of_two()
    }

    pub(super) fn hit(&mut self, buffer: Use) {
        self.0.remove(&buffer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUFFER: Use = (4096, true);

    #[test]
    fn the_cache_is_tried_ever_more_seldom_until_it_hits() {
        let (mut recurrence, mut generations) = (Recurrence::default(), 0..);
        let mut tries = |recurrence: &mut Recurrence| {
            let mut is_tried = |_: &u32| {
                let id = OpId { index: 0, generation: generations.next().unwrap() };
                let first = recurrence.miss(BUFFER, id);
                assert_eq!(recurrence.miss(BUFFER, id), first, "an operation counts once");
                first
            };
            Vec::from_iter((1..20).filter(&mut is_tried))
        };
        assert_eq!(tries(&mut recurrence), [2, 4, 8, 16]);
        assert_eq!(tries(&mut recurrence), [13]);
        recurrence.hit(BUFFER);
        assert_eq!(tries(&mut recurrence), [2, 4, 8, 16]);
    }

    #[test]
    fn every_buffer_of_a_long_cycle_is_known_at_its_second_use() {
        let mut recurrence = Recurrence::default();
        for generation in 0..2 {
            for index in 0..4096 {
                let (buffer, id) = ((index as usize * 135_168, true), OpId { index, generation });
                assert_eq!(recurrence.miss(buffer, id), generation == 1);
            }
        }
    }
}
