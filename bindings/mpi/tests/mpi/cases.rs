//! Running the C cases.

use std::process::{Command, Stdio};

/// `source` leads from the package that is being tested to the one that has the cases.
pub fn run(source: &str, abi: &str, transport: &str) {
    let test = std::env::current_exe().unwrap();
    let mut run = Command::new(format!("{}/{source}/tests/run", env!("CARGO_MANIFEST_DIR")));
    run.arg(test.ancestors().nth(2).unwrap()).arg(abi).env("BYWAY_BTL", transport);
    let output = run.stdin(Stdio::null()).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && stdout.contains("passed"), "{stdout}{stderr}");
}
