//! The convertor presents memory of any layout as one run of bytes, from any offset.
//!
//! [`Convertor`] is the raw position in such a run, which the PML keeps while an operation is in
//! flight. [`Source`] and [`Target`] are its safe faces: they borrow the memory.

mod buffer;
pub mod gpu;
mod kernels;
mod long;
mod nested;
mod strided;
mod zip;

pub use buffer::{Element, Source, Target};
pub(crate) use kernels::{copy, prefetch};
pub use nested::Nested;
pub use strided::{Description, LayoutError, MAX_LEVELS, Strided};
pub use zip::{Blocks, Stretch};

use gpu::{After, CopyKind, GpuRef, Placed};
use kernels::Row;
use nested::Cycle;

use crate::{Error, spill};

#[derive(Clone, Copy, Debug)]
enum Shape {
    Contiguous,
    Strided(*const Strided),
    /// The base points at an array of `iovec`. Entry `index` begins at packed offset `start`;
    /// remembering it makes a step to a nearby offset cheap.
    Iovec {
        index: u32,
        start: usize,
    },
    /// The bytes are a GPU's, and the base means nothing.
    Gpu(*const Placed),
    Nested(*const Cycle),
}

/// A position in described memory, with no claim that the memory is still there.
///
/// It keeps a pointer to its *description*, which is a layout, a list of slices or a GPU buffer. Memory counts as
/// readable or writable only while that is alive too. [`Source`] and [`Target`] are the safe forms.
#[derive(Clone, Copy, Debug)]
pub struct Convertor {
    base: *mut u8,
    position: usize,
    end: usize,
    shape: Shape,
}

// SAFETY: a convertor only describes memory. Every access through it is `unsafe`, and the caller
// then answers for other threads.
unsafe impl Send for Convertor {}

impl Convertor {
    /// Describes no bytes.
    pub const EMPTY: Self = Self::contiguous(std::ptr::dangling_mut(), 0);

    /// Describes `len` bytes at `base`.
    #[inline]
    pub const fn contiguous(base: *mut u8, len: usize) -> Self {
        Self { base, position: 0, end: len, shape: Shape::Contiguous }
    }

    /// Describes the blocks of `layout` at `base`.
    #[inline]
    pub fn strided(base: *mut u8, layout: &Strided) -> Self {
        let shape = if layout.is_contiguous() { Shape::Contiguous } else { Shape::Strided(layout) };
        Self { base, position: 0, end: layout.len(), shape }
    }

    /// Describes `len` bytes of `layout` at `base`, as [`Nested::continued`] has them. Any clone of the layout serves
    /// as its description.
    #[inline]
    pub fn nested(base: *mut u8, layout: &Nested, len: usize) -> Self {
        let shape = layout.cycle.as_deref().map_or(Shape::Contiguous, |it| Shape::Nested(it));
        Self { base: base.wrapping_offset(layout.offset), position: 0, end: len, shape }
    }

    /// Describes the entries of `list`, one after another. The list is its description. Entries
    /// that are only sliced and zipped need not be real memory.
    ///
    /// # Panics
    /// If there are 2³² entries or more, or their lengths overflow.
    pub fn listed(list: &[libc::iovec]) -> Self {
        buffer::iovec(list.as_ptr(), list.iter().map(|entry| entry.iov_len))
            .expect("the caller has checked the lengths")
    }

    fn on_gpu(placed: *const Placed, len: usize) -> Self {
        Self { shape: Shape::Gpu(placed), ..Self::contiguous(std::ptr::dangling_mut(), len) }
    }

    /// Whether the bytes are a GPU's. The CPU cannot copy those, so whatever here copies them has the GPU do it,
    /// waits for that, and panics if the GPU fails. [`copy_in_order`](Self::copy_in_order) gives an error instead.
    #[inline(always)]
    pub fn is_on_gpu(&self) -> bool {
        matches!(self.shape, Shape::Gpu(_))
    }

    /// # Safety
    /// The description must be alive for `'a`.
    #[inline(always)]
    unsafe fn placed<'a>(&self) -> Option<&'a Placed> {
        let Shape::Gpu(placed) = self.shape else { return None };
        // SAFETY: passed on to the caller.
        Some(unsafe { &*placed })
    }

    /// The GPU that has the bytes, if one does.
    ///
    /// # Safety
    /// The description must still be alive.
    #[inline(always)]
    pub unsafe fn gpu(&self) -> Option<GpuRef> {
        // SAFETY: passed on to the caller.
        unsafe { self.placed() }.map(|it| it.gpu)
    }

    /// That GPU, and the work there that must be done before the bytes are touched.
    ///
    /// # Safety
    /// The description must still be alive.
    pub unsafe fn gpu_order(&self) -> Option<(GpuRef, After)> {
        // SAFETY: passed on to the caller.
        unsafe { self.placed() }.map(|it| (it.gpu, it.after))
    }

