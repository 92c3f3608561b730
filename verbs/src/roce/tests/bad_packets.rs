//! Packets that no correct peer sends. None may panic, or touch memory that it has no key for.

use super::rig::{DOMAIN, envelope, place, place_on_ipv6};
use super::target::*;
use crate::roce::engine::{DomainId, Notice, Place};
use crate::roce::wire::*;
use crate::*;

const ONLY: Part = Part { is_first: true, is_last: true };

#[test]
fn a_packet_from_outside_the_connection_is_counted_and_dropped() {
    let strangers: [fn(&mut Target); 8] = [
        |target| target.envelope = envelope(place(3), place(1)),
        |target| target.envelope = envelope(place(2), place(3)),
        |target| target.envelope = envelope(place(2), Place { udp_port: 4792, ..place(1) }),
        |target| target.envelope = envelope(Place { vlan: Some(5), ..place(2) }, place(1)),
        |target| target.envelope = envelope(place_on_ipv6(2), place_on_ipv6(1)),
        |target| target.partition = PartitionKey(0x8001),
        |target| target.qp.0 ^= 1,
        |target| target.node.engine.abort(target.qp),
    ];
    for estrange in strangers {
        let mut target = Target::new();
        estrange(&mut target);
        assert_eq!(target.ask(0, target.write(0, 8, true), 8), None);
        assert!(target.node.engine.shared.counters.foreign == 1 && target.is_untouched());
    }
}

#[test]
fn a_damaged_packet_is_counted_and_the_connection_goes_on() {
    let mut target = Target::new();
    let mut frame = target.frame(0, Verb::Request(target.write(0, 8, true)), 8);
    assert!(target.give(&frame[..frame.len() - 1]).is_empty());
    frame[72] ^= 1;
    assert!(target.give(&frame).is_empty() && target.is_untouched());
    let counters = target.node.engine.shared.counters;
    assert_eq!((counters.malformed, counters.corrupt), (1, 1));
    assert_eq!(target.ask(0, target.write(0, 8, true), 8), Some((0, Syndrome::ACK)));
}

#[test]
fn a_request_that_breaks_a_rule_gets_its_nak_and_changes_nothing() {
    use Nak::{Access as Denied, InvalidRequest as Invalid};
    fn write_with(target: &Target, key: RemoteKey) -> (Request, usize) {
        let to = Some(Extent { at: RemoteAddress { key, ..target.node.at(0) }, len: 8 });
        (Request::Write { to, is_last: true, immediate: None }, 8)
    }
    type Case = fn(&mut Target) -> (Request, usize);
    let cases: [(Nak, Case); 17] = [
        (Denied, |it| (it.write(MEMORY - 7, 8, true), 8)),
        (Denied, |it| (it.write(MEMORY - MTU, MTU + 1, false), MTU)),
        (Denied, |it| write_with(it, RemoteKey(it.node.keys.0.0))),
        (Denied, |it| {
            let key = it.node.register(0..8, DomainId(1), Access::all());
            write_with(it, key)
        }),
        (Denied, |it| {
            let key = it.node.register(0..8, DOMAIN, Access::all() - Access::REMOTE_WRITE);
            write_with(it, key)
        }),
        (Denied, |it| (Request::Read(it.extent(1, MEMORY)), 0)),
        (Denied, |it| (Request::Atomic(it.node.at(MEMORY), Update::FetchAdd(1)), 0)),
        (Invalid, |it| (Request::Atomic(it.node.at(4), Update::FetchAdd(1)), 0)),
        (Invalid, |it| (Request::Read(it.extent(0, 8)), 8)),
        (Invalid, |it| (Request::Read(it.extent(0, u32::MAX as usize)), 0)),
        (Invalid, |it| (it.write(0, 8, true), 12)),
        (Invalid, |it| (it.write(0, 2 * MTU, true), 2 * MTU)),
        (Invalid, |it| (it.write(0, 2 * MTU, false), MTU - 4)),
        (Invalid, |_| (Request::Write { to: None, is_last: true, immediate: None }, 8)),
        (Invalid, |_| {
            (Request::Send { part: Part { is_first: false, ..ONLY }, immediate: None }, 8)
        }),
        (Invalid, |it| (Request::SendInvalidate { is_first: true, key: it.node.keys.1 }, 8)),
        (Invalid, |_| (Request::Unknown(21), 0)),
    ];
    for (nak, case) in cases {
        let mut target = Target::new();
        let (request, len) = case(&mut target);
        assert_eq!(target.ask(0, request, len), Some((0, Syndrome::Nak(nak))), "{request:?}");
        let event = if nak == Denied { Event::AccessViolation } else { Event::InvalidRequest };
        assert_eq!(
            target.node.engine.shared.completions.notices,
            [(target.node.cq, Notice::Event(event(target.qp)))]
        );
        assert_eq!(target.ask(0, target.write(0, 8, true), 8), None);
        assert!(target.is_untouched(), "{request:?}");
    }
}

#[test]
fn a_key_that_dies_in_the_middle_of_a_write_stops_it() {
    let mut target = Target::new();
    target.ask(0, target.write(0, MTU + 8, false), MTU);
    target.node.engine.shared.keys.remove(target.node.keys.0);
    let last = Request::Write { to: None, is_last: true, immediate: None };
    assert_eq!(target.ask(1, last, 8), Some((1, Syndrome::Nak(Nak::Access))));
    assert_eq!(target.node.memory()[MTU - 1..][..2], [0xee, 0]);
}

