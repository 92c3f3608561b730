//! `byway run`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::{BYWAY, Outcome, assert_has, byway, command, finish, own_program, run};

fn launch(options: &str, script: &str) -> Command {
    let mut launcher = command(BYWAY, &[]);
    launcher.arg("run").args(options.split(' ')).args(["--", "sh", "-c", script]);
    launcher
}

fn is_alive(pid: &str) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !status.contains("(zombie)"))
}

#[test]
fn each_rank_learns_its_place_and_only_the_first_reads_the_input() {
    let mut launcher = launch("-n 3", r#"echo "$PMI_RANK/$PMI_SIZE:$(cat)""#);
    let mut child = launcher.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"input").unwrap();
    assert_has(&finish(child).expect(0).stdout, &["0/3:input\n", "1/3:\n", "2/3:\n"]);
}

#[test]
fn arguments_reach_the_program_as_they_are() {
    let words = ["run", "-n", "1", "--", "printf", "%s|", "$HOME; *", "-n", ""];
    assert_eq!(run(command(BYWAY, &[]).args(words)).expect(0).stdout, "$HOME; *|-n||");
}

#[test]
fn a_failed_rank_is_named_and_ends_the_others_even_if_they_resist() {
    let script = r#"[ $PMI_RANK = 1 ] && exit 7; trap "" TERM; echo $$; exec sleep 1000"#;
    let Outcome { stdout, stderr, .. } = run(&mut launch("-n 3 --grace 0.5", script)).expect(1);
    assert_eq!(stderr, "byway: rank 1 exited with status 7\n");
    assert_eq!(stdout.lines().map(is_alive).collect::<Vec<_>>(), [false, false]);
    let killed = run(&mut launch("-n 1", "kill -SEGV $$")).expect(1);
    assert_has(&killed.stderr, &["rank 0 was killed by SIGSEGV"]);
}

#[test]
fn not_even_a_daemon_outlives_the_job() {
    let outcome = run(&mut launch("-n 2", "setsid sleep 1000 & echo $!")).expect(0);
    assert_eq!(outcome.stdout.lines().map(is_alive).collect::<Vec<_>>(), [false, false]);
}

#[test]
fn children_from_before_exec_and_ignored_signals_are_left_alone() {
    let inner = "kill -HUP $PPID; sleep 0.2; echo survived";
    let script = format!("trap '' HUP; exec {BYWAY} run -n 1 -- sh -c '{inner}' > >(sort)");
    assert_eq!(run(command("bash", &[]).args(["-c", &script])).expect(0).stdout, "survived\n");
}

#[test]
fn the_ranks_end_with_the_launcher_however_it_ends() {
    for signal in [Signal::TERM, Signal::INT, Signal::KILL] {
        let mut child = launch("-n 2", "echo $PPID $$; exec sleep 1000").spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().take(2);
        let lines: Vec<String> = lines.map(Result::unwrap).collect();
        let (launchers, ranks): (Vec<_>, Vec<_>) =
            lines.iter().map(|line| line.split_once(' ').unwrap()).unzip();
        kill_process(Pid::from_raw(launchers[0].parse().unwrap()).unwrap(), signal).unwrap();
        assert!(!child.wait().unwrap().success());
        let deadline = Instant::now() + Duration::from_secs(30);
        while ranks.iter().any(|rank| is_alive(rank)) {
            assert!(Instant::now() < deadline, "a rank outlived {signal:?}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

#[test]
fn a_rank_that_ends_without_joining_fails_those_that_wait_for_it() {
    let script = format!("[ $PMI_RANK = 1 ] || exec {BYWAY} check");
    let outcome = run(&mut launch("-n 2", &script)).expect(1);
    assert_has(&outcome.stderr, &["cannot join the job", "rank 1 ended without joining"]);
}

#[test]
fn bad_usage_and_a_missing_program_are_told_apart() {
    for arguments in ["run -n 0 -- true", "run -n 5000 -- true", "run -n 2", "run -- true"] {
        byway(arguments, &[]).expect(2);
    }
    let outcome = byway("run -n 2 -- no-such-program", &[]).expect(1);
    assert_has(&outcome.stderr, &["cannot start \"no-such-program\"", "No such file"]);
}

#[test]
fn sixty_four_ranks_exchange_all_to_all() {
    let mut launcher = command(BYWAY, &[]);
    launcher.args(["run", "-n", "64", "--"]).args(own_program("run::all_to_all"));
    assert_eq!(run(&mut launcher).expect(0).stdout.matches("1 passed").count(), 64);
}

#[test]
#[ignore = "a rank of another test"]
fn all_to_all() {
    let job = byway::Job::join().unwrap();
    let (own, peers) = ([job.rank().0], job.world().members());
    let mut heard = vec![u32::MAX; peers.len()];
    let exchanged = job.scope(|scope| {
        peers.iter().zip(heard.chunks_mut(1)).try_for_each(|(&peer, slot)| {
            scope.recv(peer, slot)?;
            scope.send((peer, byway::Tag(0)), &own).map(drop)
        })
    });
    assert_eq!((exchanged, heard), (Ok(()), Vec::from_iter(0..job.size())));
    job.close().unwrap();
}
