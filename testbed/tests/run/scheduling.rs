//! How the host schedules the guests.

use std::fs;
use std::time::Duration;

use rustix::process::Pid;

use crate::failure::{await_within, qemu_children};
use crate::testbed;

/// The names of a process's threads that are in `SCHED_IDLE`.
fn idle_threads(process: Pid) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.as_raw_pid())).unwrap().flatten();
    let idle = threads.filter(|thread| {
        let id = thread.file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: the call takes no pointer.
        unsafe { libc::sched_getscheduler(id) == libc::SCHED_IDLE }
    });
    idle.map(|thread| fs::read_to_string(thread.path().join("comm")).unwrap()).collect()
}

/// It asks nothing of the guest once that is up, since other tests may leave it no idle time.
#[test]
fn idle_cpus_lowers_the_virtual_cpus_and_no_other_thread() {
    let mut runner =
        testbed("--nodes 1 --cpus 2 --idle-cpus --timeout 60 -- sleep 1000").spawn().unwrap();
    let mut idle = Vec::new();
    await_within(Duration::from_secs(600), "two idle threads", || {
        assert_eq!(runner.try_wait().unwrap(), None);
        idle = qemu_children(Pid::from_child(&runner)).into_iter().flat_map(idle_threads).collect();
        idle.len() >= 2
    });
    runner.kill().unwrap();
    runner.wait().unwrap();
    assert!(idle.len() == 2 && idle.iter().all(|name| name.starts_with("CPU ")), "{idle:?}");
}
