//! Tag matching with MPI's ordering rules, at a cost that does not grow with the queues.
//!
//! A message takes the oldest receive that accepts it, and a receive takes the oldest message that
//! it accepts. Both queues are in order of age, and a search first tries the few oldest
//! entries, which is all that well-ordered traffic needs. Only when those fail is the queue entered
//! in a hash index, at a constant cost for each entry and each [`Class`] of pattern in use.

mod index;
mod list;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

use std::hash::BuildHasher;

pub use list::Node;
pub use posted::Posted;
pub use unexpected::Unexpected;

use crate::types::{Pattern, Peer, Tag};

/// The entries that a search tries before it turns to an index.
const SCAN: usize = 4;

/// The shape of a pattern: which parts of a message it disregards.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    any_source: bool,
    ignore: u64,
}

impl Class {
    #[inline]
    fn of(pattern: &Pattern) -> Self {
        Self { any_source: pattern.source == Peer::ANY, ignore: pattern.ignore }
    }

    /// The one pattern of this class that accepts `message`.
    #[inline]
    fn project(self, message: &Pattern) -> Pattern {
        Pattern {
            source: if self.any_source { Peer::ANY } else { message.source },
            tag: Tag(message.tag.0 & !self.ignore),
            ignore: self.ignore,
            context: message.context,
        }
    }
}

/// Spreads patterns over buckets. It is seeded at random.
#[derive(Default)]
struct Hasher(foldhash::fast::RandomState);

impl Hasher {
    /// Tags that differ only in this many low bits get neighbouring buckets. Programs count their
    /// tags up, and such a run then neither collides with itself nor misses the cache.
    const RUN_BITS: u32 = 10;

    /// The number of `buckets` is a power of two.
    #[inline(always)]
    fn bucket_of(&self, key: &Pattern, buckets: usize) -> usize {
        let shape = key.ignore.rotate_left(17) ^ u64::from(key.context.0) << 39;
        let bits = u128::from(key.source.to_bits() ^ shape) << 64
            | u128::from(key.tag.0 >> Self::RUN_BITS);
        // Without the second round, some seeds crowd consecutive keys into a few buckets.
        let hash = self.0.hash_one(bits).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        hash.wrapping_add(key.tag.0) as usize & (buckets - 1)
    }
}
