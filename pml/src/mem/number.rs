//! The numbers that Byway combines, and the one definition of each operation on them.

use std::mem::discriminant;
#[cfg(target_arch = "x86_64")]
use std::mem::transmute_copy;

use byway_btl::Element;
use half::{bf16, f16};
use zerocopy::IntoBytes;

use crate::types::{Error, Result, Rights};

/// How an element of a window is combined with the origin's. Integers wrap, and floats round to the
/// nearest value, or to the even one of two.
///
/// In a collective, the lower ranks stand for the window, and the higher ones for the origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op<T> {
    /// Adds the origin's.
    Sum,
    /// Adds the origin's times this factor.
    ScaledSum(T),
    /// Multiplies by the origin's.
    Product,
    /// Takes the origin's if that is less.
    Min,
    /// Takes the origin's if that is greater.
    Max,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
    /// Takes the origin's.
    Replace,
    /// Takes the origin's if the element has the same bits as this value.
    ReplaceIf(T),
    /// Leaves the element alone, and stores nothing. A fetching call then reads it atomically.
    Read,
}

impl<T> Op<T> {
    /// Every operation, in the order of their codes.
    pub(super) fn all(scalar: T) -> [Self; 11]
    where
        T: Copy,
    {
        use Op::*;
        [Sum, ScaledSum(scalar), Product, Min, Max, And, Or, Xor, Replace, ReplaceIf(scalar), Read]
    }
}

impl<T: Number> Op<T> {
    /// What an element that is `old` becomes.
    #[doc(hidden)]
    #[inline(always)]
    pub fn apply(self, old: T, operand: T) -> T {
        let bitwise =
            |bits: fn(u64, u64) -> u64| T::from_word(bits(old.to_word(), operand.to_word()));
        match self {
            Self::Sum => old.plus(operand),
            Self::ScaledSum(factor) => old.plus(factor.times(operand)),
            Self::Product => old.times(operand),
            Self::Min if operand.is_below(old) => operand,
            Self::Max if old.is_below(operand) => operand,
            Self::And => bitwise(|a, b| a & b),
            Self::Or => bitwise(|a, b| a | b),
            Self::Xor => bitwise(|a, b| a ^ b),
            Self::Replace => operand,
            Self::ReplaceIf(expected) if old.to_word() == expected.to_word() => operand,
            Self::Min | Self::Max | Self::ReplaceIf(_) | Self::Read => old,
        }
    }

    /// Its place in [`Self::all`].
    #[inline(always)]
    pub(super) fn code(self) -> u8 {
        let is_it = |other: &Self| discriminant(other) == discriminant(&self);
        Self::all(T::new_zeroed()).iter().position(is_it).expect("every operation is listed") as u8
    }

    /// Applies it to each element of a vector.
    ///
    /// # Safety
    /// With `AVX`, the CPU must have AVX2 and F16C.
    #[inline(always)]
    pub(super) unsafe fn apply_to_each<const AVX: bool, V: AsMut<[T]> + AsRef<[T]> + Copy>(
        self,
        mut values: V,
        operands: V,
    ) -> V {
        #[cfg(target_arch = "x86_64")]
        if AVX && T::KIND == Kind::F16 && size_of::<V>() == size_of::<T::Vector>() {
            // SAFETY: the caller vouches for the CPU, and a `V` is sixteen `f16`s.
            unsafe {
                let (old, new) = (transmute_copy(&values), transmute_copy(&operands));
                match self {
                    Self::Sum => return transmute_copy(&f16c::plus(old, new)),
                    Self::ScaledSum(factor) => {
                        let scaled = f16c::times(transmute_copy(&[factor; 16]), new);
                        return transmute_copy(&f16c::plus(old, scaled));
                    }
                    Self::Product => return transmute_copy(&f16c::times(old, new)),
                    _ => {}
                }
            }
        }
        for (value, &operand) in values.as_mut().iter_mut().zip(operands.as_ref()) {
            *value = self.apply(*value, operand);
        }
        values
    }

    /// Whether an element that has gone from `old` to `new` is written. An operation that only picks
    /// one of two values stores nothing when it keeps the old.
    #[inline(always)]
    pub(crate) fn must_store(self, old: &[T], new: &[T]) -> bool {
        match self {
            Self::Read => false,
            Self::Min | Self::Max | Self::ReplaceIf(_) => old.as_bytes() != new.as_bytes(),
            _ => true,
        }
    }

    /// The right that it needs.
    #[inline(always)]
    pub(crate) fn right(self) -> Rights {
        if matches!(self, Self::Read) { Rights::READ } else { Rights::ATOMIC }
    }

    /// Refuses what makes no sense for the type.
    #[doc(hidden)]
    #[inline(always)]
    pub fn check(self) -> Result<()> {
        match self {
            Self::And | Self::Or | Self::Xor if !T::IS_INTEGER => {
                Err(Error::Misuse("a bitwise operation needs integers"))
            }
            _ => Ok(()),
        }
    }
}

/// An integer of 8 to 64 bits, or a float: `f32`, `f64`, [`f16`](struct@f16) or [`bf16`].
pub trait Number: Element + PartialOrd + sealed::Arithmetic {}

mod sealed {
    pub trait Arithmetic: Copy + 'static {
        const KIND: super::Kind;
        const IS_INTEGER: bool;
        /// The bits of the quiet NaN that has no sign and no payload. An integer has none.
        const PLAIN_NAN: u64;
        /// As many as fill a vector register.
        type Vector: AsMut<[Self]> + AsRef<[Self]> + Copy + 'static;

