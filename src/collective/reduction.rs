//! How a collective combines values.

use std::marker::PhantomData;

use byway_pml::{Combination, Combiner, ElementType};

use crate::{Element, Locatable, Located, Number, Op, Result};

/// How a collective combines elements of type `T`. An [`Op`] converts into one.
///
/// [`Op::ScaledSum`] multiplies the sum by its factor, which can make it a mean. [`Op::Replace`] gives the last
/// rank's values and [`Op::Read`] the first's, and [`Op::ReplaceIf`] is refused.
#[derive(Clone, Debug)]
pub struct Reduction<T>(Result<Combiner>, PhantomData<fn(T) -> T>);

impl<T: Number> From<Op<T>> for Reduction<T> {
    #[inline]
    fn from(op: Op<T>) -> Self {
        Self(Combiner::of(op), PhantomData)
    }
}

impl<T: Locatable> Reduction<Located<T>> {
    /// Keeps the least value, with its index. A tie takes the lower index.
    pub fn min_loc() -> Self {
        Self(Ok(Combiner::min_loc::<T>()), PhantomData)
    }

    /// Keeps the greatest value, with its index. A tie takes the lower index.
    pub fn max_loc() -> Self {
        Self(Ok(Combiner::max_loc::<T>()), PhantomData)
    }
}

impl<T: Element> Reduction<T> {
    /// Your own, which must be associative, and may take its operands in any order.
    ///
    /// It runs inside the endpoint, on whichever thread is moving the call on, so a call that it makes on that
    /// endpoint fails with [`Error::Misuse`](crate::Error::Misuse). If it panics, the call fails.
    pub fn commutative(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::custom(true, function)
    }

    /// The same, for one whose first operand must come from the lower ranks. A long call then talks to more members.
    pub fn ordered(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::custom(false, function)
    }

    fn custom(is_commutative: bool, function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        // SAFETY: the engine gives whole elements of the combiner's type, which nothing else is using.
        let apply = move |values: Combination| unsafe { values.apply(&function) };
        Self(Ok(Combiner::custom(ElementType::of::<T>(), is_commutative, apply)), PhantomData)
    }

    #[inline]
    pub(super) fn into_combiner(self) -> Result<Combiner> {
        self.0
    }
}
