//! The types and reductions of simulated collectives, and what each must come to.

use fastrand::Rng;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::simulation::buffer::noise;
use crate::{Combination, Combiner, ElementType, Op};

/// A reduction, on a type of its own. A call that combines nothing takes only the type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Sum,
    /// It differs from `Sum` only in its type.
    SignedSum,
    /// It differs from `Sum` only in its operation.
    Max,
    Xor,
    First,
    Last,
    MinLoc,
    /// A sum of whole floats, which is then halved.
    HalvedSum,
    /// A sum of floats whose bits depend on the order of adding.
    RoundedSum,
    /// A user's own, on elements of 12 bytes.
    Commutative,
    /// A user's own, on elements of 3 bytes, whose result depends on the order of the ranks.
    Ordered,
}

pub const RULES: [Rule; 11] = {
    use Rule::*;
    [Sum, SignedSum, Max, Xor, First, Last, MinLoc, HalvedSum, RoundedSum, Commutative, Ordered]
};

fn add_each(a: [u32; 3], b: [u32; 3]) -> [u32; 3] {
    [0, 1, 2].map(|index| a[index].wrapping_add(b[index]))
}

/// The product of two upper triangular matrices. With odd diagonals, no factor is ever lost.
fn multiply([a, b, c]: [u8; 3], [d, e, f]: [u8; 3]) -> [u8; 3] {
    [a.wrapping_mul(d), a.wrapping_mul(e).wrapping_add(b.wrapping_mul(f)), c.wrapping_mul(f)]
}

fn custom<T: 'static>(is_commutative: bool, combine: fn(T, T) -> T) -> Combiner {
    let apply = move |Combination { left, right, to, len }| {
        assert!(len.is_multiple_of(size_of::<T>()), "an element was cut in two");
        for at in (0..len).step_by(size_of::<T>()) {
            // SAFETY: each side of a combination has `len` bytes, and any bytes make a `T`.
            unsafe {
                let [a, b] = [left, right].map(|side| side.add(at).cast::<T>().read_unaligned());
                to.add(at).cast::<T>().write_unaligned(combine(a, b));
            }
        }
    };
    Combiner::custom(ElementType::opaque(size_of::<T>()), is_commutative, apply)
}

fn elements<T: FromBytes>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks(size_of::<T>()).map(|it| T::read_from_bytes(it).unwrap())
}

fn packed<T: IntoBytes + Immutable>(elements: impl Iterator<Item = T>) -> Vec<u8> {
    Vec::from_iter(elements).as_bytes().into()
}

fn pairwise<T: FromBytes + IntoBytes + Immutable>(
    (left, right): (&[u8], &[u8]),
    combine: impl Fn(T, T) -> T,
) -> Vec<u8> {
    packed(elements(left).zip(elements(right)).map(|(a, b)| combine(a, b)))
}

impl Rule {
    pub fn combiner(self) -> Combiner {
        match self {
            Self::Sum => Combiner::of(Op::<u32>::Sum).unwrap(),
            Self::SignedSum => Combiner::of(Op::<i32>::Sum).unwrap(),
            Self::Max => Combiner::of(Op::<u32>::Max).unwrap(),
            Self::Xor => Combiner::of(Op::<u8>::Xor).unwrap(),
            Self::First => Combiner::of(Op::<u16>::Read).unwrap(),
            Self::Last => Combiner::of(Op::<u64>::Replace).unwrap(),
            Self::MinLoc => Combiner::min_loc::<i32>(),
            Self::HalvedSum => Combiner::of(Op::ScaledSum(0.5_f64)).unwrap(),
            Self::RoundedSum => Combiner::of(Op::<f32>::Sum).unwrap(),
            Self::Commutative => custom(true, add_each),
            Self::Ordered => custom(false, multiply),
        }
    }

    /// The bytes in an element.
    pub fn size(self) -> usize {
        self.combiner().element().size()
    }

    /// One member's operands.
    pub fn operands(self, rng: &mut Rng, count: usize) -> Vec<u8> {
        let each = 0..count;
        match self {
            // Each is a value and an index, and there are many ties.
            Self::MinLoc => packed(each.map(|_| [rng.i32(-3..3), rng.i32(0..)])),
            Self::HalvedSum => packed(each.map(|_| f64::from(rng.i16(..)))),
            Self::RoundedSum => packed(each.map(|_| 1.0 + 100.0 * rng.f32())),
            Self::Ordered => packed(each.map(|_| [rng.u8(..) | 1, rng.u8(..), rng.u8(..) | 1])),
            _ => noise(rng, count * self.size()).into(),
        }
    }

    /// Combines what the lower ranks have come to with the next rank's operands.
    pub fn combine(self, lower: &[u8], next: &[u8]) -> Vec<u8> {
        let sides = (lower, next);
        match self {
            Self::Sum | Self::SignedSum => pairwise(sides, u32::wrapping_add),
            Self::Max => pairwise(sides, u32::max),
            Self::Xor => pairwise(sides, |a: u8, b| a ^ b),
            Self::First => lower.into(),
            Self::Last => next.into(),
            Self::MinLoc => pairwise(sides, <[i32; 2]>::min),
            Self::HalvedSum => pairwise(sides, |a: f64, b| a + b),
            Self::RoundedSum => pairwise(sides, |a: f32, b| a + b),
            Self::Commutative => pairwise(sides, add_each),
            Self::Ordered => pairwise(sides, multiply),
        }
    }

    /// The result, once all operands have been combined.
    pub fn finish(self, combined: &[u8]) -> Vec<u8> {
        match self {
            Self::HalvedSum => packed(elements(combined).map(|sum: f64| sum / 2.0)),
            _ => combined.into(),
        }
    }
}

/// Whether two rounded sums differ by no more than their order explains, which is far less than any operand.
pub fn are_close(ours: &[u8], theirs: &[u8]) -> bool {
    elements(ours).zip(elements(theirs)).all(|(a, b): (f32, f32)| (a - b).abs() <= 1e-5 * b)
}
