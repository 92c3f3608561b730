//! What the cache remembers of memory that it has turned away.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashMap;

use super::tenant::overlap;

/// Buffers that a full table has no place for, by domain and address.
///
/// Evicting for each of them would leave no hit at all in a cycle of buffers that is larger than the
/// table. So one gets in only if it is asked for several times while the victim lies idle.
#[derive(Default)]
pub(super) struct Candidates(HashMap<(u64, usize), Bids>);

#[derive(Default)]
struct Bids {
    since: u64,
    count: u32,
}

impl Candidates {
    /// More than one transfer makes, with its guesses and its lease.
    const BIDS: u32 = 4;
    const MOST: usize = 1 << 14;

    /// Counts a bid, and says whether it wins against an entry that was last used at `victim`.
    pub fn outbids(&mut self, name: (u64, usize), victim: u64, now: u64) -> bool {
        if self.0.len() == Self::MOST {
            self.0.clear();
        }
        let bids = self.0.entry(name).or_default();
        if victim > bids.since {
            *bids = Bids { since: now, count: 0 };
        }
        bids.count = Self::BIDS.min(bids.count + 1);
        bids.count == Self::BIDS
    }

    pub fn forget(&mut self, name: (u64, usize)) {
        self.0.remove(&name);
    }
}

/// Mappings that could not be watched, which takes system calls to find out.
///
/// Nothing says when one of them goes, so each is forgotten once it has been recalled enough.
#[derive(Default)]
pub(super) struct Refusals(VecDeque<(Range<usize>, u32)>);

impl Refusals {
    const RECALLS: u32 = 64;
    const MOST: usize = 32;

    pub fn add(&mut self, mapping: Range<usize>) {
        self.0.truncate(Self::MOST - 1);
        self.0.push_front((mapping, Self::RECALLS));
    }

    pub fn recalls(&mut self, pages: &Range<usize>) -> bool {
        let found = self.0.iter().position(|(mapping, _)| overlap(mapping, pages));
        let Some(index) = found else { return false };
        self.0[index].1 -= 1;
        if self.0[index].1 == 0 {
            self.0.remove(index);
        }
        true
    }
}
