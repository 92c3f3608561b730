//! The vector loops of the built-in reductions of collectives.
//!
//! They work on memory that nothing else is using. The same source is compiled for AVX2 and for the
//! baseline, and every version gives the same bits. CPUs differ in which NaN an addition gives, so
//! each NaN in a result is replaced by one plain NaN.

use super::element::{Locatable, Located};
use super::number::{Kind, Number, Op, numbers};

/// Two runs of elements to combine, and the place for the result. None need be aligned.
#[derive(Clone, Copy, Debug)]
pub struct Combination {
    /// The operands of the lower ranks.
    pub left: *const u8,
    /// The operands of the higher ranks.
    pub right: *const u8,
    /// The results. This is `left`, `right`, or apart from both.
    pub to: *mut u8,
    /// The bytes in each of the three.
    pub len: usize,
}

// SAFETY: it only holds addresses. Whoever follows them vouches for them.
unsafe impl Send for Combination {}

impl Combination {
    /// Combines each element with a function.
    ///
    /// # Safety
    /// It must be valid, and of whole elements of type `T`, of which any bits must be one.
    pub unsafe fn apply<T: Copy>(self, function: impl Fn(T, T) -> T) {
        let (left, right, to) =
            (self.left.cast::<T>(), self.right.cast::<T>(), self.to.cast::<T>());
        for at in 0..self.len.checked_div(size_of::<T>()).unwrap_or(0) {
            // SAFETY: each access lies within the combination.
            unsafe {
                let (left, right) = (left.add(at).read_unaligned(), right.add(at).read_unaligned());
                to.add(at).write_unaligned(function(left, right));
            }
        }
    }
}

/// A loop, whose caller vouches for the [`Combination`] and that it holds whole elements.
pub type Kernel = unsafe fn(Combination);

/// The operations that have a loop for each number, in the order of [`LOOPS`].
const SUM: usize = 0;
const PRODUCT: usize = 1;
const MIN: usize = 2;
const MAX: usize = 3;
/// The operations that treat all integers as bytes.
const AND: usize = 4;
const OR: usize = 5;
const XOR: usize = 6;

/// A loop for the baseline, and one for this architecture's wider vectors if it has any.
#[derive(Clone, Copy)]
struct Versions {
    portable: Kernel,
    #[cfg(target_arch = "x86_64")]
    avx: Kernel,
}

impl Versions {
    const fn of<S: Step>() -> Self {
        Self {
            portable: sweep::<S, false>,
            #[cfg(target_arch = "x86_64")]
            avx: sweep_avx::<S>,
        }
    }

    #[inline(always)]
    fn best(&self) -> Kernel {
        #[cfg(target_arch = "x86_64")]
        if super::number::has_avx() {
            return self.avx;
        }
        self.portable
    }
}

macro_rules! loops {
    ($($kind:ident: $type:ty, $bits:ty, $family:ident $(($($details:tt)*))?;)*) => {
        [$([
            Versions::of::<Plain<$type, SUM>>(),
            Versions::of::<Plain<$type, PRODUCT>>(),
            Versions::of::<Plain<$type, MIN>>(),
            Versions::of::<Plain<$type, MAX>>(),
        ]),*]
    };
}

/// These are tables so that the loops are compiled once, and not in each crate that uses them.
static LOOPS: [[Versions; 4]; Kind::ALL.len()] = numbers!(loops);
static BITWISE: [Versions; 3] = [
    Versions::of::<Plain<u8, AND>>(),
    Versions::of::<Plain<u8, OR>>(),
    Versions::of::<Plain<u8, XOR>>(),
];

