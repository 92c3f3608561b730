//! Buffers that a request can own.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use byway_btl::Convertor;
use byway_btl::gpu::GpuBuffer;

use crate::{Element, LayoutError, Source, Strided, Target};

/// What a [`Request`](crate::Request) can own and send from: a `Vec`, a `Box<[T]>`, a `String`, a
/// `Bytes` or `BytesMut`, a static slice, a [`Section`], a [`Registered`](crate::Registered), a [`GpuBuffer`], an `Arc`
/// of any of those, an `Arc<[T]>`, or a type of your own that is not zero-sized.
///
/// # Safety
/// What [`source`](Self::source) borrows must stay where it is, and readable, when the buffer is moved,
/// until the buffer is next used or dropped. Memory on the heap does, and an array in the buffer does not.
pub unsafe trait Buffer: Send + 'static {
    /// The bytes to send.
    fn source(&self) -> Source<'_>;
}

/// What a [`Request`](crate::Request) can own and receive into: a `Vec` or a `BytesMut`, up to its
/// length, a `Box<[T]>`, a [`Section`], a [`Registered`](crate::Registered), a [`GpuBuffer`], or a type of your own.
///
/// # Safety
/// As for [`Buffer`], and nothing else may lead to the memory that [`target`](Self::target) borrows.
pub unsafe trait BufferMut: Buffer {
    /// The room to receive into.
    fn target(&mut self) -> Target<'_>;
}

/// What a [`Request`](crate::Request) can own and give back: a [`Buffer`], or a collective's [`Pair`](crate::Pair).
/// A scope's request has `()`, which is neither, so it cannot be awaited outside its scope.
pub trait Ownable: Send + 'static {}

impl<B: Buffer> Ownable for B {}

/// Implements the traits for types that deref to a slice which lies outside them.
macro_rules! slices {
    (read $([$($generics:tt)*] $type:ty),*) => {$(
        // SAFETY: the slice lies outside the buffer, and lasts as long as it does.
        unsafe impl<$($generics)*> Buffer for $type {
            #[inline]
            fn source(&self) -> Source<'_> {
                self[..].into()
            }
        }
    )*};
    (write $([$($generics:tt)*] $type:ty),*) => {$(
        slices!(read [$($generics)*] $type);

        // SAFETY: the buffer is also the only way to its slice.
        unsafe impl<$($generics)*> BufferMut for $type {
            #[inline]
            fn target(&mut self) -> Target<'_> {
                (&mut self[..]).into()
            }
        }
    )*};
}
pub(crate) use slices;

slices!(read [T: Element] Arc<[T]>, [T: Element] &'static [T], [] &'static str, [] String, [] Bytes);
slices!(write [T: Element] Vec<T>, [T: Element] Box<[T]>, [] BytesMut);

// SAFETY: the inner buffer never moves, and others can only share it.
unsafe impl<B: Buffer + Sync> Buffer for Arc<B> {
    #[inline]
    fn source(&self) -> Source<'_> {
        B::source(self)
    }
}

// SAFETY: the bytes and their description lie outside the handle, and last as long as it does.
unsafe impl Buffer for GpuBuffer {
    fn source(&self) -> Source<'_> {
        self.into()
    }
}

// SAFETY: as above. Other handles may lead to the bytes, but no reference can.
unsafe impl BufferMut for GpuBuffer {
    fn target(&mut self) -> Target<'_> {
        self.into()
    }
}

/// A request tells a scope's `()` from a buffer that it must keep alive by their sizes.
const fn check_size<B>() {
    assert!(size_of::<B>() > 0, "an owned buffer cannot be of a zero-sized type");
}

pub(crate) fn source_of<B: Buffer>(buffer: &mut B) -> Convertor {
    const { check_size::<B>() };
    buffer.source().convertor()
}

pub(crate) fn target_of<B: BufferMut>(buffer: &mut B) -> Convertor {
    const { check_size::<B>() };
    buffer.target().into_convertor()
}

/// A buffer into which the engine may have pointers. Moving a `Box` claims that nothing else points into
/// it, and moving this claims nothing.
pub(crate) struct Lent<B>(MaybeUninit<B>);

impl<B> Lent<B> {
    #[inline(always)]
    pub fn new(buffer: B) -> Self {
        Self(MaybeUninit::new(buffer))
    }

    #[inline(always)]
    pub fn get(&mut self) -> &mut B {
        // SAFETY: it is initialised for as long as it exists.
        unsafe { self.0.assume_init_mut() }
    }

    #[inline(always)]
    pub fn into_inner(self) -> B {
        // SAFETY: as above, and it is not dropped.
        unsafe { std::mem::ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Lent<B> {
    fn drop(&mut self) {
        // SAFETY: as for `get`, and it is not used again.
        unsafe { self.0.assume_init_drop() }
    }
}

/// A vector, of which only the blocks of a [`Strided`] layout travel. It derefs to all of it.
#[derive(Clone, Debug)]
pub struct Section<T> {
    data: Vec<T>,
    layout: Arc<Strided>,
}

impl<T: Element> Section<T> {
    /// Pairs a vector with a layout that fits it and does not overlap itself.
    pub fn new(mut data: Vec<T>, layout: Strided) -> Result<Self, LayoutError> {
        Target::strided(&mut data, &layout)?;
        Ok(Self { data, layout: layout.into() })
    }

    /// The whole vector.
    pub fn into_vec(self) -> Vec<T> {
        self.data
    }
}

impl<T> Deref for Section<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.data
    }
}

impl<T> DerefMut for Section<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.data
    }
}

// SAFETY: the vector and the layout are both on the heap.
unsafe impl<T: Element> Buffer for Section<T> {
    fn source(&self) -> Source<'_> {
        Source::strided(&self.data, &self.layout).expect("`new` checked the layout")
    }
}

// SAFETY: as above, and the vector is its own.
unsafe impl<T: Element> BufferMut for Section<T> {
    fn target(&mut self) -> Target<'_> {
        Target::strided(&mut self.data, &self.layout).expect("`new` checked the layout")
    }
}
