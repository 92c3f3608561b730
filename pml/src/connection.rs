//! The state of one connected peer.

use std::collections::VecDeque;
use std::time::Duration;

use byway_btl::control::Incarnation;
use byway_btl::{Link, Token};
use foldhash::HashMap;

use crate::bml::{Epochs, Identity, Lane, RailIndex, Sequence, Store, Terms, Wireup};
use crate::credit::{Allowance, Ledger};
use crate::failover::Failover;
use crate::header::{Body, Prefix};
use crate::matching::Node;
use crate::message::{Assembly, Hold, Race, Rendezvous};
use crate::transfer::TransferId;
use crate::window::Puts;
use crate::{Context, KeyId, Peer, RequestId};

/// The most sends and one-sided operations that may wait for one peer. It also bounds the headers
/// that a flood leaves at the receiver.
pub const MAX_OUTSTANDING: usize = 200_000;

pub enum Phase {
    /// The control channel is being made.
    Dialing,
    Wiring(Box<Wireup>),
    Open,
}

/// How far an orderly end has come; see [`crate::engine::closing`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Farewell {
    None,
    /// We say goodbye once our operations are over.
    Wanted,
    /// We did, and wait for the peer's.
    Said,
    /// The peer did. We answer with our own, unless we have said it.
    Heard,
}

/// Something that must go out on the first lane, in its turn.
pub enum Outgoing {
    /// A send that has not begun.
    Message(RequestId),
    /// The rest of an eager message, from this offset.
    Rest(RequestId, usize),
    /// A receive has matched an announcement, and must choose how the data comes.
    Answer(RequestId, Rendezvous),
    /// Asks the sender for a range, to be put if the receive's buffer is registered for that.
    Clear {
        send: RequestId,
        receive: RequestId,
        offset: usize,
        len: usize,
        base: usize,
        by_put: bool,
    },
    /// Registers the part of a receive at this offset, and asks for it.
    Part(RequestId, usize),
    /// The old values of a peer's accumulate.
    Fetched {
        request: RequestId,
        offset: usize,
        bytes: Vec<u8>,
    },
    /// The key that a peer's request asked for, if it may have it.
    Found(RequestId, Option<KeyId>),
    Control(Body),
}

pub struct Connection {
    /// A message shorter than this may go straight to the first lane. It is 0 while anything must
    /// go first, or copies are kept, so the fast path makes one comparison.
    pub express: usize,
    pub first_rail: RailIndex,
    pub first_link: Link,
    pub sequence: Sequence,
    pub allowance: Allowance,
    pub ledger: Ledger,
    pub peer: Peer,
    pub incarnation: Incarnation,
    pub identity: Option<Identity>,
    /// Tells this connection from the peer's earlier ones, whose messages may still be stored.
    pub epoch: u32,
    pub phase: Phase,
    pub farewell: Farewell,
    /// The sequence number after our goodbye, once that has left.
    pub goodbye_end: Option<u32>,
    /// The peer has closed the control channel, so it has ended the connection or died.
    pub has_hung_up: bool,
    pub lanes: Vec<Lane>,
    /// Which of them is the first that is active.
    pub first: usize,
    /// There is none if losing a lane would be losing the peer.
    pub failover: Option<Box<Failover>>,
    /// The latest that the peer has given.
    pub peer_epochs: Epochs,
    /// The requests that rails are receiving into, in place.
    pub landings: Vec<(RailIndex, RequestId)>,
    /// The lane that took the last piece of a transfer.
    pub last_lane: usize,
    pub backlog: VecDeque<Outgoing>,
    /// The transfers that have something to do. Only the first is worked on.
    pub transfers: VecDeque<TransferId>,
    /// The eager message that is partly here.
    pub assembly: Option<Assembly>,
    /// The send of that message, if it waits to hear that it is whole.
    pub unconfirmed: Option<RequestId>,
    /// The peer's announcements in the unexpected queue.
    pub announced: HashMap<RequestId, Node>,
    /// It starts with the first long message that could come either way.
    pub race: Option<Box<Race>>,
    /// The pending requests that have a sequel.
    pub operations: usize,
    /// The cost of the pending sends that nobody waits for: those dropped, and those injected.
    pub unattended: usize,
    pub hold: Hold,
    pub puts: Puts,
    /// The bytes of old values that the peer owes our accumulates, and that we owe its.
    pub fetching: usize,
    pub owed: usize,
    /// The bytes that its transfers have pinned.
    pub pinned: usize,
    /// It is on the engine's agenda.
    pub is_scheduled: bool,
}

impl Connection {
    pub fn new(peer: Peer, incarnation: Incarnation, epoch: u32, credit: u32) -> Box<Self> {
        Box::new(Self {
            express: 0,
            first_rail: RailIndex(0),
            first_link: Link(0),
            sequence: Sequence::default(),
            allowance: Allowance::default(),
            ledger: Ledger::new(credit),
            peer,
            incarnation,
            identity: None,
            epoch,
            phase: Phase::Dialing,
            farewell: Farewell::None,
            goodbye_end: None,
            has_hung_up: false,
            lanes: Vec::new(),
            first: 0,
            failover: None,
            peer_epochs: Epochs::default(),
            landings: Vec::new(),
            last_lane: 0,
            backlog: VecDeque::new(),
            transfers: VecDeque::new(),
            assembly: None,
            unconfirmed: None,
            announced: HashMap::default(),
            race: None,
            operations: 0,
            unattended: 0,
            hold: Hold::Nothing,
            puts: Puts::default(),
            fetching: 0,
            owed: 0,
            pinned: 0,
            is_scheduled: false,
        })
    }

