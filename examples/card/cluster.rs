//! A job of many ranks in one thread. Each has a real engine and a modelled card, and the ranks of a host
//! share memory.

use std::time::Instant;

use anyhow::{Result, ensure};
use byway::{Config, Op, PortOptions, Transports};
use byway_btl::Convertor;
use byway_btl::sm::Sm;
use byway_btl::verbs::Verbs;
use byway_pml::switchboard::{Polled, Switchboard};
use byway_pml::{
    Buffers, Collective, CollectiveKind, Combiner, Group, Loan, Mode, Rank, job_group,
};
use byway_verbs::fake::{Counters, Fabric};

use crate::hosts::{PATIENCE, card};

/// Far more nanoseconds than any request of one step takes.
const STEP: f64 = 1e9;

pub struct Cluster {
    engines: Vec<Polled<Transports>>,
    groups: Vec<Group>,
    switchboard: Switchboard,
    fabric: Fabric,
}

fn card_name(rank: usize) -> String {
    format!("fake{rank}")
}

impl Cluster {
    /// Opens ranks that know nothing of each other yet. `hosts` has the host of each.
    pub fn open(hosts: &[usize]) -> Result<Self> {
        let fabric = Fabric::new((0..hosts.len()).map(|rank| {
            // Addresses repeat, which does no harm, as the fabric finds a queue pair by its number.
            let mut model = card(rank as u8, 0);
            model.info.name = card_name(rank);
            model
        }));
        let (switchboard, config) = (Switchboard::new(hosts, || 0), Config::default());
        let open = |rank| {
            let card = Verbs::open(&fabric, Some(&card_name(rank)), &PortOptions::default())?;
            // SAFETY: an engine gives each of its cards to that card's peer alone.
            let memory = unsafe { Sm::open(config.sm_slots) }?;
            let rails = vec![
                Transports::Own(Box::default()),
                Transports::Sm(memory),
                Transports::Boxed(Box::new(card)),
            ];
            Ok(switchboard.open(rank, rails, config.credit, PATIENCE)?)
        };
        let engines = (0..hosts.len()).map(open).collect::<Result<_>>()?;
        Ok(Self { engines, groups: Vec::new(), switchboard, fabric })
    }

    /// Makes every rank known to every other, as joining a job does. It connects nothing.
    pub fn join(&mut self) -> Result<()> {
        let addresses =
            Vec::from_iter((0..self.engines.len()).map(|it| self.switchboard.address(it)));
        for (rank, engine) in (0..).zip(&mut self.engines) {
            let members = addresses.iter().map(|it| engine.core().add_peer(it)).collect();
            self.groups.push(job_group(members, Rank(rank))?);
        }
        Ok(())
    }

    /// The counters of each rank's card.
    pub fn cards(&self) -> Vec<Counters> {
        (0..self.engines.len()).flat_map(|rank| self.fabric.counters(&card_name(rank))).collect()
    }

    /// How many peers each rank is connected to.
    pub fn connections(&mut self) -> Vec<u64> {
        self.engines.iter_mut().map(|it| it.core().telemetry().connected_peers).collect()
    }

    /// Has all ranks make an allreduce of `len` bytes, and checks every result.
    pub fn allreduce(&mut self, len: usize) -> Result<()> {
        self.allreduce_with(len, || ())
    }

    /// As [`allreduce`](Self::allreduce), and gives the longest chain of requests by cards in which each had
    /// to wait for the last. The cards hold all that is posted until no rank has anything left to do, and
    /// then deliver it in one step.
    pub fn steps_of_allreduce(&mut self, len: usize) -> Result<u32> {
        // A request waits until every clock has passed its post, and no card is on the first clock.
        let (clocks, mut steps) = (self.fabric.start_clocks(&vec![1; self.engines.len()]), 0);
        self.allreduce_with(len, || {
            clocks.spend(1, STEP);
            clocks.spend(0, clocks.now(1) - clocks.now(0));
            steps += 1;
        })?;
        Ok(steps)
    }

    /// It calls `when_stuck` whenever no rank can go on.
    fn allreduce_with(&mut self, len: usize, mut when_stuck: impl FnMut()) -> Result<()> {
        let (ranks, indices) = (self.engines.len() as u64, 1..=(len / size_of::<u64>()) as u64);
        let values = |factor| Vec::from_iter(indices.clone().map(|index| index * factor));
        // It is never freed after an error, as the engines may still be using it.
        let mut data = std::mem::ManuallyDrop::new(Vec::from_iter((1..=ranks).map(values)));
        let mut collective = Collective::new(CollectiveKind::Allreduce);
        collective.combiner = Some(Combiner::of(Op::<u64>::Sum)?);
        let mut calls = Vec::new();
        for (rank, (engine, group)) in self.engines.iter_mut().zip(&self.groups).enumerate() {
            let output = Convertor::contiguous(data[rank].as_mut_ptr().cast(), len);
            let (buffers, terms) = (Buffers { input: None, output }, (Mode::Blocking, Loan::Firm));
            // SAFETY: the data is left alone until every rank has its outcome.
            calls.push(unsafe { engine.core().collective(group, &collective, buffers, terms) }?);
        }
        let deadline = Instant::now() + 5 * PATIENCE;
        self.settle();
        for (rank, id) in calls.into_iter().enumerate() {
            while self.engines[rank].core().take(id).transpose()?.is_none() {
                ensure!(Instant::now() < deadline, "the model has stopped making progress");
                when_stuck();
                self.settle();
            }
        }
        let sums = values(ranks * (ranks + 1) / 2);
        let data = std::mem::ManuallyDrop::into_inner(data);
        ensure!(data.iter().all(|it| *it == sums), "an allreduce of {len} bytes has a wrong sum");
        Ok(())
    }

    /// Polls every rank until nothing has happened at any for two rounds.
    fn settle(&mut self) {
        let mut idle_rounds = 0;
        while idle_rounds < 2 {
            let mut has_moved = false;
            for engine in &mut self.engines {
                let before = engine.core().activity();
                engine.poll();
                has_moved |= engine.core().activity() != before;
            }
            idle_rounds = if has_moved { 0 } else { idle_rounds + 1 };
        }
    }
}
