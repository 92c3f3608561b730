//! Joining a job by hand, and what goes wrong with launchers.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::thread::{sleep, spawn};
use std::time::Duration;

use byway::{Job, Rank, Tag};
use rustix::process::{Pid, Signal, kill_process};

use crate::{BYWAY, assert_has, byway, command, finish, own_program, run, start};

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
fn ranks_that_give_up_first_learn_who_is_missing_and_are_not_blamed() {
    let at = root(13);
    let first = rank(&at, "0", "3", &[("BYWAY_JOIN_TIMEOUT", "4")]);
    for child in [rank(&at, "1", "3", &[("BYWAY_JOIN_TIMEOUT", "2")]), first] {
        assert_has(&finish(child).expect(1).stderr, &["rank 2 did not arrive"]);
    }
}

#[test]
fn a_job_waits_for_an_earlier_one_that_has_its_port_and_another_key() {
    let at = root(14);
    let earlier = rank(&at, "0", "2", &[("BYWAY_JOB_KEY", "old"), ("BYWAY_JOIN_TIMEOUT", "1.5")]);
    while TcpStream::connect(&at).is_err() {
        sleep(A_WHILE / 100);
    }
    assert_all_pass(["0", "1"].map(|number| rank(&at, number, "2", &[])));
    finish(earlier).expect(1);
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

/// Long enough for a rank that has just been started to have made a call.
const A_WHILE: Duration = Duration::from_millis(700);

fn assert_all_pass(ranks: impl IntoIterator<Item = Child>) {
    let outputs = ranks.into_iter().map(|rank| finish(rank).expect(0).stdout);
    assert_has(&outputs.collect::<String>(), &["passed"]);
}

#[test]
fn a_rank_waits_for_a_proxy_that_has_nothing_behind_it_yet() {
    let (behind, proxy) = (root(7), TcpListener::bind("127.0.7.7:0").unwrap());
    let second = rank(&proxy.local_addr().unwrap().to_string(), "1", "2", &[]);
    let mut callers = proxy.incoming().map(Result::unwrap);
    drop(callers.next());
    callers.next().unwrap().write_all(b"HTTP/1.1 503 Service Unavailable\r\n\r\n").unwrap();
    let _never_answered = callers.next();
    let first = rank(&behind, "0", "2", &[]);
    // A rank on the root's own host needs the proxy only to learn who that is.
    let (mut caller, mut callee) =
        callers.find_map(|caller| Some((caller, TcpStream::connect(&behind).ok()?))).unwrap();
    spawn(move || std::io::copy(&mut callee, &mut caller));
    assert_all_pass([first, second]);
}

#[test]
fn the_root_waits_for_its_port_and_ignores_scanners() {
    let earlier_job = TcpListener::bind("127.0.7.8:0").unwrap();
    let at = earlier_job.local_addr().unwrap().to_string();
    let late = finish(rank(&at, "0", "2", &[("BYWAY_JOIN_TIMEOUT", "200ms")])).expect(1);
    assert_has(&late.stderr, &["rank 0's port", "in use"]);
    let first = rank(&at, "0", "2", &[]);
    sleep(A_WHILE);
    drop(earlier_job);
    let connect = || std::iter::repeat_with(|| TcpStream::connect(&at)).flatten().next().unwrap();
    let _scanners = [&b""[..], b"BYW", b"GET / HTTP/1.1\r\n\r\n"].map(|bytes| {
        [connect(), connect()].map(|mut it| it.write_all(bytes).map(|()| it)).into_iter().next()
    });
    assert_all_pass([first, rank(&at, "1", "2", &[])]);
}

#[test]
fn any_rank_may_be_restarted_before_all_have_arrived() {
    let at = root(9);
    let mut ranks = ["0", "1"].map(|number| rank(&at, number, "3", &[]));
    for (number, restarted) in ["0", "1"].into_iter().zip(&mut ranks) {
        sleep(A_WHILE);
        kill_process(Pid::from_child(restarted), Signal::TERM).unwrap();
        restarted.wait().unwrap();
        *restarted = rank(&at, number, "3", &[]);
    }
    assert_all_pass(ranks.into_iter().chain([rank(&at, "2", "3", &[])]));
}

#[test]
fn a_rank_that_cannot_start_is_named_at_the_others_with_its_cause() {
    for faulty in ["0", "2"] {
        let at = root(10);
        let program = |number| {
            let btl = if number == faulty { "tcp:nonesuch0" } else { "" };
            (number, rank(&at, number, "3", &[("BYWAY_BTL", btl)]))
        };
        for (number, child) in ["0", "1", "2"].map(program) {
            let who =
                if number == faulty { "".into() } else { format!("rank {faulty} cannot start") };
            assert_has(&finish(child).expect(1).stderr, &[&who, "`nonesuch0` does not exist"]);
        }
    }
}

#[test]
fn a_root_that_waited_in_vain_names_the_caller_that_it_turned_away() {
    let at = root(11);
    let first = rank(&at, "0", "2", &[("BYWAY_JOIN_TIMEOUT", "8")]);
    finish(rank(&at, "1", "2", &[("BYWAY_JOB_KEY", "another")])).expect(1);
    assert_has(&finish(first).expect(1).stderr, &["rank 1 did not arrive", "secret was wrong"]);
}

#[test]
fn more_ranks_join_by_hand_than_one_message_has_addresses_for() {
    let (at, words) = (root(12), own_program("job::one_call"));
    let start = |number: u32| {
        let seat = [("BYWAY_RANK", &*number.to_string()), ("BYWAY_SIZE", "130")];
        let mut rank = command(&words[0], &[("BYWAY_ROOT", &at), ("BYWAY_JOB_KEY", "key")]);
        rank.envs(seat).args(&words[1..]).spawn().unwrap()
    };
    Vec::from_iter((0..130).map(start)).into_iter().for_each(|rank| _ = finish(rank).expect(0));
}

#[test]
fn bad_variables_are_named() {
    for (number, size, more, cause) in [
        ("2", "2", None, "BYWAY_RANK is 2, and the ranks of this job are 0 to 1"),
        ("first", "2", None, "BYWAY_RANK is \"first\", not a whole number"),
        ("0", "0", None, "BYWAY_SIZE is 0"),
        ("0", "", None, "BYWAY_SIZE is not set"),
        ("1", "2", Some(("BYWAY_ROOT", "::1")), "not a host:port"),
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
fn a_launcher_that_is_absent_is_an_error() {
    let absent = byway("check", &[("PMI_FD", "77"), ("PMI_RANK", "0"), ("PMI_SIZE", "2")]);
    assert_has(&absent.expect(1).stderr, &["PMI_FD is 77, which is not an open socket"]);
    for (variable, cause) in [
        ("PMIX_RANK", "if no launcher started this process"),
        ("PMI_PORT", "-pmi-port"),
        ("SLURM_STEP_NUM_TASKS", "--mpi=pmi2"),
    ] {
        assert_has(&byway("check", &[(variable, "2")]).expect(1).stderr, &[cause]);
    }
}

#[test]
fn a_launcher_that_is_broken_is_an_error() {
    // The test is the launcher, on the rank's standard input.
    for (answer, cause) in [
        (Some("HTTP/1.1 400 Bad Request\n"), "garbled answer to `init`"),
        (Some("cmd=response_to_init rc=-1\n"), "refused `init` with code -1"),
        (Some(""), "did not answer within 300ms"),
        (None, "is gone"),
    ] {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let seat = [
            ("PMI_FD", "0"),
            ("PMI_RANK", "0"),
            ("PMI_SIZE", "2"),
            ("BYWAY_JOIN_TIMEOUT", "300ms"),
        ];
        match answer {
            Some(answer) => ours.write_all(answer.as_bytes()).unwrap(),
            None => ours.shutdown(Shutdown::Both).unwrap(),
        }
        let outcome = run(command(BYWAY, &seat).arg("check").stdin(OwnedFd::from(theirs)));
        assert_has(&outcome.expect(1).stderr, &["the launcher", cause]);
    }
}

#[test]
fn two_ranks_that_a_launcher_started_cannot_have_one_number() {
    let arguments = ["run", "-n", "2", "--", "env", "PMI_RANK=1", BYWAY, "check"];
    assert_has(
        &run(command(BYWAY, &[]).args(arguments)).expect(1).stderr,
        &["two processes have rank 1"],
    );
}

#[test]
fn a_rank_fetches_only_the_addresses_that_it_uses() {
    let mut launch = command(BYWAY, &[("BYWAY_LOG", "debug")]);
    let outcome = run(launch.args(["run", "-n", "12", "--"]).args(own_program("job::one_call")));
    assert_eq!(outcome.expect(0).stderr.matches("fetching an address").count(), 1);
}

#[test]
#[ignore = "a rank of another test"]
fn one_call() {
    let job = Job::join().unwrap();
    match job.rank() {
        Rank(7) => job.send((job.peer(Rank(3)).unwrap(), Tag(0)), b"hello").unwrap(),
        Rank(3) => {
            let (_, status) = job.recv_vec(Tag(0), 5).unwrap();
            assert_eq!(status.source, job.peer(Rank(7)).unwrap());
        }
        _ => {}
    }
}

#[test]
fn ranks_join_through_pmix() {
    let arguments = "--allow-run-as-root --oversubscribe --bind-to none -n 3".split(' ');
    let mut mpirun = command("mpirun.openmpi", &[("OMPI_MCA_oob_tcp_if_include", "lo")]);
    let outcome = run(mpirun.args(arguments).args([BYWAY, "check", "--seconds", "0"]));
    assert_has(&outcome.expect(0).stdout, &["3 ranks over sm", "passed"]);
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
