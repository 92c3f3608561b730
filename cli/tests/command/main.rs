//! The `byway` command and the examples, run as a user runs them.

mod bench;
mod cards;
mod check;
mod completions;
mod deaths;
mod examples;
mod guests;
mod info;
mod inherited;
mod job;
mod networks;
mod nic;
mod report;
mod roce;
mod run;
mod secret;
mod settings;

use std::ffi::OsStr;
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

const BYWAY: &str = env!("CARGO_BIN_EXE_byway");

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn of(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    fn expect(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{:.4000}\n{}", self.stdout, self.stderr);
        self
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

/// A program with a time limit, and with no settings but these.
fn command(program: impl AsRef<OsStr>, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after", "10", "180"]).arg(program);
    command.env_clear().env("PATH", "/usr/bin:/bin").envs(variables.iter().copied());
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Starts `byway` with `arguments`, which are split at spaces.
fn start(arguments: &str, variables: &[(&str, &str)]) -> Child {
    command(BYWAY, variables).args(arguments.split_whitespace()).spawn().unwrap()
}

fn finish(child: Child) -> Outcome {
    Outcome::of(child.wait_with_output().unwrap())
}

fn byway(arguments: &str, variables: &[(&str, &str)]) -> Outcome {
    finish(start(arguments, variables))
}

fn run(command: &mut Command) -> Outcome {
    Outcome::of(command.output().unwrap())
}

/// The words that run one of this binary's ignored tests, which stand in for users' programs.
fn own_program(test: &str) -> Vec<String> {
    let binary = std::env::current_exe().unwrap().display().to_string();
    [&binary, "--ignored", "--exact", test, "--nocapture", "--quiet"].map(String::from).into()
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}
