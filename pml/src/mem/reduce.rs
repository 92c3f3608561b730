//! The vector loops that combine an origin's numbers with a window's.
//!
//! The window's lock makes them atomic, so the loops need no atomic instruction; a put may still race
//! with them. The same source is compiled for AVX2 and for the baseline, and the CPU picks between them.

use byway_btl::{Atomic, Blocks, Convertor};
use byway_process::racy::{Place, load, store};

use super::number::{Kind, Number, Op, numbers};
use crate::types::{Result, Rights};
use crate::wire::ReductionWords;

/// On the wire, this is added to the code of a reduction that is [unaligned](Reduction::unaligned).
const UNALIGNED: u8 = 0x80;
/// The code on the wire of a custom reduction, whose own code is the scalar.
const CUSTOM: u8 = 0xff;
/// The bytes of elements that are gathered at a time.
const GATHERED: usize = 2048;

/// A front end's own operations and types for accumulates, each of which it names by a code. A window's
/// [owner](crate::Memory::with_reductions) and its origins must have the same.
#[derive(Debug)]
pub struct CustomReductions {
    /// The bytes in an element, which are at most 255, if there is such a code. The code may be a peer's.
    pub element: fn(code: u64) -> Option<usize>,
    /// Combines packed operands into as many packed values, none of which need be aligned. It runs under the window's
    /// mutex, on any thread, and must not panic.
    pub combine: fn(code: u64, values: &mut [u8], operands: &[u8]),
}

/// An operation and the type that it works on.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    kind: Kind,
    code: u8,
    element: u8,
    /// Its elements may lie anywhere, and span blocks, since they are gathered before they are combined.
    is_unaligned: bool,
    scalar: u64,
    custom: Option<&'static CustomReductions>,
}

impl Reduction {
    /// The right that it needs.
    pub(crate) fn right(self) -> Rights {
        self.op::<u8>().right()
    }

    /// The bytes in an element.
    pub fn element(self) -> usize {
        self.element.into()
    }

    /// What the offset and the length of each of its blocks must be a multiple of.
    pub(crate) fn alignment(self) -> usize {
        if self.is_unaligned { 1 } else { self.element() }
    }

    /// The most bytes of whole elements that fit in `len`.
    #[inline(always)]
    pub(crate) fn whole(self, len: usize) -> usize {
        if self.is_unaligned { len - len % self.element() } else { len & !(self.element() - 1) }
    }

    /// The same, for elements at any offset of a window. It is slower, and a NIC's atomics cannot do it.
    pub fn unaligned(self) -> Self {
        Self { is_unaligned: true, ..self }
    }

    pub(crate) fn is_unaligned(self) -> bool {
        self.is_unaligned
    }

    /// The one of a set that has this code, if there is one. It is [unaligned](Self::unaligned).
    pub fn custom(set: &'static CustomReductions, code: u64) -> Option<Self> {
        let element = (set.element)(code)?.try_into().ok().filter(|&it| it > 0)?;
        Some(Self { element, custom: Some(set), ..Self::new(Kind::U8, 0, code).unaligned() })
    }

    #[inline]
    fn new(kind: Kind, code: u8, scalar: u64) -> Self {
        Self { kind, code, element: kind.size() as u8, is_unaligned: false, scalar, custom: None }
    }

    /// Combines each element of `to` with its match in `from`.
    ///
    /// # Safety
    /// `to` must be writable and `from` readable. Each must be whole elements, in blocks that are
    /// [aligned](Self::alignment).
    #[inline]
    pub(crate) unsafe fn apply(self, to: Convertor, from: Convertor) {
        // SAFETY: passed on to the caller.
        unsafe {
            if self.is_unaligned {
                self.apply_gathered(to, from)
            } else {
                self.apply_in_place(to, from)
            }
        }
    }

    /// It stores nothing where nothing changes, as in a read.
    #[cold]
    unsafe fn apply_gathered(self, mut to: Convertor, mut from: Convertor) {
        let [mut old, mut new, mut operands] = [[0_u8; GATHERED]; 3];
        let run = |bytes: &mut [u8]| Convertor::contiguous(bytes.as_mut_ptr(), bytes.len());
        while to.remaining() > 0 {
            let len = to.remaining().min(self.whole(GATHERED));
            let (old, new, operands) = (&mut old[..len], &mut new[..len], &mut operands[..len]);
            // SAFETY: the caller vouches for `len` more bytes on each side, which are whole elements.
            unsafe {
                let mut place = to.slice(0, len);
                to.pack(old.as_mut_ptr(), len);
                from.pack(operands.as_mut_ptr(), len);
                new.copy_from_slice(old);
                match self.custom {
                    Some(set) => (set.combine)(self.scalar, new, operands),
                    None => self.apply_in_place(run(new), run(operands)),
                }
                if new != old {
                    place.unpack(new);
                }
            }
        }
    }

    unsafe fn apply_in_place(self, to: Convertor, from: Convertor) {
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
        Ok(Self::new(T::KIND, op.code(), scalar.to_word()))
    }

    fn op<T: Number>(self) -> Op<T> {
        Op::all(T::from_word(self.scalar))[usize::from(self.code)]
    }

    pub(crate) fn describe(self) -> ReductionWords {
        let code = match self.custom {
            Some(_) => CUSTOM,
            None => self.code | if self.is_unaligned { UNALIGNED } else { 0 },
        };
        ReductionWords { kind: self.kind as u8, code, scalar: self.scalar.to_le_bytes() }
    }

    pub(crate) fn read(
        ReductionWords { kind, code, scalar }: ReductionWords,
        custom: Option<&'static CustomReductions>,
    ) -> Option<Self> {
        let scalar = u64::from_le_bytes(scalar);
        if code == CUSTOM {
            return Self::custom(custom?, scalar);
        }
        let (code, is_unaligned) = (code & !UNALIGNED, code >= UNALIGNED);
        Op::all(()).get(usize::from(code))?;
        Some(Self { is_unaligned, ..Self::new(*Kind::ALL.get(usize::from(kind))?, code, scalar) })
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

    #[test]
    fn a_custom_reduction_gets_whole_elements_from_any_blocks_and_needs_its_set_at_the_owner() {
        static REVERSING: CustomReductions = CustomReductions {
            element: |code| (code == 7).then_some(3),
            combine: |_, values, operands| {
                values.copy_from_slice(operands);
                values.chunks_mut(3).for_each(<[u8]>::reverse);
            },
        };
        assert!(Reduction::custom(&REVERSING, 8).is_none());
        let words = Reduction::custom(&REVERSING, 7).unwrap().describe();
        assert!(Reduction::read(words, None).is_none());
        let (mut window, mut operands) = (vec![0_u8; 6000], [1_u8, 2, 3].repeat(1000));
        let every_other = byway_btl::Strided::of::<u8>(1, &[(3000, 2)]).unwrap();
        let to = Convertor::strided(window.as_mut_ptr(), &every_other);
        let from = Convertor::contiguous(operands.as_mut_ptr(), 3000);
        // SAFETY: each side is 1,000 elements within its vector.
        unsafe { Reduction::read(words, Some(&REVERSING)).unwrap().apply(to, from) };
        assert_eq!(window, [3, 0, 2, 0, 1, 0].repeat(1000));
    }

    fn check<T: Number + std::fmt::Debug>(number: fn(i16) -> T) {
        for op in Op::all(number(-3)).into_iter().filter(|op| op.check().is_ok()) {
            assert_eq!(
                Reduction::read(Reduction::of(op).unwrap().describe(), None).unwrap().op::<T>(),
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
