//! Joining a job by hand, and what goes wrong with launchers.

use std::net::TcpListener;
use std::process::Child;

use crate::{BYWAY, assert_has, byway, command, finish, run, start};

/// A port that was free a moment ago, at a loopback address that only the caller uses.
fn root(host: u8) -> String {
    TcpListener::bind(format!("127.0.7.{host}:0")).unwrap().local_addr().unwrap().to_string()
}

fn rank(root: &str, rank: &str, size: &str, more: &[(&str, &str)]) -> Child {
    let place = [("BYWAY_RANK", rank), ("BYWAY_SIZE", size), ("BYWAY_ROOT", root)];
    start("check --seconds 0", &[&place[..], &[("BYWAY_JOB_KEY", "key")], more].concat())
}

#[test]
fn ranks_meet_at_the_root_in_any_order_and_with_untidy_variables() {
    let root = root(1);
    let (third, second) =
        (rank(&root, "2", "3", &[]), rank(&format!(" {root}\r"), " 1", "3\r", &[]));
    assert_has(
        &finish(rank(&root, "0", "3", &[])).expect(0).stdout,
        &["3 ranks over sm", "passed"],
    );
    assert_eq!(finish(second).expect(0).stdout + &finish(third).expect(0).stdout, "");
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    let outcome = finish(rank(&root(2), "0", "3", &[("BYWAY_JOIN_TIMEOUT", "200ms")])).expect(1);
    assert_has(&outcome.stderr, &["ranks 1, 2 did not arrive within 200ms"]);
    let outcome = finish(rank(&root(2), "1", "2", &[("BYWAY_JOIN_TIMEOUT", "200ms")])).expect(1);
    assert_has(&outcome.stderr, &["rank 0", "does not answer", "BYWAY_JOIN_TIMEOUT"]);
}

#[test]
fn every_rank_hears_of_a_duplicate_rank_or_a_disputed_size() {
    let at = root(3);
    for child in ["0", "1", "1"].map(|number| rank(&at, number, "3", &[])) {
        assert_has(&finish(child).expect(1).stderr, &["two processes have BYWAY_RANK=1"]);
    }
    let at = root(3);
    for child in [rank(&at, "0", "2", &[]), rank(&at, "1", "4", &[])] {
        assert_has(
            &finish(child).expect(1).stderr,
            &["BYWAY_SIZE is 4 at rank 1, and 2 at rank 0"],
        );
    }
}

#[test]
fn the_wrong_job_key_keeps_a_rank_out_and_harms_nobody() {
    let at = root(4);
    let first = rank(&at, "0", "2", &[]);
    let stranger = finish(rank(&at, "1", "2", &[("BYWAY_JOB_KEY", "another")])).expect(1);
    assert_has(&stranger.stderr, &["the secret is wrong"]);
    finish(rank(&at, "1", "2", &[])).expect(0);
    finish(first).expect(0);
}

#[test]
fn bad_variables_are_named() {
    for (number, size, more, cause) in [
        ("2", "2", None, "BYWAY_RANK is 2, and the ranks of this job are 0 to 1"),
        ("first", "2", None, "BYWAY_RANK is \"first\", not a whole number"),
        ("0", "0", None, "BYWAY_SIZE is 0"),
        ("0", "", None, "BYWAY_SIZE is not set"),
        ("0", "2", Some(("BYWAY_JOB_KEY", "")), "BYWAY_JOB_KEY is not set"),
        (
            "0",
            "2",
            Some(("BYWAY_ROOT", "127.0.0.1")),
            "BYWAY_ROOT is \"127.0.0.1\", not a host:port",
        ),
    ] {
        assert_has(
            &finish(rank(&root(5), number, size, more.as_slice())).expect(1).stderr,
            &[cause],
        );
    }
}

#[test]
fn a_launcher_that_is_absent_or_foreign_is_an_error() {
    let absent = byway("check", &[("PMI_FD", "77"), ("PMI_RANK", "0"), ("PMI_SIZE", "2")]);
    assert_has(&absent.expect(1).stderr, &["PMI_FD is 77, which is not an open socket"]);
    assert_has(&byway("check", &[("PMIX_RANK", "0")]).expect(1).stderr, &["PMIx"]);
}

#[test]
fn ranks_join_through_a_launcher_that_is_outside_their_pid_namespace() {
    let arguments = "run -n 2 -- unshare --map-root-user --pid --kill-child".split(' ');
    let outcome = run(command(BYWAY, &[]).args(arguments).args([BYWAY, "check", "--seconds", "0"]));
    assert_has(&outcome.expect(0).stdout, &["2 ranks"]);
}

#[test]
fn a_job_within_a_job_is_its_own() {
    let outer = [("BYWAY_RANK", "5"), ("BYWAY_SIZE", "9"), ("BYWAY_ROOT", "127.0.7.6:1")];
    let inner = ["run", "-n", "2", "--", BYWAY, "check", "--seconds", "0"];
    assert_has(&run(command(BYWAY, &outer).args(inner)).expect(0).stdout, &["2 ranks"]);
}
