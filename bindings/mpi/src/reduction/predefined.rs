//! The predefined reductions, on the packed elements of each predefined datatype.
//!
//! The core has vector loops for plain numbers. The rest are loops of our own, which it runs as a user's.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::ops::{BitAnd, BitOr, BitXor};

use byway::{Op, bf16, f16};
use byway_pml::{Combination, Combiner, ElementType};

use self::Operator::*;
use super::numbers::{Arithmetic, LongDouble, Quadruple};
use crate::abi::*;
use crate::datatype::Element;
use crate::datatype::Kind::*;
use crate::datatype::Number::{self, *};
use crate::error::{Error, Result};

macro_rules! operators {
    ($($variant:ident: $handle:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Operator {
            $($variant),*
        }

        impl Operator {
            #[inline(always)]
            pub fn of(handle: MPI_Op) -> Option<Self> {
                match handle {
                    $($handle => Some($variant),)*
                    _ => None,
                }
            }

            pub fn name(self) -> &'static str {
                match self {
                    $($variant => stringify!($handle)),*
                }
            }
        }
    };
}

operators! {
    Max: MPI_MAX,
    Min: MPI_MIN,
    Sum: MPI_SUM,
    Product: MPI_PROD,
    LogicalAnd: MPI_LAND,
    And: MPI_BAND,
    LogicalOr: MPI_LOR,
    Or: MPI_BOR,
    LogicalXor: MPI_LXOR,
    Xor: MPI_BXOR,
    MinLoc: MPI_MINLOC,
    MaxLoc: MPI_MAXLOC,
    Replace: MPI_REPLACE,
    NoOp: MPI_NO_OP,
}

impl Operator {
    /// Whether the standard defines it for a datatype. Like MPICH, this takes a character for an integer, and
    /// allows logic on any integer.
    #[inline(always)]
    fn suits(self, Element { kind, .. }: Element) -> bool {
        let is_integer =
            matches!(kind, CInteger(_) | FortranInteger(_) | MultiLanguage(_) | Char(_));
        match self {
            Max | Min => is_integer || matches!(kind, Float(_)),
            Sum | Product => is_integer || matches!(kind, Float(_) | Complex(_)),
            LogicalAnd | LogicalOr | LogicalXor => is_integer || matches!(kind, Bool | Logical(_)),
            And | Or | Xor => is_integer || kind == Byte,
            MinLoc | MaxLoc => matches!(kind, Pair(..)),
            Replace | NoOp => false,
        }
    }

    /// How it combines such elements. `Replace` and `NoOp` combine nothing, so they have no way.
    pub fn combiner(self, element: Element) -> Result<Combiner> {
        let combiner = self.vector_loop(element).or_else(|| self.own_loop(element));
        combiner.ok_or_else(|| {
            let datatype = Element::named(element.handle).map_or("this datatype", |it| it.1);
            Error::new(MPI_ERR_OP, format_args!("{} cannot reduce {datatype}", self.name()))
        })
    }

    /// The same, if the core has a loop for it. This allocates nothing.
    #[inline(always)]
    pub fn vector_loop(self, element: Element) -> Option<Combiner> {
        // The sum of complex numbers is that of their parts.
        if !self.suits(element) || matches!((self, element.kind), (Product, Complex(_))) {
            return None;
        }
        // Where the sign makes no difference, ranks need not agree on it.
        match (element.kind.number(), matches!(self, Min | Max)) {
            (F64, _) => self.on::<f64>(),
            (F32, _) => self.on::<f32>(),
            (F16, _) => self.on::<f16>(),
            (BF16, _) => self.on::<bf16>(),
            (I8, true) => self.on::<i8>(),
            (I16, true) => self.on::<i16>(),
            (I32, true) => self.on::<i32>(),
            (I64, true) => self.on::<i64>(),
            (I8 | U8, _) => self.on::<u8>(),
            (I16 | U16, _) => self.on::<u16>(),
            (I32 | U32, _) => self.on::<u32>(),
            (I64 | U64, _) => self.on::<u64>(),
            (I128 | X87 | F128, _) => None,
        }
    }

    #[inline]
    fn on<T: byway::Number>(self) -> Option<Combiner> {
        Combiner::of(self.in_core::<T>()?).ok()
    }

