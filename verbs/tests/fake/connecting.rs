//! What two ends agree on, and the addresses that they refuse.

use byway_verbs::fake::{Fabric, Model};
use byway_verbs::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::suite::messages::a_send_fills_the_oldest_receive;
use crate::suite::rig::*;
use crate::{open, two};

fn refusal(models: [Model; 2]) -> Result<Connection> {
    let (mut a, b) = ends(&open(models).1);
    a.qp.connect(&b.qp.address())
}

#[test]
fn unequal_ends_agree_on_what_both_can_do() {
    let mut small = Model::meagre(1);
    small.info.limits.responder_reads = 4;
    let (_, devices) = open([Model::infiniband(0), small]);
    let (a, b) = pair(&devices);
    let [a, b] = [a, b].map(|end| end.qp.connection().unwrap());
    assert_eq!((a.initiator_reads, a.responder_reads), (4, 1));
    assert_eq!((b.initiator_reads, b.responder_reads), (1, 4));
    for end in [a, b] {
        assert_eq!((end.mtu.bytes(), end.max_message, end.atomics), (256, 64 << 10, false));
    }
    a_send_fills_the_oldest_receive(&devices);
}

#[test]
fn a_port_that_requires_a_global_header_gets_one() {
    let mut virtual_function = Model::infiniband(1);
    virtual_function.info.ports[0].grh_required = true;
    let (_, devices) = open([Model::infiniband(0), virtual_function]);
    assert_eq!([devices.0.port().global, devices.1.port().global], [false, true]);
    a_send_fills_the_oldest_receive(&devices);
}

#[test]
fn ends_that_cannot_talk_are_refused_with_the_reason() {
    assert_says(
        refusal([Model::roce(0), Model::infiniband(1)]),
        &["fake0", "InfiniBand", "RoCEv2"],
    );

    let mut ipv6_only = Model::roce(1);
    ipv6_only.info.ports[0].gids.truncate(2);
    assert_says(refusal([Model::roce(0), ipv6_only]), &["fe80::1:1", "192.0.2.0"]);

    let mut tenant = Model::infiniband(1);
    tenant.info.ports[0].partitions = vec![PartitionKey(0x8001)];
    assert_says(refusal([Model::infiniband(0), tenant]), &["0x8001", "0xffff"]);
}

#[test]
fn a_malformed_address_is_refused_and_does_no_harm() {
    let (mut a, mut b) = ends(&two(Model::infiniband).1);
    let damage = [
        (0..16, 0, "GID"),
        (16..20, 0, "queue pair number"),
        (16..20, 0xff, "queue pair number"),
        (20..24, 0xff, "sequence number"),
        (24..28, 0, "largest message"),
        (28..32, 1, "MTU"),
        (32..34, 0xff, "LID"),
        (36..37, 9, "GID type"),
        (37..38, 0x80, "flag"),
    ];
    for (range, fill, field) in damage {
        let mut bytes = b.qp.address().as_bytes().to_vec();
        bytes[range].fill(fill);
        assert_says(a.qp.connect(QpAddress::ref_from_bytes(&bytes).unwrap()), &["fake0", field]);
    }
    connect(&mut a.qp, &mut b.qp);
    assert!(a.run(write(&[a.sge(0, 8)], b.at(0))).succeeded());
}

#[test]
fn a_wrong_lid_or_sequence_number_reaches_no_one() {
    for byte in [20, 33] {
        let (mut a, mut b) = ends(&two(Model::infiniband).1);
        let mut wrong = a.qp.address();
        wrong.as_mut_bytes()[byte] ^= 1;
        a.qp.connect(&b.qp.address()).unwrap();
        b.qp.connect(&wrong).unwrap();
        let there = a.run(write(&[a.sge(0, 8)], b.at(0))).status();
        let back = b.run(write(&[b.sge(0, 8)], a.at(0))).status();
        assert!([there, back].contains(&Status::RetryExceeded));
    }
}

#[test]
fn a_request_waits_for_its_peer_to_connect() {
    let (fabric, devices) = two(Model::roce);
    let (mut a, mut b) = ends(&devices);
    a.qp.connect(&b.qp.address()).unwrap();
    a.qp.post(1, SIGNALLED, write(&[a.sge(0, 8)], b.at(0))).unwrap();
    assert!(a.try_next().is_none() && a.try_next().is_none());
    b.qp.connect(&a.qp.address()).unwrap();
    assert_eq!(a.outcome(), (1, Status::Success));
    assert_eq!(fabric.counters("fake0").unwrap().peer_not_connected, 1);
}

#[test]
fn a_request_for_another_network_is_retried_until_its_peer_is_plugged_into_this_one() {
    let (fabric, devices) = two(|n| Model { network: n, ..Model::roce(n) });
    let (mut a, b) = pair(&devices);
    a.qp.post(1, SIGNALLED, write(&[a.sge(0, 8)], b.at(0))).unwrap();
    assert!(a.try_next().is_none() && a.try_next().is_none());
    fabric.replug("fake1", 0);
    assert_eq!(a.outcome(), (1, Status::Success));
}

#[test]
fn a_peer_that_never_connects_exceeds_the_retries() {
    let mut options = PortOptions::default();
    options.retry_exponent = Some(8);
    let device = Device::open(&Fabric::new([Model::roce(0)]), None, &options).unwrap();
    let (mut a, b) = (End::new(&device), End::new(&device));
    a.qp.connect(&b.qp.address()).unwrap();
    assert_eq!(a.run(send(&[])).status(), Status::RetryExceeded);
}

#[test]
fn a_queue_of_another_device_is_refused() {
    let (a, b) = ends(&two(Model::roce).1);
    let mut config = QueuePairConfig::new(
        &a.cq,
        a.qp.capacity(),
        Receives::Own(ReceiveCapacity { depth: 1, entries: 1 }),
    );
    config.receive_completions = &b.cq;
    assert_says(QueuePair::new(&a.domain, &config), &["fake0", "another device"]);
}
