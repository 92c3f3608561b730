//! A collective's reduction, with its type erased.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::element::{ElementType, Locatable, Located};
use super::kernels::{self, Combination, Kernel};
use super::number::{Kind, Number, Op};
use crate::types::{Error, Result};

/// How a collective combines the members' elements.
#[derive(Clone, Debug)]
pub struct Combiner {
    element: ElementType,
    code: u8,
    is_commutative: bool,
    way: Way,
}

#[derive(Clone)]
enum Way {
    Kernel(Kernel),
    /// A sum, and the kind and bits of the factor that multiplies it.
    Scaled(Kernel, Kind, u64),
    Custom(Arc<dyn Fn(Combination) + Send + Sync>),
    ByCaller,
}

impl fmt::Debug for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(_) => f.write_str("Kernel"),
            Self::Scaled(_, _, factor) => write!(f, "Scaled({factor:#x})"),
            Self::Custom(_) => f.write_str("Custom"),
            Self::ByCaller => f.write_str("ByCaller"),
        }
    }
}

/// The codes below these are those of [`Op`].
const MIN_LOC: u8 = 16;
const MAX_LOC: u8 = 17;
const COMMUTATIVE: u8 = 18;
const ORDERED: u8 = 19;
const BY_CALLER: u8 = 20;

impl Combiner {
    /// An operation on numbers, which must make sense for the type.
    ///
    /// A scaled sum is the sum, multiplied by the factor at the end. `Replace` gives the last
    /// rank's element and `Read` the first's. A NaN from any member gives a NaN.
    #[inline(always)]
    pub fn of<T: Number>(op: Op<T>) -> Result<Self> {
        op.check()?;
        let Some(kernel) = kernels::for_op(op) else {
            return Err(Error::Misuse("a collective cannot reduce by compare-and-replace"));
        };
        Ok(Self {
            element: ElementType::of::<T>(),
            code: op.code(),
            is_commutative: !matches!(op, Op::Replace | Op::Read),
            way: match op {
                Op::ScaledSum(factor) => Way::Scaled(kernel, T::KIND, factor.to_word()),
                _ => Way::Kernel(kernel),
            },
        })
    }

    /// Finds the least of [`Located`] numbers. A NaN beats any number, and a tie takes the lower index.
    #[inline]
    pub fn min_loc<T: Locatable>() -> Self {
        Self::extreme::<T, true>(MIN_LOC)
    }

    /// Finds the greatest of [`Located`] numbers. A NaN beats any number, and a tie takes the lower index.
    #[inline]
    pub fn max_loc<T: Locatable>() -> Self {
        Self::extreme::<T, false>(MAX_LOC)
    }

    #[inline]
    fn extreme<T: Locatable, const LEAST: bool>(code: u8) -> Self {
        let way = Way::Kernel(kernels::for_extreme::<T, LEAST>());
        Self { element: ElementType::of::<Located<T>>(), code, is_commutative: true, way }
    }

    /// A user's own reduction, which must be associative.
    ///
    /// It runs inside the engine, on any thread that drives it. If it panics, the call fails.
    pub fn custom(
        element: ElementType,
        is_commutative: bool,
        combine: impl Fn(Combination) + Send + Sync + 'static,
    ) -> Self {
        let code = if is_commutative { COMMUTATIVE } else { ORDERED };
        Self { element, code, is_commutative, way: Way::Custom(Arc::new(combine)) }
    }

    /// A reduction in rank order that the waiting thread does, outside the engine.
    #[inline]
    pub fn by_caller(element: ElementType) -> Self {
        Self { element, code: BY_CALLER, is_commutative: false, way: Way::ByCaller }
    }

    /// The type that it combines.
    #[inline(always)]
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// Whether the members may be combined in any order.
    #[inline(always)]
    pub fn is_commutative(&self) -> bool {
        self.is_commutative
    }

    /// Whether it came from [`by_caller`](Self::by_caller).
    #[inline(always)]
    pub fn is_by_caller(&self) -> bool {
        matches!(self.way, Way::ByCaller)
    }

    /// A number below 32, by which members compare their reductions.
    #[inline(always)]
    pub fn code(&self) -> u8 {
        self.code
    }

