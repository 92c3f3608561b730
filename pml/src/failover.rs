//! Failover: moving a connection off a lane that has failed.
//!
//! ```text
//! either end   disconnects the lane, and stops sending anything else
//! it        -> Lost   on every other lane, since any of them may be gone too
//! other end    disconnects the lane, if it has not yet
//! it        -> Lost
//! each         sends again the lane's fragments that are not acknowledged, and goes on
//! ```
//!
//! An end that has heard `Lost` knows that nothing more can reach the peer by that lane. Only then
//! does it redo the lane's transfers, or fail its atomics. The notices take the lanes and not the
//! control channel, which may have shared the cable.

use std::collections::VecDeque;
use std::time::Duration;

use byway_btl::{Btl, Token, Urgency};

use crate::bml::{Copies, LaneSet, RailIndex, Rails, Standing};
use crate::connection::Connection;
use crate::dispatch::{Blocked, Dispatch, Holder};
use crate::engine::{Engine, Incident, State};
use crate::header::{Body, Prefix};
use crate::{Context, Peer};

/// How long a lane may get nothing through, when another could take over.
const PATIENCE: Duration = Duration::from_secs(2);

/// What a connection keeps for as long as it can afford to lose a lane.
pub struct Failover {
    pub copies: Copies,
    /// The operations that the lanes have yet to complete, oldest first.
    pub pending: VecDeque<Token>,
    /// A lane has been lost, and its fragments have not all been sent again.
    pub is_recovering: bool,
    /// The lanes that have yet to carry our latest notice.
    untold: LaneSet,
    /// The lanes that we have lost and the peer may still have, and why.
    unconfirmed: Vec<(usize, String)>,
}

impl Failover {
    pub fn new(first_sequence: u32) -> Box<Self> {
        Box::new(Self {
            copies: Copies::starting_at(first_sequence),
            pending: VecDeque::new(),
            is_recovering: false,
            untold: LaneSet::default(),
            unconfirmed: Vec::new(),
        })
    }

    pub fn completed(&mut self, token: Token) {
        let position = self.pending.iter().position(|&pending| pending == token);
        position.map(|position| self.pending.remove(position));
    }
}

impl Connection {
    /// The lanes that are not lost.
    fn living(&self) -> LaneSet {
        LaneSet::of_any(&self.lanes, |lane| lane.standing != Standing::Lost)
    }

    pub fn has_lost_a_lane(&self) -> bool {
        self.lanes.iter().any(|lane| lane.standing == Standing::Lost)
    }

    /// Puts the most exclusive of the living lanes to use, and tells the BTLs what depends on each.
    pub fn arrange_lanes<B: Btl>(&mut self, rails: &mut Rails<B>, silence: Duration) {
        let living = self.living();
        self.first = living.iter().next().expect("an open connection has a lane");
        (self.first_rail, self.first_link) =
            (self.lanes[self.first].rail, self.lanes[self.first].link);
        let best = rails.attributes(self.first_rail).exclusivity;
        for index in living.iter() {
            let lane = &mut self.lanes[index];
            let is_best = rails.attributes(lane.rail).exclusivity == best;
            rails.set_standing(lane, if is_best { Standing::Active } else { Standing::Standby });
            // One lane waits as long as the peer may be silent, lest a pause of its host cost all.
            let is_last = Some(index) == living.iter().last();
            rails[lane.rail].btl.set_patience(lane.link, if is_last { silence } else { PATIENCE });
        }
    }

    fn has_peer_lost(&self, rail: RailIndex) -> bool {
        self.lost_at_peer & 1_u32.checked_shl(rail.0.into()).unwrap_or(0) != 0
    }
}

impl State {
    /// Takes a notice that the peer has disconnected its lanes on these `rails` of its own.
    pub fn hear_of_loss(&mut self, connection: &mut Connection, prefix: Prefix, rails: u32) {
        if let Some(failover) = &mut connection.failover {
            failover.copies.trim(&mut self.store, prefix.acknowledged);
        }
        if rails & !connection.lost_at_peer != 0 {
            connection.lost_at_peer |= rails;
            self.incidents.push(Incident::LanesLost(connection.peer));
        }
    }

    /// Lets go of all that a lane had in flight, now that its link is disconnected.
    fn write_off(&mut self, connection: &mut Connection, lane: usize) {
        self.spoil_transfers(connection, lane);
        let Some(failover) = &mut connection.failover else { return };
        let (lost, others): (VecDeque<_>, _) =
            failover.pending.iter().partition(|&&token| Holder::of(token).1 == lane);
        failover.pending = others;
        // Each transfer goes to the head of the queue, so this leaves the oldest first.
        for token in lost.into_iter().rev() {
            if let (Holder::Transfer(id), _) = Holder::of(token) {
                self.doubt_atomic(id);
            }
            self.complete_operation(connection, token, 0);
        }
        let rail = connection.lanes[lane].rail;
        for (_, request) in connection.landings.extract_if(.., |(on, _)| *on == rail) {
            self.requests.release(request);
        }
    }
}

