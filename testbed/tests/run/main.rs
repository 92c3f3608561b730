//! `testbed/run` as its users see it. Boots are slow, so one test often checks several things.

mod command;
mod failure;
mod network;
mod scheduling;
mod usage;

use std::process::Command;

const RUN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/run");

/// `testbed/run` with `options`, which are split at spaces.
fn testbed(options: &str) -> Command {
    let mut command = Command::new(RUN);
    command.args(options.split_whitespace());
    command
}

/// Runs `command`, checks its exit status, and returns its stdout and stderr.
#[track_caller]
fn expect(status: i32, command: &mut Command) -> (String, String) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{stdout:.2000}\n{stderr}");
    (stdout, stderr)
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
