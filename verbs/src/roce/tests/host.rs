//! Neighbours, ping and routes.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use etherparse::*;

use super::fuzz::ping;
use super::rig::*;
use crate::roce::engine::{Place, Stack, Time};
use crate::{Operation, Payload, QpNumber, SendFlags, Status};

const FAR_AWAY: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 7));
const NOW: Time = Time::ZERO;

/// An ARP frame from the `from`th host, with this MAC address, about the `about`th.
fn arp(operation: ArpOperation, from: u8, mac: [u8; 6], about: u8) -> Vec<u8> {
    let [from, about] = [from, about].map(|n| [192, 0, 2, n]);
    let arp = ArpEthIpv4Packet {
        operation,
        sender_mac: mac,
        sender_ipv4: from,
        target_mac: [0; 6],
        target_ipv4: about,
    };
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac, [0xff; 6]).arp(arp.to_arp_packet()).write(&mut frame).unwrap();
    frame
}

/// Each frame's operation and target, if it is ARP.
fn arps(frames: Vec<Vec<u8>>) -> Vec<(ArpOperation, u8)> {
    let read = |frame: Vec<u8>| match SlicedPacket::from_ethernet(&frame).unwrap().net? {
        NetSlice::Arp(arp) => Some((arp.operation(), arp.target_protocol_addr()[3])),
        _ => None,
    };
    frames.into_iter().filter_map(read).collect()
}

/// A node that has announced itself, and has posted an empty send to `peer`.
fn sender(stack: Stack, peer: IpAddr) -> Node {
    let mut node = Node::on(stack, place(1), 8);
    node.transmit(NOW, 8);
    let qp = node.create_qp();
    node.connect(qp, &route(peer, QpNumber(7), 1024, [0, 0])).unwrap();
    let send = Operation::Send { data: Payload::Inline(&[]), immediate: None };
    node.post(NOW, qp, 0, SendFlags::SIGNALLED, send).unwrap();
    node
}

/// All that it has to send. A question about a next hop leaves a call after it arises.
fn output(node: &mut Node, now: Time) -> Vec<Vec<u8>> {
    [node.transmit(now, 8), node.transmit(now, 8)].concat()
}

#[test]
fn it_announces_itself_and_answers_arp_for_its_own_address_only() {
    let mut node = Node::new(1, 8);
    assert_eq!(arps(node.transmit(NOW, 8)), [(ArpOperation::REQUEST, 1)]);
    node.engine.receive(NOW, &arp(ArpOperation::REQUEST, 2, place(2).mac.0, 1));
    node.engine.receive(NOW, &arp(ArpOperation::REQUEST, 3, place(3).mac.0, 4));
    let replies = node.transmit(NOW, 8);
    assert!(replies[0].starts_with(&place(2).mac.0) && replies[0][22..28] == place(1).mac.0);
    assert_eq!(arps(replies), [(ArpOperation::REPLY, 2)]);
}

#[test]
fn it_answers_pings_within_bounds_and_not_damaged_ones_or_those_of_another_vlan() {
    for (place, vlan) in
        [(place as fn(u8) -> Place, None), (place, Some(5)), (place_on_ipv6, Some(5))]
    {
        let [from, to] = [2, 1].map(|n| Place { vlan, ..place(n) });
        let (mut node, mut request) = (Node::on(OWN, to, 8), ping([from, to]));
        node.transmit(NOW, 8);
        (0..1000).for_each(|_| node.engine.receive(NOW, &request));
        let replies = node.transmit(NOW, 1000);
        assert!(replies.len() == 64 && replies[0].starts_with(&from.mac.0));
        let reply = SlicedPacket::from_ethernet(&replies[0]).unwrap();
        assert_eq!(reply.vlan_ids().first().map(|id| id.value()), vlan);
        let echo = IcmpEchoHeader { id: 5, seq: 6 };
        let (peer, payload) = match (&reply.net, &reply.transport) {
            (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Icmpv4(icmp))) => {
                assert_eq!(icmp.icmp_type(), Icmpv4Type::EchoReply(echo));
                (ip.header().destination_addr().into(), icmp.payload())
            }
            (Some(NetSlice::Ipv6(ip)), Some(TransportSlice::Icmpv6(icmp))) => {
                assert_eq!(icmp.icmp_type(), Icmpv6Type::EchoReply(echo));
                (ip.header().destination_addr().into(), icmp.payload())
            }
            _ => panic!("{reply:?}"),
        };
        assert_eq!((from.network.addr(), &b"ping"[..]), (peer, payload));

        *request.last_mut().unwrap() ^= 1;
        node.engine.receive(NOW, &request);
        node.engine.receive(NOW, &ping([Place { vlan: Some(6), ..from }, to]));
        assert_eq!((node.transmit(NOW, 8).len(), node.engine.shared.counters.foreign), (0, 2));
    }
}

