//! Runs that end for some other reason than their command's exit.

use std::fs;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::{RUN, assert_contains, expect, testbed};

#[test]
fn the_time_limit_ends_the_run() {
    let (_, stderr) = expect(1, &mut testbed("--nodes 1 --timeout 1 -- sleep 1000"));
    assert_contains(&stderr, "time limit of 1s reached on node0");
}

#[test]
fn a_kernel_bug_fails_a_run_whose_command_succeeded() {
    let mut run = testbed("--nodes 1 --timeout 120 -- sh -c");
    let (_, stderr) = expect(1, run.arg("echo '<1>BUG: planted' >/dev/kmsg"));
    assert_contains(&stderr, "node0's kernel failed");
    assert_contains(&stderr, "BUG: planted");
}

#[test]
fn a_dma_fault_fails_a_run_whose_command_succeeded() {
    // Has the NIC fetch a transmit descriptor from an address that the IOMMU does not map.
    let script = r#"
        set -e
        cd /sys/bus/pci/devices/$TESTBED_NICS
        echo $TESTBED_NICS >driver/unbind
        printf '\6' | dd of=config bs=1 seek=4 conv=notrunc status=none # Bus mastering
        read -r registers _ <resource
        poke() { busybox devmem $((registers + $1)) 32 $2; }
        poke 0x3800 0x7000000 # TDBAL
        poke 0x3808 128       # TDLEN
        poke 0x0400 2         # TCTL: enable
        poke 0x3818 1         # TDT
    "#;
    let (_, stderr) =
        expect(1, testbed("--nodes 1 --net e1000e --timeout 120 -- sh -c").arg(script));
    assert_contains(&stderr, "node0's kernel logged a DMA fault");
    assert_contains(&stderr, "[00:10.0] fault addr 0x7000000");
}

#[test]
fn a_kernel_panic_is_shown_with_its_trace() {
    let mut run = testbed("--nodes 1 --timeout 120 -- sh -c");
    let (_, stderr) = expect(1, run.arg("echo c >/proc/sysrq-trigger"));
    assert_contains(&stderr, "node0's kernel failed");
    assert_contains(&stderr, "Call Trace");
}

#[test]
fn a_guest_that_cannot_boot_is_reported_in_qemus_words() {
    let (_, stderr) = expect(1, &mut testbed("--nodes 1 --memory 4294967295 -- true"));
    assert_contains(&stderr, "node0 could not boot");
    assert_contains(&stderr, "qemu-system-x86_64: ");
}

#[test]
fn no_qemu_outlives_the_runner() {
    for signal in [Signal::INT, Signal::TERM, Signal::KILL] {
        // A shell has its background jobs ignore SIGINT, and this test may be one.
        let mut command = Command::new("env");
        command.args(["--default-signal", RUN, "--timeout", "60", "--", "sleep", "1000"]);
        let mut runner = command.spawn().unwrap();
        let pid = Pid::from_child(&runner);

        let mut guests = Vec::new();
        // The runner may have to build itself and fetch a kernel first.
        await_within(Duration::from_secs(600), "two guests", || {
            assert_eq!(runner.try_wait().unwrap(), None);
            guests = qemu_children(pid);
            guests.len() == 2
        });
        kill_process(pid, signal).unwrap();
        await_within(Duration::from_secs(10), "the guests' end", || {
            guests.iter().all(|&guest| parent_of_qemu(guest).is_none())
        });
        assert!(!runner.wait().unwrap().success());
    }
}

pub fn await_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

pub fn qemu_children(parent: Pid) -> Vec<Pid> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    pids.filter(|&pid| parent_of_qemu(pid) == Some(parent)).collect()
}

/// `None` unless `pid` is a QEMU that still runs.
fn parent_of_qemu(pid: Pid) -> Option<Pid> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    match stat.split(' ').collect::<Vec<_>>()[..] {
        [_, name, state, parent, ..] if name.starts_with("(qemu") && state != "Z" => {
            Pid::from_raw(parent.parse().ok()?)
        }
        _ => None,
    }
}
