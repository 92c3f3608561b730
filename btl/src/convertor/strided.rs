//! Strided layouts: a block of bytes, repeated at up to three levels.
//!
//! A layout is checked and simplified once, when it is made. Nothing that walks it can overflow.

use super::Stretch;

/// The most levels of repetition that a layout may have.
pub const MAX_LEVELS: usize = 3;

/// A layout as it crosses the wire: the block's bytes, and each level's count and stride in bytes.
pub type Description = [usize; 1 + 2 * MAX_LEVELS];

/// Why a layout was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LayoutError {
    /// There are more than [`MAX_LEVELS`] levels.
    #[error("a strided layout has at most {MAX_LEVELS} levels, not {0}")]
    TooDeep(usize),
    /// The layout spans more bytes than an address space holds.
    #[error("the layout's counts and strides overflow the address space")]
    Overflow,
    /// The layout reaches past the end of its buffer.
    #[error("the layout spans {extent} bytes, but the buffer holds {len}")]
    PastEnd {
        /// Bytes from the first block's start to the last one's end.
        extent: usize,
        /// Bytes in the buffer.
        len: usize,
    },
    /// A layout to be written has a stride that falls inside the blocks below it.
    #[error("the layout's blocks overlap or interleave, so it cannot be written to")]
    Overlap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Level {
    pub count: usize,
    pub stride: usize,
}

/// A section of an array: equal blocks at regular distances.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strided {
    pub(super) block: usize,
    /// Innermost first. Unused levels have a count of 1.
    pub(super) levels: [Level; MAX_LEVELS],
    len: usize,
    extent: usize,
}

impl Strided {
    /// Describes `block` elements of `T`, repeated by each `(count, stride)` of `levels`,
    /// innermost first. A stride runs from one start to the next, in elements.
    ///
    /// ```
    /// # use byway_btl::Strided;
    /// // One column of a matrix with 100 rows of 50.
    /// let column = Strided::of::<f64>(1, &[(100, 50)])?;
    /// assert_eq!(column.len(), 800);
    /// # Ok::<(), byway_btl::LayoutError>(())
    /// ```
    pub fn of<T>(block: usize, levels: &[(usize, usize)]) -> Result<Self, LayoutError> {
        if levels.len() > MAX_LEVELS {
            return Err(LayoutError::TooDeep(levels.len()));
        }
        if block == 0 || size_of::<T>() == 0 || levels.iter().any(|&(count, _)| count == 0) {
            return Ok(Self::contiguous(0));
        }
        Self::simplify(size_of::<T>(), block, levels)
            .filter(|layout| layout.len.max(layout.extent) <= isize::MAX as usize)
            .ok_or(LayoutError::Overflow)
    }

    /// One block of `len` bytes.
    #[inline]
    pub fn contiguous(len: usize) -> Self {
        Self { block: len, levels: [Level { count: 1, stride: 0 }; MAX_LEVELS], len, extent: len }
    }

    /// Folds each level into the one below where it merely continues it.
    fn simplify(element: usize, block: usize, levels: &[(usize, usize)]) -> Option<Self> {
        let mut layout = Self::contiguous(block.checked_mul(element)?);
        let mut depth = 0;
        for &(count, stride) in levels.iter().filter(|&&(count, _)| count > 1) {
            let stride = stride.checked_mul(element)?;
            layout.len = layout.len.checked_mul(count)?;
            layout.extent = layout.extent.checked_add(stride.checked_mul(count - 1)?)?;
            match layout.levels[..depth].last_mut() {
                None if stride == layout.block => layout.block = layout.len,
                Some(below) if below.stride.checked_mul(below.count) == Some(stride) => {
                    below.count *= count;
                }
                _ => {
                    layout.levels[depth] = Level { count, stride };
                    depth += 1;
                }
            }
        }
        Some(layout)
    }

    /// The bytes in all blocks together.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the layout holds no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes from the first block's start to the last one's end.
    pub fn extent(&self) -> usize {
        self.extent
    }

    /// The bytes in a block.
    pub fn block_len(&self) -> usize {
        self.block
    }

