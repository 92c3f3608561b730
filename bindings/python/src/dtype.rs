//! The types of elements, in DLPack's terms.

use std::fmt;

use pyo3::prelude::*;
use pyo3::types::PyType;
use serde::{Deserialize, Serialize};

use crate::error::wrong_dtype;

/// DLPack's `DLDataTypeCode`.
pub mod code {
    pub const INT: u8 = 0;
    pub const UINT: u8 = 1;
    pub const FLOAT: u8 = 2;
    /// Records, text, and numbers in a foreign byte order.
    pub const OPAQUE: u8 = 3;
    pub const BFLOAT: u8 = 4;
    pub const COMPLEX: u8 = 5;
    pub const BOOL: u8 = 6;
}
use code::*;

/// The type of an element.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DType {
    pub code: u8,
    /// Its bytes.
    pub size: usize,
    /// What tells one opaque type from another. It is 0 for the rest.
    digest: u32,
}

/// The types that have a name. Those that the buffer protocol can express have its format too.
const NAMED: &[(&str, u8, usize, Option<&std::ffi::CStr>)] = &[
    ("uint8", UINT, 1, Some(c"B")),
    ("uint16", UINT, 2, Some(c"H")),
    ("uint32", UINT, 4, Some(c"I")),
    ("uint64", UINT, 8, Some(c"L")),
    ("int8", INT, 1, Some(c"b")),
    ("int16", INT, 2, Some(c"h")),
    ("int32", INT, 4, Some(c"i")),
    ("int64", INT, 8, Some(c"l")),
    ("float16", FLOAT, 2, Some(c"e")),
    ("float32", FLOAT, 4, Some(c"f")),
    ("float64", FLOAT, 8, Some(c"d")),
    ("complex64", COMPLEX, 8, Some(c"Zf")),
    ("complex128", COMPLEX, 16, Some(c"Zd")),
    ("bool", BOOL, 1, Some(c"?")),
    ("bfloat16", BFLOAT, 2, None),
    ("float8_e4m3fn", 10, 1, None),
    ("float8_e4m3fnuz", 11, 1, None),
    ("float8_e5m2", 12, 1, None),
    ("float8_e5m2fnuz", 13, 1, None),
];

impl DType {
    /// Plain bytes, which go with any other type.
    pub const BYTE: Self = Self::new(UINT, 1);

    pub const fn new(code: u8, size: usize) -> Self {
        Self { code, size, digest: 0 }
    }

    /// The type of a buffer whose items have this format, in the notation of the module `struct`.
    #[inline]
    pub fn of_format(format: &[u8], size: usize) -> PyResult<Self> {
        let is_swapped = size > 1 && matches!(format.first(), Some(b'>' | b'!'));
        let code = match format {
            _ if is_swapped && format.len() == 2 && format[1] != b'O' => OPAQUE,
            [kind] | [b'@' | b'=' | b'<' | b'>' | b'!', kind] if *kind != b'O' => match kind {
                b'b' | b'h' | b'i' | b'l' | b'q' | b'n' => INT,
                b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c' => UINT,
                b'e' | b'f' | b'd' => FLOAT,
                b'?' => BOOL,
                _ => OPAQUE,
            },
            [b'Z', b'f' | b'd'] | [b'@' | b'=' | b'<', b'Z', b'f' | b'd'] => COMPLEX,
            // Every other part between colons is the name of a field.
            _ if format.split(|&it| it == b':').step_by(2).any(|it| it.contains(&b'O')) => {
                return Err(wrong_dtype("an array of Python objects holds only their addresses"));
            }
            _ => OPAQUE,
        };
        Ok(Self { code, size, digest: if code == OPAQUE { digest(format) } else { 0 } })
    }

    fn row(self) -> Option<&'static (&'static str, u8, usize, Option<&'static std::ffi::CStr>)> {
        NAMED.iter().find(|&&(_, code, size, _)| self == Self::new(code, size))
    }

    /// Whether it is a number that DLPack can describe.
    pub fn is_named(self) -> bool {
        self.row().is_some()
    }

    /// Its format in the buffer protocol, if it has one.
    pub fn format(self) -> Option<&'static std::ffi::CStr> {
        self.row()?.3
    }

    /// Fails if copying between the two types would give bits another meaning.
    pub fn check_matches(self, theirs: Self) -> PyResult<()> {
        if self == theirs || [self, theirs].contains(&Self::BYTE) {
            return Ok(());
        }
        Err(wrong_dtype(format!(
            "the elements here are {self} and those there are {theirs}; \
             convert them, or view one side as uint8 to copy the bits"
        )))
    }
}

/// Hashes a format with FNV-1a, but for the spellings that NumPy varies with an array's alignment.
#[cold]
fn digest(format: &[u8]) -> u32 {
    let (mut hash, mut is_swapped, mut is_name) = (0x811c_9dc5_u32, false, false);
    for &letter in format {
        is_name ^= letter == b':';
        let letter = match letter {
            _ if is_name => letter,
            b'@' | b'=' | b'<' | b'^' | b'>' | b'!' => {
                is_swapped = matches!(letter, b'>' | b'!');
                continue;
            }
            b'l' => b'q',
            b'L' => b'Q',
            _ => letter,
        };
        hash = (hash ^ u32::from_le_bytes([letter, is_swapped.into(), 0, 0]))
            .wrapping_mul(0x0100_0193);
    }
    hash
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row() {
            Some((name, ..)) => f.write_str(name),
            None => write!(f, "void{}-{:08x}", self.size.saturating_mul(8), self.digest),
        }
    }
}

/// Reads a name, or a dtype or scalar type of NumPy or PyTorch.
impl FromPyObject<'_, '_> for DType {
    type Error = PyErr;

    fn extract(dtype: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let name = dtype.cast::<PyType>().map_or_else(|_| dtype.str(), |class| class.name())?;
        let name = name.to_str()?.trim().to_lowercase();
        let found = NAMED.iter().find(|row| row.0 == name.trim_start_matches("torch."));
        found.map(|&(_, code, size, _)| Self::new(code, size)).ok_or_else(|| {
            let names = Vec::from_iter(NAMED.iter().map(|row| row.0)).join(", ");
            wrong_dtype(format!("there is no dtype `{name}`; choose from: {names}"))
        })
    }
}
