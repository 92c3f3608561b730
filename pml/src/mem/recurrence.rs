//! Telling a buffer that a program uses again and again from one that it uses once.
//!
//! Only the first kind repays a place in a BTL's registration cache. This remembers the addresses of
//! buffers that were not in the cache, and so pins nothing.

use crate::types::OpId;

const SLOTS: usize = 1024;

#[derive(Clone, Copy)]
struct Misses {
    address: usize,
    count: u8,
    /// The operation that was counted last. One that is held up asks again.
    last: OpId,
}

/// It takes no memory until a buffer misses.
#[derive(Default)]
pub(super) struct Recurrence(Vec<Option<Misses>>);

fn slot(address: usize) -> usize {
    // Fibonacci hashing spreads buffers that lie at equal distances.
    ((address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOTS.ilog2())) as usize
}

impl Recurrence {
    /// Counts a miss, and says whether to try the cache: at the second, fourth, eighth and so on. An
    /// address that is mapped afresh each time never hits, and so is tried ever more seldom.
    pub(super) fn miss(&mut self, address: usize, id: OpId) -> bool {
        self.0.resize(SLOTS, None);
        let slot = &mut self.0[slot(address)];
        let count = match slot.filter(|known| known.address == address) {
            Some(Misses { count, last, .. }) if last == id => count,
            Some(Misses { count, .. }) => count.wrapping_add(1),
            None => 1,
        };
        *slot = Some(Misses { address, count, last: id });
        count > 1 && count.is_power_of_two()
    }

    pub(super) fn hit(&mut self, address: usize) {
        if let Some(slot) = self.0.get_mut(slot(address)) {
            slot.take_if(|known| known.address == address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_tried_ever_more_seldom_until_it_hits() {
        let (mut recurrence, mut generations) = (Recurrence::default(), 0..);
        let mut tries = |recurrence: &mut Recurrence| {
            let mut is_tried = |_: &u32| {
                let id = OpId { index: 0, generation: generations.next().unwrap() };
                let first = recurrence.miss(4096, id);
                assert_eq!(recurrence.miss(4096, id), first, "an operation counts once");
                first
            };
            Vec::from_iter((1..20).filter(&mut is_tried))
        };
        assert_eq!(tries(&mut recurrence), [2, 4, 8, 16]);
        assert_eq!(tries(&mut recurrence), [13]);
        recurrence.hit(4096);
        assert_eq!(tries(&mut recurrence), [2, 4, 8, 16]);
    }
}
