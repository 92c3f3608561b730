//! A call's arguments, with safe faces.
//!
//! An entry point converts each argument to whatever type its function in `calls` asks for. Only it can make these
//! types, so their pointers are the program's, and are good for as much as MPI's rules say.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::abi::*;
use crate::error::{Error, Result, fail, require};
use crate::handle::{Object, Ref};

/// What the standard calls a parameter. It is a thin pointer, so that it takes one register.
pub type Name = &'static &'static str;

/// Is made from an argument of C's type `T`.
pub trait FromC<T>: Sized {
    /// # Safety
    /// The argument must follow MPI's rules for its parameter, but that it may be null or out of range.
    unsafe fn from_c(argument: T, name: Name) -> Result<Self>;
}

/// Implements [`FromC`]: `from_c!([generics] Rust for C: |argument, name| result)`.
macro_rules! from_c {
    ($([$($generics:tt)*] $to:ty, from $($from:ty),+: |$argument:pat_param, $name:pat_param| $body:expr;)*) => {$(
        $crate::arguments::from_c!(@each [$($generics)*] $to, ($argument, $name, $body), $($from),+);
    )*};
    (@each $generics:tt $to:ty, $body:tt, $($from:ty),+) => {$(
        $crate::arguments::from_c!(@one $generics $to, $body, $from);
    )+};
    (@one [$($generics:tt)*] $to:ty, ($argument:pat_param, $name:pat_param, $body:expr), $from:ty) => {
        impl<$($generics)*> $crate::arguments::FromC<$from> for $to {
            #[inline(always)]
            unsafe fn from_c($argument: $from, $name: $crate::arguments::Name) -> $crate::error::Result<Self> {
                $body
            }
        }
    };
}

pub(crate) use from_c;

macro_rules! unchanged {
    ($($kind:ty),*) => { from_c! { $([] $kind, from $kind: |it, _| Ok(it);)* } };
}

unchanged!(c_int, i64, MPI_Comm, MPI_Datatype, MPI_Errhandler, MPI_File, MPI_Group, MPI_Info);
unchanged!(MPI_Message, MPI_Op, MPI_Request, MPI_Win);

#[cold]
#[inline(never)]
pub fn null(name: Name) -> Error {
    Error::new(MPI_ERR_ARG, format_args!("`{name}` is null"))
}

from_c! {
    [] i64, from c_int: |it, _| Ok(it.into());
    [] bool, from c_int: |it, _| Ok(it != 0);
    [T: Object] Ref<'_, T>, from T::Handle: |it, name| Ref::named(it, name);
    // The handle may be the null one.
    [T: Object] Option<Ref<'_, T>>, from T::Handle: |it, name| {
        (it != Handle::NULL).then(|| Ref::named(it, name)).transpose()
    };
}

/// An argument that the call has no use for.
pub struct Unused;

from_c! { [T] Unused, from T: |_, _| Ok(Self); }

/// An argument that is converted only if it turns out to matter, as some do only at the root.
#[derive(Clone, Copy)]
pub struct Deferred<T>(T, Name);

from_c! { [T] Deferred<T>, from T: |it, name| Ok(Self(it, name)); }

impl<T> Deferred<T> {
    /// The argument as the program gave it.
    #[inline(always)]
    pub fn unchecked(self) -> T {
        self.0
    }

    #[inline(always)]
    pub fn get<U: FromC<T>>(self) -> Result<U> {
        // SAFETY: it is an entry point's argument.
        unsafe { U::from_c(self.0, self.1) }
    }
}

/// A count that is not negative.
#[derive(Clone, Copy)]
pub struct Count(pub usize);

impl Count {
    #[inline(always)]
    pub fn new(count: impl Into<i64>, name: Name) -> Result<Self> {
        let count = count.into();
        require!(count >= 0, MPI_ERR_COUNT, "`{name}` is {count}, which is negative");
        Ok(Self(count as usize))
    }
}

from_c! { [] Count, from c_int, i64: |it, name| Self::new(it, name); }

/// An address of the program's, which may also be `MPI_BOTTOM`, `MPI_IN_PLACE`, or its own state for a callback.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address(*mut u8);

// SAFETY: any thread may use the memory that a program has lent.
unsafe impl Send for Address {}
// SAFETY: likewise.
unsafe impl Sync for Address {}

from_c! { [] Address, from *const c_void, *mut c_void: |it, _| Ok(Self(it as _)); }

/// Whether an address is null, or one of those that have a meaning of their own.
#[inline(always)]
pub fn is_special<T>(address: *const T) -> bool {
    address.addr() as isize <= 2
}

impl Address {
    #[inline(always)]
    pub fn get<T>(self) -> *mut T {
        self.0.cast()
    }

    #[inline(always)]
    pub fn is_in_place(self) -> bool {
        self.0.addr() == MPI_IN_PLACE
    }

    /// The address that lies so many bytes on.
    #[inline(always)]
    pub fn offset(self, bytes: i64) -> Self {
        Self(self.0.wrapping_offset(bytes as isize))
    }
}

/// A function of the program's, which is not null.
#[derive(Clone, Copy)]
pub struct Callback<F>(pub F);

from_c! {
    [F] Callback<F>, from Option<F>: |it, name| it.map(Self).ok_or_else(|| null(name));
    [F] Option<Callback<F>>, from Option<F>: |it, _| Ok(it.map(Callback));
}

/// Where a call puts one result. It is not null.
#[derive(Clone, Copy)]
pub struct Out<'a, T>(NonNull<T>, PhantomData<&'a mut T>);

