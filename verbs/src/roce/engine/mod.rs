//! The protocol, with no I/O: packets and the time go in, and packets and a deadline come out.
//!
//! | Module | Job |
//! |---|---|
//! | `requester`, `responder` | The two halves of a `queue_pair` |
//! | `window`, `timer` | When the requester sends, and when it sends again |
//! | `send_queue`, `queues` | Requests, receives and completions |
//! | `reorder`, `report` | Between two engines, what is kept and said after a loss |
//! | `path`, `host` | IP: addressing, neighbours and ping |
//!
//! Payloads are copied between registered memory and frames, since the ICRC has to read them
//! anyway. So a NIC never holds the user's memory, and registration pins nothing. Once connected,
//! a queue pair allocates nothing until it meets a loss.

mod counters;
mod host;
mod path;
mod queue_pair;
mod queues;
mod reorder;
mod report;
mod requester;
mod responder;
mod send_queue;
mod sequence;
mod time;
mod timer;
mod window;

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::ops::Range;

use byway_driver::Mac;
use foldhash::HashMap;

pub use self::counters::Counters;
use self::host::News;
pub use self::host::{Host, Place, Stack};
pub use self::path::{Outlet, Path};
use self::queue_pair::{Parts, QueuePair};
use self::queues::{Completions, Receives};
pub use self::queues::{CqId, Notice, RqId};
use self::reorder::Spares;
use self::responder::Inbox;
pub use self::responder::MAX_FETCHES;
pub use self::time::Time;
use super::wire::{Flaw, Flow, Packet, SEND_ONLY, SEND_ONLY_IMMEDIATE};
use crate::keys::Keys;
use crate::provider::{ReceiveRequest, Route, SendRequest};
use crate::{PortSettings, PostError, QpNumber, ReceiveCapacity, SendCapacity};

pub const MAX_QUEUE_PAIRS: u32 = 1 << 20;
/// Scatter entries in any request.
pub const MAX_ENTRIES: u32 = 16;
/// The packets that a queue pair sends before the next has its turn.
const TURN: usize = 32;

/// Names a protection domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DomainId(pub u64);

/// What all queue pairs use.
#[derive(Default)]
pub struct Resources {
    pub keys: Keys<DomainId>,
    pub completions: Completions,
    pub receives: Receives,
    spares: Spares,
    pub counters: Counters,
}

/// Where a new queue pair's receives are to be posted.
#[derive(Clone, Copy)]
pub enum ReceiveQueue {
    Own(ReceiveCapacity),
    Shared(RqId, DomainId),
}

/// The packets in a message of `len` bytes. An MTU is a power of two.
fn packets(len: u32, mtu: u32) -> u32 {
    (len.saturating_sub(1) >> mtu.trailing_zeros()) + 1
}

/// The queue pairs that need attention, so that idle ones cost nothing.
struct Scheduler {
    /// Those that may have a packet to send, in turn.
    ready: VecDeque<QpNumber>,
    /// Those that may have a deadline.
    timed: Vec<QpNumber>,
    /// No later than the earliest of those.
    deadline: Time,
}

impl Scheduler {
    #[inline]
    fn make_ready(&mut self, qp: &mut QueuePair) {
        if !std::mem::replace(&mut qp.is_ready, true) {
            self.ready.push_back(qp.parts.inbox.qp);
        }
        self.note_deadline(qp);
    }

    #[inline]
    fn note_deadline(&mut self, qp: &mut QueuePair) {
        self.deadline = self.deadline.min(qp.deadline());
        if qp.deadline() != Time::NEVER && !std::mem::replace(&mut qp.is_timed, true) {
            self.timed.push(qp.parts.inbox.qp);
        }
    }
}

pub struct Engine {
    pub host: Host,
    pub shared: Resources,
    qps: HashMap<QpNumber, Box<QueuePair>>,
    scheduler: Scheduler,
    /// What it may number its queue pairs.
    numbers: Range<u32>,
    random: fastrand::Rng,
}

