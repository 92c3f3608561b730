//! Two engines on a bad network. `ROCE_SEED=n` runs one schedule.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use fastrand::Rng;

use super::rig::*;
use super::schedule::Schedule;
use crate::roce::engine::{Place, Time};
use crate::roce::wire::Envelope;
use crate::{Mtu, Opcode};

const SCHEDULES: u64 = 10_000;
const WORST_CHANCE: f64 = 0.2;

/// Frames on their way to one node, by when they arrive.
type Pipe = BinaryHeap<Reverse<(Time, u64, Vec<u8>)>>;

struct Network {
    random: Rng,
    /// Of loss, duplication, reordering, corruption and a congestion mark.
    chances: [f64; 5],
    latency: Duration,
    pipes: [Pipe; 2],
    frames: u64,
}

impl Network {
    fn new(mut random: Rng) -> Self {
        let chances = [(); 5].map(|()| WORST_CHANCE * [0.0, random.f64(), 1.0][random.usize(..3)]);
        let latency = Duration::from_micros(1 << random.u8(..11));
        Self { random, chances, latency, pipes: Default::default(), frames: 0 }
    }

    fn send(&mut self, now: Time, to: usize, mut frame: Vec<u8>) {
        let [is_lost, is_doubled, is_late, is_damaged, is_marked] =
            self.chances.map(|chance| self.random.f64() < chance);
        if is_marked && is_roce(&frame) {
            Envelope::mark(&mut frame);
        }
        if is_doubled {
            self.queue(now, to, frame.clone(), true);
        }
        if is_damaged {
            let bit = self.random.usize(..8 * frame.len());
            frame[bit / 8] ^= 1 << (bit % 8);
        }
        if !is_lost {
            self.queue(now, to, frame, is_late);
        }
    }

    fn queue(&mut self, now: Time, to: usize, frame: Vec<u8>, is_late: bool) {
        let delay =
            if is_late { Duration::from_nanos(1 << self.random.u8(..25)) } else { Duration::ZERO };
        self.frames += 1;
        self.pipes[to].push(Reverse((now + self.latency + delay, self.frames, frame)));
    }

    fn next_arrival(&self, to: usize) -> Time {
        self.pipes[to].peek().map_or(Time::NEVER, |Reverse((at, ..))| *at)
    }
}

/// Runs a schedule each way until all is quiet, and gives both engines' counters.
fn run(seed: u64) -> Vec<(&'static str, u64)> {
    let mut random = Rng::with_seed(seed);
    let (mut network, mut memory) = (Network::new(random.fork()), 0);
    let mtu = Mtu::ALL[random.usize(..8) % 5].bytes();
    let mut schedules = [(); 2].map(|()| Schedule::new(&mut random, mtu as usize, &mut memory));
    let (place, vlan) = ([place, place_on_ipv6][random.usize(..2)], random.bool().then_some(5));
    let mut nodes = [1, 2].map(|n| Node::on(OWN, Place { vlan, ..place(n) }, memory));
    // Most connections cross the wrap of the 24-bit numbers.
    let firsts = [(); 2].map(|()| (1 << 24) - random.u32(1..40));
    let peer = [Peer::Card, Peer::Engine][random.usize(..2)];
    let qps = join(nodes.each_mut(), peer, mtu, [1, 2, 16][random.usize(..3)], firsts);

    // When each node's thread is back from its own work, and when it next posts.
    let (mut now, mut back, mut posts) = (Time::ZERO, [Time::ZERO; 2], [Time::ZERO; 2]);
    loop {
        let due = [0, 1].map(|n| {
            let engine = &nodes[n].engine;
            let output = if engine.has_output() { now } else { engine.deadline() };
            output.min(network.next_arrival(n)).min(posts[n]).max(back[n])
        });
        let (n, other) = if due[0] <= due[1] { (0, 1) } else { (1, 0) };
        if due[n] == Time::NEVER {
            break;
        }
        now = now.max(due[n]);
        assert!(now < Time::ZERO + Duration::from_secs(600), "it never ends");
        let [near, far] = nodes.get_disjoint_mut([n, other]).unwrap();
        let [outgoing, incoming] = schedules.get_disjoint_mut([n, other]).unwrap();

        while network.next_arrival(n) <= now {
            let Reverse((.., frame)) = network.pipes[n].pop().unwrap();
            if near.hears(&frame) {
                near.engine.receive(now, &frame);
            }
        }
        if posts[n] <= now {
            (0..random.u8(..6)).for_each(|_| outgoing.post(now, qps[n], near, far));
            (0..random.u8(..8)).for_each(|_| incoming.offer(qps[n], near));
            let pause = Duration::from_micros(1 << random.u8(..13));
            let has_more = outgoing.has_more_to_post() || incoming.has_more_to_post();
            posts[n] = if has_more { now + pause } else { Time::NEVER };
        }
        for frame in near.transmit(now, random.usize(1..32)) {
            network.send(now, other, frame);
        }
        while let Some(completion) = near.completion() {
            assert!(completion.succeeded(), "{}", completion.status());
            match completion.opcode() {
                Opcode::Receive | Opcode::ReceiveWrite => incoming.receive(completion, near),
                _ => outgoing.complete(completion, near, far),
            }
        }
        back[n] = now + Duration::from_micros(if random.u8(..50) == 0 { 5000 } else { 1 });
    }
    let ([a, b], [from_a, from_b]) = (nodes.each_mut(), schedules);
    from_a.finish(a, b);
    from_b.finish(b, a);
    nodes.iter().flat_map(|node| node.engine.shared.counters.named()).collect()
}

#[test]
fn everything_arrives_once_and_in_order_whatever_the_network_does() {
    let run = |seed| {
        std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("ROCE_SEED={seed}"))
    };
    if let Ok(seed) = std::env::var("ROCE_SEED") {
        return println!("{:?}", run(seed.trim().parse().expect("ROCE_SEED is a number")));
    }
    let mut totals = BTreeMap::<_, u64>::new();
    for (name, count) in (0..SCHEDULES).flat_map(run) {
        *totals.entry(name).or_default() += count;
    }
    println!("{totals:#?}");
    // Only a peer that breaks the rules is refused.
    assert_eq!(totals.remove("refused_requests"), Some(0));
    assert!(totals.values().all(|&count| count > 100), "a path has hardly run");
}
