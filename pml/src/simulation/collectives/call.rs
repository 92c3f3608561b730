//! One collective as its members mean it: its arguments, its data, and the ways to get it wrong.

use fastrand::Rng;

use super::rule::{RULES, Rule};
use crate::CollectiveKind::{self, *};
use crate::simulation::buffer::noise;
use crate::simulation::messages::random_len;

pub const KINDS: [CollectiveKind; 16] = [
    Barrier,
    Broadcast,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Reduce,
    Allreduce,
    ReduceScatter,
    ReduceScatterv,
    Scan,
    ExclusiveScan,
];

pub fn has_one_buffer(kind: CollectiveKind) -> bool {
    matches!(kind, Barrier | Broadcast)
}

pub fn varies(kind: CollectiveKind) -> bool {
    matches!(kind, Gatherv | Scatterv | Allgatherv | Alltoallv | ReduceScatterv)
}

fn has_parts(kind: CollectiveKind) -> bool {
    !matches!(kind, Barrier | Broadcast | Reduce | Allreduce | Scan | ExclusiveScan)
}

/// How one member's call differs from the others'.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mistake {
    Kind,
    Root,
    Type,
    Reduction,
    Length,
    /// One count of a call whose parts vary.
    Count,
    /// Two such counts, whose total is right.
    Split,
    /// Its arguments are refused.
    Refusal,
    /// It leaves the group instead.
    Departure,
}

pub const MISTAKES: [Mistake; 9] = {
    use Mistake::*;
    [Kind, Root, Type, Reduction, Length, Count, Split, Refusal, Departure]
};

