//! The constructors of datatypes that repeat and list others.

use std::ffi::c_int;

#[cfg(not(standard_abi))]
pub use self::{
    type_create_hindexed as type_hindexed, type_create_hvector as type_hvector,
    type_create_struct as type_struct,
};
use crate::abi::*;
use crate::arguments::{Array, Count, Out, WideArray, from_c};
use crate::datatype::{Contents, Datatype, TypeMap};
use crate::error::Result;
use crate::handle::Ref;

/// A constructor's count, and whether it has come by the form for large counts.
#[derive(Clone, Copy)]
pub struct Leading(usize, bool);

from_c! {
    [] Leading, from c_int, i64: |it, name| Ok(Self(Count::new(it, name)?.0, size_of_val(&it) > size_of::<c_int>()));
}

impl Leading {
    fn contents(self, combiner: c_int, datatypes: &[Ref<Datatype>]) -> Contents {
        Contents::new(combiner, self.1, datatypes).counts(&[self.0])
    }
}

pub fn type_contiguous(count: Leading, old: Ref<Datatype>, new: Out<MPI_Datatype>) -> Result {
    let contents = count.contents(MPI_COMBINER_CONTIGUOUS, &[old]);
    new.give(Datatype::derive(old.copies(count.0), contents)?)
}

pub fn type_vector(
    count: Leading,
    Count(length): Count,
    stride: i64,
    old: Ref<Datatype>,
    new: Out<MPI_Datatype>,
) -> Result {
    let map = || old.copies(length)?.repeated(count.0, stride.checked_mul(old.extent())?);
    let contents = count.contents(MPI_COMBINER_VECTOR, &[old]).numbers([length as i64, stride]);
    new.give(Datatype::derive(map(), contents)?)
}

pub fn type_create_hvector(
    count: Leading,
    Count(length): Count,
    stride: i64,
    old: Ref<Datatype>,
    new: Out<MPI_Datatype>,
) -> Result {
    let map = old.copies(length).and_then(|block| block.repeated(count.0, stride));
    let contents = count.contents(MPI_COMBINER_HVECTOR, &[old]).counts(&[length]);
    new.give(Datatype::derive(map, contents.addresses(&[stride]))?)
}

/// Makes an indexed type of any kind, or a struct. Where there is just one length or datatype, every block has it.
fn listed(
    (combiner, count): (c_int, Leading),
    lengths: &[usize],
    displacements: WideArray,
    datatypes: &[Ref<Datatype>],
) -> Result<MPI_Datatype> {
    let displacements = displacements.read(count.0)?;
    let contents = count.contents(combiner, datatypes).counts(lengths);
    let (contents, unit) = match combiner {
        MPI_COMBINER_INDEXED | MPI_COMBINER_INDEXED_BLOCK => {
            (contents.numbers(displacements.iter().copied()), datatypes[0].extent())
        }
        _ => (contents.addresses(&displacements), 1),
    };
    let blocks = displacements.iter().zip(lengths.iter().cycle()).zip(datatypes.iter().cycle());
    let map = TypeMap::joined(blocks.map(|((displacement, &length), datatype)| {
        datatype.copies(length)?.shifted(displacement.checked_mul(unit)?)
    }));
    let map = if combiner == MPI_COMBINER_STRUCT { map.and_then(TypeMap::padded) } else { map };
    Datatype::derive(map, contents)
}

macro_rules! indexed {
    ($($uneven:ident: $uneven_combiner:ident, $even:ident: $even_combiner:ident;)*) => {$(
        pub fn $uneven(
            count: Leading,
            lengths: WideArray,
            displacements: WideArray,
            old: Ref<Datatype>,
            new: Out<MPI_Datatype>,
        ) -> Result {
            new.give(listed(($uneven_combiner, count), &lengths.counts(count.0)?, displacements, &[old])?)
        }

        pub fn $even(
            count: Leading,
            Count(length): Count,
            displacements: WideArray,
            old: Ref<Datatype>,
            new: Out<MPI_Datatype>,
        ) -> Result {
            new.give(listed(($even_combiner, count), &[length], displacements, &[old])?)
        }
    )*};
}

indexed! {
    type_indexed: MPI_COMBINER_INDEXED, type_create_indexed_block: MPI_COMBINER_INDEXED_BLOCK;
    type_create_hindexed: MPI_COMBINER_HINDEXED, type_create_hindexed_block: MPI_COMBINER_HINDEXED_BLOCK;
}

pub fn type_create_struct(
    count: Leading,
    lengths: WideArray,
    displacements: WideArray,
    datatypes: Array<MPI_Datatype>,
    new: Out<MPI_Datatype>,
) -> Result {
    let fields = datatypes.cells(count.0)?.iter().map(|it| Ref::named(it.get(), datatypes.name()));
    let (lengths, fields) = (lengths.counts(count.0)?, fields.collect::<Result<Vec<_>>>()?);
    new.give(listed((MPI_COMBINER_STRUCT, count), &lengths, displacements, &fields)?)
}

fn resized(old: Ref<Datatype>, lb: i64, extent: i64, is_large: bool) -> Result<MPI_Datatype> {
    let contents = Contents::new(MPI_COMBINER_RESIZED, is_large, &[old]).addresses(&[lb, extent]);
    Datatype::derive(old.map().clone().resized(lb, extent), contents)
}

pub fn type_create_resized(
    old: Ref<Datatype>,
    lb: i64,
    extent: i64,
    new: Out<MPI_Datatype>,
) -> Result {
    new.give(resized(old, lb, extent, false)?)
}

pub fn type_create_resized_c(
    old: Ref<Datatype>,
    lb: i64,
    extent: i64,
    new: Out<MPI_Datatype>,
) -> Result {
    new.give(resized(old, lb, extent, true)?)
}

pub fn type_dup(old: Ref<Datatype>, new: Out<MPI_Datatype>) -> Result {
    new.set(MPI_DATATYPE_NULL);
    let copy = Datatype::kept(old.map().clone(), Contents::new(MPI_COMBINER_DUP, false, &[old]))?;
    if old.is_committed() {
        copy.commit();
    }
    if let Err(error) = old.attributes.copy_to(old.handle(), &copy.attributes) {
        return copy.attributes.delete_all(copy.handle()).and(Err(error));
    }
    new.give(copy.lend())
}
