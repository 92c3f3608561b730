//! The harness for frames. It takes every choice from its input, so it serves as a target in
//! `fuzz/` and as a seeded test.

use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use etherparse::PacketBuilder;

use super::rig::{DOMAIN, Node, OWN, Peer, place, place_on_ipv6};
use super::target::{MEMORY, MTU, NOW, Target};
use crate::roce::engine::Place;
use crate::roce::wire::*;
use crate::*;

/// The part of the memory that is open to the peer. It leaves a guard on each side.
const OPEN: Range<usize> = 1024..3072;

/// A packet of any kind, whose fields are nearly right.
fn packet(input: &mut Unstructured, target: &Target, key: RemoteKey) -> Result<Vec<u8>> {
    let mut len = || {
        let any = input.int_in_range(0..=3 * MTU)?;
        input.choose(&[0, 8, MTU, MTU, 2 * MTU, any]).copied()
    };
    let (payload, len) = (len()?, len()?);
    let address = match input.int_in_range(0..=19)? {
        19 => u64::MAX - 7,
        _ => target.node.at(input.int_in_range(0..=MEMORY - 1)? & !3).address,
    };
    let extent = Extent { at: RemoteAddress { address, key }, len: len as u32 };
    let part = Part { is_first: input.arbitrary()?, is_last: input.arbitrary()? };
    let immediate = (part.is_last && input.arbitrary()?).then_some(1);
    let not_ready = Syndrome::NotReady(input.int_in_range(0..=31)?);
    let syndrome = *input.choose(&[Syndrome::ACK, not_ready, Syndrome::Nak(Nak::Sequence)])?;
    let (aeth, to) = (Aeth { syndrome, messages: 0 }, part.is_first.then_some(extent));
    let (verb, payload) = match input.int_in_range(0..=7)? {
        0 => (Verb::Request(Request::Send { part, immediate }), payload),
        1 => (Verb::Request(Request::Write { to, is_last: part.is_last, immediate }), payload),
        2 => (Verb::Request(Request::Read(extent)), 0),
        3 => (Verb::Request(Request::Atomic(extent.at, Update::FetchAdd(1))), 0),
        4 => (Verb::Response(Response::Read(part, aeth)), payload),
        5 => (Verb::Response(Response::Atomic(aeth, 1)), 0),
        6 => (Verb::Response(Response::Ack(aeth)), 0),
        _ => (Verb::Congestion, 0),
    };
    let psn = input.int_in_range(0..=7_u32)?.wrapping_sub(1);
    if syndrome == Syndrome::Nak(Nak::Sequence) && matches!(verb, Verb::Response(Response::Ack(_)))
    {
        let lengths: [u8; 4] = input.arbitrary()?;
        let report = lengths.map(|len| [0, len % 4]);
        return Ok(target.frame_with(
            psn,
            verb,
            &report.as_flattened()[..input.int_in_range(0..=8)?],
        ));
    }
    Ok(target.frame(psn, verb, payload))
}

pub(super) fn ping([from, to]: [Place; 2]) -> Vec<u8> {
    let (start, mut frame) = (PacketBuilder::ethernet2(from.mac.0, to.mac.0), Vec::new());
    let written = match (from.network.addr(), to.network.addr()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => start
            .ipv4(from.octets(), to.octets(), 9)
            .icmpv4_echo_request(5, 6)
            .write(&mut frame, b"ping"),
        (IpAddr::V6(from), IpAddr::V6(to)) => start
            .ipv6(from.octets(), to.octets(), 9)
            .icmpv6_echo_request(5, 6)
            .write(&mut frame, b"ping"),
        _ => unreachable!("they have one IP version"),
    };
    written.expect("a vector has room");
    from.vlan.inspect(|&vlan| Tag { vlan, priority: 0 }.insert(&mut frame));
    frame
}

/// Changes a few bytes of the headers, or the length. Mostly it then mends the envelope and the ICRC.
fn damage(input: &mut Unstructured, envelope: &Envelope, frame: &mut Vec<u8>) -> Result<()> {
    for _ in 0..input.int_in_range(1..=3)? {
        match frame.get_mut(input.int_in_range(0..=99)?) {
            Some(byte) => *byte = input.arbitrary()?,
            None => frame.resize(input.int_in_range(0..=2 * frame.len())?, 0xee),
        }
    }
    if input.int_in_range(0..=7)? > 1 {
        *frame = mend(envelope, frame.get(envelope.len()..).unwrap_or_default());
    }
    Ok(())
}

/// Gives frames to an engine that has work of every kind under way. None may cause a panic, or a
/// write where the peer has no key. It says whether any got as far as writing.
pub fn packets(input: &mut Unstructured) -> Result<usize> {
    let tagged: fn(u8) -> Place = |n| Place { vlan: Some(5), ..place(n) };
    let place = *input.choose(&[place, place_on_ipv6, tagged])?;
    let (mut target, mut now) =
        (Target::of(*input.choose(&[Peer::Card, Peer::Engine])?, place), NOW);
    // The rig's own key opens everything, and a damaged packet could name it.
    target.node.engine.shared.keys.remove(target.node.keys.0);
    let keys = target.node.register_keys(OPEN, DOMAIN, Access::all());
    target.node.keys = keys;
    let (node, qp) = (&mut target.node, target.qp);
    let (list, from) = ([node.sge(OPEN.start, 2 * MTU)], node.at(0));
    node.post_receive(qp, 0, [node.sge(OPEN.end - MTU - 8, MTU + 8)]);
    let requests = [
        Operation::Read { into: &list, from },
        Operation::Send { data: Payload::Registered(&list), immediate: None },
        Operation::Write { data: Payload::Registered(&list), to: from, immediate: None },
        Operation::FetchAdd { at: from, add: 1, old: node.sge(OPEN.start, 8) },
    ];
    for _ in 0..3 {
        node.post(now, qp, 0, SendFlags::empty(), *input.choose(&requests)?).expect("it has room");
    }
    while !input.is_empty() {
        target.wants_ack = input.arbitrary()?;
        let mut frame = match input.int_in_range(0..=31)? {
            30 => ping([2, 1].map(place)),
            31 => Node::on(OWN, place(2), 1)
                .transmit(now, 1)
                .pop()
                .expect("a new host announces itself"),
            _ => packet(input, &target, keys.1)?,
        };
        if input.int_in_range(0..=3)? == 3 {
            damage(input, &target.envelope, &mut frame)?;
        }
        target.node.engine.receive(now, &frame);
        if input.int_in_range(0..=7)? == 7 {
            now = now.max(target.node.engine.deadline().min(now + Duration::from_secs(1)));
        }
        target.node.transmit(now, *input.choose(&[64, 2, 0])?);
    }
    let has_written = !target.is_untouched();
    target.node.memory()[OPEN].fill(0);
    assert!(target.is_untouched(), "a write went outside its key");
    Ok(has_written.into())
}

#[test]
fn random_packets_never_panic_or_write_where_they_have_no_key() {
    let run = |seed| {
        let mut bytes = [0; 1024];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        let outcome = std::panic::catch_unwind(|| packets(&mut Unstructured::new(&bytes)));
        outcome.unwrap_or_else(|_| panic!("a finding at seed {seed}")).unwrap_or(0)
    };
    let writes: usize = (0..3000).map(run).sum();
    assert!(writes > 300, "only {writes} runs got as far as writing");
}
