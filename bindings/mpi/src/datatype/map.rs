//! Type maps: where a datatype's bytes lie, what they hold, and what its bounds are.
//!
//! Every constructor comes down to repeating, shifting, joining and resizing these. Each step compiles the layout as
//! it goes, and checks that no size, bound or extent overflows.

use byway_btl::Nested;

use super::element::{Element, PAIRS};
use super::signature::Signature;
use crate::abi::*;
use crate::error::{Error, Result};

/// A result of arithmetic on a datatype's numbers, which is missing if it has overflowed.
pub fn fitting<T>(number: Option<T>) -> Result<T> {
    let cause = "the datatype's size or extent, times its count, does not fit in 63 bits";
    number.ok_or_else(|| Error::new(MPI_ERR_COUNT, cause))
}

/// Where a bound comes from. In a struct, the bounds of a later kind override those of an earlier one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// Nothing in the map gives it, and it is 0.
    #[default]
    Nothing,
    Data,
    /// The program has set it.
    Marker,
}

#[derive(Clone, Copy, Default)]
struct Bound {
    origin: Origin,
    at: i64,
}

/// A lower bound and an upper one, whose distance does not overflow.
#[derive(Clone, Copy, Default)]
pub struct Span(Bound, Bound);

impl Span {
    fn new(origin: Origin, low: i64, extent: i64) -> Option<Self> {
        Some(Self(Bound { origin, at: low }, Bound { origin, at: low.checked_add(extent)? }))
    }

    pub fn low(self) -> i64 {
        self.0.at
    }

    pub fn high(self) -> i64 {
        self.1.at
    }

    pub fn extent(self) -> i64 {
        self.high() - self.low()
    }

    fn checked(self) -> Option<Self> {
        self.high().checked_sub(self.low()).map(|_| self)
    }

    /// Moves each bound by a distance of its own.
    fn moved(self, low: i64, high: i64) -> Option<Self> {
        let moved = |bound: Bound, by| match bound.origin {
            Origin::Nothing => Some(bound),
            _ => Some(Bound { at: bound.at.checked_add(by)?, ..bound }),
        };
        Self(moved(self.0, low)?, moved(self.1, high)?).checked()
    }

    /// That of `count` copies, which is not 0.
    pub fn repeated(self, count: usize, stride: i64) -> Option<Self> {
        let last = stride.checked_mul(i64::try_from(count - 1).ok()?)?;
        self.moved(last.min(0), last.max(0))
    }

    fn union(self, other: Self) -> Option<Self> {
        let low = std::cmp::max_by_key(self.0, other.0, |it| (it.origin, !it.at));
        Self(low, std::cmp::max_by_key(self.1, other.1, |it| (it.origin, it.at))).checked()
    }
}

#[derive(Clone, Default)]
pub struct TypeMap {
    pub size: usize,
    pub bounds: Span,
    /// The true bounds.
    pub data: Span,
    alignment: usize,
    pub layout: Nested,
    /// Only a map that has no data may lack one.
    pub signature: Option<Signature>,
}

impl TypeMap {
    pub fn of(element: Element) -> Option<Self> {
        let Some((_, halves)) = PAIRS.iter().find(|it| it.0 == element.handle) else {
            let (size, alignment) = (element.size, element.kind.number().size());
            let (data, layout) = (Span::new(Origin::Data, 0, size as i64)?, Nested::block(size));
            let signature = Some(Signature::Basic(element));
            return Some(Self { size, bounds: data, data, alignment, layout, signature });
        };
        let [value, index] = [Element::named(halves[0])?.0, Element::named(halves[1])?.0];
        let offset = value.size.next_multiple_of(index.size) as i64;
        let fields = [Self::of(value), Self::of(index)?.shifted(offset)];
        let signature = Some(Signature::of_pair(element, [value, index]));
        Some(Self { signature, ..Self::joined(fields.into_iter())?.padded()? })
    }

    /// That of `MPI_LB`, or of `MPI_UB`.
    #[cfg(not(standard_abi))]
    pub fn marker(is_lower: bool) -> Self {
        let [set, other] = [Origin::Marker, Origin::Nothing].map(|origin| Bound { origin, at: 0 });
        Self {
            bounds: if is_lower { Span(set, other) } else { Span(other, set) },
            ..Self::default()
        }
    }

    pub fn shifted(self, bytes: i64) -> Option<Self> {
        let (bounds, data) = (self.bounds.moved(bytes, bytes)?, self.data.moved(bytes, bytes)?);
        Some(Self { bounds, data, layout: self.layout.shifted(bytes as isize), ..self })
    }

    pub fn resized(self, lb: i64, extent: i64) -> Option<Self> {
        Some(Self { bounds: Span::new(Origin::Marker, lb, extent)?, ..self })
    }

    /// `count` copies, whose starts lie `stride` bytes apart.
    pub fn repeated(&self, count: usize, stride: i64) -> Option<Self> {
        self.repeated_as(count, stride, self.layout.repeated(count, stride as isize).ok()?)
    }

    /// The same, where the caller has the layout.
    pub fn repeated_as(&self, count: usize, stride: i64, layout: Nested) -> Option<Self> {
        let signature = self.signature.clone();
        if count == 0 {
            return Some(Self { signature, ..Self::default() });
        }
        let size = total(self.size.checked_mul(count))?;
        let (bounds, data) =
            (self.bounds.repeated(count, stride)?, self.data.repeated(count, stride)?);
        Some(Self { size, bounds, data, alignment: self.alignment, layout, signature })
    }

    /// Several maps, one after another. One that is missing has overflowed.
    pub fn joined(maps: impl Iterator<Item = Option<Self>>) -> Option<Self> {
        let (mut all, mut layouts) = (Self::default(), Vec::new());
        let mut signatures = Vec::new();
        for map in maps {
            let map = map?;
            all.size = total(all.size.checked_add(map.size))?;
            (all.bounds, all.data) = (all.bounds.union(map.bounds)?, all.data.union(map.data)?);
            all.alignment = all.alignment.max(map.alignment);
            layouts.push(map.layout);
            if let Some(signature) = map.signature {
                Signature::append(&mut signatures, map.size, &signature);
                all.signature = Some(signature);
            }
        }
        let signature = Signature::joined(signatures).or(all.signature);
        Some(Self { layout: Nested::joined(layouts).ok()?, signature, ..all })
    }

    /// Pads its extent as a compiler pads a struct's, unless the program has set its upper bound.
    pub fn padded(self) -> Option<Self> {
        let alignment = if self.bounds.1.origin == Origin::Marker { 1 } else { self.alignment };
        let padding = self.bounds.extent().wrapping_neg().rem_euclid(alignment.max(1) as i64);
        Some(Self { bounds: self.bounds.moved(0, padding)?, ..self })
    }
}

/// A number of bytes, if memory could hold it.
pub fn total(len: Option<usize>) -> Option<usize> {
    len.filter(|&len| len <= isize::MAX as usize)
}
