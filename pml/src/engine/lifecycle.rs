//! A connection's life: dialled on first use, wired up, and ended by a goodbye or a failure.
//!
//! However it ends, its links are disconnected before any request that used them is failed, so a
//! buffer comes back only when nothing can still write it.

use std::time::Instant;

use byway_btl::control::{self, Address, ControlError, Incarnation};
use byway_btl::{Btl, Contact, Link, Path, Role};

use super::{Engine, Incident};
use crate::bml::{Lane, Progress, RailIndex, Standing, Wireup, Wiring};
use crate::clock::now;
use crate::connection::{Connection, Farewell, MAX_OUTSTANDING, Phase};
use crate::failover::Outages;
use crate::header::Body;
use crate::peer::{Directory, Whereabouts};
use crate::request::Awaits;
use crate::unwind::without_unwinding;
use crate::{Error, Peer, RequestId, Result};

/// Older events give way when this many are unread.
const MAX_EVENTS: usize = 4096;
/// Enough polls to empty any BTL of what a dead peer left, and a bound if it has not died.
const MAX_FINAL_POLLS: usize = 100_000;

/// A change in who is connected.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A peer has connected, or answered our call. It need never have been added.
    Joined(Peer),
    /// Its connection has ended, for this reason. Its messages that had arrived can still be read.
    Left(Peer, Error),
    /// The unread messages of this peer, which had left and was never added, have been discarded to
    /// keep within the limit on such messages.
    Discarded(Peer),
    /// This many events went unread for too long, and were dropped.
    Missed(u64),
}

impl<B: Btl> Engine<B> {
    /// Makes a peer known, or finds it if it is. An earlier failure to reach it is forgotten.
    pub fn add_peer(&mut self, address: &Address) -> Peer {
        let (peer, known) = self.state.peers.enrol(address.incarnation());
        (known.whereabouts, known.failure) = (Whereabouts::At(*address), None);
        peer
    }

    /// Makes peers known whose addresses are fetched on first use. `directory` is asked for each by
    /// its place in the list, and replaces any earlier one.
    pub fn add_listed(
        &mut self,
        list: impl Iterator<Item = Incarnation>,
        directory: Directory,
    ) -> Vec<Peer> {
        let own = self.address();
        self.state.peers.directory = Some(directory);
        let enrol = |(number, incarnation)| {
            let (peer, known) = self.state.peers.enrol(incarnation);
            let is_own = incarnation == own.incarnation();
            known.whereabouts =
                if is_own { Whereabouts::At(own) } else { Whereabouts::Listed(number) };
            peer
        };
        (0..).zip(list).map(enrol).collect()
    }

    /// Treats a peer that calls as one that is yet to be added: it stays known when it has left, so
    /// that a receive from it can still find its messages.
    pub fn keep_guests(&mut self) {
        self.keeps_guests = true;
    }

