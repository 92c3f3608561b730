//! A list in order of age, from which any entry can be removed at once. Its memory is reused.

use crate::types::Pattern;

/// Names an entry until it is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node(pub(super) u32);

/// The end of a list. No entry has this index.
const NIL: u32 = u32::MAX;

struct Entry<T> {
    pattern: Pattern,
    /// Counts up with each push, and never repeats.
    number: u64,
    older: u32,
    /// For a vacant entry, the next vacant one.
    newer: u32,
    item: Option<T>,
}

pub struct List<T> {
    entries: Vec<Entry<T>>,
    oldest: u32,
    newest: u32,
    vacant: u32,
    next_number: u64,
    len: usize,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), oldest: NIL, newest: NIL, vacant: NIL, next_number: 0, len: 0 }
    }
}

impl<T> List<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.oldest == NIL
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, item: T) -> Node {
        if self.vacant == NIL {
            self.grow();
        }
        let index = self.vacant;
        let entry = &mut self.entries[index as usize];
        self.vacant = entry.newer;
        let (number, older) = (self.next_number, self.newest);
        *entry = Entry { pattern, number, older, newer: NIL, item: Some(item) };
        self.next_number += 1;
        self.len += 1;
        self.newest = index;
        *self.entries.get_mut(older as usize).map_or(&mut self.oldest, |older| &mut older.newer) =
            index;
        Node(index)
    }

    /// Moves the newest entry to just before `next`. The numbers then no longer count up, so any
    /// index must be made anew.
    pub fn move_newest_before(&mut self, Node(next): Node) {
        let moved = self.newest;
        self.newest = self.entries[moved as usize].older;
        self.entries[self.newest as usize].newer = NIL;
        let older = std::mem::replace(&mut self.entries[next as usize].older, moved);
        *self.entries.get_mut(older as usize).map_or(&mut self.oldest, |it| &mut it.newer) = moved;
        (self.entries[moved as usize].older, self.entries[moved as usize].newer) = (older, next);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Every entry, oldest first.
    pub fn nodes(&self) -> impl Iterator<Item = Node> {
        let node = |index: u32| (index != NIL).then_some(Node(index));
        std::iter::successors(node(self.oldest), move |it| node(self.entries[it.0 as usize].newer))
    }

    pub fn set_pattern(&mut self, node: Node, pattern: Pattern) {
        self.entries[node.0 as usize].pattern = pattern;
    }

    #[cold]
    fn grow(&mut self) {
        self.vacant = self.entries.len() as u32;
        self.entries.push(Entry {
            pattern: Pattern::ANY,
            number: 0,
            older: NIL,
            newer: NIL,
            item: None,
        });
    }

    #[inline(always)]
    pub fn remove(&mut self, Node(index): Node) -> T {
        let entry = &mut self.entries[index as usize];
        let item = entry.item.take().expect("a node is removed once");
        let (older, newer) = (entry.older, entry.newer);
        self.len -= 1;
        entry.newer = std::mem::replace(&mut self.vacant, index);
        *self.entries.get_mut(older as usize).map_or(&mut self.oldest, |it| &mut it.newer) = newer;
        *self.entries.get_mut(newer as usize).map_or(&mut self.newest, |it| &mut it.older) = older;
        item
    }

    #[inline(always)]
    pub fn pattern(&self, node: Node) -> &Pattern {
        &self.entries[node.0 as usize].pattern
    }

    #[inline(always)]
    pub fn number(&self, node: Node) -> u64 {
        self.entries[node.0 as usize].number
    }

    pub fn item(&self, node: Node) -> &T {
        self.entries[node.0 as usize].item.as_ref().expect("the node is in the list")
    }

    pub fn item_mut(&mut self, node: Node) -> &mut T {
        self.entries[node.0 as usize].item.as_mut().expect("the node is in the list")
    }

    /// Every node is below this.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.entries.len()
    }

    /// The number that the next entry will get.
    #[inline(always)]
    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    /// Tries the `limit` oldest entries. An error means that there are more, and none has matched.
    #[inline(always)]
    pub fn scan(
        &self,
        limit: usize,
        wanted: impl Fn(&Pattern) -> bool,
    ) -> Result<Option<Node>, ()> {
        let mut index = self.oldest;
        for _ in 0..limit {
            let Some(entry) = self.entries.get(index as usize) else { return Ok(None) };
            if wanted(&entry.pattern) {
                return Ok(Some(Node(index)));
            }
            index = entry.newer;
        }
        if index == NIL { Ok(None) } else { Err(()) }
    }

    /// The entries from number `first` on, oldest first. The cost is in proportion to their count.
    pub fn since(&self, first: u64) -> impl Iterator<Item = Node> {
        let entry = |index: u32| self.entries.get(index as usize);
        let (mut start, mut index) = (NIL, self.newest);
        while let Some(recent) = entry(index).filter(|entry| entry.number >= first) {
            (start, index) = (index, recent.older);
        }
        std::iter::from_fn(move || {
            let newer = entry(start)?.newer;
            Some(Node(std::mem::replace(&mut start, newer)))
        })
    }
}
