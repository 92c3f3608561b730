//! Groups. No call here communicates.

use std::ffi::c_int;

use crate::abi::*;
use crate::arguments::{Array, InOut, Out};
use crate::error::{Result, fail, require};
use crate::handle::Ref;
use crate::library::Library;
use crate::processes::Processes;

type Group<'a> = Ref<'a, Processes>;
type NewGroup<'a> = Out<'a, MPI_Group>;

/// The length of an array that is no message's buffer.
pub(super) fn length(len: c_int, name: &'static str) -> Result<usize> {
    require!(len >= 0, MPI_ERR_ARG, "`{name}` is {len}, which is negative");
    Ok(len as usize)
}

/// The rank in the world of one of a group's.
pub(super) fn member(group: &Processes, rank: c_int) -> Result<u32> {
    let size = group.len();
    match group.get(rank as usize) {
        Some(&member) => Ok(member),
        None => fail!(MPI_ERR_RANK, "there is no rank {rank} in a group of {size}"),
    }
}

/// The members that have these ranks. However many there are, it stops at the first that is wrong.
fn select(group: &Processes, ranks: impl IntoIterator<Item = c_int>) -> Result<Processes> {
    let mut is_taken = vec![false; group.len()];
    let take = |rank| {
        let member = member(group, rank)?;
        let is_new = !std::mem::replace(&mut is_taken[rank as usize], true);
        require!(is_new, MPI_ERR_RANK, "rank {rank} is listed twice");
        Ok(member)
    };
    ranks.into_iter().map(take).collect()
}

fn listed(group: &Processes, n: c_int, ranks: Array<c_int>) -> Result<Processes> {
    select(group, ranks.read(length(n, "n")?)?)
}

fn in_ranges(group: &Processes, n: c_int, ranges: Array<[c_int; 3]>) -> Result<Processes> {
    let ranks = |[first, last, stride]: [c_int; 3]| {
        let [from, to, step] = [first, last, stride].map(i64::from);
        require!(
            stride != 0 && (to - from).signum() != -step.signum(),
            MPI_ERR_ARG,
            "a stride of {stride} does not lead from rank {first} to rank {last}"
        );
        Ok((0..=(to - from) / step).map(move |at| (from + at * step) as c_int))
    };
    let ranges: Result<Vec<_>> = ranges.read(length(n, "n")?)?.into_iter().map(ranks).collect();
    select(group, ranges?.into_iter().flatten())
}

pub fn group_incl(group: Group, n: c_int, ranks: Array<c_int>, new: NewGroup) -> Result {
    new.give(listed(&group, n, ranks)?.publish()?)
}

pub fn group_excl(group: Group, n: c_int, ranks: Array<c_int>, new: NewGroup) -> Result {
    new.give(group.filtered(&listed(&group, n, ranks)?, false).publish()?)
}

pub fn group_range_incl(
    group: Group,
    n: c_int,
    ranges: Array<[c_int; 3]>,
    new: NewGroup,
) -> Result {
    new.give(in_ranges(&group, n, ranges)?.publish()?)
}

pub fn group_range_excl(
    group: Group,
    n: c_int,
    ranges: Array<[c_int; 3]>,
    new: NewGroup,
) -> Result {
    new.give(group.filtered(&in_ranges(&group, n, ranges)?, false).publish()?)
}

pub fn group_union(first: Group, second: Group, new: NewGroup) -> Result {
    new.give(first.followed_by(&second.filtered(&first, false)).publish()?)
}

pub fn group_intersection(first: Group, second: Group, new: NewGroup) -> Result {
    new.give(first.filtered(&second, true).publish()?)
}

pub fn group_difference(first: Group, second: Group, new: NewGroup) -> Result {
    new.give(first.filtered(&second, false).publish()?)
}

pub fn group_compare(first: Group, second: Group, result: Out<c_int>) -> Result {
    result.give(first.compare(&second))
}

pub fn group_size(group: Group, size: Out<c_int>) -> Result {
    size.give(group.len() as c_int)
}

pub fn group_rank(group: Group, rank: Out<c_int>) -> Result {
    rank.give(group.own_rank(Library::get()?).map_or(MPI_UNDEFINED, |it| it as c_int))
}

pub fn group_translate_ranks(
    from: Group,
    n: c_int,
    ranks: Array<c_int>,
    to: Group,
    translated: Array<c_int>,
) -> Result {
    let translate = |rank| match rank {
        MPI_PROC_NULL => Ok(rank),
        _ => Ok(to.rank_of(member(&from, rank)?).map_or(MPI_UNDEFINED, |it| it as c_int)),
    };
    let ranks: Result<Vec<_>> = ranks.read(length(n, "n")?)?.into_iter().map(translate).collect();
    translated.write(&ranks?)
}

/// Constructors may give `MPI_GROUP_EMPTY`, so that can be freed, as often as the program likes.
pub fn group_free(group: InOut<MPI_Group>) -> Result {
    if group.get() != MPI_GROUP_EMPTY {
        Group::named(group.get(), &"group")?.take_back()?;
    }
    group.set(MPI_GROUP_NULL);
    Ok(())
}
