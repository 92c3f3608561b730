//! What each collective should give, worked out the plain way. The tests of host and GPU memory share it.

use std::ops::Range;

use byway::{Collective, Group, Op, Parts, Rank, Reduction};
use fastrand::Rng;

/// What is in a buffer where a call should write nothing.
pub const BLANK: u32 = 0xb1a9_b1a9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Broadcast,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Reduce,
    Allreduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum How {
    Sum,
    Commutative,
    Ordered,
}

/// A call, as all of a group's members know it.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    size: usize,
    /// The elements of a part. If they vary, a part has none, or one or two times as many.
    unit: usize,
    varies: bool,
    /// Parts that vary lie apart, and in reverse.
    has_gaps: bool,
    is_in_place: bool,
    root: usize,
    how: How,
    salt: u32,
}

/// One member's share of a case.
pub struct Share {
    pub collective: Collective<u32>,
    /// There is none in place.
    pub input: Option<Vec<u32>>,
    pub output: Vec<u32>,
    expected: Vec<u32>,
    /// The rest of the output may hold anything afterwards.
    defined: Range<usize>,
    case: Case,
}

impl Share {
    #[track_caller]
    pub fn check(&self, output: &[u32]) {
        let wrong = self.defined.clone().find(|&at| output[at] != self.expected[at]);
        assert_eq!(wrong, None, "an element is wrong in {:?}", self.case);
    }
}

/// Composes two maps `x -> a * x + b` on 16 bits. That is associative, and does not commute.
pub fn compose(first: u32, second: u32) -> u32 {
    let ([a, b], [c, d]) = ([first >> 16, first & 0xffff], [second >> 16, second & 0xffff]);
    (a * c) << 16 | (b * c + d) & 0xffff
}

impl Case {
    /// Every collective that moves data, with parts of `unit` elements. Each is there in place and not, and with
    /// varying counts if it has such a form. The seed picks the rest.
    pub fn all(group: &Group, unit: usize, seed: u64) -> Vec<Self> {
        use Kind::*;
        let (size, mut rng) = (group.members().len(), Rng::with_seed(seed));
        let plain = [Broadcast, Reduce, Allreduce, Scan, ExclusiveScan].map(|kind| (kind, false));
        let parted = [Gather, Scatter, Allgather, Alltoall, ReduceScatter];
        let kinds =
            plain.into_iter().chain(parted.into_iter().flat_map(|it| [(it, false), (it, true)]));
        let case = |((kind, varies), is_in_place)| Self {
            kind,
            size,
            unit,
            varies,
            has_gaps: varies && rng.bool(),
            is_in_place: is_in_place || kind == Broadcast,
            root: rng.usize(..size),
            how: [How::Sum, How::Commutative, How::Ordered][rng.usize(..3)],
            salt: rng.u32(..),
        };
        kinds.flat_map(|kind| [(kind, false), (kind, true)]).map(case).collect()
    }

    /// The elements that one member has for another. Where that is the same for all, `to` is 0.
    fn data(&self, from: usize, to: usize, count: usize) -> Vec<u32> {
        let start = self.salt.wrapping_add((from * 64 + to) as u32).wrapping_mul(0x85eb_ca6b);
        // An odd factor keeps a composition from forgetting its first map.
        (0..count as u32)
            .map(|at| start.wrapping_add(at).wrapping_mul(0x9e37_79b1) | 1 << 16)
            .collect()
    }

    fn count(&self, from: usize, to: usize) -> usize {
        // In place, a member gets as much from another as it sends there.
        let weight = if self.is_in_place { from + to } else { 2 * from + to };
        self.unit * if self.varies { (weight + self.salt as usize) % 3 } else { 1 }
    }

    /// What the first `members` have for `to`, combined.
    fn combined(&self, members: usize, to: usize, count: usize) -> Vec<u32> {
        let combine = match self.how {
            How::Sum => u32::wrapping_add,
            How::Commutative => u32::wrapping_mul,
            How::Ordered => compose,
        };
        let both = |left: Vec<u32>, right| {
            std::iter::zip(left, right).map(|(a, b)| combine(a, b)).collect()
        };
        (0..members).map(|from| self.data(from, to, count)).reduce(both).unwrap()
    }

    fn reduction(&self) -> Reduction<u32> {
        match self.how {
            How::Sum => Op::Sum.into(),
            How::Commutative => Reduction::commutative(u32::wrapping_mul),
            How::Ordered => Reduction::ordered(compose),
        }
    }

    /// A buffer that has a part for each member, and where each lies.
    fn whole(&self, part: impl Fn(usize) -> Vec<u32>) -> (Vec<u32>, Vec<Range<usize>>) {
        let (mut buffer, mut ranges) = (Vec::new(), vec![0..0; self.size]);
        for turn in 0..self.size {
            let (rank, start) =
                (if self.has_gaps { self.size - 1 - turn } else { turn }, buffer.len());
            buffer.extend(part(rank));
            ranges[rank] = start..buffer.len();
            buffer.resize(buffer.len() + 3 * usize::from(self.has_gaps), BLANK);
        }
        (buffer, ranges)
    }

