//! Making a channel: dialled on first use or accepted, and then wired up.

use std::time::Instant;

use byway_btl::control::{self, Address, ControlError, Incarnation};
use byway_btl::{Btl, Contact, Link, Path, Role};

use super::failover::{Failover, Outages};
use super::lane::Standing;
use super::peers::Whereabouts;
use super::state::Phase;
use super::wireup::{OUT_OF_TURN, Progress, Wireup, Wiring};
use super::{Channel, Channels, DeferredEvent, Rails, Resolver};
use crate::types::{Error, Event, MAX_OUTSTANDING, Peer, RailIndex, Result};

impl Channels {
    /// Makes a peer known, or finds it if it is. An earlier failure to reach it is forgotten.
    pub fn add_peer(&mut self, address: &Address) -> Peer {
        self.peers.enrol(address.incarnation(), Some(Whereabouts::At(*address)))
    }

    /// Makes peers known whose addresses `resolver` fetches on first use, by their places in the list.
    pub fn add_listed(
        &mut self,
        list: impl Iterator<Item = Incarnation>,
        resolver: Resolver,
    ) -> Vec<Peer> {
        let own = self.address();
        self.peers.resolver = Some(resolver);
        let enrol = |(number, incarnation)| {
            let is_own = incarnation == own.incarnation();
            let place = if is_own { Whereabouts::At(own) } else { Whereabouts::Listed(number) };
            self.peers.enrol(incarnation, Some(place))
        };
        (0..).zip(list).map(enrol).collect()
    }

    /// The peer of an incarnation. This endpoint's own is added if need be.
    pub fn find(&mut self, incarnation: Incarnation) -> Option<Peer> {
        let own = self.address();
        let found = self.peers.find(incarnation);
        found.or_else(|| (incarnation == own.incarnation()).then(|| self.add_peer(&own)))
    }

    /// This endpoint's name for itself, if it has been added.
    pub fn own_peer(&self) -> Option<Peer> {
        self.peers.find(self.address().incarnation())
    }

    pub fn incarnation_of(&mut self, peer: Peer) -> Result<Incarnation> {
        self.peers.known(peer).map(|known| known.incarnation)
    }

    /// How the last channel to a peer ended, until the peer is added again or calls us.
    pub fn failure_of(&mut self, peer: Peer) -> Result<Option<&Error>> {
        self.peers.known(peer).map(|known| known.failure.as_deref())
    }

    /// How the last channel that the peer answered ended.
    pub fn ending_of(&mut self, peer: Peer) -> Error {
        let ending = self.peers.known(peer).ok().and_then(|known| known.ending.as_deref());
        ending.cloned().unwrap_or(Error::PeerLeft(peer))
    }

    /// Whether the peer called us, was never added, and is forgotten when it leaves.
    pub fn is_guest(&mut self, peer: Peer) -> bool {
        self.peers.is_guest(peer)
    }

    /// Keeps a peer that calls us known after it has left, as if it had been added.
    pub fn keep_guests(&mut self) {
        self.peers.keeps_guests = true;
    }

    /// Refuses every call from a peer that we are not calling ourselves. It goes on listening, since
    /// a connected peer may need a new route for its control channel.
    pub fn refuse_calls(&mut self) {
        self.refuses_calls = true;
    }

    /// Makes no new channel at all, in either direction.
    pub fn refuse_all(&mut self) {
        (self.refuses_calls, self.is_closing) = (true, true);
    }

    /// The peer's channel, which is started if there is none.
    #[cold]
    pub fn connect(&mut self, peer: Peer) -> Result<&mut Channel> {
        let known = self.peers.known(peer)?;
        if let Some(failure) = known.failure.as_deref() {
            return Err(self.log.reported(failure.clone()));
        }
        let (incarnation, whereabouts) = (known.incarnation, known.whereabouts);
        if self.get(peer).is_none() {
            match (whereabouts, &mut self.peers.resolver) {
                _ if self.is_closing => return Err(Error::Closed),
                (Whereabouts::At(address), _) => {
                    self.add_channel(peer, incarnation);
                    self.dial(peer, &address);
                }
                (Whereabouts::Listed(number), Some(resolver)) => {
                    resolver(peer, number);
                    self.add_channel(peer, incarnation).phase = Phase::Resolving;
                }
                _ => {}
            }
        }
        self.get(peer).ok_or(Error::UnknownPeer(peer))
    }

