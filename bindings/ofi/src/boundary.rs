//! The C boundary: entries of libfabric's tables, and the objects that an application holds.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use byway_process::Origin;

use crate::errno::{Errno, Result};
use crate::sys::{fi_ops, fid};

/// Makes a table's entry of a closure, whose error or panic becomes the C function's result.
///
/// The closure's body is an unsafe context. libfabric's manual makes the caller answer for every
/// pointer: that it is the right kind of object, or memory that stays for as long as the call says.
macro_rules! call {
    (|$($argument:ident),*| $body:expr) => {{
        use $crate::boundary::{Code, guarded};
        use $crate::errno::Result;

        // Each argument lends its name to its type.
        #[allow(non_camel_case_types)]
        const fn entry_for<$($argument,)* R: Code, F: Copy + Fn($($argument),*) -> Result<R>>(
            _: Option<unsafe extern "C" fn($($argument),*) -> R>,
            _: F,
        ) -> Option<unsafe extern "C" fn($($argument),*) -> R> {
            extern "C" fn entry<$($argument,)* R: Code, F: Fn($($argument),*) -> Result<R>>(
                $($argument: $argument),*
            ) -> R {
                // SAFETY: the closure has no bytes, and `entry_for` was given one to copy.
                let body: F = unsafe { std::mem::zeroed() };
                guarded(#[inline(always)] || body($($argument),*))
            }
            assert!(size_of::<F>() == 0);
            Some(entry::<$($argument,)* R, F>)
        }
        // The first arm gives `field` the field's type, from which the closure's arguments get theirs.
        let field = None;
        match field {
            Some(_) => field,
            #[allow(unused_unsafe)]
            // SAFETY: see above.
            None => entry_for(field, #[inline(always)] |$($argument),*| unsafe { $body }),
        }
    }};
}

/// What a C function returns.
pub trait Code {
    fn of(errno: Errno) -> Self;
}

impl Code for c_int {
    fn of(errno: Errno) -> Self {
        -errno.0
    }
}

impl Code for isize {
    fn of(errno: Errno) -> Self {
        -errno.0 as isize
    }
}

/// A counter's value, which has no way to fail.
impl Code for u64 {
    fn of(_: Errno) -> Self {
        0
    }
}

impl Code for *const c_char {
    fn of(_: Errno) -> Self {
        std::ptr::null()
    }
}

#[inline(always)]
pub fn guarded<R: Code>(body: impl FnOnce() -> Result<R>) -> R {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno::OTHER)).unwrap_or_else(R::of)
}

/// An entry that answers `FI_ENOSYS`.
pub trait Unsupported {
    const CALL: Self;
}

macro_rules! impl_unsupported {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest,)* R: Code> Unsupported
            for Option<unsafe extern "C" fn($first, $($rest),*) -> R>
        {
            const CALL: Self = {
                extern "C" fn refuse<$first, $($rest,)* R: Code>(_: $first, $(_: $rest),*) -> R {
                    R::of(Errno::NOSYS)
                }
                Some(refuse)
            };
        }
        impl_unsupported!($($rest)*);
    };
}

impl_unsupported!(A B C D E F G H I J K L);

/// The rest of a table: its size, `FI_ENOSYS` for the entries that are named, and nulls for any that
/// only later headers have.
macro_rules! rest {
    ($table:ident $(: $($entry:ident),*)?) => {
        $table {
            size: size_of::<$table>(),
            $($($entry: $crate::boundary::Unsupported::CALL,)*)?
            ..$crate::boundary::zeroed()
        }
    };
}

/// One of libfabric's structs, all of which may be zeros.
pub const fn zeroed<T: Copy>() -> T {
    // SAFETY: they hold only integers, raw pointers and optional functions.
    unsafe { std::mem::zeroed() }
}

/// The entries that every kind of object starts from. Each must add `close`.
pub const PLAIN: fi_ops = rest!(fi_ops: bind, control, ops_open);

/// libfabric's types lack `const`, but nobody writes a table.
pub fn table<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

pub fn header(class: u32, ops: &'static fi_ops, context: *mut c_void) -> fid {
    fid { fclass: class as usize, context, ops: table(ops) }
}