#[test]
fn a_replay_is_answered_without_being_carried_out_and_never_ends_the_connection() {
    let mut target = Target::new();
    let (write, read) = (target.write(8, 8, true), Request::Read(target.extent(0, 8)));
    let add =
        target.frame(1, Verb::Request(Request::Atomic(target.node.at(0), Update::FetchAdd(5))), 0);
    target.ask(0, write, 8);
    let first_answer = target.give(&add);
    target.node.memory()[8..].fill(0);
    assert_eq!(target.give(&add), first_answer);
    target.ask(2, read, 0);
    // rxe would take an ACK of the read for its response.
    assert_eq!(target.ask(0, write, 8), Some((0, Syndrome::ACK)));
    assert_eq!(target.node.memory()[..16], *[5_u64, 0].map(u64::to_ne_bytes).as_flattened());

    assert_eq!(target.ask(2, Request::Read(target.extent(0, MEMORY)), 0), None);
    target.node.engine.shared.keys.remove(target.node.keys.0);
    assert_eq!(target.ask(2, read, 0), None);
    assert_eq!(target.ask(3, target.write(0, 0, true), 0), Some((3, Syndrome::ACK)));
}

#[test]
fn a_gap_gets_one_nak_for_each_time_that_the_peer_passes_it() {
    let mut target = Target::new();
    let nak = Some((0, Syndrome::Nak(Nak::Sequence)));
    let verdicts = [1, 2, 3, 1, 2].map(|psn| target.ask(psn, target.write(0, 8, true), 8));
    assert_eq!(verdicts, [nak, None, None, nak, None]);
    assert!(target.is_untouched());
}

#[test]
fn progress_is_acknowledged_before_a_nak_since_rxe_needs_that() {
    let mut target = Target::new();
    let write = Verb::Request(target.write(0, 8, true));
    target.wants_ack = false;
    let (unasking, ahead) = (target.frame(0, write, 8), target.frame(2, write, 8));
    assert!(target.give(&unasking).is_empty());
    let verdict =
        |psn, syndrome| (psn, Verb::Response(Response::Ack(Aeth { syndrome, messages: 1 })));
    assert_eq!(
        target.give(&ahead),
        [verdict(0, Syndrome::ACK), verdict(1, Syndrome::Nak(Nak::Sequence))]
    );
}

#[test]
fn a_read_whose_key_dies_is_refused_only_before_its_first_packet() {
    for (packets_sent, replies) in [(0, 1), (1, 0)] {
        let mut target = Target::new();
        let read = target.frame(0, Verb::Request(Request::Read(target.extent(0, 3 * MTU))), 0);
        target.node.engine.receive(NOW, &read);
        target.node.transmit(NOW, packets_sent);
        target.node.engine.shared.keys.remove(target.node.keys.0);
        let nak = Aeth { syndrome: Syndrome::Nak(Nak::Access), messages: 1 };
        assert_eq!(target.give(&[]), [(0, Verb::Response(Response::Ack(nak)))][..replies]);
    }
}

#[test]
fn a_read_that_is_repeated_before_it_is_answered_displaces_no_other() {
    let mut target = Target::new();
    let [a, b] =
        [0, 1].map(|psn| target.frame(psn, Verb::Request(Request::Read(target.extent(0, 8))), 0));
    target.node.engine.receive(NOW, &a);
    target.node.engine.receive(NOW, &b);
    assert!(target.give(&a).into_iter().map(|(psn, _)| psn).eq([0, 1]));
}

#[test]
fn a_message_that_overruns_the_completion_queue_is_not_acknowledged() {
    let mut target = Target::new();
    let acknowledged = (0..300).take_while(|&psn| {
        target.node.post_receive(target.qp, 0, [target.node.sge(0, 8)]);
        target.ask(psn, Request::Send { part: ONLY, immediate: None }, 8).is_some()
    });
    assert_eq!(acknowledged.count(), 256);
}

#[test]
fn a_response_that_does_not_fit_its_request_fails_it_and_writes_nothing() {
    let aeth = Aeth { syndrome: Syndrome::ACK, messages: 0 };
    let misfits = [
        (Response::Read(ONLY, aeth), 12),
        (Response::Read(ONLY, aeth), 4),
        (Response::Atomic(aeth, 1), 0),
    ];
    for (response, len) in misfits {
        let mut target = Target::new();
        let read = Operation::Read { into: &[target.node.sge(0, 8)], from: target.node.at(0) };
        target.node.post(NOW, target.qp, 0, SendFlags::SIGNALLED, read).unwrap();
        target.node.transmit(NOW, 8);
        // Neither an answer to what was never sent nor a bare ACK finishes a read.
        target.give(&target.frame(1, Verb::Response(response), len));
        target.give(&target.frame(0, Verb::Response(Response::Ack(aeth)), 0));
        assert!(target.node.completion().is_none());
        target.give(&target.frame(0, Verb::Response(response), len));
        assert_eq!(target.node.completion().unwrap().status(), Status::BadResponse);
        assert!(target.is_untouched());
    }
}
