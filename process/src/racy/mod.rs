//! Loads, stores and copies of memory that others may be using at the same time.
//!
//! Safe code can have two threads write the same bytes of a window, or read them while a put lands.
//! With Rust's own accesses that is a data race, and undefined. These are machine instructions that
//! the compiler cannot see into, and act as a relaxed atomic access to each byte would. So a race
//! only mixes old bytes and new, as DMA does.
//!
//! On x86 and Arm, an integer is loaded or stored by one plain instruction of its own width.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::ffi::c_void;

cfg_select! {
    target_arch = "x86_64" => { use self::x86_64 as native; }
    target_arch = "aarch64" => { use self::aarch64 as native; }
    _ => { use self::portable as native; }
}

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

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn is<T: 'static, U: 'static>() -> bool {
    std::any::TypeId::of::<T>() == std::any::TypeId::of::<U>()
}

/// Reads a `T`, which need not be aligned. `AVX` allows wider instructions on x86.
///
/// # Safety
/// The bytes must be readable, and any bytes must be a `T`. With `AVX`, the CPU must have it.
#[inline(always)]
pub unsafe fn load<T: Copy + 'static, const AVX: bool>(place: impl Place) -> T {
    // SAFETY: passed on to the caller.
    unsafe { native::load::<T, AVX>(place) }
}

/// Writes a `T`, which need not be aligned. `AVX` allows wider instructions on x86.
///
/// # Safety
/// The bytes must be writable, and `T` must have no padding. With `AVX`, the CPU must have it.
#[inline(always)]
pub unsafe fn store<T: Copy + 'static, const AVX: bool>(place: impl Place, value: T) {
    // SAFETY: passed on to the caller.
    unsafe { native::store::<T, AVX>(place, value) }
}

/// For a size that no register has.
mod portable {
    use std::mem::MaybeUninit;

    use super::{Place, copy};

    #[inline(always)]
    pub unsafe fn load<T: Copy, const AVX: bool>(place: impl Place) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the caller vouches for a `T` at the place, and the copy fills the value.
        unsafe {
            copy(place.address(), value.as_mut_ptr().cast(), size_of::<T>());
            value.assume_init()
        }
    }

    #[inline(always)]
    pub unsafe fn store<T: Copy, const AVX: bool>(place: impl Place, value: T) {
        // SAFETY: the caller vouches for a `T` at the place.
        unsafe { copy((&raw const value).cast(), place.address(), size_of::<T>()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves a `T` between odd addresses, given whole and then as a base and an offset.
    fn round_trip<T: Copy + 'static>() {
        let from = Vec::from_iter(1..=size_of::<T>() as u8 + 1);
        let [mut whole, mut apart] = [(); 2].map(|()| vec![0_u8; size_of::<T>() + 2]);
        // SAFETY: each vector has a `T`'s bytes after its first, and any bytes are one of these types.
        unsafe {
            store::<T, false>(whole.as_mut_ptr().add(1), load::<T, false>(from.as_ptr().add(1)));
            store::<T, false>((apart.as_mut_ptr(), 1), load::<T, false>((from.as_ptr(), 1)));
        }
        let expected = [&[0], &from[1..], &[0]].concat();
        assert_eq!([whole, apart], [&expected[..]; 2], "{}", std::any::type_name::<T>());
    }

    #[test]
    fn a_value_of_any_size_moves_whole_and_nothing_beside_it_does() {
        let words = [round_trip::<u8>, round_trip::<u16>, round_trip::<u32>, round_trip::<u64>];
        let floats = [round_trip::<[f32; 1]>, round_trip::<[f64; 1]>];
        let vectors = [round_trip::<[u8; 16]>, round_trip::<[u8; 32]>];
        let others = [round_trip::<[u8; 3]>, round_trip::<[u8; 64]>];
        words.into_iter().chain(floats).chain(vectors).chain(others).for_each(|test| test());
    }
}
