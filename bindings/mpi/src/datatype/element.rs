//! The predefined datatypes.

use std::ffi::c_char;

use self::Kind::*;
use self::Number::*;
use crate::abi::*;

/// How a number is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    F16,
    #[cfg_attr(standard_abi, expect(dead_code, reason = "only MPICH names it"))]
    BF16,
    F32,
    F64,
    /// The 80 bits of x86's `long double`, padded to 16 bytes.
    X87,
    F128,
}

const LONG_DOUBLE: Number = if cfg!(target_arch = "x86_64") { X87 } else { F128 };
const CHAR: Number = if c_char::MIN == 0 { U8 } else { I8 };

impl Number {
    /// Its bytes, which are its alignment too.
    pub const fn size(self) -> usize {
        match self {
            I8 | U8 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 => 8,
            I128 | X87 | F128 => 16,
        }
    }
}

/// The class of a predefined datatype, by which the standard says what reductions it has, and its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    CInteger(Number),
    FortranInteger(Number),
    /// `MPI_AINT`, `MPI_COUNT` and `MPI_OFFSET`.
    MultiLanguage(Number),
    Float(Number),
    /// Two of these numbers.
    Complex(Number),
    /// C's or C++'s, of one byte.
    Bool,
    /// Fortran's.
    Logical(Number),
    Byte,
    Char(Number),
    Packed,
    /// A value and an index. When packed, they have no padding between or after them.
    Pair(Number, Number),
}

impl Kind {
    /// Its bytes, when packed.
    const fn size(self) -> usize {
        match self {
            Complex(part) => 2 * part.size(),
            Pair(value, index) => value.size() + index.size(),
            _ => self.number().size(),
        }
    }

    /// The number that it starts with.
    pub const fn number(self) -> Number {
        match self {
            CInteger(it) | FortranInteger(it) | MultiLanguage(it) | Float(it) | Complex(it) => it,
            Logical(it) | Char(it) | Pair(it, _) => it,
            Bool | Byte | Packed => U8,
        }
    }
}

/// A predefined datatype that holds data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    pub handle: MPI_Datatype,
    pub kind: Kind,
    /// Its bytes, when packed.
    pub size: usize,
}

impl Element {
    /// It comes with its name.
    pub fn named(handle: MPI_Datatype) -> Option<(Self, &'static str)> {
        let &(_, name, kind) = NAMED.iter().find(|it| it.0 == handle)?;
        Some((Self { handle, kind, size: kind.size() }, name))
    }

    /// The size of a predefined datatype that is not a pair, with no look at its object.
    #[inline(always)]
    pub fn dense_size(handle: MPI_Datatype) -> Option<usize> {
        /// In either interface, no two such handles end in the same byte.
        static BY_LAST_BYTE: [(MPI_Datatype, u32); 256] = {
            // An unused place has a handle that belongs in another.
            let (mut table, mut at) = ([(MPI_Datatype::new(0), 0); 256], 0);
            table[0].0 = MPI_Datatype::new(1);
            while at < NAMED.len() {
                let (handle, _, kind) = NAMED[at];
                if !matches!(kind, Pair(..)) {
                    table[handle.last_byte()] = (handle, kind.size() as u32);
                }
                at += 1;
            }
            table
        };
        let (known, size) = BY_LAST_BYTE[handle.last_byte()];
        (known == handle).then_some(size as usize)
    }
}

/// Each pair type, and the types of its value and its index.
pub const PAIRS: [(MPI_Datatype, [MPI_Datatype; 2]); 9] = [
    (MPI_FLOAT_INT, [MPI_FLOAT, MPI_INT]),
    (MPI_DOUBLE_INT, [MPI_DOUBLE, MPI_INT]),
    (MPI_LONG_INT, [MPI_LONG, MPI_INT]),
    (MPI_2INT, [MPI_INT, MPI_INT]),
    (MPI_SHORT_INT, [MPI_SHORT, MPI_INT]),
    (MPI_LONG_DOUBLE_INT, [MPI_LONG_DOUBLE, MPI_INT]),
    (MPI_2REAL, [MPI_REAL, MPI_REAL]),
    (MPI_2DOUBLE_PRECISION, [MPI_DOUBLE_PRECISION, MPI_DOUBLE_PRECISION]),
    (MPI_2INTEGER, [MPI_INTEGER, MPI_INTEGER]),
];