    /// The remaining bytes as plain addresses, which for a GPU's may be sliced and zipped but not copied.
    ///
    /// # Safety
    /// The description must still be alive.
    pub unsafe fn addresses(self) -> Self {
        // SAFETY: passed on to the caller.
        unsafe {
            self.placed().map_or(self, |it| it.addresses().slice(self.position, self.remaining()))
        }
    }

    /// Fills as many bytes as both sides have. If either is a GPU's, it waits for that GPU to copy them.
    ///
    /// # Safety
    /// This memory must be writable, and `from`'s readable.
    pub unsafe fn copy_now(mut self, mut from: Self) -> Result<(), Error> {
        let len = self.remaining().min(from.remaining());
        // SAFETY: passed on to the caller.
        unsafe {
            let (to, from) = (self.slice(0, len), from.slice(0, len));
            let (kind, gpu) = match (to.gpu(), from.gpu()) {
                _ if len == 0 => return Ok(()),
                (Some(gpu), Some(_)) => (CopyKind::Peer, gpu),
                (Some(gpu), None) => (CopyKind::Upload, gpu),
                (None, Some(gpu)) => (CopyKind::Download, gpu),
                (None, None) => {
                    to.copy_from(from);
                    return Ok(());
                }
            };
            gpu.copy(kind, to.addresses(), from.addresses())
        }
    }

