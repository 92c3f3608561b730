//! Runs the C cases on both libraries, and uses an installation as a user does.

#[path = "../../../../tests/mpi/bench.rs"]
mod bench;
mod compiling;
mod gpus;
mod launching;
mod manual;
mod site;

use std::process::{Command, Stdio};

fn run_cases(abi: &str, transport: &str) {
    let test = std::env::current_exe().unwrap();
    let mut run = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/run"));
    run.arg(test.ancestors().nth(2).unwrap()).arg(abi).env("BYWAY_BTL", transport);
    let output = run.stdin(Stdio::null()).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && stdout.contains("passed"), "{stdout}{stderr}");
}

#[test]
fn the_cases_pass_with_mpichs_interface_on_shared_memory() {
    run_cases("mpich", "sm");
}

#[test]
fn the_cases_pass_with_the_standards_interface_on_tcp() {
    run_cases("standard", "tcp:lo");
}
