//! Jobs and groups.

use std::ffi::c_int;
use std::ptr::null_mut;

use byway::{Group, Job, Peer, Rank};

use crate::arguments::{Options, Out, Timeout, array, given};
use crate::constants::NO_COLOUR;
use crate::endpoint::{Child, Endpoint, OpenOptions};
use crate::result::{Code, Result, guarded};

/// Passes on what came of checking a collective's arguments. If they are bad it still counts as a
/// call on the group, so that the other members do not wait for it.
#[inline(always)]
pub fn or_refuse<T>(group: &Child<Group>, checked: Result<T>) -> Result<T> {
    #[cold]
    #[inline(never)]
    fn refuse(group: &Child<Group>, code: Code) -> Code {
        group.endpoint().with(|core| core.refuse_collective(group)).err().unwrap_or(code)
    }
    checked.map_err(|code| refuse(group, code))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_join(
    options: Options<OpenOptions>,
    endpoint: Option<Out<*mut Endpoint>>,
    world: Option<Out<*mut Child<Group>>>,
) -> c_int {
    guarded(|| {
        let (endpoint, world) =
            (endpoint.map(|it| it.preset(null_mut())), world.map(|it| it.preset(null_mut())));
        let (endpoint, world, options) = (given!(endpoint), given!(world), options.read()?);
        // SAFETY: the caller ends its lists.
        let (inner, group) = Job::join_with(&unsafe { options.config() }?)?.into_parts();
        let open = Endpoint::wrap(inner, &options)?;
        // SAFETY: it lasts until the caller closes it.
        world.set(unsafe { open.as_ref() }.adopt(group)?);
        endpoint.set(open.as_ptr());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_group_create(
    endpoint: Option<&Endpoint>,
    id: u32,
    members: *const u64,
    size: u32,
    rank: u32,
    group: Option<Out<*mut Child<Group>>>,
) -> c_int {
    guarded(|| {
        let (group, endpoint) = (given!(group).preset(null_mut()), given!(endpoint));
        endpoint.check_origin()?;
        // SAFETY: the caller has that many members.
        let members = unsafe { array(members, size as usize, "members") }?;
        let members = members.iter().copied().map(Peer::from_bits).collect();
        group.set(endpoint.adopt(Group::new(id, members, Rank(rank))?)?);
        Ok(())
    })
}

/// Makes a group out of another, if this member is to have one.
fn derive(
    (group, made): (Option<&Child<Group>>, Option<Out<*mut Child<Group>>>),
    is_collective: bool,
    make: impl FnOnce(&Child<Group>) -> Result<Option<Group>>,
) -> c_int {
    guarded(|| {
        let (made, group) = (made.map(|it| it.preset(null_mut())), given!(group));
        let made = made.ok_or_else(|| Code::null("made"));
        let made = if is_collective { or_refuse(group, made) } else { made }?;
        if let Some(new) = make(group)? {
            made.set(group.endpoint().adopt(new)?);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_group_split(
    group: Option<&Child<Group>>,
    colour: i64,
    key: i64,
    made: Option<Out<*mut Child<Group>>>,
    timeout: Timeout,
) -> c_int {
    let colour = (colour != NO_COLOUR).then_some(colour as u64);
    derive((group, made), true, |group| {
        Ok(group.endpoint().timed(timeout, |timed| timed.split(group, colour, key))?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_group_split_by_host(
    group: Option<&Child<Group>>,
    made: Option<Out<*mut Child<Group>>>,
    timeout: Timeout,
) -> c_int {
    derive((group, made), true, |group| {
        Ok(Some(group.endpoint().timed(timeout, |timed| timed.split_by_host(group))?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_group_duplicate(
    group: Option<&Child<Group>>,
    made: Option<Out<*mut Child<Group>>>,
    timeout: Timeout,
) -> c_int {
    derive((group, made), true, |group| {
        Ok(Some(group.endpoint().timed(timeout, |timed| timed.duplicate(group))?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_group_shrink(
    group: Option<&Child<Group>>,
    made: Option<Out<*mut Child<Group>>>,
    timeout: Timeout,
) -> c_int {
    derive((group, made), false, |group| {
        Ok(Some(group.endpoint().timed(timeout, |timed| timed.shrink(group))?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_group_select(
    group: Option<&Child<Group>>,
    ranks: *const u32,
    count: usize,
    made: Option<Out<*mut Child<Group>>>,
) -> c_int {
    derive((group, made), false, |group| {
        // SAFETY: the caller has that many ranks.
        let ranks =
            Vec::from_iter(unsafe { array(ranks, count, "ranks") }?.iter().copied().map(Rank));
        Ok(Some(group.endpoint().subgroup(group, &ranks)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_group_free(group: *mut Child<Group>) -> c_int {
    // SAFETY: the caller is done with the group.
    guarded(|| unsafe { Child::free(group, |_| Ok(())) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_rank(group: Option<&Child<Group>>) -> u32 {
    group.map_or(0, |group| group.rank().0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_size(group: Option<&Child<Group>>) -> u32 {
    group.map_or(0, |group| group.size())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn byway_member(
    group: Option<&Child<Group>>,
    rank: u32,
    peer: Option<Out<u64>>,
) -> c_int {
    guarded(|| {
        given!(peer).set(given!(group).peer(Rank(rank))?.to_bits());
        Ok(())
    })
}
