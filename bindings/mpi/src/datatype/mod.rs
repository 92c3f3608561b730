//! Datatypes.
//!
//! A datatype's `map` is compiled as it is made, to one of the core's nested layouts. That takes memory in proportion
//! to the constructors' arguments, serves any count, and gives a strided layout whenever the blocks are regular.

mod contents;
mod element;
mod map;
mod signature;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use byway::Strided;
use byway_btl::Nested;

pub use self::contents::Contents;
pub use self::element::{Element, Kind, Number, PAIRS};
pub use self::map::{TypeMap, fitting, total};
use self::signature::Signature;
use crate::abi::*;
use crate::attributes::Attributes;
use crate::error::{Result, require};
use crate::handle::{Kept, Object, table};
use crate::label::Label;

/// How deeply datatypes may be nested. Copying and freeing recurse, and must fit a thread's stack.
const MAX_DEPTH: usize = 4096;

pub struct Datatype {
    /// The bytes of data in one.
    pub size: usize,
    /// The counts below this are [dense](Self::dense_len). It is 0 until the type is committed.
    dense_below: AtomicUsize,
    map: TypeMap,
    /// The layout of two, which can be continued for any count.
    series: Arc<Nested>,
    pub contents: Contents,
    /// How many constructors lie between it and its deepest predefined type.
    depth: usize,
    pub label: Label,
    pub attributes: Attributes<MPI_Datatype>,
}

/// Where the bytes of some number of a datatype lie.
#[derive(Clone, Copy)]
pub enum Layout {
    /// It comes with the offset of its first byte.
    Strided(i64, Strided),
    Irregular,
}

impl Object for Datatype {
    type Handle = MPI_Datatype;
    table!(Datatype);

    fn predefined(handle: MPI_Datatype) -> Option<Self> {
        let (map, name) = match handle {
            #[cfg(not(standard_abi))]
            MPI_LB => (TypeMap::marker(true), "MPI_LB"),
            #[cfg(not(standard_abi))]
            MPI_UB => (TypeMap::marker(false), "MPI_UB"),
            _ => Element::named(handle).and_then(|(it, name)| Some((TypeMap::of(it)?, name)))?,
        };
        let datatype = Self::new(map, Contents::new(MPI_COMBINER_NAMED, false, &[]), name);
        datatype.commit();
        Some(datatype)
    }
}

impl Datatype {
    fn new(map: TypeMap, contents: Contents, name: &str) -> Self {
        // If two would overflow, then no count above 1 gets as far as the layout.
        let two = map.layout.repeated(2, map.bounds.extent() as isize);
        let series = two.unwrap_or_else(|_| map.layout.clone()).into();
        let depth = contents.datatypes.iter().map(|old| old.depth + 1).max().unwrap_or(0);
        let (label, attributes) = (Label::new(name), Attributes::default());
        Self {
            size: map.size,
            dense_below: 0.into(),
            map,
            series,
            contents,
            depth,
            label,
            attributes,
        }
    }

    /// A new one, which the program has not been lent.
    pub fn kept(map: TypeMap, contents: Contents) -> Result<Kept<Self>> {
        let datatype = Self::new(map, contents, "");
        let is_shallow = datatype.depth <= MAX_DEPTH;
        require!(is_shallow, MPI_ERR_TYPE, "datatypes can be nested only {MAX_DEPTH} deep");
        Kept::new(datatype)
    }

    /// Gives the program a new one. Its map is missing if that has overflowed.
    pub fn derive(map: Option<TypeMap>, contents: Contents) -> Result<MPI_Datatype> {
        Ok(Self::kept(fitting(map)?, contents)?.lend())
    }

    pub fn map(&self) -> &TypeMap {
        &self.map
    }

    /// The map of `count` of these, unless that overflows. It allocates nothing.
    pub fn copies(&self, count: usize) -> Option<TypeMap> {
        let layout = if count == 1 { &self.map.layout } else { &self.series };
        self.map.repeated_as(count, self.extent(), layout.continued(self.size.checked_mul(count)?))
    }

    /// It has none if it holds no data.
    pub fn signature(&self) -> Option<&Signature> {
        self.map.signature.as_ref().filter(|_| self.size > 0)
    }

    pub fn commit(&self) {
        let is_block =
            self.map.layout.strided(self.size) == Some((0, Strided::contiguous(self.size)));
        let most = match self.size {
            0 => isize::MAX as usize,
            _ if !is_block => 0,
            size if size as i64 == self.extent() => isize::MAX as usize / size,
            _ => 1,
        };
        self.dense_below.store(most + 1, Ordering::Relaxed);
    }

    pub fn is_committed(&self) -> bool {
        self.dense_len(0).is_some()
    }

    pub fn check_committed(&self) -> Result {
        require!(self.is_committed(), MPI_ERR_TYPE, "the datatype has not been committed");
        Ok(())
    }

    /// The bytes in `count` of these, if it is committed, they lie side by side from the buffer's address, and they
    /// are not too many. The fast paths need nothing else.
    #[inline(always)]
    pub fn dense_len(&self, count: usize) -> Option<usize> {
        (count < self.dense_below.load(Ordering::Relaxed)).then(|| self.size.wrapping_mul(count))
    }

    /// The bytes of data in `count` of these. It fails if it is not committed, or if they or their offsets overflow.
    pub fn len(&self, count: usize) -> Result<usize> {
        if let Some(len) = self.dense_len(count) {
            return Ok(len);
        }
        self.check_committed()?;
        fitting(
            self.map.data.repeated(count, self.extent()).and(total(self.size.checked_mul(count))),
        )
    }

    /// The offsets of the lowest byte of `count` of these, and of the highest one's end. Both are 0 if there is none.
    pub fn reach(&self, count: usize) -> Result<(i64, i64)> {
        if count == 0 || self.size == 0 {
            return Ok((0, 0));
        }
        fitting(self.map.data.repeated(count, self.extent())).map(|it| (it.low(), it.high()))
    }

    pub fn lb(&self) -> i64 {
        self.map.bounds.low()
    }

    pub fn extent(&self) -> i64 {
        self.map.bounds.extent()
    }

    pub fn true_lb(&self) -> i64 {
        self.map.data.low()
    }

    pub fn true_extent(&self) -> i64 {
        self.map.data.extent()
    }

    /// The one predefined type of which it is wholly made. A pair counts as one.
    pub fn element(&self) -> Option<Element> {
        self.map.signature.as_ref()?.element()
    }

    /// The layout of any number of these, if it is [continued](Nested::continued) to their [length](Self::len).
    pub fn series(&self) -> &Arc<Nested> {
        &self.series
    }

    /// It fails as [`len`](Self::len) does, and allocates nothing. The blocks of a strided one may overlap.
    pub fn layout(&self, count: usize) -> Result<Layout> {
        Ok(match self.len(count)? {
            0 => Layout::Strided(0, Strided::contiguous(0)),
            len => (self.series.strided(len))
                .map_or(Layout::Irregular, |(offset, it)| Layout::Strided(offset as i64, it)),
        })
    }

    /// The offset and length of each run of bytes in `count` of these, in order. Runs that touch are merged. The caller
    /// has checked their [length](Self::len).
    pub fn blocks(&self, count: usize) -> impl Iterator<Item = (i64, usize)> + use<> {
        let blocks = self.series.continued(self.size.saturating_mul(count)).into_blocks();
        blocks.map(|(offset, len)| (offset as i64, len))
    }
}
