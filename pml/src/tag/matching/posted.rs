//! The receives that wait for a message.
//!
//! They lie in a vector in order of age, and well-ordered traffic only takes from its front. A
//! receive that leaves from the middle leaves a gap, and the gaps are closed when the vector is full.
//!
//! Once a message misses the front, the receives are chained in buckets, each under its own pattern.
//! A message is then looked up once for each class of pattern, and the oldest result wins.

use super::{Class, Hasher, SCAN};
use crate::types::{Context, OpId, Pattern, Peer, Tag};

/// The end of a chain. No entry has this position.
const NIL: u32 = u32::MAX;

struct Entry {
    pattern: Pattern,
    receive: OpId,
}

/// Accepts nothing, as no tag keeps a bit that is ignored.
const GAP: Pattern = Pattern { tag: Tag(u64::MAX), ..Pattern::ANY };

impl Entry {
    #[inline(always)]
    fn is_gap(&self) -> bool {
        self.pattern.tag.0 & self.pattern.ignore != 0
    }
}

/// The ends of a bucket's chain, which may still hold receives that have left.
#[derive(Clone, Copy)]
struct Chain {
    oldest: u32,
    newest: u32,
}

#[derive(Default)]
pub struct Posted {
    entries: Vec<Entry>,
    /// The entries before this one have left.
    front: usize,
    /// The next in each chained entry's bucket. Later entries are not chained yet.
    newer: Vec<u32>,
    /// A power of two of them, and at least one for each chained entry.
    chains: Vec<Chain>,
    classes: Vec<Class>,
    hasher: Hasher,
    /// The positions of the first `placed` entries, by their operations' slots, for cancelling.
    places: Vec<u32>,
    placed: usize,
}

impl Posted {
    /// It may say no while only gaps are left.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.front == self.entries.len()
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, receive: OpId) {
        if self.entries.len() == self.entries.capacity() {
            self.make_room();
        }
        self.entries.push(Entry { pattern, receive });
    }

    /// Removes the oldest receive that accepts `message`, and gives it with its pattern.
    #[inline(always)]
    pub fn take(&mut self, message: Pattern) -> Option<(OpId, Pattern)> {
        let first = self.entries.get(self.front)?;
        if !first.pattern.accepts(&message) {
            let at = self.search(message.source, message.tag, message.context)?;
            return Some(self.remove_at(at));
        }
        let receive = (first.receive, first.pattern);
        self.advance();
        Some(receive)
    }

    /// Removes a receive that is here.
    pub fn remove(&mut self, receive: OpId) {
        for (at, entry) in self.entries.iter().enumerate().skip(self.placed) {
            let slot = entry.receive.slot();
            self.places.resize(self.places.len().max(slot + 1), NIL);
            self.places[slot] = at as u32;
        }
        self.placed = self.entries.len();
        self.remove_at(self.places[receive.slot()] as usize);
    }

    /// Gives back the memory of a peak.
    pub fn shrink(&mut self) {
        self.make_room();
        self.entries.shrink_to_fit();
        *self = Self { entries: std::mem::take(&mut self.entries), ..Self::default() };
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.front += 1;
        if self.is_empty() {
            self.entries.clear();
            self.forget_positions();
        }
    }

    #[inline(always)]
    fn forget_positions(&mut self) {
        (self.front, self.placed) = (0, 0);
        self.newer.clear();
    }

    #[cold]
    fn make_room(&mut self) {
        self.entries.drain(..self.front);
        self.entries.retain(|entry| !entry.is_gap());
        self.entries.reserve(self.entries.len().max(1));
        self.forget_positions();
    }

    #[inline(always)]
    fn remove_at(&mut self, at: usize) -> (OpId, Pattern) {
        let entry = &mut self.entries[at];
        let receive = (entry.receive, std::mem::replace(&mut entry.pattern, GAP));
        self.skip_gaps();
        receive
    }

    #[inline(always)]
    fn skip_gaps(&mut self) {
        while self.entries.get(self.front).is_some_and(Entry::is_gap) {
            self.advance();
        }
    }

    /// The position of the oldest receive that accepts a message. That comes in parts,
    /// which travel in registers.
    #[inline(never)]
    fn search(&mut self, source: Peer, tag: Tag, context: Context) -> Option<usize> {
        let message = context.pattern((source, tag).into());
        let oldest = match self.classes[..] {
            [class] if self.newer.len() == self.entries.len() => self.find(class.project(&message)),
            _ => return self.search_widely(source, tag, context),
        };
        (oldest != NIL).then_some(oldest as usize)
    }

    #[inline(never)]
    fn search_widely(&mut self, source: Peer, tag: Tag, context: Context) -> Option<usize> {
        let message = context.pattern((source, tag).into());
        // Once there are chains, they are quicker than a scan that is likely to fail.
        if self.newer.is_empty() {
            let mut waiting = self.entries[self.front..].iter();
            match waiting.by_ref().take(SCAN).position(|it| it.pattern.accepts(&message)) {
                Some(at) => return Some(self.front + at),
                None => waiting.next()?,
            };
        }
        if self.newer.len() < self.entries.len() {
            self.chain_new_entries();
        }
        let found = (0..self.classes.len()).map(|at| self.find(self.classes[at].project(&message)));
        found.min().filter(|&oldest| oldest != NIL).map(|oldest| oldest as usize)
    }

    #[inline(never)]
    fn chain_new_entries(&mut self) {
        if self.newer.is_empty() || self.chains.len() < self.entries.len() {
            let empty = Chain { oldest: NIL, newest: NIL };
            self.newer.clear();
            self.classes.clear();
            self.chains.clear();
            self.chains.resize(self.entries.len().next_power_of_two(), empty);
        }
        let first = self.newer.len().max(self.front);
        self.newer.resize(self.entries.len(), NIL);
        let (newer, chains) = (&mut self.newer[..], &mut self.chains[..]);
        let mut last_class = None;
        for (at, entry) in (first as u32..).zip(&self.entries[first..]) {
            if entry.is_gap() {
                continue;
            }
            let class = Class::of(&entry.pattern);
            if last_class.replace(class) != Some(class) && !self.classes.contains(&class) {
                self.classes.push(class);
            }
            let chain = &mut chains[self.hasher.bucket_of(&entry.pattern, chains.len())];
            *newer.get_mut(chain.newest as usize).unwrap_or(&mut chain.oldest) = at;
            chain.newest = at;
        }
    }

    /// The position of the oldest receive with this very pattern. It unchains those that have left.
    #[inline(always)]
    fn find(&mut self, wanted: Pattern) -> u32 {
        let bucket = self.hasher.bucket_of(&wanted, self.chains.len());
        let chain = &mut self.chains[bucket];
        let (mut older, mut at) = (NIL, chain.oldest);
        while let Some(entry) = self.entries.get(at as usize) {
            let is_past = (at as usize) < self.front;
            if !is_past && entry.pattern == wanted {
                break;
            }
            let newer = self.newer[at as usize];
            if is_past || entry.is_gap() {
                *self.newer.get_mut(older as usize).unwrap_or(&mut chain.oldest) = newer;
                if newer == NIL {
                    chain.newest = older;
                }
            } else {
                older = at;
            }
            at = newer;
        }
        at
    }
}
