//! The protocol under every order of starts, deliveries and faults that a seed can pick.

use std::collections::VecDeque;

use fastrand::Rng;

use super::protocol::{Agreement, Word};
use crate::types::Peer;

const SEEDS: u64 = 5000;

#[derive(Clone, Copy)]
enum Fault {
    Death,
    /// Two members lose each other.
    Cut,
    /// One member gives another up before it starts, and the other is not told.
    Snub,
}

#[derive(Default)]
struct Link {
    words: VecDeque<Word>,
    is_cut: bool,
    is_snubbed: bool,
}

struct World {
    rng: Rng,
    /// The dead have none.
    members: Vec<Option<Agreement>>,
    has_started: Vec<bool>,
    /// By sender, and then by receiver.
    links: Vec<Vec<Link>>,
}

fn peer(rank: usize) -> Peer {
    Peer::new(rank as u32, 0)
}

impl World {
    /// Runs until nothing more can happen, and gives each survivor's decision.
    fn run(seed: u64, size: usize, faults: &[Fault]) -> Vec<(u32, Vec<u32>)> {
        let join = |rank| Some(Agreement::new((0..size).map(peer).collect(), rank));
        let mut world = Self {
            rng: Rng::with_seed(seed),
            members: (0..size).map(join).collect(),
            has_started: vec![false; size],
            links: (0..size).map(|_| (0..size).map(|_| Link::default()).collect()).collect(),
        };
        for &fault in faults {
            for _ in 0..world.rng.usize(..4 * size * size) {
                let (from, to) = world.pick();
                world.step(from, to);
            }
            world.strike(fault);
        }
        let mut pairs = Vec::from_iter((0..size * size).map(|it| (it / size, it % size)));
        loop {
            world.rng.shuffle(&mut pairs);
            if pairs.iter().filter(|&&(from, to)| world.step(from, to)).count() == 0 {
                break;
            }
        }
        let survivors =
            (0..).zip(&world.members).filter_map(|(rank, it)| Some((rank, it.as_ref()?)));
        let decision = |(rank, it): (u32, &Agreement)| {
            (rank, it.decision().unwrap_or_else(|| panic!("seed {seed}: {rank} waits")).to_vec())
        };
        survivors.map(decision).collect()
    }

    fn pick(&mut self) -> (usize, usize) {
        (self.rng.usize(..self.members.len()), self.rng.usize(..self.members.len()))
    }

    fn strike(&mut self, fault: Fault) {
        // Coordinators are hit most often.
        let (one, other) = self.pick();
        match fault {
            Fault::Death => {
                self.members[one.min(other)] = None;
                (0..self.members.len()).for_each(|rank| self.cut(one.min(other), rank));
            }
            Fault::Cut => self.cut(one, other),
            Fault::Snub => self.links[one][other].is_snubbed |= !self.has_started[other],
        }
    }

    fn cut(&mut self, one: usize, other: usize) {
        for (from, to) in [(one, other), (other, one)] {
            let link = &mut self.links[from][to];
            link.words.truncate(self.rng.usize(..=link.words.len()));
            link.is_cut = true;
        }
    }

    /// Lets `to` start, or take what comes next from `from`. It says whether anything happened.
    fn step(&mut self, from: usize, to: usize) -> bool {
        let Some(member) = &mut self.members[to] else { return false };
        let watched = Vec::from_iter(member.watched().map(|(rank, _)| rank));
        if !std::mem::replace(&mut self.has_started[to], true) {
            let snubbed = watched.iter().filter(|&&rank| self.links[rank][to].is_snubbed);
            snubbed.for_each(|&rank| member.lose(rank));
        } else if let Some(word) = self.links[from][to].words.pop_front() {
            member.hear(peer(from), word);
        } else if self.links[from][to].is_cut && watched.contains(&from) {
            member.lose(from);
        } else {
            return false;
        }
        for (receiver, word) in member.advance() {
            let link = &mut self.links[to][receiver.index().0 as usize];
            link.words.extend((!link.is_cut).then_some(word));
        }
        true
    }
}

#[test]
fn all_survivors_decide_alike_and_are_kept_whoever_dies_and_whenever() {
    for seed in 0..SEEDS {
        let (size, deaths) = (1 + seed as usize % 7, seed as usize % 5);
        let decisions = World::run(seed, size, &vec![Fault::Death; deaths]);
        for (rank, left_out) in &decisions {
            assert!(*left_out == decisions[0].1 && !left_out.contains(rank), "seed {seed}");
        }
    }
}

#[test]
fn one_cut_costs_one_member_at_most_and_all_know_which() {
    let mut costly = 0;
    for seed in 0..SEEDS {
        let decisions = World::run(seed, 3 + seed as usize % 5, &[Fault::Cut]);
        let left_out = &decisions[0].1;
        assert!(left_out.len() <= 1 && decisions.iter().all(|it| it.1 == *left_out), "seed {seed}");
        costly += left_out.len();
    }
    assert!(costly > 0);
}

#[test]
fn no_mix_of_faults_leaves_a_member_waiting() {
    for seed in 0..4 * SEEDS {
        let mut rng = Rng::with_seed(!seed);
        let pick = |_| [Fault::Death, Fault::Cut, Fault::Snub][rng.usize(..3)];
        let faults = Vec::from_iter((0..seed % 6).map(pick));
        assert!(!World::run(seed, 6 + seed as usize % 2, &faults).is_empty());
    }
}
