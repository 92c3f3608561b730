//! The whole stack over Byway's own RoCE engine, on each of its links.

use serde_json::{Value, json};

use crate::guests::in_guests;
use crate::{BYWAY, assert_has, byway};

const CHECK: &str = "check --json --seconds 0 --timeout 300";
const VFIO: &str = "verbs:vfio/0000:00:10.0@192.0.2.1/26";

/// One of the engine's counters, over all the ranks that ran one.
fn total(report: &Value, counter: &str) -> u64 {
    assert_eq!(report["passed"], true);
    let rails = report["rails"].as_object().unwrap().values();
    rails.filter_map(|rail| rail["transport"][counter].as_u64()).sum()
}

fn check_in_guests(options: &str) -> Value {
    in_guests(options, &["sh", "-c", &format!("exec {BYWAY} {CHECK}")]).json()
}

#[test]
fn several_ranks_share_a_host_on_udp_sockets() {
    let report = byway(&format!("{CHECK} -n 3 --btl verbs:udp/lo"), &[]).expect(0).json();
    assert_eq!(report["transports"], json!(["verbs:udp/lo"]));
    assert!(total(&report, "packets_received") > 1000 && total(&report, "corrupt") == 0);
}

#[test]
fn a_link_that_cannot_be_had_is_explained() {
    assert_has(&byway("check --btl verbs:udp/absent0", &[]).expect(1).stderr, &["absent0", "ip "]);
    assert_has(
        &byway("check --btl verbs:vfio/00:05.0", &[]).expect(2).stderr,
        &["add an IP address"],
    );
}

#[test]
fn check_passes_on_virtio() {
    let report = check_in_guests("--net virtio");
    assert_eq!(report["transports"][0], VFIO);
    assert!(total(&report, "packets_received") > 1000 && total(&report, "corrupt") == 0);
}

#[test]
#[ignore = "takes most of a minute, so it is in `make test-ecosystem`"]
fn check_passes_on_e1000e_under_loss() {
    let report = check_in_guests("--net e1000e --loss 2");
    assert!(total(&report, "sequence_naks") > 10 && total(&report, "timeouts") > 0, "{report:#}");
}

#[test]
fn check_passes_between_the_engine_and_rxe_under_loss() {
    let report = check_in_guests("--net mixed --loss 2");
    assert!(report["rails"]["verbs:rxe0"]["fragments"].as_u64().unwrap() > 100);
    assert!(
        total(&report, "sequence_naks") > 0 && total(&report, "out_of_order") > 0,
        "{report:#}"
    );
}

/// Runs a check between rxe on node 0 and the engine on node 1, after `setup` on each. That has the
/// host's number as `$host`.
fn check_with_rxe_under_loss(net: &str, setup: &str, subnet: &str, link: &str) {
    let script = format!(
        "set -e; host=$((BYWAY_RANK + 1)); {setup}
        if [ $host = 1 ]; then export BYWAY_VERBS_SUBNET={subnet}; else BYWAY_BTL=verbs:{link}; fi
        exec {BYWAY} {CHECK}"
    );
    let report = in_guests(&format!("--net {net} --loss 2"), &["sh", "-c", &script]).json();
    assert!(report["rails"]["verbs:rxe0"]["fragments"].as_u64().unwrap() > 100, "{report:#}");
    assert!(total(&report, "out_of_order") > 0 && total(&report, "corrupt") == 0, "{report:#}");
}

/// The engine does its own neighbour discovery here.
#[test]
#[ignore = "takes most of a minute, so it is in `make test-ecosystem`"]
fn check_passes_with_rxe_under_loss_over_ipv6_on_virtio() {
    let setup = "[ $host = 2 ] || ip address add 2001:db8::1/64 dev eth1 nodad";
    check_with_rxe_under_loss("mixed", setup, "2001:db8::/64", "vfio/0000:00:10.0@2001:db8::2/64");
}

#[test]
#[ignore = "takes most of a minute, so it is in `make test-ecosystem`"]
fn check_passes_with_rxe_under_loss_over_ipv6_on_a_vlan_through_af_xdp() {
    let setup = "ip link add link eth1 name eth1.100 up type vlan id 100
        ip address add 2001:db8::$host/64 dev eth1.100 nodad";
    check_with_rxe_under_loss("rxe", setup, "2001:db8::/64", "xdp/eth1.100");
}

/// Runs a job of four ranks on one veth pair, with each rank on the host that is named for it.
fn check_on_one_veth(hosts: [&str; 4]) {
    let ranks: String =
        (0..).zip(hosts).map(|(rank, host)| format!("rank {rank} {host} sh patiently; ")).collect();
    let script = format!(
        "byway=$0\n{}\nhosts a b; cable 10.9.0.1/24 10.9.0.2/24
        echo 'exec \"$@\" --timeout 300' > patiently; BYWAY_JOIN_TIMEOUT=300
        export BYWAY_SIZE=4 BYWAY_BTL=verbs:xdp/eth0; {ranks} finish
        ! ip -n a link | grep xdp",
        include_str!("hosts.sh")
    );
    let outcome = in_guests("--nodes 1", &["unshare", "--mount", "sh", "-c", &script, BYWAY]);
    assert_has(&outcome.stdout, &["4 ranks over verbs:xdp/eth0, seed", "passed"]);
}

#[test]
#[ignore = "takes a minute, so it is in `make test-ecosystem`"]
fn check_passes_with_four_ranks_at_both_ends_of_a_veth() {
    check_on_one_veth(["a", "b", "a", "b"]);
}

#[test]
#[ignore = "takes a minute, so it is in `make test-ecosystem`"]
fn check_passes_with_four_ranks_at_one_end_of_a_veth() {
    check_on_one_veth(["a"; 4]);
}

/// On the management link, where the kernel goes on carrying the control channel.
#[test]
fn check_passes_on_af_xdp() {
    let report = check_in_guests("--env BYWAY_BTL=verbs:xdp/eth0");
    assert_eq!(report["transports"], json!(["verbs:xdp/eth0"]));
    assert!(total(&report, "packets_received") > 1000);
}
