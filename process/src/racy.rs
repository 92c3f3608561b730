//! Loads, stores and copies of memory that others may be using at the same time.
//!
//! Safe code can have two threads write the same bytes of a window, or read them while a put lands.
//! With Rust's own accesses that is a data race, and undefined. These are machine instructions that
//! the compiler cannot see into, and act as a relaxed atomic access to each byte would. So a race
//! only mixes old bytes and new, as DMA does.

use std::ffi::c_void;
use std::mem::MaybeUninit;

/// Copies `len` bytes. The two sides may overlap.
///
/// # Safety
/// `from` must be readable and `to` writable for that many.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    type Copier = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    /// Called by its name, the function would be taken for the compiler's own copy.
    static MEMMOVE: Copier = libc::memmove;
    // SAFETY: the static is a valid pointer, and the caller vouches for both ranges.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// Where an access goes. The compiler cannot fold an addition into one of these instructions, so a
/// tight loop gives the base and the offset apart.
pub trait Place: Copy {
    /// The base, and the offset from it if there is one.
    fn parts(self) -> (*mut u8, Option<usize>);

    /// Their sum.
    #[inline(always)]
    fn address(self) -> *mut u8 {
        let (base, offset) = self.parts();
        base.wrapping_add(offset.unwrap_or(0))
    }
}

impl Place for *const u8 {
    #[inline(always)]
    fn parts(self) -> (*mut u8, Option<usize>) {
        (self.cast_mut(), None)
    }
}

impl Place for *mut u8 {
    #[inline(always)]
    fn parts(self) -> (*mut u8, Option<usize>) {
        (self, None)
    }
}

impl<P: Place> Place for (P, usize) {
    #[inline(always)]
    fn parts(self) -> (*mut u8, Option<usize>) {
        (self.0.address(), Some(self.1))
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn is<T: 'static, U: 'static>() -> bool {
    std::any::TypeId::of::<T>() == std::any::TypeId::of::<U>()
}

/// Runs `$instruction` with the type that a register of `T`'s size holds, if there is one.
#[cfg(target_arch = "x86_64")]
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
            16 if AVX => $instruction!(std::arch::x86_64::__m128i, xmm_reg, "vmovdqu", "{value}"),
            16 => $instruction!(std::arch::x86_64::__m128i, xmm_reg, "movdqu", "{value}"),
            _ => {}
        }
    };
}

/// Reads a `T`, which need not be aligned. `AVX` allows wider instructions.
///
/// # Safety
/// The bytes must be readable, and any bytes must be a `T`. With `AVX`, the CPU must have it.
#[inline(always)]
pub unsafe fn load<T: Copy + 'static, const AVX: bool>(place: impl Place) -> T {
    let from = place.address();
    // SAFETY: each way reads exactly one `T`, for which the caller vouches.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            macro_rules! load {
                ($type:ty, $class:ident, $name:literal, $value:literal) => {{
                    let value: $type;
                    match place.parts() {
                        (base, None) => std::arch::asm!(
                            concat!($name, " ", $value, ", [{base}]"),
                            value = lateout($class) value,
                            base = in(reg) base,
                            options(nostack, readonly, preserves_flags),
                        ),
                        (base, Some(offset)) => std::arch::asm!(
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
        }
        let mut value = MaybeUninit::<T>::uninit();
        copy(from, value.as_mut_ptr().cast(), size_of::<T>());
        value.assume_init()
    }
}

/// Writes a `T`, which need not be aligned. `AVX` allows wider instructions.
///
/// # Safety
/// The bytes must be writable, and `T` must have no padding. With `AVX`, the CPU must have it.
#[inline(always)]
pub unsafe fn store<T: Copy + 'static, const AVX: bool>(place: impl Place, value: T) {
    let to = place.address();
    // SAFETY: each way writes exactly one `T`, for which the caller vouches.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            macro_rules! store {
                ($type:ty, $class:ident, $name:literal, $value:literal) => {
                    return match place.parts() {
                        (base, None) => std::arch::asm!(
                            concat!($name, " [{base}], ", $value),
                            value = in($class) std::mem::transmute_copy::<T, $type>(&value),
                            base = in(reg) base,
                            options(nostack, preserves_flags),
                        ),
                        (base, Some(offset)) => std::arch::asm!(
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
        }
        copy((&raw const value).cast(), to, size_of::<T>());
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn load_half(from: *const u8) -> std::arch::x86_64::__m128i {
    // SAFETY: passed on to the caller.
    unsafe { load::<_, false>(from) }
}

#[cfg(target_arch = "x86_64")]
#[inline]
unsafe fn store_half(to: *mut u8, value: std::arch::x86_64::__m128i) {
    // SAFETY: passed on to the caller.
    unsafe { store::<_, false>(to, value) }
}

#[cfg(target_arch = "x86_64")]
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

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip<const N: usize>() {
        let (from, mut to) = (Vec::from_iter(1..=N as u8 + 1), vec![0; N + 2]);
        // SAFETY: both vectors have `N` bytes after their first.
        unsafe {
            store::<_, false>(to.as_mut_ptr().add(1), load::<[u8; N], false>(from.as_ptr().add(1)))
        };
        assert_eq!(to, [&[0], &from[1..], &[0]].concat());
    }

    #[test]
    fn a_value_of_any_size_moves_whole_and_nothing_beside_it_does() {
        let sizes = [round_trip::<1>, round_trip::<2>, round_trip::<3>, round_trip::<4>];
        let larger = [round_trip::<8>, round_trip::<16>, round_trip::<32>, round_trip::<64>];
        sizes.into_iter().chain(larger).for_each(|test| test());
    }
}
