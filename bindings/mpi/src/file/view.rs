//! A view: the bytes of a file that one rank sees.
//!
//! They are those of a filetype that is repeated without end. Its compiled layout finds any of them without a walk.

use std::ops::Range;

use byway_btl::Convertor;

use crate::abi::*;
use crate::datatype::Datatype;
use crate::error::{Error, Result, fail, require};
use crate::external32;
use crate::handle::{Kept, Ref};

/// The data representations. All but the last are the bytes as they are in memory.
const REPRESENTATIONS: [&str; 3] = ["native", "internal", EXTERNAL];
const EXTERNAL: &str = "external32";

pub struct View {
    pub displacement: i64,
    pub etype: Kept<Datatype>,
    pub filetype: Kept<Datatype>,
    pub representation: &'static str,
}

/// Fails unless a type's blocks go forwards from 0. They may overlap only in a file that is not written.
fn check_order(datatype: &Datatype, name: &'static str, may_overlap: bool) -> Result {
    datatype.len(1)?;
    let (mut first, mut floor) = (0, 0);
    for (offset, len) in datatype.blocks(1) {
        require!(
            offset >= first,
            MPI_ERR_IO,
            "the {name}'s displacement {offset} is negative, or less than one before it"
        );
        require!(
            may_overlap || offset >= floor,
            MPI_ERR_IO,
            "the {name}'s blocks overlap at {offset}, and the file may be written"
        );
        (first, floor) = (offset, offset + len as i64);
    }
    Ok(())
}

impl View {
    /// That of a file that has just been opened.
    pub fn of_bytes() -> Result<Self> {
        let byte = Ref::named(MPI_BYTE, &"MPI_BYTE")?;
        Self::new([byte, byte], b"native", false)
    }

    /// Its displacement is 0.
    pub fn new(
        [etype, filetype]: [Ref<Datatype>; 2],
        name: &[u8],
        may_overlap: bool,
    ) -> Result<Self> {
        let known = REPRESENTATIONS
            .into_iter()
            .find(|it| name.trim_ascii().eq_ignore_ascii_case(it.as_bytes()));
        let Some(representation) = known else {
            let name = name.escape_ascii();
            fail!(
                MPI_ERR_UNSUPPORTED_DATAREP,
                "there is no data representation \"{name}\", only {REPRESENTATIONS:?}"
            )
        };
        check_order(&etype, "etype", may_overlap)?;
        check_order(&filetype, "filetype", may_overlap)?;
        let view = Self {
            displacement: 0,
            etype: etype.keep(),
            filetype: filetype.keep(),
            representation,
        };
        view.converts(&filetype)?;
        let (size, unit) = (filetype.size, view.unit());
        require!(
            size.is_multiple_of(unit),
            MPI_ERR_ARG,
            "a filetype of {size} bytes is not made of etypes of {unit}"
        );
        Ok(view)
    }

    /// Whether data is converted to external32. That must not change a type's size, which would change its layout.
    pub fn converts(&self, datatype: &Datatype) -> Result<bool> {
        let is_external = self.representation == EXTERNAL;
        require!(
            !is_external || external32::len(1, datatype)? == datatype.size,
            MPI_ERR_UNSUPPORTED_DATAREP,
            "a file in external32 cannot have MPI_LONG, MPI_UNSIGNED_LONG or MPI_WCHAR; use types of fixed size"
        );
        Ok(is_external)
    }

    /// The bytes of data that offsets and pointers count in.
    pub fn unit(&self) -> usize {
        self.etype.size.max(1)
    }

    /// The offsets in the file of `len` bytes of data, from a position in units.
    pub fn runs(&self, position: i64, len: usize) -> Result<Runs<'_>> {
        require!(position >= 0, MPI_ERR_ARG, "the offset is {position}, which is negative");
        require!(len == 0 || self.filetype.size > 0, MPI_ERR_IO, "the view's filetype is empty");
        let outside = || {
            Error::new(
                MPI_ERR_ARG,
                format_args!("{len} bytes at offset {position} lie outside any file"),
            )
        };
        let start = (position as usize).checked_mul(self.unit()).ok_or_else(outside)?;
        let end =
            start.checked_add(len).filter(|&it| it <= i64::MAX as usize).ok_or_else(outside)?;
        let (low, high) =
            self.filetype.reach(end.div_ceil(self.filetype.size.max(1))).map_err(|_| outside())?;
        (high.checked_add(self.displacement).is_some() && low + self.displacement >= 0)
            .then_some(())
            .ok_or_else(outside)?;
        let base = std::ptr::without_provenance_mut(self.displacement as usize);
        let mut offsets = Convertor::nested(base, self.filetype.series(), end);
        offsets.skip(start);
        Ok(Runs { offsets, _view: self })
    }

    /// The offset in the file of a position.
    pub fn byte_offset(&self, position: i64) -> Result<i64> {
        let first = self.runs(position, self.filetype.size.min(1))?.next();
        Ok(first.map_or(self.displacement, |it| it.start))
    }

    /// The first position that starts at or past the end of a file.
    pub fn end(&self, size: i64) -> i64 {
        let (mut low, mut high) = (0, if self.filetype.size == 0 { 0 } else { i64::MAX });
        while low < high {
            let middle = low + (high - low) / 2;
            match self.byte_offset(middle) {
                Ok(offset) if offset < size => low = middle + 1,
                _ => high = middle,
            }
        }
        low
    }
}

/// The ranges of a file that an access has yet to reach, in order.
#[derive(Clone, Copy)]
pub struct Runs<'a> {
    /// Its addresses are offsets in the file.
    offsets: Convertor,
    _view: &'a View,
}

impl Runs<'_> {
    /// Takes the next `len` bytes.
    pub fn split_off(&mut self, len: usize) -> Self {
        // SAFETY: the view keeps the layout.
        let offsets = unsafe { self.offsets.slice(0, len) };
        self.offsets.skip(len);
        Self { offsets, ..*self }
    }

    /// From the first byte to the last, unless there are none.
    pub fn span(mut self) -> Option<Range<i64>> {
        let first = { self }.next()?;
        self.offsets.skip(self.offsets.remaining() - 1);
        let last = self.next()?;
        Some(first.start.min(last.start)..first.end.max(last.end))
    }
}

impl Iterator for Runs<'_> {
    type Item = Range<i64>;

    fn next(&mut self) -> Option<Range<i64>> {
        // SAFETY: bytes remain, and the view keeps the layout.
        let block = (self.offsets.remaining() > 0).then(|| unsafe { self.offsets.stretch() })?;
        self.offsets.skip(block.len);
        let start = block.start.addr() as i64;
        Some(start..start + block.len as i64)
    }
}
