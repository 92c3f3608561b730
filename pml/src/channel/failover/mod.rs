//! Failover: moving a channel off a lane that has failed, until that can be [relinked](relink).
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
//! An end tells of a new epoch only once the old link has drained.
//! So an end that has heard the new epoch knows that nothing more can reach the peer by the old link.
//! Only then does it redo the lane's transfers, or fail its atomics. A channel with no living
//! lane sends nothing until one is back.

mod outages;
mod relink;

use std::time::Duration;

use byway_btl::{Btl, Role, Urgency};

pub use self::outages::Outages;
use super::closing::Remains;
use super::lane::Standing;
use super::retransmit::{RetransmitQueue, Store};
use super::state::CloseState;
use super::wireup::{Message, Terms};
use super::{Blocked, Channel, Channels, Held, LaneSet, Outlet, Rails};
use crate::clock::now;
use crate::types::{Context, Peer, RailIndex};
use crate::wire::{Body, Epochs};

/// A path that passes probes and drops full frames would otherwise be relinked for ever. So the
/// peer is given up when this many links in a row have failed to deliver the same fragment,
/// or so many for each of its lanes if that is more: one outage may take them all.
const MAX_FUTILE_LINKS: usize = 16;
const FUTILE_LINKS_PER_LANE: usize = 4;
/// The topic of a warning.
const FAILED_OVER: &str = "failing over to a rail without RDMA";

/// What a channel keeps so that it can afford to lose a lane.
pub struct Failover {
    pub copies: RetransmitQueue,
    /// The epochs have changed, and what follows from that is not all done.
    pub is_recovering: bool,
    /// The lanes that have yet to carry our latest epochs.
    untold: LaneSet,
    /// The lanes that have never had a link.
    pub spares: LaneSet,
    /// The lanes that we have lost and the peer may still have, each with its epoch and the cause.
    unconfirmed: Vec<(usize, u32, String)>,
    /// What the lost links had in flight. A put or an atomic on one may land until the peer has
    /// lost it too.
    pub held: Vec<Held>,
    /// The oldest copy when a lane was last lost, and how many losses it has outlived.
    stuck: Option<(u32, usize)>,
    /// Why a living lane was last lost.
    cause: String,
    terms: Terms,
    outages: Outages,
}

impl Failover {
    pub fn new(first_sequence: u32, terms: Terms, silence: Duration, lanes: usize) -> Box<Self> {
        Box::new(Self {
            copies: RetransmitQueue::starting_at(first_sequence),
            is_recovering: false,
            untold: LaneSet::default(),
            spares: LaneSet::default(),
            unconfirmed: Vec::new(),
            held: Vec::new(),
            stuck: None,
            cause: String::new(),
            outages: Outages::new(silence, terms.contact.role == Role::Initiator, lanes),
            terms,
        })
    }

    fn begin_recovery(&mut self) {
        self.is_recovering = true;
        self.copies.close_express();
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
        let futile = MAX_FUTILE_LINKS.max(FUTILE_LINKS_PER_LANE * lanes);
        if self.stuck.is_some_and(|(_, losses)| losses >= futile) {
            return Some(format!(
                "{}; {futile} links in a row lost the same fragment \
                 (likely cause: a switch has a smaller MTU than the two hosts)",
                self.cause
            ));
        }
        let silence = self.outages.outlasted()?;
        Some(format!("{}; no link came back within {silence:?}", self.cause))
    }
}

impl Channel {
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
    pub(super) fn has_lost_a_lane(&self) -> bool {
        self.lanes.iter().any(|lane| lane.epoch > 1)
    }

    /// Whether the lane to this rail of the peer's is lost, but so lately that it is worth a wait.
    pub fn expects_back(&self, remote_rail: RailIndex) -> bool {
        let lane = self.lanes.iter().position(|lane| lane.remote_rail == remote_rail);
        lane.zip(self.failover.as_ref())
            .is_some_and(|(lane, failover)| failover.outages.is_recent(lane, now()))
    }

