//! Ranges of a call's buffers, as a schedule names them.

use super::Parts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    Input,
    Output,
    /// The strand's own memory.
    Scratch,
}

/// A range of an area's packed bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub area: Area,
    pub offset: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self::whole(Area::Scratch, 0);

    pub const fn whole(area: Area, len: usize) -> Self {
        Self { area, offset: 0, len }
    }

    /// As much of a range of it as exists.
    pub fn slice(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { area: self.area, offset: self.offset + offset, len: len.min(self.len - offset) }
    }

    /// The blocks with these numbers, if it is cut in blocks of `len` bytes.
    pub fn blocks(self, len: usize, numbers: std::ops::Range<usize>) -> Self {
        self.slice(numbers.start * len, numbers.len() * len)
    }

    pub fn block(self, len: usize, number: usize) -> Self {
        self.slice(number * len, len)
    }

    /// Whether `next` starts where this ends.
    pub fn adjoins(self, next: Self) -> bool {
        self.area == next.area && self.offset + self.len == next.offset
    }
}

/// A buffer, and how it is cut in a part for each member. With no `parts`, each is `unit` bytes long.
/// Otherwise they are counted in that unit.
#[derive(Clone, Debug)]
pub struct Cut {
    pub whole: Span,
    pub unit: usize,
    pub parts: Parts,
}

impl Cut {
    /// A buffer that is one part.
    pub fn single(whole: Span) -> Self {
        Self { whole, unit: whole.len, parts: Parts::default() }
    }

    pub fn part(&self, rank: usize) -> Span {
        match self.parts.ranges().get(rank) {
            Some(range) => self.whole.blocks(self.unit, range.clone()),
            None => self.whole.block(self.unit, rank),
        }
    }

    /// The length of the longest part.
    pub fn longest(&self) -> usize {
        self.parts.ranges().iter().map(|range| range.len()).max().unwrap_or(1) * self.unit
    }

    /// A number that members get alike if their parts are as long.
    pub fn fingerprint(&self) -> u64 {
        let step =
            |sum: u64, len: usize| sum.wrapping_mul(0x100_0000_01b3).wrapping_add(len as u64);
        match self.parts.ranges() {
            [] => self.unit as u64,
            ranges => ranges.iter().map(|range| range.len() * self.unit).fold(0, step),
        }
    }
}