    /// The layout as it crosses the wire, which takes the same few words whatever its counts.
    pub fn describe(&self) -> Description {
        let [a, b, c] = self.levels;
        [self.block, a.count, a.stride, b.count, b.stride, c.count, c.stride]
    }

    /// The inverse of [`describe`](Self::describe). It checks the words, which may be a peer's.
    pub fn described(words: Description) -> Result<Self, LayoutError> {
        let [block, a, a_stride, b, b_stride, c, c_stride] = words;
        Self::of::<u8>(block, &[(a, a_stride), (b, b_stride), (c, c_stride)])
    }

    /// Whether every block starts and ends at a multiple of `size`, which is a power of two.
    pub fn is_aligned_to(&self, size: usize) -> bool {
        self.levels.iter().fold(self.block, |bits, level| bits | level.stride) & (size - 1) == 0
    }

    /// The regular run of blocks at packed byte `position`, with its start as an offset in memory.
    /// Unless `position` is below [`len`](Self::len), this may panic or give nonsense.
    #[inline]
    pub fn stretch(&self, position: usize) -> Stretch<usize> {
        let [inner, middle, outer] = self.levels;
        let ([i, j, k], within) = self.locate(position);
        let start = k * outer.stride + j * middle.stride + i * inner.stride + within;
        let count = if within > 0 { 1 } else { inner.count - i };
        Stretch { start, len: self.block - within, stride: inner.stride, count }
    }

    /// The index at each level of the block that holds a packed byte, and its place in that block.
    #[inline]
    fn locate(&self, position: usize) -> ([usize; MAX_LEVELS], usize) {
        let [inner, middle, _] = self.levels;
        let index = position / self.block;
        let row = index / inner.count;
        ([index % inner.count, row % middle.count, row / middle.count], position % self.block)
    }

    pub(super) fn is_contiguous(&self) -> bool {
        self.block == self.len
    }

    pub(super) fn check_fits(&self, len: usize) -> Result<(), LayoutError> {
        if self.extent > len {
            return Err(LayoutError::PastEnd { extent: self.extent, len });
        }
        Ok(())
    }

    /// Checks that no two blocks share a byte, so that the layout can be written to. Levels may come
    /// in any order, as in a transpose, but each must step over the finer ones.
    pub fn check_disjoint(&self) -> Result<(), LayoutError> {
        self.check_disjoint_when_repeated(1, 0)
    }

    /// The same, for `count` copies of the layout whose starts lie `stride` bytes apart.
    pub fn check_disjoint_when_repeated(
        &self,
        count: usize,
        stride: usize,
    ) -> Result<(), LayoutError> {
        let [a, b, c] = self.levels;
        let mut levels = [a, b, c, Level { count, stride }];
        levels.sort_unstable_by_key(|level| level.stride);
        let mut covered = self.block;
        for level in levels.iter().filter(|level| level.count > 1) {
            if level.stride < covered {
                return Err(LayoutError::Overlap);
            }
            covered = covered.saturating_add(level.stride.saturating_mul(level.count - 1));
        }
        Ok(())
    }

    /// Visits the packed bytes `start..start + len` as rows of equal blocks. `visit` gets a row's
    /// offset in memory, its offset from `start`, its block length and its block count.
    #[inline]
    pub(super) fn rows(
        &self,
        start: usize,
        len: usize,
        mut visit: impl FnMut(usize, usize, usize, usize),
    ) {
        let [inner, middle, outer] = self.levels;
        let ([mut i, mut j, mut k], mut within) = self.locate(start);
        let mut done = 0;
        while done < len {
            let left = len - done;
            let (block, count) = if within > 0 || left < self.block {
                (left.min(self.block - within), 1)
            } else if left >= self.block * (inner.count - i) {
                (self.block, inner.count - i)
            } else {
                (self.block, left / self.block)
            };
            let offset = k * outer.stride + j * middle.stride + i * inner.stride + within;
            visit(offset, done, block, count);
            done += block * count;
            within = 0;
            i += count;
            if i == inner.count {
                (i, j) = (0, j + 1);
                if j == middle.count {
                    (j, k) = (0, k + 1);
                }
            }
        }
    }
}