impl<B: Btl> Engine<B> {
    /// Gives up a lane, and the connection with it if that was the last or is not open yet.
    pub(crate) fn lose_lane(&mut self, peer: Peer, lane: usize, cause: String) {
        let silence = self.settings().silence_timeout;
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let rail = connection.lanes[lane].rail;
        let ends = connection.describe_lane(rail, &self.rails.attributes(rail).name);
        let cause = format!("{ends}, {cause}");
        let mut others = connection.living();
        others.remove(lane);
        let can_go_on = !others.is_empty();
        let Some(failover) = connection.failover.as_mut().filter(|_| can_go_on) else {
            return self.fail(peer, cause);
        };
        tracing::debug!("giving up a link to {peer}: {cause}");
        (failover.is_recovering, failover.untold) = (true, others);
        failover.unconfirmed.push((lane, cause));
        failover.copies.rewind();
        self.rails.disconnect(&mut connection.lanes[lane]);
        connection.arrange_lanes(&mut self.rails, silence);
        connection.schedule(&mut self.state.agenda);

        let Some(mut connection) = self.state.peers.take(peer.index()) else { return };
        self.state.write_off(&mut connection, lane);
        self.state.peers.put(connection);
    }

    /// Gives up the lanes that the peer has. A connection that is not open yet does so later.
    pub(crate) fn heed_losses(&mut self, peer: Peer) {
        while let Some(connection) = self.state.peers.connection(peer).filter(|it| it.is_open()) {
            connection.schedule(&mut self.state.agenda);
            let is_gone =
                |&lane: &usize| connection.has_peer_lost(connection.lanes[lane].remote_rail);
            let Some(lane) = connection.living().iter().find(is_gone) else { return };
            self.lose_lane(peer, lane, "the link failed at the peer's end".into());
        }
    }
}

impl<B: Btl> Dispatch<'_, B> {
    /// Takes a failover as far as it can go. Nothing else may be sent until this succeeds.
    pub fn recover(&mut self) -> Result<(), Blocked> {
        let Some(mut failover) = self.connection.failover.take() else { return Ok(()) };
        failover.copies.trim(&mut self.state.store, self.connection.sequence.acknowledged);
        let outcome = if failover.is_recovering { self.hand_over(&mut failover) } else { Ok(()) };
        if outcome.is_ok() && !self.connection.living().is_several() {
            failover.copies.clear(&mut self.state.store);
        } else {
            self.connection.failover = Some(failover);
        }
        outcome
    }

    #[cold]
    fn hand_over(&mut self, failover: &mut Failover) -> Result<(), Blocked> {
        let connection = &*self.connection;
        let lost = LaneSet::of_any(&connection.lanes, |lane| lane.standing == Standing::Lost);
        let rails = lost.iter().fold(0, |rails, lane| rails | 1 << connection.lanes[lane].rail.0);
        let notice = self.encode(Body::Lost { rails }, Context::USER);
        for index in failover.untold.iter() {
            let lane = &connection.lanes[index];
            let rail = &mut self.rails[lane.rail];
            if rail.send_copy(lane.link, notice.as_bytes(), &[], Urgency::Now).is_some() {
                failover.untold.remove(index);
            }
        }

        let is_confirmed = |(lane, _): &mut (usize, _)| {
            connection.has_peer_lost(connection.lanes[*lane].remote_rail)
        };
        for (lane, cause) in failover.unconfirmed.extract_if(.., is_confirmed) {
            let (peer, heir) =
                (connection.peer, &self.rails.attributes(connection.first_rail).name);
            tracing::warn!("lost a link to {peer}, and went on over {heir}: {cause}");
            self.rails[connection.lanes[lane].rail].counters.failovers += 1;
        }
        if !failover.untold.is_empty() || !failover.unconfirmed.is_empty() {
            return Err(Blocked);
        }

        while let Some(kept) = failover.copies.next_on(lost) {
            let ((header, payload), link) = (kept.header_and_payload(), connection.first_link);
            let rail = &mut self.rails[connection.first_rail];
            rail.send_copy(link, header, payload, Urgency::Now).ok_or(Blocked)?;
            kept.lane = connection.first as u8;
            self.state.protocols.resent += 1;
            self.state.activity += 1;
        }
        failover.is_recovering = false;
        Ok(())
    }
}