    /// Ends the wire-up, which has found lanes. The peer grants `credit`.
    pub fn open(&mut self, credit: u32, failover: Option<Terms>, silence: Duration) {
        self.phase = Phase::Open;
        self.allowance.open(credit);
        self.failover = failover.map(|terms| Failover::new(self.sequence.next, terms, silence));
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Names both ends of the lane on one of our rails, which is called `name`.
    pub fn describe_lane(&self, rail: RailIndex, name: &str) -> String {
        let lane = self.lanes.iter().find(|lane| lane.rail == rail);
        match lane.zip(self.identity.as_ref()) {
            Some((lane, peer)) => format!("from {name} to its {}", peer.rail(lane.remote_rail)),
            None => format!("on {name}"),
        }
    }

    /// Whether each end has all that the other sent, and nothing of ours is left in flight.
    pub fn is_over(&self) -> bool {
        self.farewell == Farewell::Heard
            && self.goodbye_end.is_some_and(|end| self.sequence.is_acknowledged(end))
            && self.lanes.iter().all(|lane| lane.in_flight == 0)
    }

    /// Whether something that has left may not have reached the peer.
    pub fn has_unconfirmed(&self) -> bool {
        !self.sequence.are_messages_acknowledged() || !self.puts.are_flushed()
    }

    /// The prefix of the next fragment, but for its kind.
    #[inline(always)]
    pub fn prefix(&self, context: Context) -> Prefix {
        Prefix {
            kind: 0,
            context: context.0,
            reserved: 0,
            released: self.ledger.total(),
            sequence: self.sequence.next,
            acknowledged: self.sequence.expected,
        }
    }

    /// Notes that a fragment with the current prefix has left.
    #[inline(always)]
    pub fn mark_sent(&mut self) {
        self.sequence.mark_sent();
        self.ledger.mark_reported();
    }

    /// Takes in the prefix of the fragment that is due.
    #[inline(always)]
    pub fn mark_received(&mut self, prefix: &Prefix) {
        self.sequence.advance();
        self.sequence.acknowledged = prefix.acknowledged;
        self.allowance.update(prefix.released);
    }

    /// Whether the peer should hear of its credit or our acknowledgement, even if nothing else
    /// is going its way.
    pub fn owes_ack(&self) -> bool {
        self.ledger.is_overdue() || self.sequence.is_overdue()
    }

    /// Whether nothing must go before a message, and one fragment holds it.
    #[inline]
    pub fn is_clear_for(&self, len: usize) -> bool {
        let Some(failover) = &self.failover else { return len < self.express };
        !failover.is_recovering
            && self.backlog.is_empty()
            && self.farewell == Farewell::None
            && len <= self.lanes[self.first].eager_limit
    }

    /// Whether a message can go at once, and leave a copy. It takes its turn instead when an
    /// acknowledgement is to be asked for.
    #[inline]
    pub fn can_keep_at_once(&mut self, len: usize, store: &mut Store) -> bool {
        !self.tidy_copies(store)
            && self.failover.as_ref().is_some_and(|it| it.copies.has_room(store))
            && self.is_clear_for(len)
    }

    /// Frees the copies that the peer has acknowledged, and says whether to ask about the rest.
    #[inline]
    pub fn tidy_copies(&mut self, store: &mut Store) -> bool {
        self.failover.as_mut().is_some_and(|failover| {
            failover.copies.trim(store, self.sequence.acknowledged);
            failover.copies.should_ask(store)
        })
    }

    /// Notes that a lane will report `token`.
    pub fn mark_pending(&mut self, lane: usize, token: Token) {
        self.lanes[lane].in_flight += 1;
        if let Some(failover) = &mut self.failover {
            failover.pending.push_back(token);
        }
    }

    /// Returns the credit of an eager message that a receive has taken.
    #[inline(always)]
    pub fn give_back(&mut self, len: usize, agenda: &mut Vec<Peer>) {
        self.ledger.release(len);
        self.tell_of_credit(agenda);
    }

    /// Schedules the connection if the peer should hear of the credit that has been released.
    #[inline(always)]
    pub fn tell_of_credit(&mut self, agenda: &mut Vec<Peer>) {
        if self.ledger.is_overdue() {
            self.schedule(agenda);
        }
    }

    /// Queues something. The caller sees to it that the connection is dispatched.
    pub fn enqueue(&mut self, outgoing: Outgoing) {
        self.express = 0;
        self.backlog.push_back(outgoing);
    }

    /// Puts the connection on `agenda`, unless it is there.
    pub fn schedule(&mut self, agenda: &mut Vec<Peer>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            agenda.push(self.peer);
        }
    }

    /// Queues a control fragment, and schedules the connection.
    pub fn reply(&mut self, body: Body, agenda: &mut Vec<Peer>) {
        self.enqueue(Outgoing::Control(body));
        self.schedule(agenda);
    }
}