#[test]
fn over_ipv6_it_announces_itself_solicits_its_peer_and_ignores_what_a_router_has_passed_on() {
    let [mut near, mut far] = [1, 2].map(|n| Node::on(OWN, place_on_ipv6(n), 8));
    for node in [&mut near, &mut far] {
        let [announcement] = &node.transmit(NOW, 8)[..] else { panic!("it is not alone") };
        assert_eq!((&announcement[..6], announcement[54]), (&[0x33, 0x33, 0, 0, 0, 1][..], 136));
    }
    let [qp, _] = join([&mut near, &mut far], Peer::Card, 1024, 1, [0, 0]);
    let write = Operation::Write { data: Payload::Inline(&[b"x"]), to: far.at(0), immediate: None };
    near.post(NOW, qp, 0, SendFlags::SIGNALLED, write).unwrap();
    let solicitation = output(&mut near, NOW).remove(0);
    assert_eq!((&solicitation[..6], solicitation[54]), (&[0x33, 0x33, 0xff, 0, 0, 2][..], 135));

    let mut routed = solicitation.clone();
    routed[21] = 254;
    far.engine.receive(NOW, &routed);
    assert_eq!(far.engine.shared.counters.foreign, 1);
    // The solicitation tells the one, and its answer the other.
    far.engine.receive(NOW, &solicitation);
    for _ in 0..2 {
        output(&mut far, NOW).iter().for_each(|frame| near.engine.receive(NOW, frame));
        output(&mut near, NOW).iter().for_each(|frame| far.engine.receive(NOW, frame));
    }
    assert!(near.completion().unwrap().succeeded() && far.memory()[0] == b'x');
}

#[test]
fn another_subnet_is_reached_through_the_gateway_even_after_that_has_moved() {
    let mut node = sender(Stack::Own { gateway: Some(ip(254)) }, FAR_AWAY);
    let mut now = NOW;
    for mac in [[2; 6], [4; 6]] {
        now = now + Duration::from_millis(200);
        assert_eq!(arps(output(&mut node, now)), [(ArpOperation::REQUEST, 254)]);
        node.engine.receive(now, &arp(ArpOperation::REPLY, 254, mac, 1));
        now = now + Duration::from_millis(50);
        let frame = node.transmit(now, 8).pop().unwrap();
        assert!(frame.starts_with(&mac));
        assert_eq!(inspect(&frame, |packet| packet.flow.destination().ip()), Some(FAR_AWAY));
    }
}

#[test]
fn with_no_gateway_another_subnet_is_refused_at_once() {
    let mut node = Node::new(1, 8);
    let qp = node.create_qp();
    let refusal = node.connect(qp, &route(FAR_AWAY, QpNumber(7), 1024, [0, 0])).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NetworkUnreachable);
}

#[test]
fn a_peer_that_never_answers_arp_exceeds_the_retries_in_two_seconds() {
    let (mut node, mut now) = (sender(OWN, ip(2)), NOW);
    let failure = loop {
        assert!(output(&mut node, now).iter().all(|frame| !is_roce(frame)));
        match node.completion() {
            Some(completion) => break completion,
            None => now = node.engine.deadline(),
        }
    };
    assert_eq!(failure.status(), Status::RetryExceeded);
    assert!((1850..1950).contains(&(now - NOW).as_millis()), "{now:?}");
}

#[test]
fn a_refusal_that_precedes_the_answer_to_arp_still_reaches_the_peer() {
    let (mut near, mut far) = (Node::new(1, 8), Node::new(2, 8));
    let [qp, _] = join([&mut near, &mut far], Peer::Card, 1024, 1, [0, 0]);
    near.engine.learn(ip(2), place(2).mac);
    let write = Operation::Write { data: Payload::Inline(&[b"x"]), to: far.at(8), immediate: None };
    near.post(NOW, qp, 0, SendFlags::SIGNALLED, write).unwrap();
    let requests = output(&mut near, NOW).into_iter().filter(|frame| is_roce(frame));
    requests.for_each(|frame| far.engine.receive(NOW, &frame));
    assert!(output(&mut far, NOW).iter().all(|frame| !is_roce(frame)));

    far.engine.receive(NOW, &arp(ArpOperation::REPLY, 1, place(1).mac.0, 2));
    output(&mut far, NOW).iter().for_each(|frame| near.engine.receive(NOW, frame));
    assert_eq!(near.completion().map(|it| it.status()), Some(Status::RemoteAccess));
}

#[test]
fn time_spent_stopped_is_not_held_against_the_peer() {
    let mut node = sender(Stack::Socket, FAR_AWAY);
    node.transmit(NOW, 8);
    assert_eq!(node.transmit(NOW + Duration::from_secs(3600), 8).len(), 1);
    assert!(node.completion().is_none());
}

#[test]
fn where_the_kernel_keeps_ip_it_is_asked_and_nothing_is_answered() {
    let mut node = sender(Stack::Kernel, FAR_AWAY);
    node.engine.receive(NOW, &arp(ArpOperation::REQUEST, 2, place(2).mac.0, 1));
    assert!(output(&mut node, NOW).is_empty());
    assert_eq!(node.engine.host.questions, [FAR_AWAY]);
    node.engine.learn(FAR_AWAY, place(9).mac);
    assert!(node.transmit(NOW, 8)[0].starts_with(&place(9).mac.0));
}
