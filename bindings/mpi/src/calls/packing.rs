//! Packing and unpacking, in this machine's representation and in external32.

use std::ffi::{CStr, c_int};

use crate::abi::*;
use crate::arguments::{Address, Count, FromC, InOut, Out, Wide, from_c};
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::datatype::Datatype;
use crate::error::{Result, require};
use crate::external32;
use crate::handle::Ref;

/// How far a program has got in its packed bytes.
pub enum Position<'a> {
    Plain(InOut<'a, c_int>),
    Large(InOut<'a, i64>),
}

from_c! {
    // SAFETY: passed on to the caller.
    [] Position<'_>, from *mut c_int: |it, name| unsafe { FromC::from_c(it, name) }.map(Self::Plain);
    // SAFETY: likewise.
    [] Position<'_>, from *mut i64: |it, name| unsafe { FromC::from_c(it, name) }.map(Self::Large);
}

impl Position<'_> {
    /// Gives `copy` the next `len` of the `size` bytes at `packed`, and moves past them.
    fn advance(
        self,
        (packed, Count(size)): (Address, Count),
        len: usize,
        copy: &dyn Fn(&Buffer) -> Result,
    ) -> Result {
        let position = match self {
            Self::Plain(position) => position.get().into(),
            Self::Large(position) => position.get(),
        };
        require!(position >= 0, MPI_ERR_ARG, "`position` is {position}, which is negative");
        let end = position as usize + len;
        require!(
            end <= size || len == 0,
            MPI_ERR_TRUNCATE,
            "{len} bytes from position {position} lie beyond a buffer of {size}"
        );
        if len > 0 {
            let mut bytes = Buffer::new(packed, Count(end), Ref::named(MPI_BYTE, &"datatype")?)?;
            bytes.convertor.skip(position as usize);
            copy(&bytes)?;
        }
        match self {
            Self::Plain(position) => position.set(end as c_int),
            Self::Large(position) => position.set(end as i64),
        }
        Ok(())
    }
}

pub fn pack(
    inbuf: Address,
    count: Count,
    datatype: Ref<Datatype>,
    outbuf: Address,
    size: Count,
    position: Position,
    _: Ref<Comm>,
) -> Result {
    let data = Buffer::new(inbuf, count, datatype)?;
    position.advance((outbuf, size), data.len(), &|packed| packed.fill(&data))
}

pub fn unpack(
    inbuf: Address,
    size: Count,
    position: Position,
    outbuf: Address,
    count: Count,
    datatype: Ref<Datatype>,
    _: Ref<Comm>,
) -> Result {
    let data = Buffer::new(outbuf, count, datatype)?;
    position.advance((inbuf, size), data.len(), &|packed| data.fill(packed))
}

pub fn pack_size(Count(count): Count, datatype: Ref<Datatype>, _: Ref<Comm>, size: Wide) -> Result {
    size.give(datatype.size.checked_mul(count))
}

/// The bytes in `count` of a datatype, in a representation that the program has named.
fn external_len(name: &CStr, Count(count): Count, datatype: &Datatype) -> Result<usize> {
    let is_known = name.to_bytes().trim_ascii().eq_ignore_ascii_case(b"external32");
    require!(is_known, MPI_ERR_UNSUPPORTED_DATAREP, "`datarep` is {name:?}, not \"external32\"");
    external32::len(count, datatype)
}

pub fn pack_external(
    name: &CStr,
    inbuf: Address,
    count: Count,
    datatype: Ref<Datatype>,
    outbuf: Address,
    size: Count,
    position: Position,
) -> Result {
    let (len, data) = (external_len(name, count, &datatype)?, Buffer::new(inbuf, count, datatype)?);
    position.advance((outbuf, size), len, &|packed| {
        packed.write(&external32::encode(&data, &datatype)?)
    })
}

pub fn unpack_external(
    name: &CStr,
    inbuf: Address,
    size: Count,
    position: Position,
    outbuf: Address,
    count: Count,
    datatype: Ref<Datatype>,
) -> Result {
    let (len, data) =
        (external_len(name, count, &datatype)?, Buffer::new(outbuf, count, datatype)?);
    let decode = |packed: &Buffer| external32::decode(&data, &datatype, |room| packed.read(room));
    position.advance((inbuf, size), len, &decode)
}

pub fn pack_external_size(
    name: &CStr,
    count: Count,
    datatype: Ref<Datatype>,
    size: Out<i64>,
) -> Result {
    size.give(external_len(name, count, &datatype)? as i64)
}
