//! Racy accesses on x86-64.

use std::arch::asm;
use std::arch::x86_64::__m128i;

use super::{Place, is, portable};

/// Runs `$instruction` with the type that a register of `T`'s size holds, if there is one.
macro_rules! by_size {
    ($instruction:ident) => {
        match size_of::<T>() {
            1 => $instruction!(u8, reg_byte, "mov", "{value}"),
            2 => $instruction!(u16, reg, "mov", "{value:x}"),
            // A float that went through an integer register would take twice as long to add to.
            4 if is::<T, [f32; 1]>() && AVX => $instruction!(f32, xmm_reg, "vmovss", "{value}"),
            8 if is::<T, [f64; 1]>() && AVX => $instruction!(f64, xmm_reg, "vmovsd", "{value}"),
            4 => $instruction!(u32, reg, "mov", "{value:e}"),
            8 => $instruction!(u64, reg, "mov", "{value}"),
            16 if AVX => $instruction!(__m128i, xmm_reg, "vmovdqu", "{value}"),
            16 => $instruction!(__m128i, xmm_reg, "movdqu", "{value}"),
            _ => {}
        }
    };
}

#[inline(always)]
pub unsafe fn load<T: Copy + 'static, const AVX: bool>(place: impl Place) -> T {
    let from = place.address();
    // SAFETY: each way reads exactly one `T`, for which the caller vouches.
    unsafe {
        macro_rules! load {
            ($type:ty, $class:ident, $name:literal, $value:literal) => {{
                let value: $type;
                match place.parts() {
                    (base, None) => asm!(
                        concat!($name, " ", $value, ", [{base}]"),
                        value = lateout($class) value,
                        base = in(reg) base,
                        options(nostack, readonly, preserves_flags),
                    ),
                    (base, Some(offset)) => asm!(
                        concat!($name, " ", $value, ", [{base} + {offset}]"),
                        value = lateout($class) value,
                        base = in(reg) base,
                        offset = in(reg) offset,
                        options(nostack, readonly, preserves_flags),
                    ),
                }
                return std::mem::transmute_copy(&value);
            }};
        }
        by_size!(load);
        if size_of::<T>() == 32 {
            return match AVX {
                true => std::mem::transmute_copy(&avx::load(from)),
                false => std::mem::transmute_copy(&[0, 16].map(|at| load_half(from.add(at)))),
            };
        }
        portable::load::<T, AVX>(from)
    }
}

#[inline(always)]
pub unsafe fn store<T: Copy + 'static, const AVX: bool>(place: impl Place, value: T) {
    let to = place.address();
    // SAFETY: each way writes exactly one `T`, for which the caller vouches.
    unsafe {
        macro_rules! store {
            ($type:ty, $class:ident, $name:literal, $value:literal) => {
                return match place.parts() {
                    (base, None) => asm!(
                        concat!($name, " [{base}], ", $value),
                        value = in($class) std::mem::transmute_copy::<T, $type>(&value),
                        base = in(reg) base,
                        options(nostack, preserves_flags),
                    ),
                    (base, Some(offset)) => asm!(
                        concat!($name, " [{base} + {offset}], ", $value),
                        value = in($class) std::mem::transmute_copy::<T, $type>(&value),
                        base = in(reg) base,
                        offset = in(reg) offset,
                        options(nostack, preserves_flags),
                    ),
                }
            };
        }
        by_size!(store);
        if size_of::<T>() == 32 && AVX {
            return avx::store(to, std::mem::transmute_copy(&value));
        } else if size_of::<T>() == 32 {
            let [low, high] = std::mem::transmute_copy(&value);
            store_half(to, low);
            return store_half(to.add(16), high);
        }
        portable::store::<T, AVX>(to, value);
    }
}

#[inline]
unsafe fn load_half(from: *const u8) -> __m128i {
    // SAFETY: passed on to the caller.
    unsafe { load::<_, false>(from) }
}

#[inline]
unsafe fn store_half(to: *mut u8, value: __m128i) {
    // SAFETY: passed on to the caller.
    unsafe { store::<_, false>(to, value) }
}

mod avx {
    use std::arch::asm;
    use std::arch::x86_64::__m256i;

    #[inline]
    #[target_feature(enable = "avx")]
    pub unsafe fn load(from: *const u8) -> __m256i {
        let value;
        // SAFETY: the caller vouches for the 32 bytes.
        unsafe {
            asm!("vmovdqu {}, [{}]", lateout(ymm_reg) value, in(reg) from, options(nostack, readonly, preserves_flags));
        }
        value
    }

    #[inline]
    #[target_feature(enable = "avx")]
    pub unsafe fn store(to: *mut u8, value: __m256i) {
        // SAFETY: the caller vouches for the 32 bytes.
        unsafe {
            asm!("vmovdqu [{}], {}", in(reg) to, in(ymm_reg) value, options(nostack, preserves_flags));
        }
    }
}
