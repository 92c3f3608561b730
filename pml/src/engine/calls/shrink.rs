//! Going on without the members that a group has lost.

use byway_btl::Btl;

use super::Core;
use crate::coll::{Group, Rank};
use crate::engine::Layers;
use crate::types::{Error, Result};

impl<B: Btl> Core<'_, B> {
    /// The group of a group's survivors, once they have agreed on it. The first call closes the old group and
    /// joins the agreement, which then goes on by itself. Only one call gets the result.
    pub fn shrink(&mut self, group: &Group) -> Option<Result<Group>> {
        let key = match self.check_open().and_then(|()| self.group_key(group)) {
            Ok(key) => key,
            Err(error) => return Some(Err(error)),
        };
        if self.0.agreements.join(key, group.members(), group.rank().0 as usize) {
            self.leave_group(group);
            self.0.progress();
        }
        Some(self.0.agreements.take(key)?.and_then(|left_out| self.without(group, key, left_out)))
    }

    fn without(&mut self, group: &Group, key: u64, mut left_out: Vec<u32>) -> Result<Group> {
        left_out.sort_unstable();
        let (out, kept): (Vec<_>, Vec<_>) =
            (0..group.size()).map(Rank).partition(|rank| left_out.binary_search(&rank.0).is_ok());
        self.start(|Layers { base, messages, collectives, .. }, _| {
            for peer in out.iter().flat_map(|&rank| group.peer(rank)) {
                // One that has only stalled would keep the earlier calls waiting.
                let cause = "it was left out when its group was shrunk".into();
                collectives.abort(base, messages, group, &Error::PeerLost { peer, cause });
                base.channels.excuse(peer);
            }
            Ok(())
        })?;
        if out.contains(&group.rank()) {
            return Err(Error::Misuse(
                "the other members have gone on without this one, since it and one of them had lost each other",
            ));
        }
        self.derive_group(group, &kept, &[key])
    }
}
