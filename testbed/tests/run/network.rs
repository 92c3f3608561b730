//! The links between the guests.

use std::collections::BTreeSet;
use std::process::Command;

use crate::{assert_contains, expect, testbed};

#[test]
fn stock_pingpong_crosses_the_second_rail_as_rc_sends() {
    const RC_SEND_ONLY: u8 = 4;
    let server = "ibv_rc_pingpong -d rxe1 -g 1 -m 4096 -s 4096 -n 50 -e";
    let client = format!("until {server} node0; do sleep 0.5; done");
    let pcap = tempfile::NamedTempFile::new().unwrap();
    let mut run = testbed("--rails 2 --timeout 120 --split : --pcap");
    run.arg(pcap.path()).arg("--").args(server.split(' ')).args([":", "sh", "-c", &client]);
    let (stdout, _) = expect(0, &mut run);
    assert_eq!(stdout.matches("50 iters in").count(), 2, "{stdout}");

    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-Y", "ip", "-T", "fields", "-e", "ip.src", "-e", "infiniband.bth.opcode"]);
    let (packets, _) = expect(0, tshark.arg("-r").arg(pcap.path()));
    for source in ["192.0.2.65", "192.0.2.66"] {
        assert!(packets.matches(&format!("{source}\t{RC_SEND_ONLY}\n")).count() >= 50, "{packets}");
    }
    assert!(!packets.contains("203.0.113."), "the management link was captured");
}

#[test]
fn three_nodes_form_a_job_and_loss_spares_their_management_link() {
    let script = r#"
        set -e
        echo "$(hostname) is $BYWAY_RANK of $BYWAY_SIZE at ${BYWAY_ROOT%:*} over $BYWAY_BTL"
        echo "$BYWAY_JOB_KEY" >&2
        next=$(( (BYWAY_RANK + 1) % BYWAY_SIZE ))
        busybox ping -c 1 -W 60 node$next >/dev/null
        set -- $TESTBED_RAIL1
        shift $next
        busybox ping -c 1 -W 1 "$1" >/dev/null || echo "no answer from $1"
    "#;
    let mut run = testbed("--nodes 3 --rails 2 --loss 100 --timeout 120 -- sh -c");
    let (stdout, stderr) = expect(0, run.arg(script));

    for rank in 0..3 {
        let place =
            format!("node{rank} is {rank} of 3 at 203.0.113.1 over verbs:rxe0,verbs:rxe1\n");
        assert_contains(&stdout, &place);
        assert_contains(&stdout, &format!("no answer from 192.0.2.{}\n", 65 + rank));
    }
    let is_key = |line: &&str| line.len() == 32 && u128::from_str_radix(line, 16).is_ok();
    assert_eq!(stderr.lines().filter(is_key).collect::<BTreeSet<_>>().len(), 1, "{stderr}");
}

#[test]
fn a_mixed_network_has_rxe_on_node_0_and_elsewhere_vfio_with_a_group_per_nic() {
    let script = r#"
        say() { echo $BYWAY_RANK: "$@"; }
        say $BYWAY_BTL
        for nic in $TESTBED_NICS; do
            cd /sys/bus/pci/devices/$nic
            say $(cat device) $(basename $(readlink driver)) $(ls iommu_group/devices)
        done
        say $(ls /sys/class/net) $(ls /sys/class/infiniband) $(ls /sys/class/iommu)
    "#;
    let mut run = testbed("--net mixed --rails 2 --timeout 120 -- sh -c");
    let (stdout, _) = expect(0, run.arg(script));
    let said_by = |rank| stdout.lines().filter_map(|it| it.strip_prefix(rank)).collect::<Vec<_>>();
    assert_eq!(said_by("0: "), ["verbs:rxe0,verbs:rxe1", "eth0 eth1 eth2 lo rxe0 rxe1"]);
    let expected = [
        "verbs:vfio/0000:00:10.0@192.0.2.2/26,verbs:vfio/0000:00:11.0@192.0.2.66/26",
        "0x1041 vfio-pci 0000:00:10.0",
        "0x1041 vfio-pci 0000:00:11.0",
        "eth0 lo dmar0",
    ];
    assert_eq!(said_by("1: "), expected);
}
