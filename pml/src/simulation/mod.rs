//! A deterministic simulator: real engines, on a network and a clock that a seed decides.
//!
//! A seed chooses the ranks, their rails, the traffic, every delay and every fault, and the operations
//! that are cancelled, dropped or abandoned at a deadline. A model checks that each operation ends,
//! with the right bytes exactly once, or else with an error for which its caller, a dead peer or the
//! lasting loss of every rail is to blame. No buffer is touched once its caller has it back, and a
//! closed engine keeps nothing.
//!
//! `SIMULATION_SEEDS=17` repeats one seed, and `SIMULATION_SEEDS=0..1000000` runs more.

mod buffer;
mod collectives;
mod gpu;
mod messages;
mod network;
mod operation;
mod pages;
mod rail;
mod run;
mod windows;

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::sync::Once;
use std::time::Instant;

use self::run::Run;
use self::windows::Memories;

thread_local! {
    /// The time, for the engines on this thread.
    pub static NOW: Cell<Option<Instant>> = const { Cell::new(None) };
    static SEED: Cell<Option<u64>> = const { Cell::new(None) };
}

/// How often each thing happened.
#[derive(Debug, Default, PartialEq)]
struct Tally(BTreeMap<Cow<'static, str>, u64>);

impl Tally {
    fn add(&mut self, what: impl Into<Cow<'static, str>>, count: u64) {
        if count > 0 {
            *self.0.entry(what.into()).or_default() += count;
        }
    }

    fn merge(mut self, other: Self) -> Self {
        other.0.into_iter().for_each(|(what, count)| self.add(what, count));
        self
    }
}

/// Every fault, protocol and way of recovering. A run of many seeds must reach each, and all that
/// [`collectives::expected`] lists.
const EXPECTED: &[&str] = &[
    "fault: address did not resolve",
    "fault: busy link",
    "fault: control message lost",
    "fault: cut before the wire-up",
    "fault: cut during a failover",
    "fault: cut during a goodbye",
    "fault: cut during the wire-up",
    "fault: cut one way",
    "fault: cut that is reported",
    "fault: cut that is silent",
    "fault: death",
    "fault: draining link wrote a buffer",
    "fault: landing cut short",
    "fault: link slow to drain",
    "fault: paused rank",
    "fault: probe of another network",
    "fault: put lost after its local completion",
    "fault: refused registration",
    "fault: write arrived after its sender gave up",
    "interrupted: access abandoned",
    "interrupted: access cancelled",
    "interrupted: access dropped",
    "interrupted: access to a paused peer abandoned",
    "interrupted: accumulate cut short",
    "interrupted: attach",
    "interrupted: flush",
    "interrupted: lock",
    "interrupted: message withdrawn from its receive",
    "interrupted: pages aborted",
    "interrupted: pages cut short",
    "interrupted: pages in doubt",
    "interrupted: pages of a paused peer aborted",
    "interrupted: put cut short",
    "interrupted: receive abandoned",
    "interrupted: receive cancelled",
    "interrupted: receive dropped",
    "interrupted: send abandoned",
    "interrupted: send cancelled",
    "interrupted: send cancelled without an answer",
    "interrupted: send dropped",
    "interrupted: send to a paused peer abandoned",
    "protocol: GPU memory by RDMA",
    "protocol: GPU memory staged",
    "protocol: accumulate beyond its credit",
    "protocol: copy by a CPU",
    "protocol: eager",
    "protocol: inline",
    "protocol: pages copied by their owner",
    "protocol: pipelined",
    "protocol: rendezvous by get",
    "protocol: rendezvous by put",
    "protocol: rendezvous for want of credit",
    "protocol: reordered",
    "protocol: unexpected",
    "protocol: window by RDMA",
    "protocol: window in fragments",
    "recovery: atomic in doubt, and applied",
    "recovery: atomic in doubt, and not applied",
    "recovery: copies at their bound",
    "recovery: cut waited out",
    "recovery: duplicate dropped",
    "recovery: failed with a dead peer",
    "recovery: failed with the last rail",
    "recovery: failover",
    "recovery: fragment resent",
    "recovery: rail came back and carried",
    "recovery: rails paused for a GPU",
    "recovery: standby took over",
    "recovery: transfer redone",
    "recovery: waiting with no rail",
    "recovery: woken by a timer",
    "verified: accumulate",
    "verified: atomic",
    "verified: credit",
    "verified: get",
    "verified: lock",
    "verified: message",
    "verified: miswired pair",
    "verified: pages",
    "verified: put",
    "verified: revocation",
];

fn simulate(seeds: impl Iterator<Item = u64>) -> Tally {
    // A panic inside an engine aborts, and what the test harness has captured is then lost.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if let Some(seed) = SEED.get() {
                let _ = writeln!(std::io::stderr(), "SIMULATION_SEEDS={seed} {panic}");
            }
            usual(panic);
        }));
    });
    let memories = Memories::new();
    let run = |seed| {
        SEED.set(Some(seed));
        Run::new(seed, &memories).finish()
    };
    let tally = seeds.map(run).fold(Tally::default(), Tally::merge);
    SEED.set(None);
    tally
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("SIMULATION_SEEDS").ok()?;
    let number = |text: &str| text.trim().parse().expect("SIMULATION_SEEDS is N, or FROM..TO");
    Some(match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    })
}

#[test]
fn ten_thousand_seeds_agree_with_the_model_and_reach_every_fault_and_recovery() {
    let seeds = chosen_seeds().unwrap_or(0..10_000);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let tally = std::thread::scope(|scope| {
        let share = |n| seeds.clone().skip(n).step_by(threads);
        let workers =
            Vec::from_iter((0..threads).map(share).map(|it| scope.spawn(|| simulate(it))));
        workers.into_iter().map(|it| it.join().unwrap()).fold(Tally::default(), Tally::merge)
    });
    tally.0.iter().for_each(|(what, count)| println!("{what:<64}{count:>12}"));
    let expected = EXPECTED.iter().map(|&it| it.into()).chain(collectives::expected());
    let missed = Vec::from_iter(expected.filter(|what: &String| !tally.0.contains_key(&**what)));
    assert!(missed.is_empty() || seeds.count() < 10_000, "these never happened: {missed:?}");
}

#[test]
fn a_seed_repeats_its_run() {
    for seeds in [0..100, 100..200] {
        assert_eq!(simulate(seeds.clone()), simulate(seeds));
    }
}
