//! The messages that wait for a receive.
//!
//! There is an index for each class of pattern that has been searched with, in which a message is
//! filed under the one pattern of that class that accepts it.

use super::index::Index;
use super::list::{List, Node};
use super::{Class, SCAN};
use crate::types::Pattern;

/// Beyond this many classes in use at once, the others are searched entry by entry.
const MAX_INDEXES: usize = 8;
/// A list with room for this many is not worth shrinking.
const SMALL: usize = 4096;

pub struct Unexpected<T> {
    list: List<T>,
    indexes: Vec<(Class, Index)>,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self { list: List::default(), indexes: Vec::new() }
    }
}

impl<T> Unexpected<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Adds a message, whose own source, tag and context are `message`'s.
    pub fn push(&mut self, message: Pattern, item: T) -> Node {
        self.list.push(message, item)
    }

    /// Adds a message ahead of the oldest that `is_later` picks.
    pub fn insert(&mut self, message: Pattern, item: T, is_later: impl Fn(&T) -> bool) -> Node {
        let next = self.list.nodes().find(|&node| is_later(self.list.item(node)));
        let node = self.list.push(message, item);
        if let Some(next) = next {
            self.list.move_newest_before(next);
            self.indexes.clear();
        }
        node
    }

    /// Every message, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Node, &T)> {
        self.list.nodes().map(|node| (node, self.list.item(node)))
    }

    /// Files a message under another pattern. It keeps its place.
    pub fn refile(&mut self, node: Node, message: Pattern) {
        self.list.set_pattern(node, message);
        self.indexes.clear();
    }

    pub fn is_oversized(&self) -> bool {
        self.list.capacity() > SMALL.max(8 * self.list.len())
    }

    /// Gives back the memory of a peak. Every message gets a new node.
    pub fn shrink(&mut self) {
        let mut old = std::mem::take(self).list;
        for node in Vec::from_iter(old.nodes()) {
            self.list.push(*old.pattern(node), old.remove(node));
        }
    }

    /// The oldest message that `pattern` accepts.
    pub fn find(&mut self, pattern: &Pattern) -> Option<Node> {
        let scan = |limit| self.list.scan(limit, |message| pattern.accepts(message));
        if let Ok(found) = scan(SCAN) {
            return found;
        }
        let class = Class::of(pattern);
        let known = self.indexes.iter().position(|&(known, _)| known == class);
        let position = known.unwrap_or(self.indexes.len());
        if position == MAX_INDEXES {
            return scan(usize::MAX).ok()?;
        }
        if known.is_none() {
            self.indexes.push((class, Index::default()));
        }
        let (index, key) = (&mut self.indexes[position].1, |message: &_| class.project(message));
        index.catch_up(&self.list, key);
        index.find(&self.list, key, pattern)
    }

    pub fn get(&self, node: Node) -> &T {
        self.list.item(node)
    }

    pub fn get_mut(&mut self, node: Node) -> &mut T {
        self.list.item_mut(node)
    }

    pub fn remove(&mut self, node: Node) -> T {
        for (_, index) in &mut self.indexes {
            if index.contains(&self.list, node) {
                index.remove(node);
            }
        }
        let item = self.list.remove(node);
        if self.list.is_empty() && self.indexes.len() == MAX_INDEXES {
            self.indexes.clear();
        }
        item
    }
}