impl<T> Out<'_, T> {
    #[inline(always)]
    pub fn set(&self, value: impl Into<T>) {
        // SAFETY: the program has lent the place.
        unsafe { self.0.write(value.into()) }
    }

    /// Sets it as a call's last step.
    #[inline(always)]
    pub fn give(self, value: impl Into<T>) -> Result {
        self.set(value);
        Ok(())
    }
}

/// A value that a call reads, and may change.
pub type InOut<'a, T> = &'a Cell<T>;

from_c! {
    [T] Out<'_, T>, from *mut T: |it, name| {
        NonNull::new(it).map(|it| Self(it, PhantomData)).ok_or_else(|| null(name))
    };
    [T] Option<Out<'_, T>>, from *mut T: |it, _| Ok(NonNull::new(it).map(|it| Out(it, PhantomData)));
    // The standard declares a pointer to a pointer as `void *`.
    [] Out<'_, *mut c_void>, from *mut c_void: |it, name| Deferred(it.cast::<*mut c_void>(), name).get();
    // SAFETY: the program has lent a value.
    [T] InOut<'_, T>, from *mut T: |it, name| unsafe { it.cast::<Cell<T>>().as_ref() }.ok_or_else(|| null(name));
}

/// A number that a call's plain form has as an `int`, and its form for large counts as 64 bits.
#[derive(Clone, Copy)]
pub enum Wide<'a> {
    Plain(Out<'a, c_int>),
    Large(Out<'a, i64>),
}

from_c! {
    [] Wide<'_>, from *mut c_int: |it, name| Deferred(it, name).get().map(Self::Plain);
    [] Wide<'_>, from *mut i64: |it, name| Deferred(it, name).get().map(Self::Large);
}

impl Wide<'_> {
    /// A number that is missing, or does not fit, becomes `MPI_UNDEFINED`.
    pub fn give(self, value: Option<impl TryInto<c_int> + TryInto<i64>>) -> Result {
        match self {
            Self::Plain(to) => {
                to.give(value.and_then(|it| it.try_into().ok()).unwrap_or(MPI_UNDEFINED))
            }
            Self::Large(to) => {
                to.give(value.and_then(|it| it.try_into().ok()).unwrap_or(i64::from(MPI_UNDEFINED)))
            }
        }
    }
}

/// An array whose length another argument gives. It may be null if that is 0.
#[derive(Clone, Copy)]
pub struct Array<'a, T>(*mut T, Name, PhantomData<&'a [T]>);

from_c! { [T] Array<'_, T>, from *const T, *mut T: |it, name| Ok(Self(it as _, name, PhantomData)); }

impl<'a, T: Copy> Array<'a, T> {
    /// Its address, which for some parameters is a constant such as `MPI_UNWEIGHTED`.
    pub fn address(self) -> usize {
        self.0.addr()
    }

    pub fn name(self) -> Name {
        self.1
    }

    /// Its first `len` items, which the call may change if the standard says so.
    #[inline(always)]
    pub fn cells(self, len: usize) -> Result<&'a [Cell<T>]> {
        match self.0.is_null() {
            _ if len == 0 => Ok(&[]),
            true => Err(null(self.1)),
            // SAFETY: the program has lent as many as the call's other arguments say.
            false => Ok(unsafe { std::slice::from_raw_parts(self.0.cast(), len) }),
        }
    }

    pub fn read(self, len: usize) -> Result<Vec<T>> {
        Ok(self.cells(len)?.iter().map(Cell::get).collect())
    }

    /// Fills its start. The caller has checked that there is room.
    pub fn write(self, items: &[T]) -> Result {
        self.cells(items.len())?.iter().zip(items).for_each(|(cell, &item)| cell.set(item));
        Ok(())
    }
}

/// An array of `int` in a call's plain form, or of 64 bits in its form for large counts.
#[derive(Clone, Copy)]
pub enum WideArray<'a> {
    Plain(Array<'a, c_int>),
    Large(Array<'a, i64>),
}

from_c! {
    [] WideArray<'_>, from *const c_int, *mut c_int: |it, name| Deferred(it, name).get().map(Self::Plain);
    [] WideArray<'_>, from *const i64, *mut i64: |it, name| Deferred(it, name).get().map(Self::Large);
}

impl WideArray<'_> {
    pub fn read(self, len: usize) -> Result<Vec<i64>> {
        match self {
            Self::Plain(array) => Ok(array.cells(len)?.iter().map(|it| it.get().into()).collect()),
            Self::Large(array) => array.read(len),
        }
    }

    /// The same, for numbers that must not be negative.
    pub fn counts(self, len: usize) -> Result<Vec<usize>> {
        let (Self::Plain(Array(_, name, _)) | Self::Large(Array(_, name, _))) = self;
        let count = |(at, count): (usize, i64)| match count.try_into() {
            Ok(count) => Ok(count),
            Err(_) => fail!(MPI_ERR_COUNT, "`{name}[{at}]` is {count}, which is negative"),
        };
        self.read(len)?.into_iter().enumerate().map(count).collect()
    }
}

from_c! {
    [] &CStr, from *const c_char: |it, name| {
        // SAFETY: the program has lent a string.
        if it.is_null() { Err(null(name)) } else { Ok(unsafe { CStr::from_ptr(it) }) }
    };
}

/// Room for a string.
pub type TextOut<'a> = Array<'a, c_char>;

impl TextOut<'_> {
    /// Writes as much of `text` as fits in `capacity` with a null after it, and says how much that is.
    pub fn write_text(self, text: impl AsRef<[u8]>, capacity: usize) -> Result<c_int> {
        let kept = text.as_ref().iter().take(capacity.saturating_sub(1));
        let bytes = Vec::from_iter(kept.chain([&0]).take(capacity).map(|&byte| byte as c_char));
        self.write(&bytes)?;
        Ok(bytes.len().saturating_sub(1) as c_int)
    }
}