/// The loop of an operation. That of a scaled sum only adds, and `ReplaceIf` has none.
#[inline(always)]
pub fn for_op<T: Number>(op: Op<T>) -> Option<Kernel> {
    let own = &LOOPS[T::KIND as usize];
    let versions = match op {
        Op::Sum | Op::ScaledSum(_) => &own[SUM],
        Op::Product => &own[PRODUCT],
        Op::Min => &own[MIN],
        Op::Max => &own[MAX],
        Op::And => &BITWISE[0],
        Op::Or => &BITWISE[1],
        Op::Xor => &BITWISE[2],
        Op::Replace => return Some(keep::<false>),
        Op::Read => return Some(keep::<true>),
        Op::ReplaceIf(_) => return None,
    };
    Some(versions.best())
}

/// The loop that finds the least value, or else the greatest.
#[inline]
pub fn for_extreme<T: Locatable, const LEAST: bool>() -> Kernel {
    const { Versions::of::<Extreme<T, LEAST>>() }.best()
}

/// Multiplies numbers by the one whose bits are `factor`.
///
/// # Safety
/// `numbers` must be writable, and hold whole numbers of that kind.
pub unsafe fn scale(kind: Kind, factor: u64, numbers: *mut [u8]) {
    let bits = 8 * kind.size() as u32;
    // The multiplier has a 1 at the start of each number in a word.
    let factors = [factor * (u64::MAX / (u64::MAX >> (64 - bits))); 64];
    let multiply = LOOPS[kind as usize][PRODUCT].best();
    for at in (0..numbers.len()).step_by(size_of_val(&factors)) {
        let len = (numbers.len() - at).min(size_of_val(&factors));
        // SAFETY: these bytes are within the numbers, and there are as many of the factors.
        unsafe {
            let to = numbers.cast::<u8>().add(at);
            multiply(Combination { left: to, right: factors.as_ptr().cast(), to, len });
        }
    }
}

/// Takes one side whole.
unsafe fn keep<const LEFT: bool>(Combination { left, right, to, len }: Combination) {
    let from = if LEFT { left } else { right };
    if from != to.cast_const() {
        // SAFETY: the caller vouches for both, which are apart unless they are the same.
        unsafe { to.copy_from_nonoverlapping(from, len) };
    }
}

/// How arrays of one type are combined. Any bytes are an `Element` or a `Vector`.
trait Step {
    type Element: Copy;
    type Vector: Array<Self::Element>;

    /// # Safety
    /// With `AVX`, the CPU must have AVX2 and F16C.
    unsafe fn step<const AVX: bool, V: Array<Self::Element>>(left: V, right: V) -> V;
}

trait Array<T>: AsMut<[T]> + AsRef<[T]> + Copy {}

impl<T, V: AsMut<[T]> + AsRef<[T]> + Copy> Array<T> for V {}

/// An [`Op`]. A NaN on either side gives a NaN, from `Min` and `Max` too: otherwise a NaN could
/// hide the greatest number and then be dropped itself, which would leave a wrong one.
struct Plain<T, const OP: usize>(T);

impl<T: Number, const OP: usize> Step for Plain<T, OP> {
    type Element = T;
    type Vector = T::Vector;

    #[inline(always)]
    unsafe fn step<const AVX: bool, V: Array<T>>(left: V, right: V) -> V {
        let op = const { [Op::Sum, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor][OP] };
        // SAFETY: passed on to the caller.
        let mut results = unsafe { op.apply_to_each::<AVX, V>(left, right) };
        if !T::IS_INTEGER {
            for (result, right) in results.as_mut().iter_mut().zip(right.as_ref()) {
                let is_nan = result.is_not_a_number() | (OP >= MIN && right.is_not_a_number());
                *result = if is_nan { T::from_word(T::PLAIN_NAN) } else { *result };
            }
        }
        results
    }
}

/// Takes the more extreme of two located numbers. A NaN beats any number, and a tie takes the lower index.
struct Extreme<T, const LEAST: bool>(T);

impl<T: Locatable, const LEAST: bool> Step for Extreme<T, LEAST> {
    type Element = Located<T>;
    type Vector = [Located<T>; 4];

