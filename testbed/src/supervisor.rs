//! Follows the guests from boot to the end of their commands, and gives the verdict on the run.
//!
//! A kernel fault outranks everything, even commands that all succeeded. Next comes the first
//! command to fail, since it is the likely cause of whatever went wrong after it.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use crossbeam_channel::Receiver;

use crate::console::Console;
use crate::guest::{Event, Guest};
use crate::options::Options;
use crate::topology::Node;

/// Generous, since emulated guests on a busy host boot many times slower than on an idle one.
const BOOT_LIMIT: Duration = Duration::from_secs(300);
/// How long a faulting kernel gets to finish its call trace.
const TRACE_TIME: Duration = Duration::from_secs(2);

/// A command that exited with a status other than 0.
#[derive(Clone, Copy)]
pub struct Failure {
    pub node: Node,
    pub status: u8,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the command on {} exited with status {}", self.node, self.status)
    }
}

/// Runs the commands and stops the guests. Returns the first command that failed, if any did.
pub fn supervise(
    guests: Vec<Guest>,
    events: &Receiver<(Node, Event)>,
    options: &Options,
) -> Result<Option<Failure>> {
    let nodes = guests.iter().map(|guest| Progress::new(guest.node)).collect();
    let mut supervisor = Supervisor { events, options, nodes, failure: None };
    let outcome = supervisor.boot().and_then(|()| {
        if options.idle_cpus {
            guests.iter().try_for_each(Guest::idle_cpus)?;
        }
        guests.iter().for_each(Guest::release);
        supervisor.run()
    });

    // A fault may be in a console's stream still, behind the exit status that ended the run.
    drop(guests);
    for (node, event) in events {
        if let Event::Console(line) = event {
            supervisor.nodes[node.index()].console.push(line);
        }
    }
    for Progress { node, console, .. } in &supervisor.nodes {
        if let Some(fault) = console.fault() {
            bail!("{node}'s {fault}\n{console}");
        }
    }
    supervisor.failure.map_or(outcome.map(|()| None), |failure| Ok(Some(failure)))
}

struct Progress {
    node: Node,
    console: Console,
    ready: bool,
    exited: bool,
    /// How many of stdout and stderr have more to come.
    open_streams: u8,
}

impl Progress {
    fn new(node: Node) -> Self {
        Self { node, console: Console::default(), ready: false, exited: false, open_streams: 2 }
    }

    fn is_done(&self) -> bool {
        self.exited && self.open_streams == 0
    }
}

struct Supervisor<'a> {
    events: &'a Receiver<(Node, Event)>,
    options: &'a Options,
    nodes: Vec<Progress>,
    failure: Option<Failure>,
}

impl Supervisor<'_> {
    fn boot(&mut self) -> Result<()> {
        self.watch(BOOT_LIMIT, |progress| progress.ready)?;
        if let Some(Progress { node, console, .. }) = self.nodes.iter().find(|node| !node.ready) {
            bail!(
                "{node} did not boot in {BOOT_LIMIT:?}; try fewer nodes or an idle host. {console}"
            );
        }
        Ok(())
    }

    fn run(&mut self) -> Result<()> {
        let limit = self.options.timeout;
        self.watch(limit, Progress::is_done)?;
        let late = self.nodes.iter().filter(|progress| !progress.is_done());
        let late: Vec<_> = late.map(|progress| progress.node.to_string()).collect();
        if !late.is_empty() {
            bail!(
                "time limit of {limit:?} reached on {}; raise it with --timeout",
                late.join(", ")
            );
        }
        Ok(())
    }

    /// Takes events until every node has `arrived` or time is up. Trouble shortens the time.
    fn watch(&mut self, limit: Duration, arrived: fn(&Progress) -> bool) -> Result<()> {
        let mut deadline = Instant::now() + limit;
        while !self.nodes.iter().all(arrived) && Instant::now() < deadline {
            let Ok((node, event)) = self.events.recv_deadline(deadline) else { break };
            if let Some(remaining) = self.handle(node, event)? {
                deadline = deadline.min(Instant::now() + remaining);
            }
        }
        Ok(())
    }

    /// Returns how much longer the run may last, if the event puts a bound on that.
    fn handle(&mut self, node: Node, event: Event) -> Result<Option<Duration>> {
        let progress = &mut self.nodes[node.index()];
        match event {
            Event::Ready => progress.ready = true,
            Event::Drained => progress.open_streams -= 1,
            Event::Exited(status) => {
                progress.exited = true;
                if status != 0 {
                    self.failure.get_or_insert(Failure { node, status });
                    return Ok(Some(self.options.grace));
                }
            }
            Event::Console(line) => {
                progress.console.push(line);
                return Ok(progress.console.fault().and(Some(TRACE_TIME)));
            }
            Event::Unwritable(error) => {
                return Err(error).with_context(|| format!("cannot pass on {node}'s output"));
            }
            Event::Stopped if progress.ready => {
                bail!("{node} stopped in the middle of the run. {}", progress.console)
            }
            Event::Stopped => bail!("{node} could not boot. {}", progress.console),
        }
        Ok(None)
    }
}
