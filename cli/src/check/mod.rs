//! `byway check`: random traffic of every kind, with every byte verified.
//!
//! All ranks draw the same random numbers, so each knows what the others send without being told.
//! A run does every exercise once, and then random ones until its time is up. It fails on a wrong
//! byte, on a stall, and if a protocol that the exercises are meant to reach never ran.
//!
//! On GPU memory, the exercises are those that it can do, each with every mix of [`Ends`].

mod bug_report;
mod bytes;
mod calls;
mod collectives;
mod layout;
mod messages;
mod orders;
mod pairs;
mod report;
mod round;
mod sharing;
mod supervisor;
#[cfg(test)]
mod tests;
mod windows;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use byway::{Config, Endpoint, Group, Rank, StartError};
use fastrand::Rng;

use self::bytes::Ends;
use self::report::{Report, Tally};
use self::round::Round;
use self::supervisor::{News, supervise};
use self::windows::{atomics, copies, keys, pages, reductions, refusals, synchronisation};
use crate::memory::Memory;
use crate::quantity;
use crate::ranks::{Transports, as_rank};
use crate::run::MAX_RANKS;

type Exercise = (&'static str, fn(&mut Round) -> Result<()>);

const ON_ANY_MEMORY: &[Exercise] = &[
    ("sizes", messages::sizes),
    ("mixed", messages::mixed),
    ("bursts", messages::bursts),
    ("deep-match", messages::deep_match),
    ("flood", messages::flood),
    ("truncation", messages::truncation),
    ("probe", calls::probe),
    ("cancel", calls::cancel),
    ("persistent", calls::persistent),
    ("active", calls::active),
    ("futures", sharing::futures),
    ("collectives", collectives::blocking),
    ("groups", collectives::groups),
    ("same-bits", collectives::same_bits),
    ("put-get", copies::put_get),
    ("strided", copies::strided),
    ("batches", copies::batches),
    ("pages", pages::pages),
    ("keys", keys::keys),
];

const ON_THE_HOST: &[Exercise] = &[
    ("service", sharing::service),
    ("registered", copies::registered),
    ("accumulate", reductions::accumulate),
    ("atomics", atomics::by_lock),
    ("signals", synchronisation::signals),
    ("locks", synchronisation::locks),
    ("fences", synchronisation::fences),
];

const ON_A_GPU: &[Exercise] = &[("refusals", refusals::refusals)];

/// The one exercise that not every job can do.
const NIC_ATOMICS: Exercise = ("nic-atomics", atomics::by_nic);

#[derive(clap::Args)]
pub struct Options {
    /// How many local ranks to start, when not launched in a job
    #[arg(short = 'n', long, value_name = "N", default_value_t = 2, value_parser = 1..=MAX_RANKS)]
    ranks: i64,
    #[command(flatten)]
    transports: Transports,
    /// Where the buffers and windows are. With `gpu`, either end or both are in a GPU's memory
    #[arg(long, value_name = "KIND", default_value = "host", ignore_case = true)]
    memory: Memory,
    /// Repeats the traffic of an earlier run [default: random]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// How long to go on. Every exercise runs at least once
    #[arg(long, value_name = "T", default_value = "3", value_parser = quantity::seconds)]
    seconds: Duration,
    /// Fail if one exercise takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "120", value_parser = quantity::seconds)]
    timeout: Duration,
    /// Instead, time every pair of ranks on every rail, and flag the outliers
    #[arg(long, conflicts_with_all = ["seed", "seconds", "memory"])]
    pairs: bool,
    /// Print the result, with every rail's counters, as JSON
    #[arg(long)]
    json: bool,
    /// Also write a file for a bug report: the hosts, devices, settings, rails and result
    #[arg(long, value_name = "FILE", conflicts_with = "pairs")]
    report: Option<PathBuf>,
}

/// What a rank needs to know besides its job.
struct Plan {
    /// Only rank 0's counts.
    seed: u64,
    duration: Duration,
    timeout: Duration,
    credit: usize,
    memory: Memory,
    /// Opens another endpoint like the rank's own.
    open: Box<dyn Fn() -> Result<Endpoint, StartError> + Send + Sync>,
}

/// Opens an endpoint in the middle of a check, by when a rail that the rank opened may be down.
fn open_on_living_rails(mut config: Config) -> Result<Endpoint, StartError> {
    loop {
        let (opened, count) = (Endpoint::open(&config), config.transports.len());
        if let Err(StartError::Transport { name, .. }) = &opened {
            config.transports.retain(|transport| transport.to_string() != *name);
        }
        if !(1..count).contains(&config.transports.len()) {
            return opened;
        }
    }
}

pub fn main(options: Options) -> Result<ExitCode> {
    let config = options.transports.config()?;
    if options.pairs {
        return pairs::main(&config, options.ranks as u32, options.timeout, options.json);
    }
    let mut for_clients: Config = config.clone();
    for_clients.listen = byway::Listen::Host;
    let plan = Plan {
        seed: options.seed.unwrap_or_else(|| fastrand::u32(..).into()),
        duration: options.seconds,
        timeout: options.timeout,
        credit: config.credit as usize,
        memory: options.memory,
        open: Box::new(move || open_on_living_rails(for_clients.clone())),
    };
    if let Some(path) = &options.report {
        return bug_report::main(&config, &options, plan, path);
    }
    options.memory.require()?;
    as_rank(&config, options.ranks as u32, |job| {
        let (rank, (endpoint, world)) = (job.rank(), job.into_parts());
        conclude(rank, supervise(endpoint, world, plan, || Ok(())), options.json)
    })
}

/// Ends a rank's check. Rank 0 prints the result.
fn conclude(rank: Rank, outcome: Result<Report>, as_json: bool) -> Result<ExitCode> {
    let outcome = outcome.with_context(|| format!("rank {rank}"));
    if rank == Rank(0) {
        report::print(&outcome, as_json)?;
    }
    let report = outcome?;
    Ok(if rank > Rank(0) || report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run(
    slot: &mut Option<Endpoint>,
    world: &Group,
    plan: &Plan,
    news: &Sender<News>,
) -> Result<Report> {
    let (start, endpoint) = (Instant::now(), slot.as_ref().context("no endpoint")?);
    let agree = |value: u64| {
        let mut value = [value];
        endpoint.broadcast(world, Rank(0), &mut value).map(|()| value[0])
    };
    let seed = agree(plan.seed)?;
    let (mut rng, mut tally) = (Rng::with_seed(seed), Tally::default());
    let announce = |name: &str, ends: Ends, index: usize| {
        let task = format!("{name}{} (seed {seed}, round {index})", ends.suffix());
        let _ = news.send(News::Began(task));
    };

    let gpu = plan.memory.choose(endpoint, world)?;
    let mut kinds = [ON_ANY_MEMORY, if gpu.is_some() { ON_A_GPU } else { ON_THE_HOST }].concat();
    if gpu.is_none() && atomics::nics_link_all(endpoint, world)? {
        kinds.push(NIC_ATOMICS);
    }
    let mixes = Ends::mixes(gpu);
    let exercises =
        Vec::from_iter(mixes.iter().flat_map(|&ends| kinds.iter().map(move |&kind| (kind, ends))));
    tally.gpu = gpu.map(|gpu| format!("{} {}", gpu.name(), gpu.pci_address()));

    let mut index = 0;
    while index < exercises.len() || agree((start.elapsed() < plan.duration).into())? == 1 {
        let &((name, exercise), ends) =
            exercises.get(index).unwrap_or(&exercises[rng.usize(..exercises.len())]);
        announce(name, ends, index);
        let mut round = Round::new(endpoint, world, plan, ends, rng.fork());
        exercise(&mut round)?;
        tally.add(name, round.finish()?);
        index += 1;
    }

    // Sharing an endpoint cannot be undone, so it comes last.
    let shared = slot.take().context("no endpoint")?.share();
    for (index, ends) in (index..).zip(mixes) {
        announce("threads", ends, index);
        tally.add("threads", sharing::threads(&shared, world, plan, ends, rng.fork())?);
    }
    let (hold, released) = channel();
    let _ = (news.send(News::Exercised(hold)), released.recv());
    Report::gather(&shared, world, seed, start.elapsed(), tally)
}
