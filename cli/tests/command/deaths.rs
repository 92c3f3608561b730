//! Ranks that are killed, and hosts that fall silent, as the others see them.

use std::process::Command;
use std::time::{Duration, Instant};

use byway::{Config, Error, Job, LockKind, Op, Peer, Rank, Tag};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::guests::in_guests;
use crate::{BYWAY, assert_has, command, own_program, run};

const HOST_BTLS: [&str; 3] = ["sm", "tcp:lo", "verbs:udp/lo"];
/// Far beyond the second that is promised, since a test shares its machine.
const GENEROUS: f64 = 20.0;

/// `KILL_TRIALS` sets their number.
fn trials() -> usize {
    std::env::var("KILL_TRIALS").map_or(3, |count| count.parse().unwrap())
}

/// Asserts that `count` ranks noticed a death in time, and prints the slowest.
fn assert_noticed(what: &str, output: &str, count: usize) {
    let time = |line: &str| line.split_once("noticed after ")?.1.trim().parse::<f64>().ok();
    let times: Vec<_> = output.lines().filter_map(time).collect();
    let worst = times.iter().copied().fold(0.0, f64::max);
    println!("{what}: {} reports, and the slowest after {worst:.3} s", times.len());
    assert!(times.len() == count && worst < GENEROUS, "{output}");
}

#[test]
fn survivors_report_a_rank_that_is_killed_under_load_and_keep_talking() {
    for btl in HOST_BTLS {
        let trial = |_| {
            let mut launcher = command(BYWAY, &[("BYWAY_BTL", btl)]);
            launcher.args(["run", "-n", "4", "--grace", "60", "--"]);
            let outcome = run(launcher.args(own_program("deaths::one_is_killed"))).expect(1);
            assert_eq!(outcome.stdout.matches("1 passed").count(), 3, "{}", outcome.stderr);
            outcome.stdout
        };
        assert_noticed(btl, &(0..trials()).map(trial).collect::<String>(), 3 * trials());
    }
}

/// One-sided operations under a lock, with one peer.
fn work_with(
    job: &Job,
    (peer, window): (Peer, &byway::RemoteWindow),
    len: usize,
) -> byway::Result<()> {
    let lock = job.lock(window, LockKind::Exclusive)?;
    let (data, mut back) = (vec![job.rank().0 as u8; len], vec![0xff_u8; len]);
    job.put(window, 8, &data)?;
    job.fetch_op(window, 0, Op::Sum, 1_u64)?;
    job.flush(peer)?;
    job.get(window, 8, &mut back)?;
    assert!(back == data);
    lock.unlock()
}

