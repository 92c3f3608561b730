//! Pairing the cards of two large hosts, each of whose rails is a network of its own.

use std::io::{Read, Seek};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use byway::{Config, Endpoint, PortOptions, RailChoice, RailState};
use byway_btl::DynBtl;
use byway_btl::testing::Quirks;
use byway_btl::verbs::Verbs;
use byway_verbs::Event;
use byway_verbs::fake::{Fabric, Model};

use crate::rig::isolation::alone;
use crate::rig::{MOMENT, Side, config, eventually, loopback, mock, open_on};

const IN_ORDER: [u8; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
const SHUFFLED: [u8; 8] = [3, 1, 7, 0, 2, 6, 4, 5];
/// A network that only one card is on.
const UNPLUGGED: u8 = 99;
/// The far host's cards are numbered from here.
const FAR: u8 = 10;
/// With these retry exponents, a probe fails after 0.1 s, or only after the connect timeout.
const SOON: u32 = 12;
const TOO_LATE: u32 = 31;

/// A host's cards, by the network that each is plugged into. All are on one IP subnet.
fn host(first: u8, networks: &[u8]) -> Vec<Model> {
    (first..).zip(networks).map(|(n, &network)| Model { network, ..Model::roce(n) }).collect()
}

/// Connects two hosts that also have TCP. The near one calls.
fn connect(hosts: [Vec<Model>; 2], retry_exponent: u32) -> (Fabric, [Side; 2]) {
    let (fabric, mut options) = (Fabric::new(hosts.concat()), PortOptions::default());
    options.retry_exponent = Some(retry_exponent);
    let rail = |card: &Model| -> Box<dyn DynBtl> {
        Box::new(Verbs::open(&fabric, Some(&card.info.name), &options).unwrap())
    };
    let sides = face(hosts.map(|cards| cards.iter().map(rail).collect()));
    (fabric, sides)
}

fn face(rails: [Vec<Box<dyn DynBtl>>; 2]) -> [Side; 2] {
    let mut config = config(&[loopback()]);
    config.connect_timeout = Duration::from_secs(7);
    let [near, far]: [Endpoint; 2] = rails.map(|rails| open_on(&config, rails));
    let (addresses, start) = ([near.address(), far.address()], Instant::now());
    let sides = [Side::facing(near, &addresses[1]), Side::facing(far, &addresses[0])];
    for side in &sides {
        // Only a poll finds that the fake's retries have run out.
        while side.within(MOMENT).transports_to(side.peer) == Err(byway::Error::TimedOut) {}
    }
    println!("connected in {:?}", start.elapsed());
    sides[0].carry(&sides[1], 1 << 20);
    sides
}

fn choices(side: &Side, state: RailState) -> Vec<RailChoice> {
    let all = side.monitor().rail_choices(side.peer).unwrap();
    all.into_iter().filter(|choice| choice.state == state).collect()
}

/// The places of a side's cards that are in this state, and of their partners, in the lanes' order.
fn pairs(side: &Side, state: RailState) -> Vec<(u8, u8)> {
    let place = |name: &str| Some(name.strip_prefix("verbs:fake")?.parse::<u8>().ok()? % FAR);
    let pair = |it: &RailChoice| Some((place(&it.rail)?, place(it.remote_rail.as_ref()?)?));
    choices(side, state).iter().filter_map(pair).collect()
}

/// Asserts that exactly the cards that share a network are paired, given the far host's networks.
#[track_caller]
fn assert_paired([near, far]: &[Side; 2], networks: &[u8]) {
    let plugged = networks.iter().zip(0..).filter(|(network, _)| **network < 8);
    let mut expected = Vec::from_iter(plugged.map(|(&network, place)| (network, place)));
    let mut ours = pairs(near, RailState::Active);
    let mut theirs = Vec::from_iter(pairs(far, RailState::Active).iter().map(|it| (it.1, it.0)));
    [&mut expected, &mut ours, &mut theirs].into_iter().for_each(|pairs| pairs.sort());
    assert_eq!([ours, theirs], [expected.clone(), expected]);
}

fn lost_probes(fabric: &Fabric) -> u64 {
    let counters = (0..8).filter_map(|n| fabric.counters(&format!("fake{n}")));
    counters.map(|it| it.peer_not_connected).sum()
}

#[test]
fn each_card_gets_its_counterpart_at_the_first_try_wherever_the_ranks_run() {
    let mut hosts = [host(0, &IN_ORDER), host(FAR, &IN_ORDER)];
    // No CPU is on this node. Card 5 is the near rank's nearest, and card 1 the far rank's.
    for (cards, distant, nearest) in [(0, 0..4, 5), (1, 4..8, 1)] {
        for (place, card) in hosts[cards].iter_mut().enumerate() {
            card.info.numa_node = distant.contains(&place).then_some(999);
            let depth = if place == nearest { 3 } else { 5 };
            card.info.pci_path = vec![card.info.name.clone(); depth];
        }
    }
    let (fabric, sides @ [near, far]) = &connect(hosts, TOO_LATE);
    assert_paired(sides, &IN_ORDER);
    assert_eq!(lost_probes(fabric), 0);
    let order = |side| Vec::from_iter(pairs(side, RailState::Active).iter().map(|it| it.0));
    assert_eq!(order(near), [5, 4, 6, 7, 1, 0, 2, 3]);
    assert_eq!(order(far), [1, 0, 2, 3, 5, 4, 6, 7]);
}

#[test]
fn a_card_that_is_missing_does_not_shift_the_others() {
    let mut hosts = [host(0, &IN_ORDER), host(FAR, &IN_ORDER)];
    for card in hosts.iter_mut().flatten() {
        card.info.pci_path = vec![format!("0000:{:02x}:00.0", card.network)];
    }
    hosts[1].remove(2);
    let (fabric, sides @ [near, _]) = &connect(hosts, TOO_LATE);
    assert_paired(sides, &[0, 1, UNPLUGGED, 3, 4, 5, 6, 7]);
    assert_eq!(lost_probes(fabric), 0);
    assert_eq!(choices(near, RailState::PassedOver)[0].rail, "verbs:fake2");
}

#[test]
fn a_shared_subnet_counts_for_more_than_a_position() {
    let mut hosts = [host(0, &IN_ORDER), host(FAR, &SHUFFLED)];
    for card in hosts.iter_mut().flatten() {
        card.info.ports[0].gids.iter_mut().for_each(|entry| entry.gid.0[13] = card.network);
    }
    let (fabric, sides) = &connect(hosts, TOO_LATE);
    assert_paired(sides, &SHUFFLED);
    assert_eq!(lost_probes(fabric), 0);
}

#[test]
fn a_miswired_host_gets_every_pair_before_any_probe_has_failed() {
    for networks in [SHUFFLED, [7, 6, 5, 4, 3, 2, 1, 0]] {
        let (fabric, sides) = &connect([host(0, &IN_ORDER), host(FAR, &networks)], TOO_LATE);
        assert_paired(sides, &networks);
        let devices = (0..8).flat_map(|n| [n, FAR + n]).map(|n| format!("fake{n}"));
        devices.for_each(|device| eventually(|| fabric.queue_pairs(&device).len() == 1));
    }
}

#[test]
fn a_dead_card_holds_nothing_up_and_joins_once_it_works() {
    for networks in [IN_ORDER, SHUFFLED] {
        let mut broken = networks;
        broken[3] = UNPLUGGED;
        let (fabric, sides) = &connect([host(0, &IN_ORDER), host(FAR, &broken)], TOO_LATE);
        assert_paired(sides, &broken);
        assert_eq!(pairs(&sides[0], RailState::Lost), [(networks[3], 3)]);
        for side in sides {
            let reason = choices(side, RailState::Lost).remove(0).reason.unwrap();
            assert!(reason.contains("unanswered"), "{reason}");
        }
        fabric.replug(&format!("fake{}", FAR + 3), networks[3]);
        eventually(|| sides.iter().all(|side| pairs(side, RailState::Active).len() == 8));
        assert_paired(sides, &networks);
        sides[0].carry(&sides[1], 1 << 20);
    }
}

#[test]
fn two_dead_cards_are_left_to_their_likeliest_partners() {
    let broken = [0, UNPLUGGED, 2, 3, 4, 5, UNPLUGGED, 7];
    let (_, sides) = &connect([host(0, &IN_ORDER), host(FAR, &broken)], SOON);
    assert_paired(sides, &broken);
    assert_eq!(pairs(&sides[0], RailState::Lost), [(1, 1), (6, 6)]);
}

#[test]
fn all_eight_lanes_come_back_each_time_that_their_ports_flap() {
    let (fabric, sides @ [near, far]) = &connect([host(0, &IN_ORDER), host(FAR, &IN_ORDER)], SOON);
    for flap in 1..=3 {
        (0..8).for_each(|n| fabric.raise(&format!("fake{n}"), Event::PortDown(1)));
        near.carry(far, 1 << 20);
        let is_back = |side: &Side| (1..=8).all(|rail| side.rail(rail).links == 1 + flap);
        eventually(|| sides.iter().all(is_back));
        assert_paired(sides, &IN_ORDER);
    }
}

#[test]
fn the_likeliest_pair_is_offered_again_when_it_times_out_at_either_end() {
    for end in [0, 1] {
        let quirks = [(); 2].map(|()| Quirks::default());
        quirks[end].probe.connect_timeouts.store(1, Relaxed);
        for side in &face(quirks.map(|it| vec![mock::<8>(&it)])) {
            // A lane that had opened as a spare would have a reason.
            let lane = choices(side, RailState::Active).remove(0);
            assert!(lane.rail.starts_with("mock") && lane.reason.is_none(), "{lane:?}");
        }
    }
}

#[test]
fn a_pair_that_keeps_timing_out_is_seldom_tried_while_the_peer_has_another() {
    for end in [0, 1] {
        let quirks = [(); 2].map(|()| Quirks::default());
        let probe = quirks[end].probe.clone();
        probe.connect_timeouts.store(100, Relaxed);
        let [near, far] = &face(quirks.map(|it| vec![mock::<8>(&it)]));
        // Any other spare would be tried four times in this while.
        std::thread::sleep(Duration::from_millis(500));
        near.carry(far, 8);
        assert_eq!(probe.connect_timeouts.load(Relaxed), 98);
    }
}

#[test]
fn a_rail_that_times_out_for_two_callers_sends_the_rest_to_tcp_until_it_works() {
    let (quirks, with_tcp) = (Quirks::default(), config(&[loopback()]));
    let server = open_on(&with_tcp, vec![mock::<8>(&quirks)]);
    let call = |config: &Config, expected: &str| {
        let caller = open_on(config, vec![mock::<8>(&Quirks::default())]);
        let side = Side::facing(caller, &server.address());
        assert_eq!(side.transports_to(side.peer).unwrap(), [expected]);
        side
    };
    let timeouts = &quirks.probe.connect_timeouts;
    // One caller's dead card, which is tried twice, costs the next caller nothing.
    timeouts.store(2, Relaxed);
    drop([call(&with_tcp, "tcp:lo"), call(&with_tcp, "mock:0")]);

    timeouts.store(100, Relaxed);
    let callers = [(); 12].map(|()| call(&with_tcp, "tcp:lo"));
    assert!(timeouts.swap(0, Relaxed) >= 97);
    // A caller with no other way is not put off, and shows that the rail works.
    let _lone = call(&config(&[]), "mock:0");
    eventually(|| callers.iter().all(|it| it.transports_to(it.peer).unwrap() == ["mock:0"]));
}

/// What this process writes to standard error during `work`.
fn warnings(work: impl FnOnce()) -> String {
    let usual = std::io::stderr().as_fd().try_clone_to_owned().unwrap();
    let (mut file, mut text) = (tempfile::tempfile().unwrap(), String::new());
    // SAFETY: this only changes where standard error leads, in a process that the test has to itself.
    let divert = |to: &dyn AsRawFd| assert_eq!(unsafe { libc::dup2(to.as_raw_fd(), 2) }, 2);
    divert(&file);
    work();
    divert(&usual);
    file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
    text
}

#[track_caller]
fn assert_one_warning(text: &str, cause: &str) {
    let parts = ["goes over tcp:lo, which is slower than verbs:fake", cause, "byway check --pairs"];
    assert!(text.lines().count() == 1 && parts.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn a_peer_that_no_card_reaches_is_warned_of_once() {
    alone(|| {
        let hosts = || [host(0, &[0, 1]), host(FAR, &[2, 3])];
        let text = warnings(|| (0..2).for_each(|_| drop(connect(hosts(), SOON))));
        assert_one_warning(&text, "retries exceeded");
    });
}

#[test]
fn a_caller_that_has_no_card_is_no_fault_and_does_not_hide_one() {
    alone(|| {
        let hosts = || [Vec::new(), host(FAR, &[0])];
        let text = warnings(|| (0..2).for_each(|_| drop(connect(hosts(), SOON))));
        assert_eq!(text.lines().count(), 1, "{text}");
        assert!(text.contains("the peer does not have it; if the peer should have RDMA"), "{text}");
        let text = warnings(|| drop(connect([host(0, &[0, 1]), host(FAR, &[2, 3])], SOON)));
        assert_one_warning(&text, "retries exceeded");
    });
}

#[test]
fn a_card_that_does_not_pair_is_warned_of_once_though_another_works() {
    alone(|| {
        let text = warnings(|| {
            let hosts = [host(0, &[0, 1]), host(FAR, &[0, UNPLUGGED])];
            let (_fabric, [near, far]) = &connect(hosts, SOON);
            eventually(|| {
                near.carry(far, 8);
                std::fs::metadata("/proc/self/fd/2").unwrap().len() > 0
            });
        });
        let parts = ["goes without verbs:fake1", "byway check --pairs"];
        assert!(text.lines().count() == 1 && parts.iter().all(|it| text.contains(it)), "{text}");
    });
}

#[test]
fn only_the_loss_of_the_last_card_is_warned_of() {
    alone(|| {
        let mut connected = None;
        let quiet = warnings(|| {
            drop(connect([Vec::new(), Vec::new()], SOON));
            let (fabric, [near, far]) =
                connected.insert(connect([host(0, &[0, 1]), host(FAR, &[0, 1])], SOON));
            fabric.raise("fake0", Event::DeviceFailed);
            near.carry(far, 1 << 20);
            eventually(|| near.rail(1).failovers + far.rail(1).failovers == 2);
        });
        assert_eq!(quiet, "");
        let (fabric, [near, far]) = &connected.unwrap();
        let text = warnings(|| {
            fabric.raise("fake1", Event::DeviceFailed);
            near.carry(far, 1 << 20);
            eventually(|| near.rail(2).failovers + far.rail(2).failovers == 2);
        });
        assert_one_warning(&text, "to its verbs:fake");
    });
}
