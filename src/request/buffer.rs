//! Buffers that a request can own.
//!
//! Their bytes stay put when the buffer itself is moved, which is why the traits are sealed.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::{Element, LayoutError, Source, Strided, Target};

pub(crate) mod sealed {
    use crate::{Source, Target};

    pub trait Read {
        fn source(&self) -> Source<'_>;
    }

    pub trait Write {
        fn target(&mut self) -> Target<'_>;
    }
}

/// What a [`Request`](crate::Request) can own and send from: a `Vec`, a [`Section`], a
/// [`Registered`](crate::Registered), an `Arc` of any of those, or an `Arc<[T]>`.
pub trait Buffer: sealed::Read + Send + 'static {}

/// What a [`Request`](crate::Request) can own and receive into: a `Vec`, up to its length, a
/// [`Section`] or a [`Registered`](crate::Registered).
pub trait BufferMut: Buffer + sealed::Write {}

impl<B: sealed::Read + Send + 'static> Buffer for B {}
impl<B: Buffer + sealed::Write> BufferMut for B {}

impl<T: Element> sealed::Read for Vec<T> {
    #[inline]
    fn source(&self) -> Source<'_> {
        self.into()
    }
}

impl<T: Element> sealed::Write for Vec<T> {
    #[inline]
    fn target(&mut self) -> Target<'_> {
        self.into()
    }
}

impl<T: Element> sealed::Read for Arc<[T]> {
    #[inline]
    fn source(&self) -> Source<'_> {
        self[..].into()
    }
}

impl<B: sealed::Read> sealed::Read for Arc<B> {
    #[inline]
    fn source(&self) -> Source<'_> {
        B::source(self)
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

impl<T: Element> sealed::Read for Section<T> {
    fn source(&self) -> Source<'_> {
        Source::strided(&self.data, &self.layout).expect("`new` checked the layout")
    }
}

impl<T: Element> sealed::Write for Section<T> {
    fn target(&mut self) -> Target<'_> {
        Target::strided(&mut self.data, &self.layout).expect("`new` checked the layout")
    }
}