impl Mistake {
    /// What every member's error must say.
    pub fn words(self) -> &'static str {
        match self {
            Self::Kind => "different collectives",
            Self::Root => "different roots",
            Self::Type => "different types",
            Self::Reduction => "different reductions",
            Self::Length | Self::Count | Self::Split => "different lengths",
            Self::Refusal => "refused",
            Self::Departure => "out of step",
        }
    }

    fn suits(self, kind: CollectiveKind) -> bool {
        match self {
            Self::Kind | Self::Refusal | Self::Departure => true,
            Self::Root => kind.is_rooted(),
            Self::Type => kind != Barrier,
            Self::Reduction => kind.is_reduction(),
            Self::Length => kind != Barrier && !varies(kind),
            Self::Count | Self::Split => varies(kind),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Arguments {
    pub kind: CollectiveKind,
    pub root: usize,
    pub rule: Rule,
    /// The elements in each member's part. An alltoallv has a row for each sender, and the rest have one.
    counts: Vec<Vec<usize>>,
}

impl Arguments {
    pub fn random(rng: &mut Rng, members: usize) -> Self {
        // An allreduce has the most algorithms, and only a rounded sum shows the order of adding.
        let kind = KINDS.get(rng.usize(..KINDS.len() + 3)).copied().unwrap_or(Allreduce);
        let rule = RULES.get(rng.usize(..RULES.len() + 3)).copied().unwrap_or(Rule::RoundedSum);
        Self::of(rng, kind, rule, members)
    }

    /// Those of a call that is short enough for the fast path, when it is repeated.
    pub fn short(rng: &mut Rng, members: usize) -> Self {
        let (kind, count) = ([Barrier, Allreduce][rng.usize(..2)], rng.usize(..6));
        Self { kind, root: 0, rule: rng.choice(RULES).unwrap(), counts: vec![vec![count; members]] }
    }

    fn of(rng: &mut Rng, kind: CollectiveKind, rule: Rule, members: usize) -> Self {
        let parts = if has_parts(kind) { members } else { 1 };
        let usual = match rng.u8(..10) {
            0 => 0,
            _ => (random_len(rng, 0) / 4).div_ceil(parts * rule.size()),
        };
        let mut count = |_| match rng.u8(..32) {
            _ if !varies(kind) => usual,
            0 => rng.usize(..=8 * usual),
            1..8 => 0,
            _ => rng.usize(..=2 * usual),
        };
        let rows = if kind == Alltoallv { members } else { 1 };
        let mut counts: Vec<Vec<_>> =
            (0..rows).map(|_| (0..members).map(&mut count).collect()).collect();
        // Only then can an alltoallv be in place.
        if rng.bool() {
            (0..rows).for_each(|a| (0..a).for_each(|b| counts[a][b] = counts[b][a]));
        }
        Self { kind, root: rng.usize(..members), rule, counts }
    }

    /// The arguments of most members, and those of the `odd` one that makes the mistake.
    pub fn at_odds(rng: &mut Rng, members: usize, odd: usize, mistake: Mistake) -> [Self; 2] {
        let kind = rng.choice(Vec::from_iter(KINDS.into_iter().filter(|&it| mistake.suits(it))));
        let rule = match mistake {
            Mistake::Type | Mistake::Reduction => Rule::Sum,
            _ => rng.choice(RULES).unwrap(),
        };
        let mut right = Self::of(rng, kind.unwrap(), rule, members);
        // It is a count that some other member also has to know.
        let knows_all = odd == right.root || !right.kind.is_rooted();
        let (row, other) = (odd % right.counts.len(), (odd + rng.usize(1..members)) % members);
        let (part, next) = (if knows_all { other } else { odd }, (other + 1) % members);
        if mistake == Mistake::Split {
            right.counts[row][next] += 1;
        }
        let mut wrong = right.clone();
        match mistake {
            Mistake::Kind => {
                let others = Vec::from_iter(KINDS.into_iter().filter(|&it| it != right.kind));
                let kind = rng.choice(others).unwrap();
                // The likeliest slip changes nothing but the name.
                wrong = match varies(kind) || varies(right.kind) || rng.bool() {
                    true => Self::of(rng, kind, rule, members),
                    false => Self { kind, ..wrong },
                };
            }
            Mistake::Root => wrong.root = (right.root + rng.usize(1..members)) % members,
            Mistake::Type => wrong.rule = Rule::SignedSum,
            Mistake::Reduction => wrong.rule = Rule::Max,
            Mistake::Length => {
                // It may be far enough off to call for another algorithm.
                let count = Self::of(rng, right.kind, rule, members).counts[0][0];
                wrong.counts[0].fill(count + usize::from(count == right.counts[0][0]));
            }
            Mistake::Count => wrong.counts[row][part] += 1 << rng.u8(..10),
            Mistake::Split => {
                wrong.counts[row][part] += 1;
                wrong.counts[row][next] -= usize::from(knows_all);
            }
            Mistake::Refusal => wrong.root = members,
            Mistake::Departure => {}
        }
        [right, wrong]
    }
}

/// A call's arguments, with every member's data.
pub struct Call {
    pub arguments: Arguments,
    /// The bytes of each part, laid out as the counts are, unless the call combines.
    parts: Vec<Vec<&'static [u8]>>,
    /// If it does, each member's operands, and what they come to with those of the lower ranks.
    operands: Vec<Vec<u8>>,
    prefixes: Vec<Vec<u8>>,
}

impl Call {
    pub fn new(rng: &mut Rng, arguments: Arguments) -> Self {
        let Arguments { kind, rule, ref counts, .. } = arguments;
        let (members, size) = (counts[0].len(), rule.size());
        let (mut parts, mut operands, mut prefixes) = (Vec::new(), Vec::new(), Vec::new());
        if kind.is_reduction() {
            let count = if has_parts(kind) { counts[0].iter().sum() } else { counts[0][0] };
            operands.extend((0..members).map(|_| rule.operands(rng, count)));
            let mut combined = operands[0].clone();
            prefixes.push(rule.finish(&combined));
            for next in &operands[1..] {
                combined = rule.combine(&combined, next);
                prefixes.push(rule.finish(&combined));
            }
        } else {
            let rows = if matches!(kind, Alltoall | Alltoallv) { members } else { 1 };
            let row = |row: &Vec<usize>| row.iter().map(|it| noise(rng, it * size)).collect();
            parts.extend(counts.iter().cycle().take(rows).map(row));
        }
        Self { arguments, parts, operands, prefixes }
    }

    /// The parts that a member gives, and those that it must get.
    pub fn exchange(&self, member: usize) -> [Vec<&[u8]>; 2] {
        let Arguments { kind, root, .. } = self.arguments;
        let at_root = |parts| if member == root { parts } else { Vec::new() };
        let (own, all) = (|| vec![self.parts[0][member]], || self.parts[0].clone());
        let operands = || vec![&self.operands[member][..]];
        let total = || &self.prefixes[self.prefixes.len() - 1][..];
        match kind {
            Broadcast if member == root => [vec![self.parts[0][0]], vec![]],
            Broadcast => [vec![], vec![self.parts[0][0]]],
            Gather | Gatherv => [own(), at_root(all())],
            Scatter | Scatterv => [at_root(all()), own()],
            Allgather | Allgatherv => [own(), all()],
            Alltoall | Alltoallv => {
                [self.parts[member].clone(), self.parts.iter().map(|row| row[member]).collect()]
            }
            Reduce => [operands(), at_root(vec![total()])],
            Allreduce => [operands(), vec![total()]],
            ReduceScatter | ReduceScatterv => {
                [self.split(&self.operands[member]), vec![self.split(total())[member]]]
            }
            Scan => [operands(), vec![&self.prefixes[member]]],
            ExclusiveScan if member == 0 => [operands(), vec![]],
            ExclusiveScan => [operands(), vec![&self.prefixes[member - 1]]],
            _ => [vec![], vec![]],
        }
    }

    fn split<'a>(&self, mut whole: &'a [u8]) -> Vec<&'a [u8]> {
        let (counts, size) = (self.arguments.counts[0].iter(), self.arguments.rule.size());
        counts.map(|count| whole.split_off(..count * size).unwrap()).collect()
    }
}
