//! The safe faces of the convertor: borrowed memory to send from, and to receive into.

use std::io::{IoSlice, IoSliceMut};
use std::marker::PhantomData;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Convertor, LayoutError, Shape, Strided};

/// A type that can travel as its bytes: it has no padding, and every bit pattern is a value.
pub trait Element: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static> Element for T {}

/// Memory to send from. Slices, arrays, vectors and strings convert into one.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a>(Convertor, PhantomData<&'a [u8]>);

/// Memory to receive into. Slices, arrays and vectors convert into one.
#[derive(Debug)]
pub struct Target<'a>(Convertor, PhantomData<&'a mut [u8]>);

impl<'a> Source<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self(Convertor::EMPTY, PhantomData);

    /// The blocks of `data` that `layout` describes.
    pub fn strided<T: Element>(data: &'a [T], layout: &'a Strided) -> Result<Self, LayoutError> {
        layout.check_fits(size_of_val(data))?;
        Ok(Self(Convertor::strided(data.as_ptr().cast_mut().cast(), layout), PhantomData))
    }

    /// Several slices, one after another.
    pub fn gather(slices: &'a [IoSlice<'_>]) -> Result<Self, LayoutError> {
        iovec(slices.as_ptr().cast(), slices.iter().map(|slice| slice.len()))
            .map(|convertor| Self(convertor, PhantomData))
    }

    /// The bytes that a [`Convertor`] describes.
    ///
    /// # Safety
    /// Its memory and its description must stay readable for `'a`.
    #[inline]
    pub unsafe fn from_convertor(convertor: Convertor) -> Self {
        Self(convertor, PhantomData)
    }

    /// Describes the bytes not yet packed, without borrowing them.
    #[inline]
    pub fn convertor(&self) -> Convertor {
        self.0
    }

    /// The bytes not yet packed.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.remaining()
    }

    /// Whether every byte has been packed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Packs as many bytes as fit in `to`, moves past them, and returns their number.
    #[inline(always)]
    pub fn pack(&mut self, to: &mut [u8]) -> usize {
        let len = to.len().min(self.len());
        // SAFETY: the memory is borrowed, `len` fits both sides, and `to` is exclusive.
        unsafe { self.0.pack(to.as_mut_ptr(), len) };
        len
    }

    /// Moves past `len` bytes, or as many as remain.
    pub fn skip(&mut self, len: usize) {
        self.0.skip(len);
    }

    /// If the bytes lie side by side, moves past up to `limit` of them and says where they are.
    #[inline]
    pub fn take_in_place(&mut self, limit: usize) -> Option<*const [u8]> {
        let bytes = std::ptr::slice_from_raw_parts(self.0.address()?, self.len().min(limit));
        self.0.position += bytes.len();
        Some(bytes)
    }
}

impl<'a> Target<'a> {
    /// No room, for an empty message.
    pub const EMPTY: Self = Self(Convertor::EMPTY, PhantomData);

    /// The blocks of `data` that `layout` describes. The gaps are never written.
    pub fn strided<T: Element>(
        data: &'a mut [T],
        layout: &'a Strided,
    ) -> Result<Self, LayoutError> {
        layout.check_fits(size_of_val(data))?;
        layout.check_disjoint()?;
        Ok(Self(Convertor::strided(data.as_mut_ptr().cast(), layout), PhantomData))
    }

    /// The room that a [`Convertor`] describes.
    ///
    /// # Safety
    /// Its memory must stay writable, and be used by nothing else, for `'a`. Its description must stay
    /// readable, and its blocks must not overlap.
    #[inline]
    pub unsafe fn from_convertor(convertor: Convertor) -> Self {
        Self(convertor, PhantomData)
    }

    /// Several slices, filled one after another.
    pub fn scatter(slices: &'a mut [IoSliceMut<'_>]) -> Result<Self, LayoutError> {
        iovec(slices.as_ptr().cast(), slices.iter().map(|slice| slice.len()))
            .map(|convertor| Self(convertor, PhantomData))
    }

    /// The same memory, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> Target<'_> {
        Target(self.0, PhantomData)
    }

    /// Describes the room not yet filled, and gives up the borrow.
    #[inline]
    pub fn into_convertor(self) -> Convertor {
        self.0
    }

    /// The room not yet filled, in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.remaining()
    }

    /// Whether there is no room left.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Unpacks as much of `from` as fits, and moves past it.
    #[inline]
    pub fn unpack(&mut self, from: &[u8]) {
        // SAFETY: the memory is borrowed exclusively.
        unsafe { self.0.unpack(from) }
    }
}

/// `IoSlice` and `IoSliceMut` are documented to have the layout of `iovec`.
pub(super) fn iovec(
    list: *const libc::iovec,
    mut lengths: impl ExactSizeIterator<Item = usize>,
) -> Result<Convertor, LayoutError> {
    u32::try_from(lengths.len()).map_err(|_| LayoutError::Overflow)?;
    let end = lengths.try_fold(0, usize::checked_add).ok_or(LayoutError::Overflow)?;
    let shape = Shape::Iovec { index: 0, start: 0 };
    Ok(Convertor { base: list.cast_mut().cast(), position: 0, end, shape })
}

impl<'a, T: Element> From<&'a [T]> for Source<'a> {
    #[inline]
    fn from(data: &'a [T]) -> Self {
        Self(Convertor::contiguous(data.as_ptr().cast_mut().cast(), size_of_val(data)), PhantomData)
    }
}

impl<'a, T: Element, const N: usize> From<&'a [T; N]> for Source<'a> {
    #[inline]
    fn from(data: &'a [T; N]) -> Self {
        data.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a Vec<T>> for Source<'a> {
    #[inline]
    fn from(data: &'a Vec<T>) -> Self {
        data.as_slice().into()
    }
}

impl<'a> From<&'a str> for Source<'a> {
    #[inline]
    fn from(text: &'a str) -> Self {
        text.as_bytes().into()
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Target<'a> {
    #[inline]
    fn from(data: &'a mut [T]) -> Self {
        let len = size_of_val(data);
        Self(Convertor::contiguous(data.as_mut_ptr().cast(), len), PhantomData)
    }
}

impl<'a, T: Element, const N: usize> From<&'a mut [T; N]> for Target<'a> {
    #[inline]
    fn from(data: &'a mut [T; N]) -> Self {
        data.as_mut_slice().into()
    }
}

impl<'a, T: Element> From<&'a mut Vec<T>> for Target<'a> {
    #[inline]
    fn from(data: &'a mut Vec<T>) -> Self {
        data.as_mut_slice().into()
    }
}
