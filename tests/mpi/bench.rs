//! Running MPI programs as a user does, and reading Byway's counters from their output. The tests
//! of the provider and of the MPI library both include this file.

#![allow(dead_code, reason = "each suite uses a part")]

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use tempfile::TempDir;

pub const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");
pub const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// The folder of something that `make test-ecosystem` has installed.
pub fn installed(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("ecosystem").join(name);
    assert!(path.exists(), "run `make test-ecosystem`");
    path
}

/// A folder to work in, and a shell that finds Byway and an MPI's programs.
pub struct Bench {
    pub folder: TempDir,
    /// Where Byway is installed.
    prefix: PathBuf,
    /// Where the MPI is.
    mpi: PathBuf,
    /// What every script starts with.
    setup: &'static str,
}

impl Bench {
    /// A relative `prefix` is within the new folder.
    pub fn new(prefix: impl AsRef<Path>, mpi: impl Into<PathBuf>, setup: &'static str) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { prefix: folder.path().join(prefix), folder, mpi: mpi.into(), setup }
    }

    /// Adds the setup to a script, in which `$BYWAY` is Byway's prefix and `$MPI` the MPI's.
    fn script(&self, script: &str) -> String {
        let Self { folder, prefix, mpi, setup } = self;
        let (folder, prefix, mpi) = (folder.path().display(), prefix.display(), mpi.display());
        format!(
            r#"set -e; cd '{folder}'; BYWAY='{prefix}' MPI='{mpi}'; PATH="$BYWAY/bin:$MPI/bin:$PATH"
            {setup}
            export BYWAY_LOG=warn
            {script}"#
        )
    }

    /// Runs a script that must succeed, with no traffic beyond this host.
    #[track_caller]
    pub fn run(&self, transport: &str, script: &str) -> Output {
        let mut shell = Command::new("timeout");
        shell.args(["--kill-after", "10", "400", "sh", "-c", &self.script(script)]).env_clear();
        shell.env("PATH", "/usr/bin:/bin:/usr/sbin").env("HOME", self.folder.path());
        shell.env("BYWAY_BTL", transport).env("BYWAY_LISTEN", "host");
        Output::of(shell.env("OMPI_MCA_oob_tcp_if_include", "lo"))
    }

    /// Runs a script that must succeed in each of two guests, which share the folder.
    pub fn run_in_guests(&self, network: &str, script: &str) -> Output {
        // Each guest wants a core.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let mut testbed = Command::new(format!("{CHECKOUT}/testbed/run"));
        testbed.args(["--net", network, "--timeout", "400", "--out"]).arg(self.folder.path());
        Output::of(testbed.args(["--", "sh", "-c", &self.script(script)]))
    }
}

/// The stdout and then the stderr of a command that succeeded.
pub struct Output(pub String);

impl Output {
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{}:\n{text}", output.status);
        Self(text)
    }

    /// Each summary whose subject starts so, and that has a count: its process, and the count.
    fn counts(&self, subject: &str, name: &str) -> impl Iterator<Item = (&str, u64)> {
        let (heading, name) = (format!(" summary of {subject}"), format!("{name}="));
        self.0.lines().filter_map(move |line| {
            let (process, counts) = line.split_once(&heading)?;
            Some((process, counts.split(' ').find_map(|it| it.strip_prefix(&name))?.parse().ok()?))
        })
    }

    pub fn total(&self, subject: &str, name: &str) -> u64 {
        self.counts(subject, name).map(|(_, count)| count).sum()
    }

    /// The payload bytes that a rail moved.
    pub fn bytes_on(&self, rail: &str) -> u64 {
        ["fragment_bytes", "put_bytes", "get_bytes"].iter().map(|name| self.total(rail, name)).sum()
    }

    /// Asserts that each rank sent through a rail, and that it moved at least this much.
    #[track_caller]
    pub fn assert_carried(&self, rail: &str, ranks: usize, bytes: u64) {
        let senders: BTreeSet<_> =
            self.counts(rail, "fragments").map(|(process, _)| process).collect();
        assert!(senders.len() == ranks && self.bytes_on(rail) >= bytes, "{}", self.0);
    }

    /// Asserts that NetPIPE checked at least this many sizes, and found each intact.
    #[track_caller]
    pub fn assert_netpipe_passed(&self, sizes: usize) {
        let Self(text) = self;
        let passed = text.matches("Integrity check passed").count();
        assert!(passed >= sizes && !text.contains("failed"), "{text}");
    }

    /// Asserts that each rank ran at least this many of mpi4py's tests, and prints the counts.
    #[track_caller]
    pub fn assert_mpi4py_ran(&self, ranks: usize, tests: usize) {
        let Self(text) = self;
        let counts = text.split("Ran ").skip(1).filter_map(|it| it.split(' ').next()?.parse().ok());
        assert_eq!(counts.filter(|&count: &usize| count >= tests).count(), ranks, "{text}");
        text.lines().filter(|line| line.starts_with(['R', 'O'])).for_each(|it| println!("{it}"));
    }
}
