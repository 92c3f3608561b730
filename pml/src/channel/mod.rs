//! Channels: ordered, reliable delivery of fragments to each peer, over any rails. This is the BML.
//!
//! A *rail* is one of the endpoint's BTLs. A *lane* is a rail's link to one peer. A peer's active
//! lanes are those of the most exclusive class that reaches it, quickest first. Eager traffic takes
//! the first, and large transfers are striped over all. Less exclusive networks stand by.
//!
//! A BTL's poll borrows that BTL, so nothing can be sent or torn down during one. What arrives only
//! queues fragments and schedules their channel, and the engine then gives each scheduled channel a
//! turn at its [`Outlet`].

mod base;
mod choices;
mod closing;
mod connecting;
mod control;
mod credit;
mod events;
mod failover;
mod identity;
mod inlet;
mod lane;
mod meter;
mod outlet;
mod peers;
mod rails;
mod reasons;
mod reports;
mod retransmit;
mod sequence;
mod state;
mod telemetry;
mod timeouts;
#[cfg(test)]
mod vitals;
mod wireup;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use byway_btl::control::{Address, Incarnation, Listen, Reach, Secret};
use byway_btl::{Btl, Link};

pub use self::base::Base;
pub use self::closing::Ended;
use self::closing::Remains;
pub use self::control::Control;
pub use self::credit::{CREDIT_RANGE, cost};
use self::events::EventLog;
use self::identity::Names;
pub use self::inlet::{Arrival, Payload};
pub use self::lane::{Held, Lane, LaneSet};
pub use self::outlet::{Blocked, Outlet};
use self::peers::Peers;
pub use self::peers::Resolver;
pub use self::rails::Rails;
use self::reports::ReportTimer;
#[cfg(test)]
pub use self::retransmit::Bounds;
use self::retransmit::Store;
pub use self::state::Channel;
use self::state::Queued;
use self::telemetry::History;
pub use self::telemetry::start_timing;
#[cfg(test)]
pub use self::vitals::Vitals;
#[cfg(test)]
pub use self::wireup::Choice;
#[cfg(any(test, feature = "testing"))]
pub use self::wireup::Message as ControlMessage;
use crate::op::{OpRef, Ops};
use crate::types::{Error, Event, Peer, RailIndex, Result};
use crate::wire::Body;

/// What an endpoint needs to know besides its BTLs.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// What peers must know to connect.
    pub secret: Secret,
    /// Who it is, if its peers know that in advance. It must never have been used.
    pub incarnation: Option<Incarnation>,
    /// The bytes of eager messages that each peer may have stored here; see [`CREDIT_RANGE`].
    pub credit: u32,
    /// The bytes of unread messages that are kept for guests who have left.
    pub departed_limit: usize,
    /// How long a connection may take to make.
    pub connect_timeout: Duration,
    /// How long a peer's host may be silent: from 4 seconds to a day.
    pub silence_timeout: Duration,
    /// How long a goodbye may take.
    pub close_timeout: Duration,
}

/// Something that could not be dealt with where it was noticed.
enum DeferredEvent {
    /// A link came up, or went down for this reason.
    Link(Peer, RailIndex, Link, Option<byway_btl::Error>),
    /// The epochs of the peer's lanes have moved on.
    Epochs(Peer),
    /// The peer is this endpoint itself, and is to be linked.
    Loopback(Peer),
    /// The channel's wire-up may have something due.
    Resume(Peer),
    /// The channel has failed, and is to be torn down.
    Failed(Peer),
    /// Some links may have stopped draining.
    Drained,
}

/// Every peer that an endpoint knows, and the channels to those that are connected.
pub struct Channels {
    peers: Peers,
    /// The channels that have something to send, and those of them that have had this round's turn.
    ready_peers: VecDeque<Peer>,
    blocked_peers: Vec<Peer>,
    /// The bytes of transfers that this round of turns may still move.
    budget: usize,
    /// A non-blocking send has been made since the last wait or test.
    is_bursting: bool,
    store: Store,
    deferred: VecDeque<DeferredEvent>,
    remains: Vec<Remains>,
    /// When some channel next has a link to try, and when draining links are next asked.
    next_review: Option<Instant>,
    control: Box<dyn Control>,
    log: EventLog,
    reports: ReportTimer,
    history: History,
    names: Names,
    settings: Settings,
    /// The serial number of the latest channel.
    serials: u32,
    /// How many connections have broken, or could not be made.
    losses: u64,
    refuses_calls: bool,
    is_closing: bool,
}

impl Channels {
    pub fn new(control: Box<dyn Control>, settings: Settings) -> Result<Self> {
        if !CREDIT_RANGE.contains(&settings.credit) {
            return Err(Error::Misuse("the credit for a peer can be at most 32 MiB"));
        }
        Ok(Self {
            peers: Peers::new(),
            ready_peers: VecDeque::new(),
            blocked_peers: Vec::new(),
            budget: 0,
            is_bursting: false,
            store: Store::default(),
            deferred: VecDeque::new(),
            remains: Vec::new(),
            next_review: None,
            control,
            log: EventLog::default(),
            reports: ReportTimer::default(),
            history: History::default(),
            names: Names::default(),
            settings,
            serials: 0,
            losses: 0,
            refuses_calls: false,
            is_closing: false,
        })
    }

    pub fn settings(&self) -> Settings {
        self.settings
    }

