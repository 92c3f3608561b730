//! The `byway` command. Results go to stdout, and everything else to stderr.

mod bench;
mod check;
mod info;
mod nic;
mod quantity;
mod ranks;
mod run;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use byway::StartError;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

/// Tagged messages and one-sided access over RDMA, shared memory and TCP
#[derive(Parser)]
#[command(name = "byway", version)]
enum Command {
    /// Show the transports, RDMA devices and settings, and how to mend what is unusable
    Info(info::Options),
    /// Start the ranks of a job on this host
    Run(run::Options),
    /// Measure latency, message rate and bandwidth between two ranks
    Bench(bench::Options),
    /// Validate a fabric: random traffic of every kind, with every byte verified
    Check(check::Options),
    /// Hand a NIC to VFIO and back, or drive it raw
    #[command(subcommand)]
    Nic(nic::Command),
    /// Print the script that completes this command in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: Shell,
    },
}

/// A request that cannot be met as it stands, which gives exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

/// Writes a line to stderr in one piece, since many ranks may do so at once.
fn complain(message: std::fmt::Arguments) {
    byway_process::Stderr::print(format!("byway: {message}\n"));
}

/// Nothing, if stdout has been closed: a reader that leaves early, as `head` does, has seen enough.
fn unless_closed<T>(outcome: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match outcome {
        Err(error) if is_broken_pipe(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::BrokenPipe)
}

/// Ends a command whose whole work is to print something.
fn print(output: &[u8]) -> anyhow::Result<ExitCode> {
    unless_closed(std::io::stdout().write_all(output).map_err(Into::into))?;
    Ok(ExitCode::SUCCESS)
}

fn completions(shell: Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "byway", &mut script);
    print(&script)
}

fn main() -> ExitCode {
    // Whoever started us may have ignored it, and then no child could be waited for.
    // SAFETY: this installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let outcome = match Command::parse() {
        Command::Info(options) => info::main(options),
        Command::Run(options) => run::main(options),
        Command::Bench(options) => bench::main(options),
        Command::Check(options) => check::main(options),
        Command::Nic(command) => nic::main(command),
        Command::Completions { shell } => completions(shell),
    };
    outcome.unwrap_or_else(|error| {
        let is_usage =
            error.is::<Usage>() || matches!(error.downcast_ref(), Some(StartError::Setting { .. }));
        if !is_broken_pipe(&error) {
            complain(format_args!("{error:#}"));
        }
        ExitCode::from(if is_usage { 2 } else { 1 })
    })
}
