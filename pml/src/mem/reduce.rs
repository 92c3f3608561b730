//! The operations that combine an origin's numbers with a window's, and their vector loops.
//!
//! The window's lock makes them atomic, so the loops need no atomic instruction; a put may still race
//! with them. The same source is compiled for AVX2 and for the baseline, and the CPU picks between them.

use byway_btl::{Atomic, Blocks, Convertor, Element};
use byway_process::racy::{Place, load, store};
use zerocopy::IntoBytes;

use crate::types::{Error, Result, Rights};
use crate::wire::ReductionWords;

/// How an element of a window is combined with the origin's. Integers wrap.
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
    fn all(scalar: T) -> [Self; 11]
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
            Self::Min if operand < old => operand,
            Self::Max if operand > old => operand,
            Self::And => bitwise(|a, b| a & b),
            Self::Or => bitwise(|a, b| a | b),
            Self::Xor => bitwise(|a, b| a ^ b),
            Self::Replace => operand,
            Self::ReplaceIf(expected) if old.to_word() == expected.to_word() => operand,
            Self::Min | Self::Max | Self::ReplaceIf(_) | Self::Read => old,
        }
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

/// An integer of 8 to 64 bits, or a float.
pub trait Number: Element + PartialOrd + sealed::Arithmetic {}

mod sealed {
    pub trait Arithmetic: Sized + 'static {
        const KIND: super::Kind;
        const IS_INTEGER: bool;
        /// As many as fill a vector register.
        type Vector: AsMut<[Self]> + AsRef<[Self]> + Copy + 'static;

        fn plus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
        /// The bits, extended with zeros.
        fn to_word(self) -> u64;
        fn from_word(word: u64) -> Self;
    }
}

