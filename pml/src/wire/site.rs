//! Where in a window an operation falls, and the checks that it must pass at both ends.

use byway_btl::{Convertor, Description, Strided};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::types::{Error, KeyId, Result, Rights};

/// Where in a window an operation starts, in bytes, and its layout there.
///
/// An offset converts into a contiguous one, and `(offset, &layout)` into a strided one.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    offset: usize,
    layout: Option<&'a Strided>,
}

impl From<usize> for Place<'_> {
    #[inline(always)]
    fn from(offset: usize) -> Self {
        Self { offset, layout: None }
    }
}

impl<'a> From<(usize, &'a Strided)> for Place<'a> {
    #[inline(always)]
    fn from((offset, layout): (usize, &'a Strided)) -> Self {
        Self { offset, layout: Some(layout) }
    }
}

impl Place<'_> {
    /// The offset in the window of the operation's byte number `position`.
    pub(crate) fn offset_of(&self, position: usize) -> usize {
        self.offset + self.layout.map_or(position, |layout| layout.stretch(position).start)
    }

    /// Describes the place in memory that starts at `base`, once it is checked for `len` bytes.
    #[inline(always)]
    pub(crate) fn within(&self, base: *mut u8, len: usize) -> Convertor {
        let start = base.wrapping_add(self.offset);
        self.layout.map_or(Convertor::contiguous(start, len), |it| Convertor::strided(start, it))
    }
}

/// What some part of a window allows.
#[derive(Clone, Copy)]
pub struct Scope {
    /// Where in the window it starts, which decides what is aligned.
    pub start: usize,
    pub len: usize,
    pub rights: Rights,
}

impl Scope {
    /// Checks an operation on `len` bytes, in elements of size `element`, that needs `right`.
    #[inline(always)]
    pub fn check(&self, at: Place, len: usize, right: Rights, element: usize) -> Result<()> {
        if !self.rights.contains(right) {
            return Err(Error::Forbidden(right));
        }
        self.check_place(at, len, right, element)
    }

    /// The same, for a right that is known to be given.
    #[inline(always)]
    pub fn check_place(&self, at: Place, len: usize, right: Rights, element: usize) -> Result<()> {
        let (offset, extent) = (at.offset, at.layout.map_or(len, Strided::extent));
        if offset.checked_add(extent).is_none_or(|end| end > self.len) {
            return Err(Error::OutsideWindow { offset, len: extent, size: self.len });
        }
        if (self.start.wrapping_add(offset) | len) & (element - 1) != 0 {
            return Err(Error::Misaligned { element });
        }
        at.layout.map_or(Ok(()), |layout| check_layout(layout, len, right, element))
    }
}

#[inline(never)]
fn check_layout(layout: &Strided, len: usize, right: Rights, element: usize) -> Result<()> {
    if layout.len() != len {
        return Err(Error::LengthMismatch { origin: len, target: layout.len() });
    }
    if !layout.is_aligned_to(element) {
        return Err(Error::Misaligned { element });
    }
    if right == Rights::READ { Ok(()) } else { layout.check_disjoint().map_err(Error::from) }
}

/// A checked place, and the key to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub key: KeyId,
    pub offset: usize,
    pub layout: Strided,
}

/// A [`Site`] on the wire. Its size is the same for any number of blocks.
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SiteWords {
    key: KeyId,
    offset: usize,
    layout: Description,
}

impl Site {
    pub fn new(key: KeyId, at: Place, len: usize) -> Self {
        Self {
            key,
            offset: at.offset,
            layout: at.layout.copied().unwrap_or(Strided::contiguous(len)),
        }
    }

    pub fn place(&self) -> Place<'_> {
        (self.offset, &self.layout).into()
    }

    pub fn describe(&self) -> SiteWords {
        SiteWords { key: self.key, offset: self.offset, layout: self.layout.describe() }
    }
}

impl SiteWords {
    pub fn read(self) -> Option<Site> {
        Some(Site {
            key: self.key,
            offset: self.offset,
            layout: Strided::described(self.layout).ok()?,
        })
    }
}
