//! Copies of a few kilobytes and more, for which the C library on x86 uses `rep movsb`.
//!
//! On AMD's cores before Zen 5 a loop of vectors is a fifth faster than that. It is twelve times
//! faster when the destination lies a few bytes further into its page than the source, as a large
//! `Vec` does against a ring or a window. Arm has no such instruction to avoid, and its C library
//! already copies in vectors.

/// Where glibc turns to `rep movsb`.
pub const SHORTEST: usize = 2 << 10;

/// Copies at least [`SHORTEST`] bytes.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(never)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if vectors::are_faster(from, to, len) {
        // SAFETY: the CPU has AVX2, the sides lie apart, and the caller vouches for them.
        return unsafe { vectors::copy(from, to, len) };
    }
    // SAFETY: passed on to the caller.
    unsafe { byway_process::racy::copy(from, to, len) }
}

#[cfg(target_arch = "x86_64")]
mod vectors {
    use std::arch::x86_64::{__cpuid, __m256i};
    use std::sync::LazyLock;

    use crate::convertor::kernels::copy_fixed;

    /// Past this the C library has better ways, which spare the caches.
    const LONGEST: usize = 512 << 10;
    const ZEN_5: u32 = 0x1a;

    type Step = [__m256i; 4];

    /// The CPU's family, if it is one of AMD's that has AVX2.
    static FAMILY: LazyLock<Option<u32>> = LazyLock::new(|| {
        let (is_amd, signature) = (__cpuid(0).ebx.to_le_bytes() == *b"Auth", __cpuid(1).eax);
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        (is_amd && is_x86_feature_detected!("avx2")).then_some(family)
    });

    #[inline]
    pub fn are_faster(from: *const u8, to: *mut u8, len: usize) -> bool {
        let is_shadowed = (1..64).contains(&(to.addr().wrapping_sub(from.addr()) % 4096));
        len <= LONGEST
            && from.addr().abs_diff(to.addr()) >= len
            && FAMILY.is_some_and(|family| family < ZEN_5 || is_shadowed)
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`], and there must be at least one [`Step`].
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
        let last = len - size_of::<Step>();
        // SAFETY: no step starts past `last`, and none needs alignment.
        let step = |at: usize| unsafe { copy_fixed::<__m256i, 4, true>(from.add(at), to.add(at)) };
        let mut at = to.addr().wrapping_neg() % 64;
        if at > 0 {
            step(0);
        }
        while at < last {
            step(at);
            at += size_of::<Step>();
        }
        step(last);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_copy_is_exact_at_any_alignment_and_overlap() {
        let original: Vec<u8> = (0..20_000).map(|i| (i % 251) as u8).collect();
        for len in [SHORTEST, SHORTEST + 1, 4096, 5000] {
            for (from, to) in (0..70).flat_map(|at| [(3, 8192 + at), (at, 35), (9000 + at, 64)]) {
                let (mut actual, mut expected) = (original.clone(), original.clone());
                expected.copy_within(from..from + len, to);
                let base = actual.as_mut_ptr();
                // SAFETY: both ranges lie within the vector.
                unsafe { copy(base.add(from), base.add(to), len) };
                assert!(actual == expected, "{len} bytes from {from} to {to}");
            }
        }
    }
}
