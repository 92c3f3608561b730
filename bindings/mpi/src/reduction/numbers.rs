//! Arithmetic on the numbers of MPI's predefined datatypes, some of which Rust lacks.

use std::cmp::Ordering;
use std::ops::{Add, Mul, Neg};

use byway::{bf16, f16};

/// Any bits are one. An integer wraps round, and a NaN is ordered with nothing.
pub trait Arithmetic: Copy + PartialOrd + 'static {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn negated(self) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! arithmetic {
    ($($number:ty),*: $plus:ident, $times:ident, $negated:ident) => {$(
        impl Arithmetic for $number {
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            fn times(self, other: Self) -> Self {
                self.$times(other)
            }

            fn negated(self) -> Self {
                self.$negated()
            }
        }
    )*};
}

arithmetic!(i16, i32, i64, i128: wrapping_add, wrapping_mul, wrapping_neg);
arithmetic!(f16, bf16, f32, f64: add, mul, neg);

/// A float of 16 bytes, of which the lowest `BITS` are a sign, 15 bits of exponent, and the significand.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Extended<const BITS: u32>(u128);

/// IEEE's quadruple precision.
pub type Quadruple = Extended<128>;
#[cfg(target_arch = "x86_64")]
pub type LongDouble = Extended<80>;
#[cfg(not(target_arch = "x86_64"))]
pub type LongDouble = Quadruple;

impl<const BITS: u32> Extended<BITS> {
    /// An integer that is ordered as it is, unless it is a NaN.
    fn key(self) -> Option<i128> {
        // The x87 stores the significand's leading 1.
        let infinity = if BITS == 80 { 0xffff << 111 } else { 0x7fff << 112 };
        let bits = (self.0 << (128 - BITS)) as i128;
        let magnitude = bits & i128::MAX;
        (magnitude <= infinity).then_some(if bits < 0 { -magnitude } else { magnitude })
    }

    fn neg(self) -> Self {
        Self(self.0 ^ 1 << (BITS - 1))
    }
}

impl<const BITS: u32> PartialEq for Extended<BITS> {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl<const BITS: u32> PartialOrd for Extended<BITS> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.key()?.cmp(&other.key()?))
    }
}

#[cfg(target_arch = "x86_64")]
macro_rules! by_x87 {
    ($($name:ident: $instruction:literal),*) => {
        impl LongDouble {$(
            fn $name(self, other: Self) -> Self {
                let mut result = 0_u128;
                // SAFETY: it reads two of these and writes a third, and leaves the x87's stack empty.
                unsafe {
                    std::arch::asm!(
                        "fld tbyte ptr [{}]", "fld tbyte ptr [{}]", $instruction, "fstp tbyte ptr [{}]",
                        in(reg) &self, in(reg) &other, in(reg) &mut result,
                        out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                        out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
                        options(nostack),
                    );
                }
                Self(result)
            }
        )*}

        arithmetic!(LongDouble: add, mul, neg);
    };
}

#[cfg(target_arch = "x86_64")]
by_x87!(add: "faddp", mul: "fmulp");

// The compiler's own routines. Stable Rust cannot declare their types.
unsafe extern "C" {
    fn __addtf3();
    fn __multf3();
}

impl Quadruple {
    #[allow(improper_ctypes_definitions, reason = "C passes a quadruple as it does a vector")]
    fn by(self, routine: unsafe extern "C" fn(), other: Self) -> Self {
        #[cfg(target_arch = "aarch64")]
        use std::arch::aarch64::uint8x16_t as Vector;
        #[cfg(target_arch = "x86_64")]
        use std::arch::x86_64::__m128i as Vector;
        use std::mem::transmute;
        type Routine = extern "C" fn(Vector, Vector) -> Vector;
        // SAFETY: both routines have that type, and any bits are a vector or a quadruple.
        unsafe {
            let [left, right] = transmute::<[Self; 2], [Vector; 2]>([self, other]);
            let routine = transmute::<unsafe extern "C" fn(), Routine>(routine);
            transmute::<Vector, Self>(routine(left, right))
        }
    }

    fn add(self, other: Self) -> Self {
        self.by(__addtf3, other)
    }

    fn mul(self, other: Self) -> Self {
        self.by(__multf3, other)
    }
}

arithmetic!(Quadruple: add, mul, neg);
