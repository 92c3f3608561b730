//! Virtual time: when a card of today would have done what the fabric does at once.
//!
//! Each host has a clock, which its calls advance. A request runs once every clock has passed its
//! post, and its completions stay hidden until their hosts' clocks reach them. So whoever drives the
//! hosts must keep polling the one that is behind. All times are in nanoseconds.
//!
//! The costs are UCX's planning estimates for a ConnectX card on PCIe 5, but for the last three.

use std::collections::VecDeque;
use std::thread::ThreadId;

use foldhash::HashMap;

use super::queue_pair::{Phase, Work};
use super::state::{Id, Node, State};
use crate::Link;
use crate::provider::Action;

const POST: f64 = 75.0;
const DOORBELL: f64 = 40.0;
const COMPLETION: f64 = 20.0;
/// For a card to fetch data that is not inline.
const FETCH: f64 = 350.0;
/// From one host's memory to the other's, over InfiniBand and over RoCE.
const ONE_WAY: (f64, f64) = (600.0, 800.0);
const REGISTRATION: f64 = 16_000.0;
/// These are bytes a nanosecond.
const REGISTRATION_RATE: f64 = 1.0 / 0.06;
const PCIE_RATE: f64 = 56.0;
const READ_RATE: f64 = 38.0;
/// A send that is not inline is taken to be copied into its buffer, again for failover, and out of
/// the peer's buffer.
const COPY_RATE: f64 = 10.0;
const EMPTY_POLL: f64 = 5.0;
/// What a RoCEv2 packet takes on the wire besides its payload: headers, checksums, preamble and gap.
const PACKET_OVERHEAD: u64 = 82;

/// When a queue pair will be done with what it has been given.
#[derive(Default)]
struct Backlog {
    sent: f64,
    read: f64,
    completed: f64,
    /// When its latest reads and atomics complete: as many as it may have in flight, oldest first.
    fetches: VecDeque<f64>,
}

pub(super) struct Timeline {
    /// The host of each device.
    hosts: Vec<usize>,
    pub(super) clocks: Vec<f64>,
    /// The thread that drives the hosts. Any other runs in real time, so its polls find nothing and cost nothing.
    pub(super) driver: ThreadId,
    /// When each device's wire is next free to transmit.
    wires: Vec<f64>,
    backlogs: HashMap<Id, Backlog>,
    /// For the request that is running, its arrival and its completion.
    pub(super) arrival: Stamp,
    pub(super) completion: Stamp,
}

/// When a completion can be polled, and what its host then spends on it.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp {
    pub(super) ready: f64,
    pub(super) cost: f64,
}

impl Timeline {
    pub(super) fn new(hosts: Vec<usize>) -> Self {
        let clocks = vec![0.0; hosts.iter().max().map_or(0, |last| last + 1)];
        let (wires, (backlogs, arrival, completion)) = (vec![0.0; hosts.len()], Default::default());
        let driver = std::thread::current().id();
        Self { hosts, clocks, driver, wires, backlogs, arrival, completion }
    }

    pub(super) fn clock(&mut self, node: usize) -> &mut f64 {
        &mut self.clocks[self.hosts[node]]
    }

    /// Charges for the requests of one doorbell, and gives the time at which it rings.
    pub(super) fn post<'a>(
        &mut self,
        node: usize,
        requests: impl Iterator<Item = &'a Work>,
    ) -> f64 {
        let clock = self.clock(node);
        *clock += DOORBELL + requests.map(|work| POST + 2.0 * copying(work)).sum::<f64>();
        *clock
    }

    pub(super) fn register(&mut self, node: usize, len: usize) {
        *self.clock(node) += REGISTRATION + len as f64 / REGISTRATION_RATE;
    }

    pub(super) fn poll(&mut self, node: usize, costs: f64) {
        *self.clock(node) += costs.max(EMPTY_POLL);
    }

    pub(super) fn is_due(&self, work: &Work) -> bool {
        self.clocks.iter().all(|&clock| clock >= work.posted)
    }

    /// Puts bytes on a device's wire from `start` on, and gives the time at which the last has left.
    fn transmit(&mut self, (index, node): (usize, &Node), start: f64, len: u64) -> f64 {
        let port = &node.model.info.ports[0];
        let (mtu, rate) = (u64::from(port.mtu.bytes()), port.speed.unwrap_or(0) as f64 / 8e9);
        let time = |len: u64| {
            let framed = len + len.div_ceil(mtu).max(1) * PACKET_OVERHEAD;
            (framed as f64 / rate).max(len as f64 / PCIE_RATE)
        };
        let wire = &mut self.wires[index];
        *wire = wire.max(start) + time(len);
        // A card takes turns by the packet, so a lone packet waits for one other at most.
        if len <= mtu { wire.min(start + time(mtu) + time(len)) } else { *wire }
    }
}

fn copying(work: &Work) -> f64 {
    let is_copied = matches!(work.action, Action::Send { .. }) && work.inline == 0;
    if is_copied { work.len as f64 / COPY_RATE } else { 0.0 }
}

impl State {
    /// Makes all that was posted or completed in virtual time lie in the past of any later clocks.
    pub(super) fn stop_clocks(&mut self) {
        self.timeline = None;
        self.qps.iter_mut().flat_map(|(_, qp)| &mut qp.queue).for_each(|work| work.posted = 0.0);
        self.cqs.iter_mut().for_each(|(_, cq)| cq.forget_stamps());
    }

    /// Works out when a request that is about to run arrives, and when it completes.
    pub(super) fn schedule(&mut self, id: Id, work: &Work, peer: Id) {
        let Some(timeline) = &mut self.timeline else { return };
        let [here, there] =
            [id, peer].map(|qp| self.qps[qp].owner.node).map(|index| (index, &self.nodes[index]));
        let is_roce = here.1.model.info.ports[0].link == Link::Ethernet;
        let one_way = if is_roce { ONE_WAY.1 } else { ONE_WAY.0 };
        let mut backlog = timeline.backlogs.remove(&id).unwrap_or_default();

        let is_outward = matches!(work.action, Action::Send { .. } | Action::Write { .. });
        let outward = if is_outward { work.len } else { 0 };
        let start = work.posted + if outward > 0 && work.inline == 0 { FETCH } else { 0.0 };
        backlog.sent = backlog.sent.max(timeline.transmit(here, start, outward));
        // A read past the limit waits for an earlier one to complete, and so does all that follows it.
        if let Phase::Connected(_, route) = &self.qps[id].phase
            && !is_outward
            && backlog.fetches.len() >= route.connection.initiator_reads.into()
        {
            backlog.sent = backlog.sent.max(backlog.fetches.pop_front().unwrap_or(0.0));
        }
        let arrival = backlog.sent + one_way;
        let answered = if is_outward {
            arrival
        } else {
            backlog.read = backlog.read.max(arrival + FETCH) + work.len as f64 / READ_RATE;
            backlog.read.max(timeline.transmit(there, arrival + FETCH, work.len))
        };
        backlog.completed = backlog.completed.max(answered + one_way);
        backlog.fetches.extend((!is_outward).then_some(backlog.completed));

        timeline.arrival = Stamp { ready: arrival, cost: COMPLETION + copying(work) };
        timeline.completion = Stamp { ready: backlog.completed, cost: COMPLETION };
        timeline.backlogs.insert(id, backlog);
    }
}