    /// The core's name for it, if the core has it.
    #[inline]
    pub fn in_core<T>(self) -> Option<Op<T>> {
        Some(match self {
            Max => Op::Max,
            Min => Op::Min,
            Sum => Op::Sum,
            Product => Op::Product,
            And => Op::And,
            Or => Op::Or,
            Xor => Op::Xor,
            Replace => Op::Replace,
            NoOp => Op::Read,
            _ => return None,
        })
    }

    fn own_loop(self, element: Element) -> Option<Combiner> {
        self.suits(element).then_some(())?;
        let number = element.kind.number();
        Some(match (self, element.kind) {
            (LogicalAnd | LogicalOr | LogicalXor, _) => match number.size() {
                1 => self.logic::<u8>(),
                2 => self.logic::<u16>(),
                4 => self.logic::<u32>(),
                8 => self.logic::<u64>(),
                _ => self.logic::<u128>(),
            },
            (_, Pair(value, index)) => self.location(value, index)?,
            (Product, Complex(_)) => match number {
                F16 => elementwise(complex_product::<f16>),
                F32 => elementwise(complex_product::<f32>),
                F64 => elementwise(complex_product::<f64>),
                X87 => elementwise(complex_product::<LongDouble>),
                _ => elementwise(complex_product::<Quadruple>),
            },
            (And, _) => elementwise(<u128 as BitAnd>::bitand),
            (Or, _) => elementwise(<u128 as BitOr>::bitor),
            (Xor, _) => elementwise(<u128 as BitXor>::bitxor),
            _ => match number {
                I128 => self.arithmetic::<i128>(),
                X87 => self.arithmetic::<LongDouble>(),
                _ => self.arithmetic::<Quadruple>(),
            },
        })
    }

    /// Any number but 0 is true, and a true result is 1.
    fn logic<T: Copy + Default + PartialEq + From<bool> + 'static>(self) -> Combiner {
        elementwise(move |left: T, right: T| {
            let (left, right) = (left != T::default(), right != T::default());
            T::from(match self {
                LogicalAnd => left & right,
                LogicalOr => left | right,
                _ => left ^ right,
            })
        })
    }

    fn arithmetic<T: Arithmetic>(self) -> Combiner {
        elementwise(move |left: T, right: T| match self {
            Sum => left.plus(right),
            Product => left.times(right),
            _ if self.rank(left, right) == Greater => right,
            _ => left,
        })
    }

    fn location(self, value: Number, index: Number) -> Option<Combiner> {
        Some(match (value, index) {
            (I16, I32) => self.locate::<i16, i32>(),
            (I32, I32) => self.locate::<i32, i32>(),
            (I64, I32) => self.locate::<i64, i32>(),
            (F32, I32) => self.locate::<f32, i32>(),
            (F64, I32) => self.locate::<f64, i32>(),
            (X87, I32) => self.locate::<LongDouble, i32>(),
            (F128, I32) => self.locate::<Quadruple, i32>(),
            (F32, F32) => self.locate::<f32, f32>(),
            (F64, F64) => self.locate::<f64, f64>(),
            _ => return None,
        })
    }

    /// A tie takes the lower index.
    fn locate<V: Arithmetic, I: Arithmetic>(self) -> Combiner {
        #[derive(Clone, Copy)]
        #[repr(C, packed)]
        struct Packed<V, I>(V, I);

        elementwise(move |left: Packed<V, I>, right: Packed<V, I>| {
            let order = self.rank(left.0, right.0).then(Min.rank(left.1, right.1));
            if order == Greater { right } else { left }
        })
    }

    /// The order in which it prefers two numbers. As in the core's loops, a NaN comes first.
    fn rank<T: Arithmetic>(self, left: T, right: T) -> Ordering {
        match left.partial_cmp(&right) {
            Some(order) if matches!(self, Min | MinLoc) => order,
            Some(order) => order.reverse(),
            None if left.is_nan() && right.is_nan() => Equal,
            None if left.is_nan() => Less,
            None => Greater,
        }
    }
}

fn complex_product<T: Arithmetic>([a, b]: [T; 2], [c, d]: [T; 2]) -> [T; 2] {
    [a.times(c).plus(b.times(d).negated()), a.times(d).plus(b.times(c))]
}

/// Any bits must be a `T`.
fn elementwise<T: Copy>(function: impl Fn(T, T) -> T + Send + Sync + 'static) -> Combiner {
    let combine = move |values: Combination| {
        // SAFETY: a combiner is given whole elements of its type, which nothing else is using.
        unsafe { values.apply(&function) }
    };
    Combiner::custom(ElementType::opaque(size_of::<T>()), true, combine)
}