    /// The bits of a scaled sum's factor.
    #[inline(always)]
    pub fn factor(&self) -> Option<u64> {
        if let Way::Scaled(_, _, factor) = self.way { Some(factor) } else { None }
    }

    /// The vector loop of a built-in reduction. Its caller promises what that of
    /// [`apply`](Self::apply) does.
    #[inline(always)]
    pub fn kernel(&self) -> Option<unsafe fn(Combination)> {
        match self.way {
            Way::Kernel(kernel) | Way::Scaled(kernel, ..) => Some(kernel),
            Way::Custom(_) | Way::ByCaller => None,
        }
    }

    /// Combines each element on the left with its match on the right.
    ///
    /// # Safety
    /// The operands must be readable and the results writable, and all must be whole elements.
    /// Nothing else may write any of them, or read the results, until this returns.
    #[inline(always)]
    pub unsafe fn apply(&self, combination: Combination) -> Result<()> {
        let Some(kernel) = self.kernel() else { return self.call(combination) };
        // SAFETY: passed on to the caller.
        unsafe { kernel(combination) };
        Ok(())
    }

    fn call(&self, combination: Combination) -> Result<()> {
        let Way::Custom(combine) = &self.way else {
            return Err(Error::Misuse("a reduction by the caller needs a blocking call"));
        };
        catch_unwind(AssertUnwindSafe(|| combine(combination)))
            .map_err(|_| Error::Misuse("the collective's reduction panicked"))
    }

    /// Multiplies results by the factor of a scaled sum. Any other reduction leaves them alone.
    ///
    /// # Safety
    /// They must be writable whole elements, which nothing else is using.
    #[inline]
    pub unsafe fn scale(&self, results: *mut [u8]) {
        if let Way::Scaled(_, kind, factor) = self.way {
            // SAFETY: passed on to the caller.
            unsafe { kernels::scale(kind, factor, results) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use half::f16;
    use zerocopy::IntoBytes;

    use super::*;

    fn reduce<T: Number>(combiner: &Combiner, mut left: Vec<T>, right: &[T]) -> Result<Vec<T>> {
        let (to, len) = (left.as_mut_ptr().cast::<u8>(), size_of_val(right));
        // SAFETY: both sides are that long, and hold the combiner's type.
        unsafe {
            combiner.apply(Combination { left: to, right: right.as_ptr().cast(), to, len })?;
            combiner.scale(left.as_mut_bytes());
        }
        Ok(left)
    }

    #[test]
    fn a_scaled_sum_multiplies_once_at_the_end() {
        fn check<T: Number + fmt::Debug>([left, right, factor, result]: [T; 4]) {
            let combiner = Combiner::of(Op::ScaledSum(factor)).unwrap();
            for count in [0, 1, 1001] {
                let results = reduce(&combiner, vec![left; count], &vec![right; count]);
                assert_eq!(results.unwrap(), vec![result; count]);
            }
        }
        check([1_i8, 2, -3, -9]);
        check([1.0, 2.0, 0.5, 1.5].map(f16::from_f32));
        check([1.0_f32, 2.0, -0.5, -1.5]);
        check([1_i64, 2, -3, -9]);
    }

    #[test]
    fn reductions_have_codes_of_their_own_and_senseless_ones_are_refused() {
        let element = ElementType::of::<u32>();
        let mut all = Vec::from_iter(Op::all(2_u32).into_iter().flat_map(Combiner::of));
        all.extend([Combiner::min_loc::<u32>(), Combiner::max_loc::<u32>()]);
        all.extend([true, false].map(|it| Combiner::custom(element, it, |_| {})));
        all.push(Combiner::by_caller(element));
        let codes: HashSet<_> = all.iter().map(Combiner::code).filter(|&it| it < 32).collect();
        assert_eq!(codes.len(), 15);
        assert_eq!(all.iter().filter(|it| !it.is_commutative()).count(), 4);
        assert!(Combiner::of(Op::ReplaceIf(1)).is_err() && Combiner::of(Op::<f16>::Xor).is_err());
    }

    #[test]
    fn a_panic_in_a_reduction_is_an_error() {
        let combiner = Combiner::custom(ElementType::BYTES, true, |_| panic!("on purpose"));
        let error = reduce(&combiner, vec![1_u8], &[2]).unwrap_err();
        assert_eq!(error.to_string(), "the collective's reduction panicked");
    }
}
