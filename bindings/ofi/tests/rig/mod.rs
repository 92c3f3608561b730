//! Running programs on the provider.

#[path = "../../../../tests/mpi/bench.rs"]
pub mod bench;

use std::path::PathBuf;

use bench::{Bench, Output, TESTS};

/// The setup of a shell whose MPI programs are to run on the provider.
pub const ON_THE_PROVIDER: &str = r#"settings=$(byway info --mpi); eval "$settings"
    export OMPI_CC=cc MPICH_CC=cc IPATH_NO_BACKTRACE=1
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"#;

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

impl Bench {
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

impl Output {
    /// Asserts that `traffic` passed, with its messages and its windows on a rail.
    #[track_caller]
    pub fn assert_traffic(&self, rail: &str, ranks: usize) {
        let accesses = ["window_rdma", "window_emulated"].map(|name| self.total("protocols", name));
        assert_eq!(self.0.matches(" is content").count(), ranks, "{}", self.0);
        let is_through = self.bytes_on(rail) >= ranks as u64 * 2_400_000 && accesses != [0, 0];
        assert!(is_through, "{}", self.0);
    }
}
