//! `byway check --report`, in jobs that pass and in jobs that fail in each way.

use std::net::TcpListener;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};

use crate::{BYWAY, Outcome, assert_has, byway, command, finish, run, start};

/// Runs `check` with the name of a file that has something in it, and gives what it has afterwards.
fn with_file(check: impl FnOnce(&str) -> Outcome) -> (Outcome, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "stale\n".repeat(100_000)).unwrap();
    let outcome = check(file.path().to_str().unwrap());
    let text = std::fs::read_to_string(&file).unwrap();
    assert!(!text.contains("stale\n"), "{text:.4000}");
    assert_has(&text, &[env!("CARGO_PKG_VERSION"), "Kernel: Linux", "CPU: ", "locked memory"]);
    (outcome, text)
}

/// Launches a rank on each of these lists of transports.
fn job(file: &str, transports: &[&str]) -> Outcome {
    let script = r#"shift "$PMI_RANK"; exec "$0" check --seconds 0 --report "$FILE" --btl "$1""#;
    let mut launcher = command(BYWAY, &[("FILE", file)]);
    launcher.args(["run", "-n", &transports.len().to_string(), "--", "sh", "-c", script, BYWAY]);
    run(launcher.args(transports))
}

#[test]
fn it_has_each_ranks_rails_and_why_others_were_passed_over() {
    let (outcome, text) = with_file(|file| job(file, &["sm,tcp:lo", "sm,tcp:lo", "tcp:lo"]));
    assert_has(&text, &[&outcome.expect(0).stdout, "== Rank 2: process", "== Survey 2"]);
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(
        &text,
        &[
            "Rails: sm, tcp:lo, self",
            "To rank 1 sm active, to its sm tcp:lo passed over: sm reaches the peer",
            "To rank 2 tcp:lo active, to its tcp:lo sm passed over: the peer does not have it",
            "To ranks 0 to 1 tcp:lo active",
            "BYWAY_BTL sm,tcp:lo",
            "rendezvous=",
            "writes=",
        ],
    );
}

#[test]
fn it_is_written_when_a_rank_cannot_start() {
    let (outcome, text) = with_file(|file| job(file, &["sm", "tcp:absent0"]));
    outcome.expect(1);
    assert_has(&text, &["FAILED: rank 1 did not start: cannot use tcp:absent0", "Rails: sm"]);
    let (outcome, text) = with_file(|file| {
        byway(&format!("check --report {file} --btl verbs:absent0 --json"), &[]).expect(1)
    });
    assert_eq!(outcome.json()["passed"], false);
    assert_has(&text, &["FAILED: rank 0 did not start: cannot use verbs:absent0"]);
}

#[test]
fn it_is_written_when_ranks_cannot_connect() {
    let (outcome, text) = with_file(|file| job(file, &["sm", "tcp:lo"]));
    outcome.expect(1);
    assert_has(&text, &["no transport joins the two endpoints", "Rails: sm", "Rails: tcp:lo"]);
}

#[test]
fn it_is_written_when_a_rank_is_killed() {
    let (_, text) = with_file(|file| {
        let check = start(&format!("check -n 3 --seconds 100 --report {file}"), &[]);
        let victim = (0..6000).find_map(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            let text = std::fs::read_to_string(file).ok()?;
            text.split_once("Rank 1: process ")?.1.split_once(' ')?.0.parse().ok()
        });
        kill_process(Pid::from_raw(victim.unwrap()).unwrap(), Signal::KILL).unwrap();
        finish(check).expect(1)
    });
    assert_has(&text, &["FAILED: rank 1 does not answer", "== Rank 2"]);
    assert!(!text.contains("cut short"), "{text}");
}

#[test]
fn it_holds_no_secret_whether_or_not_the_job_starts() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "swordfish in a file").unwrap();
    let root = TcpListener::bind("127.0.8.1:0").unwrap().local_addr().unwrap().to_string();
    let rank = |file: &str, rank, timeout| {
        let variables = [
            ("BYWAY_RANK", rank),
            ("BYWAY_SIZE", "2"),
            ("BYWAY_ROOT", &root),
            ("BYWAY_JOIN_TIMEOUT", timeout),
            ("BYWAY_JOB_KEY", "swordfish as a key"),
            ("BYWAY_SECRET_FILE", secret.path().to_str().unwrap()),
            ("A_TOKEN", "swordfish of another program"),
        ];
        start(&format!("check --seconds 0 --btl verbs:udp/lo --report {file}"), &variables)
    };
    let (_, alone) = with_file(|file| finish(rank(file, "1", "200ms")).expect(1));
    assert_has(&alone, &["FAILED: the job did not start", "does not answer"]);
    let (_, passed) = with_file(|file| {
        let ranks = ["0", "1"].map(|it| rank(file, it, "60"));
        let [first, _] = ranks.map(|it| finish(it).expect(0));
        first
    });
    assert_has(&passed, &["passed: ", "rdma_reads=", "(set)"]);
    for text in [alone, passed] {
        assert!(!text.contains("swordfish") && !text.contains("A_TOKEN"), "{text}");
        // An address or a key would be a long number, or a list of bytes. Only the counts may be long.
        let words = text.split_whitespace().filter(|word| !word.contains('='));
        let mut runs = words.flat_map(|word| word.split(|it: char| !it.is_ascii_hexdigit()));
        assert!(runs.all(|run| run.len() < 16), "{text}");
        let mut with_key = text.lines().filter(|line| line.to_lowercase().contains("key"));
        assert!(with_key.all(|line| line.to_lowercase().contains("partition")), "{text}");
    }
}

#[test]
fn a_file_that_cannot_be_written_is_refused_before_the_check() {
    let folder = tempfile::tempdir().unwrap();
    let absent = folder.path().join("absent/report");
    let cases: [(&Path, _); 2] = [(&absent, "No such file"), (folder.path(), "not a regular file")];
    for (file, cause) in cases.map(|(file, cause)| (file.to_str().unwrap(), cause)) {
        let direct = byway(&format!("check --seconds 1000 --report {file}"), &[]).expect(2);
        for outcome in [direct, job(file, &["sm", "sm"]).expect(1)] {
            assert_has(&outcome.stderr, &["cannot write the report to", file, cause]);
            assert_eq!(outcome.stdout, "");
        }
    }
}
