//! Racy accesses on 64-bit Arm. Every such CPU has NEON, and allows any alignment in ordinary memory.

use std::arch::aarch64::uint8x16_t;
use std::arch::asm;
use std::mem::transmute_copy;

use super::{Place, is, portable};

/// What `ldp` and `stp` move.
type Pair = [uint8x16_t; 2];

/// Runs `$instruction` with the type that a register of `T`'s size holds, if there is one.
macro_rules! by_size {
    ($instruction:ident) => {
        match size_of::<T>() {
            1 => $instruction!(u8, reg, "b {value:w}"),
            2 => $instruction!(u16, reg, "h {value:w}"),
            // A float that went through an integer register would take longer to add to.
            4 if is::<T, [f32; 1]>() => $instruction!(f32, vreg, " {value:s}"),
            8 if is::<T, [f64; 1]>() => $instruction!(f64, vreg, " {value:d}"),
            4 => $instruction!(u32, reg, " {value:w}"),
            8 => $instruction!(u64, reg, " {value:x}"),
            16 => $instruction!(uint8x16_t, vreg, " {value:q}"),
            _ => {}
        }
    };
}

#[inline(always)]
pub unsafe fn load<T: Copy + 'static, const AVX: bool>(place: impl Place) -> T {
    // SAFETY: each way reads exactly one `T`, for which the caller vouches.
    unsafe {
        macro_rules! load {
            ($type:ty, $class:ident, $rest:literal) => {{
                let value: $type;
                match place.parts() {
                    (base, None) => asm!(
                        concat!("ldr", $rest, ", [{base}]"),
                        value = lateout($class) value,
                        base = in(reg) base,
                        options(nostack, readonly, preserves_flags),
                    ),
                    (base, Some(offset)) => asm!(
                        concat!("ldr", $rest, ", [{base}, {offset}]"),
                        value = lateout($class) value,
                        base = in(reg) base,
                        offset = in(reg) offset,
                        options(nostack, readonly, preserves_flags),
                    ),
                }
                return transmute_copy(&value);
            }};
        }
        by_size!(load);
        if size_of::<T>() != size_of::<Pair>() {
            return portable::load::<T, AVX>(place);
        }
        let (low, high);
        asm!(
            "ldp {:q}, {:q}, [{}]",
            lateout(vreg) low,
            lateout(vreg) high,
            in(reg) place.address(),
            options(nostack, readonly, preserves_flags),
        );
        transmute_copy::<Pair, T>(&[low, high])
    }
}

#[inline(always)]
pub unsafe fn store<T: Copy + 'static, const AVX: bool>(place: impl Place, value: T) {
    // SAFETY: each way writes exactly one `T`, for which the caller vouches.
    unsafe {
        macro_rules! store {
            ($type:ty, $class:ident, $rest:literal) => {
                return match place.parts() {
                    (base, None) => asm!(
                        concat!("str", $rest, ", [{base}]"),
                        value = in($class) transmute_copy::<T, $type>(&value),
                        base = in(reg) base,
                        options(nostack, preserves_flags),
                    ),
                    (base, Some(offset)) => asm!(
                        concat!("str", $rest, ", [{base}, {offset}]"),
                        value = in($class) transmute_copy::<T, $type>(&value),
                        base = in(reg) base,
                        offset = in(reg) offset,
                        options(nostack, preserves_flags),
                    ),
                }
            };
        }
        by_size!(store);
        if size_of::<T>() != size_of::<Pair>() {
            return portable::store::<T, AVX>(place, value);
        }
        let [low, high] = transmute_copy::<T, Pair>(&value);
        asm!(
            "stp {:q}, {:q}, [{}]",
            in(vreg) low,
            in(vreg) high,
            in(reg) place.address(),
            options(nostack, preserves_flags),
        );
    }
}
