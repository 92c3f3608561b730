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
mod rig;
mod roce;
mod run;
mod secret;
mod settings;
mod vhost;

use self::rig::*;

/// The words that run one of this binary's ignored tests, which stand in for users' programs.
fn own_program(test: &str) -> Vec<String> {
    let binary = std::env::current_exe().unwrap().display().to_string();
    [&binary, "--ignored", "--exact", test, "--nocapture", "--quiet"].map(String::from).into()
}
