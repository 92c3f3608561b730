//! What is sent again after a loss.

use super::rig::*;
use super::target::*;
use crate::roce::wire::*;
use crate::*;

const PACKETS: usize = 12;

/// Has the first node write or read the start of the second's memory.
fn post(nodes: &mut [Node; 2], qp: QpNumber, is_read: bool, len: usize) {
    let (list, there) = ([nodes[0].sge(0, len)], nodes[1].at(0));
    let operation = match is_read {
        true => Operation::Read { into: &list, from: there },
        false => Operation::Write { data: Payload::Registered(&list), to: there, immediate: None },
    };
    nodes[0].post(NOW, qp, 0, SendFlags::SIGNALLED, operation).unwrap();
}

/// Writes or reads twelve packets, and loses each listed one the next time that it is sent. Gives
/// the packets of data in the order in which they were sent. No timer runs out.
fn transfer(peer: Peer, is_read: bool, losses: &[u32]) -> Vec<u32> {
    let mut nodes = [1, 2].map(|n| Node::new(n, PACKETS * MTU));
    let [qp, _] = join(nodes.each_mut(), peer, MTU as u32, 16, [0, 0]);
    let bytes = Vec::from_iter((0..PACKETS * MTU).map(|index| (index % 251) as u8));
    nodes[usize::from(is_read)].memory().copy_from_slice(&bytes);
    post(&mut nodes, qp, is_read, bytes.len());
    let (mut losses, mut sent) = (losses.to_vec(), Vec::new());
    for from in [0, 1].repeat(20) {
        for frame in nodes[from].transmit(NOW, 64) {
            let data = inspect(&frame, |it| (it.payload.len() == MTU).then_some(it.header.psn.0));
            sent.extend(data.flatten());
            match losses.iter().position(|&psn| Some(Some(psn)) == data) {
                Some(index) => _ = losses.remove(index),
                None => nodes[1 - from].engine.receive(NOW, &frame),
            }
        }
    }
    assert!(nodes[0].completion().unwrap().succeeded() && losses.is_empty());
    assert!(nodes.iter_mut().all(|node| node.memory() == bytes));
    sent
}

#[test]
fn an_engine_is_sent_only_what_it_lost_and_a_card_all_that_followed() {
    for is_read in [false, true] {
        assert_eq!(transfer(Peer::Engine, is_read, &[2, 3, 9])[PACKETS..], [2, 3, 9]);
    }
    assert!(transfer(Peer::Card, false, &[9])[PACKETS..].starts_with(&[9, 10, 11]));
}

#[test]
fn a_path_that_carries_only_short_packets_exceeds_the_retries() {
    for is_read in [false, true] {
        let mut nodes = [1, 2].map(|n| Node::new(n, 2 * MTU));
        let [qp, _] = join(nodes.each_mut(), Peer::Engine, MTU as u32, 16, [0, 0]);
        post(&mut nodes, qp, is_read, MTU + 8);
        let mut now = NOW;
        let failure = (0..1000).find_map(|_| {
            for from in [0, 1].repeat(4) {
                let frames = nodes[from].transmit(now, 64).into_iter().filter(|it| it.len() < MTU);
                frames.for_each(|frame| nodes[1 - from].engine.receive(now, &frame));
            }
            now = nodes[0].engine.deadline();
            nodes[0].completion()
        });
        assert_eq!(failure.map(|it| it.status()), Some(Status::RetryExceeded));
    }
}

#[test]
fn a_packet_that_was_kept_touches_nothing_until_its_turn() {
    let mut target = Target::of(Peer::Engine, place);
    let report = Some((0, Syndrome::Nak(Nak::Sequence)));
    assert_eq!(target.ask(1, target.write(8, 8, true), 8), report);
    assert_eq!(target.ask(3, target.write(MEMORY, 8, true), 8), report);
    assert!(target.is_untouched());
    assert_eq!(target.ask(0, target.write(0, 8, true), 8), Some((2, Syndrome::Nak(Nak::Sequence))));
    assert_eq!(target.node.memory()[..17], [[0xee; 16].as_slice(), &[0]].concat());
    assert_eq!(target.ask(2, target.write(0, 0, true), 0), Some((3, Syndrome::Nak(Nak::Access))));
}

#[test]
fn an_engine_keeps_only_so_much_and_has_it_all_back_when_a_queue_pair_ends() {
    let mut target = Target::of(Peer::Engine, place);
    // Each leaves packet 0 missing, and says how long the report on that is.
    let report_len = |target: &mut Target, psn| {
        let frame = target.frame(psn, Verb::Request(target.write(0, 8, true)), 8);
        target.node.engine.receive(NOW, &frame);
        inspect(&target.node.transmit(NOW, 8).pop()?, |packet| packet.payload.len())
    };
    target.wants_ack = false;
    for _ in 0..2 {
        assert!((1..=4096).filter_map(|psn| report_len(&mut target, psn)).eq([4]));
        target.node.engine.destroy_qp(target.qp);
        target.qp = target.node.create_qp();
        let mut route = route(ip(2), QpNumber(7), MTU as u32, [0, 0]);
        route.engine_port = Peer::Engine.engine_port();
        target.node.connect(target.qp, &route).unwrap();
        target.node.engine.learn(ip(2), place(2).mac);
    }
    // A NAK with no report sends the peer back.
    assert!((1..=5000).filter_map(|psn| report_len(&mut target, psn)).eq([4, 0]));
}

#[test]
fn an_unhurried_send_asks_for_no_ack_until_the_timer_runs_out() {
    let mut target = Target::new();
    let send = Operation::Send { data: Payload::Inline(&[]), immediate: None };
    target.node.post(NOW, target.qp, 0, SendFlags::SIGNALLED | SendFlags::UNHURRIED, send).unwrap();
    let mut asks =
        |now| inspect(&target.node.transmit(now, 8)[0], |packet| packet.header.wants_ack);
    assert_eq!(
        [asks(NOW), asks(NOW + std::time::Duration::from_millis(2))],
        [Some(false), Some(true)]
    );
}
