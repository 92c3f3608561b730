//! Failover: moving a connection off a lane that has failed, until that can be [relinked](relink).
//!
//! Each lane has an *epoch*, which only grows. It is odd while the lane lives, and even once its
//! link is disconnected. The two ends tell each other their epochs whenever one changes:
//!
//! ```text
//! either end   disconnects the lane, and stops sending anything else
//! it        -> Epochs   on every living lane and on the control channel, as any may be cut too
//! other end    disconnects the lane, if it has not yet
//! it        -> Epochs
//! each         sends again the lane's fragments that are not acknowledged, and goes on
//! ```
//!
//! An end that has heard the new epoch knows that nothing more can reach the peer by the old link.
//! Only then does it redo the lane's transfers, or fail its atomics. A connection with no living
//! lane sends nothing until one is back.

mod outages;
mod relink;

use std::collections::VecDeque;
use std::time::Duration;

use byway_btl::{Btl, Role, Token, Urgency};

pub use self::outages::Outages;
use crate::bml::{Copies, Epochs, LaneSet, RailIndex, Rails, Standing, Terms, WireupMessage};
use crate::clock::now;
use crate::connection::Connection;
use crate::dispatch::{Blocked, Dispatch, Holder};
use crate::engine::{Engine, Incident, State};
use crate::header::{Body, Prefix};
use crate::{Context, Peer};

/// A path that passes probes and drops full frames would otherwise be relinked for ever. So the
/// peer is given up when this many links in a row have failed to deliver the same fragment.
const MAX_FUTILE_LINKS: u8 = 16;

/// What a connection keeps so that it can afford to lose a lane.
pub struct Failover {
    pub copies: Copies,
    /// The operations that the lanes have yet to complete, oldest first.
    pub pending: VecDeque<Token>,
    /// The epochs have changed, and what follows from that is not all done.
    pub is_recovering: bool,
    /// The lanes that have yet to carry our latest epochs.
    untold: LaneSet,
    /// The lanes that we have lost and the peer may still have, each with its epoch and the cause.
    unconfirmed: Vec<(usize, u32, String)>,
    /// The oldest copy when a lane was last lost, and how many losses it has outlived.
    stuck: Option<(u32, u8)>,
    /// Why a living lane was last lost.
    cause: String,
    terms: Terms,
    outages: Outages,
}

impl Failover {
    pub fn new(first_sequence: u32, terms: Terms, silence: Duration) -> Box<Self> {
        Box::new(Self {
            copies: Copies::starting_at(first_sequence),
            pending: VecDeque::new(),
            is_recovering: false,
            untold: LaneSet::default(),
            unconfirmed: Vec::new(),
            stuck: None,
            cause: String::new(),
            outages: Outages::new(silence, terms.contact.role == Role::Initiator),
            terms,
        })
    }

    pub fn completed(&mut self, token: Token) {
        let position = self.pending.iter().position(|&pending| pending == token);
        position.map(|position| self.pending.remove(position));
    }

    /// Notes the loss of a lane that was living, and has reached `epoch` by it.
    fn note_loss(&mut self, lane: usize, epoch: u32, cause: String) {
        self.copies.strand(lane);
        self.stuck = self.copies.oldest().map(|oldest| match self.stuck {
            Some((same, losses)) if same == oldest => (oldest, losses + 1),
            _ => (oldest, 1),
        });
        self.cause.clone_from(&cause);
        self.unconfirmed.push((lane, epoch, cause));
    }

    /// Why the peer is to be given up, if it is.
    fn verdict(&self, lanes: usize) -> Option<String> {
        if self.stuck.is_some_and(|(_, losses)| losses >= MAX_FUTILE_LINKS) {
            return Some(format!(
                "{}; {MAX_FUTILE_LINKS} links in a row lost the same fragment \
                 (likely cause: a switch has a smaller MTU than the two hosts)",
                self.cause
            ));
        }
        let silence = self.outages.outlasted(lanes)?;
        Some(format!("{}; no link came back within {silence:?}", self.cause))
    }
}