    /// As [`copy_now`](Self::copy_now), once the work that either side is [ordered after](Self::gpu_order) is done.
    ///
    /// # Safety
    /// As for [`copy_now`](Self::copy_now).
    pub unsafe fn copy_in_order(self, from: Self) -> Result<(), Error> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.placed().into_iter().chain(from.placed()).try_for_each(Placed::synchronize)?;
            self.copy_now(from)
        }
    }

    /// What a plain copy does if either side is a GPU's.
    #[cold]
    unsafe fn copy_by_gpu(self, from: Self) {
        // SAFETY: passed on to the caller.
        unsafe { self.copy_in_order(from) }.expect("the GPU failed in a copy that cannot say so");
    }

    /// One range of memory that holds all the remaining bytes, and the length of its blocks. A list
    /// of slices has none, nor has a nested layout or a GPU buffer.
    ///
    /// # Safety
    /// The description must still be alive.
    pub unsafe fn span(&self) -> Option<(*mut [u8], usize)> {
        let (start, len, block) = match self.shape {
            Shape::Contiguous => (self.address()?, self.remaining(), self.remaining()),
            // SAFETY: the caller keeps the layout alive.
            Shape::Strided(layout) => unsafe { (self.base, (*layout).extent(), (*layout).block) },
            Shape::Iovec { .. } | Shape::Gpu(_) | Shape::Nested(_) => return None,
        };
        Some((std::ptr::slice_from_raw_parts_mut(start, len), block))
    }

    /// The bytes from the position to the end.
    #[inline]
    pub fn remaining(&self) -> usize {
        self.end - self.position
    }

    /// The address of the remaining bytes, if they lie side by side.
    #[inline]
    pub fn address(&self) -> Option<*mut u8> {
        matches!(self.shape, Shape::Contiguous).then(|| self.base.wrapping_add(self.position))
    }

    /// Moves past `len` bytes, or as many as remain.
    #[inline]
    pub fn skip(&mut self, len: usize) {
        self.position += len.min(self.remaining());
    }

    /// Whether the remaining bytes lie in blocks of at least `len` bytes, on average and but for the
    /// first and the last.
    ///
    /// # Safety
    /// The description must still be alive.
    pub(crate) unsafe fn has_blocks_of(mut self, len: usize) -> bool {
        if let Shape::Strided(layout) = self.shape {
            // SAFETY: the caller keeps the layout alive.
            return unsafe { (*layout).block } >= len;
        }
        if self.is_on_gpu() {
            return false;
        }
        for _ in 0..self.remaining() / len + 2 {
            if self.remaining() == 0 {
                break;
            }
            // SAFETY: bytes remain, and the caller keeps the list alive.
            let block = unsafe { self.stretch() };
            self.skip(block.len);
        }
        self.remaining() == 0
    }

    /// Describes `len` of the remaining bytes, from `offset`, or as many of those as exist.
    ///
    /// # Safety
    /// The description (a layout or a list of slices) must still be alive.
    #[inline]
    pub unsafe fn slice(&mut self, offset: usize, len: usize) -> Self {
        let position = self.position + offset.min(self.remaining());
        let end = position + len.min(self.end - position);
        if position < end {
            // SAFETY: the caller keeps the list alive, and `position` lies within it.
            unsafe { self.find_entry(position) };
        }
        Self { position, end, ..*self }
    }

    /// Copies the next `len` bytes out to `to`, and moves past them.
    ///
    /// # Safety
    /// `len` must not exceed [`remaining`](Self::remaining). The described memory must be
    /// readable, and `to` must be `len` writable bytes.
    #[inline(always)]
    pub unsafe fn pack(&mut self, to: *mut u8, len: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.address() {
                Some(from) => copy(from, to, len),
                None => self.shape = spill(*self).copy_scattered::<true>(to, len),
            }
        }
        self.position += len;
    }

    /// Fills the next bytes from `from`, as far as both go, and moves past them.
    ///
    /// # Safety
    /// The described memory must be writable.
    #[inline(always)]
    pub unsafe fn unpack(&mut self, from: &[u8]) {
        // SAFETY: passed on to the caller; the length fits both sides.
        unsafe { self.unpack_raw(from.as_ptr(), from.len().min(self.remaining())) }
    }

    /// As [`unpack`](Self::unpack), if the memory is one block of the host's with room for all of `from`. It stays
    /// where it is, and says whether it has copied.
    ///
    /// # Safety
    /// The described memory must be writable.
    #[inline(always)]
    pub unsafe fn overwrite(&self, from: &[u8]) -> bool {
        let Some(to) = self.address().filter(|_| from.len() <= self.remaining()) else {
            return false;
        };
        // SAFETY: passed on to the caller; the length fits both sides.
        unsafe { copy(from.as_ptr(), to, from.len()) };
        true
    }

    /// Fills all the remaining bytes from `from`, and moves past them. Unlike `unpack`, it makes no
    /// reference to what it reads, so others may be writing that.
    ///
    /// # Safety
    /// As for [`unpack`](Self::unpack), and `from` must be that many readable bytes.
    #[inline(always)]
    pub unsafe fn fill(&mut self, from: *const u8) {
        // SAFETY: passed on to the caller.
        unsafe { self.unpack_raw(from, self.remaining()) }
    }

    #[inline(always)]
    unsafe fn unpack_raw(&mut self, from: *const u8, len: usize) {
        // SAFETY: the caller vouches for `len` bytes on both sides; `from` is only read.
        unsafe {
            match self.address() {
                Some(to) => copy(from, to, len),
                None => self.shape = spill(*self).copy_scattered::<false>(from.cast_mut(), len),
            }
        }
        self.position += len;
    }

    /// Takes `self` by value so that the contiguous path can keep a convertor in registers.
    #[inline(never)]
    unsafe fn copy_scattered<const PACK: bool>(mut self, packed: *mut u8, len: usize) -> Shape {
        if let Shape::Strided(layout) = self.shape {
            // SAFETY: the layout outlives the convertor's use, and every row that it yields lies
            // within the memory that it was checked against.
            unsafe {
                let stride = (*layout).levels[0].stride;
                (*layout).rows(self.position, len, |offset, done, block, count| {
                    let (spread, packed) = (self.base.add(offset), packed.add(done));
                    Row { spread, packed, stride, block, count }.copy::<PACK>();
                });
            }
            return self.shape;
        }
        if let Shape::Nested(cycle) = self.shape {
            // SAFETY: the layout outlives the convertor's use, and the caller vouches for the memory.
            unsafe { (*cycle).copy::<PACK>(self.base, self.position, packed, len) };
            return self.shape;
        }
        if self.is_on_gpu() {
            let packed = Self::contiguous(packed, len);
            // SAFETY: passed on to the caller.
            unsafe { if PACK { packed.copy_by_gpu(self) } else { self.copy_by_gpu(packed) } };
            return self.shape;
        }
        let mut done = 0;
        while done < len {
            // SAFETY: the offset is below `end`, and the piece lies within one entry.
            unsafe {
                let Some((entry, available)) = self.find_entry(self.position + done) else { break };
                let piece = available.min(len - done);
                let (from, to) =
                    if PACK { (entry, packed.add(done)) } else { (packed.add(done), entry) };
                copy(from, to, piece);
                done += piece;
            }
        }
        self.shape
    }

    /// For an iovec, the address of packed byte `offset` and the bytes from there to its entry's
    /// end. `offset` must be below `end`, which keeps the walk inside the list.
    #[inline]
    unsafe fn find_entry(&mut self, offset: usize) -> Option<(*mut u8, usize)> {
        let Shape::Iovec { index, start } = &mut self.shape else { return None };
        // SAFETY: the entries' lengths sum to at least `end`, so `index` stays in the list.
        let entry = |index: u32| unsafe { *self.base.cast::<libc::iovec>().add(index as usize) };
        while offset < *start {
            *index -= 1;
            *start -= entry(*index).iov_len;
        }
        while offset - *start >= entry(*index).iov_len {
            *start += entry(*index).iov_len;
            *index += 1;
        }
        let (found, within) = (entry(*index), offset - *start);
        Some((found.iov_base.cast::<u8>().wrapping_add(within), found.iov_len - within))
    }
}
