//! The kinds of argument that many calls take, and their checks.
//!
//! The pointer in a [`Text`], an [`Out`] or an [`Options`] can only have come from C, so it keeps the header's rules and is safe to use.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;
use std::time::Duration;

use byway::Strided;

use crate::constants::ERR_SYSTEM;
use crate::result::{Code, Result};

/// Unwraps a pointer argument, or returns the error that names it.
macro_rules! given {
    ($pointer:expr) => {
        $pointer.ok_or_else(|| $crate::result::Code::null(stringify!($pointer)))?
    };
}
pub(crate) use given;

/// A string that ends with a NUL.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(NonNull<c_char>);

impl Text {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: see the module's comment.
        unsafe { CStr::from_ptr(self.0.as_ptr()) }.to_bytes()
    }
}

/// Where a call leaves something. It may hold nothing yet, and may be one of the call's inputs too.
#[repr(transparent)]
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: see the module's comment.
        unsafe { self.0.write_unaligned(value) }
    }

    /// Sets what the caller finds if the call fails.
    #[inline(always)]
    pub fn preset(self, value: T) -> Self {
        self.set(value);
        self
    }
}

impl Out<c_void> {
    /// Its first byte.
    pub fn start(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.0.as_ptr().cast(), 1)
    }

    /// # Safety
    /// There must be room for a `T`.
    pub unsafe fn cast<T>(&self) -> Out<T> {
        Out(self.0.cast())
    }
}

/// Memory that the caller will `free`.
pub fn allocate(len: usize) -> Result<*mut c_void> {
    // SAFETY: any length may be asked for.
    let memory = NonNull::new(unsafe { libc::malloc(len.max(1)) });
    let refusal = || Code::new(ERR_SYSTEM, &format_args!("there is no memory for {len} bytes"));
    memory.map(NonNull::as_ptr).ok_or_else(refusal)
}

/// A string that the caller will `free`.
pub fn allocate_text(text: String) -> Result<*mut c_char> {
    let (text, copy) = (text.as_bytes(), allocate(text.len() + 1)?.cast::<u8>());
    // SAFETY: the new memory has room for the text and a NUL.
    unsafe {
        copy.copy_from_nonoverlapping(text.as_ptr(), text.len());
        copy.add(text.len()).write(0);
    }
    Ok(copy.cast())
}

/// Checks as far as can be that `count` elements may lie at `start`, which may be null if there are none.
#[inline(always)]
pub fn extent<T>(start: *const T, count: usize, name: &str) -> Result<*mut [T]> {
    let is_plain =
        !start.is_null() && start.is_aligned() && count <= isize::MAX as usize / size_of::<T>();
    let start = if is_plain { start.cast_mut() } else { odd_extent(start, count, name)? };
    Ok(std::ptr::slice_from_raw_parts_mut(start, count))
}

#[cold]
#[inline(never)]
fn odd_extent<T>(start: *const T, count: usize, name: &str) -> Result<*mut T> {
    match count {
        0 => Ok(std::ptr::dangling_mut()),
        _ if start.is_null() => Err(Code::null(name)),
        _ if !start.is_aligned() => {
            Err(Code::invalid(format_args!("`{name}` is not aligned to {} bytes", align_of::<T>())))
        }
        _ => Err(Code::invalid(format_args!("`{name}` cannot have a length of {count}"))),
    }
}

/// # Safety
/// Unless it is null, the array must be readable and unchanged for `'a`.
pub unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: it is aligned and not null, and the rest is passed on to the caller.
    extent(start, count, name).map(|array| unsafe { &*array })
}

/// A struct that starts with its size, and that later releases may lengthen. They can then tell
/// this release's struct by its size, and take the fields that it lacks for zero.
#[repr(transparent)]
pub struct Options<T>(*const T);

/// Far longer than any such struct will be. A size above it was never set.
const MAX_OPTIONS: usize = 4096;

impl<T: Default> Options<T> {
    pub const NONE: Self = Self(std::ptr::null());

    #[inline(always)]
    pub fn read(self) -> Result<T> {
        if self.0.is_null() { Ok(T::default()) } else { self.required("options") }
    }

    /// Reads one that must not be null.
    pub fn required(self, name: &str) -> Result<T> {
        if self.0.is_null() {
            return Err(Code::null(name));
        }
        // SAFETY: see the module's comment.
        let (size, known) = (unsafe { self.0.cast::<usize>().read() }, size_of::<T>());
        if !(known..=MAX_OPTIONS).contains(&size) {
            let remedy = format_args!("set it to the struct's sizeof, which is {known}");
            return Err(Code::invalid(format_args!("`{name}->size` is {size}; {remedy}")));
        }
        // SAFETY: the struct has `size` bytes.
        let bytes = unsafe { std::slice::from_raw_parts(self.0.cast::<u8>(), size) };
        if bytes[known..].iter().any(|&byte| byte != 0) {
            return Err(Code::invalid(format_args!(
                "`{name}` sets a field that this release of Byway lacks"
            )));
        }
        // SAFETY: the struct starts with a `T`.
        Ok(unsafe { self.0.read() })
    }
}

#[inline(always)]
pub fn check_flags(flags: u64, known: u64) -> Result {
    match flags & !known {
        0 => Ok(()),
        odd => Err(Code::invalid(format_args!("the flags {odd:#x} do not apply to this call"))),
    }
}

/// Nanoseconds, or no limit if it is negative.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Timeout(i64);

impl Timeout {
    pub const ZERO: Self = Self(0);

    #[inline(always)]
    pub fn limit(self) -> Option<Duration> {
        u64::try_from(self.0).ok().map(Duration::from_nanos)
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0
    }
}

#[repr(C)]
pub struct Level {
    pub count: usize,
    pub stride: usize,
}

#[repr(C)]
pub struct Layout {
    pub block: usize,
    pub depth: usize,
    pub levels: [Level; 3],
}

impl Layout {
    pub fn strided(&self) -> Result<Strided> {
        let levels = self.levels.each_ref().map(|level| (level.count, level.stride));
        let too_deep =
            || Code::invalid(format_args!("a layout has a depth of {}, above 3", self.depth));
        Ok(Strided::of::<u8>(self.block, levels.get(..self.depth).ok_or_else(too_deep)?)?)
    }
}
