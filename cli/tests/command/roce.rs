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

/// On the management link, where the kernel goes on carrying the control channel.
#[test]
fn check_passes_on_af_xdp() {
    let report = check_in_guests("--env BYWAY_BTL=verbs:xdp/eth0");
    assert_eq!(report["transports"], json!(["verbs:xdp/eth0"]));
    assert!(total(&report, "packets_received") > 1000);
}