impl Connection {
    /// The lanes that are active or stand by.
    fn living(&self) -> LaneSet {
        LaneSet::of_any(&self.lanes, |lane| lane.is_living())
    }

    fn epochs(&self) -> Epochs {
        let mut epochs = Epochs::default();
        self.lanes.iter().for_each(|lane| epochs[usize::from(lane.number)] = lane.epoch);
        epochs
    }

    fn peer_epoch(&self, lane: usize) -> u32 {
        self.peer_epochs[usize::from(self.lanes[lane].number)]
    }

    /// Whether a fragment may have been sent twice.
    pub fn has_lost_a_lane(&self) -> bool {
        self.lanes.iter().any(|lane| lane.epoch > 1)
    }

    /// Whether the lane to this rail of the peer's is lost, but so lately that it is worth a wait.
    pub fn expects_back(&self, remote_rail: RailIndex) -> bool {
        let lane = self.lanes.iter().position(|lane| lane.remote_rail == remote_rail);
        lane.zip(self.failover.as_ref())
            .is_some_and(|(lane, failover)| failover.outages.is_recent(lane, now()))
    }

    /// Puts the most exclusive of the living lanes to use.
    pub fn arrange_lanes<B: Btl>(&mut self, rails: &mut Rails<B>) {
        let living = self.living();
        let Some(first) = living.iter().next() else { return };
        (self.first, self.first_rail) = (first, self.lanes[first].rail);
        self.first_link = self.lanes[first].link;
        let best = rails.attributes(self.first_rail).exclusivity;
        for index in living.iter() {
            let lane = &mut self.lanes[index];
            let is_best = rails.attributes(lane.rail).exclusivity == best;
            rails.set_standing(lane, if is_best { Standing::Active } else { Standing::Standby });
        }
    }
}

impl State {
    /// Takes the peer's epochs from a lane.
    pub fn hear_epochs(&mut self, connection: &mut Connection, prefix: Prefix, epochs: Epochs) {
        if self.merge_epochs(connection, prefix.acknowledged, epochs) {
            self.incidents.push(Incident::Epochs(connection.peer));
        }
    }

    /// Says whether any of the peer's epochs is news. Notices may repeat, and overtake each other.
    fn merge_epochs(&mut self, connection: &mut Connection, acked: u32, epochs: Epochs) -> bool {
        if let Some(failover) = &mut connection.failover {
            failover.copies.trim(&mut self.store, acked);
        }
        let known = connection.peer_epochs;
        connection.peer_epochs = std::array::from_fn(|lane| known[lane].max(epochs[lane]));
        connection.peer_epochs != known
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
    /// Puts the lanes of a connection that has just opened to use. Some may be lost already.
    pub(crate) fn start_lanes(&mut self, peer: Peer, cause: &str) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        connection.arrange_lanes(&mut self.rails);
        let lost = LaneSet::of_any(&connection.lanes, |lane| !lane.is_living());
        if !lost.is_empty() {
            let is_all = connection.living().is_empty();
            let Some(failover) = &mut connection.failover else {
                return self.fail(peer, cause.into());
            };
            failover.cause = cause.into();
            lost.iter().for_each(|lane| failover.outages.begin(lane, is_all, now()));
            self.announce_epochs(peer);
        }
        self.heed_epochs(peer);
    }

    /// Gives up a lane's link, which is living or on trial. That ends a connection with no failover.
    pub(crate) fn lose_lane(&mut self, peer: Peer, index: usize, cause: String) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let rail = connection.lanes[index].rail;
        let ends = connection.describe_lane(rail, &self.rails.attributes(rail).name);
        let (cause, theirs) = (format!("{ends}, {cause}"), connection.peer_epoch(index));
        let is_last = connection.living().iter().all(|living| living == index);
        let Some(failover) = &mut connection.failover else { return self.fail(peer, cause) };
        tracing::debug!("giving up a link to {peer}: {cause}");

