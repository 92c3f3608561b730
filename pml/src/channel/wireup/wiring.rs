//! The lanes that a wire-up has gathered, and its ways to add one.

use std::cmp::Reverse;
use std::os::fd::OwnedFd;
use std::time::Duration;

use byway_btl::control::Incarnation;
use byway_btl::{Btl, Card, Contact};

use super::{Message, Pair, Progress, Terms, reaches_self};
use crate::channel::identity::Identity;
use crate::channel::lane::Standing;
use crate::channel::{Control, Lane, Rails};
use crate::types::{MAX_ACTIVE_LANES, MAX_LANES, MAX_RAILS, RailIndex};
use crate::wire::segments;

/// What a wire-up works on.
pub struct Wiring<'a, B> {
    pub rails: &'a mut Rails<B>,
    pub control: &'a mut dyn Control,
    pub peer: Incarnation,
    /// The serial number of the channel.
    pub serial: u32,
    pub lanes: &'a mut Vec<Lane>,
    /// The peer's, once it has given it.
    pub identity: &'a mut Option<Identity>,
    /// The credit that this end grants.
    pub credit: u32,
    pub silence: Duration,
}

impl<B: Btl> Wiring<'_, B> {
    pub(super) fn say(
        &mut self,
        message: Message,
        descriptors: &[OwnedFd],
    ) -> Result<Progress, String> {
        let sent = self.control.send(self.peer, &message, descriptors);
        sent.map(|()| Progress::Waiting).map_err(|error| error.to_string())
    }

    /// Makes a link from our `rail` to the peer's `remote_rail`.
    pub(super) fn offer(
        &mut self,
        terms: Terms,
        (rail, remote_rail): Pair,
    ) -> Result<(Lane, Card), byway_btl::Error> {
        let mut lane = Lane::new((rail, remote_rail), self.serial, self.rails.attributes(rail));
        let card = self.rails.offer(&mut lane, terms, Standing::Active)?;
        Ok((lane, card))
    }

    pub(super) fn keep(&mut self, lane: Lane) {
        self.lanes.push(Lane { number: self.lanes.len() as u8, ..lane });
    }

    pub(super) fn keep_spare(&mut self, (rail, remote_rail): Pair) {
        let mut lane = Lane::new((rail, remote_rail), self.serial, self.rails.attributes(rail));
        self.rails.disconnect(&mut lane);
        self.keep(lane);
    }

    /// Whether there is room for a lane from our `rail` to the peer's `remote_rail`.
    pub(super) fn has_room_for(&self, (rail, remote_rail): Pair) -> bool {
        let all = || {
            let rails = self.lanes.iter().map(Lane::rail).chain([rail]);
            rails.map(|rail| self.rails.attributes(rail))
        };
        usize::from(rail.0) < self.rails.btls().count()
            && usize::from(remote_rail.0) < MAX_RAILS
            && all().filter(|it| it.exclusivity == self.rails.attributes(rail).exclusivity).count()
                <= MAX_ACTIVE_LANES
            && segments::fit_a_fragment(all().filter_map(|it| Some(it.rdma?.segment_len)))
            && self.lanes.len() < MAX_LANES
            && self.lanes.iter().all(|lane| lane.rail != rail && lane.remote_rail != remote_rail)
    }

    /// Whether such a lane would be of any use beside those that there are.
    pub(super) fn has_use_for(&self, pair: Pair) -> bool {
        let new = self.rails.attributes(pair.0);
        let excludes = |lane: &Lane| {
            let old = self.rails.attributes(lane.rail);
            old.exclusivity > new.exclusivity && !(old.is_network && new.is_network)
        };
        self.has_room_for(pair) && !self.lanes.iter().any(excludes)
    }

    pub(super) fn is_network(&self, rail: RailIndex) -> bool {
        self.rails.attributes(rail).is_network
    }

    /// Links an endpoint to itself, which takes no conversation.
    pub fn link_to_self(&mut self, contact: Contact) -> Result<Progress, String> {
        let own = self.rails.btls().find(|(_, btl)| reaches_self(*btl));
        let rail = own.ok_or("no transport reaches the endpoint itself")?.0;
        let terms = Terms { contact, patience: self.silence };
        let (lane, card) = self.offer(terms, (rail, rail)).map_err(|error| error.to_string())?;
        self.keep(lane);
        self.rails[rail].btl.connect(lane.link, card).map_err(|error| error.to_string())?;
        Ok(self.finish(self.credit, None))
    }

    pub(super) fn finish(&mut self, credit: u32, failover: Option<Terms>) -> Progress {
        let least = |limit: fn(&Lane) -> usize| self.lanes.iter().map(limit).min().unwrap_or(0);
        let limits = (least(|lane| lane.eager_limit), least(|lane| lane.max_fragment));
        for lane in self.lanes.iter_mut() {
            self.rails[lane.rail].counters.links += u64::from(lane.is_living());
            (lane.eager_limit, lane.max_fragment) = limits;
        }
        self.lanes.sort_by_key(|lane| {
            let attributes = self.rails.attributes(lane.rail);
            (Reverse(attributes.exclusivity), attributes.latency, Reverse(attributes.bandwidth))
        });
        self.lanes.shrink_to_fit();
        Progress::Done { credit, failover }
    }
}
