//! What a collective must leave in a member's buffer, worked out with no communication.
//!
//! Any member can tell what any other gives, since the words and their counts come from the call's seed.

use std::ops::Range;

use byway::{Collective, Op, Parts, Rank, Reduction};
use fastrand::Rng;

/// What an output holds before a call, and what lies between parts.
const FILLER: u64 = 0x5a5a_5a5a_5a5a_5a5a;

/// The collectives that have data. Those that [take counts](Self::has_varying_form) stand for both forms.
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

use Kind::*;

/// A kind, and whether its members' counts vary.
pub type Form = (Kind, bool);

impl Kind {
    pub fn forms() -> Vec<Form> {
        let moves = [Broadcast, Gather, Scatter, Allgather, Alltoall];
        let all = moves.into_iter().chain([Reduce, Allreduce, ReduceScatter, Scan, ExclusiveScan]);
        let varying = all.clone().filter(|kind| kind.has_varying_form()).map(|kind| (kind, true));
        all.map(|kind| (kind, false)).chain(varying).collect()
    }

    /// Whether an input has a part for each member.
    fn gives_to_each(self) -> bool {
        matches!(self, Scatter | Alltoall | ReduceScatter)
    }

    /// Whether an output has.
    fn takes_from_each(self) -> bool {
        matches!(self, Gather | Allgather | Alltoall)
    }

    fn has_varying_form(self) -> bool {
        self.gives_to_each() || self.takes_from_each()
    }
}