    /// Makes sure that the peer has a channel that can take one more operation.
    #[inline]
    pub fn admit(&mut self, peer: Peer) -> Result<()> {
        match self.connect(peer)? {
            channel if channel.is_closing() => Err(Error::PeerLeft(peer)),
            channel if channel.operations >= MAX_OUTSTANDING => Err(Error::Backlog(peer)),
            _ => Ok(()),
        }
    }

    /// Takes the answer of the [`Resolver`].
    pub fn resolved(&mut self, peer: Peer, answer: Result<Address, String>) {
        let Some(channel) = self.get(peer).filter(|it| matches!(it.phase, Phase::Resolving)) else {
            return;
        };
        match answer {
            Ok(address) if address.incarnation() == channel.incarnation => {
                channel.phase = Phase::Dialing;
                self.add_peer(&address);
                self.dial(peer, &address);
            }
            Ok(_) => self.fail(peer, "the address that is listed for it is another's".into()),
            Err(cause) => self.fail(peer, cause),
        }
    }

    fn dial(&mut self, peer: Peer, address: &Address) {
        if address.incarnation() == self.address().incarnation() {
            self.defer(peer, DeferredEvent::Loopback(peer));
        } else if let Err(error) = self.control.dial(address) {
            self.fail(peer, error.to_string());
        }
    }