    /// Puts the most exclusive of the living lanes to use.
    fn arrange_lanes<B: Btl>(&mut self, rails: &mut Rails<B>) {
        let living = self.living();
        let Some(first) = living.iter().next() else { return };
        self.settle();
        (self.first, self.first_rail) = (first, self.lanes[first].rail);
        self.first_link = self.lanes[first].link;
        let best = rails.attributes(self.first_rail).exclusivity;
        for index in living.iter() {
            let lane = &mut self.lanes[index];
            let is_best = rails.attributes(lane.rail).exclusivity == best;
            rails.set_standing(lane, if is_best { Standing::Active } else { Standing::Standby });
        }
    }

    /// Says whether any of the peer's epochs is news. Notices may repeat, and overtake each other.
    pub(super) fn merge_epochs(
        &mut self,
        store: &mut Store,
        acknowledged: u32,
        epochs: Epochs,
    ) -> bool {
        self.failover.iter_mut().for_each(|failover| failover.copies.trim(store, acknowledged));
        let known = self.peer_epochs;
        self.peer_epochs = std::array::from_fn(|lane| known[lane].max(epochs[lane]));
        self.peer_epochs != known
    }
}

impl Channels {
    /// Puts the lanes of a channel that has just opened to use. Some may be lost already.
    pub(in crate::channel) fn start_lanes<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer) {
        let Some(channel) = self.peers.channel(peer) else { return };
        channel.arrange_lanes(rails);
        // Of several active lanes, the peer may put another first.
        let is_unchanged = channel.peer_epochs == Epochs::default();
        if is_unchanged && !LaneSet::of(&channel.lanes, |_| true).is_several() {
            channel.expect_messages_on(channel.first_rail);
        }
        channel.warn_if_slow(rails, "connecting by a rail without RDMA");
        let cause = channel.reasons.list(rails);
        if !cause.is_empty() {
            tracing::info!(peer = %channel.who(), "passed over {cause}");
        }
        let lost = LaneSet::of_any(&channel.lanes, |lane| !lane.is_living());
        if !lost.is_empty() {
            let is_all = channel.living().is_empty();
            let Some(failover) = &mut channel.failover else {
                return self.fail(peer, cause);
            };
            (failover.cause, failover.spares) = (cause, lost);
            lost.iter().for_each(|lane| failover.outages.begin(lane, is_all, now()));
            self.announce_epochs(rails, peer);
        }
        self.heed_epochs(rails, peer);
    }

    /// Gives up a lane's link, which is living or on trial. That ends a channel with no failover.
    pub(in crate::channel) fn lose_lane<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        peer: Peer,
        index: usize,
        cause: String,
    ) {
        let Some(channel) = self.peers.channel(peer) else { return };
        let rail = channel.lanes[index].rail;
        let ends = channel.describe_lane(rail, &rails.attributes(rail).name);
        let (cause, theirs) = (format!("{ends}, {cause}"), channel.peer_epoch(index));
        let is_last = channel.living().iter().all(|living| living == index);
        // A link that ends after the peer's goodbye has not failed.
        let has_failed =
            channel.lanes[index].is_living() && channel.close_state != CloseState::Heard;
        channel.meter.on(rail).lost_links += u64::from(has_failed);
        let who = channel.who();
        let Some(failover) = &mut channel.failover else { return self.fail(peer, cause) };
        tracing::debug!("giving up a link to {who}: {cause}");

        let lane = &mut channel.lanes[index];
        let was_living = lane.is_living();
        rails.disconnect(lane);
        lane.epoch = lane.epoch.max(theirs & !1);
        if was_living {
            channel.reasons.replace(rail, &cause);
            failover.note_loss(index, lane.epoch, cause);
            failover.outages.begin(index, is_last, now());
        } else {
            failover.outages.fail_trial(index, now());
        }
        failover.begin_recovery();
        failover.held.extend(channel.in_flight.take(Some((index, rail))));
        channel.arrange_lanes(rails);
        channel.warn_if_unpaired(rails, index);
        let serial = channel.serial;
        // The new epoch is announced once this has been released.
        self.keep_remains(Remains { peer, serial, held: Vec::new() });
    }

    /// Tells the peer our epochs: on the control channel now, and on the lanes in their next turn.
    pub(super) fn announce_epochs<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer) {
        let Some(channel) = self.peers.channel(peer).filter(|it| it.is_open()) else { return };
        let (epochs, living) = (channel.epochs(), channel.living());
        let Some(failover) = &mut channel.failover else { return };
        failover.begin_recovery();
        failover.untold = living;
        let (serial, acknowledged) = (channel.serial, channel.sequence.expected());
        if rails.is_draining(serial) {
            return self.remains.push(Remains { peer, serial, held: Vec::new() });
        }
        channel.schedule(&mut self.ready_peers);
        self.tell(peer, &Message::Epochs { epochs, acknowledged });
        self.review_outages(rails, peer);
    }

    /// Follows the peer's epochs where they are ahead. A channel that is not open does so later.
    pub(in crate::channel) fn heed_epochs<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer) {
        while let Some(channel) = self.peers.channel(peer).filter(|it| it.is_open()) {
            channel.schedule(&mut self.ready_peers);
            let is_behind = |&lane: &usize| channel.lanes[lane].epoch < channel.peer_epoch(lane);
            let Some(index) = (0..channel.lanes.len()).find(is_behind) else { return };
            let (theirs, lane) = (channel.peer_epoch(index), &mut channel.lanes[index]);
            match (theirs.is_multiple_of(2), lane.standing) {
                (true, Standing::Lost) => lane.epoch = theirs,
                (true, _) => {
                    self.lose_lane(rails, peer, index, "the link failed at the peer's end".into())
                }
                (false, Standing::Trial) if theirs == lane.epoch + 1 => {
                    self.restore(rails, peer, index)
                }
                (false, _) => self.fail(peer, "it uses a link that was never made".into()),
            }
        }
    }
}