macro_rules! named {
    ($($(#[$only:meta])? $name:ident: $kind:expr,)*) => {
        const NAMED: &[(MPI_Datatype, &str, Kind)] = &[$($(#[$only])? ($name, stringify!($name), $kind)),*];
    };
}

named! {
    MPI_BYTE: Byte,
    MPI_PACKED: Packed,
    MPI_CHAR: Char(CHAR),
    MPI_WCHAR: Char(U32),
    MPI_CHARACTER: Char(CHAR),
    MPI_SIGNED_CHAR: CInteger(I8),
    MPI_SHORT: CInteger(I16),
    MPI_INT: CInteger(I32),
    MPI_LONG: CInteger(I64),
    MPI_LONG_LONG_INT: CInteger(I64),
    MPI_UNSIGNED_CHAR: CInteger(U8),
    MPI_UNSIGNED_SHORT: CInteger(U16),
    MPI_UNSIGNED: CInteger(U32),
    MPI_UNSIGNED_LONG: CInteger(U64),
    MPI_UNSIGNED_LONG_LONG: CInteger(U64),
    MPI_INT8_T: CInteger(I8),
    MPI_INT16_T: CInteger(I16),
    MPI_INT32_T: CInteger(I32),
    MPI_INT64_T: CInteger(I64),
    MPI_UINT8_T: CInteger(U8),
    MPI_UINT16_T: CInteger(U16),
    MPI_UINT32_T: CInteger(U32),
    MPI_UINT64_T: CInteger(U64),
    MPI_INTEGER: FortranInteger(I32),
    MPI_INTEGER1: FortranInteger(I8),
    MPI_INTEGER2: FortranInteger(I16),
    MPI_INTEGER4: FortranInteger(I32),
    MPI_INTEGER8: FortranInteger(I64),
    MPI_INTEGER16: FortranInteger(I128),
    MPI_AINT: MultiLanguage(I64),
    MPI_COUNT: MultiLanguage(I64),
    MPI_OFFSET: MultiLanguage(I64),
    MPI_FLOAT: Float(F32),
    MPI_DOUBLE: Float(F64),
    MPI_LONG_DOUBLE: Float(LONG_DOUBLE),
    MPI_REAL: Float(F32),
    MPI_DOUBLE_PRECISION: Float(F64),
    MPI_REAL2: Float(F16),
    MPI_REAL4: Float(F32),
    MPI_REAL8: Float(F64),
    MPI_REAL16: Float(F128),
    #[cfg(not(standard_abi))] MPIX_C_FLOAT16: Float(F16),
    #[cfg(not(standard_abi))] MPIX_BFLOAT16: Float(BF16),
    MPI_C_COMPLEX: Complex(F32),
    MPI_C_DOUBLE_COMPLEX: Complex(F64),
    MPI_C_LONG_DOUBLE_COMPLEX: Complex(LONG_DOUBLE),
    MPI_CXX_FLOAT_COMPLEX: Complex(F32),
    MPI_CXX_DOUBLE_COMPLEX: Complex(F64),
    MPI_CXX_LONG_DOUBLE_COMPLEX: Complex(LONG_DOUBLE),
    MPI_COMPLEX: Complex(F32),
    MPI_DOUBLE_COMPLEX: Complex(F64),
    MPI_COMPLEX4: Complex(F16),
    MPI_COMPLEX8: Complex(F32),
    MPI_COMPLEX16: Complex(F64),
    MPI_COMPLEX32: Complex(F128),
    MPI_C_BOOL: Bool,
    MPI_CXX_BOOL: Bool,
    MPI_LOGICAL: Logical(I32),
    MPI_LOGICAL1: Logical(I8),
    MPI_LOGICAL2: Logical(I16),
    MPI_LOGICAL4: Logical(I32),
    MPI_LOGICAL8: Logical(I64),
    MPI_LOGICAL16: Logical(I128),
    MPI_FLOAT_INT: Pair(F32, I32),
    MPI_DOUBLE_INT: Pair(F64, I32),
    MPI_LONG_INT: Pair(I64, I32),
    MPI_2INT: Pair(I32, I32),
    MPI_SHORT_INT: Pair(I16, I32),
    MPI_LONG_DOUBLE_INT: Pair(LONG_DOUBLE, I32),
    MPI_2REAL: Pair(F32, F32),
    MPI_2DOUBLE_PRECISION: Pair(F64, F64),
    MPI_2INTEGER: Pair(I32, I32),
}
