//! The state of the channel to one peer.

use std::collections::VecDeque;

use byway_btl::control::Incarnation;
use byway_btl::{Link, Token};

use super::credit::{Allowance, Ledger};
use super::failover::Failover;
use super::identity::Identity;
use super::lane::{InFlight, Standing};
use super::meter::Meter;
use super::reasons::Reasons;
use super::retransmit::Store;
use super::sequence::Sequence;
use super::wireup::Wireup;
use super::{Held, Lane};
use crate::op::OpRef;
use crate::types::{Error, OpId, Peer, RailIndex, Violation};
use crate::wire::{Body, Epochs, Prefix};

pub(super) enum Phase {
    /// The peer's address is being fetched.
    Resolving,
    /// The control channel is being made.
    Dialing,
    Wiring(Box<Wireup>),
    Open,
}

/// How far an orderly end has come; see [`super::closing`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CloseState {
    Open,
    /// We say goodbye once our operations are over.
    Wanted,
    /// We have said goodbye, and wait for the peer to.
    Said,
    /// The peer has said goodbye. We answer, unless we have said ours.
    Heard,
}

/// Something that must go out on the first lane, in its turn.
pub(super) enum Queued {
    Control(Body, Vec<u8>),
    Operation(OpRef),
}

/// The channel to one peer. Only this layer sees its fields.
pub struct Channel {
    /// A message shorter than this may go straight to the first lane. It is 0 while anything must
    /// go first, or copies are kept, so the fast path makes one comparison.
    pub(super) express: usize,
    pub(super) first_rail: RailIndex,
    pub(super) first_link: Link,
    pub(super) sequence: Sequence,
    pub(super) allowance: Allowance,
    pub(super) ledger: Ledger,
    pub(super) meter: Meter,
    pub(super) peer: Peer,
    pub(super) incarnation: Incarnation,
    pub(super) is_to_self: bool,
    pub(super) identity: Option<Identity>,
    pub(super) serial: u32,
    pub(super) phase: Phase,
    /// Why it is about to be torn down.
    pub(super) failure: Option<Error>,
    /// That is nothing that either end chose.
    pub(super) has_broken: bool,
    pub(super) close_state: CloseState,
    /// A message that is not in the queue yet must go before any other.
    pub(super) is_held_back: bool,
    /// The sequence number after our goodbye, once that has left.
    pub(super) goodbye_end: Option<u32>,
    /// The peer has closed the control channel, so it has ended the connection or died.
    pub(super) has_hung_up: bool,
    /// The user knows that the peer is as good as lost, and need not hear what it has not acknowledged.
    pub(super) is_excused: bool,
    pub(super) lanes: Vec<Lane>,
    pub(super) reasons: Reasons,
    /// The index of the first active lane.
    pub(super) first: usize,
    pub(super) in_flight: InFlight,
    /// There is none if losing a lane would be losing the peer.
    pub(super) failover: Option<Box<Failover>>,
    /// The latest that the peer has given.
    pub(super) peer_epochs: Epochs,
    pub(super) queue: VecDeque<Queued>,
    /// The bytes of the payloads in the queue.
    pub(super) queued_bytes: usize,
    pub(super) operations: usize,
    /// It is among the peers that are ready.
    pub(super) is_scheduled: bool,
}

impl Channel {
    pub(super) fn new(peer: Peer, incarnation: Incarnation, serial: u32, credit: u32) -> Box<Self> {
        Box::new(Self {
            express: 0,
            first_rail: RailIndex(0),
            first_link: Link(0),
            sequence: Sequence::default(),
            allowance: Allowance::default(),
            ledger: Ledger::new(credit),
            meter: Meter::default(),
            peer,
            incarnation,
            is_to_self: false,
            identity: None,
            serial,
            phase: Phase::Dialing,
            failure: None,
            has_broken: false,
            close_state: CloseState::Open,
            is_held_back: false,
            goodbye_end: None,
            has_hung_up: false,
            is_excused: false,
            lanes: Vec::new(),
            reasons: Reasons::default(),
            first: 0,
            in_flight: InFlight::default(),
            failover: None,
            peer_epochs: Epochs::default(),
            queue: VecDeque::new(),
            queued_bytes: 0,
            operations: 0,
            is_scheduled: false,
        })
    }

