//! The state that a process is started in, or puts itself in: limits, signals and variables.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use byway::{Config, Endpoint, Job, Tag};

use crate::{BYWAY, assert_has, command, own_program, run};

fn check_under(wrapper: &str) -> String {
    let words = Vec::from_iter(wrapper.split(' '));
    let mut check = command(words[0], &[]);
    run(check.args(&words[1..]).args([BYWAY, "check", "--seconds", "0"])).expect(0).stdout
}

#[test]
fn a_job_runs_under_any_limit_on_the_size_of_files() {
    for (bytes, transport) in [(1 << 20, "sm"), (64 << 10, "tcp"), (0, "tcp")] {
        let output = check_under(&format!("prlimit --fsize={bytes}"));
        assert_has(&output, &[&format!("over {transport}"), "passed"]);
    }
}

#[test]
fn the_launcher_works_with_its_signals_blocked_or_ignored() {
    assert_has(&check_under("env --block-signal"), &["passed"]);
    assert_has(&check_under("env --ignore-signal=CHLD"), &["passed"]);
    let single_copy = |arguments: &[&str]| {
        let outcome = run(command("env", &[]).args(arguments).args([BYWAY, "info", "--json"]));
        outcome.expect(0).json()["single_copy"].clone()
    };
    assert_eq!(single_copy(&["--ignore-signal=CHLD"]), single_copy(&[]));
}

#[test]
fn the_launcher_starts_more_ranks_than_its_soft_limit_has_descriptors_and_passes_that_on() {
    let mut launch = command("prlimit", &[]);
    launch.args(["--nofile=32:", BYWAY, "run", "-n", "64", "--", "sh", "-c", "sleep 1; ulimit -n"]);
    assert_eq!(run(&mut launch).expect(0).stdout, "32\n".repeat(64));
}

#[test]
fn a_program_that_reads_no_settings_can_be_made_to_log() {
    let words = own_program("inherited::default_settings");
    let under = |level| run(command(&words[0], &[("BYWAY_LOG", level)]).args(&words[1..]));
    assert_has(&under(" Debug").expect(0).stderr, &["is connected by self", "summary of"]);
    assert_eq!(under("off").expect(0).stderr, "");
    assert_has(&under("loud").expect(101).stderr, &["BYWAY_LOG"]);
}

#[test]
#[ignore = "the program of another test"]
fn default_settings() {
    let endpoint = Endpoint::open(&Config::default()).unwrap();
    endpoint.send((endpoint.add_peer(&endpoint.address()), Tag(0)), "").unwrap();
}

#[test]
fn a_profilers_signals_break_no_call_and_put_off_no_deadline() {
    let words = own_program("inherited::profiled");
    for btl in ["sm", "tcp:lo"] {
        let mut launch = command(BYWAY, &[("BYWAY_BTL", btl)]);
        run(launch.args(["run", "-n", "3", "--"]).args(&words)).expect(0);
    }
    let (mut launcher, theirs) = UnixStream::pair().unwrap();
    launcher.write_all(b"cmd=response_to").unwrap();
    let seat =
        [("PMI_FD", "0"), ("PMI_RANK", "0"), ("PMI_SIZE", "2"), ("BYWAY_JOIN_TIMEOUT", "0.3")];
    let stuck = run(command(&words[0], &seat).args(&words[1..]).stdin(OwnedFd::from(theirs)));
    assert_has(&stuck.expect(101).stderr, &["did not answer within 300ms"]);
}

#[test]
#[ignore = "a rank of another test"]
fn profiled() {
    extern "C" fn sample(_: libc::c_int) {}
    // SAFETY: zeros are an action, and its handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = sample as *const () as usize;
        libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut());
    }
    let thread = rustix::thread::gettid().as_raw_pid();
    std::thread::spawn(move || {
        // SAFETY: the call takes no memory.
        while unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGPROF) } == 0
        {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    });
    let job = Job::join().unwrap();
    let mut sums = vec![1_u32; 1 << 20];
    job.allreduce(job.world(), &mut sums, |a, b| a + b).unwrap();
    assert!(sums.iter().all(|&sum| sum == job.size()));
    job.close().unwrap();
}
