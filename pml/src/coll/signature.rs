//! What members must agree on, in the 64 bits of data that each of a call's messages carries.

use super::CollectiveKind;
use super::notice::Fault;
use crate::mem::{Combiner, ElementType};

/// A field's lowest bit, and its width.
type Field = (u32, u32);

const KIND: Field = (0, 5);
const ROOT: Field = (5, 16);
const TYPE: Field = (21, 11);
const REDUCTION: Field = (32, 8);
/// A hash of the lengths, and of whatever does not fit its own field. Each message's length is checked too.
const LENGTHS: Field = (40, 24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(pub u64);

/// A hash of as many bits as a field has. Words that are close never get the same.
fn hash(word: u64, (_, width): Field) -> u64 {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - width)
}

impl Signature {
    #[inline]
    pub fn new(
        kind: CollectiveKind,
        root: usize,
        (element, combiner): (ElementType, Option<&Combiner>),
        lengths: u64,
    ) -> Self {
        let (root, factor) = (root as u64, combiner.and_then(Combiner::factor).unwrap_or(0));
        let code = combiner.map_or(0, |it| it.code().into());
        let rest = (root >> ROOT.1 << 48) ^ factor.rotate_left(17);
        let fields = [
            (KIND, kind as u64),
            (ROOT, root),
            (TYPE, element.code().into()),
            (REDUCTION, code | hash(factor, (0, 3)) << 5),
            (LENGTHS, hash(lengths ^ rest, LENGTHS)),
        ];
        let place = |((low, width), value): (Field, u64)| (value & ((1 << width) - 1)) << low;
        Self(fields.into_iter().map(place).sum())
    }

    fn field(self, (low, width): Field) -> u64 {
        self.0 >> low & ((1 << width) - 1)
    }

    /// The first thing in which two members' calls differ, if they do.
    #[cold]
    pub fn difference(self, theirs: Self) -> Option<Fault> {
        let differs = |field| self.field(field) != theirs.field(field);
        let either_has = |field, value| self.field(field) == value || theirs.field(field) == value;
        let is_untyped = either_has(TYPE, 0) && !Self::is_reduction(self.field(KIND));
        [
            (differs(KIND) && either_has(KIND, CollectiveKind::Refused as u64), Fault::Refused),
            (differs(KIND), Fault::Kinds),
            (differs(ROOT), Fault::Roots),
            (differs(TYPE) && !is_untyped, Fault::Types),
            (differs(REDUCTION), Fault::Reductions),
            (differs(LENGTHS), Fault::Lengths),
        ]
        .into_iter()
        .find_map(|(is_so, fault)| is_so.then_some(fault))
    }

    fn is_reduction(kind: u64) -> bool {
        (CollectiveKind::Reduce as u64..=CollectiveKind::ExclusiveScan as u64).contains(&kind)
    }
}
