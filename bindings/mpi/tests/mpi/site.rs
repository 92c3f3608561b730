//! An installation of the command and the libraries, and a shell that uses it.

use crate::bench::{Bench, CHECKOUT};

/// It installs as `make install` does, and then moves the prefix. `fails STATUS COMMAND` expects a failure.
const PRELUDE: &str = r#"
    unset BYWAY_LOG
    exec 2>errors && trap '[ $? = 0 ] || cat errors' EXIT
    "$CRATE/install" "$BUILT/deps" first/lib/byway/mpi
    mkdir first/bin && cp "$BUILT/byway" first/bin && mv first "$BYWAY"
    MPI=$BYWAY/lib/byway/mpi JOB=$CRATE/tests/programs/job.c
    byway() { "$BYWAY/bin/byway" "$@"; }
    fails() { status=$1 && shift && if "$@" 2>&1; then false; else [ $? = "$status" ]; fi; }
"#;

/// Runs a script, which must succeed, with Byway in a folder of this name. It gives the standard output.
#[track_caller]
pub fn run_with_prefix(name: &str, script: &str) -> String {
    let test = std::env::current_exe().unwrap();
    let built = test.ancestors().nth(2).unwrap().display();
    let script = format!("CRATE='{CHECKOUT}/bindings/mpi' BUILT='{built}' {PRELUDE} {script}");
    Bench::new(name, "/usr", "").run("sm", &script).0
}

#[track_caller]
pub fn run(script: &str) -> String {
    run_with_prefix("byway", script)
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?} are not all in:\n{text}");
}

/// What so many jobs of `job.c` print on two ranks.
pub fn rings(jobs: usize) -> String {
    "Byway: 1 heard 0\n".repeat(jobs)
}
