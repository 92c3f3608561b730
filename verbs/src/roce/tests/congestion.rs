//! Senders that share one switch port, whose queue is shallow.

use std::collections::VecDeque;
use std::time::Duration;

use super::rig::{Node, Peer, join};
use crate::roce::engine::{Counters, Time};
use crate::roce::wire::Envelope;
use crate::{Operation, Payload, SendFlags};

const MTU: usize = 1024;
const MESSAGE: usize = 64 << 10;
/// The time for a full frame at 10 Gb/s, in which every link moves at most one.
const SLOT: Duration = Duration::from_nanos(885);
const SLOTS: u32 = 60_000;

#[derive(Clone, Copy, Debug)]
struct Bottleneck {
    peer: Peer,
    senders: u8,
    /// Whether the receiver reads the data, or the senders write it.
    is_read: bool,
    /// The frames that the queue holds, and the number past which it marks them.
    depth: usize,
    marks_above: usize,
    /// The slots that a frame takes to get to the receiver, or back.
    latency: u32,
    /// The chance that any frame is lost, in either direction.
    loss: f64,
}

const LONE: Bottleneck = Bottleneck {
    peer: Peer::Engine,
    senders: 1,
    is_read: false,
    depth: 8,
    marks_above: usize::MAX,
    latency: 25,
    loss: 0.0,
};

struct Outcome {
    /// Each sender's finished messages, as a share of what the link could have carried.
    shares: Vec<f64>,
    counters: Vec<Counters>,
}

impl Bottleneck {
    fn run(&self) -> Outcome {
        let mut sink = Node::new(100, MESSAGE);
        let mut senders = Vec::from_iter((1..=self.senders).map(|n| {
            let mut node = Node::new(n, MESSAGE);
            let qps = join([&mut node, &mut sink], self.peer, MTU as u32, 16, [0, 0]);
            (node, qps, 0_usize)
        }));
        let (mut queue, mut forth, mut back) = (VecDeque::new(), VecDeque::new(), VecDeque::new());
        let mut random = fastrand::Rng::with_seed(self.depth as u64);
        for slot in 0..SLOTS {
            let now = Time::ZERO + SLOT * slot;
            while let Some((_, frame)) =
                back.pop_front_if(|(at, _): &mut (u32, Vec<u8>)| *at <= slot)
            {
                let arrives = random.f64() >= self.loss;
                let hearers = senders.iter_mut().filter(|(node, ..)| arrives && node.hears(&frame));
                hearers.for_each(|(node, ..)| node.engine.receive(now, &frame));
            }
            random.shuffle(&mut senders);
            let read = sink.completion();
            for (node, [qp, sink_qp], finished) in &mut senders {
                // A full send queue refuses it.
                let _ = if self.is_read {
                    let read = Operation::Read { into: &[sink.sge(0, MESSAGE)], from: node.at(0) };
                    sink.post(now, *sink_qp, 0, SendFlags::SIGNALLED, read)
                } else {
                    let data = Payload::Registered(&[node.sge(0, MESSAGE)]);
                    let write = Operation::Write { data, to: sink.at(0), immediate: None };
                    node.post(now, *qp, 0, SendFlags::SIGNALLED, write)
                };
                if let Some(done) = node.completion().or(read.filter(|read| read.qp() == *sink_qp))
                {
                    assert!(done.succeeded());
                    *finished += 1;
                }
                for mut frame in node.transmit(now, 1) {
                    if queue.len() > self.marks_above && frame.len() > MTU {
                        Envelope::mark(&mut frame);
                    }
                    queue.extend((queue.len() < self.depth).then_some(frame));
                }
            }
            forth.extend(queue.pop_front().map(|frame| (slot + self.latency, frame)));
            if let Some((_, frame)) = forth.pop_front_if(|(at, _)| *at <= slot)
                && random.f64() >= self.loss
            {
                sink.engine.receive(now, &frame);
            }
            back.extend(
                sink.transmit(now, 1).into_iter().map(|frame| (slot + self.latency, frame)),
            );
        }
        let share = |finished| (finished * MESSAGE / MTU) as f64 / f64::from(SLOTS);
        Outcome {
            shares: senders.iter().map(|&(.., finished)| share(finished)).collect(),
            counters: senders
                .iter()
                .map(|(node, ..)| node)
                .chain([&sink])
                .map(|node| node.engine.shared.counters)
                .collect(),
        }
    }
}

impl Outcome {
    /// As a share of the link's bit rate, of which headers and gaps take 7%.
    fn goodput(&self) -> f64 {
        self.shares.iter().sum::<f64>() * MTU as f64 / (MTU + 82) as f64
    }

    fn total(&self, count: impl Fn(&Counters) -> u64) -> u64 {
        self.counters.iter().map(count).sum()
    }
}

/// Writes and reads, with each kind of peer.
fn ways() -> impl Iterator<Item = Bottleneck> {
    let with = |peer| [false, true].map(|is_read| Bottleneck { peer, is_read, ..LONE });
    [Peer::Card, Peer::Engine].into_iter().flat_map(with)
}

#[test]
fn eight_senders_into_a_shallow_queue_keep_over_70_percent_of_the_link() {
    let paths = [(8, 3), (16, 6), (32, 6), (16, 25), (64, 25)];
    for (way, (depth, latency)) in ways().flat_map(|way| paths.map(|path| (way, path))) {
        let outcome = Bottleneck { senders: 8, depth, latency, ..way }.run();
        let (goodput, shares) = (outcome.goodput(), &outcome.shares);
        let Bottleneck { peer, is_read, .. } = way;
        println!(
            "{peer:?}, read {is_read}, depth {depth}, latency {latency}: {goodput:.3} {shares:.2?}"
        );
        assert!(outcome.total(|it| it.retransmissions) > 0 && goodput > 0.7);
        assert!(shares.iter().all(|&share| share > 0.01), "a sender starves");
    }
}

#[test]
fn marks_slow_the_senders_before_the_queue_overflows() {
    let [unmarked, marked] = [64, 16].map(|marks_above| {
        Bottleneck { senders: 8, depth: 64, marks_above, latency: 6, ..LONE }.run()
    });
    println!("{:.3} without marks, {:.3} with", unmarked.goodput(), marked.goodput());
    assert!(marked.total(|it| it.congestion_notices) > 0 && marked.goodput() > 0.88);
    assert!(marked.total(|it| it.retransmissions) * 10 < unmarked.total(|it| it.retransmissions));
}

#[test]
fn a_lone_sender_fills_a_short_or_a_long_link_and_repeats_nothing() {
    // The longer holds 600 frames, which is 0.5 ms.
    for (way, (latency, least)) in
        ways().flat_map(|way| [(25, 0.92), (300, 0.8)].map(|it| (way, it)))
    {
        let outcome = Bottleneck { latency, ..way }.run();
        println!(
            "{:?}, read {}, latency {latency}: {:.3}",
            way.peer,
            way.is_read,
            outcome.goodput()
        );
        assert!(outcome.goodput() > least && outcome.total(|it| it.retransmissions) == 0);
    }
}

#[test]
fn between_engines_a_random_loss_costs_little_more_than_its_own_packet() {
    for is_read in [false, true] {
        let outcome = Bottleneck { is_read, loss: 0.01, ..LONE }.run();
        let repeated = outcome.total(|it| it.retransmissions);
        println!("read {is_read}, 1% lost: {:.3}, {repeated} sent again", outcome.goodput());
        assert!(outcome.goodput() > 0.85 && (400..900).contains(&repeated));
    }
}
