//! The constructors of datatypes that are one process's part of an array.

use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::{Array, Count, Out, WideArray};
use crate::datatype::{Contents, Datatype, TypeMap};
use crate::error::{Result, fail, require};
use crate::handle::Ref;

/// The indices that a part has along one dimension: `length` of them from `start`, and again after every `period`,
/// until the dimension ends.
struct Axis {
    size: usize,
    start: usize,
    length: usize,
    period: usize,
}

impl Axis {
    /// Picks those of `item`, which has the extent of one index.
    fn pick(&self, item: &TypeMap) -> Option<TypeMap> {
        let (stride, start) = (item.bounds.extent(), self.start.min(self.size));
        let bytes = |indices: usize| stride.checked_mul(indices.try_into().ok()?);
        let period = self.period.clamp(1, self.size.max(1));
        let (turns, rest) = ((self.size - start) / period, (self.size - start) % period);
        let (whole, tail) = if rest >= self.length { (turns + 1, 0) } else { (turns, rest) };
        let blocks = item.repeated(self.length.min(self.size), stride)?;
        let parts = [
            blocks.repeated(whole, bytes(period)?),
            item.repeated(tail, stride)?.shifted(bytes(turns * period)?),
        ];
        TypeMap::joined(parts.into_iter())?.shifted(bytes(start)?)?.resized(0, bytes(self.size)?)
    }
}

fn part(mut axes: Vec<Axis>, order: c_int, old: &Datatype) -> Result<Option<TypeMap>> {
    require!(!axes.is_empty(), MPI_ERR_DIMS, "an array must have at least one dimension");
    match order {
        MPI_ORDER_C => axes.reverse(),
        MPI_ORDER_FORTRAN => {}
        _ => fail!(MPI_ERR_ARG, "`order` is {order}, not MPI_ORDER_C or MPI_ORDER_FORTRAN"),
    }
    Ok(axes.iter().try_fold(old.map().clone(), |item, axis| axis.pick(&item)))
}

pub fn type_create_subarray(
    Count(ndims): Count,
    sizes: WideArray,
    subsizes: WideArray,
    starts: WideArray,
    order: c_int,
    old: Ref<Datatype>,
    new: Out<MPI_Datatype>,
) -> Result {
    let contents =
        Contents::new(MPI_COMBINER_SUBARRAY, matches!(sizes, WideArray::Large(_)), &[old]);
    let (sizes, subsizes) = (sizes.counts(ndims)?, subsizes.counts(ndims)?);
    let starts = starts.counts(ndims)?;
    let axis = |at: usize| {
        let (size, length, start) = (sizes[at], subsizes[at], starts[at]);
        require!(
            start + length <= size,
            MPI_ERR_ARG,
            "dimension {at} has {size} indices, so it has not {length} from {start}"
        );
        Ok(Axis { size, start, length, period: size })
    };
    let map = part((0..ndims).map(axis).collect::<Result<_>>()?, order, &old)?;
    let contents = contents.integers(&[ndims as c_int]).counts(&sizes).counts(&subsizes);
    new.give(Datatype::derive(map, contents.counts(&starts).integers(&[order]))?)
}

/// The length of the blocks in which a dimension is dealt to some processes.
fn block_length(size: usize, processes: usize, how: c_int, argument: c_int) -> Result<usize> {
    let given = argument as usize;
    Ok(match (how, argument) {
        (MPI_DISTRIBUTE_NONE, _) => size,
        (MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_DFLT_DARG) => size.div_ceil(processes),
        (MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_DFLT_DARG) => 1,
        (MPI_DISTRIBUTE_BLOCK | MPI_DISTRIBUTE_CYCLIC, ..=0) => {
            fail!(MPI_ERR_ARG, "a distribution's argument is {argument}, which is not positive")
        }
        (MPI_DISTRIBUTE_BLOCK, _) if given * processes < size => {
            fail!(MPI_ERR_ARG, "{processes} blocks of {given} do not cover {size} indices")
        }
        (MPI_DISTRIBUTE_BLOCK | MPI_DISTRIBUTE_CYCLIC, _) => given,
        _ => fail!(MPI_ERR_ARG, "{how} names no distribution"),
    })
}

pub fn type_create_darray(
    size: c_int,
    rank: c_int,
    Count(ndims): Count,
    sizes: WideArray,
    distributions: Array<c_int>,
    arguments: Array<c_int>,
    grid: Array<c_int>,
    order: c_int,
    old: Ref<Datatype>,
    new: Out<MPI_Datatype>,
) -> Result {
    require!((0..size).contains(&rank), MPI_ERR_RANK, "`rank` is {rank}, and `size` is {size}");
    let contents = Contents::new(MPI_COMBINER_DARRAY, matches!(sizes, WideArray::Large(_)), &[old]);
    let (sizes, distributions) = (sizes.counts(ndims)?, distributions.read(ndims)?);
    let (arguments, grid) = (arguments.read(ndims)?, grid.read(ndims)?);
    let product = grid.iter().try_fold(1, |all: c_int, &it| all.checked_mul(it).filter(|_| it > 0));
    require!(product == Some(size), MPI_ERR_ARG, "a grid of {grid:?} has not {size} processes");
    // Whatever the array's order, the grid's is that of C.
    let mut later = size as usize;
    let axis = |at: usize| {
        let (size, processes) = (sizes[at], grid[at] as usize);
        let length = block_length(size, processes, distributions[at], arguments[at])?;
        later /= processes;
        let start = length.saturating_mul(rank as usize / later % processes);
        Ok(Axis { size, start, length, period: length.saturating_mul(processes) })
    };
    let map = part((0..ndims).map(axis).collect::<Result<_>>()?, order, &old)?;
    let contents = contents.integers(&[size, rank, ndims as c_int]).counts(&sizes);
    let contents = contents.integers(&[distributions, arguments, grid, vec![order]].concat());
    new.give(Datatype::derive(map, contents)?)
}