#[test]
#[ignore = "a rank of another test"]
fn one_is_killed() {
    const LONGEST: usize = 1 << 20;
    let job = Job::join().unwrap();
    let (world, own) = (job.world(), job.rank().0 as usize);
    let mut plan =
        [u64::from(fastrand::u32(..job.size())), fastrand::u64(..200_000), fastrand::u64(..)];
    job.broadcast(world, Rank(0), &mut plan).unwrap();
    let (victim, delay) = (plan[0] as usize, Duration::from_micros(plan[1]));
    let windows = job.group_window(world, job.window(8 + LONGEST).unwrap()).unwrap();
    let others = (0..job.size()).filter(|&rank| rank as usize != own).map(Rank);
    let others: Vec<_> =
        others.map(|it| (job.peer(it).unwrap(), job.window_at(&windows, it).unwrap())).collect();

    // The victim's clock starts after every other, so they overstate the time since its death.
    job.barrier(world).unwrap();
    let death = Instant::now() + delay;
    job.barrier(world).unwrap();
    if own == victim {
        std::thread::spawn(move || {
            std::thread::sleep(delay + Duration::from_millis(1));
            kill_process(getpid(), Signal::KILL)
        });
    }

    let (mut rng, mut noticed, mut calm_rounds) = (fastrand::Rng::with_seed(plan[2]), None, 0);
    while calm_rounds < 5 {
        // Each message says whether its sender has noticed, so that all agree on the last round.
        let (len, tag) = (LONGEST >> rng.u32(..=20), Tag(noticed.is_some().into()));
        let mut is_calm = noticed.is_some();
        let mut note = |outcome: byway::Result<()>| match outcome {
            Ok(()) => {}
            Err(Error::PeerLost { peer, .. }) if peer == world.members()[victim] => {
                noticed.get_or_insert_with(|| death.elapsed());
            }
            Err(error) => panic!("rank {own}, with rank {victim} to die: {error}"),
        };
        let send = |&(peer, _): &(Peer, _)| job.start_send((peer, tag), vec![own as u8; len]);
        let receive = |&(peer, _): &(Peer, _)| job.start_recv(peer, vec![0xff_u8; len]);
        let (sends, receives): (Vec<_>, Vec<_>) =
            others.iter().map(|it| (send(it), receive(it))).unzip();
        others.iter().for_each(|&other| note(work_with(&job, other, len)));
        sends.into_iter().for_each(|send| note(send.finish().0.map(drop)));
        for (outcome, bytes) in receives.into_iter().map(byway::Request::finish) {
            note(outcome.map(|status| {
                is_calm &= status.tag == Tag(1);
                assert!(bytes == vec![world.rank_of(status.source).unwrap().0 as u8; len]);
            }));
        }
        note(job.barrier(world));
        calm_rounds += usize::from(is_calm);
    }
    let mut survivors = world.members().to_vec();
    survivors.remove(victim);
    let shrunk = job.shrink(world).unwrap();
    assert_eq!(shrunk.members(), survivors);
    job.barrier(&shrunk).unwrap();
    println!("noticed after {}", noticed.unwrap().as_secs_f64());
}

