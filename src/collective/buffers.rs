//! The buffers that a collective can borrow or own.

use byway_btl::Convertor;
use byway_pml::Buffers;

use crate::buffer::{source_of, target_of};
use crate::{Buffer, BufferMut, Element, GpuBuffer, Ownable, Source, Target};

/// What a collective can read elements of type `T` from: a slice, an array or a vector of them, or the bytes of a
/// [`Source`] or a [`GpuBuffer`].
pub trait Input<'a, T>: Into<Source<'a>> {}

impl<'a, T: Element> Input<'a, T> for &'a [T] {}
impl<'a, T: Element, const N: usize> Input<'a, T> for &'a [T; N] {}
impl<'a, T: Element> Input<'a, T> for &'a Vec<T> {}
impl<'a, T> Input<'a, T> for &'a GpuBuffer {}
impl<'a, T> Input<'a, T> for Source<'a> {}

/// What a collective can write them to: the same, borrowed mutably, or a [`Target`].
pub trait Output<'a, T>: Into<Target<'a>> {}

impl<'a, T: Element> Output<'a, T> for &'a mut [T] {}
impl<'a, T: Element, const N: usize> Output<'a, T> for &'a mut [T; N] {}
impl<'a, T: Element> Output<'a, T> for &'a mut Vec<T> {}
impl<'a, T> Output<'a, T> for &'a mut GpuBuffer {}
impl<'a, T> Output<'a, T> for Target<'a> {}

mod sealed {
    use super::{Buffer, BufferMut, Buffers, Pair};

    pub trait Borrowed<'a, T> {
        fn buffers(self) -> Buffers;
    }

    pub trait Owned {
        fn buffers(&mut self) -> Buffers;
    }

    impl<B: BufferMut> super::Owned for B {}
    impl<I: Buffer, O: BufferMut> super::Owned for Pair<I, O> {}
}

/// The buffers that a collective borrows: `(input, output)`, an [`Output`] alone to work in place, or `()`.
pub trait Borrowed<'a, T>: sealed::Borrowed<'a, T> {}

impl<'a, T, B: sealed::Borrowed<'a, T>> Borrowed<'a, T> for B {}

/// Describes borrowed buffers, and gives up the borrow.
#[inline]
pub(crate) fn describe<'a, T>(buffers: impl Borrowed<'a, T>) -> Buffers {
    buffers.buffers()
}

#[inline]
fn in_place(output: Convertor) -> Buffers {
    Buffers { input: None, output }
}

impl<T> sealed::Borrowed<'_, T> for () {
    fn buffers(self) -> Buffers {
        Buffers::NONE
    }
}

impl<'a, T, I: Input<'a, T>, O: Output<'a, T>> sealed::Borrowed<'a, T> for (I, O) {
    #[inline]
    fn buffers(self) -> Buffers {
        Buffers { input: Some(self.0.into().convertor()), output: self.1.into().into_convertor() }
    }
}

macro_rules! borrowed_in_place {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<'a, T: Element, $($generics)*> sealed::Borrowed<'a, T> for $type {
            #[inline]
            fn buffers(self) -> Buffers {
                in_place(Target::from(self).into_convertor())
            }
        }
    )*};
}

borrowed_in_place!([] &'a mut [T], [const N: usize] &'a mut [T; N], [] &'a mut Vec<T>, [] &'a mut GpuBuffer, [] Target<'a>);

/// The buffers that a collective's request owns: a [`Pair`], or one [`BufferMut`] to work in place. Their bytes are
/// taken as elements of the collective's type.
pub trait Owned: sealed::Owned + Ownable {}

/// Describes owned buffers, which must then be left alone until the call has an outcome.
pub(crate) fn describe_owned<B: Owned>(buffers: &mut B) -> Buffers {
    buffers.buffers()
}

/// A collective's two buffers, which its request owns.
#[derive(Clone, Debug)]
pub struct Pair<I, O> {
    /// What this member gives.
    pub input: I,
    /// Where its result goes.
    pub output: O,
}

impl<I: Buffer, O: BufferMut> Ownable for Pair<I, O> {}

impl<B: BufferMut> sealed::Owned for B {
    fn buffers(&mut self) -> Buffers {
        in_place(target_of(self))
    }
}

impl<I: Buffer, O: BufferMut> sealed::Owned for Pair<I, O> {
    fn buffers(&mut self) -> Buffers {
        Buffers { input: Some(source_of(&mut self.input)), output: target_of(&mut self.output) }
    }
}
