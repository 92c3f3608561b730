//! The standard's portable representation, external32: packed, big-endian, and with IEEE's numbers.
//!
//! No type is wider there than here, so data is converted within one copy of its packed bytes.

use crate::abi::*;
use crate::buffer::{Buffer, zeroed};
use crate::datatype::{Datatype, Element, Kind, Number, fitting, total};
use crate::error::Result;

const _: () = assert!(cfg!(target_endian = "little"));

/// The bytes of a basic type. An integer that is narrower than ours has its low bytes, as the standard advises.
fn size(element: Element) -> usize {
    match element.handle {
        MPI_LONG | MPI_UNSIGNED_LONG | MPI_WCHAR => element.size / 2,
        _ => element.size,
    }
}

/// The bytes in `count` of a datatype.
pub fn len(count: usize, datatype: &Datatype) -> Result<usize> {
    let one = datatype.signature().map_or(0, |it| it.weight(datatype.size, size));
    fitting(total(one.checked_mul(count)))
}

/// The data of a buffer that is made of `datatype`.
pub fn encode(from: &Buffer, datatype: &Datatype) -> Result<Vec<u8>> {
    let mut bytes = zeroed(from.len())?;
    from.read(&mut bytes)?;
    let (mut read, mut written) = (0, 0);
    for_each_number(bytes.len(), datatype, |number, width| {
        let mut value = [0; 16];
        value[..number.size()].copy_from_slice(&bytes[read..][..number.size()]);
        let value = u128::from_le_bytes(value);
        let value = if number == Number::X87 { widen(value) } else { value };
        bytes[written..][..width].copy_from_slice(&value.to_be_bytes()[16 - width..]);
        (read, written) = (read + number.size(), written + width);
    });
    bytes.truncate(written);
    Ok(bytes)
}

/// Fills a buffer that is made of `datatype`, with the bytes that `fetch` puts in the room that it is given.
pub fn decode(to: &Buffer, datatype: &Datatype, fetch: impl FnOnce(&mut [u8]) -> Result) -> Result {
    let mut bytes = zeroed(to.len())?;
    let count = bytes.len().checked_div(datatype.size).unwrap_or(0);
    // They start far enough on that none is overwritten before it is read.
    let (mut read, mut written) = (bytes.len() - len(count, datatype)?, 0);
    fetch(&mut bytes[read..])?;
    for_each_number(bytes.len(), datatype, |number, width| {
        let is_negative = number == Number::I64 && bytes[read] >= 0x80;
        let mut value = [if is_negative { 0xff } else { 0 }; 16];
        value[16 - width..].copy_from_slice(&bytes[read..][..width]);
        let value = u128::from_be_bytes(value);
        let value = if number == Number::X87 { narrow(value) } else { value };
        bytes[written..][..number.size()].copy_from_slice(&value.to_le_bytes()[..number.size()]);
        (read, written) = (read + width, written + number.size());
    });
    to.write(&bytes)
}

/// Shows `visit` each number in `len` packed bytes, and its width in external32.
fn for_each_number(len: usize, datatype: &Datatype, mut visit: impl FnMut(Number, usize)) {
    let Some(signature) = datatype.signature() else { return };
    signature.for_each_run(len, &mut |element, count| {
        let parts = if matches!(element.kind, Kind::Complex(_)) { 2 } else { 1 };
        let (number, width) = (element.kind.number(), size(element) / parts);
        (0..count * parts).for_each(|_| visit(number, width));
    });
}

/// The bits of an x87 number's fraction. The next is its leading digit, which IEEE's formats leave out. Its sign and
/// exponent are those of a binary128.
const FRACTION: u128 = (1 << 63) - 1;
/// How many more bits the fraction of a binary128 has.
const EXTRA: u32 = 49;
const EXPONENT: u128 = 0x7fff;

fn widen(x87: u128) -> u128 {
    (x87 >> 64) << 112 | (x87 & FRACTION) << EXTRA
}

/// It rounds to the nearest, and ties to even.
fn narrow(quad: u128) -> u128 {
    let rounded = match (quad >> 112) & EXPONENT {
        // A NaN must not become an infinity.
        EXPONENT => quad >> EXTRA | u128::from(quad.trailing_zeros() < EXTRA),
        _ => (quad + (1 << (EXTRA - 1)) - 1 + ((quad >> EXTRA) & 1)) >> EXTRA,
    };
    let head = rounded >> 63;
    head << 64 | u128::from(head & EXPONENT != 0) << 63 | rounded & FRACTION
}
