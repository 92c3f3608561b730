//! Graph topologies, both whole and distributed. Ranks are never reordered.

use std::ffi::c_int;

use super::communicators::{Hints, NewComm};
use super::grids::{Ints, arrange, rank_among};
use super::groups::length;
use crate::abi::*;
use crate::arguments::Out;
use crate::comm::{Comm, Traffic};
use crate::error::{Result, fail, require};
use crate::handle::Ref;
use crate::topology::{Graph, Shape, Topology};
use crate::{collective, notes, task};

/// In MPICH's interface these are variables, whose values are addresses that no array of the program's has.
#[cfg(not(standard_abi))]
mod markers {
    use std::ffi::c_int;

    static PLACES: [c_int; 2] = [0; 2];

    #[unsafe(no_mangle)]
    static MPI_UNWEIGHTED: &c_int = &PLACES[0];
    #[unsafe(no_mangle)]
    static MPI_WEIGHTS_EMPTY: &c_int = &PLACES[1];

    pub fn addresses() -> [usize; 2] {
        [0, 1].map(|at| (&raw const PLACES[at]).addr())
    }
}

/// What a program has given as an array of weights.
#[derive(Clone, Copy)]
enum Weights<'a> {
    Unweighted,
    Empty,
    Given(Ints<'a>),
}

impl<'a> Weights<'a> {
    fn new(array: Ints<'a>) -> Self {
        #[cfg(not(standard_abi))]
        let [unweighted, empty] = markers::addresses();
        #[cfg(standard_abi)]
        let [unweighted, empty] = [MPI_UNWEIGHTED, MPI_WEIGHTS_EMPTY];
        match array.address() {
            address if address == unweighted => Self::Unweighted,
            address if address == empty => Self::Empty,
            _ => Self::Given(array),
        }
    }

    fn read(self, edges: usize) -> Result<Option<Vec<c_int>>> {
        match self {
            Self::Unweighted => Ok(None),
            Self::Empty if edges == 0 => Ok(Some(Vec::new())),
            Self::Empty => fail!(MPI_ERR_ARG, "the weights of {edges} edges are MPI_WEIGHTS_EMPTY"),
            Self::Given(array) => read_naturals(array, edges).map(Some),
        }
    }
}

fn read_naturals(array: Ints, len: usize) -> Result<Vec<c_int>> {
    let (numbers, name) = (array.read(len)?, array.name());
    match numbers.iter().copied().enumerate().find(|it| it.1 < 0) {
        Some((at, number)) => fail!(MPI_ERR_ARG, "`{name}[{at}]` is {number}, which is negative"),
        None => Ok(numbers),
    }
}

fn read_ranks(array: Ints, len: usize, nodes: usize) -> Result<Vec<c_int>> {
    let (ranks, name) = (array.read(len)?, array.name());
    let is_wrong = |rank: c_int| rank as usize >= nodes && rank != MPI_PROC_NULL;
    match ranks.iter().copied().enumerate().find(|it| is_wrong(it.1)) {
        Some((at, rank)) => {
            fail!(MPI_ERR_RANK, "`{name}[{at}]` is {rank}, and the graph has {nodes} nodes")
        }
        None => Ok(ranks),
    }
}

