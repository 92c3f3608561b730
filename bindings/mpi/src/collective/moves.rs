//! The plans of collectives that move data.

use std::ffi::c_int;
use std::ops::Range;

use byway::Rank;
use byway_pml::Collective;
use byway_pml::CollectiveKind::{self, *};

use super::plan::{Call, Plan};
use super::side::{Joined, Side};
use crate::abi::*;
use crate::buffer::Buffer;
use crate::comm::Comm;
use crate::error::{Result, require};

/// The ranks that messages can name.
pub(super) fn everyone(comm: &Comm) -> Range<c_int> {
    0..comm.remote_processes().len() as c_int
}

/// A rank's part in a collective that has a root.
pub(super) struct Role {
    pub is_root: bool,
    /// The root, if this rank has data for it or from it.
    pub root: Option<c_int>,
}

impl Role {
    pub fn of(comm: &Comm, root: c_int) -> Result<Self> {
        if comm.inter.is_some() && matches!(root, MPI_ROOT | MPI_PROC_NULL) {
            return Ok(Self { is_root: root == MPI_ROOT, root: None });
        }
        let size = everyone(comm).len();
        require!(
            everyone(comm).contains(&root),
            MPI_ERR_ROOT,
            "the root is {root} in a group of {size}"
        );
        Ok(Self { is_root: comm.inter.is_none() && root == comm.rank(), root: Some(root) })
    }
}

pub(super) fn rooted(kind: CollectiveKind, root: c_int) -> Collective {
    Collective { root: Rank(root as u32), ..Collective::new(kind) }
}

/// Fails if a call's input and output start at one address.
pub fn check_apart(input: &Buffer, output: &Buffer) -> Result {
    let [from, to] = [input, output].map(|it| it.convertor.address().filter(|_| it.len() > 0));
    require!(
        from.is_none() || from != to,
        MPI_ERR_BUFFER,
        "the send buffer is the receive buffer, for which there is MPI_IN_PLACE"
    );
    Ok(())
}

/// Fails unless a rank has room for just what it sends itself.
fn check_own(sent: usize, room: usize) -> Result {
    let class = if sent > room { MPI_ERR_TRUNCATE } else { MPI_ERR_COUNT };
    require!(sent == room, class, "this rank sends itself {sent} bytes, and receives {room}");
    Ok(())
}

/// A rank's own part, unless that lies in the whole already.
fn own_part(
    own: Option<Buffer>,
    whole: &Joined,
    comm: &Comm,
    is_sent: bool,
) -> Result<Option<Buffer>> {
    let Some(own) = own else { return Ok(None) };
    let place = whole.range(comm.rank() as usize, comm.size());
    if is_sent { check_own(own.len(), place.len()) } else { check_own(place.len(), own.len()) }?;
    let place = whole.whole.convertor.address().map(|it| it.wrapping_add(place.start));
    Ok(Some(own).filter(|it| place.is_none() || it.convertor.address() != place))
}

fn unless_in_place(side: Side) -> Result<Option<Buffer>> {
    (!side.is_in_place()).then(|| side.single()).transpose()
}

pub fn barrier(plan: &mut Plan) -> Result {
    plan.call(Call::new(Collective::new(Barrier), None, Buffer::EMPTY))
}

pub fn broadcast(plan: &mut Plan, comm: &Comm, data: Side, root: c_int) -> Result {
    if comm.inter.is_some() {
        let copies = |ranks| Ok(vec![data.single()?; ranks]);
        return linear(plan, comm, Broadcast, root, (data, &copies));
    }
    plan.expect_call();
    Role::of(comm, root)?;
    plan.call(Call::new(rooted(Broadcast, root), None, data.single()?))
}

/// A gather or a scatter, in which the root has the `whole`.
pub fn gather_or_scatter(
    plan: &mut Plan,
    comm: &Comm,
    kind: CollectiveKind,
    [own, whole]: [Side; 2],
    root: c_int,
) -> Result {
    if comm.inter.is_some() || kind.is_varying() {
        return linear(plan, comm, kind, root, (own, &|ranks| whole.parts(ranks)));
    }
    plan.expect_call();
    let call = |input, output| Call::new(rooted(kind, root), input, output);
    if !Role::of(comm, root)?.is_root {
        return plan.call(call(None, own.single()?));
    }
    let own = unless_in_place(own)?;
    let checked = whole
        .joined(comm.size())
        .and_then(|whole| Ok((own_part(own.clone(), &whole, comm, kind == Gather)?, whole.whole)));
    if let (Err(_), Gather, Some(own)) = (&checked, kind, own) {
        plan.stand_in(call(None, Buffer::scratch(own.len().saturating_mul(comm.size()))?));
    }
    plan.call(match checked? {
        (Some(own), whole) if kind == Scatter => call(Some(whole), own),
        (own, whole) => call(own, whole),
    })
}