    /// The oldest unread event.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front().map(|event| match event {
            Event::Left(peer, why) => {
                Event::Left(peer, self.state.requests.undelivered.reported(why))
            }
            other => other,
        })
    }

    pub(crate) fn record(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            let count = |event| if let Event::Missed(count) = event { count } else { 1 };
            let missed = self.events.drain(..2).map(count).sum();
            self.events.push_front(Event::Missed(missed));
        }
        self.events.push_back(event);
    }

    /// Whether the peer is connected. If not, this starts a connection, or says why none can be.
    pub fn is_connected(&mut self, peer: Peer) -> Result<bool> {
        self.connect(peer).map(|connection| connection.is_open())
    }

    /// The names of the rails that serve a peer, quickest first.
    pub fn rails_to(&mut self, peer: Peer) -> Vec<String> {
        let lanes = self.state.peers.connection(peer).map_or(&[][..], |found| &found.lanes);
        let active = lanes.iter().filter(|lane| lane.standing == Standing::Active);
        active.map(|lane| self.rails.attributes(lane.rail).name.clone()).collect()
    }

    /// The peer's connection, which is started if there is none.
    #[cold]
    pub(crate) fn connect(&mut self, peer: Peer) -> Result<&mut Connection> {
        let known = self.state.peers.known(peer)?;
        if let Some(failure) = &known.failure {
            return Err(self.state.requests.undelivered.reported((**failure).clone()));
        }
        if self.state.peers.connection(peer).is_none() {
            let address = self.state.peers.address(peer)?;
            self.add_connection(peer, address.incarnation());
            if address.incarnation() == self.address().incarnation() {
                let contact = Contact::new(peer.index(), Role::Initiator, Path::Own);
                self.begin_wiring(peer, contact);
                self.wire(peer, |_, wiring| wiring.link_to_self(contact));
            } else if let Err(error) = self.switchboard.dial(&address) {
                self.fail(peer, error.to_string());
            }
            return self.connect(peer);
        }
        self.state.peers.connection(peer).ok_or(Error::UnknownPeer(peer))
    }

    /// Makes sure that the peer has a connection that can take one more operation.
    pub(crate) fn admit(&mut self, peer: Peer) -> Result<&mut Connection> {
        match self.connect(peer)? {
            connection if connection.farewell != Farewell::None => Err(Error::PeerLeft(peer)),
            connection if connection.operations >= MAX_OUTSTANDING => Err(Error::Backlog(peer)),
            connection => Ok(connection),
        }
    }

    fn add_connection(&mut self, peer: Peer, incarnation: Incarnation) {
        self.epochs = self.epochs.wrapping_add(1);
        let mut connection = Connection::new(peer, incarnation, self.epochs, self.settings.credit);
        connection.puts.has_lost =
            self.state.peers.known(peer).is_ok_and(|it| it.lost_puts.is_some());
        self.state.peers.put(connection);
    }

    /// Whether the peer called us, and was never added.
    pub(crate) fn is_guest(&mut self, peer: Peer) -> bool {
        !self.keeps_guests
            && self.state.peers.known(peer).is_ok_and(|it| it.whereabouts == Whereabouts::Unknown)
    }

    /// Deals with everything that the control channels have.
    pub(crate) fn serve_control(&mut self) {
        while let Some((incarnation, event)) = self.switchboard.poll() {
            self.state.activity += 1;
            match (event, self.state.peers.find(incarnation)) {
                (control::Event::Established(role, path), _) => self.greet(incarnation, role, path),
                (control::Event::Message(frame), Some(peer)) => self.hear(peer, frame),
                (control::Event::Rerouted(path), Some(peer)) => self.reroute(peer, path),
                (control::Event::Ended(error), Some(peer)) => {
                    // Any other failure may be our own, and the peer may then still have our memory.
                    if let (ControlError::HungUp | ControlError::Reset, Some(connection)) =
                        (&error, self.state.peers.connection(peer))
                    {
                        connection.has_hung_up = true;
                    }
                    self.drain_rails(peer);
                    self.fail(peer, error.to_string());
                }
                (_, None) => {}
            }
        }
        self.do_chores();
    }

    fn hear(&mut self, peer: Peer, frame: control::Frame) {
        if !self.state.peers.connection(peer).is_some_and(|it| it.is_open()) {
            self.wire(peer, |wireup, wiring| wireup.hear(wiring, frame));
        } else if let Err(cause) = without_unwinding(|| self.hear_of_links(peer, frame)) {
            self.fail(peer, cause);
        }
    }

    /// Has the connections reviewed no later than `at`.
    pub(crate) fn review_at(&mut self, at: Option<Instant>) {
        self.next_review = self.next_review.into_iter().chain(at).min();
    }

    /// Lets each connection that lacks a link try for one.
    pub(super) fn review_connections(&mut self) {
        for peer in self.state.peers.connected().collect::<Vec<_>>() {
            let Some(connection) = self.state.peers.connection(peer) else { continue };
            match connection.phase {
                Phase::Dialing => {}
                Phase::Wiring(_) => self.wire(peer, |wireup, wiring| wireup.resume(wiring)),
                Phase::Open => self.review_outages(peer),
            }
        }
        self.state.activity += 1;
    }

    /// Takes in what a peer sent before it went.
    fn drain_rails(&mut self, peer: Peer) {
        let position = |engine: &mut Self| {
            let connection = engine.state.peers.connection(peer)?;
            let in_flight: u32 = connection.lanes.iter().map(|lane| lane.in_flight).sum();
            Some((connection.sequence.expected, in_flight))
        };
        for _ in 0..MAX_FINAL_POLLS {
            let before = position(self);
            self.progress();
            if position(self) == before {
                break;
            }
        }
    }

    fn greet(&mut self, incarnation: Incarnation, role: Role, path: Path) {
        let (peer, known) = self.state.peers.enrol(incarnation);
        known.failure = None;
        if self.state.peers.connection(peer).is_none() {
            self.add_connection(peer, incarnation);
            if self.is_closing {
                return self.disconnect(peer, Error::Closed);
            }
        }
        self.begin_wiring(peer, Contact::new(peer.index(), role, path));
        self.wire(peer, |wireup, wiring| wireup.start(wiring));
    }

    fn begin_wiring(&mut self, peer: Peer, contact: Contact) {
        let connection = self.state.peers.connection(peer);
        if let Some(connection) = connection.filter(|it| matches!(it.phase, Phase::Dialing)) {
            connection.phase = Phase::Wiring(Box::new(Wireup::new(contact)));
            self.record(Event::Joined(peer));
        }
    }

    /// Takes a connection's wire-up one step.
    fn wire(
        &mut self,
        peer: Peer,
        step: impl FnOnce(&mut Wireup, &mut Wiring<B>) -> Result<Progress, String>,
    ) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let Phase::Wiring(wireup) = &mut connection.phase else {
            return self.fail(peer, "it sent a control message out of turn".into());
        };
        let silence = self.settings.silence_timeout;
        let mut wiring = Wiring {
            rails: &mut self.rails,
            switchboard: &mut *self.switchboard,
            peer: connection.incarnation,
            lanes: &mut connection.lanes,
            identity: &mut connection.identity,
            credit: connection.ledger.window(),
            silence,
        };
        match step(wireup, &mut wiring) {
            Ok(Progress::Waiting) => {}
            Ok(Progress::Paused) => self.review_at(Some(now() + Outages::urgent_wait(silence))),
            Ok(Progress::Done { credit, failover }) => {
                let reasons = wireup.reasons();
                self.switchboard.settle(connection.incarnation);
                connection.open(credit, failover, silence);
                self.start_lanes(peer, &reasons);
                let rails = self.rails_to(peer).join(", ");
                tracing::debug!("{peer} is connected by {rails}, the most exclusive that reach it");
            }
            Err(cause) => self.fail(peer, cause),
        }
    }

    pub(super) fn deal_with_incidents(&mut self) {
        for incident in std::mem::take(&mut self.state.incidents) {
            self.state.activity += 1;
            match incident {
                Incident::Violation(peer, what) => self.fail(peer, format!("it sent {}", what.0)),
                Incident::Link(peer, rail, link, error) => {
                    self.link_changed(peer, rail, link, error)
                }
                Incident::Epochs(peer) => self.heed_epochs(peer),
                Incident::KeyIdle(key) => self.end_key_if_idle(key),
                Incident::Answer(peer, request) => {
                    if let Some(connection) = self.state.peers.connection(peer) {
                        connection.reply(Body::Finished { request }, &mut self.state.agenda);
                    }
                }
            }
        }
    }

    fn link_changed(
        &mut self,
        peer: Peer,
        rail: RailIndex,
        link: Link,
        error: Option<byway_btl::Error>,
    ) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let failure = error.map(|error| error.to_string());
        if let Phase::Wiring(_) = connection.phase {
            return self
                .wire(peer, |wireup, wiring| wireup.link_changed(wiring, (rail, link), failure));
        }
        let is_it = |it: &Lane| (it.rail, it.link) == (rail, link) && it.standing != Standing::Lost;
        let Some(lane) = connection.lanes.iter().position(is_it) else { return };
        match failure {
            Some(cause) => self.lose_lane(peer, lane, cause),
            None if connection.lanes[lane].standing == Standing::Trial => self.restore(peer, lane),
            None => {}
        }
    }

    /// Ends a connection that has broken. After the peer's goodbye, that is how it is meant to end.
    pub(crate) fn fail(&mut self, peer: Peer, cause: String) {
        let Some(connection) = self.state.peers.connection(peer) else { return };
        let cause = match &connection.phase {
            Phase::Wiring(wireup) if !wireup.reasons().is_empty() => {
                format!("{cause} ({})", wireup.reasons())
            }
            _ => cause,
        };
        let cause = match &connection.identity {
            Some(identity) => format!("{cause} [{identity}]"),
            None => cause,
        };
        let error = match connection.farewell {
            Farewell::Heard => Error::PeerLeft(peer),
            _ if connection.is_open() => Error::PeerLost { peer, cause: cause.into() },
            _ => Error::Unreachable { peer, cause: cause.into() },
        };
        self.disconnect(peer, error);
    }

    /// The peer that a pending request depends on, and a mark that moves with its traffic.
    pub(crate) fn pulse_of(&mut self, id: RequestId) -> Option<(Peer, u32)> {
        let peer = self.state.requests[id].status.source;
        let sequence = &self.state.peers.connection(peer)?.sequence;
        Some((peer, sequence.expected.wrapping_add(sequence.next)))
    }

    /// Ends a connection now, and fails whatever depends on it with `error`.
    pub(super) fn disconnect(&mut self, peer: Peer, error: Error) {
        without_unwinding(|| self.dismantle(peer, error));
    }

    fn dismantle(&mut self, peer: Peer, error: Error) {
        // The slot of a peer that has been forgotten may be another's by now.
        if !self.has_connection(peer) {
            return;
        }
        // What is already over keeps its own outcome.
        self.retire();
        let Some(mut connection) = self.state.peers.take(peer.index()) else { return };
        tracing::debug!("{error}");
        self.losses += u64::from(matches!(error, Error::PeerLost { .. }));
        if let Phase::Wiring(wireup) = &mut connection.phase {
            wireup.abandon(&mut self.rails);
        }
        connection.lanes.iter_mut().for_each(|lane| self.rails.disconnect(lane));
        connection.failover.iter_mut().for_each(|it| it.copies.clear(&mut self.state.store));
        self.switchboard.hang_up(connection.incarnation);

        self.state.transfers.retain(|_, transfer| {
            (transfer.peer == peer).then(|| transfer.grant.revoke(&mut self.rails)).is_none()
        });
        self.note_lost_puts(&connection, &error);
        self.note_undelivered(&connection, &error);
        let is_guest = self.is_guest(peer);
        self.state.abandon_messages(&mut connection, is_guest);
        let can_map = |lane: &Lane| self.rails.attributes(lane.rail).rdma.is_some_and(|it| it.map);
        let has_let_go = connection.has_hung_up || connection.farewell == Farewell::Heard;
        if !has_let_go && connection.lanes.iter().any(can_map) {
            self.state.windows.distrust(peer);
        }
        self.state.forget_windows_of(peer, &error);
        self.fail_requests(|source| source == peer, &error);
        let had_joined = !matches!(connection.phase, Phase::Dialing);
        match self.state.peers.known(peer) {
            Ok(known) if !is_guest => {
                known.failure = Some(Box::new(error.clone()));
                if had_joined {
                    known.ending.clone_from(&known.failure);
                }
            }
            _ => self.state.peers.forget(peer),
        }
        if had_joined {
            self.record(Event::Left(peer, error));
        }
        self.bound_departed();
    }

    pub(super) fn fail_requests(&mut self, depends_on: impl Fn(Peer) -> bool, error: &Error) {
        for id in self.state.requests.pending(depends_on) {
            let request = &mut self.state.requests[id];
            if std::mem::replace(&mut request.awaits, Awaits::Nothing) == Awaits::Match {
                self.state.posted.remove(id);
            }
            request.holds = 0;
            request.fail(error.clone());
            self.state.requests.settle(id);
        }
        self.retire();
        self.state.activity += 1;
    }
}