macro_rules! numbers {
    ($($kind:ident: $type:ty, $bits:ty, $is_integer:literal, $plus:path, $times:path;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind { $($kind),* }

        $(impl Number for $type {}

        impl sealed::Arithmetic for $type {
            const KIND: Kind = Kind::$kind;
            const IS_INTEGER: bool = $is_integer;
            type Vector = [Self; 32 / size_of::<Self>()];

            #[inline(always)]
            fn plus(self, other: Self) -> Self { $plus(self, other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { $times(self, other) }
            #[inline(always)]
            fn to_word(self) -> u64 { <$bits>::from_ne_bytes(self.to_ne_bytes()).into() }
            #[inline(always)]
            fn from_word(word: u64) -> Self { Self::from_ne_bytes((word as $bits).to_ne_bytes()) }
        })*

        impl Kind {
            const ALL: &[Self] = &[$(Self::$kind),*];
        }

        impl Reduction {
            /// The bytes in an element.
            pub fn element(self) -> usize {
                match self.kind { $(Kind::$kind => size_of::<$type>()),* }
            }

            /// Combines each element of `to` with its match in `from`.
            ///
            /// # Safety
            /// `to` must be writable and `from` readable, and their blocks whole elements.
            pub(crate) unsafe fn apply(self, to: Convertor, from: Convertor) {
                // SAFETY: passed on to the caller.
                unsafe {
                    match self.kind {
                        $(Kind::$kind => to.zip(from, |it| combine::<$type>(self.op(), it))),*
                    }
                }
            }
        }
    };
}

numbers! {
    U8: u8, u8, true, u8::wrapping_add, u8::wrapping_mul;
    I8: i8, u8, true, i8::wrapping_add, i8::wrapping_mul;
    U16: u16, u16, true, u16::wrapping_add, u16::wrapping_mul;
    I16: i16, u16, true, i16::wrapping_add, i16::wrapping_mul;
    U32: u32, u32, true, u32::wrapping_add, u32::wrapping_mul;
    I32: i32, u32, true, i32::wrapping_add, i32::wrapping_mul;
    U64: u64, u64, true, u64::wrapping_add, u64::wrapping_mul;
    I64: i64, u64, true, i64::wrapping_add, i64::wrapping_mul;
    F32: f32, u32, false, std::ops::Add::add, std::ops::Mul::mul;
    F64: f64, u64, false, std::ops::Add::add, std::ops::Mul::mul;
}

/// An operation and the type that it works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    kind: Kind,
    code: u8,
    scalar: u64,
}

impl Reduction {
    /// The right that it needs.
    pub(crate) fn right(self) -> Rights {
        self.op::<u8>().right()
    }

    /// Erases the type of an operation, which must make sense for that type.
    pub fn of<T: Number>(op: Op<T>) -> Result<Self> {
        op.check()?;
        let scalar =
            if let Op::ScaledSum(it) | Op::ReplaceIf(it) = op { it } else { T::new_zeroed() };
        let is_it = |other: &Op<T>| std::mem::discriminant(other) == std::mem::discriminant(&op);
        let code = Op::all(scalar).iter().position(is_it).expect("every operation is listed");
        Ok(Self { kind: T::KIND, code: code as u8, scalar: scalar.to_word() })
    }

    fn op<T: Number>(self) -> Op<T> {
        Op::all(T::from_word(self.scalar))[usize::from(self.code)]
    }

    pub(crate) fn describe(self) -> ReductionWords {
        ReductionWords { kind: self.kind as u8, code: self.code, scalar: self.scalar.to_le_bytes() }
    }

    pub(crate) fn read(ReductionWords { kind, code, scalar }: ReductionWords) -> Option<Self> {
        Op::all(()).get(usize::from(code))?;
        Some(Self {
            kind: *Kind::ALL.get(usize::from(kind))?,
            code,
            scalar: u64::from_le_bytes(scalar),
        })
    }

    /// The one atomic by which a NIC does this to a 64-bit word, if there is one.
    pub(crate) fn as_atomic(self, operand: u64) -> Option<Atomic> {
        match (self.kind, self.op::<u64>()) {
            (Kind::U64 | Kind::I64, Op::Sum) => Some(Atomic::FetchAdd(operand)),
            (Kind::U64 | Kind::I64 | Kind::F64, Op::ReplaceIf(expected)) => {
                Some(Atomic::CompareSwap { expected, new: operand })
            }
            _ => None,
        }
    }
}

/// # Safety
/// The blocks must be valid, and whole elements.
unsafe fn combine<T: Number>(op: Op<T>, blocks: Blocks) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the CPU has AVX2, and the caller vouches for the blocks.
        return unsafe { combine_avx2(op, blocks) };
    }
    // SAFETY: passed on to the caller.
    unsafe { combine_portably::<T, false>(op, blocks) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn combine_avx2<T: Number>(op: Op<T>, blocks: Blocks) {
    // SAFETY: passed on to the caller.
    unsafe { combine_portably::<T, true>(op, blocks) }
}

/// Names the operation again in each arm, so that each gets a loop of its own.
#[inline(always)]
unsafe fn combine_portably<T: Number, const AVX: bool>(op: Op<T>, blocks: Blocks) {
    // SAFETY: passed on to the caller.
    unsafe {
        match op {
            Op::Sum => sweep::<T, AVX>(Op::<T>::Sum, blocks),
            Op::ScaledSum(factor) => sweep::<T, AVX>(Op::ScaledSum(factor), blocks),
            Op::Product => sweep::<T, AVX>(Op::<T>::Product, blocks),
            Op::Min => sweep::<T, AVX>(Op::<T>::Min, blocks),
            Op::Max => sweep::<T, AVX>(Op::<T>::Max, blocks),
            Op::And => sweep::<T, AVX>(Op::<T>::And, blocks),
            Op::Or => sweep::<T, AVX>(Op::<T>::Or, blocks),
            Op::Xor => sweep::<T, AVX>(Op::<T>::Xor, blocks),
            Op::Replace => sweep::<T, AVX>(Op::<T>::Replace, blocks),
            Op::ReplaceIf(expected) => sweep::<T, AVX>(Op::ReplaceIf(expected), blocks),
            Op::Read => {}
        }
    }
}

/// Short blocks get loops of their own, in which the length is a constant.
#[inline(always)]
unsafe fn sweep<T: Number, const AVX: bool>(op: Op<T>, blocks: Blocks) {
    // SAFETY: passed on to the caller.
    unsafe {
        match blocks.len {
            len if len == size_of::<T>() => blocks.for_each_short(
                #[inline(always)]
                |from, to| step::<T, [T; 1], AVX>(op, from, to),
            ),
            64 => sweep_blocks::<T, AVX>(op, blocks, 64),
            len => sweep_blocks::<T, AVX>(op, blocks, len),
        }
    }
}

#[inline(always)]
unsafe fn sweep_blocks<T: Number, const AVX: bool>(op: Op<T>, blocks: Blocks, len: usize) {
    let width = size_of::<T::Vector>();
    // SAFETY: each access lies within its block, and needs no alignment.
    blocks.for_each(
        #[inline(always)]
        |from, to| unsafe {
            let mut at = 0;
            while at + width <= len {
                step::<T, T::Vector, AVX>(op, from.add(at), to.add(at));
                at += width;
            }
            while at < len {
                step::<T, [T; 1], AVX>(op, from.add(at), to.add(at));
                at += size_of::<T>();
            }
        },
    );
}

/// Combines one array of elements, `V`.
#[inline(always)]
unsafe fn step<T: Number, V: AsMut<[T]> + AsRef<[T]> + Copy + 'static, const AVX: bool>(
    op: Op<T>,
    from: impl Place,
    to: impl Place,
) {
    // SAFETY: the caller vouches for a `V` at each, and any bits are one.
    unsafe {
        let (operands, old) = (load::<V, AVX>(from), load::<V, AVX>(to));
        let mut values = old;
        for (value, &operand) in values.as_mut().iter_mut().zip(operands.as_ref()) {
            *value = op.apply(*value, operand);
        }
        if op.must_store(old.as_ref(), values.as_ref()) {
            store::<V, AVX>(to, values);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_portable_loops_match_the_chosen_ones_and_each_operation_survives_the_wire() {
        for op in Op::all(-3_i16) {
            assert_eq!(
                Reduction::read(Reduction::of(op).unwrap().describe()).unwrap().op::<i16>(),
                op
            );
            let operands: Vec<i16> = (0..70).map(|i| i * 7 - 200).collect();
            let old: Vec<i16> = (0..70).map(|i| i % 9 - 5).collect();
            let expected: Vec<_> =
                old.iter().zip(&operands).map(|(&a, &b)| op.apply(a, b)).collect();
            for kernel in [combine::<i16>, combine_portably::<i16, false>] {
                let mut values = old.clone();
                let (from, to) = (operands.as_ptr().cast(), values.as_mut_ptr().cast());
                // SAFETY: both vectors hold two blocks of 35 elements.
                unsafe {
                    kernel(
                        op,
                        Blocks { from, to, from_stride: 70, to_stride: 70, len: 70, count: 2 },
                    )
                };
                assert_eq!(values, expected, "{op:?}");
            }
        }
    }
}