/// Fills an array with as many of the items as it has room for.
fn write_first(to: Ints, (room, name): (c_int, &'static str), items: &[c_int]) -> Result {
    to.write(&items[..items.len().min(length(room, name)?)])
}

pub fn topo_test(comm: Ref<Comm>, kind: Out<c_int>) -> Result {
    kind.give(match comm.shape() {
        Some(Shape::Cartesian(_)) => MPI_CART,
        Some(Shape::Graph(_)) => MPI_GRAPH,
        Some(Shape::Distributed(_)) => MPI_DIST_GRAPH,
        None => MPI_UNDEFINED,
    })
}

fn read_graph(comm: &Comm, nnodes: c_int, index: Ints, edges: Ints) -> Result<Graph> {
    let nodes = length(nnodes, "nnodes")?;
    rank_among(comm, nodes)?;
    let ends = read_naturals(index, nodes)?;
    require!(ends.is_sorted(), MPI_ERR_ARG, "an item of `index` is less than the one before");
    Ok(Graph { edges: read_ranks(edges, ends.last().map_or(0, |&it| it as usize), nodes)?, ends })
}

fn graph_of(comm: &Comm) -> Result<&Graph> {
    match comm.shape() {
        Some(Shape::Graph(graph)) => Ok(graph),
        _ => fail!(MPI_ERR_TOPOLOGY, "the communicator has no graph topology"),
    }
}

pub fn graph_create(
    comm: Ref<Comm>,
    nnodes: c_int,
    index: Ints,
    edges: Ints,
    _reorder: bool,
    new: NewComm,
) -> Result {
    let graph = read_graph(&comm, nnodes, index, edges)?;
    arrange((&comm, graph.ends.len()), new, |rank| {
        let neighbours = graph.neighbours(rank)?.to_vec();
        Ok(Topology::of_edges(Shape::Graph(graph), [neighbours.clone(), neighbours]))
    })
}

pub fn graph_map(
    comm: Ref<Comm>,
    nnodes: c_int,
    index: Ints,
    edges: Ints,
    rank: Out<c_int>,
) -> Result {
    let nodes = read_graph(&comm, nnodes, index, edges)?.ends.len();
    rank.give(rank_among(&comm, nodes)?.unwrap_or(MPI_UNDEFINED))
}

pub fn graphdims_get(comm: Ref<Comm>, nnodes: Out<c_int>, nedges: Out<c_int>) -> Result {
    let graph = graph_of(&comm)?;
    nnodes.set(graph.ends.len() as c_int);
    nedges.give(graph.edges.len() as c_int)
}

pub fn graph_get(
    comm: Ref<Comm>,
    maxindex: c_int,
    maxedges: c_int,
    index: Ints,
    edges: Ints,
) -> Result {
    let graph = graph_of(&comm)?;
    write_first(index, (maxindex, "maxindex"), &graph.ends)?;
    write_first(edges, (maxedges, "maxedges"), &graph.edges)
}

pub fn graph_neighbors_count(comm: Ref<Comm>, rank: c_int, count: Out<c_int>) -> Result {
    count.give(graph_of(&comm)?.neighbours(rank)?.len() as c_int)
}

pub fn graph_neighbors(comm: Ref<Comm>, rank: c_int, room: c_int, neighbours: Ints) -> Result {
    write_first(neighbours, (room, "maxneighbors"), graph_of(&comm)?.neighbours(rank)?)
}

pub fn dist_graph_create_adjacent(
    comm: Ref<Comm>,
    indegree: c_int,
    sources: Ints,
    source_weights: Ints,
    outdegree: c_int,
    destinations: Ints,
    destination_weights: Ints,
    _: Hints,
    _reorder: bool,
    new: NewComm,
) -> Result {
    let sources = read_ranks(sources, length(indegree, "indegree")?, comm.size())?;
    let destinations = read_ranks(destinations, length(outdegree, "outdegree")?, comm.size())?;
    let inward = Weights::new(source_weights).read(sources.len())?;
    let outward = Weights::new(destination_weights).read(destinations.len())?;
    let weights = match (inward, outward) {
        (Some(inward), Some(outward)) => Some([inward, outward]),
        (Some(given), None) | (None, Some(given)) if !given.is_empty() => {
            fail!(MPI_ERR_ARG, "only one of the two lists of weights is MPI_UNWEIGHTED")
        }
        _ => None,
    };
    let topology = Topology::of_edges(Shape::Distributed(weights), [sources, destinations]);
    arrange((&comm, comm.size()), new, |_| Ok(topology))
}

/// Sends each rank its note, unless that is empty, and gives those that came here, end to end in order of rank.
fn deliver(comm: &Comm, outgoing: Vec<Vec<i64>>) -> Result<Vec<i64>> {
    let (library, peers) = (comm.library, comm.group.members());
    let mut has_note = Vec::from_iter(outgoing.iter().map(|it| u8::from(!it.is_empty())));
    task::block_on(library, collective::alltoall(library, &comm.group, &mut has_note))?;
    let outgoing = peers.iter().zip(outgoing).filter(|it| !it.1.is_empty());
    let send = |(&to, note)| notes::send(library, comm.envelope(to, Traffic::Edges, 0), note);
    let (sends, mut incoming) = (Vec::from_iter(outgoing.map(send)), Vec::new());
    for (&from, _) in peers.iter().zip(has_note).filter(|it| it.1 != 0) {
        incoming.extend(notes::receive(library, comm.pattern(from, Traffic::Edges, 0))?);
    }
    notes::finish(library, sends).map(|()| incoming)
}

/// Any process may give any edge, and tells its two ends. Each hears which of its lists the edge is for, the other end
/// and the weight.
pub fn dist_graph_create(
    comm: Ref<Comm>,
    n: c_int,
    sources: Ints,
    degrees: Ints,
    destinations: Ints,
    weights: Ints,
    _: Hints,
    _reorder: bool,
    new: NewComm,
) -> Result {
    comm.check_intra()?;
    let (comm, size, n) = (comm.keep(), comm.size(), length(n, "n")?);
    let (sources, degrees) = (read_ranks(sources, n, size)?, read_naturals(degrees, n)?);
    let destinations = read_ranks(destinations, degrees.iter().map(|&it| it as usize).sum(), size)?;
    let weights = Weights::new(weights).read(destinations.len())?;
    let sources = sources
        .into_iter()
        .zip(degrees)
        .flat_map(|(it, degree)| std::iter::repeat_n(it, degree as usize));
    let mut outgoing = vec![Vec::new(); size];
    for (at, (source, destination)) in sources.zip(destinations).enumerate() {
        let weight = weights.as_ref().map_or(1, |it| it[at]);
        for (list, end, other) in [(0, destination, source), (1, source, destination)] {
            if let Some(note) = outgoing.get_mut(end as usize) {
                note.extend([list, other, weight].map(i64::from));
            }
        }
    }
    let incoming = deliver(&comm, outgoing)?;
    let column = |at: usize| {
        let edges = incoming.chunks_exact(3);
        [0, 1].map(|list| {
            edges.clone().filter(|it| it[0] == list).map(|it| it[at] as c_int).collect()
        })
    };
    let topology = Topology::of_edges(Shape::Distributed(weights.map(|_| column(2))), column(1));
    arrange((&comm, size), new, |_| Ok(topology))
}

fn weights_of(comm: &Comm) -> Result<Option<&[Vec<c_int>; 2]>> {
    match comm.shape() {
        Some(Shape::Distributed(weights)) => Ok(weights.as_ref()),
        _ => fail!(MPI_ERR_TOPOLOGY, "the communicator has no distributed graph topology"),
    }
}

pub fn dist_graph_neighbors_count(
    comm: Ref<Comm>,
    indegree: Out<c_int>,
    outdegree: Out<c_int>,
    is_weighted: Out<c_int>,
) -> Result {
    is_weighted.set(weights_of(&comm)?.is_some());
    let neighbours = comm.neighbours()?;
    indegree.set(neighbours.sources.len() as c_int);
    outdegree.give(neighbours.destinations.len() as c_int)
}

pub fn dist_graph_neighbors(
    comm: Ref<Comm>,
    maxindegree: c_int,
    sources: Ints,
    source_weights: Ints,
    maxoutdegree: c_int,
    destinations: Ints,
    destination_weights: Ints,
) -> Result {
    let (weights, neighbours) = (weights_of(&comm)?, comm.neighbours()?);
    let rooms = [(maxindegree, "maxindegree"), (maxoutdegree, "maxoutdegree")];
    write_first(sources, rooms[0], &neighbours.sources)?;
    write_first(destinations, rooms[1], &neighbours.destinations)?;
    for (list, to) in [source_weights, destination_weights].into_iter().enumerate() {
        if let (Some(weights), Weights::Given(to)) = (weights, Weights::new(to)) {
            write_first(to, rooms[list], &weights[list])?;
        }
    }
    Ok(())
}