    pub(super) fn link_to_self<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer) {
        let contact = Contact::new(peer.index(), Role::Initiator, Path::Own);
        self.begin_wiring(peer, contact);
        self.wire(rails, peer, |_, wiring| wiring.link_to_self(contact));
    }

    fn add_channel(&mut self, peer: Peer, incarnation: Incarnation) -> &mut Channel {
        self.serials = self.serials.wrapping_add(1);
        let mut channel = Channel::new(peer, incarnation, self.serials, self.settings.credit);
        channel.is_to_self = incarnation == self.address().incarnation();
        self.peers.put(channel)
    }

    /// Deals with one event of the control channels, unless there is none. If a peer's has ended,
    /// this gives the peer and the cause. The caller takes in what the rails still have of the
    /// peer's, and then [fails](Self::fail) its channel.
    pub fn serve_control<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
    ) -> Option<Option<(Peer, String)>> {
        let (incarnation, event) = self.control.poll()?;
        match (event, self.peers.find(incarnation)) {
            (control::Event::Established(role, path), _) => {
                self.greet(rails, incarnation, role, path)
            }
            (control::Event::Message(frame), Some(peer)) => self.hear(rails, peer, frame),
            (control::Event::Rerouted(path), Some(peer)) => self.reroute(rails, peer, path),
            (control::Event::Ended(error), Some(peer)) => {
                // Any other failure may be our own, and the peer may then still have our memory.
                let has_hung_up = matches!(error, ControlError::HungUp | ControlError::Reset);
                self.get(peer).into_iter().for_each(|it| it.has_hung_up = has_hung_up);
                let mut cause = error.to_string();
                if let Some(channel) = self.get(peer).filter(|it| !it.is_open())
                    && let reasons = channel.reasons.list(rails)
                    && !reasons.is_empty()
                {
                    cause = format!("{cause} ({reasons})");
                }
                return Some(Some((peer, cause)));
            }
            (_, None) => {}
        }
        Some(None)
    }

    fn hear<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer, frame: control::Frame) {
        if !self.get(peer).is_some_and(|it| it.is_open()) {
            self.wire(rails, peer, |wireup, wiring| wireup.hear(wiring, frame));
        } else if let Err(cause) = self.hear_of_links(rails, peer, frame) {
            self.fail(peer, cause.unwrap_or(OUT_OF_TURN.into()));
        }
    }

    fn greet<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        incarnation: Incarnation,
        role: Role,
        path: Path,
    ) {
        let peer = self.peers.enrol(incarnation, None);
        if self.get(peer).is_none() {
            self.add_channel(peer, incarnation);
            if self.refuses_calls {
                return self.end(peer, Error::Closed);
            }
        }
        self.begin_wiring(peer, Contact::new(peer.index(), role, path));
        self.wire(rails, peer, |wireup, wiring| wireup.start(wiring));
    }

    fn begin_wiring(&mut self, peer: Peer, contact: Contact) {
        if let Some(channel) = self.get(peer).filter(|it| it.is_calling()) {
            channel.phase = Phase::Wiring(Box::new(Wireup::new(contact)));
            self.record(Event::Joined(peer));
        }
    }

    /// Takes a channel's wire-up one step.
    fn wire<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        peer: Peer,
        step: impl FnOnce(&mut Wireup, &mut Wiring<B>) -> Result<Progress, String>,
    ) {
        let Some(channel) = self.peers.channel(peer).filter(|it| it.failure.is_none()) else {
            return;
        };
        let Phase::Wiring(wireup) = &mut channel.phase else {
            return self.fail(peer, OUT_OF_TURN.into());
        };
        let silence = self.settings.silence_timeout;
        let mut wiring = Wiring {
            rails,
            control: &mut *self.control,
            peer: channel.incarnation,
            serial: channel.serial,
            lanes: &mut channel.lanes,
            reasons: &mut channel.reasons,
            identity: &mut channel.identity,
            credit: channel.ledger.window(),
            silence,
            connect_timeout: self.settings.connect_timeout,
            pause: Outages::urgent_wait(silence),
        };
        match step(wireup, &mut wiring) {
            Ok(Progress::Waiting) => {}
            Ok(Progress::Until(at)) => self.review_at(Some(at)),
            Ok(Progress::Done { credit, failover }) => {
                self.control.settle(channel.incarnation);
                channel.phase = Phase::Open;
                channel.allowance.open(credit);
                let (first, lanes) = (channel.sequence.next, channel.lanes.len());
                channel.in_flight.make_room(lanes);
                channel.failover = failover.map(|it| Failover::new(first, it, silence, lanes));
                for lane in &channel.lanes {
                    channel.meter.on(lane.rail).links += u64::from(lane.is_living());
                }
                self.history.welcome(channel.incarnation);
                self.start_lanes(rails, peer);
                let (who, names) = (self.who(peer), self.rails_to(rails, peer).join(", "));
                tracing::debug!("{who} is connected by {names}, the most exclusive that reach it");
            }
            Err(cause) => self.fail(peer, cause),
        }
    }

    /// The names of the rails that serve a peer, quickest first.
    pub fn rails_to<B: Btl>(&mut self, rails: &Rails<B>, peer: Peer) -> Vec<String> {
        let lanes = self.get(peer).map_or(&[][..], |found| &found.lanes);
        let active = lanes.iter().filter(|lane| lane.is_active());
        active.map(|lane| rails.attributes(lane.rail).name.clone()).collect()
    }

    pub(super) fn link_changed<B: Btl>(
        &mut self,
        rails: &mut Rails<B>,
        peer: Peer,
        link: (RailIndex, Link),
        error: Option<byway_btl::Error>,
    ) {
        let Some(channel) = self.get(peer).filter(|it| it.failure.is_none()) else { return };
        let failure = error.map(|error| error.to_string());
        if let Phase::Wiring(_) = channel.phase {
            return self
                .wire(rails, peer, |wireup, wiring| wireup.link_changed(wiring, link, failure));
        }
        let Some(lane) = channel.lane_of(link) else { return };
        match failure {
            Some(cause) => self.lose_lane(rails, peer, lane, cause),
            None if channel.lanes[lane].standing == Standing::Trial => {
                self.restore(rails, peer, lane)
            }
            None => {}
        }
    }

    pub(super) fn resume_wiring<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer) {
        if self.get(peer).is_some_and(|it| matches!(it.phase, Phase::Wiring(_))) {
            self.wire(rails, peer, |wireup, wiring| wireup.resume(wiring));
        }
    }

    /// Has the channels reviewed no later than `at`.
    pub(super) fn review_at(&mut self, at: Option<Instant>) {
        self.next_review = self.next_review.into_iter().chain(at).min();
    }

    /// When [`expire`](Self::expire) next has something to do.
    pub fn timer<B: Btl>(&self, rails: &Rails<B>) -> Option<Instant> {
        self.next_review.into_iter().chain(rails.timer()).chain(self.reports.due).min()
    }

    /// Asks the draining links again, and lets each channel that lacks a link try for one, if it is
    /// time to.
    pub fn expire<B: Btl>(&mut self, rails: &mut Rails<B>, now: Instant) {
        if rails.expire(now) {
            self.deferred.push_back(DeferredEvent::Drained);
        }
        if self.next_review.take_if(|at| *at <= now).is_none() {
            return;
        }
        for peer in self.connected() {
            match self.get(peer).map(|it| &it.phase) {
                // The news that the rails have just given goes first.
                Some(Phase::Wiring(_)) => self.defer(peer, DeferredEvent::Resume(peer)),
                Some(Phase::Open) => self.review_outages(rails, peer),
                _ => {}
            }
        }
    }
}
