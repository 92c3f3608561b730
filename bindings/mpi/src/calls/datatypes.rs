//! Committing and freeing datatypes, and questions about them.

use std::ffi::{CStr, c_int, c_void};

#[cfg(not(standard_abi))]
pub use self::get_address as address;
use crate::abi::*;
use crate::arguments::{Address, Array, Count, InOut, Out, TextOut, Wide};
use crate::datatype::{Datatype, fitting, total};
use crate::error::{Result, require};
use crate::handle::Ref;
use crate::label::Label;
use crate::status::Status;

pub fn type_commit(handle: InOut<MPI_Datatype>) -> Result {
    Ref::<Datatype>::named(handle.get(), &"datatype").map(|it| it.commit())
}

pub fn type_free(handle: InOut<MPI_Datatype>) -> Result {
    let datatype = Ref::<Datatype>::named(handle.get(), &"datatype")?;
    // `MPI_Type_get_contents` lends the same object again.
    if datatype.loans() == 1 {
        datatype.attributes.delete_all(datatype.handle())?;
    }
    datatype.take_back().map(|_| handle.set(MPI_DATATYPE_NULL))
}

pub fn type_size(datatype: Ref<Datatype>, size: Wide) -> Result {
    size.give(Some(datatype.size))
}

pub fn type_get_extent(datatype: Ref<Datatype>, lb: Out<i64>, extent: Out<i64>) -> Result {
    lb.set(datatype.lb());
    extent.give(datatype.extent())
}

pub fn type_get_true_extent(datatype: Ref<Datatype>, lb: Out<i64>, extent: Out<i64>) -> Result {
    lb.set(datatype.true_lb());
    extent.give(datatype.true_extent())
}

#[cfg(not(standard_abi))]
pub fn type_extent(datatype: Ref<Datatype>, extent: Out<i64>) -> Result {
    extent.give(datatype.extent())
}

#[cfg(not(standard_abi))]
pub fn type_lb(datatype: Ref<Datatype>, lb: Out<i64>) -> Result {
    lb.give(datatype.lb())
}

#[cfg(not(standard_abi))]
pub fn type_ub(datatype: Ref<Datatype>, ub: Out<i64>) -> Result {
    ub.give(datatype.lb() + datatype.extent())
}

pub fn get_address(location: Address, address: Out<i64>) -> Result {
    address.give(location.get::<u8>().expose_provenance() as i64)
}

pub fn aint_add(base: i64, displacement: i64) -> i64 {
    base.wrapping_add(displacement)
}

pub fn aint_diff(address: i64, other: i64) -> i64 {
    address.wrapping_sub(other)
}

pub fn get_count(status: &MPI_Status, datatype: Ref<Datatype>, count: Wide) -> Result {
    let (len, size) = (Status::load(status).len, datatype.size);
    count.give(len.is_multiple_of(size).then(|| len / size.max(1)))
}

pub fn get_elements(status: &MPI_Status, datatype: Ref<Datatype>, count: Wide) -> Result {
    count.give(match Status::load(status).len {
        0 => Some(0),
        len => datatype.signature().and_then(|it| it.elements_in(len)),
    })
}

pub fn status_set_elements(
    status: &mut MPI_Status,
    datatype: Ref<Datatype>,
    Count(count): Count,
) -> Result {
    let len = fitting(total(datatype.signature().map_or(Some(0), |it| it.len_of(count))))?;
    Status { len, ..Status::load(status) }.store(status);
    Ok(())
}

fn check_plain(datatype: &Datatype) -> Result {
    let cause = "the datatype was made with large counts, so it needs this call's form with `_c`";
    require!(datatype.contents.large_counts.is_empty(), MPI_ERR_TYPE, "{cause}");
    Ok(())
}

