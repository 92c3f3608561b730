//! Collectives, each in a logarithmic number of steps, on messages that no user receive can match.
//!
//! Every member of a group must make the same calls in the same order.

mod call;
mod group;

use byway_btl::{Btl, Element};

use self::call::{Call, Kind};
pub(crate) use self::group::Groups;
pub use self::group::{Group, Rank};
use crate::{Error, Handle, Result};

/// How an allreduce seats a group. The first ranks pair off, and the even one of each sits out, to
/// leave a power of two.
struct Seating {
    players: usize,
    pairs: usize,
}

impl Seating {
    fn new(size: usize) -> Self {
        let players = 1 << size.ilog2();
        Self { players, pairs: size - players }
    }

    /// Whom a rank meets, in order, unless it sits out.
    fn partners(&self, rank: usize) -> impl Iterator<Item = usize> {
        let seat = if rank < 2 * self.pairs { rank / 2 } else { rank - self.pairs };
        let others = doublings(self.players).map(move |distance| seat ^ distance);
        others.map(|other| if other < self.pairs { 2 * other + 1 } else { other + self.pairs })
    }
}

/// Every rank that may wait for `rank` in any collective.
fn partners(rank: usize, size: usize) -> Vec<usize> {
    let around = doublings(size).flat_map(|distance| [rank + distance, rank + size - distance]);
    let mut all: Vec<_> = around.map(|other| other % size).collect();
    all.extend(Seating::new(size).partners(rank));
    all.sort();
    all.dedup();
    all
}

/// 1, 2, 4 and so on, below `limit`.
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|step| 1 << step)
}

/// Returns once every member has called it.
pub fn barrier<B: Btl>(handle: &Handle<B>, group: &Group) -> Result<()> {
    Call::new(handle, group, Kind::Barrier)?.meet()
}

/// A new group of the same members, whose key none of them could have chosen or foreseen. So no call
/// on any other group can be mistaken for one on it.
pub fn duplicate<B: Btl>(handle: &Handle<B>, group: &Group) -> Result<Group> {
    let nonce = getrandom::u64().map_err(|error| Error::System(error.to_string().into()))?;
    let mut nonces = vec![0; group.members().len()];
    allgather(handle, group, &[nonce], &mut nonces)?;
    // Members whose lists differ must not come to one key, whatever nonces they were given.
    nonces.extend(handle.enter()?.identities_in(group)?);
    Ok(group.with_key_from(&nonces))
}

/// Copies `root`'s `data` to every member, down a binomial tree.
pub fn broadcast<B: Btl, T: Element>(
    handle: &Handle<B>,
    group: &Group,
    root: Rank,
    data: &mut [T],
) -> Result<()> {
    group.peer(root)?;
    let (call, size) = (Call::new(handle, group, Kind::Broadcast(root))?, group.members().len());
    let place = (call.rank + size - root.0 as usize) % size;
    // A member's lowest set bit is the distance to its parent, and bounds that to its children.
    let span = if place == 0 { size } else { 1 << place.trailing_zeros() };
    if place > 0 {
        call.receive(call.rank + size - span, (&mut *data).into())?;
    }
    let mut children = doublings(span).rev().filter(|distance| place + distance < size);
    children.try_for_each(|distance| call.send(call.rank + distance, (&*data).into()))
}

/// Gives every member each one's `part`, in order of rank. This is Bruck's algorithm.
pub fn allgather<B: Btl, T: Element>(
    handle: &Handle<B>,
    group: &Group,
    part: &[T],
    all: &mut [T],
) -> Result<()> {
    let (size, len) = (group.members().len(), part.len());
    if Some(all.len()) != len.checked_mul(size) {
        return Err(Error::Misuse("an allgather needs room for exactly one part from each member"));
    }
    let call = Call::new(handle, group, Kind::Allgather)?;
    all[..len].copy_from_slice(part);
    for have in doublings(size) {
        let count = have.min(size - have) * len;
        let (known, rest) = all.split_at_mut(have * len);
        call.exchange(
            (call.rank + size - have, known[..count].as_ref().into()),
            (call.rank + have, rest[..count].as_mut().into()),
        )?;
    }
    all.rotate_right(call.rank * len);
    Ok(())
}

/// Replaces each element of `data` with all members' values for it, combined in order of rank, by
/// recursive doubling. Every member gets the same bits. `combine` should be associative.
pub fn allreduce<B: Btl, T: Element>(
    handle: &Handle<B>,
    group: &Group,
    data: &mut [T],
    combine: impl Fn(T, T) -> T,
) -> Result<()> {
    let (call, size) = (Call::new(handle, group, Kind::Allreduce)?, group.members().len());
    let (rank, mut theirs) = (call.rank, data.to_vec());
    let absorb = |data: &mut [T], theirs: &[T], they_are_lower: bool| {
        for (ours, &theirs) in data.iter_mut().zip(theirs) {
            *ours = if they_are_lower { combine(theirs, *ours) } else { combine(*ours, theirs) };
        }
    };
    let seating = Seating::new(size);
    let is_paired = rank < 2 * seating.pairs;
    if is_paired && rank % 2 == 0 {
        call.send(rank + 1, (&*data).into())?;
        return call.receive(rank + 1, data.into());
    }
    if is_paired {
        call.receive(rank - 1, (&mut theirs).into())?;
        absorb(data, &theirs, true);
    }
    for partner in seating.partners(rank) {
        call.exchange((partner, (&*data).into()), (partner, (&mut theirs).into()))?;
        absorb(data, &theirs, partner < rank);
    }
    if is_paired { call.send(rank - 1, (&*data).into()) } else { Ok(()) }
}
