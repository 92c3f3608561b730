//! Making groups out of groups.
//!
//! A split is one allgather, of a [`Bid`] from each member. The new group's key is made of its members' bids, nonces
//! and purposes included, and of the parent's key. So nobody can choose or foresee it, and a group that was made for one
//! [`Purpose`] never meets one that was made for another.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::collective::allgather;
use super::waiter::{Waiter, block};
use crate::{Endpoint, Error, Group, Rank, Result, SharedEndpoint};

/// The call that a member has made. They must agree.
#[derive(Clone, Copy)]
enum Purpose {
    Split = 1,
    SplitByHost,
    Duplicate,
    /// No call gives such a group to a program, so none can forge a fence.
    Fences,
}

/// What a member tells the others in a split.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Bid {
    purpose: u32,
    has_colour: u32,
    colour: u64,
    key: i64,
    nonce: u64,
}

/// The bids of a split and the notes that came with them, in order of rank.
struct Bids(Vec<Bid>, Vec<Vec<u8>>);

impl Bids {
    /// Every member's `note` has the same length.
    async fn gather(
        waiter: &impl Waiter,
        group: &Group,
        (purpose, colour, key): (Purpose, Option<u64>, i64),
        note: &[u8],
    ) -> Result<Self> {
        let give_up =
            |error| waiter.worker().with(|core| core.leave_group(group)).err().unwrap_or(error);
        let nonce = getrandom::u64().map_err(|it| give_up(Error::System(it.to_string().into())))?;
        let (purpose, has_colour) = (purpose as u32, colour.is_some().into());
        let own =
            [Bid { purpose, has_colour, colour: colour.unwrap_or(0), key, nonce }.as_bytes(), note]
                .concat();
        let all = allgather(waiter, group, &own).await?;
        let parts = all.chunks(own.len()).flat_map(Bid::read_from_prefix);
        let (bids, notes): (Vec<_>, _) = parts.map(|(bid, note)| (bid, note.to_vec())).unzip();
        if bids.iter().any(|bid| bid.purpose != purpose) {
            return Err(give_up(Error::Misuse(
                "the members of a group made different collectives, where all must split it in the same way, \
                 duplicate it, or make a window on it",
            )));
        }
        Ok(Self(bids, notes))
    }

    /// The group of those who have this member's colour.
    fn group(&self, waiter: &impl Waiter, parent: &Group) -> Result<Group> {
        let bid = |rank: Rank| self.0[rank.0 as usize];
        let colour = |rank| (bid(rank).has_colour, bid(rank).colour);
        let mut ranks = Vec::from_iter((0..parent.size()).map(Rank));
        ranks.retain(|&rank| colour(rank) == colour(parent.rank()));
        ranks.sort_by_key(|&rank| bid(rank).key);
        waiter.worker().with(|core| {
            let bids = ranks.iter().flat_map(|&rank| [bid(rank).purpose.into(), bid(rank).nonce]);
            let words = Vec::from_iter(bids.chain([core.group_key(parent)?]));
            core.derive_group(parent, &ranks, &words)
        })?
    }
}

async fn split(
    waiter: &impl Waiter,
    group: &Group,
    colour: Option<u64>,
    key: i64,
) -> Result<Option<Group>> {
    let bids = Bids::gather(waiter, group, (Purpose::Split, colour, key), &[]).await?;
    colour.map(|_| bids.group(waiter, group)).transpose()
}

async fn split_by_host(waiter: &impl Waiter, group: &Group) -> Result<Group> {
    let host = waiter.worker().with(|core| core.host())?;
    Bids::gather(waiter, group, (Purpose::SplitByHost, Some(host), 0), &[])
        .await?
        .group(waiter, group)
}

async fn duplicate(waiter: &impl Waiter, group: &Group) -> Result<Group> {
    Bids::gather(waiter, group, (Purpose::Duplicate, Some(0), 0), &[]).await?.group(waiter, group)
}

/// A duplicate of a group for a window's fences, and every member's `note`. If a member's call met some other
/// allgather, which would show a program the notes, then no fence on this group can ever succeed.
pub(super) async fn duplicate_for_fences(
    waiter: &impl Waiter,
    group: &Group,
    note: &[u8],
) -> Result<(Group, Vec<Vec<u8>>)> {
    let bids = Bids::gather(waiter, group, (Purpose::Fences, Some(0), 0), note).await?;
    Ok((bids.group(waiter, group)?, bids.1))
}

impl Endpoint {
    /// Divides a group into one for each `colour`. Every member calls it, and one that gives `None` joins none.
    /// The new ranks are in order of `key`, and where keys are equal in the old order.
    ///
    /// ```
    /// # let job = byway::Job::join()?;
    /// let row = job.split(job.world(), Some(u64::from(job.rank().0 / 4)), 0)?.unwrap();
    /// assert_eq!(row.rank().0, job.rank().0 % 4);
    /// # Ok::<(), byway::Error>(())
    /// ```
    pub fn split(&self, group: &Group, colour: Option<u64>, key: i64) -> Result<Option<Group>> {
        block(split(self, group, colour, key))
    }

    /// The members that are on this one's host, in their old order. Every member calls it.
    pub fn split_by_host(&self, group: &Group) -> Result<Group> {
        block(split_by_host(self, group))
    }

    /// A new group of the same members, whose collectives have an order of their own, as a library or another
    /// thread needs. Every member calls it.
    pub fn duplicate(&self, group: &Group) -> Result<Group> {
        block(duplicate(self, group))
    }

    /// The group of the members at `ranks`, in that order. Only they call it, and it does not wait for them. If
    /// they make several of the same list, each member's first goes with the others' first, and so on.
    pub fn subgroup(&self, group: &Group, ranks: &[Rank]) -> Result<Group> {
        self.worker.with(|core| core.subgroup(group, ranks))?
    }

    /// Closes a group, and gives the group of its survivors, in their old order. Every member that lives calls it,
    /// and they all get the same group, even if more die meanwhile. One that dies late may be in it, so that the
    /// next collective fails, and the new group is shrunk in turn.
    ///
    /// To go on without a member that lives but has stalled, [cut it off](Self::cut_off) first. After a deadline the
    /// agreement goes on, and another call gives its result.
    ///
    /// # Errors
    /// Of two members that live and have lost each other, one is left out, and gets [`Error::Misuse`]. But if
    /// the network has fallen into parts, each part goes on as a group.
    pub fn shrink(&self, group: &Group) -> Result<Group> {
        self.worker.wait(|core| core.shrink(group))?
    }
}

impl SharedEndpoint {
    /// [`Endpoint::split`], as a future.
    pub async fn split_async(
        &self,
        group: &Group,
        colour: Option<u64>,
        key: i64,
    ) -> Result<Option<Group>> {
        split(self, group, colour, key).await
    }

    /// [`Endpoint::split_by_host`], as a future.
    pub async fn split_by_host_async(&self, group: &Group) -> Result<Group> {
        split_by_host(self, group).await
    }

    /// [`Endpoint::duplicate`], as a future.
    pub async fn duplicate_async(&self, group: &Group) -> Result<Group> {
        duplicate(self, group).await
    }

    /// [`Endpoint::shrink`], as a future. If that is dropped the agreement goes on, and another call gives its result.
    pub async fn shrink_async(&self, group: &Group) -> Result<Group> {
        self.worker.reference().find(|core| core.shrink(group)).await
    }
}
