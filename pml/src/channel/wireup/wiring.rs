//! The lanes that a wire-up has gathered, and its ways to add one.

use std::cmp::Reverse;
use std::os::fd::OwnedFd;
use std::time::Duration;

use byway_btl::control::Incarnation;
use byway_btl::{Btl, Card, Contact, Linked};

use super::message::Pair;
use super::{Message, Progress, Terms, pairing, reaches_self};
use crate::channel::failover::Outages;
use crate::channel::identity::Identity;
use crate::channel::lane::Standing;
use crate::channel::reasons::Reasons;
use crate::channel::{Control, Lane, Rails};
use crate::clock::now;
use crate::types::RailIndex;

/// What a wire-up works on.
pub struct Wiring<'a, B> {
    pub rails: &'a mut Rails<B>,
    pub control: &'a mut dyn Control,
    pub peer: Incarnation,
    /// The serial number of the channel.
    pub serial: u32,
    pub lanes: &'a mut Vec<Lane>,
    pub reasons: &'a mut Reasons,
    /// The peer's, once it has given it.
    pub identity: &'a mut Option<Identity>,
    /// The credit that this end grants.
    pub credit: u32,
    pub silence: Duration,
    pub connect_timeout: Duration,
    /// The wait after a round in which no pair has worked.
    pub pause: Duration,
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

    /// Makes this end of a link.
    pub(super) fn offer(
        &mut self,
        terms: Terms,
        pair: Pair,
    ) -> Result<(Lane, Card), byway_btl::Error> {
        let mut lane = Lane::new(pair, self.serial, self.rails.attributes(pair.0));
        let card = self.rails.offer(&mut lane, terms, Standing::Active)?;
        Ok((lane, card))
    }

    /// Joins a link to the other end, unless it `can_wait` and is likely to time out.
    pub(super) fn connect(
        &mut self,
        lane: &Lane,
        can_wait: bool,
        card: Card,
    ) -> Result<Linked, byway_btl::Error> {
        let (_, rest) = Outages::waits(self.silence);
        self.rails.timeouts.admit(lane, can_wait, rest, now())?;
        self.rails.connect(lane, card)
    }

    pub(super) fn keep(&mut self, lane: Lane) {
        self.lanes.push(Lane { number: self.lanes.len() as u8, ..lane });
    }

    pub(super) fn keep_spare(&mut self, pair: Pair) {
        let mut lane = Lane::new(pair, self.serial, self.rails.attributes(pair.0));
        self.rails.disconnect(&mut lane);
        self.keep(lane);
    }

    pub(super) fn is_network(&self, rail: RailIndex) -> bool {
        self.rails.attributes(rail).is_network
    }

    /// Links an endpoint to itself, which takes no conversation.
    pub fn link_to_self(&mut self, contact: Contact) -> Result<Progress, String> {
        let own = self.rails.btls().find(|(_, btl)| reaches_self(*btl));
        let rail = own.ok_or("no transport reaches the endpoint itself")?.0;
        let terms = Terms::new(contact, true, self.silence);
        let (lane, card) = self.offer(terms, (rail, rail)).map_err(|error| error.to_string())?;
        self.keep(lane);
        self.rails[rail].btl.connect(lane.link, card).map_err(|error| error.to_string())?;
        Ok(self.finish(self.credit, None))
    }

    pub(super) fn finish(&mut self, credit: u32, failover: Option<Terms>) -> Progress {
        let least = |limit: fn(&Lane) -> usize| self.lanes.iter().map(limit).min().unwrap_or(0);
        let limits = (least(|lane| lane.eager_limit), least(|lane| lane.max_fragment));
        for lane in self.lanes.iter_mut() {
            (lane.eager_limit, lane.max_fragment) = limits;
        }
        self.lanes.sort_by_key(|lane| {
            let attributes = self.rails.attributes(lane.rail);
            (Reverse(attributes.exclusivity), attributes.latency, Reverse(attributes.bandwidth))
        });
        self.lanes.shrink_to_fit();
        let makes_moot = |lane: &Lane, rail| {
            let [one, other] = [lane.rail, rail].map(|it| self.rails.attributes(it));
            lane.is_living() && (lane.rail == rail || pairing::excludes(one, other))
        };
        self.reasons.retain(|rail| !self.lanes.iter().any(|lane| makes_moot(lane, rail)));
        Progress::Done { credit, failover }
    }
}
