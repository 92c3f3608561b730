//! A hash index over the older part of a [`List`].
//!
//! The entries of one bucket form a circle in order of age, so the first with a wanted key is the
//! oldest. There are at least two buckets for each entry.

use super::Hasher;
use super::list::{List, Node};
use crate::types::Pattern;

const EMPTY: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Link {
    older: u32,
    newer: u32,
    bucket: u32,
}

/// Methods take the list, and the function from an entry's pattern to its key.
#[derive(Default)]
pub struct Index {
    /// Each bucket's oldest node. The length is a power of two.
    buckets: Vec<u32>,
    links: Vec<Link>,
    /// Entries with a lower number are in the index.
    frontier: u64,
    hasher: Hasher,
}

impl Index {
    #[inline(always)]
    fn bucket_of(&self, key: &Pattern) -> usize {
        self.hasher.bucket_of(key, self.buckets.len())
    }

    #[inline(always)]
    pub fn contains<T>(&self, list: &List<T>, node: Node) -> bool {
        list.number(node) < self.frontier
    }

    /// Enters what the list has gained.
    pub fn catch_up<T>(&mut self, list: &List<T>, key: impl Fn(&Pattern) -> Pattern) {
        let mut first = std::mem::replace(&mut self.frontier, list.next_number());
        if self.links.len() < list.capacity() {
            let size = list.capacity().next_power_of_two();
            (self.links, self.buckets, first) =
                (vec![Link::default(); size], vec![EMPTY; 2 * size], 0);
        }
        for node in list.since(first) {
            self.append(node, self.bucket_of(&key(list.pattern(node))));
        }
    }

    #[inline(always)]
    fn append(&mut self, Node(node): Node, bucket: usize) {
        let (mut older, mut newer) = (node, self.buckets[bucket]);
        if newer == EMPTY {
            (self.buckets[bucket], newer) = (node, node);
        } else {
            older = std::mem::replace(&mut self.links[newer as usize].older, node);
            self.links[older as usize].newer = node;
        }
        self.links[node as usize] = Link { older, newer, bucket: bucket as u32 };
    }

    /// The oldest entry whose key is `wanted`. The index must have caught up with some.
    #[inline(always)]
    pub fn find<T>(
        &self,
        list: &List<T>,
        key: impl Fn(&Pattern) -> Pattern,
        wanted: &Pattern,
    ) -> Option<Node> {
        let oldest = Some(self.buckets[self.bucket_of(wanted)]).filter(|&node| node != EMPTY)?;
        let mut node = oldest;
        while key(list.pattern(Node(node))) != *wanted {
            node = Some(self.links[node as usize].newer).filter(|&next| next != oldest)?;
        }
        Some(Node(node))
    }

    /// Takes out a node that the index [contains](Self::contains).
    #[inline(always)]
    pub fn remove(&mut self, Node(node): Node) {
        let Link { older, newer, bucket } = self.links[node as usize];
        let oldest = &mut self.buckets[bucket as usize];
        if newer == node {
            *oldest = EMPTY;
            return;
        }
        if *oldest == node {
            *oldest = newer;
        }
        self.links[older as usize].newer = newer;
        self.links[newer as usize].older = older;
    }
}