impl Engine {
    pub fn new(host: Host, numbers: Range<u32>, seed: u64) -> Self {
        let scheduler =
            Scheduler { ready: VecDeque::new(), timed: Vec::new(), deadline: Time::NEVER };
        let (shared, qps) = Default::default();
        Self { host, shared, qps, scheduler, numbers, random: fastrand::Rng::with_seed(seed) }
    }

    /// The most queue pairs, which leaves half of their numbers free to draw from.
    pub fn max_queue_pairs(&self) -> u32 {
        MAX_QUEUE_PAIRS.min(self.numbers.len() as u32 / 2)
    }

    /// Takes a frame, whatever it holds.
    #[inline]
    pub fn receive(&mut self, now: Time, frame: &[u8]) {
        let (counters, udp_port) = (&mut self.shared.counters, self.host.place().udp_port);
        match Flow::open(frame) {
            Ok((vlan, flow, datagram))
                if flow.destination_port() == udp_port && self.host.is_on(vlan) =>
            {
                self.receive_datagram(now, &flow, datagram);
            }
            Ok(_) => counters.foreign += 1,
            Err(Flaw::Malformed) => counters.malformed += 1,
            Err(Flaw::OtherProtocol) => match self.host.receive(frame) {
                News::Nothing => {}
                News::Foreign => counters.foreign += 1,
                News::Neighbour(ip, mac) => self.learn(ip, mac),
            },
        }
    }

    /// Takes a datagram that has come to its UDP port, whatever it holds.
    #[inline]
    pub fn receive_datagram(&mut self, now: Time, flow: &Flow, datagram: &[u8]) {
        // Each arm is compiled apart, so that a short message's has nothing for other opcodes.
        match datagram.first() {
            Some(&SEND_ONLY) => {
                self.receive_packet(now, Packet::parse_as(SEND_ONLY, flow, datagram))
            }
            Some(&SEND_ONLY_IMMEDIATE) => {
                self.receive_packet(now, Packet::parse_as(SEND_ONLY_IMMEDIATE, flow, datagram));
            }
            _ => self.receive_packet(now, Packet::parse(flow, datagram)),
        }
    }

    #[inline(always)]
    fn receive_packet(&mut self, now: Time, packet: Option<Packet<'_>>) {
        let counters = &mut self.shared.counters;
        let Some(packet) = packet else { return counters.malformed += 1 };
        let Some(qp) = self.qps.get_mut(&packet.header.destination) else {
            return counters.foreign += 1;
        };
        match qp.path().filter(|path| path.carried(&packet)) {
            None => counters.foreign += 1,
            Some(path) if !path.verifies(&packet, &self.host) => counters.corrupt += 1,
            Some(_) => {
                counters.packets_received += 1;
                qp.receive(now, &packet, &mut self.host, &mut self.shared);
                self.scheduler.make_ready(qp);
            }
        }
    }

    /// Takes the answer to one of the [host's questions](Host::questions).
    pub fn learn(&mut self, next_hop: IpAddr, mac: Mac) {
        for qp in self.qps.values_mut() {
            if qp.learn(next_hop, mac) {
                self.scheduler.make_ready(qp);
            }
        }
    }

    /// When [`expire`](Self::expire) is next due.
    pub fn deadline(&self) -> Time {
        self.scheduler.deadline
    }

    /// Acts on the deadlines that have passed. Give it the frames that have arrived first.
    pub fn expire(&mut self, now: Time) {
        let mut timed = std::mem::take(&mut self.scheduler.timed);
        self.scheduler.deadline = Time::NEVER;
        timed.retain(|number| {
            let qp = find(&mut self.qps, *number);
            if qp.deadline() <= now {
                qp.expire(now, &mut self.host, &mut self.shared);
                self.scheduler.make_ready(qp);
            }
            self.scheduler.note_deadline(qp);
            qp.is_timed = qp.deadline() != Time::NEVER;
            qp.is_timed
        });
        self.scheduler.timed = timed;
    }

