//! `byway run`: starts local ranks, serves them PMI-1, and leaves no process behind.
//!
//! The ranks stay in our process group, so that the terminal treats the job as one program. We
//! adopt their orphans instead, which also catches a daemon that has left the group.

#[cfg(test)]
mod fuzz;
mod pmi;
mod process;

use std::collections::HashMap;
use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};
use rustix::thread::CpuSet;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use self::process::Family;
use crate::libmpi::Libraries;
use crate::output::complain;

pub const MAX_RANKS: i64 = 4096;
/// Lets the others report a rank's failure in their own words.
const DEFAULT_GRACE: Duration = Duration::from_secs(2);
/// Between asking a rank to end, and ending it.
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = 1..=MAX_RANKS)]
    ranks: i64,
    /// How long the other ranks may go on after one has failed [default: 2]
    #[arg(long, value_name = "SECONDS", value_parser = crate::quantity::seconds)]
    grace: Option<Duration>,
    /// Run a program that was built for MPICH, or for the standard ABI, on Byway's MPI library
    #[arg(long)]
    mpi: bool,
    /// Let every rank of an MPI program use every CPU, in place of an equal share
    #[arg(long, requires = "mpi")]
    unbound: bool,
    /// The program and its arguments. Rank 0 gets the standard input
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(options: Options) -> Result<ExitCode> {
    let launch = Launch::new(options.ranks as u32, options.command);
    let libraries = options.mpi.then(Libraries::find).transpose()?;
    let variables = libraries.iter().flat_map(Libraries::variables).collect();
    let cpus = match options.mpi && !options.unbound {
        true => crate::cpus::shares(options.ranks as usize).context("cannot list the CPUs")?,
        false => Vec::new(),
    };
    Launch { grace: options.grace.unwrap_or(launch.grace), variables, cpus, ..launch }.run()
}

/// A job to start.
pub struct Launch {
    size: u32,
    command: Vec<OsString>,
    /// What the ranks get beside our own environment.
    variables: Vec<(&'static str, OsString)>,
    /// Each rank's, unless they may use any.
    cpus: Vec<CpuSet>,
    grace: Duration,
}

impl Launch {
    pub fn new(size: u32, command: Vec<OsString>) -> Self {
        Self { size, command, variables: Vec::new(), cpus: Vec::new(), grace: DEFAULT_GRACE }
    }

    /// Runs the job to its end. It succeeds if every rank does.
    pub fn run(self) -> Result<ExitCode> {
        let (sender, events) = channel();
        catch_signals(sender.clone()).context("cannot catch signals")?;
        let family = Family::found()?;
        let server = pmi::Server::new(self.size, move |rank, status| {
            _ = sender.send(Event::Abort { rank, status })
        });
        let mut ranks = HashMap::new();
        for rank in 0..self.size {
            let socket = server
                .serve(rank)
                .context("cannot serve another rank; see `ulimit -n` and `ulimit -u`")?;
            let seat = (rank, self.size, self.cpus.get(rank as usize).copied());
            ranks.insert(family.start(&self.command, &self.variables, seat, socket)?, rank);
        }
        Ok(self.supervise(&family, &events, ranks, &server).into())
    }

    /// Waits for the ranks, and gives the job's exit status. Dropping the family kills the rest.
    fn supervise(
        &self,
        family: &Family,
        events: &Receiver<Event>,
        mut ranks: HashMap<Pid, u32>,
        server: &pmi::Server,
    ) -> u8 {
        let mut stage = Stage::Running;
        while !ranks.is_empty() {
            let patience = match stage {
                Stage::Running => Duration::MAX,
                Stage::Failed(since) => self.grace.saturating_sub(since.elapsed()),
                Stage::Ending(since) => LAST_WORDS.saturating_sub(since.elapsed()),
            };
            match (events.recv_timeout(patience), stage) {
                (Ok(Event::Signal(SIGCHLD)), _) => {}
                (Ok(Event::Abort { rank, status }), Stage::Running) => {
                    return abort(family, &ranks, rank, status);
                }
                (Ok(Event::Abort { .. }), _) => break,
                (cause, Stage::Running | Stage::Failed(_)) => {
                    if let Ok(Event::Signal(signal)) = cause
                        && let Some(name) = signal_name(signal)
                    {
                        complain(format_args!("ending the job on {name}"));
                    }
                    ranks.keys().for_each(|&pid| family.signal(pid, Signal::TERM));
                    stage = Stage::Ending(Instant::now());
                }
                _ => break,
            }
            while let Some((pid, failure)) = family.reap() {
                let Some(rank) = ranks.remove(&pid) else { continue };
                server.mourn(rank);
                if let (Some(failure), Stage::Running) = (failure, stage) {
                    complain(format_args!("rank {rank} {failure}"));
                    stage = Stage::Failed(Instant::now());
                }
            }
        }
        if matches!(stage, Stage::Running) { 0 } else { 1 }
    }
}

/// Kills the ranks because one has asked, and gives the job's exit status.
fn abort(family: &Family, ranks: &HashMap<Pid, u32>, asker: u32, status: u8) -> u8 {
    // Stopped first, no rank can report another's death.
    for signal in [Signal::STOP, Signal::KILL] {
        ranks.keys().for_each(|&pid| family.signal(pid, signal));
    }
    // A rank may hear of a death sooner than we do, and then that is the cause.
    let mut others = ranks.iter().filter(|(_, rank)| **rank != asker);
    if let Some((rank, failure)) =
        others.find_map(|(&pid, rank)| Some((rank, family.failure_before_kill(pid)?)))
    {
        complain(format_args!("rank {rank} {failure}"));
        return 1;
    }
    complain(format_args!("rank {asker} aborted the job with status {status}"));
    status
}

enum Event {
    Signal(i32),
    /// A rank has asked to end the job.
    Abort {
        rank: u32,
        status: u8,
    },
}

#[derive(Clone, Copy)]
enum Stage {
    Running,
    /// A rank failed at this time.
    Failed(Instant),
    /// The ranks were asked to end at this time.
    Ending(Instant),
}

/// Whether whoever started us, such as `nohup`, wants a signal to have no effect.
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a `sigaction`, and with no new action the call only reads the present one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn catch_signals(events: Sender<Event>) -> std::io::Result<()> {
    let fatal = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|&it| !is_ignored(it));
    let caught = Vec::from_iter(fatal.chain([SIGCHLD]));
    let mut signals = Signals::new(&caught)?;
    // Only this thread's mask changes, so the ranks inherit the one that we were given.
    byway_process::spawn("signals", move || {
        byway_process::unblock(caught);
        signals.forever().try_for_each(|it| events.send(Event::Signal(it)))
    })?;
    Ok(())
}
