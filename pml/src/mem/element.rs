//! What a collective knows of the type of its elements.

use std::fmt::Debug;

use byway_btl::Element;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::number::{Kind, Number, is};

/// The size of an element, and a code by which the members of a group compare their types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ElementType {
    size: usize,
    code: u16,
}

/// The codes of numbers come first, then those of located numbers, then those of other types.
const FIRST_LOCATED: u16 = 16;
const FIRST_OPAQUE: u16 = 32;
const CODES: u16 = 2048;

impl ElementType {
    /// Plain bytes, which is also the type of `u8`.
    pub const BYTES: Self = Self { size: 1, code: Kind::U8 as u16 };

    /// The type of a `T`. One that is neither a number nor a located number is opaque.
    #[inline(always)]
    pub fn of<T: Element>() -> Self {
        let size = size_of::<T>();
        match (Kind::of::<T>(), located_kind::<T>()) {
            (Some(kind), _) => Self { size, code: kind as u16 },
            (_, Some(kind)) => Self { size, code: FIRST_LOCATED + kind as u16 },
            _ => Self::opaque(size),
        }
    }

    /// A type of which only the size is known.
    #[inline]
    pub const fn opaque(size: usize) -> Self {
        Self { size, code: FIRST_OPAQUE + (size % (CODES - FIRST_OPAQUE) as usize) as u16 }
    }

    /// The bytes in an element.
    #[inline(always)]
    pub const fn size(self) -> usize {
        self.size
    }

    /// A number below 2048. Each number and located number has its own, and plain bytes have 0.
    #[inline(always)]
    pub const fn code(self) -> u16 {
        self.code
    }
}

/// A number and where it was found, for the reductions that locate a minimum or a maximum.
///
/// The index is as wide as the number, so there is no padding: a `u32` beside `u32`, `i32` or `f32`,
/// and a `u64` beside `u64`, `i64` or `f64`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Located<T: Locatable> {
    /// The number.
    pub value: T,
    /// Its place, in whatever numbering the members share.
    pub index: T::Index,
}

/// A number of 32 or 64 bits, which can be [`Located`].
pub trait Locatable: Number {
    /// The unsigned integer of the same width.
    type Index: Number + Ord + Debug + Default + From<u32> + Into<u64>;
}

// SAFETY: only the types below are `Locatable`, since `Number` is sealed and the orphan rule covers
// the other numbers. Each is checked to leave no padding, and neither field has any of its own.
// The derive cannot prove that for a generic struct whose fields differ in type.
unsafe impl<T: Locatable> IntoBytes for Located<T> {
    fn only_derive_is_allowed_to_implement_this_trait() {}
}

macro_rules! locatable {
    ($($kind:ident: $type:ty, $index:ty;)*) => {
        $(impl Locatable for $type {
            type Index = $index;
        }

        const _: () = assert!(size_of::<Located<$type>>() == size_of::<$type>() + size_of::<$index>());)*

        /// The kind of the number, if `T` is a located one.
        #[inline(always)]
        fn located_kind<T: 'static>() -> Option<Kind> {
            $(if is::<T, Located<$type>>() { return Some(Kind::$kind) })*
            None
        }
    };
}

locatable! {
    U32: u32, u32;
    I32: i32, u32;
    F32: f32, u32;
    U64: u64, u64;
    I64: i64, u64;
    F64: f64, u64;
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn types_of_one_size_have_codes_of_their_own() {
        let types = [
            ElementType::of::<u64>(),
            ElementType::of::<i64>(),
            ElementType::of::<f64>(),
            ElementType::of::<Located<u32>>(),
            ElementType::of::<Located<f32>>(),
            ElementType::of::<[f32; 2]>(),
        ];
        assert_eq!(types.map(ElementType::size), [8; 6]);
        assert_eq!(HashSet::from(types.map(ElementType::code)).len(), 6);
        assert_eq!(types[5], ElementType::opaque(8));
        assert_eq!((ElementType::of::<u8>(), ElementType::BYTES.code()), (ElementType::BYTES, 0));
        assert!(Kind::ALL.len() <= FIRST_LOCATED.into());
        assert!((0..5000).all(|size| (32..2048).contains(&ElementType::opaque(size).code())));
    }
}
