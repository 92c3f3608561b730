//! The grids and graphs that a communicator may have.

use std::ffi::c_int;

use crate::abi::*;
use crate::error::{Result, require};

/// Whom a process hears from and sends to in a neighbourhood collective, in order. A rank may be there more than once.
pub struct Neighbours {
    pub sources: Vec<c_int>,
    pub destinations: Vec<c_int>,
    /// Then both lists have, for each dimension, the rank below and the rank above. Either may be `MPI_PROC_NULL`.
    pub is_cartesian: bool,
}

pub struct Topology {
    pub shape: Shape,
    pub neighbours: Neighbours,
}

pub enum Shape {
    Cartesian(Grid),
    Graph(Graph),
    /// A process knows only its own edges. These are the weights of its sources and of its destinations.
    Distributed(Option<[Vec<c_int>; 2]>),
}

#[derive(Clone, Copy)]
pub struct Dimension {
    /// It is positive.
    pub len: c_int,
    pub is_periodic: bool,
}

impl Dimension {
    /// A coordinate, wrapped round if that is allowed, unless it is off the grid.
    pub fn place(self, coordinate: i64) -> Option<c_int> {
        let wrapped = coordinate.rem_euclid(self.len.into());
        (self.is_periodic || wrapped == coordinate).then_some(wrapped as c_int)
    }
}

/// Its ranks are in row-major order. Only its [size](Self::size) may be asked until that is known to fit a communicator.
pub struct Grid(pub Vec<Dimension>);

impl Grid {
    /// The difference in rank between neighbours along a dimension.
    fn stride(&self, dimension: usize) -> c_int {
        self.0[dimension + 1..].iter().map(|it| it.len).product()
    }

    pub fn size(&self) -> usize {
        self.0.iter().fold(1, |size, it| size.saturating_mul(it.len as usize))
    }

    pub fn coordinates(&self, mut rank: c_int) -> Vec<c_int> {
        let mut coordinates = vec![0; self.0.len()];
        for (coordinate, dimension) in coordinates.iter_mut().zip(&self.0).rev() {
            (*coordinate, rank) = (rank % dimension.len, rank / dimension.len);
        }
        coordinates
    }

    /// The grid through a rank that has only the dimensions that remain, and the ranks here of its nodes.
    pub fn part(&self, rank: c_int, remains: &[bool]) -> (Self, Vec<c_int>) {
        let (mut kept, mut ranks) = (Vec::new(), vec![0]);
        for ((&dimension, own), &remains) in self.0.iter().zip(self.coordinates(rank)).zip(remains)
        {
            let span = if remains { 0..dimension.len } else { own..own + 1 };
            let along = |outer: c_int| span.clone().map(move |it| outer * dimension.len + it);
            ranks = ranks.into_iter().flat_map(along).collect();
            kept.extend(remains.then_some(dimension));
        }
        (Self(kept), ranks)
    }

    /// The ranks that lie so many steps below and above one along a dimension, or `MPI_PROC_NULL`.
    pub fn shift(&self, rank: c_int, along: usize, steps: c_int) -> [c_int; 2] {
        let (dimension, stride) = (self.0[along], self.stride(along));
        let from = rank / stride % dimension.len;
        [-i64::from(steps), steps.into()].map(|steps| {
            let to = dimension.place(i64::from(from) + steps);
            to.map_or(MPI_PROC_NULL, |to| rank + (to - from) * stride)
        })
    }
}

/// A graph that every process knows, as `MPI_Graph_create` was given it.
pub struct Graph {
    /// Where each node's edges end. They never fall, and the last is the number of edges.
    pub ends: Vec<c_int>,
    pub edges: Vec<c_int>,
}

impl Graph {
    pub fn neighbours(&self, rank: c_int) -> Result<&[c_int]> {
        let (node, nodes) = (rank as usize, self.ends.len());
        require!(node < nodes, MPI_ERR_RANK, "there is no rank {rank} in a graph of {nodes}");
        let start = node.checked_sub(1).map_or(0, |before| self.ends[before]);
        Ok(&self.edges[start as usize..self.ends[node] as usize])
    }
}

impl Topology {
    pub fn cartesian(grid: Grid, rank: c_int) -> Self {
        let sources = Vec::from_iter((0..grid.0.len()).flat_map(|it| grid.shift(rank, it, 1)));
        let neighbours = Neighbours { destinations: sources.clone(), sources, is_cartesian: true };
        Self { shape: Shape::Cartesian(grid), neighbours }
    }

    pub fn of_edges(shape: Shape, [sources, destinations]: [Vec<c_int>; 2]) -> Self {
        Self { shape, neighbours: Neighbours { sources, destinations, is_cartesian: false } }
    }
}