    pub fn share(&self, group: &Group) -> Share {
        let (own, root) = (group.rank().0 as usize, Rank(self.root as u32));
        let (is_root, parts) =
            (own == self.root, |ranges: &[_]| Parts::from_ranges(ranges.to_vec()));
        let plain = self.data(own, 0, self.unit);
        // The input, the output if this member has one, and the place of the shorter in the longer.
        let (collective, input, output, place) = match self.kind {
            Kind::Broadcast => {
                (Collective::broadcast(root), plain, Some(self.data(self.root, 0, self.unit)), None)
            }
            Kind::Gather | Kind::Allgather => {
                let part = |from| self.data(from, 0, self.count(from, 0));
                let (all, ranges) = self.whole(part);
                let collective = match (self.kind, self.varies) {
                    (Kind::Gather, false) => Collective::gather(root),
                    (Kind::Gather, true) if is_root => Collective::gatherv(root, parts(&ranges)),
                    (Kind::Gather, true) => Collective::gatherv(root, Parts::default()),
                    (_, false) => Collective::allgather(),
                    (_, true) => Collective::allgatherv(parts(&ranges)),
                };
                let all = (is_root || self.kind == Kind::Allgather).then_some(all);
                (collective, part(own), all, Some(ranges[own].clone()))
            }
            Kind::Scatter => {
                let part = |to| self.data(self.root, to, self.count(0, to));
                let (all, ranges) = self.whole(part);
                let collective = match self.varies {
                    false => Collective::scatter(root),
                    true if is_root => Collective::scatterv(root, parts(&ranges)),
                    true => Collective::scatterv(root, Parts::default()),
                };
                let output = Some(part(own)).filter(|_| !(is_root && self.is_in_place));
                (collective, if is_root { all } else { Vec::new() }, output, Some(0..0))
            }
            Kind::Alltoall => {
                let (input, sent) = self.whole(|to| self.data(own, to, self.count(own, to)));
                let (output, received) =
                    self.whole(|from| self.data(from, own, self.count(from, own)));
                let varying =
                    self.varies.then(|| Collective::alltoallv(parts(&sent), parts(&received)));
                (varying.unwrap_or_else(Collective::alltoall), input, Some(output), None)
            }
            Kind::ReduceScatter => {
                let (input, ranges) = self.whole(|to| self.data(own, to, self.count(0, to)));
                let collective = match self.varies {
                    false => Collective::reduce_scatter(self.reduction()),
                    true => Collective::reduce_scatterv(self.reduction(), parts(&ranges)),
                };
                let output = self.combined(self.size, own, ranges[own].len());
                (collective, input, Some(output), Some(ranges[own].clone()))
            }
            Kind::Reduce | Kind::Allreduce | Kind::Scan | Kind::ExclusiveScan => {
                let how = self.reduction();
                let (collective, members) = match self.kind {
                    Kind::Reduce => {
                        (Collective::reduce(root, how), self.size * usize::from(is_root))
                    }
                    Kind::Allreduce => (Collective::allreduce(how), self.size),
                    Kind::Scan => (Collective::scan(how), own + 1),
                    _ => (Collective::exclusive_scan(how), own),
                };
                (
                    collective,
                    plain,
                    (members > 0).then(|| self.combined(members, 0, self.unit)),
                    None,
                )
            }
        };
        self.arrange(collective, (input, output), place)
    }

    fn arrange(
        &self,
        collective: Collective<u32>,
        (input, expected): (Vec<u32>, Option<Vec<u32>>),
        place: Option<Range<usize>>,
    ) -> Share {
        let blank = |like: &[u32]| vec![BLANK; like.len()];
        let placed = |part: &[u32], like, place: &Range<usize>| {
            let mut whole = blank(like);
            whole[place.clone()].copy_from_slice(part);
            whole
        };
        let mut defined = None;
        let (input, output, expected) = match (self.is_in_place, expected, place) {
            (false, Some(expected), _) => (Some(input), blank(&expected), expected),
            (false, None, _) => (Some(input.clone()), blank(&input), blank(&input)),
            (true, None, _) => (None, input.clone(), input),
            (true, Some(expected), None) => (None, input, expected),
            (true, Some(expected), Some(place)) if self.kind == Kind::ReduceScatter => {
                let expected = placed(&expected, &input, defined.insert(place));
                (None, input, expected)
            }
            (true, Some(expected), Some(place)) => {
                (None, placed(&input, &expected, &place), expected)
            }
        };
        let defined = defined.unwrap_or(0..expected.len());
        Share { collective, input, output, expected, defined, case: *self }
    }
}
