//! The `byway` command. Results go to stdout, and everything else to stderr.
//!
//! It is a library so that the Python package can carry it. That interface may change in any release.

mod bench;
mod check;
mod cpus;
mod info;
mod libmpi;
mod memory;
mod nic;
mod output;
mod quantity;
mod ranks;
mod run;

use std::ffi::OsString;
use std::process::ExitCode;

use byway::StartError;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use crate::output::{Usage, complain, is_broken_pipe, print};

/// Tagged messages and one-sided access over RDMA, shared memory and TCP
#[derive(Parser)]
#[command(name = "byway", version)]
enum Command {
    /// Show the transports, RDMA devices, GPUs and settings, and how to mend what is unusable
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

fn completions(shell: Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "byway", &mut script);
    print(&script)
}

/// Runs the command, which takes the process over. `program` is the words that start another copy of it,
/// if this process's executable does not.
pub fn main(program: Option<Vec<OsString>>, arguments: Vec<OsString>) -> ExitCode {
    // Whoever started us may have ignored it, and then no child could be waited for.
    // SAFETY: this installs no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let command = Command::parse_from(["byway".into()].into_iter().chain(arguments.clone()));
    ranks::note_invocation(program, arguments);
    let outcome = match command {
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
