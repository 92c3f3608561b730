//! Cartesian topologies. Ranks are never reordered.

use std::ffi::c_int;
use std::sync::Arc;

use super::communicators::NewComm;
use super::groups::length;
use super::splits::give;
use crate::abi::*;
use crate::arguments::{Array, Out};
use crate::comm::Comm;
use crate::error::{Result, fail, require};
use crate::factors;
use crate::handle::Ref;
use crate::topology::{Dimension, Grid, Shape, Topology};

pub(super) type Ints<'a> = Array<'a, c_int>;

pub fn dims_create(nodes: c_int, ndims: c_int, dims: Ints) -> Result {
    require!(ndims >= 0, MPI_ERR_DIMS, "`ndims` is {ndims}, which is negative");
    require!(nodes > 0, MPI_ERR_ARG, "`nnodes` is {nodes}, which is not positive");
    let (free, given): (Vec<_>, Vec<_>) =
        dims.cells(ndims as usize)?.iter().partition(|it| it.get() == 0);
    let mut rest = nodes;
    for len in given.iter().map(|it| it.get()) {
        require!(len > 0, MPI_ERR_DIMS, "a dimension is {len}, which is negative");
        require!(
            rest % len == 0,
            MPI_ERR_DIMS,
            "the product of the given dimensions does not divide {nodes}"
        );
        rest /= len;
    }
    require!(
        rest == 1 || !free.is_empty(),
        MPI_ERR_DIMS,
        "the product of the dimensions is less than {nodes}"
    );
    let mut factors = factors::balanced(rest as u32, free.len()).into_iter();
    free.iter().for_each(|it| it.set(factors.next().unwrap_or(1) as c_int));
    Ok(())
}

/// This process's rank in a topology of so many nodes, which has the communicator's first ranks.
pub(super) fn rank_among(comm: &Comm, nodes: usize) -> Result<Option<c_int>> {
    comm.check_intra()?;
    let size = comm.size();
    require!(
        nodes <= size,
        MPI_ERR_ARG,
        "the topology has more nodes than the communicator's {size} processes"
    );
    Ok(Some(comm.rank()).filter(|&it| (it as usize) < nodes))
}

/// Gives the first so many ranks a communicator with a topology.
pub(super) fn arrange(
    (comm, nodes): (&Comm, usize),
    new: NewComm,
    topology: impl FnOnce(c_int) -> Result<Topology>,
) -> Result {
    let (seed, Some(rank)) = (comm.next_seed(), rank_among(comm, nodes)?) else {
        return give(new, None);
    };
    let mut child = comm.child(seed, comm.processes()[..nodes].iter().copied().collect(), None)?;
    child.topology = Some(Arc::new(topology(rank)?));
    give(new, Some(child))
}

fn read_grid(ndims: c_int, dims: Ints, periods: Ints) -> Result<Grid> {
    require!(ndims >= 0, MPI_ERR_DIMS, "`ndims` is {ndims}, which is negative");
    let dimension = |(len, period): (c_int, c_int)| {
        require!(len > 0, MPI_ERR_DIMS, "a dimension is {len}, which is not positive");
        Ok(Dimension { len, is_periodic: period != 0 })
    };
    let given = dims.read(ndims as usize)?.into_iter().zip(periods.read(ndims as usize)?);
    given.map(dimension).collect::<Result<_>>().map(Grid)
}

fn grid_of(comm: &Comm) -> Result<&Grid> {
    match comm.shape() {
        Some(Shape::Cartesian(grid)) => Ok(grid),
        _ => fail!(MPI_ERR_TOPOLOGY, "the communicator has no Cartesian topology"),
    }
}

/// Fills an array that has an item for each dimension.
fn write_each(to: Ints, room: c_int, items: impl IntoIterator<Item = c_int>) -> Result {
    let items = Vec::from_iter(items);
    let ndims = items.len();
    require!(
        length(room, "maxdims")? >= ndims,
        MPI_ERR_ARG,
        "`maxdims` is {room}, and the grid has {ndims} dimensions"
    );
    to.write(&items)
}