    #[inline(always)]
    unsafe fn step<const AVX: bool, V: Array<Located<T>>>(mut left: V, right: V) -> V {
        #[inline(always)]
        fn beats<T: Number, const LEAST: bool>(one: T, other: T) -> bool {
            let is_beyond = if LEAST { one.is_below(other) } else { other.is_below(one) };
            is_beyond | (one.is_not_a_number() & !other.is_not_a_number())
        }
        for (left, right) in left.as_mut().iter_mut().zip(right.as_ref()) {
            let wins = beats::<T, LEAST>(right.value, left.value)
                | (!beats::<T, LEAST>(left.value, right.value) & (right.index < left.index));
            left.value = std::hint::select_unpredictable(wins, right.value, left.value);
            left.index = std::hint::select_unpredictable(wins, right.index, left.index);
        }
        left
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn sweep_avx<S: Step>(combination: Combination) {
    // SAFETY: passed on to the caller.
    unsafe { sweep::<S, true>(combination) }
}

#[inline(always)]
unsafe fn sweep<S: Step, const AVX: bool>(combination: Combination) {
    let (len, width, size) = (combination.len, size_of::<S::Vector>(), size_of::<S::Element>());
    let mut at = 0;
    // SAFETY: each array lies within the combination, for which the caller vouches.
    unsafe {
        if len >= width {
            while len - at >= 4 * width {
                for _ in 0..4 {
                    at += combine_at::<S, AVX, S::Vector>(combination, at);
                }
            }
            while len - at >= width {
                at += combine_at::<S, AVX, S::Vector>(combination, at);
            }
        }
        while len - at >= size {
            at += combine_at::<S, AVX, [S::Element; 1]>(combination, at);
            // This loop is short, so unrolling it or giving it vectors would only add code.
            std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        }
    }
}

/// Combines one array, and returns its size. Both loads precede the store, so `to` may be an operand.
#[inline(always)]
unsafe fn combine_at<S: Step, const AVX: bool, V: Array<S::Element>>(
    Combination { left, right, to, .. }: Combination,
    at: usize,
) -> usize {
    // SAFETY: the caller vouches for the CPU and for a `V` in each, and any bits are one.
    unsafe {
        let left = left.add(at).cast::<V>().read_unaligned();
        let right = right.add(at).cast::<V>().read_unaligned();
        to.add(at).cast::<V>().write_unaligned(S::step::<AVX, V>(left, right));
    }
    size_of::<V>()
}

#[cfg(test)]
mod tests {
    use byway_btl::Element;
    use half::{bf16, f16};
    use zerocopy::IntoBytes;

    use super::*;

    /// Random bits, with many ties, zeros, infinities and NaNs among them.
    fn operands<T: Element>(rng: &mut fastrand::Rng, count: usize) -> Vec<T> {
        let mut values = vec![T::new_zeroed(); count];
        for bytes in values.as_mut_bytes().chunks_mut(4) {
            let common = [0, 1, 1 << 31, 0x7f80_0000, 0xfff0_0000, 0xfc00_7c00, u32::MAX];
            let word = if rng.bool() { rng.u32(..) } else { rng.choice(common).unwrap() };
            bytes.copy_from_slice(&word.to_le_bytes()[..bytes.len()]);
        }
        values
    }

    /// Runs the loops at odd addresses and lengths, with the result in each of its three places.
    fn check<T: Element>(kernels: &[Kernel], expected: impl Fn(T, T) -> T) {
        let mut rng = fastrand::Rng::with_seed(1);
        for count in (0..70).chain([127, 128, 129, 1001]) {
            let sides = [(); 3].map(|()| operands::<T>(&mut rng, count));
            let results = Vec::from_iter((0..count).map(|i| expected(sides[0][i], sides[1][i])));
            let guarded = |values: &Vec<T>| [&[7], values.as_bytes(), &[7; 32]].concat();
            for (kernel, place) in kernels.iter().flat_map(|it| [(it, 0), (it, 1), (it, 2)]) {
                let mut memory = sides.each_ref().map(guarded);
                let mut wanted = memory.clone();
                wanted[place] = guarded(&results);
                let at = memory.each_mut().map(|it| it.as_mut_ptr().wrapping_add(1));
                let len = count * size_of::<T>();
                // SAFETY: each vector holds that many bytes after its first.
                unsafe { kernel(Combination { left: at[0], right: at[1], to: at[place], len }) };
                assert_eq!(memory, wanted, "{count} of {}", std::any::type_name::<T>());
            }
        }
    }

    fn check_number<T: Number>() {
        let own =
            [Op::Sum, Op::Product, Op::Min, Op::Max].into_iter().zip(&LOOPS[T::KIND as usize]);
        let bitwise = [Op::And, Op::Or, Op::Xor].into_iter().zip(&BITWISE);
        for (op, versions) in own.chain(bitwise).filter(|(op, _)| op.check().is_ok()) {
            check(&[for_op(op).unwrap(), versions.portable], |left: T, right| {
                let result = op.apply(left, right);
                let is_nan = [left, right, result].iter().any(|it| it.partial_cmp(it).is_none());
                if is_nan { T::from_word(T::PLAIN_NAN) } else { result }
            });
        }
        check(&[for_op(Op::<T>::Replace).unwrap()], |_, right: T| right);
        check(&[for_op(Op::<T>::Read).unwrap()], |left: T, _| left);
        assert_eq!(T::from_word(T::PLAIN_NAN).is_not_a_number(), !T::IS_INTEGER);
    }

    #[test]
    fn each_loop_gives_the_bits_of_its_operation() {
        macro_rules! each {
            ($($kind:ident: $type:ty, $bits:ty, $family:ident $(($($details:tt)*))?;)*) => {
                $(check_number::<$type>();)*
            };
        }
        numbers!(each);
    }

    fn check_extreme<T: Locatable, const LEAST: bool>() {
        let portable = Versions::of::<Extreme<T, LEAST>>().portable;
        check(&[for_extreme::<T, LEAST>(), portable], |left: Located<T>, right| {
            let is_number = |it: T| it.partial_cmp(&it).is_some();
            let order = match left.value.partial_cmp(&right.value) {
                Some(order) if LEAST => order,
                Some(order) => order.reverse(),
                None => is_number(left.value).cmp(&is_number(right.value)),
            };
            if order.then(left.index.cmp(&right.index)).is_le() { left } else { right }
        });
    }

    #[test]
    fn a_located_extreme_prefers_a_nan_and_then_the_lower_index() {
        macro_rules! each {
            ($($type:ty),*) => {
                $(check_extreme::<$type, true>(); check_extreme::<$type, false>();)*
            };
        }
        each!(u32, i32, f32, u64, i64, f64);
    }

    #[test]
    fn halves_round_to_nearest_even_and_compare_as_their_values_do() {
        macro_rules! check {
            ($type:ty) => {
                let mut rng = fastrand::Rng::with_seed(2);
                for bits in 0..=u16::MAX {
                    for other in [rng.u16(..), bits ^ rng.u16(..2048), bits ^ 0x8000] {
                        let (a, b) = (<$type>::from_bits(bits), <$type>::from_bits(other));
                        for (got, wanted) in [
                            (Op::Sum.apply(a, b), a + b),
                            (Op::Product.apply(a, b), a * b),
                            (Op::Min.apply(a, b), if b.to_f32() < a.to_f32() { b } else { a }),
                        ] {
                            let is_same = got.to_bits() == wanted.to_bits();
                            assert!(is_same || got.is_nan() && wanted.is_nan(), "{a} and {b}");
                        }
                    }
                }
            };
        }
        check!(f16);
        check!(bf16);
        let sum = |a: f32, b: f32| Op::Sum.apply(bf16::from_f32(a), bf16::from_f32(b)).to_f32();
        assert_eq!([sum(256.0, 1.0), sum(258.0, 1.0)], [256.0, 260.0]);
    }
}
