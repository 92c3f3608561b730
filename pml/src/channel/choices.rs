//! Telling the user which rails serve a peer, and why the others do not.

use byway_btl::{Attributes, Btl};

use super::wireup::{ABSENT, reaches_self};
use super::{Channel, Rails};
use crate::types::{RailChoice, RailIndex, RailState};

const FIND: &str = "to find the fault, run `byway info` on both hosts and `byway check --pairs`";

impl Channel {
    /// The lanes in their order, and then the rails that have none. The channel must be open.
    pub fn choices<B: Btl>(&self, rails: &Rails<B>) -> Vec<RailChoice> {
        let best = rails.attributes(self.first_rail);
        let lanes = self.lanes.iter().map(|lane| RailChoice {
            rail: rails.attributes(lane.rail).name.clone(),
            remote_rail: self.identity.as_ref().map(|peer| peer.rail(lane.remote_rail)),
            state: lane.state(),
            reason: self.reasons.of(lane.rail).map(Into::into),
        });
        let unused = rails.btls().filter(|&(rail, btl)| {
            !reaches_self(btl) && self.lanes.iter().all(|lane| lane.rail != rail)
        });
        let unused = unused.map(|(rail, btl)| RailChoice {
            rail: btl.attributes().name.clone(),
            remote_rail: None,
            state: RailState::PassedOver,
            reason: Some(match self.reasons.of(rail) {
                Some(reason) => reason.into(),
                None if !best.is_network => format!("{} reaches the peer", best.name),
                None => "the peer has no rail left for it, or has all the lanes that it may".into(),
            }),
        });
        lanes.chain(unused).collect()
    }

    /// Warns, once for each `topic`, if the peer's traffic takes a network without RDMA although this
    /// endpoint has a better one with it.
    #[cold]
    pub(super) fn warn_if_slow<B: Btl>(&self, rails: &Rails<B>, topic: &str) {
        let used = rails.attributes(self.first_rail);
        if !self.first_lane().is_active() || !used.is_network || used.rdma.is_some() {
            return;
        }
        let is_better = |it: &Attributes| {
            it.is_network && it.rdma.is_some() && it.exclusivity > used.exclusivity
        };
        let better = rails.btls().filter(|(_, btl)| is_better(btl.attributes()));
        // A rail that has a lane is the one that should have served.
        let has_lane = |rail| self.lanes.iter().any(|lane| lane.rail == rail);
        let Some((rail, btl)) =
            better.min_by_key(|&(rail, _)| (!has_lane(rail), self.reasons.of(rail).is_none()))
        else {
            return;
        };
        let cause = self.cause(rail);
        // A peer without RDMA may be just as intended, and must not silence the news of a fault.
        let (topic, remedy) = match cause {
            ABSENT => (
                "a peer without RDMA",
                "if the peer should have RDMA, run `byway info` there and check its BYWAY_BTL"
                    .into(),
            ),
            _ => (topic, format!("{FIND}; to do without RDMA, leave it out of BYWAY_BTL")),
        };
        byway_process::warn_once(topic, || {
            let (who, used, better) = (self.who(), &used.name, &btl.attributes().name);
            format!(
                "traffic with {who} goes over {used}, which is slower than {better}: {cause}; {remedy}"
            )
        });
    }

    /// Warns once if a lane that has just failed a trial has RDMA and has never had a link, while
    /// another with RDMA carries the traffic.
    #[cold]
    pub(super) fn warn_if_unpaired<B: Btl>(&self, rails: &Rails<B>, index: usize) {
        let is_spare = self.failover.iter().any(|it| it.spares.iter().any(|lane| lane == index));
        let rail = self.lanes[index].rail;
        let [spare, used] = [rail, self.first_rail].map(|it| rails.attributes(it));
        if is_spare && spare.rdma.is_some() && used.rdma.is_some() && self.first_lane().is_active()
        {
            byway_process::warn_once("an RDMA rail that does not pair", || {
                let (who, spare, cause) = (self.who(), &spare.name, self.cause(rail));
                format!(
                    "traffic with {who} goes without {spare}, and so has less bandwidth: {cause}; {FIND}"
                )
            });
        }
    }

    fn cause(&self, rail: RailIndex) -> &str {
        self.reasons.of(rail).unwrap_or("it has no link")
    }
}
