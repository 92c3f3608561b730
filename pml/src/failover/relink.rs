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

use std::time::Instant;

use byway_btl::control::Frame;
use byway_btl::{Btl, Card, Linked, Path, Role};

use crate::Peer;
use crate::bml::{Standing, WireupMessage};
use crate::clock::now;
use crate::engine::Engine;

impl<B: Btl> Engine<B> {
    /// Sends a control message on an open connection. If it is lost, the channel ends or is rerouted.
    pub(super) fn tell(&mut self, peer: Peer, message: &WireupMessage) {
        if let Some(connection) = self.state.peers.connection(peer) {
            let _lost = self.switchboard.send(connection.incarnation, message, &[]);
        }
    }

    /// Starts the trials that are due, or gives the peer up. Then it sets the next review.
    pub(crate) fn review_outages(&mut self, peer: Peer) {
        let now = now();
        while let Some(connection) = self.state.peers.connection(peer)
            && let Some(failover) = &mut connection.failover
        {
            if let Some(reason) = failover.verdict(connection.lanes.len()) {
                self.tell(peer, &WireupMessage::No { reason: reason.clone() });
                return self.fail(peer, reason);
            }
            let Some(lane) = failover.outages.due(now) else {
                let next = failover.outages.next_change(now);
                return self.review_at(next);
            };
            self.offer_trial(peer, lane, now);
        }
    }

    fn offer_trial(&mut self, peer: Peer, index: usize, now: Instant) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let (Some(failover), lane) = (&mut connection.failover, &mut connection.lanes[index])
        else {
            return;
        };
        match self.rails.offer(lane, failover.terms, Standing::Trial) {
            Ok(Card { bytes: card, descriptors }) => {
                failover.outages.offer_trial(index);
                let message = WireupMessage::Relink { lane: lane.number, epoch: lane.epoch, card };
                let _lost = self.switchboard.send(connection.incarnation, &message, &descriptors);
            }
            Err(error) => {
                tracing::debug!(%error, "a link to {peer} cannot be tried again yet");
                failover.outages.fail_trial(index, now);
            }
        }
    }

    /// Takes a control message on an open connection. The error says why that must end.
    pub(crate) fn hear_of_links(&mut self, peer: Peer, frame: Frame) -> Result<(), String> {
        let message = frame.decode().map_err(|error| error.to_string())?;
        let Some(connection) = self.state.peers.connection(peer) else { return Ok(()) };
        let role = connection.failover.as_ref().map(|failover| failover.terms.contact.role);
        let find = |number, epoch, standing| {
            let mut lanes = connection.lanes.iter();
            lanes.position(|it| (it.number, it.epoch, it.standing) == (number, epoch, standing))
        };
        let theirs = |bytes| Card { bytes, descriptors: frame.descriptors };
        match (role, message) {
            (Some(_), WireupMessage::No { reason }) => return Err(format!("at its end, {reason}")),
            (Some(_), WireupMessage::Epochs { epochs, acknowledged }) => {
                if let Some(mut connection) = self.state.peers.take(peer.index()) {
                    self.state.merge_epochs(&mut connection, acknowledged, epochs);
                    self.state.peers.put(connection);
                }
                self.heed_epochs(peer);
            }
            (Some(Role::Acceptor), WireupMessage::Relink { lane, epoch, card }) => {
                if let Some(lane) = find(lane, epoch, Standing::Lost)
                    && let Err(error) = self.accept_trial(peer, lane, theirs(card))
                {
                    self.lose_lane(peer, lane, error.to_string());
                }
            }
            (Some(Role::Initiator), WireupMessage::Relinked { lane, epoch, card }) => {
                if let Some(lane) = find(lane, epoch, Standing::Trial) {
                    self.probe_trial(peer, lane, theirs(card));
                }
            }
            _ => return Err("it sent a control message out of turn".into()),
        }
        Ok(())
    }

    fn accept_trial(
        &mut self,
        peer: Peer,
        index: usize,
        card: Card,
    ) -> Result<(), byway_btl::Error> {
        let Some(connection) = self.state.peers.connection(peer) else { return Ok(()) };
        let Some(failover) = &connection.failover else { return Ok(()) };
        let lane = &mut connection.lanes[index];
        let ours = self.rails.offer(lane, failover.terms, Standing::Trial)?;
        let _up = self.rails[lane.rail].btl.connect(lane.link, card)?;
        let message =
            WireupMessage::Relinked { lane: lane.number, epoch: lane.epoch, card: ours.bytes };
        let _lost = self.switchboard.send(connection.incarnation, &message, &ours.descriptors);
        Ok(())
    }

    fn probe_trial(&mut self, peer: Peer, index: usize, card: Card) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        if connection.failover.as_mut().is_some_and(|it| it.outages.answer_trial(index, now())) {
            let lane = &connection.lanes[index];
            match self.rails[lane.rail].btl.connect(lane.link, card) {
                Ok(Linked::Probing) => {}
                Ok(Linked::Up) => self.restore(peer, index),
                Err(error) => self.lose_lane(peer, index, error.to_string()),
            }
        }
    }

    /// Puts a lane that has passed its trial back to use.
    pub(crate) fn restore(&mut self, peer: Peer, index: usize) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let lane = &mut connection.lanes[index];
        lane.epoch += 1;
        self.rails.set_standing(lane, Standing::Standby);
        self.rails[lane.rail].counters.links += 1;
        tracing::info!("the link to {peer} on {} is back", self.rails.attributes(lane.rail).name);
        connection.failover.iter_mut().for_each(|failover| failover.outages.end(index, now()));
        connection.arrange_lanes(&mut self.rails);
        self.announce_epochs(peer);
    }

    /// Makes up for the messages that a control channel may have lost with its old route.
    pub(crate) fn reroute(&mut self, peer: Peer, path: Path) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let Some(failover) = &mut connection.failover else { return };
        failover.terms.contact.path = path;
        for (index, lane) in connection.lanes.iter_mut().enumerate() {
            if failover.outages.withdraw_trial(index, now()) {
                self.rails.disconnect(lane);
            }
        }
        self.announce_epochs(peer);
    }
}
