//! The vector loops that combine an origin's numbers with a window's.
//!
//! The window's lock makes them atomic, so the loops need no atomic instruction; a put may still race
//! with them. The same source is compiled for AVX2 and for the baseline, and the CPU picks between them.

use byway_btl::{Atomic, Blocks, Convertor};
use byway_process::racy::{Place, load, store};

use super::number::{Kind, Number, Op, numbers};
use crate::types::{Result, Rights};
use crate::wire::ReductionWords;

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

    /// The bytes in an element.
    pub fn element(self) -> usize {
        self.kind.size()
    }

    /// Combines each element of `to` with its match in `from`.
    ///
    /// # Safety
    /// `to` must be writable and `from` readable, and their blocks whole elements.
    pub(crate) unsafe fn apply(self, to: Convertor, from: Convertor) {
        macro_rules! by_kind {
            ($($kind:ident: $type:ty, $bits:ty, $family:ident $(($($details:tt)*))?;)*) => {
                match self.kind {
                    $(Kind::$kind => to.zip(from, |it| combine::<$type>(self.op(), it))),*
                }
            };
        }
        // SAFETY: passed on to the caller.
        unsafe { numbers!(by_kind) }
    }

    /// Erases the type of an operation, which must make sense for that type.
    pub fn of<T: Number>(op: Op<T>) -> Result<Self> {
        op.check()?;
        let scalar =
            if let Op::ScaledSum(it) | Op::ReplaceIf(it) = op { it } else { T::new_zeroed() };
        Ok(Self { kind: T::KIND, code: op.code(), scalar: scalar.to_word() })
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
    if super::number::has_avx() {
        // SAFETY: the CPU has AVX2 and F16C, and the caller vouches for the blocks.
        return unsafe { combine_avx2(op, blocks) };
    }
    // SAFETY: passed on to the caller.
    unsafe { combine_portably::<T, false>(op, blocks) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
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
        let values = op.apply_to_each::<AVX, V>(old, operands);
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
        check(|it| it);
        check(|it| half::f16::from_f32(f32::from(it) / 3.0));
        check(|it| half::bf16::from_f32(f32::from(it) / 3.0));
    }

    fn check<T: Number + std::fmt::Debug>(number: fn(i16) -> T) {
        for op in Op::all(number(-3)).into_iter().filter(|op| op.check().is_ok()) {
            assert_eq!(
                Reduction::read(Reduction::of(op).unwrap().describe()).unwrap().op::<T>(),
                op
            );
            let operands: Vec<T> = (0..70).map(|i| number(i * 7 - 200)).collect();
            let old: Vec<T> = (0..70).map(|i| number(i % 9 - 5)).collect();
            let expected: Vec<_> =
                old.iter().zip(&operands).map(|(&a, &b)| op.apply(a, b)).collect();
            for kernel in [combine::<T>, combine_portably::<T, false>] {
                let mut values = old.clone();
                let (from, to) = (operands.as_ptr().cast(), values.as_mut_ptr().cast());
                // SAFETY: both vectors hold two blocks of 35 elements of two bytes.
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