impl<B: Btl> Outlet<'_, B> {
    /// Takes a failover as far as it can go. Nothing else may be sent until this succeeds.
    pub(super) fn recover(&mut self) -> Result<(), Blocked> {
        let Some(mut failover) = self.channel.failover.take() else { return Ok(()) };
        failover.copies.trim(self.store, self.channel.sequence.acknowledged);
        let outcome = if failover.is_recovering { self.hand_over(&mut failover) } else { Ok(()) };
        self.channel.failover = Some(failover);
        outcome
    }

    #[cold]
    fn hand_over(&mut self, failover: &mut Failover) -> Result<(), Blocked> {
        let channel = &mut *self.channel;
        if self.rails.is_draining(channel.serial) {
            return Err(Blocked);
        }
        let notice =
            Body::Epochs { epochs: channel.epochs() }.encode(channel.prefix(), Context::USER);
        for index in failover.untold.iter() {
            let lane = &channel.lanes[index];
            let rail = &mut self.rails[lane.rail];
            if rail.send_copy(lane.link, notice.as_bytes(), &[], Urgency::Now).is_ok() {
                channel.meter.count_sent(lane.rail, notice.as_bytes(), 0);
                failover.untold.remove(index);
            }
        }

        let is_cut_off = channel.living().is_empty();
        let is_confirmed = |&mut (lane, epoch, _): &mut _| channel.peer_epoch(lane) >= epoch;
        for (lane, _, cause) in Vec::from_iter(failover.unconfirmed.extract_if(.., is_confirmed)) {
            let (peer, heir) = (channel.who(), &self.rails.attributes(channel.first_rail).name);
            if is_cut_off {
                tracing::warn!("lost the last link to {peer}, and waiting for one: {cause}");
            } else {
                tracing::warn!("lost a link to {peer}, and went on over {heir}: {cause}");
            }
            channel.meter.on(channel.lanes[lane].rail).failovers += 1;
            channel.warn_if_slow(self.rails, FAILED_OVER);
        }
        if failover.unconfirmed.is_empty() {
            failover.held.drain(..).for_each(|held| drop(held.release(self.ops, None)));
        }
        if is_cut_off || !failover.untold.is_empty() || !failover.unconfirmed.is_empty() {
            return Err(Blocked);
        }

        while let Some(([header, payload], lane)) = failover.copies.next_stranded() {
            let rail = &mut self.rails[channel.first_rail];
            rail.send_copy(channel.first_link, header, payload, Urgency::Now)?;
            channel.meter.count_sent(channel.first_rail, header, payload.len());
            *lane = channel.first as u8;
            self.counters.resent += 1;
            self.ops.note_activity();
        }
        failover.is_recovering = false;
        Ok(())
    }
}
