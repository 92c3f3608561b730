//! The algorithms: each collective as a list of steps, of a length that is logarithmic in the size.

use std::collections::VecDeque;

use byway_btl::Convertor;

use super::Rank;

/// A collective, and its buffers, which are contiguous.
#[derive(Clone, Copy, Debug)]
pub enum Collective {
    /// It is over once every member has started it.
    Barrier,
    /// Copies `root`'s data to every member.
    Broadcast {
        /// Whose data it is.
        root: Rank,
        /// The data, or the room for it.
        data: Convertor,
    },
    /// Fills `all` with each member's `part`, in order of rank.
    Allgather {
        /// This member's part, which is copied at the start.
        part: Convertor,
        /// The room for one part from each member.
        all: Convertor,
    },
    /// Combines all members' data, in order of rank. The caller does the combining.
    Allreduce {
        /// This member's values, and in the end the result.
        data: Convertor,
        /// The room for a partner's values.
        theirs: Convertor,
    },
}

/// Ranks are taken modulo the group's size.
pub enum Step {
    /// Sends to one rank and receives from another, or does only one of the two. The messages carry
    /// the `signature`, since the members may disagree on what they are doing.
    Exchange {
        send: Option<(usize, Convertor)>,
        receive: Option<(usize, Convertor)>,
        signature: u64,
    },
    Combine {
        they_are_lower: bool,
    },
    /// Moves the bytes of a buffer up by this many, and round to its start.
    Rotate {
        all: Convertor,
        by: usize,
    },
    /// Fails if a new group that is just like this one exists.
    Settle,
}

/// Builds one member's steps.
pub struct Schedule {
    pub steps: VecDeque<Step>,
    pub rank: usize,
    pub size: usize,
    pub signature: u64,
}

impl Collective {
    /// The number by which a signature tells this call from other kinds.
    pub(super) fn code(&self) -> u32 {
        match self {
            Self::Barrier => 1,
            Self::Allgather { .. } => 2,
            Self::Allreduce { .. } => 3,
            Self::Broadcast { root, .. } => root.0.wrapping_add(4),
        }
    }
}

impl Schedule {
    fn exchange(&mut self, send: Option<(usize, Convertor)>, receive: Option<(usize, Convertor)>) {
        self.steps.push_back(Step::Exchange { send, receive, signature: self.signature });
    }

    pub fn add(&mut self, collective: Collective) {
        match collective {
            Collective::Barrier => self.allgather(Convertor::EMPTY, 0),
            Collective::Broadcast { root, data } => self.broadcast(root.0 as usize, data),
            Collective::Allgather { part, all } => self.allgather(all, part.remaining()),
            Collective::Allreduce { data, theirs } => self.allreduce(data, theirs),
        }
    }

    /// A binomial tree.
    fn broadcast(&mut self, root: usize, data: Convertor) {
        let Self { rank, size, .. } = *self;
        let place = (rank + size - root) % size;
        // A member's lowest set bit is the distance to its parent, and bounds that to its children.
        let span = if place == 0 { size } else { 1 << place.trailing_zeros() };
        if place > 0 {
            self.exchange(None, Some((rank + size - span, data)));
        }
        for distance in doublings(span).rev().filter(|distance| place + distance < size) {
            self.exchange(Some((rank + distance, data)), None);
        }
    }

    /// Bruck's algorithm, for parts of `len` bytes of which ours is the first in `all`. With empty
    /// parts it is the dissemination barrier.
    fn allgather(&mut self, all: Convertor, len: usize) {
        let (rank, size, start) = (self.rank, self.size, all.address().expect("it is contiguous"));
        for have in doublings(size) {
            let parts = |first: usize| {
                Convertor::contiguous(start.wrapping_add(first * len), have.min(size - have) * len)
            };
            self.exchange(Some((rank + size - have, parts(0))), Some((rank + have, parts(have))));
        }
        if len > 0 {
            self.steps.push_back(Step::Rotate { all, by: rank * len });
        }
    }

    /// Recursive doubling, which gives every member the same bits.
    fn allreduce(&mut self, data: Convertor, theirs: Convertor) {
        let (rank, seating) = (self.rank, Seating::new(self.size));
        let is_paired = rank < 2 * seating.pairs;
        if is_paired && rank % 2 == 0 {
            self.exchange(Some((rank + 1, data)), None);
            return self.exchange(None, Some((rank + 1, data)));
        }
        if is_paired {
            self.exchange(None, Some((rank - 1, theirs)));
            self.steps.push_back(Step::Combine { they_are_lower: true });
        }
        for partner in seating.partners(rank) {
            self.exchange(Some((partner, data)), Some((partner, theirs)));
            self.steps.push_back(Step::Combine { they_are_lower: partner < rank });
        }
        if is_paired {
            self.exchange(Some((rank - 1, data)), None);
        }
    }
}

/// How an allreduce seats a group. The first ranks pair off, and the even one of each sits out, to
/// leave a power of two.
struct Seating {
    players: usize,
    pairs: usize,
}

impl Seating {
    fn new(size: usize) -> Self {
        let players = 1 << size.ilog2();
        Self { players, pairs: size - players }
    }

    /// Whom a rank meets, in order, unless it sits out.
    fn partners(&self, rank: usize) -> impl Iterator<Item = usize> {
        let seat = if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs };
        let others = doublings(self.players).map(move |distance| seat ^ distance);
        others.map(|other| if other < self.pairs { 2 * other + 1 } else { other + self.pairs })
    }
}

/// Every rank that may wait for `rank` in any collective.
pub fn partners(rank: usize, size: usize) -> Vec<usize> {
    let around = doublings(size).flat_map(|distance| [rank + distance, rank + size - distance]);
    let mut all: Vec<_> = around.map(|other| other % size).collect();
    all.extend(Seating::new(size).partners(rank));
    all.sort();
    all.dedup();
    all
}

/// 1, 2, 4 and so on, below `limit`.
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|step| 1 << step)
}
