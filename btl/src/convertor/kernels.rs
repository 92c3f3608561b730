//! The copy loops under the convertor.
//!
//! Small blocks move several to a vector, so that the packed side, which is usually memory that
//! another core or a NIC owns, sees few and wide accesses. On x86 the same source is compiled
//! for AVX2 and for the baseline, and the CPU picks between them. On Arm the baseline has NEON. Either
//! side may be a window, so every access is [`racy`].

use byway_process::racy::{self, load, store};

use super::long;

/// Copies `len` bytes, with no call for the short lengths that decide latency. The two sides
/// may overlap, as when a window is put to itself.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: every arm touches exactly the `len` bytes that the caller vouches for.
    unsafe {
        match len {
            8..=16 => {
                let head = load::<u64, false>(from);
                // The two words may overlap each other.
                if len > 8 {
                    store::<_, false>(to.add(len - 8), load::<u64, false>(from.add(len - 8)));
                }
                store::<_, false>(to, head);
            }
            0 => {}
            1..long::SHORTEST => racy::copy(from, to, len),
            _ => long::copy(from, to, len),
        }
    }
}

/// Copies `N` values of type `T`, reading them all first.
///
/// # Safety
/// As for [`load`] and [`store`].
#[inline(always)]
pub unsafe fn copy_fixed<T: Copy + 'static, const N: usize, const AVX: bool>(
    from: *const u8,
    to: *mut u8,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        let mut values = [load::<T, AVX>(from); N];
        for (index, value) in values.iter_mut().enumerate().skip(1) {
            *value = load::<T, AVX>(from.add(index * size_of::<T>()));
        }
        for (index, value) in values.into_iter().enumerate() {
            store::<T, AVX>(to.add(index * size_of::<T>()), value);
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
    // SAFETY: a prefetch accesses nothing, and never faults.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        if WRITE {
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags));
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
        unsafe { self.copy_portable::<PACK, false>() }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_avx2<const PACK: bool>(self) {
        // SAFETY: as for `copy`.
        unsafe { self.copy_portable::<PACK, true>() }
    }

    #[inline(always)]
    unsafe fn copy_portable<const PACK: bool, const AVX: bool>(self) {
        // SAFETY: as for `copy`; each arm moves as much as the block has.
        unsafe {
            match self.block {
                1 => self.in_groups::<PACK, AVX, u8, 8>(),
                2 => self.in_groups::<PACK, AVX, u16, 8>(),
                4 => self.in_groups::<PACK, AVX, u32, 8>(),
                8 => self.in_groups::<PACK, AVX, u64, 4>(),
                16 => self.in_groups::<PACK, AVX, [u64; 2], 2>(),
                32 => self.one_by_one::<PACK>(
                    0,
                    32,
                    #[inline(always)]
                    |from, to| copy_fixed::<[u64; 4], 1, AVX>(from, to),
                ),
                64 => self.one_by_one::<PACK>(
                    0,
                    64,
                    #[inline(always)]
                    |from, to| copy_fixed::<[u64; 4], 2, AVX>(from, to),
                ),
                block => self.one_by_one::<PACK>(
                    0,
                    block,
                    #[inline(always)]
                    |from, to| copy(from, to, block),
                ),
            }
        }
    }

    /// Moves `N` blocks of type `T` for each access to the packed side.
    #[inline(always)]
    unsafe fn in_groups<
        const PACK: bool,
        const AVX: bool,
        T: Copy + Default + 'static,
        const N: usize,
    >(
        self,
    ) {
        let groups = self.count / N;
        // SAFETY: every index is below `count`, and the accesses need no alignment.
        unsafe {
            for group in 0..groups {
                let packed = self.packed.add(group * size_of::<[T; N]>());
                let first = self.spread.add(group * N * self.stride);
                let block = |i: usize| (first, i * self.stride);
                if PACK {
                    let mut values = [T::default(); N];
                    for (i, value) in values.iter_mut().enumerate() {
                        *value = load::<T, AVX>(block(i));
                    }
                    store::<_, AVX>(packed, values);
                } else {
                    for (i, value) in load::<[T; N], AVX>(packed).into_iter().enumerate() {
                        store::<_, AVX>(block(i), value);
                    }
                }
            }
            self.one_by_one::<PACK>(
                groups * N,
                size_of::<T>(),
                #[inline(always)]
                |from, to| copy_fixed::<T, 1, AVX>(from, to),
            );
        }
    }

    #[inline(always)]
    unsafe fn one_by_one<const PACK: bool>(
        self,
        first: usize,
        block: usize,
        copy: impl Fn(*const u8, *mut u8),
    ) {
        for i in first..self.count {
            // SAFETY: `i` is below `count`, and `block` is the row's block length.
            let (spread, packed) =
                unsafe { (self.spread.add(i * self.stride), self.packed.add(i * block)) };
            let (from, to) = if PACK { (spread, packed) } else { (packed, spread) };
            let (from_step, to_step) =
                if PACK { (self.stride, block) } else { (block, self.stride) };
            prefetch::<false>(from.wrapping_add(AHEAD.wrapping_mul(from_step)));
            prefetch::<true>(to.wrapping_add(AHEAD.wrapping_mul(to_step)));
            copy(from, to);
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
            for kernel in [Row::copy::<true>, Row::copy_portable::<true, false>] {
                let mut packed = vec![0; block * count];
                let (spread, to) = (spread.as_mut_ptr(), packed.as_mut_ptr());
                // SAFETY: both vectors hold `count` blocks.
                unsafe { kernel(Row { spread, packed: to, stride, block, count }) };
                assert_eq!(packed, expected, "blocks of {block}");
            }
        }
    }
}