/// A reduction: its name, Byway's form of it, and the model's.
type Rule = (&'static str, fn() -> Reduction<u64>, fn(u64, u64) -> u64);

const RULES: [Rule; 4] = [
    ("a sum", || Op::Sum.into(), u64::wrapping_add),
    ("a maximum", || Op::Max.into(), u64::max),
    ("a commutative function", || Reduction::commutative(|a, b| a ^ b), |a, b| a ^ b),
    ("an ordered function", || Reduction::ordered(compose), compose),
];

/// Takes each word as the map from `x` to `factor * x + term`, and gives the first followed by the second. That is
/// associative and does not commute. Factors are odd, so that no operand is ever lost.
fn compose(first: u64, second: u64) -> u64 {
    let [(a, b), (c, d)] = [first, second].map(|word| ((word >> 32) as u32 | 1, word as u32));
    u64::from(a.wrapping_mul(c)) << 32 | u64::from(b.wrapping_mul(c).wrapping_add(d))
}

/// A call, as all its members agree on it.
pub struct Model {
    kind: Kind,
    is_varying: bool,
    is_in_place: bool,
    size: usize,
    root: usize,
    rule: Rule,
    /// The words in a part. Where counts vary, it is half the most.
    count: usize,
    seed: u64,
}

/// One member's side of a call.
pub struct Side {
    pub collective: Collective<u64>,
    /// There is none in place.
    pub input: Option<Vec<u64>>,
    /// The output before the call, and after it.
    pub before: Vec<u64>,
    pub after: Vec<u64>,
}

impl Model {
    /// A call of `size` members whose longest buffer has about `len` bytes.
    pub fn random(rng: &mut Rng, (kind, is_varying): Form, size: usize, len: usize) -> Self {
        Self {
            kind,
            is_varying,
            is_in_place: rng.bool() || kind == Broadcast,
            size,
            root: rng.usize(..size),
            rule: RULES[rng.usize(..RULES.len())],
            count: len.div_ceil(8 * if kind.has_varying_form() { size } else { 1 }),
            seed: rng.u64(..),
        }
    }

    /// Draws what `from` gives to `to`, which is the same for any `to` unless it gives to each.
    fn rng(&self, from: usize, to: usize) -> Rng {
        let to = if self.kind.gives_to_each() { to } else { 0 };
        Rng::with_seed(self.seed ^ (from as u64) << 32 ^ to as u64).fork()
    }

    fn count(&self, from: usize, to: usize) -> usize {
        let mut rng = match self.kind {
            _ if !self.is_varying => return self.count,
            // What arrives takes the place of what leaves.
            Alltoall if self.is_in_place => self.rng(from.min(to), from.max(to)),
            ReduceScatter => self.rng(0, to),
            _ => self.rng(from, to),
        };
        if rng.u8(..4) == 0 { 0 } else { rng.usize(..=2 * self.count) }
    }

    fn words(&self, from: usize, to: usize) -> Vec<u64> {
        let mut rng = self.rng(from, to);
        Vec::from_iter((0..self.count(from, to)).map(|_| rng.u64(..)))
    }

    /// Where each member's part lies. Those whose counts vary are in any order, with gaps.
    fn places(&self, rng: &mut Rng, count: impl Fn(usize) -> usize) -> Vec<Range<usize>> {
        let (mut order, mut places) = (Vec::from_iter(0..self.size), vec![0..0; self.size]);
        if self.is_varying {
            rng.shuffle(&mut order);
        }
        let mut end = 0;
        for member in order {
            let start = end + if self.is_varying { rng.usize(..3) } else { 0 };
            end = start + count(member);
            places[member] = start..end;
        }
        places
    }

    /// The inputs of these ranks for the member `to`, combined from the lowest up.
    fn combined(&self, ranks: Range<usize>, to: usize) -> Option<Vec<u64>> {
        let combine = |lower: Vec<u64>, higher| {
            lower.into_iter().zip(higher).map(|(a, b)| self.rule.2(a, b)).collect()
        };
        ranks.map(|from| self.words(from, to)).reduce(combine)
    }

    fn collective(&self, sent: &[Range<usize>], received: &[Range<usize>]) -> Collective<u64> {
        let [sent, received] = [sent, received].map(|it| Parts::from_ranges(it.iter().cloned()));
        let (root, how) = (Rank(self.root as u32), self.rule.1());
        match (self.kind, self.is_varying) {
            (Broadcast, _) => Collective::broadcast(root),
            (Gather, false) => Collective::gather(root),
            (Gather, true) => Collective::gatherv(root, received),
            (Scatter, false) => Collective::scatter(root),
            (Scatter, true) => Collective::scatterv(root, sent),
            (Allgather, false) => Collective::allgather(),
            (Allgather, true) => Collective::allgatherv(received),
            (Alltoall, false) => Collective::alltoall(),
            (Alltoall, true) => Collective::alltoallv(sent, received),
            (Reduce, _) => Collective::reduce(root, how),
            (Allreduce, _) => Collective::allreduce(how),
            (ReduceScatter, false) => Collective::reduce_scatter(how),
            (ReduceScatter, true) => Collective::reduce_scatterv(how, sent),
            (Scan, _) => Collective::scan(how),
            (ExclusiveScan, _) => Collective::exclusive_scan(how),
        }
    }

    /// The side of the member at `rank`, which lays its parts out by `rng`.
    pub fn side(&self, rank: usize, rng: &mut Rng) -> Side {
        let Self { kind, size, root, .. } = *self;
        let received = self.places(rng, |from| self.count(from, rank));
        let sent = match kind == Alltoall && self.is_in_place {
            true => received.clone(),
            false => self.places(rng, |to| self.count(rank, to)),
        };
        let input = match kind {
            Broadcast | Scatter if rank != root => None,
            _ if kind.gives_to_each() => Some(spread(&sent, |to| self.words(rank, to))),
            _ => Some(self.words(rank, rank)),
        };
        let result = match kind {
            Gather | Reduce if rank != root => None,
            Broadcast | Scatter => Some(self.words(root, rank)),
            Gather | Allgather | Alltoall => Some(spread(&received, |from| self.words(from, rank))),
            Reduce | Allreduce | ReduceScatter => self.combined(0..size, rank),
            Scan => self.combined(0..rank + 1, rank),
            ExclusiveScan => self.combined(0..rank, rank),
        };

        let blank = |like: &[u64]| vec![FILLER; like.len()];
        let with = |mut whole: Vec<u64>, place: &Range<usize>, part: &[u64]| {
            whole[place.clone()].copy_from_slice(part);
            whole
        };
        let (own, is_in_place) = (input.clone().unwrap_or_default(), self.is_in_place);
        // A member that gets no result must find its output as it was.
        let (before, after) = match result {
            None if is_in_place => (own.clone(), own),
            None => (blank(&own), blank(&own)),
            Some(result) if !is_in_place || input.is_none() => (blank(&result), result),
            Some(result) => match kind {
                Gather | Allgather => (with(blank(&result), &received[rank], &own), result),
                Scatter | ReduceScatter => (own.clone(), with(own, &sent[rank], &result)),
                _ => (own, result),
            },
        };
        let input = (!is_in_place).then(|| input.unwrap_or_default());
        Side { collective: self.collective(&sent, &received), input, before, after }
    }
}

/// A buffer that has each member's part at its place.
fn spread(places: &[Range<usize>], part: impl Fn(usize) -> Vec<u64>) -> Vec<u64> {
    let mut whole = vec![FILLER; places.iter().map(|place| place.end).max().unwrap_or(0)];
    for (member, place) in places.iter().enumerate() {
        whole[place.clone()].copy_from_slice(&part(member));
    }
    whole
}

impl std::fmt::Display for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kind, size, count, .. } = self;
        let (suffix, about) = if self.is_varying { ("v", "about ") } else { ("", "") };
        write!(f, "{kind:?}{suffix} of {about}{} bytes among {size} members", 8 * count)?;
        if matches!(kind, Reduce | Allreduce | ReduceScatter | Scan | ExclusiveScan) {
            write!(f, ", by {}", self.rule.0)?;
        }
        f.write_str(if self.is_in_place { ", in place" } else { "" })
    }
}
