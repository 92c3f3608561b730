//! Losing a rail under traffic, on the real BTLs. The PML's simulator tries the rarer moments.

use std::time::{Duration, Instant};

use byway::{Endpoint, Op, Rights, Transport};
use byway_verbs::Event;
use byway_verbs::fake::{Fabric, Model};

use crate::rig::{Side, assert_fails, config, eventually, loopback, noise, open_on, verbs};

const SILENCE: Duration = Duration::from_secs(4);
const LENGTHS: [usize; 6] = [8, 300_000, 5000, 3 << 20, 0, 40_000];

fn face([near, far]: [Endpoint; 2]) -> [Side; 2] {
    let addresses = [near.address(), far.address()];
    let sides = [Side::facing(near, &addresses[1]), Side::facing(far, &addresses[0])];
    sides.iter().for_each(|side| _ = side.transports_to(side.peer).unwrap());
    sides
}

/// Two sides with `count` verbs rails each, and then those of `more`. The near one's devices are
/// the even ones.
fn on_fabric(count: u8, more: &[Transport]) -> (Fabric, [Side; 2]) {
    let fabric = Fabric::new((0..2 * count).map(Model::roce));
    let open = |side| {
        let rails = (0..count).map(|rail| verbs(&fabric, 2 * rail + side)).collect();
        let mut config = config(more);
        config.silence_timeout = SILENCE;
        open_on(&config, rails)
    };
    let sides = face([0, 1].map(open));
    (fabric, sides)
}

fn first_device(side: &Side) -> String {
    side.transports_to(side.peer).unwrap().remove(0).split_off("verbs:".len())
}

/// Fails a side's first rail for good.
fn fail_first_rail(fabric: &Fabric, side: &Side) {
    fabric.raise(&first_device(side), Event::DeviceFailed);
}

fn fail_link(fabric: &Fabric, device: &str) {
    assert!(fabric.fail_queue_pair(fabric.queue_pairs(device)[0]));
}

fn failovers(side: &Side) -> u64 {
    side.counters().rails.iter().map(|rail| rail.failovers).sum()
}

/// Has messages, puts and accumulates under way when `cut` fails some `links`, and checks them all.
fn cut_under_traffic([near, far]: &[Side; 2], links: u64, cut: impl FnOnce()) {
    let (data, before) = (noise(1 << 20), failovers(near));
    let window = far.window(8 + 2 * data.len()).unwrap();
    let remote = near.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
    let start = |half| {
        near.put(&remote, 8 + half * data.len(), &data[..100]).unwrap();
        let rest = near.start_put(&remote, 108 + half * data.len(), data[100..].to_vec());
        near.accumulate(&remote, 0, Op::Sum, &[1_u64]).unwrap();
        let sends = LENGTHS.map(|len| [near, far].map(|it| it.start_send(it.tag(1), noise(len))));
        (rest, sends)
    };
    let first = start(0);
    cut();
    for (put, sends) in [first, start(1)] {
        LENGTHS.iter().for_each(|&len| [far, near].iter().for_each(|side| side.expect(1, len)));
        sends.into_iter().flatten().for_each(|send| _ = send.finish().0.unwrap());
        put.finish().0.unwrap();
    }
    near.flush(near.peer).unwrap();
    let mut found = vec![0_u8; window.size()];
    window.read(0, &mut found).unwrap();
    assert!(found == [&2_u64.to_le_bytes()[..], &data, &data].concat());
    eventually(|| [near, far].map(failovers) == [before + links; 2]);
}

#[test]
fn traffic_moves_from_verbs_to_verbs_and_then_to_the_tcp_that_stood_by() {
    let (fabric, sides @ [near, far]) = &on_fabric(2, &[loopback()]);
    cut_under_traffic(sides, 1, || fail_first_rail(fabric, near));
    assert_eq!(near.transports_to(near.peer).unwrap().len(), 1);
    assert_eq!(near.rail(0).fragment_bytes, 0, "TCP carried data while it stood by");

    cut_under_traffic(sides, 1, || fail_first_rail(fabric, far));
    assert_eq!(near.transports_to(near.peer).unwrap(), ["tcp:lo"]);
}

#[test]
fn eight_of_ten_cards_carry_and_tcp_still_stands_by() {
    let (fabric, sides @ [near, far]) = &on_fabric(10, &[loopback()]);
    let devices = near.transports_to(near.peer).unwrap();
    near.carry(far, 2 << 20);
    let carried = |rail| near.rail(rail).bulk_bytes + far.rail(rail).bulk_bytes > 0;
    assert_eq!((devices.len(), (1..=10).filter(|&rail| carried(rail)).count()), (8, 8));
    cut_under_traffic(sides, 8, || {
        devices.iter().for_each(|it| fabric.raise(&it["verbs:".len()..], Event::DeviceFailed))
    });
    assert_eq!(near.transports_to(near.peer).unwrap(), ["tcp:lo"]);
}

#[test]
fn a_rail_comes_back_each_time_and_takes_its_traffic_back_from_the_one_that_stood_by() {
    let (fabric, sides @ [near, far]) = &on_fabric(1, &[loopback()]);
    for device in ["fake0", "fake1", "fake0"] {
        cut_under_traffic(sides, 1, || fail_link(fabric, device));
        let is_back = |side: &Side| side.transports_to(side.peer).unwrap() != ["tcp:lo"];
        eventually(|| is_back(near) && is_back(far));
        let by_tcp = near.rail(0).fragment_bytes;
        near.carry(far, 5000);
        assert_eq!(near.rail(0).fragment_bytes, by_tcp);
    }
    assert!(far.protocols().resent + near.protocols().resent > 0);
}

#[test]
fn losing_every_rail_at_once_costs_only_a_pause() {
    let (fabric, sides) = &on_fabric(2, &[]);
    cut_under_traffic(sides, 2, || {
        ["fake0", "fake3"].into_iter().for_each(|it| fail_link(fabric, it))
    });
}

#[test]
fn a_lone_link_waits_for_its_port_to_come_back() {
    let (fabric, [near, far]) = &on_fabric(1, &[]);
    fabric.raise("fake0", Event::PortDown(1));
    std::thread::sleep(SILENCE / 20);
    near.carry(far, 300_000);
    assert_eq!((failovers(near), near.rail(0).links), (0, 1));
}

#[test]
fn the_peer_is_lost_when_no_rail_has_come_back_within_the_silence_timeout() {
    let (fabric, sides @ [near, _]) = &on_fabric(2, &[]);
    cut_under_traffic(sides, 1, || fail_first_rail(fabric, near));
    let start = Instant::now();
    fail_first_rail(fabric, near);
    for side in sides {
        assert_fails(side.recv(side.tag(2), &mut [0_u8]), &["lost peer", "no link came back"]);
        assert!(start.elapsed() > SILENCE);
    }
}

#[test]
fn nothing_stands_by_for_shared_memory() {
    let config = config(&[Transport::Sm, loopback()]);
    let [near, _] = &face([(); 2].map(|()| Endpoint::open(&config).unwrap()));
    assert_eq!([0, 1].map(|rail| near.rail(rail).links), [1, 0]);
}