        fn plus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
        /// `<`, without a branch.
        fn is_below(self, other: Self) -> bool;
        fn is_not_a_number(self) -> bool;
        /// The bits, extended with zeros.
        fn to_word(self) -> u64;
        fn from_word(word: u64) -> Self;
    }
}

/// Passes the table of numbers to a macro: the name, the type, its bits, and its arithmetic. The
/// order is on the wire.
macro_rules! numbers {
    ($then:ident) => {
        $then! {
            U8: u8, u8, integer;
            I8: i8, u8, integer;
            U16: u16, u16, integer;
            I16: i16, u16, integer;
            U32: u32, u32, integer;
            I32: i32, u32, integer;
            U64: u64, u64, integer;
            I64: i64, u64, integer;
            F32: f32, u32, float(0x7fc0_0000);
            F64: f64, u64, float(0x7ff8 << 48);
            F16: half::f16, u16, half(0x7e00, f16::to_f32, f16::from_f32);
            Bf16: half::bf16, u16, half(0x7fc0, widen_bf16, round_to_bf16);
        }
    };
}
pub(super) use numbers;

macro_rules! arithmetic {
    (integer) => {
        arithmetic!(true, 0, |a, b| {
            plus: a.wrapping_add(b), times: a.wrapping_mul(b), is_below: a < b, is_nan: { _ = a; false }
        });
    };
    (float($nan:expr)) => {
        arithmetic!(false, $nan, |a, b| {
            plus: a + b, times: a * b, is_below: a < b, is_nan: a.is_nan()
        });
    };
    // An `f32` has more than twice the digits, so rounding to it first changes no sum or product.
    (half($nan:expr, $widen:path, $round:path)) => {
        arithmetic!(false, $nan, |a, b| {
            plus: $round($widen(a) + $widen(b)),
            times: $round($widen(a) * $widen(b)),
            is_below: (in_order(a.to_bits()) < in_order(b.to_bits())) & !a.is_nan() & !b.is_nan(),
            is_nan: a.is_nan()
        });
    };
    ($is_integer:literal, $nan:expr, |$a:ident, $b:ident| {
        plus: $plus:expr, times: $times:expr, is_below: $is_below:expr, is_nan: $is_nan:expr
    }) => {
        const IS_INTEGER: bool = $is_integer;
        const PLAIN_NAN: u64 = $nan;

        #[inline(always)]
        fn plus(self, $b: Self) -> Self { let $a = self; $plus }
        #[inline(always)]
        fn times(self, $b: Self) -> Self { let $a = self; $times }
        #[inline(always)]
        fn is_below(self, $b: Self) -> bool { let $a = self; $is_below }
        #[inline(always)]
        fn is_not_a_number(self) -> bool { let $a = self; $is_nan }
    };
}

macro_rules! define {
    ($($kind:ident: $type:ty, $bits:ty, $family:ident $(($($details:tt)*))?;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind { $($kind),* }

        impl Kind {
            pub(super) const ALL: &[Self] = &[$(Self::$kind),*];

            /// The bytes in a number.
            #[inline]
            pub(super) fn size(self) -> usize {
                match self { $(Self::$kind => size_of::<$type>()),* }
            }

            /// The kind of a type that is a number.
            #[inline(always)]
            pub(super) fn of<T: 'static>() -> Option<Self> {
                $(if is::<T, $type>() { return Some(Self::$kind) })*
                None
            }
        }

        $(impl Number for $type {}

        impl sealed::Arithmetic for $type {
            const KIND: Kind = Kind::$kind;
            type Vector = [Self; 32 / size_of::<Self>()];

            arithmetic!($family $(($($details)*))?);

            #[inline(always)]
            fn to_word(self) -> u64 { <$bits>::from_ne_bytes(self.to_ne_bytes()).into() }
            #[inline(always)]
            fn from_word(word: u64) -> Self { Self::from_ne_bytes((word as $bits).to_ne_bytes()) }
        })*
    };
}
numbers!(define);

#[inline(always)]
pub(super) fn is<T: 'static, U: 'static>() -> bool {
    std::any::TypeId::of::<T>() == std::any::TypeId::of::<U>()
}

/// An integer that sorts as the 16-bit float with these bits does. Both zeros give 0.
#[inline(always)]
fn in_order(bits: u16) -> i16 {
    let magnitude = bits as i16 & i16::MAX;
    if (bits as i16) < 0 { -magnitude } else { magnitude }
}

/// The `half` crate's conversions branch on NaNs, which keeps a loop from using vectors.
#[inline(always)]
fn widen_bf16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

/// Rounds a sum or product of two `bf16`s. If that is a NaN, its low half is zero, so it stays one.
#[inline(always)]
fn round_to_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    bf16::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
}

/// Whether the CPU can run the loops that are compiled for AVX2 and F16C.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn has_avx() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// Arithmetic on sixteen `f16`s. The compiler does not find these conversions by itself.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    macro_rules! operation {
        ($name:ident, $instruction:ident) => {
            #[inline]
            #[target_feature(enable = "avx2,f16c")]
            pub fn $name([a, b]: [__m128i; 2], [c, d]: [__m128i; 2]) -> [__m128i; 2] {
                let eight = |left, right| {
                    let wide = $instruction(_mm256_cvtph_ps(left), _mm256_cvtph_ps(right));
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(wide)
                };
                [eight(a, c), eight(b, d)]
            }
        };
    }
    operation!(plus, _mm256_add_ps);
    operation!(times, _mm256_mul_ps);
}