/// An exchange between the root, which has so many `parts`, and each other rank.
fn linear(
    plan: &mut Plan,
    comm: &Comm,
    kind: CollectiveKind,
    root: c_int,
    (own, parts): (Side, &dyn Fn(usize) -> Result<Vec<Buffer>>),
) -> Result {
    let (Role { is_root, root }, is_gather) =
        (Role::of(comm, root)?, matches!(kind, Gather | Gatherv));
    let ranks = if is_root { everyone(comm) } else { 0..0 };
    if is_gather {
        plan.exchange(ranks.clone(), root)
    } else {
        plan.exchange(root, ranks.clone())
    }
    let mut parts = if is_root { parts(ranks.len())? } else { Vec::new() };
    let own = match root {
        Some(root) if is_root && own.is_in_place() => {
            parts[root as usize] = Buffer::EMPTY;
            Vec::new()
        }
        Some(_) => vec![own.single()?],
        None => Vec::new(),
    };
    if is_gather { plan.fill(parts, own) } else { plan.fill(own, parts) }
}

/// Has a plan copy what the core's call is to read, and what it has written.
fn stage(plan: &mut Plan, input: Option<&Joined>, output: &Joined) {
    plan.before.clone_from(&input.unwrap_or(output).staged);
    plan.after.extend(output.staged.iter().map(|[part, place]| [place.clone(), part.clone()]));
}

pub fn allgather(
    plan: &mut Plan,
    comm: &Comm,
    kind: CollectiveKind,
    [send, receive]: [Side; 2],
) -> Result {
    if comm.inter.is_some() {
        plan.exchange(everyone(comm), everyone(comm));
        let ranks = everyone(comm).len();
        return plan.fill(receive.parts(ranks)?, vec![send.single()?; ranks]);
    }
    plan.expect_call();
    let whole = receive.joined(comm.size())?.for_output()?;
    let own = own_part(unless_in_place(send)?, &whole, comm, true)?;
    stage(plan, None, &whole);
    own.is_some().then(|| plan.before.clear());
    plan.call(Call::new(
        Collective { received: whole.parts, ..Collective::new(kind) },
        own,
        whole.whole,
    ))
}

pub fn alltoall(
    plan: &mut Plan,
    comm: &Comm,
    kind: CollectiveKind,
    [send, receive]: [Side; 2],
) -> Result {
    // The core has one layout for a whole buffer, so it would need a copy of parts that each have their own.
    if comm.inter.is_some() || matches!(receive, Side::Typed(..)) {
        return alltoall_by_exchange(plan, comm, [send, receive]);
    }
    plan.expect_call();
    let (rank, ranks) = (comm.rank() as usize, comm.size());
    let input = (!send.is_in_place()).then(|| send.joined(ranks)).transpose()?;
    let output = receive.joined(ranks)?.for_output()?;
    if let Some(input) = &input {
        check_own(input.range(rank, ranks).len(), output.range(rank, ranks).len())?;
        check_apart(&input.whole, &output.whole)?;
    }
    stage(plan, input.as_ref(), &output);
    let (input, sent) = input.map(|it| (it.whole, it.parts)).unzip();
    let (sent, received) = (sent.unwrap_or_default(), output.parts);
    plan.call(Call::new(
        Collective { sent, received, ..Collective::new(kind) },
        input,
        output.whole,
    ))
}

fn alltoall_by_exchange(plan: &mut Plan, comm: &Comm, [send, receive]: [Side; 2]) -> Result {
    // Each rank sends to a different one first.
    let ranks = everyone(comm);
    let first = (comm.rank() + 1) % ranks.end;
    plan.exchange(ranks.clone(), (first..ranks.end).chain(0..first));
    let received = receive.parts(ranks.len())?;
    let mut sent = match send.is_in_place() && comm.inter.is_none() {
        true => {
            plan.before = Joined::staged(received.clone())?.staged;
            plan.before.iter().map(|[_, copy]| copy.clone()).collect()
        }
        false => send.parts(ranks.len())?,
    };
    sent.rotate_left(first as usize);
    plan.fill(received, sent)
}

/// Sends each neighbour its own part, or if it is an allgather the same one.
pub fn neighbours(
    plan: &mut Plan,
    comm: &Comm,
    kind: CollectiveKind,
    [send, receive]: [Side; 2],
) -> Result {
    let neighbours = comm.neighbours()?;
    let (sources, destinations) = (&neighbours.sources, &neighbours.destinations);
    // On a short ring one rank is both neighbours, and what it sends downwards first comes from above.
    let order = (0..sources.len()).map(|at| at ^ usize::from(neighbours.is_cartesian));
    plan.exchange(order.clone().map(|at| sources[at]), destinations.iter().copied());
    let received = receive.parts(sources.len())?;
    let sent = match kind {
        Allgather if !destinations.is_empty() => vec![send.single()?; destinations.len()],
        _ => send.parts(destinations.len())?,
    };
    plan.fill(order.map(|at| received[at].clone()).collect(), sent)
}