/// A rank's shell: it runs a long check, and kills it after `$2` seconds if its rank is `$1`. It
/// prints the time of that, or of the check's end.
const CHECK_OR_KILL: &str = r#"
    "$0" check --seconds 150 2>&1 & check=$!
    if [ "${PMI_RANK:-$BYWAY_RANK}" = "$1" ]; then
        until grep -qs progress /proc/$check/task/*/comm && [ $(ls /proc/$check/task | wc -l) -gt 3 ]
        do sleep 0.05; done
        sleep "$2"; echo "killed at $(cut -d ' ' -f 1 /proc/uptime)"; kill -9 $check; wait $check
    else
        wait $check; echo "status $? at $(cut -d ' ' -f 1 /proc/uptime)"
    fi; true"#;

#[test]
fn check_exits_with_1_and_names_a_rank_that_is_killed() {
    for btl in HOST_BTLS {
        let trial = |_| {
            let (victim, delay) = (fastrand::u8(..3).to_string(), fastrand::f32().to_string());
            let mut launcher = command(BYWAY, &[("BYWAY_BTL", btl)]);
            launcher.args([
                "run",
                "-n",
                "3",
                "--",
                "sh",
                "-c",
                CHECK_OR_KILL,
                BYWAY,
                &victim,
                &delay,
            ]);
            let output = run(&mut launcher).expect(0).stdout;
            assert_eq!(output.matches(&format!("rank {victim} is lost")).count(), 2, "{output}");
            let times =
                |label| output.lines().filter_map(move |it| it.strip_prefix(label)?.parse().ok());
            let killed: f64 = times("killed at ").next().unwrap();
            let report = |at: f64| format!("noticed after {}\n", at - killed);
            times("status 1 at ").map(report).collect::<String>()
        };
        let count = trials().div_ceil(3);
        assert_noticed(btl, &(0..count).map(trial).collect::<String>(), 2 * count);
    }
}

#[test]
#[ignore = "boots three guests"]
fn over_rxe_survivors_report_a_killed_rank_and_check_names_it() {
    let trial = own_program("deaths::one_is_killed").join(" ");
    let script = format!("for trial in 1 2 3 4 5; do {trial}; done; {CHECK_OR_KILL}");
    let output = in_guests("--net rxe --nodes 3", &["sh", "-c", &script, BYWAY, "1", "3"]).stdout;
    assert_noticed("rxe", &output, 10);
    let counts = ["rank 1 is lost", "status 1 at"].map(|phrase| output.matches(phrase).count());
    assert_eq!(counts, [2, 2], "{output}");
}

#[test]
fn nothing_remains_when_every_rank_is_killed() {
    let script = r#"set -e; ip link set lo up; mount -t tmpfs none /dev/shm; cd /dev/shm
        TMPDIR=/dev/shm "$0" run -n 3 -- sh -c 'exec timeout -s KILL 1 "$0" check --seconds 60' "$0" || true
        ls -A; for table in net/unix sysvipc/shm; do tail -n +2 /proc/$table; done"#;
    let mut unshare = command("unshare", &[("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")]);
    unshare.args(["--map-root-user", "--net", "--mount", "--ipc", "sh", "-c", script, BYWAY]);
    let outcome = run(&mut unshare).expect(0);
    assert_has(&outcome.stderr, &["rank"]);
    assert_eq!(outcome.stdout.replace("FAILED\n", ""), "");
}

/// Runs `$@` as two ranks, in network namespaces that the links `one` and `two` join.
const TWO_HOSTS: &str = r#"set -e; mount -t tmpfs none /run; ip netns add far
    ip link set lo up; ip -n far link set lo up
    for net in one:1 two:2; do
        link=${net%:*}; ip link add $link type veth peer name $link netns far
        ip address add 10.7.${net#*:}.1/24 dev $link; ip link set $link up
        ip -n far address add 10.7.${net#*:}.2/24 dev $link; ip -n far link set $link up
    done
    until [ $( (ip link; ip -n far link) | grep -c 'state UP') = 4 ]; do sleep 0.1; done
    export BYWAY_SIZE=2 BYWAY_ROOT=10.7.1.1:7000 BYWAY_JOB_KEY=key
    BYWAY_RANK=1 ip netns exec far "$@" & BYWAY_RANK=0 "$@" || echo "status $?"; wait $!"#;

/// The output of two ranks on two hosts.
fn on_two_hosts(variables: &[(&str, &str)], words: &[String]) -> String {
    let mut unshare = command("unshare", variables);
    unshare.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    unshare.args(["--map-root-user", "--net", "--mount", "sh", "-c", TWO_HOSTS, "sh"]);
    run(unshare.args(words)).expect(0).stdout
}

/// `SILENCE` sets the timeout.
#[test]
fn a_silent_host_is_lost_but_not_for_a_stop_or_for_one_of_two_networks() {
    let silence = std::env::var("SILENCE").unwrap_or("4".into());
    let variables = [("BYWAY_SILENCE_TIMEOUT", &silence[..]), ("BYWAY_BTL", "tcp")];
    let output = on_two_hosts(&variables, &own_program("deaths::one_is_cut_off"));
    assert_noticed("silence", &output, 2);
}

#[test]
#[ignore = "a rank of another test"]
fn one_is_cut_off() {
    let (job, silence) = (Job::join().unwrap(), Config::from_env().unwrap().silence_timeout);
    let (other, leads) = (job.peer(Rank(1 - job.rank().0)).unwrap(), job.rank() == Rank(0));
    let mut pid = [getpid().as_raw_pid()];
    job.broadcast(job.world(), Rank(1), &mut pid).unwrap();
    let set = |link, state| {
        assert!(Command::new("ip").args(["link", "set", link, state]).status().unwrap().success());
    };
    if leads {
        let (pid, outlast) = (Pid::from_raw(pid[0]).unwrap(), || std::thread::sleep(silence));
        kill_process(pid, Signal::STOP).unwrap();
        outlast();
        kill_process(pid, Signal::CONT).unwrap();
        // The control channel is on one of them.
        for link in ["one", "two"] {
            set(link, "down");
            outlast();
            set(link, "up");
        }
    }
    job.barrier(job.world()).unwrap();
    job.barrier(job.world()).unwrap();
    if leads {
        std::thread::sleep(Duration::from_millis(100));
        ["one", "two"].into_iter().for_each(|link| set(link, "down"));
    }
    let cut = Instant::now();
    let error = job.recv(other, &mut [0_u8]).unwrap_err().to_string();
    assert_has(&error, &["lost peer", "fell silent", "BYWAY_SILENCE_TIMEOUT"]);
    println!("noticed after {}", cut.elapsed().as_secs_f64());
}
