//! Walking two layouts side by side, with no packed copy between them.

use byway_process::racy::{load, store};

use super::kernels::{copy, copy_fixed};
use super::{Convertor, Shape};

/// Equal blocks at a fixed distance, in each of two layouts.
#[derive(Clone, Copy, Debug)]
pub struct Blocks {
    /// The first block to read.
    pub from: *const u8,
    /// The first block to write.
    pub to: *mut u8,
    /// The distance between blocks to read.
    pub from_stride: usize,
    /// The distance between blocks to write.
    pub to_stride: usize,
    /// The bytes in each.
    pub len: usize,
    /// How many there are.
    pub count: usize,
}

impl Blocks {
    /// Calls `visit` with each block to read, and the block to write that goes with it.
    #[inline(always)]
    pub fn for_each(self, mut visit: impl FnMut(*const u8, *mut u8)) {
        for index in 0..self.count {
            let from = self.from.wrapping_add(index * self.from_stride);
            visit(from, self.to.wrapping_add(index * self.to_stride));
        }
    }

    /// As [`for_each`](Self::for_each), with each block as a base and an offset. It is unrolled by
    /// hand, since the compiler leaves a loop of racy accesses as it is.
    #[inline(always)]
    pub fn for_each_short(mut self, mut visit: impl FnMut((*const u8, usize), (*mut u8, usize))) {
        let Self { from_stride, to_stride, .. } = self;
        let offset = usize::wrapping_mul;
        for _ in 0..self.count / 4 {
            for n in 0..4 {
                visit((self.from, offset(n, from_stride)), (self.to, offset(n, to_stride)));
            }
            self.from = self.from.wrapping_add(offset(4, from_stride));
            self.to = self.to.wrapping_add(offset(4, to_stride));
        }
        for n in 0..self.count % 4 {
            visit((self.from, n * from_stride), (self.to, n * to_stride));
        }
    }

    pub(super) unsafe fn copy(self) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2, and the caller vouches for the memory.
            return unsafe { self.copy_avx2() };
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { self.copy_portable::<false>() }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_avx2(self) {
        // SAFETY: passed on to the caller.
        unsafe { self.copy_portable::<true>() }
    }

    #[inline(always)]
    unsafe fn copy_portable<const AVX: bool>(self) {
        // SAFETY: the caller vouches for the blocks, and each arm moves one block's length.
        unsafe {
            match self.len {
                4 => self.for_each_short(
                    #[inline(always)]
                    |from, to| store::<u32, AVX>(to, load::<_, AVX>(from)),
                ),
                8 => self.for_each_short(
                    #[inline(always)]
                    |from, to| store::<u64, AVX>(to, load::<_, AVX>(from)),
                ),
                16 => self.for_each_short(
                    #[inline(always)]
                    |from, to| store::<[u64; 2], AVX>(to, load::<_, AVX>(from)),
                ),
                32 => self.for_each(
                    #[inline(always)]
                    |from, to| copy_fixed::<[u64; 4], 1, AVX>(from, to),
                ),
                64 => self.for_each(
                    #[inline(always)]
                    |from, to| copy_fixed::<[u64; 4], 2, AVX>(from, to),
                ),
                len => self.for_each(|from, to| copy(from, to, len)),
            }
        }
    }
}

/// Equal blocks at a fixed distance, from some position in one layout.
#[derive(Clone, Copy, Debug)]
pub struct Stretch<At> {
    /// Where the first starts.
    pub start: At,
    /// The bytes in each.
    pub len: usize,
    pub(super) stride: usize,
    pub(super) count: usize,
}

impl<At> Stretch<At> {
    /// The count and stride of blocks of `len` bytes, which is no more than this one's.
    fn cut(&self, len: usize) -> (usize, usize) {
        if len == self.len { (self.count, self.stride) } else { (self.len / len, len) }
    }
}

impl Convertor {
    /// The regular run of blocks at the position, within the end.
    ///
    /// # Safety
    /// Some bytes must remain, and the description must be alive. A GPU's must be given as [addresses](Self::addresses).
    #[inline]
    pub unsafe fn stretch(&mut self) -> Stretch<*mut u8> {
        let left = self.remaining();
        if let Shape::Strided(layout) = self.shape {
            // SAFETY: the caller keeps the layout alive.
            let Stretch { start, len, stride, count } = unsafe { (*layout).stretch(self.position) };
            let (start, len) = (self.base.wrapping_add(start), len.min(left));
            return Stretch { start, len, stride, count: count.min(left / len) };
        }
        if let Shape::Nested(cycle) = self.shape {
            // SAFETY: the caller keeps the layout alive.
            let Stretch { start, len, stride, count } =
                unsafe { (*cycle).stretch(self.position, left) };
            return Stretch { start: self.base.wrapping_offset(start), len, stride, count };
        }
        // SAFETY: the caller keeps the list alive, and the position is before the end.
        let entry = unsafe { self.find_entry(self.position) };
        let (start, len) = entry.unwrap_or((self.base.wrapping_add(self.position), left));
        Stretch { start, len: len.min(left), stride: 0, count: 1 }
    }

    /// Shows `visit` the blocks that pair each byte of `from` with its place here.
    ///
    /// # Safety
    /// Both descriptions must be alive. A GPU's bytes must be given as [addresses](Self::addresses).
    #[inline]
    pub unsafe fn zip(mut self, mut from: Self, mut visit: impl FnMut(Blocks)) {
        while self.remaining().min(from.remaining()) > 0 {
            // SAFETY: bytes remain on both sides.
            let (written, read) = unsafe { (self.stretch(), from.stretch()) };
            let len = written.len.min(read.len);
            let ((to_count, to_stride), (from_count, from_stride)) =
                (written.cut(len), read.cut(len));
            let count = to_count.min(from_count);
            visit(Blocks {
                from: read.start,
                to: written.start,
                from_stride,
                to_stride,
                len,
                count,
            });
            self.position += len * count;
            from.position += len * count;
        }
    }

    /// Fills the remaining bytes from `from`.
    ///
    /// # Safety
    /// As many bytes must remain in both. This memory must be writable, and `from`'s readable.
    #[inline(always)]
    pub unsafe fn copy_from(mut self, mut from: Self) {
        // SAFETY: passed on to the caller.
        unsafe {
            match (self.address(), from.address()) {
                (Some(to), _) => from.pack(to, from.remaining()),
                (None, Some(from)) => self.fill(from),
                _ if self.is_on_gpu() || from.is_on_gpu() => self.copy_by_gpu(from),
                (None, None) => self.zip(from, |blocks| blocks.copy()),
            }
        }
    }
}
