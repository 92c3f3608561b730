//! The arguments that describe what a collective sends, or what it receives.
//!
//! None is checked until it is used, since some matter only at the root, and since a rank that refuses its own must
//! still tell the others.

use std::ffi::c_int;
use std::ops::Range;

use byway_pml::Parts;

use crate::abi::*;
use crate::arguments::{Address, Array, Count, Deferred, Name, WideArray, from_c};
use crate::buffer::Buffer;
use crate::datatype::{Datatype, fitting, total};
use crate::error::{Result, require};
use crate::handle::Ref;

/// A count that has not been checked.
#[derive(Clone, Copy)]
pub struct DeferredCount(i64, Name);

from_c! { [] DeferredCount, from c_int, i64: |it, name| Ok(Self(it as _, name)); }

impl DeferredCount {
    #[inline(always)]
    pub fn get(self) -> Result<usize> {
        Count::new(self.0, self.1).map(|it| it.0)
    }

    /// The same, with no error to make.
    #[inline(always)]
    pub fn natural(self) -> Option<usize> {
        self.0.try_into().ok()
    }
}

pub type DeferredType = Deferred<MPI_Datatype>;

/// A buffer, and where each rank's part lies in it.
#[derive(Clone, Copy)]
pub enum Side<'a> {
    /// The parts are alike, and follow each other.
    Even(Address, DeferredCount, DeferredType),
    /// Each has a count, and a displacement in extents of the datatype.
    Varying(Address, WideArray<'a>, WideArray<'a>, DeferredType),
    /// Each has a count, a displacement in bytes, and a datatype.
    Typed(Address, WideArray<'a>, WideArray<'a>, Array<'a, MPI_Datatype>),
}

/// A buffer that starts at a displacement from an address, which is counted in some unit or else in extents.
/// If its count is 0, nothing else about it matters.
pub fn buffer_at(
    address: Address,
    (displacement, unit): (i64, Option<i64>),
    count: usize,
    datatype: impl FnOnce() -> Result<Ref<'static, Datatype>>,
) -> Result<Buffer> {
    if count == 0 {
        return Ok(Buffer::EMPTY);
    }
    require!(!address.is_in_place(), MPI_ERR_BUFFER, "MPI_IN_PLACE is not allowed here");
    let datatype = datatype()?;
    let offset = fitting(displacement.checked_mul(unit.unwrap_or(datatype.extent())))?;
    Buffer::new(address.offset(offset), Count(count), datatype)
}

/// A buffer that starts at its address.
pub fn buffer(address: Address, count: usize, datatype: DeferredType) -> Result<Buffer> {
    buffer_at(address, (0, None), count, || datatype.get())
}

/// A range of a buffer's data.
pub fn slice(whole: &Buffer, range: Range<usize>) -> Buffer {
    // SAFETY: the buffer keeps its description, and so does the result.
    let convertor = unsafe { { whole.convertor }.slice(range.start, range.len()) };
    Buffer { convertor, ..whole.clone() }
}

/// One buffer that has all of a side's parts, for the core.
pub struct Joined {
    pub whole: Buffer,
    /// They are counted in bytes.
    pub parts: Parts,
    /// If the whole is scratch: each of the program's parts, and its place there.
    pub staged: Vec<[Buffer; 2]>,
}

impl Side<'_> {
    pub fn address(self) -> Address {
        let (Self::Even(address, ..) | Self::Varying(address, ..) | Self::Typed(address, ..)) =
            self;
        address
    }

    pub fn is_in_place(self) -> bool {
        self.address().is_in_place()
    }

    /// The parts of so many ranks.
    pub fn parts(self, ranks: usize) -> Result<Vec<Buffer>> {
        let (counts, displacements) = match self {
            Self::Even(_, count, _) => {
                let count = count.get()?;
                let starts = (0..ranks as i64).map(|rank| rank.saturating_mul(count as i64));
                (vec![count; ranks], starts.collect())
            }
            Self::Varying(_, counts, displacements, _)
            | Self::Typed(_, counts, displacements, _) => {
                (counts.counts(ranks)?, displacements.read(ranks)?)
            }
        };
        let part = |rank: usize| {
            let unit = matches!(self, Self::Typed(..)).then_some(1);
            buffer_at(self.address(), (displacements[rank], unit), counts[rank], || match self {
                Self::Even(.., datatype) | Self::Varying(.., datatype) => datatype.get(),
                Self::Typed(.., types) => Ref::named(types.cells(ranks)?[rank].get(), types.name()),
            })
        };
        (0..ranks).map(part).collect()
    }

    /// A side that is only this rank's own part.
    pub fn single(self) -> Result<Buffer> {
        self.joined(1).map(|it| it.whole)
    }

    pub fn joined(self, ranks: usize) -> Result<Joined> {
        let (whole, parts) = match self {
            Self::Even(address, count, datatype) => {
                let count = fitting(total(count.get()?.checked_mul(ranks)))?;
                (buffer(address, count, datatype)?, Parts::default())
            }
            Self::Varying(address, counts, displacements, datatype)
                if let Ok(dense) = datatype.get::<Ref<Datatype>>()
                    && dense.dense_len(2).is_some() =>
            {
                let parts = displacements.read(ranks)?.into_iter().zip(counts.counts(ranks)?);
                let filled = parts.clone().filter(|it| it.1 > 0);
                let low = filled.clone().map(|it| it.0).min().unwrap_or(0);
                let place = |start: i64| start.abs_diff(low) as usize;
                let count = filled.map(|(start, count)| place(start).saturating_add(count)).max();
                let whole = buffer_at(address, (low, None), count.unwrap_or(0), || Ok(dense))?;
                // No part is larger than the whole, so none overflows.
                let range = |(start, count)| match count {
                    0 => 0..0,
                    _ => place(start) * dense.size..(place(start) + count) * dense.size,
                };
                (whole, Parts::from_ranges(parts.map(range)))
            }
            _ => return Joined::staged(self.parts(ranks)?),
        };
        Ok(Joined { whole, parts, staged: Vec::new() })
    }
}

impl Joined {
    /// The core refuses to write parts that overlap. So does the standard, but MPICH lets the last one win.
    pub fn for_output(self) -> Result<Self> {
        let filled = self.parts.ranges().iter().filter(|it| !it.is_empty());
        let mut ranges = Vec::from_iter(filled);
        ranges.sort_by_key(|it| it.start);
        if ranges.iter().flat_map(|it| [it.start, it.end]).is_sorted() {
            return Ok(self);
        }
        Self::staged(self.parts.ranges().iter().map(|it| slice(&self.whole, it.clone())).collect())
    }

    pub fn staged(pieces: Vec<Buffer>) -> Result<Self> {
        let parts = Parts::from_counts(pieces.iter().map(Buffer::len));
        let whole = Buffer::scratch(parts.ranges().last().map_or(0, |it| it.end))?;
        let places = parts.ranges().iter().map(|range| slice(&whole, range.clone()));
        let staged = pieces.into_iter().zip(places).map(<[Buffer; 2]>::from).collect();
        Ok(Self { whole, parts, staged })
    }

    /// Where one of so many ranks' part lies in the whole.
    pub fn range(&self, rank: usize, ranks: usize) -> Range<usize> {
        let even = self.whole.len() / ranks;
        self.parts.ranges().get(rank).cloned().unwrap_or(rank * even..(rank + 1) * even)
    }
}
