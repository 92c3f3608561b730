//! The calls that choose a predefined datatype by its size, its precision or its parts.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use byway_process::lock;

use crate::abi::*;
use crate::arguments::Out;
use crate::datatype::{Contents, Datatype, PAIRS};
use crate::error::{Result, fail, require};
use crate::handle::{Kept, Ref};

/// Fortran's kinds of integer, each with its decimal range.
const INTEGERS: [(c_int, MPI_Datatype); 5] = [
    (2, MPI_INTEGER1),
    (4, MPI_INTEGER2),
    (9, MPI_INTEGER4),
    (18, MPI_INTEGER8),
    (38, MPI_INTEGER16),
];

/// Fortran's kinds of real and complex number, each with its decimal precision and range.
const REALS: &[(c_int, c_int, [MPI_Datatype; 2])] = &[
    (6, 37, [MPI_REAL4, MPI_COMPLEX8]),
    (15, 307, [MPI_REAL8, MPI_COMPLEX16]),
    #[cfg(target_arch = "x86_64")]
    (18, 4931, [MPI_LONG_DOUBLE, MPI_C_LONG_DOUBLE_COMPLEX]),
    (33, 4931, [MPI_REAL16, MPI_COMPLEX32]),
];

/// The datatype that stands for `named` under these arguments. It is made once, and cannot be freed.
fn unnamed(combiner: c_int, arguments: &[c_int], named: MPI_Datatype) -> Result<MPI_Datatype> {
    static MADE: Mutex<BTreeMap<Vec<c_int>, Kept<Datatype>>> = Mutex::new(BTreeMap::new());
    let (mut made, key) = (lock(&MADE), [&[combiner], arguments].concat());
    if let Some(datatype) = made.get(&key) {
        return Ok(datatype.handle());
    }
    let map = Ref::<Datatype>::named(named, &"datatype")?.map().clone();
    let datatype = Datatype::kept(map, Contents::new(combiner, false, &[]).integers(arguments))?;
    datatype.commit();
    Ok(made.entry(key).or_insert(datatype).handle())
}

pub fn type_create_f90_integer(range: c_int, new: Out<MPI_Datatype>) -> Result {
    let Some(&(_, named)) = INTEGERS.iter().find(|it| range <= it.0) else {
        fail!(MPI_ERR_ARG, "no integer has {range} decimal digits")
    };
    new.give(unnamed(MPI_COMBINER_F90_INTEGER, &[range], named)?)
}

/// The real type and the complex one. Either argument may be `MPI_UNDEFINED`, which is negative.
fn reals(precision: c_int, range: c_int) -> Result<[MPI_Datatype; 2]> {
    let is_given = [precision, range] != [MPI_UNDEFINED; 2];
    require!(is_given, MPI_ERR_ARG, "the precision and the range are both MPI_UNDEFINED");
    match REALS.iter().find(|it| precision <= it.0 && range <= it.1) {
        Some(found) => Ok(found.2),
        None => fail!(MPI_ERR_ARG, "no number has precision {precision} and range {range}"),
    }
}

pub fn type_create_f90_real(precision: c_int, range: c_int, new: Out<MPI_Datatype>) -> Result {
    new.give(unnamed(MPI_COMBINER_F90_REAL, &[precision, range], reals(precision, range)?[0])?)
}

pub fn type_create_f90_complex(precision: c_int, range: c_int, new: Out<MPI_Datatype>) -> Result {
    new.give(unnamed(MPI_COMBINER_F90_COMPLEX, &[precision, range], reals(precision, range)?[1])?)
}

pub fn type_match_size(class: c_int, size: c_int, datatype: Out<MPI_Datatype>) -> Result {
    let choices: &[_] = match class {
        MPI_TYPECLASS_INTEGER => &INTEGERS.map(|it| it.1),
        MPI_TYPECLASS_REAL => &[MPI_REAL2, MPI_REAL4, MPI_REAL8, MPI_REAL16],
        MPI_TYPECLASS_COMPLEX => &[MPI_COMPLEX4, MPI_COMPLEX8, MPI_COMPLEX16, MPI_COMPLEX32],
        _ => fail!(MPI_ERR_ARG, "{class} names no class of types"),
    };
    let mut choices = choices.iter().filter_map(|&it| Ref::<Datatype>::find(it));
    match choices.find(|it| it.size == size as usize) {
        Some(found) => datatype.give(found.handle()),
        None => fail!(MPI_ERR_ARG, "no type of that class has {size} bytes"),
    }
}

/// Only the pairs that have names exist, as the standard allows.
pub fn type_get_value_index(
    value: Ref<Datatype>,
    index: Ref<Datatype>,
    pair: Out<MPI_Datatype>,
) -> Result {
    let found = PAIRS.iter().find(|it| it.1 == [value.handle(), index.handle()]);
    pair.give(found.map_or(MPI_DATATYPE_NULL, |it| it.0))
}