pub fn type_get_envelope(
    datatype: Ref<Datatype>,
    integers: Wide,
    addresses: Wide,
    datatypes: Wide,
    combiner: Out<c_int>,
) -> Result {
    check_plain(&datatype)?;
    let lengths = datatype.contents.lengths().map(Some);
    integers.give(lengths[0]).and(addresses.give(lengths[1])).and(datatypes.give(lengths[3]))?;
    combiner.give(datatype.contents.combiner)
}

pub fn type_get_envelope_c(
    datatype: Ref<Datatype>,
    integers: Out<i64>,
    addresses: Out<i64>,
    large_counts: Out<i64>,
    datatypes: Out<i64>,
    combiner: Out<c_int>,
) -> Result {
    let places = [integers, addresses, large_counts, datatypes];
    places.iter().zip(datatype.contents.lengths()).for_each(|(to, len)| to.set(len as i64));
    combiner.give(datatype.contents.combiner)
}

pub fn type_get_contents(
    datatype: Ref<Datatype>,
    max_integers: Count,
    max_addresses: Count,
    max_datatypes: Count,
    integers: Array<c_int>,
    addresses: Array<i64>,
    datatypes: Array<MPI_Datatype>,
) -> Result {
    check_plain(&datatype)?;
    // There are no large counts, so any array can stand for theirs.
    let (max_large_counts, large_counts) = (Count(0), addresses);
    type_get_contents_c(
        datatype,
        max_integers,
        max_addresses,
        max_large_counts,
        max_datatypes,
        integers,
        addresses,
        large_counts,
        datatypes,
    )
}

pub fn type_get_contents_c(
    datatype: Ref<Datatype>,
    Count(max_integers): Count,
    Count(max_addresses): Count,
    Count(max_large_counts): Count,
    Count(max_datatypes): Count,
    integers: Array<c_int>,
    addresses: Array<i64>,
    large_counts: Array<i64>,
    datatypes: Array<MPI_Datatype>,
) -> Result {
    let contents = &datatype.contents;
    let is_named = contents.combiner == MPI_COMBINER_NAMED;
    require!(!is_named, MPI_ERR_TYPE, "a predefined datatype has no contents");
    let names = [integers.name(), addresses.name(), large_counts.name(), datatypes.name()];
    let room = [max_integers, max_addresses, max_large_counts, max_datatypes];
    for ((name, room), len) in names.into_iter().zip(room).zip(contents.lengths()) {
        require!(len <= room, MPI_ERR_ARG, "`{name}` has room for {room}, and needs {len}");
    }
    integers.write(&contents.integers)?;
    addresses.write(&contents.addresses)?;
    large_counts.write(&contents.large_counts)?;
    for (cell, old) in datatypes.cells(contents.datatypes.len())?.iter().zip(&contents.datatypes) {
        // Only a derived one is made of others, but for a struct with no fields.
        let is_derived =
            !old.contents.datatypes.is_empty() || old.contents.combiner == MPI_COMBINER_STRUCT;
        cell.set(if is_derived { old.lend() } else { old.handle() });
    }
    Ok(())
}

pub fn type_get_name(datatype: Option<Ref<Datatype>>, name: TextOut, len: Out<c_int>) -> Result {
    match datatype {
        Some(datatype) => datatype.label.write_to(name, len),
        None => Label::new("MPI_DATATYPE_NULL").write_to(name, len),
    }
}

pub fn type_set_name(datatype: Ref<Datatype>, name: &CStr) -> Result {
    datatype.label.set(name);
    Ok(())
}

pub fn type_get_attr(
    datatype: Ref<Datatype>,
    keyval: c_int,
    value: Out<*mut c_void>,
    flag: Out<c_int>,
) -> Result {
    datatype.attributes.get(keyval, value, flag)
}

pub fn type_set_attr(datatype: Ref<Datatype>, keyval: c_int, value: Address) -> Result {
    datatype.attributes.set(datatype.handle(), keyval, value)
}

pub fn type_delete_attr(datatype: Ref<Datatype>, keyval: c_int) -> Result {
    datatype.attributes.delete(datatype.handle(), keyval)
}