    pub fn address(&self) -> Address {
        self.control.address()
    }

    pub fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<()> {
        Ok(self.control.listen(listen, reach)?)
    }

    /// Readable when there is work for [`serve_control`](Self::serve_control).
    pub fn control_signal(&self) -> BorrowedFd<'_> {
        self.control.signal()
    }

    #[inline(always)]
    pub fn get(&mut self, peer: Peer) -> Option<&mut Channel> {
        self.peers.channel(peer)
    }

    /// Every peer that has a channel.
    pub fn connected(&self) -> Vec<Peer> {
        self.peers.connected().collect()
    }

    /// How many connections have broken, or could not be made.
    pub fn losses(&self) -> u64 {
        self.losses
    }

    /// Has the peer's channel given a turn.
    pub fn schedule(&mut self, peer: Peer) {
        if let Some(channel) = self.peers.channel(peer) {
            channel.schedule(&mut self.ready_peers);
        }
    }

    /// Queues a header alone. Nothing happens if the peer has no channel.
    pub fn post(&mut self, peer: Peer, body: Body) {
        self.post_with(peer, body, Vec::new());
    }

    /// Queues a header, and a payload that fits one fragment. That must come from the pool, where it goes next.
    pub fn post_with(&mut self, peer: Peer, body: Body, payload: Vec<u8>) {
        self.enqueue(peer, Queued::Control(body, payload));
    }

    /// Queues an operation, which sends its own fragments when its turn comes.
    pub fn post_operation(&mut self, peer: Peer, operation: OpRef) {
        self.enqueue(peer, Queued::Operation(operation));
    }

    fn enqueue(&mut self, peer: Peer, queued: Queued) {
        if let Some(channel) = self.peers.channel(peer) {
            channel.enqueue(queued);
            channel.schedule(&mut self.ready_peers);
        }
    }

    fn defer(&mut self, peer: Peer, event: DeferredEvent) {
        self.deferred.push_back(event);
        // The engine's busy wait looks only at the list of scheduled channels.
        self.schedule(peer);
    }

    #[inline(always)]
    pub fn ready_count(&self) -> usize {
        self.ready_peers.len()
    }

    pub fn has_deferred_events(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Deals with the deferred events, up to the next channel that must be torn down.
    pub fn next_failure<B: Btl>(&mut self, rails: &mut Rails<B>, ops: &mut Ops) -> Option<Peer> {
        while let Some(event) = self.deferred.pop_front() {
            ops.note_activity();
            match event {
                DeferredEvent::Link(peer, rail, link, error) => {
                    self.link_changed(rails, peer, (rail, link), error);
                }
                DeferredEvent::Epochs(peer) => self.heed_epochs(rails, peer),
                DeferredEvent::Loopback(peer) => self.link_to_self(rails, peer),
                DeferredEvent::Resume(peer) => self.resume_wiring(rails, peer),
                DeferredEvent::Failed(peer) => return Some(peer),
                DeferredEvent::Drained => self.release_remains(rails, ops),
            }
        }
        None
    }

    /// Begins a round of turns, whose transfers may move `budget` bytes in all.
    pub fn begin_round(&mut self, budget: usize) {
        self.budget = budget;
    }

    /// The channel whose turn it is. Each has one turn in a round.
    pub fn next_turn(&mut self) -> Option<Peer> {
        self.ready_peers.pop_front()
    }

    /// Ends a channel's turn. One that `is_blocked` gets another in the next round.
    pub fn end_turn(&mut self, peer: Peer, is_blocked: bool) {
        let Some(channel) = self.peers.channel(peer) else { return };
        channel.is_scheduled = is_blocked;
        self.blocked_peers.extend(is_blocked.then_some(peer));
        if channel.meter.has_news && !channel.is_closing() {
            self.reports.start();
        }
        if channel.is_over() {
            self.end(peer, Error::PeerLeft(peer));
        }
    }

    /// The bytes that are left of this round's budget, and how many channels have been blocked.
    pub fn round(&self) -> (usize, usize) {
        (self.budget, self.blocked_peers.len())
    }

    /// Ends a round. The first `served` of the blocked channels go last in the next one.
    pub fn end_round(&mut self, served: usize) {
        self.blocked_peers.rotate_left(served);
        self.ready_peers.extend(self.blocked_peers.drain(..));
    }

    /// Hands over whatever the BTLs hold back for coalescing.
    #[inline(always)]
    pub fn end_burst<B: Btl>(&mut self, rails: &mut Rails<B>) {
        if self.is_bursting {
            self.is_bursting = false;
            crate::unwind::without_unwinding(|| rails.each_linked(|_, btl| btl.push()));
        }
    }

    /// Notes that every rail is being polled, which ends a burst by itself.
    pub fn forget_burst(&mut self) {
        self.is_bursting = false;
    }

    /// The oldest unread event.
    pub fn next_event(&mut self) -> Option<Event> {
        self.log.next()
    }

    pub fn record(&mut self, event: Event) {
        self.log.record(event);
    }

    /// Notes that the user is getting this error, which may be the news of a loss.
    #[cold]
    pub fn reported(&mut self, error: Error) -> Error {
        self.log.reported(error)
    }

    /// Gives back the memory of a peak.
    pub fn shrink(&mut self) {
        for channel in self.peers.channels() {
            channel.queue.shrink_to_fit();
            channel.failover.iter_mut().for_each(|failover| failover.copies.shrink());
        }
    }
}
