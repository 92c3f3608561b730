//! `byway check` on this host's transports.

use serde_json::{Value, json};

use crate::{BYWAY, assert_has, byway, command, run};

fn report(options: &str, variables: &[(&str, &str)]) -> Value {
    let report = byway(&format!("check --json {options}"), variables).expect(0).json();
    assert_eq!(report["passed"], true);
    assert!(report["bytes_verified"].as_u64().unwrap() > 10_000_000, "{report:#}");
    report
}

#[test]
fn it_passes_on_shared_memory_and_on_tcp() {
    for transport in ["sm", "tcp:lo"] {
        let report = report(&format!("--btl {transport} --seconds 2"), &[]);
        assert_eq!(report["transports"], json!([transport]));
        assert!(report["rails"][transport]["fragments"].as_u64().unwrap() > 1000, "{report:#}");
        let has_run = |exercise| report["exercises"].get(exercise).is_some();
        assert!(has_run("accumulate") && !has_run("nic-atomics"), "{report:#}");
    }
}

#[test]
fn it_passes_with_one_rank_and_with_more_ranks_than_cores() {
    assert_eq!(report("-n 1 --seconds 0", &[])["transports"], json!(["self"]));
    assert_eq!(report("-n 8 --seconds 1", &[])["ranks"], 8);
    assert_eq!(report("-n 5 --btl tcp:lo --seconds 0", &[])["ranks"], 5);
}

#[test]
fn it_passes_on_the_smallest_rings_and_on_little_credit() {
    report("-n 3 --btl sm --seconds 1", &[("BYWAY_SM_SLOTS", "2"), ("BYWAY_CREDIT", "64K")]);
}

#[test]
fn a_seed_repeats_its_traffic() {
    let bytes = |seed| report(&format!("--seed {seed} --seconds 0"), &[])["bytes_verified"].clone();
    assert!(bytes(1) == bytes(1) && bytes(1) != bytes(2));
}

#[test]
fn it_fails_when_a_protocol_never_ran() {
    let outcome = byway("check --seconds 0", &[("BYWAY_CREDIT", "0")]).expect(1);
    assert_has(&outcome.stdout, &["FAILED: these never ran: inline, eager"]);
}

#[test]
fn pairs_times_every_pair_on_every_rail() {
    let report =
        byway("check --pairs --json -n 3 --btl sm,tcp:lo,verbs:udp/lo", &[]).expect(0).json();
    let rows = report["pairs"].as_array().unwrap();
    let found = rows.iter().map(|row| json!([row["ranks"], row["rails"][1]]));
    let rails = |ranks| ["sm", "tcp:lo", "verbs:udp/lo"].map(|rail| json!([ranks, rail]));
    assert!(found.eq([[0, 1], [0, 2], [1, 2]].into_iter().flat_map(rails)), "{report:#}");
    let is_timed = |row: &Value| {
        ["latency_ns", "bandwidth_gb_per_s"].iter().all(|&key| row[key].as_f64().unwrap() > 0.0)
    };
    assert!(rows.iter().all(is_timed), "{report:#}");
    assert_has(&byway("check --pairs", &[]).expect(0).stdout, &["0 and 1", "GB/s", "passed: 2"]);
    assert_has(&byway("check --pairs -n 1", &[]).stderr, &["at least two ranks"]);
}

#[test]
fn pairs_carries_on_past_a_missing_device_and_a_rank_that_has_gone() {
    let script = r#"case $PMI_RANK in
        1) exec "$0" check --pairs --btl sm,tcp:absent0;;
        2) exec "$1" --ignored --exact check::joins_and_leaves;;
        *) exec "$0" check --pairs --btl sm,tcp:lo;;
    esac"#;
    let mut launcher = command(BYWAY, &[]);
    launcher.args(["run", "-n", "4", "--", "sh", "-c", script, BYWAY]);
    let stdout = run(launcher.arg(std::env::current_exe().unwrap())).expect(1).stdout;
    assert_has(&stdout, &["FAILED: at rank 1, cannot use tcp:absent0", "rank 2 does not answer"]);
    assert_has(&stdout, &["FAILED: 4 timed", "5 failed"]);
}

#[test]
#[ignore = "a rank of another test"]
fn joins_and_leaves() {
    byway::Job::join().unwrap().close().unwrap();
}

/// Rust's own handle on the main thread is "possibly lost" in any program that asks for it.
#[test]
fn valgrind_finds_no_error_and_no_leak() {
    let valgrind = "valgrind --quiet --error-exitcode=9 --fair-sched=yes --leak-check=full \
        --show-leak-kinds=definite,indirect --errors-for-leak-kinds=definite,indirect";
    for transport in ["sm", "tcp:lo"] {
        let check = format!("{BYWAY} check --btl {transport} --seconds 0");
        byway(&format!("run -n 2 -- {valgrind} {check}"), &[]).expect(0);
    }
}
