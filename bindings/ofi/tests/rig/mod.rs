//! Running programs on the provider as a user does, and reading Byway's counters from their output.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

pub const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");

/// Every case of the C program in `api/`.
pub fn api_cases() -> Vec<String> {
    let sources = api_sources().into_iter().map(|path| std::fs::read_to_string(path).unwrap());
    let name = |line: &str| Some(line.strip_prefix("CASE(")?.split_once(')')?.0.to_owned());
    let cases: Vec<_> = sources.collect::<String>().lines().filter_map(name).collect();
    assert!(cases.len() > 20);
    cases
}

fn api_sources() -> Vec<PathBuf> {
    let files = std::fs::read_dir(format!("{TESTS}/api")).unwrap().map(|it| it.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|it| it == "c")).collect()
}

/// A folder to work in, and a shell that has run `byway info --mpi`'s settings.
pub struct Bench {
    pub folder: TempDir,
    /// Where Byway is installed.
    prefix: PathBuf,
    /// Where the MPI and libfabric are.
    mpi: PathBuf,
}

impl Bench {
    /// A relative `prefix` is within the new folder.
    pub fn new(prefix: impl AsRef<Path>, mpi: impl Into<PathBuf>) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { prefix: folder.path().join(prefix), folder, mpi: mpi.into() }
    }

    /// A script that applies the settings and then runs `script`, in which `$MPI` is the MPI's prefix.
    pub fn script(&self, script: &str) -> String {
        let (folder, prefix, mpi) =
            (self.folder.path().display(), self.prefix.display(), self.mpi.display());
        format!(
            r#"set -e; cd '{folder}'; MPI='{mpi}'; PATH="$MPI/bin:$PATH"
            settings=$('{prefix}/bin/byway' info --mpi); eval "$settings"
            export BYWAY_LOG=warn OMPI_CC=cc MPICH_CC=cc IPATH_NO_BACKTRACE=1
            export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
            {script}"#
        )
    }

    /// Runs a script that must succeed, with no traffic beyond this host.
    #[track_caller]
    pub fn run(&self, transport: &str, script: &str) -> Output {
        let mut shell = Command::new("timeout");
        shell.args(["--kill-after", "10", "400", "sh", "-c", &self.script(script)]).env_clear();
        shell.env("PATH", "/usr/bin:/bin").env("HOME", self.folder.path());
        shell.env("BYWAY_BTL", transport).env("BYWAY_LISTEN", "host");
        Output::of(shell.env("OMPI_MCA_oob_tcp_if_include", "lo"))
    }

    /// Builds `./traffic`.
    pub fn build_traffic(&self) {
        self.run(
            "",
            &format!(r#"mpicc -O1 '{TESTS}/rig/traffic.c' -Wl,-rpath,"$MPI/lib" -o traffic"#),
        );
    }

    /// Runs every case of the API on a transport, and names those that fail.
    pub fn check_api(&self, transport: &str) {
        let flags =
            r#"-O1 -Wall -rdynamic -pthread -I"$MPI/include" -L"$MPI/lib" -Wl,-rpath,"$MPI/lib""#;
        self.run("", &format!("cc {flags} '{TESTS}'/api/*.c -lfabric -o api"));
        let cases = api_cases().join(" ");
        // Most of a case's time is spent asleep, in loading libfabric.
        let each = r#"timeout 120 ./api "$0" && echo passed || echo "failed: $0""#;
        let script = format!("unset BYWAY_LOG; echo {cases} | xargs -n 1 -P 3 sh -c '{each}'");
        let Output(text) = self.run(transport, &script);
        assert_eq!(text.matches("passed\n").count(), api_cases().len(), "{text}");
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

    /// Asserts that `traffic` passed, with its messages and its windows on a rail.
    #[track_caller]
    pub fn assert_traffic(&self, rail: &str, ranks: usize) {
        let accesses = ["window_rdma", "window_emulated"].map(|name| self.total("protocols", name));
        assert_eq!(self.0.matches(" is content").count(), ranks, "{}", self.0);
        let is_through = self.bytes_on(rail) >= ranks as u64 * 2_400_000 && accesses != [0, 0];
        assert!(is_through, "{}", self.0);
    }
}
