//! CRC-32 of a few words that are still in registers, and then of some bytes.
//!
//! The CRC is the remainder of a polynomial, so each word adds its own share: the word, times the
//! power of `x` that its distance from the end stands for. One carry-less multiplication gives a
//! share, and none waits for another. That beats a library's loop on a short packet, where setting
//! up is most of the work.

use crc32fast::Hasher;

use crate::keys::Source;

/// The CRC of `head`, in little-endian order, and then of `bytes`, whose length four divides. The
/// register starts as zero and not as ones, so leading zeros count for nothing.
#[inline(always)]
pub fn of<const N: usize>(head: [u64; N], bytes: &[u8]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("pclmulqdq") {
        let (near, far) =
            if bytes.len() <= x86::SHORT { (bytes, &[][..]) } else { (&[][..], bytes) };
        // SAFETY: the CPU has the instruction.
        let crc = unsafe { x86::short(&head, near) };
        return if far.is_empty() { crc } else { extend(crc, far) };
    }
    extend(extend(!0, head.map(u64::to_le_bytes).as_flattened()), bytes)
}

/// It does not pay to [`copy`] less.
pub const SHORTEST_COPY: usize = 256;

/// Fills `to` from `from` and [extends](extend) `crc` by that in the same pass, which hides the copy
/// behind the multiplications. `None` if it does neither, because two passes would be as fast.
#[inline]
pub fn copy(crc: impl FnOnce() -> u32, from: Source<'_>, to: &mut [u8]) -> Option<u32> {
    #[cfg(target_arch = "x86_64")]
    if let (blocks @ [_, ..], []) = to.as_chunks_mut()
        && from.bytes().len() == size_of_val(blocks)
        && is_x86_feature_detected!("vpclmulqdq")
        && is_x86_feature_detected!("avx2")
        // There the library's loop is twice as wide as this one.
        && !is_x86_feature_detected!("avx512f")
    {
        // SAFETY: the CPU has the instructions, and a source of this length may be read.
        return Some(unsafe { x86::copy(crc(), from.bytes().as_ptr().cast(), blocks) });
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (crc, from, to);
    None
}

/// The CRC of some bytes whose CRC was `crc`, with these after them.
fn extend(crc: u32, bytes: &[u8]) -> u32 {
    let mut hasher = Hasher::new_with_initial(crc);
    hasher.update(bytes);
    hasher.finalize()
}

/// Polynomials are reflected here, as on the wire: the lowest bit is the highest power.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use byway_process::racy;

    /// The most bytes, and the most words before them.
    pub const SHORT: usize = 256;
    const HEAD: usize = 8;

    /// The generator without its `x³²`, then with it, and `x⁹⁵` divided by it.
    const TAPS: u32 = 0xedb8_8320;
    const GENERATOR: u64 = (TAPS as u64) << 1 | 1;
    const RECIPROCAL: u64 = 0xb4e5_b025_f701_1641;

    /// The remainder of `x` to this power.
    const fn power(mut exponent: usize) -> u64 {
        let mut remainder = 1 << 31;
        while exponent > 0 {
            remainder = (remainder >> 1) ^ ((remainder & 1) * TAPS);
            exponent -= 1;
        }
        remainder as u64
    }

    /// What to multiply a word by, for each count of four bytes after it. A CRC has a further
    /// factor of `x³²`, and a product of reflected numbers brings one `x` of that.
    static WEIGHTS: [u64; SHORT / 4 + 2 * HEAD] = {
        let (mut weights, mut index) = ([0; _], 0);
        while index < SHORT / 4 + 2 * HEAD {
            weights[index] = power(32 * index + 31);
            index += 1;
        }
        weights
    };

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    fn times(a: __m128i, b: u64) -> __m128i {
        _mm_clmulepi64_si128::<0>(a, _mm_cvtsi64_si128(b.cast_signed()))
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    pub fn short<const N: usize>(head: &[u64; N], bytes: &[u8]) -> u32 {
        let share = |word: u64, weight| times(_mm_cvtsi64_si128(word.cast_signed()), weight);
        let (before, weights) = (&WEIGHTS[bytes.len() / 4..][..2 * N], &WEIGHTS[..bytes.len() / 4]);
        let mut sum = _mm_setzero_si128();
        for (&word, weights) in head.iter().rev().zip(before.as_chunks::<2>().0) {
            sum = _mm_xor_si128(sum, share(word, weights[0]));
        }
        let ((odd, words), (weights, last)) = (bytes.as_rchunks(), weights.as_chunks::<2>());
        for (&word, weights) in words.iter().rev().zip(weights) {
            sum = _mm_xor_si128(sum, share(u64::from_le_bytes(word), weights[0]));
        }
        if let (Some(&half), &[weight]) = (odd.first_chunk(), last) {
            sum = _mm_xor_si128(sum, share(u64::from(u32::from_le_bytes(half)) << 32, weight));
        }
        // The sum has 96 bits. Barrett's reduction finds the quotient, and takes its multiple off.
        let remainder = _mm_xor_si128(sum, times(times(sum, RECIPROCAL), GENERATOR));
        !_mm_cvtsi128_si32(_mm_srli_si128::<8>(remainder)).cast_unsigned()
    }

    const BLOCK: usize = 128;

    /// Keeps a block that has the same remainder as all that it has read. Each step multiplies that
    /// on by a block's length, and adds the next.
    ///
    /// # Safety
    /// `from` must be readable for the length of `to`, which is not empty.
    #[target_feature(enable = "avx2,vpclmulqdq")]
    pub unsafe fn copy(crc: u32, mut from: *const u8, to: &mut [[u8; BLOCK]]) -> u32 {
        // As 128 bits, a product of 96 has a further factor of `x³³`.
        let [low, high] =
            const { [power(8 * BLOCK + 64 - 33) as i64, power(8 * BLOCK - 33) as i64] };
        let weights = _mm256_set_epi64x(high, low, high, low);
        let mut sums = [_mm256_setzero_si256(); 4];
        let mut carried = sums;
        carried[0] = _mm256_set_epi64x(0, 0, 0, (!crc).into());
        for block in to {
            for (index, room) in block.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                // SAFETY: the caller vouches for the source, and the room has the vector's size.
                let vector = unsafe {
                    let vector = racy::load::<__m256i, true>(from);
                    _mm256_storeu_si256(room.as_mut_ptr().cast(), vector);
                    from = from.add(room.len());
                    vector
                };
                sums[index] = _mm256_xor_si256(vector, carried[index]);
                carried[index] = _mm256_xor_si256(
                    _mm256_clmulepi64_epi128::<0x00>(sums[index], weights),
                    _mm256_clmulepi64_epi128::<0x11>(sums[index], weights),
                );
            }
        }
        // SAFETY: any bytes are an array of bytes.
        short(&[], &unsafe { std::mem::transmute::<[__m256i; 4], [u8; BLOCK]>(sums) })
    }
}

#[test]
fn every_length_has_the_crc_that_the_library_gives() {
    let mut bytes = [0; 4200];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    // Four bytes of ones at the start do what starting the register as ones does.
    let head = [0x1234_5678_ffff_ffff, 2, 3, 4, 5, 6, 7, u64::MAX];
    let mut plain = head.map(u64::to_le_bytes).concat();
    plain[..4].fill(0);
    for len in (0..=bytes.len()).step_by(4) {
        let expected = crc32fast::hash(&[&plain, &bytes[..len]].concat());
        assert_eq!(of(head, &bytes[..len]), expected, "{len} bytes");
        let mut copied = vec![0; len];
        if let Some(crc) = copy(|| of(head, &[]), Source::from(&bytes[..len]), &mut copied) {
            assert_eq!((crc, &copied[..]), (expected, &bytes[..len]), "{len} bytes");
        }
    }
}
