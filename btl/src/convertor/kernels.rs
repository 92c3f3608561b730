//! The copy loops under the convertor.
//!
//! Small blocks move several to a vector, so that the packed side, which is usually memory that
//! another core or a NIC owns, sees few and wide accesses. The same source is compiled for AVX2
//! and for the baseline, and the CPU picks between them.

use super::long;

/// Copies `len` bytes, with no call for the short lengths that decide latency. The two sides
/// may overlap, as when a window is put to itself.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Covers `N..=2 * N` bytes with two moves that may overlap each other.
    #[inline(always)]
    unsafe fn both_ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: `len >= N`, so both moves lie within the caller's ranges.
        unsafe {
            let head = from.cast::<[u8; N]>().read();
            let tail = from.add(len - N).cast::<[u8; N]>().read();
            to.cast::<[u8; N]>().write(head);
            to.add(len - N).cast::<[u8; N]>().write(tail);
        }
    }
    // SAFETY: every arm touches exactly the `len` bytes that the caller vouches for.
    unsafe {
        match len {
            8..=16 => both_ends::<8>(from, to, len),
            0 => {}
            1..long::SHORTEST => std::ptr::copy(from, to, len),
            _ => long::copy(from, to, len),
        }
    }
}

/// Asks for a cache line that is about to be read, or written if `WRITE`.
#[inline(always)]
pub fn prefetch<const WRITE: bool>(_address: *const u8) {
    // SAFETY: a prefetch accesses nothing, and every x86-64 CPU at least ignores these.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        if WRITE {
            std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prefetcht0 [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        }
    }
}

/// How many blocks before its turn a block is prefetched. The hardware's own prefetcher stops at
/// each page, and does not take lines from another core for writing.
const AHEAD: usize = 16;

/// Equal blocks at a fixed distance, and the packed bytes that mirror them.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub spread: *mut u8,
    pub packed: *mut u8,
    pub stride: usize,
    pub block: usize,
    pub count: usize,
}

impl Row {
    /// Copies the blocks to the packed bytes if `PACK`, and the other way if not.
    ///
    /// # Safety
    /// The side that is read must be readable, and the other writable.
    #[inline]
    pub(super) unsafe fn copy<const PACK: bool>(self) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the CPU has AVX2, and the caller vouches for the memory.
            return unsafe { self.copy_avx2::<PACK>() };
        }
        // SAFETY: the caller vouches for the memory.
        unsafe { self.copy_portable::<PACK>() }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_avx2<const PACK: bool>(self) {
        // SAFETY: as for `copy`.
        unsafe { self.copy_portable::<PACK>() }
    }

    #[inline(always)]
    unsafe fn copy_portable<const PACK: bool>(self) {
        // SAFETY: as for `copy`; each arm's type is as long as the block.
        unsafe {
            match self.block {
                1 => self.in_groups::<PACK, u8, 8>(),
                2 => self.in_groups::<PACK, u16, 8>(),
                4 => self.in_groups::<PACK, u32, 8>(),
                8 => self.in_groups::<PACK, u64, 4>(),
                16 => self.in_groups::<PACK, [u64; 2], 2>(),
                32 => self.one_by_one::<PACK>(0, 32),
                64 => self.one_by_one::<PACK>(0, 64),
                block => self.one_by_one::<PACK>(0, block),
            }
        }
    }

    /// Moves `N` blocks of type `T` for each access to the packed side.
    #[inline(always)]
    unsafe fn in_groups<const PACK: bool, T: Copy, const N: usize>(self) {
        let groups = self.count / N;
        // SAFETY: every index is below `count`, and the accesses need no alignment.
        unsafe {
            for group in 0..groups {
                let packed = self.packed.cast::<[T; N]>().add(group);
                let block = |i: usize| self.spread.add((group * N + i) * self.stride).cast::<T>();
                if PACK {
                    packed.write_unaligned(std::array::from_fn(|i| block(i).read_unaligned()));
                } else {
                    for (i, value) in packed.read_unaligned().into_iter().enumerate() {
                        block(i).write_unaligned(value);
                    }
                }
            }
            self.one_by_one::<PACK>(groups * N, size_of::<T>());
        }
    }

    #[inline(always)]
    unsafe fn one_by_one<const PACK: bool>(self, first: usize, block: usize) {
        for i in first..self.count {
            // SAFETY: `i` is below `count`, and `block` is the row's block length.
            unsafe {
                let spread = self.spread.add(i * self.stride);
                let packed = self.packed.add(i * block);
                let (from, to) = if PACK { (spread, packed) } else { (packed, spread) };
                let (from_step, to_step) =
                    if PACK { (self.stride, block) } else { (block, self.stride) };
                prefetch::<false>(from.wrapping_add(AHEAD.wrapping_mul(from_step)));
                prefetch::<true>(to.wrapping_add(AHEAD.wrapping_mul(to_step)));
                copy(from, to, block);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Row;

    #[test]
    fn the_portable_kernels_match_the_chosen_ones() {
        for block in [1, 2, 3, 4, 8, 16, 24, 32, 64] {
            let (stride, count) = (block + 5, 21);
            let mut spread: Vec<u8> = (0..stride * count).map(|i| (i % 251) as u8).collect();
            let expected: Vec<u8> =
                spread.chunks(stride).flat_map(|chunk| chunk[..block].to_vec()).collect();
            for kernel in [Row::copy::<true>, Row::copy_portable::<true>] {
                let mut packed = vec![0; block * count];
                let (spread, to) = (spread.as_mut_ptr(), packed.as_mut_ptr());
                // SAFETY: both vectors hold `count` blocks.
                unsafe { kernel(Row { spread, packed: to, stride, block, count }) };
                assert_eq!(packed, expected, "blocks of {block}");
            }
        }
    }
}
