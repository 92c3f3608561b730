//! What an allreduce costs each rank of a large job: bytes, steps, connections and memory.

use std::alloc::System;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use crate::cluster::Cluster;
use crate::{KIB, MIB};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const LONG: usize = MIB;
const SHORT: usize = 8;
/// The ranks of each job, and how many of them a host has. The last host has what is left over.
const JOBS: [(usize, usize); 13] = [
    (8, 1),
    (13, 1),
    (64, 1),
    (100, 1),
    (257, 1),
    (1000, 1),
    (1021, 1),
    (1024, 1),
    (8, 4),
    (61, 8),
    (256, 8),
    (1021, 4),
    (1024, 4),
];
/// The most that a long allreduce may send, as a multiple of the least that any can.
const MOST_BYTES: f64 = 1.05;
/// The most heap for a peer, as a multiple of that in the first job. Tables grow by doubling.
const MOST_GROWTH: f64 = 2.0;

fn heap() -> f64 {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as f64 - stats.bytes_deallocated as f64
}

#[derive(Debug)]
struct Costs {
    ranks: usize,
    per_host: usize,
    /// What the busiest card sent for a long allreduce, as a multiple of 2(n-1)/n of its length.
    bytes: f64,
    /// The network steps of a short one.
    steps: u32,
    /// The most peers that any rank is connected to.
    peers: u64,
    /// The heap that a rank needs for each peer that it knows, and then for each that it is connected to.
    heap_for_peer: [f64; 2],
    /// What long calls add to a rank's heap.
    heap_for_long: f64,
    /// The most that any card has pinned.
    pinned: u64,
}

impl Costs {
    fn measure((ranks, per_host): (usize, usize)) -> Result<Self> {
        let mut cluster = Cluster::open(&Vec::from_iter((0..ranks).map(|rank| rank / per_host)))?;
        let at_first = heap();
        cluster.join()?;
        let when_joined = heap();
        // The first call of each length connects the ranks that it needs.
        cluster.allreduce(SHORT)?;
        let (when_connected, links) = (heap(), cluster.connections().iter().sum::<u64>());
        let steps = cluster.steps_of_allreduce(SHORT)?;
        cluster.allreduce(LONG)?;
        let before = cluster.cards();
        cluster.allreduce(LONG)?;
        let after = cluster.cards();
        let sent =
            before.iter().zip(&after).map(|(a, b)| b.bytes_transmitted - a.bytes_transmitted);
        Ok(Self {
            ranks,
            per_host,
            bytes: sent.max().unwrap_or(0) as f64 / (2 * (ranks - 1) * LONG / ranks) as f64,
            steps,
            peers: cluster.connections().into_iter().max().unwrap_or(0),
            heap_for_peer: [
                (when_joined - at_first) / ranks.pow(2) as f64,
                (when_connected - when_joined) / links as f64,
            ],
            heap_for_long: (heap() - when_connected) / ranks as f64,
            pinned: after.iter().map(|it| it.pinned).max().unwrap_or(0),
        })
    }

    fn doublings(&self) -> u32 {
        self.ranks.next_power_of_two().ilog2()
    }

    fn most_steps(&self) -> u32 {
        self.doublings() + 2
    }

    fn most_peers(&self) -> u64 {
        4 * u64::from(self.doublings()) + self.per_host as u64
    }

    fn suits_the_network(&self) -> bool {
        self.bytes <= MOST_BYTES
            && self.steps <= self.most_steps()
            && self.peers <= self.most_peers()
    }
}

/// Prints a row for each job, and says whether all met their targets.
pub fn rows() -> Result<bool> {
    // A rank has six descriptors, and one for each other rank on its host.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    println!(
        "\nAllreduce. Sent is for 1 MiB, over 2(n-1)/n of that: at most {MOST_BYTES}. Steps are for 8 bytes.\n\
         The heap for a known peer, and for a connected one: at most {MOST_GROWTH} times the first row's.\n\
         Ranks  On a host   Sent     Steps     Peers    Known  Connected  Long calls     Pinned"
    );
    let (mut are_met, mut in_first_job) = (true, None);
    for job in JOBS {
        let costs = Costs::measure(job)?;
        let Costs { ranks, per_host, bytes, steps, peers, heap_for_peer, .. } = costs;
        let first = in_first_job.get_or_insert(heap_for_peer);
        let is_met = costs.suits_the_network()
            && heap_for_peer.iter().zip(first).all(|(ours, first)| *ours <= MOST_GROWTH * *first);
        println!(
            "{ranks:>5}{per_host:>11}{bytes:>7.3}{steps:>4} of {:>2}{peers:>4} of {:>2}\
             {:>7.0} B{:>7.1} KiB{:>8.1} MiB{:>7.1} MiB{}",
            costs.most_steps(),
            costs.most_peers(),
            heap_for_peer[0],
            heap_for_peer[1] / KIB as f64,
            costs.heap_for_long / MIB as f64,
            costs.pinned as f64 / MIB as f64,
            if is_met { "" } else { "  MISSED" },
        );
        are_met &= is_met;
    }
    Ok(are_met)
}

#[test]
fn an_allreduce_sends_nearly_the_fewest_bytes_in_nearly_the_fewest_steps() {
    for job @ (ranks, per_host) in [(8, 1), (13, 1), (37, 1), (18, 4)] {
        let costs = Costs::measure(job).unwrap();
        assert!(costs.suits_the_network(), "{costs:?}");
        // No algorithm does better than these, so the counts miss nothing.
        let hosts = ranks.div_ceil(per_host);
        assert!(costs.steps >= hosts.ilog2() && (per_host > 1 || costs.bytes >= 1.0), "{costs:?}");
    }
}