pub fn cart_create(
    comm: Ref<Comm>,
    ndims: c_int,
    dims: Ints,
    periods: Ints,
    _reorder: bool,
    new: NewComm,
) -> Result {
    let grid = read_grid(ndims, dims, periods)?;
    arrange((&comm, grid.size()), new, |rank| Ok(Topology::cartesian(grid, rank)))
}

pub fn cart_map(
    comm: Ref<Comm>,
    ndims: c_int,
    dims: Ints,
    periods: Ints,
    rank: Out<c_int>,
) -> Result {
    rank.give(rank_among(&comm, read_grid(ndims, dims, periods)?.size())?.unwrap_or(MPI_UNDEFINED))
}

/// Every process can work out who shares its part of the grid, so this takes no communication.
pub fn cart_sub(comm: Ref<Comm>, remain_dims: Ints, new: NewComm) -> Result {
    let (grid, seed) = (grid_of(&comm)?, comm.next_seed());
    let remains = Vec::from_iter(remain_dims.read(grid.0.len())?.iter().map(|&it| it != 0));
    // By the standard each process is then a grid of its own, but programs that were built for MPICH expect only one.
    if cfg!(not(standard_abi)) && !remains.contains(&true) && comm.rank() != 0 {
        return give(new, None);
    }
    let (part, ranks) = grid.part(comm.rank(), &remains);
    let processes = ranks.iter().map(|&rank| comm.processes()[rank as usize]).collect();
    let mut child = comm.child(seed, processes, None)?;
    child.topology = Some(Arc::new(Topology::cartesian(part, child.rank())));
    give(new, Some(child))
}

pub fn cartdim_get(comm: Ref<Comm>, ndims: Out<c_int>) -> Result {
    ndims.give(grid_of(&comm)?.0.len() as c_int)
}

pub fn cart_get(
    comm: Ref<Comm>,
    maxdims: c_int,
    dims: Ints,
    periods: Ints,
    coords: Ints,
) -> Result {
    let grid = grid_of(&comm)?;
    write_each(dims, maxdims, grid.0.iter().map(|it| it.len))?;
    write_each(periods, maxdims, grid.0.iter().map(|it| it.is_periodic.into()))?;
    cart_coords(comm, comm.rank(), maxdims, coords)
}

pub fn cart_coords(comm: Ref<Comm>, rank: c_int, maxdims: c_int, coords: Ints) -> Result {
    let (grid, size) = (grid_of(&comm)?, comm.size());
    require!((rank as usize) < size, MPI_ERR_RANK, "there is no rank {rank} in a grid of {size}");
    write_each(coords, maxdims, grid.coordinates(rank))
}

pub fn cart_rank(comm: Ref<Comm>, coords: Ints, rank: Out<c_int>) -> Result {
    let (Grid(dimensions), mut found) = (grid_of(&comm)?, 0);
    for (at, (&dimension, given)) in
        dimensions.iter().zip(coords.cells(dimensions.len())?).enumerate()
    {
        let (given, len) = (given.get(), dimension.len);
        let Some(coordinate) = dimension.place(given.into()) else {
            fail!(
                MPI_ERR_ARG,
                "`coords[{at}]` is {given}, and that dimension has {len} and is not periodic"
            )
        };
        found = found * len + coordinate;
    }
    rank.give(found)
}

pub fn cart_shift(
    comm: Ref<Comm>,
    direction: c_int,
    steps: c_int,
    source: Out<c_int>,
    dest: Out<c_int>,
) -> Result {
    let (grid, along) = (grid_of(&comm)?, direction as usize);
    let ndims = grid.0.len();
    let class = if ndims == 0 { MPI_ERR_DIMS } else { MPI_ERR_ARG };
    require!(
        along < ndims,
        class,
        "`direction` is {direction}, and the grid has {ndims} dimensions"
    );
    let [below, above] = grid.shift(comm.rank(), along, steps);
    source.set(below);
    dest.give(above)
}
