//! An installation of the command and the libraries, and a shell that uses it.

use std::process::{Command, Stdio};

pub const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// It installs as `make install` does, and then moves the prefix. `fails STATUS COMMAND` expects a failure.
const PRELUDE: &str = r#"
    "$CRATE/install" "$BUILT/deps" first/lib/byway/mpi
    mkdir first/bin && cp "$BUILT/byway" first/bin && mv first "$PREFIX"
    MPI=$PREFIX/lib/byway/mpi JOB=$CRATE/tests/programs/job.c
    byway() { "$PREFIX/bin/byway" "$@"; }
    fails() { status=$1 && shift && if "$@" 2>&1; then false; else [ $? = "$status" ]; fi; }
"#;

/// Runs a script, which must succeed, with Byway in a folder of this name. It gives what was printed.
#[track_caller]
pub fn run_with_prefix(name: &str, script: &str) -> String {
    let test = std::env::current_exe().unwrap();
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut shell = Command::new("timeout");
    shell.args(["--kill-after", "10", "300", "sh", "-ec", &[PRELUDE, script].concat()]);
    shell.current_dir(&folder).stdin(Stdio::null()).env_clear().env("PATH", "/usr/bin:/bin");
    shell.env("CRATE", CRATE).env("BUILT", test.ancestors().nth(2).unwrap());
    let output = shell.env("PREFIX", folder.path().join(name)).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{script}: {}\n{stdout}{stderr}", output.status);
    stdout.into()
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