    #[inline(always)]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// Tells this channel from the peer's earlier ones, whose messages may still be stored.
    pub fn serial(&self) -> u32 {
        self.serial
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open) && self.failure.is_none()
    }

    /// Whether the peer has yet to answer our call.
    pub(super) fn is_calling(&self) -> bool {
        matches!(self.phase, Phase::Resolving | Phase::Dialing)
    }

    /// Whether either end has begun to say goodbye.
    pub fn is_closing(&self) -> bool {
        self.close_state != CloseState::Open
    }

    /// Whether the peer has said goodbye, after which only the answer to that is sent.
    pub fn has_heard_goodbye(&self) -> bool {
        self.close_state == CloseState::Heard
    }

    /// How many operations count against its limit.
    pub fn operations(&self) -> usize {
        self.operations
    }

    /// Every lane, whatever its standing. A lane keeps its index for the life of the channel.
    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    /// The lane that carries eager traffic. The channel must be open.
    pub fn first_lane(&self) -> &Lane {
        &self.lanes[self.first]
    }

    /// Whether its peer is the endpoint itself.
    pub fn is_to_self(&self) -> bool {
        self.is_to_self
    }

    /// Whether its lanes are a network's. The channel must be open.
    pub fn is_network(&self) -> bool {
        self.first_lane().is_network()
    }

    /// Stops using a lane's RDMA for a GPU's memory or else for the host's, as that has failed, until the lane
    /// has a new link.
    pub fn give_up_rdma(&mut self, lane: usize, is_on_gpu: bool) {
        match is_on_gpu {
            true => self.lanes[lane].gpu_rdma = None,
            false => self.lanes[lane].rdma = None,
        }
    }

    /// Keeps sends off the fast path, or lets them on it again after the channel's next turn.
    pub fn hold_back(&mut self, is_held_back: bool) {
        self.is_held_back = is_held_back;
        self.close_express();
    }

    /// How many operations a lane's BTL has yet to complete.
    pub fn depth(&self, lane: usize) -> usize {
        self.in_flight.on(lane)
    }

    /// Whether the loss of a lane would be survived, so that its RDMA may have to be redone.
    pub fn has_failover(&self) -> bool {
        self.failover.is_some()
    }

    /// Whether the peer has acknowledged every eager message.
    pub fn are_messages_acknowledged(&self) -> bool {
        self.sequence.are_messages_acknowledged()
    }

    /// Whether it is due a turn, having something to send.
    pub fn is_scheduled(&self) -> bool {
        self.is_scheduled
    }

    /// A mark that moves whenever a fragment arrives or a BTL completes something.
    pub fn pulse(&self) -> (u32, usize) {
        (self.sequence.expected(), self.in_flight.len())
    }

    /// Keeps the peer's fragments off the fast path, or lets them on it again.
    pub fn screen(&mut self, is_screened: bool) {
        self.sequence.screen(is_screened);
    }

    /// Whether the credit that we hold covers an eager message of `len` bytes.
    pub fn has_credit_for(&self, len: usize) -> bool {
        self.allowance.covers(len)
    }

    /// Counts one of the peer's messages against its credit, since no receive was waiting for it.
    pub fn store(&mut self, len: usize) -> Result<(), Violation> {
        self.ledger.store(len)
    }

    /// Undoes [`store`](Self::store).
    pub fn unstore(&mut self, len: usize) {
        self.ledger.unstore(len);
    }

    /// Takes an operation out of the queue. It must not have sent anything yet.
    pub fn unqueue(&mut self, id: OpId) -> Option<OpRef> {
        let is_it = |queued: &Queued| matches!(queued, Queued::Operation(it) if it.id() == id);
        match self.queue.remove(self.queue.iter().rposition(is_it)?)? {
            Queued::Operation(operation) => Some(operation),
            Queued::Control(..) => None,
        }
    }

    /// Whether nothing must go before a message, and one fragment holds it.
    #[inline]
    pub fn is_clear_for(&self, len: usize) -> bool {
        let Some(failover) = &self.failover else { return len < self.express };
        self.failure.is_none()
            && !failover.is_recovering
            && self.queue.is_empty()
            && self.close_state == CloseState::Open
            && !self.is_held_back
            && len <= self.lanes[self.first].eager_limit
    }

    /// Names both ends of the lane on one of our rails, which is called `name`.
    pub(super) fn describe_lane(&self, rail: RailIndex, name: &str) -> String {
        let lane = self.lanes.iter().find(|lane| lane.rail == rail);
        match lane.zip(self.identity.as_ref()) {
            Some((lane, peer)) => format!("from {name} to its {}", peer.rail(lane.remote_rail)),
            None => format!("on {name}"),
        }
    }

    /// The index of the lane that has a link, unless it is lost.
    pub(super) fn lane_of(&self, link: (RailIndex, Link)) -> Option<usize> {
        self.lanes.iter().position(|it| (it.rail, it.link) == link && it.standing != Standing::Lost)
    }

    /// Whether each end has all that the other sent, and nothing of ours is left in flight.
    pub(super) fn is_over(&self) -> bool {
        self.close_state == CloseState::Heard
            && self.goodbye_end.is_some_and(|end| self.sequence.is_acknowledged(end))
            && self.in_flight.len() == 0
    }

    /// The prefix of the next fragment, but for its kind and context.
    #[inline(always)]
    pub(super) fn prefix(&self) -> Prefix {
        Prefix {
            kind_and_context: 0,
            released: self.ledger.total(),
            sequence: self.sequence.next,
            acknowledged: self.sequence.expected(),
        }
    }

    /// Notes that a fragment with the current prefix has left.
    #[inline(always)]
    pub(super) fn mark_sent(&mut self) {
        self.sequence.mark_sent();
        self.ledger.mark_reported();
    }

    /// Takes in the prefix of the fragment that is due, which was counted when it arrived.
    pub(super) fn mark_received(&mut self, prefix: &Prefix) {
        self.meter.explained_fragments += 1;
        self.take_prefix(prefix);
    }

    #[inline(always)]
    fn take_prefix(&mut self, prefix: &Prefix) {
        self.sequence.advance();
        self.sequence.acknowledged = prefix.acknowledged;
        self.allowance.update(prefix.released);
    }

    /// Whether a fragment is due, and may be matched with no further look at it.
    #[inline(always)]
    pub fn is_simply_next(&self, prefix: &Prefix) -> bool {
        self.sequence.is_simply_next(prefix.sequence)
    }

    /// Takes in a whole message that [was next](Self::is_simply_next), and that a receive took.
    #[inline(always)]
    pub fn accept(&mut self, prefix: &Prefix, len: usize) {
        self.take_prefix(prefix);
        self.ledger.release(len);
    }

    /// Whether the peer should hear of its credit or our acknowledgement, even if nothing else
    /// is going its way.
    pub(super) fn owes_ack(&self) -> bool {
        self.ledger.is_overdue() || self.sequence.is_overdue()
    }

    /// Frees the copies that the peer has acknowledged, and says whether to ask about the rest.
    #[inline(always)]
    pub(super) fn tidy_copies(&mut self, store: &mut Store) -> bool {
        let Some(failover) = &mut self.failover else { return false };
        failover.copies.trim(store, self.sequence.acknowledged);
        failover.copies.should_ask(store)
    }

    /// The token for the next operation that a lane's BTL is given.
    pub fn token(&self, lane: usize) -> Token {
        self.in_flight.token(lane)
    }

    /// Keeps something until a lane's BTL has completed the operation with the latest token.
    pub fn hold(&mut self, lane: usize, held: Held) {
        self.in_flight.push(lane, held);
    }

    pub(super) fn enqueue(&mut self, queued: Queued) {
        if let Queued::Control(_, payload) = &queued {
            self.queued_bytes += payload.len();
        }
        self.close_express();
        self.queue.push_back(queued);
    }

    /// Keeps sends off the fast path, as something must go before them.
    pub(super) fn close_express(&mut self) {
        self.express = 0;
        self.failover.iter_mut().for_each(|failover| failover.copies.close_express());
    }

    #[inline]
    pub(super) fn schedule(&mut self, ready_peers: &mut VecDeque<Peer>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            ready_peers.push_back(self.peer);
        }
    }
}
