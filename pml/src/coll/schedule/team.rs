//! Teams: the members among whom an algorithm runs, numbered from 0.

use std::ops::Range;

use smallvec::SmallVec;

use crate::coll::hosts::Map;

/// Who leads each host.
#[derive(Clone, Copy)]
pub struct Leaders<'a> {
    pub map: &'a Map,
    /// The segment's number. A host's leaders take turns, so that each rail has a core to feed it.
    pub turn: usize,
    /// The call's root, which leads its own host.
    pub root: Option<usize>,
}

impl Leaders<'_> {
    fn of(&self, host: usize) -> usize {
        let ranks = self.map.ranks_on(host);
        let usual = ranks[self.turn % self.map.leaders % ranks.len()] as usize;
        self.root.filter(|&root| self.map.host_of(root) == host).unwrap_or(usual)
    }
}

#[derive(Clone, Copy)]
enum Roster<'a> {
    Everyone,
    Host(&'a [u32]),
    Leaders(&'a Leaders<'a>),
}

/// Every `stride`th member of a roster, from the `first`.
#[derive(Clone, Copy)]
pub struct Team<'a> {
    roster: Roster<'a>,
    first: usize,
    stride: usize,
    pub size: usize,
    /// This member's number.
    pub me: usize,
}

/// A member's place in a binomial tree, each of whose branches is a range of members.
pub struct Tree {
    /// Its parent, and its own branch.
    pub parent: Option<(usize, Range<usize>)>,
    /// Its children and their branches, the largest first. Each branch adjoins the rest of this member's.
    pub children: SmallVec<[(usize, Range<usize>); 8]>,
}

impl<'a> Team<'a> {
    fn of(roster: Roster<'a>, size: usize, me: usize) -> Self {
        Self { roster, first: 0, stride: 1, size, me }
    }

    pub fn everyone(size: usize, rank: usize) -> Self {
        Self::of(Roster::Everyone, size, rank)
    }

    /// The members on a rank's host, and the number of their leader.
    pub fn within(leaders: &Leaders<'a>, rank: usize) -> (Self, usize) {
        let host = leaders.map.host_of(rank);
        let ranks = leaders.map.ranks_on(host);
        let number = |rank| ranks.partition_point(|&other| (other as usize) < rank);
        (Self::of(Roster::Host(ranks), ranks.len(), number(rank)), number(leaders.of(host)))
    }

    /// The leaders, numbered as their hosts are, if the rank is one.
    pub fn across(leaders: &'a Leaders<'a>, rank: usize) -> Option<Self> {
        let host = leaders.map.host_of(rank);
        (leaders.of(host) == rank)
            .then(|| Self::of(Roster::Leaders(leaders), leaders.map.count(), host))
    }

    /// This member's row and column, if the team is set out in rows of `width`, which divides its size.
    pub fn grid(self, width: usize) -> [Self; 2] {
        let (row, column, stride) = (self.me / width, self.me % width, self.stride);
        [
            Self { first: self.first + row * width * stride, size: width, me: column, ..self },
            Self {
                first: self.first + column * stride,
                stride: stride * width,
                size: self.size / width,
                me: row,
                ..self
            },
        ]
    }

    /// The rank in the group of the member with this number.
    #[inline]
    pub fn rank(&self, number: usize) -> usize {
        let place = self.first + number * self.stride;
        match self.roster {
            Roster::Everyone => place,
            Roster::Host(ranks) => ranks[place] as usize,
            Roster::Leaders(leaders) => leaders.of(place),
        }
    }

    /// The member that is up to `size` places after this one, round a ring.
    #[inline]
    pub fn after(&self, distance: usize) -> usize {
        let number = self.me + distance;
        if number < self.size { number } else { number - self.size }
    }

    #[inline]
    pub fn before(&self, distance: usize) -> usize {
        self.after(self.size - distance)
    }

    /// Every member, in an order in which each meets this one at the same turn.
    pub fn pairings(&self) -> impl Iterator<Item = usize> + use<> {
        let first = if self.me == 0 { 0 } else { self.size - self.me };
        (first..self.size).chain(0..first)
    }

    /// Halves the team again and again. The half without the head gets its first member as a head.
    pub fn tree(&self, root: usize) -> Tree {
        let (mut tree, mut head, mut branch) =
            (Tree { parent: None, children: SmallVec::new() }, root, 0..self.size);
        while branch.len() > 1 {
            let middle = branch.start + branch.len() / 2;
            let (lower, upper) = (branch.start..middle, middle..branch.end);
            let (kept, split) = if head < middle { (lower, upper) } else { (upper, lower) };
            if self.me == head {
                tree.children.push((split.start, split.clone()));
            } else if self.me == split.start {
                tree.parent = Some((head, split.clone()));
            }
            (head, branch) =
                if kept.contains(&self.me) { (head, kept) } else { (split.start, split) };
        }
        tree
    }
}