        let lane = &mut connection.lanes[index];
        let was_living = lane.is_living();
        self.rails.disconnect(lane);
        lane.epoch = lane.epoch.max(theirs & !1);
        if was_living {
            failover.note_loss(index, lane.epoch, cause);
            failover.outages.begin(index, is_last, now());
        } else {
            failover.outages.fail_trial(index, now());
        }
        if let Some(mut connection) = self.state.peers.take(peer.index()) {
            connection.arrange_lanes(&mut self.rails);
            self.state.write_off(&mut connection, index);
            self.state.peers.put(connection);
        }
        self.announce_epochs(peer);
    }

    /// Tells the peer our epochs: on the control channel now, and on the lanes in their next turn.
    fn announce_epochs(&mut self, peer: Peer) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let (epochs, living) = (connection.epochs(), connection.living());
        let Some(failover) = &mut connection.failover else { return };
        (failover.is_recovering, failover.untold) = (true, living);
        connection.schedule(&mut self.state.agenda);
        let acknowledged = connection.sequence.expected;
        self.tell(peer, &WireupMessage::Epochs { epochs, acknowledged });
        self.review_outages(peer);
    }

    /// Follows the peer's epochs where they are ahead. A connection that is not open does so later.
    pub(crate) fn heed_epochs(&mut self, peer: Peer) {
        while let Some(connection) = self.state.peers.connection(peer).filter(|it| it.is_open()) {
            connection.schedule(&mut self.state.agenda);
            let is_behind =
                |&lane: &usize| connection.lanes[lane].epoch < connection.peer_epoch(lane);
            let Some(index) = (0..connection.lanes.len()).find(is_behind) else { return };
            let (theirs, lane) = (connection.peer_epoch(index), &mut connection.lanes[index]);
            match (theirs.is_multiple_of(2), lane.standing) {
                (true, Standing::Lost) => lane.epoch = theirs,
                (true, _) => {
                    self.lose_lane(peer, index, "the link failed at the peer's end".into())
                }
                (false, Standing::Trial) if theirs == lane.epoch + 1 => self.restore(peer, index),
                (false, _) => self.fail(peer, "it uses a link that was never made".into()),
            }
        }
    }
}

impl<B: Btl> Dispatch<'_, B> {
    /// Takes a failover as far as it can go. Nothing else may be sent until this succeeds.
    pub fn recover(&mut self) -> Result<(), Blocked> {
        let Some(mut failover) = self.connection.failover.take() else { return Ok(()) };
        failover.copies.trim(&mut self.state.store, self.connection.sequence.acknowledged);
        let outcome = if failover.is_recovering { self.hand_over(&mut failover) } else { Ok(()) };
        self.connection.failover = Some(failover);
        outcome
    }

    #[cold]
    fn hand_over(&mut self, failover: &mut Failover) -> Result<(), Blocked> {
        let connection = &*self.connection;
        let notice = self.encode(Body::Epochs { epochs: connection.epochs() }, Context::USER);
        for index in failover.untold.iter() {
            let lane = &connection.lanes[index];
            let rail = &mut self.rails[lane.rail];
            if rail.send_copy(lane.link, notice.as_bytes(), &[], Urgency::Now).is_some() {
                failover.untold.remove(index);
            }
        }

        let is_cut_off = connection.living().is_empty();
        let is_confirmed = |&mut (lane, epoch, _): &mut _| connection.peer_epoch(lane) >= epoch;
        for (lane, _, cause) in failover.unconfirmed.extract_if(.., is_confirmed) {
            let (peer, heir) =
                (connection.peer, &self.rails.attributes(connection.first_rail).name);
            if is_cut_off {
                tracing::warn!("lost the last link to {peer}, and waiting for one: {cause}");
            } else {
                tracing::warn!("lost a link to {peer}, and went on over {heir}: {cause}");
            }
            self.rails[connection.lanes[lane].rail].counters.failovers += 1;
        }
        if is_cut_off || !failover.untold.is_empty() || !failover.unconfirmed.is_empty() {
            return Err(Blocked);
        }

        while let Some(kept) = failover.copies.next_stranded() {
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