/// The struct `F` that the application sees, which starts with a `fid`, and our `T` behind it.
#[repr(C)]
pub struct Object<F, T> {
    base: F,
    origin: Origin,
    inner: T,
}

impl<F, T> Object<F, T> {
    /// Makes an object, and hands it to the application.
    pub fn open(base: F, inner: T, out: Output<F>) -> c_int {
        out.write(Box::into_raw(Box::new(Self { base, origin: Origin::here(), inner })).cast());
        0
    }

    /// Fails in a forked child, whose copy of the object shares the parent's connections.
    ///
    /// # Safety
    /// The pointer must lead to an open object of this type, which stays open for `'a`.
    #[inline(always)]
    pub unsafe fn inner<'a>(object: *mut impl Sized) -> Result<&'a T> {
        let object = object.cast::<Self>();
        // SAFETY: passed on to the caller. The application may write `base`, so it is left out.
        unsafe { Errno::OPBADSTATE.unless((*object).origin.is_here()).map(|()| &(*object).inner) }
    }

    /// Frees an object, unless `release` refuses. A forked child leaves its copy alone.
    ///
    /// # Safety
    /// As for [`inner`](Self::inner), and nobody else may be using the object.
    pub unsafe fn close(object: *mut fid, release: impl FnOnce(&T) -> Result<()>) -> Result<c_int> {
        // SAFETY: passed on to the caller; `open` made the box.
        unsafe {
            let Ok(inner) = Self::inner(object) else { return Ok(0) };
            release(inner)?;
            drop(Box::from_raw(object.cast::<Self>()));
        }
        Ok(0)
    }
}

/// Where a call that opens an object leaves it.
pub type Output<'a, F> = &'a mut MaybeUninit<*mut F>;

/// # Safety
/// Unless it is null, `out` must be writable for `'a`.
pub unsafe fn output<'a, F>(out: *mut *mut F) -> Result<Output<'a, F>> {
    // SAFETY: passed on to the caller.
    unsafe { out.cast::<MaybeUninit<_>>().as_mut() }.ok_or(Errno::INVAL)
}

/// An array of the caller's, which may be null if it is empty.
///
/// # Safety
/// Unless it is null, the array must be readable for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() => Err(Errno::INVAL),
        // SAFETY: passed on to the caller.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, count) }),
    }
}

/// The entry of a list that may have at most one. An empty list stands for zeros.
///
/// # Safety
/// As for [`array`].
#[inline(always)]
pub unsafe fn only<T: Copy>(list: *const T, count: usize) -> Result<T> {
    // SAFETY: passed on to the caller.
    match unsafe { array(list, count)? } {
        [] => Ok(zeroed()),
        [entry] => Ok(*entry),
        _ => Err(Errno::INVAL),
    }
}

/// Copies as much of `bytes` as fits, and sets `room` to what all of them need.
///
/// # Safety
/// Unless `to` is null, it must have `room` writable bytes.
pub unsafe fn copy_out(bytes: &[u8], to: *mut c_void, room: &mut usize) -> Result<c_int> {
    let len = if to.is_null() { 0 } else { bytes.len().min(*room) };
    // SAFETY: passed on to the caller.
    unsafe { std::ptr::copy(bytes.as_ptr(), to.cast(), len) };
    *room = bytes.len();
    (len == bytes.len()).then_some(0).ok_or(Errno::TOOSMALL)
}

/// Copies as much of `text` as fits with a NUL behind it, and says how many bytes that was.
///
/// # Safety
/// As for [`copy_out`].
pub unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) -> usize {
    if to.is_null() || room == 0 {
        return 0;
    }
    let len = text.len().min(room - 1);
    // SAFETY: passed on to the caller.
    unsafe {
        std::ptr::copy(text.as_ptr(), to.cast(), len);
        to.add(len).write(0);
    }
    len + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_or_a_panic_becomes_a_negative_result() {
        let halve: Option<unsafe extern "C" fn(c_int) -> c_int> = call!(|n| {
            assert!(n >= 0);
            Errno::INVAL.unless(n % 2 == 0).map(|()| n / 2)
        });
        // SAFETY: it takes no pointer.
        let results = [6, 7, -2].map(|n| unsafe { halve.unwrap()(n) });
        assert_eq!(results, [3, -Errno::INVAL.0, -Errno::OTHER.0]);
    }
}