    /// Whether it or its [host](Host::transmit) may have something to send.
    pub fn has_output(&self) -> bool {
        !self.scheduler.ready.is_empty() || self.host.has_output()
    }

    /// Gives packets until it has no more, or the outlet is full.
    #[inline]
    pub fn transmit(&mut self, now: Time, outlet: &mut impl Outlet) {
        while let quota @ 1.. = outlet.room().min(TURN)
            && let Some(number) = self.scheduler.ready.pop_front()
        {
            let qp = find(&mut self.qps, number);
            let sent = qp.transmit(now, quota, &mut self.host, &mut self.shared, outlet);
            self.shared.counters.packets_sent += sent as u64;
            qp.is_ready = false;
            if sent == quota {
                self.scheduler.make_ready(qp)
            } else {
                self.scheduler.note_deadline(qp)
            }
        }
    }

    /// Its number is random, so that a packet for an earlier queue pair finds none.
    pub fn create_qp(
        &mut self,
        domain: DomainId,
        send: SendCapacity,
        [send_cq, cq]: [CqId; 2],
        receives: ReceiveQueue,
    ) -> io::Result<QpNumber> {
        if self.qps.len() == self.max_queue_pairs() as usize {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let mut numbers =
            std::iter::repeat_with(|| QpNumber(self.random.u32(self.numbers.clone())));
        let qp = numbers.find(|qp| !self.qps.contains_key(qp)).expect("the numbers never end");
        let (rq, rq_domain) = match receives {
            ReceiveQueue::Own(capacity) => (self.shared.receives.create(capacity), domain),
            ReceiveQueue::Shared(rq, domain) => (rq, domain),
        };
        let (inbox, shares_receives) =
            (Inbox { qp, rq, rq_domain, cq }, matches!(receives, ReceiveQueue::Shared(..)));
        let parts = Parts { domain, send, send_cq, inbox, shares_receives };
        self.qps.insert(qp, Box::new(QueuePair::new(parts)));
        self.scheduler.ready.reserve(self.qps.len());
        self.scheduler.timed.reserve(self.qps.len());
        Ok(qp)
    }

    /// Gives the UDP port that it sent from, if it was connected.
    pub fn destroy_qp(&mut self, number: QpNumber) -> Option<u16> {
        self.scheduler.ready.retain(|&ready| ready != number);
        self.scheduler.timed.retain(|&timed| timed != number);
        self.qps.remove(&number)?.destroy(&mut self.shared)
    }

    pub fn connect(
        &mut self,
        number: QpNumber,
        source_port: u16,
        port: &PortSettings,
        route: &Route,
    ) -> io::Result<()> {
        let qp = self.qps.get_mut(&number).filter(|qp| qp.is_new());
        let qp = qp.ok_or(io::ErrorKind::InvalidInput)?;
        let path = Path::new(&self.host, source_port, port, route);
        qp.connect(path.ok_or(io::ErrorKind::NetworkUnreachable)?, port, route);
        // Its first turn asks for the next hop.
        self.scheduler.make_ready(qp);
        Ok(())
    }

    pub fn abort(&mut self, number: QpNumber) {
        find(&mut self.qps, number).abort(&mut self.shared);
    }

    #[inline]
    pub fn post_send(
        &mut self,
        now: Time,
        number: QpNumber,
        requests: &[SendRequest],
    ) -> Result<(), PostError> {
        let qp = find(&mut self.qps, number);
        let outcome = qp.post(now, requests, &mut self.shared);
        self.scheduler.make_ready(qp);
        outcome
    }

    pub fn post_receive(
        &mut self,
        number: QpNumber,
        requests: &[ReceiveRequest],
    ) -> Result<(), PostError> {
        let qp = find(&mut self.qps, number);
        let outcome = self.shared.receives.post(qp.parts.inbox.rq, requests);
        qp.flush_receives(&mut self.shared);
        outcome
    }
}

fn find(qps: &mut HashMap<QpNumber, Box<QueuePair>>, number: QpNumber) -> &mut QueuePair {
    qps.get_mut(&number).expect("handles and the scheduler name only live queue pairs")
}
