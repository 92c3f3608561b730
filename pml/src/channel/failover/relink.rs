//! Giving a lost lane a new link, over the control channel.
//!
//! ```text
//! initiator -> Relink     its card, when the lane's outage says that a trial is due
//! acceptor  -> Relinked   its card
//! initiator -> Epochs     after a probe: the lane's epoch is one more, or two if that failed
//! ```
//!
//! Either end refuses a trial by losing it like any link. A message names the epoch that it is
//! for, and means nothing in any other.
//!
//! While the peer has another lane, a trial may be put off after [timeouts](crate::channel::timeouts).

use std::time::Instant;

use byway_btl::control::Frame;
use byway_btl::{Btl, Card, Error, Linked, Path, Role};

use super::FAILED_OVER;
use crate::channel::lane::Standing;
use crate::channel::wireup::Message;
use crate::channel::{Channel, Channels, Rails};
use crate::clock::now;
use crate::types::Peer;

impl Channel {
    /// Gives a lost lane this end of a new link, unless it must wait after a timeout.
    fn begin_trial<B: Btl>(&mut self, rails: &mut Rails<B>, index: usize) -> Result<Card, Error> {
        let failover = self.failover.as_ref().expect("only failover makes trials");
        if !self.living().is_empty() {
            rails.timeouts.admit_trial(&self.lanes[index], failover.outages.rest(), now())?;
        }
        rails.offer(&mut self.lanes[index], failover.terms, Standing::Trial)
    }
}

impl Channels {
    /// Sends a control message on an open channel. If it is lost, the channel ends or is rerouted.
    pub(super) fn tell(&mut self, peer: Peer, message: &Message) {
        if let Some(channel) = self.peers.channel(peer) {
            let _lost = self.control.send(channel.incarnation, message, &[]);
        }
    }

    /// Starts the trials that are due, or gives the peer up. Then it sets the next review.
    pub(in crate::channel) fn review_outages<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer) {
        let now = now();
        // A trial names the lane's epoch, so it must not overtake the announcement of that.
        while let Some(channel) = self.peers.channel(peer).filter(|it| it.is_open())
            && !rails.is_draining(channel.serial)
            && let Some(failover) = &mut channel.failover
        {
            if let Some(reason) = failover.verdict(channel.lanes.len()) {
                self.tell(peer, &Message::No { reason: reason.clone() });
                return self.fail(peer, reason);
            }
            let Some(lane) = failover.outages.due(now) else {
                let next = failover.outages.next_change(now);
                return self.review_at(next);
            };
            self.offer_trial(rails, peer, lane, now);
        }
    }

    fn offer_trial<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        peer: Peer,
        index: usize,
        now: Instant,
    ) {
        let Some(channel) = self.peers.channel(peer) else { return };
        let (offered, lane) = (channel.begin_trial(rails, index), &channel.lanes[index]);
        let Some(failover) = &mut channel.failover else { return };
        match offered {
            Ok(Card { bytes: card, descriptors }) => {
                failover.outages.offer_trial(index);
                let message = Message::Relink { lane: lane.number, epoch: lane.epoch, card };
                let _lost = self.control.send(channel.incarnation, &message, &descriptors);
            }
            Err(error) => {
                failover.outages.fail_trial(index, now);
                tracing::debug!(%error, "a link to {} cannot be tried again yet", channel.who());
                channel.warn_if_unpaired(rails, index);
            }
        }
    }

    /// Takes a control message on an open channel. An error ends the channel. It gives no
    /// cause if the message was out of turn.
    pub(in crate::channel) fn hear_of_links<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        peer: Peer,
        frame: Frame,
    ) -> Result<(), Option<String>> {
        let message = frame.decode().map_err(|error| error.to_string())?;
        let Some(channel) = self.peers.channel(peer) else { return Ok(()) };
        let role = channel.failover.as_ref().map(|failover| failover.terms.contact.role);
        let find = |number, epoch, standing| {
            let mut lanes = channel.lanes.iter();
            lanes.position(|it| (it.number, it.epoch, it.standing) == (number, epoch, standing))
        };
        let theirs = |bytes| Card { bytes, descriptors: frame.descriptors };
        match (role, message) {
            (Some(_), Message::No { reason }) => return Err(Some(format!("at its end, {reason}"))),
            (Some(_), Message::Epochs { epochs, acknowledged }) => {
                channel.merge_epochs(&mut self.store, acknowledged, epochs);
                self.heed_epochs(rails, peer);
            }
            (Some(Role::Acceptor), Message::Relink { lane, epoch, card }) => {
                if let Some(lane) = find(lane, epoch, Standing::Lost)
                    && let Err(error) = self.accept_trial(rails, peer, lane, theirs(card))
                {
                    self.lose_lane(rails, peer, lane, error.to_string());
                }
            }
            (Some(Role::Initiator), Message::Relinked { lane, epoch, card }) => {
                if let Some(lane) = find(lane, epoch, Standing::Trial) {
                    self.probe_trial(rails, peer, lane, theirs(card));
                }
            }
            _ => return Err(None),
        }
        Ok(())
    }

    fn accept_trial<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        peer: Peer,
        index: usize,
        card: Card,
    ) -> Result<(), Error> {
        let Some(channel) = self.peers.channel(peer) else { return Ok(()) };
        let (ours, lane) = (channel.begin_trial(rails, index)?, &channel.lanes[index]);
        let _up = rails.connect(lane, card)?;
        let message = Message::Relinked { lane: lane.number, epoch: lane.epoch, card: ours.bytes };
        let _lost = self.control.send(channel.incarnation, &message, &ours.descriptors);
        Ok(())
    }

    fn probe_trial<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer, index: usize, card: Card) {
        let Some(channel) = self.peers.channel(peer) else { return };
        if channel.failover.as_mut().is_some_and(|it| it.outages.answer_trial(index, now())) {
            match rails.connect(&channel.lanes[index], card) {
                Ok(Linked::Probing) => {}
                Ok(Linked::Up) => self.restore(rails, peer, index),
                Err(error) => self.lose_lane(rails, peer, index, error.to_string()),
            }
        }
    }

    /// Puts a lane that has passed its trial back to use.
    pub(in crate::channel) fn restore<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        peer: Peer,
        index: usize,
    ) {
        let Some(channel) = self.peers.channel(peer) else { return };
        let lane = &mut channel.lanes[index];
        lane.epoch += 1;
        rails.set_standing(lane, Standing::Standby);
        let rail = lane.rail;
        channel.meter.on(rail).links += 1;
        tracing::info!("the link to {} on {} is back", channel.who(), rails.attributes(rail).name);
        if let Some(failover) = &mut channel.failover {
            failover.outages.end(index, now());
            failover.spares.remove(index);
        }
        channel.arrange_lanes(rails);
        channel.warn_if_slow(rails, FAILED_OVER);
        self.announce_epochs(rails, peer);
    }

    /// Makes up for the messages that a control channel may have lost with its old route.
    pub(in crate::channel) fn reroute<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        peer: Peer,
        path: Path,
    ) {
        let Some(channel) = self.peers.channel(peer) else { return };
        let Some(failover) = &mut channel.failover else { return };
        failover.terms.contact.path = path;
        for (index, lane) in channel.lanes.iter_mut().enumerate() {
            if failover.outages.withdraw_trial(index, now()) {
                rails.disconnect(lane);
            }
        }
        self.announce_epochs(rails, peer);
    }
}
