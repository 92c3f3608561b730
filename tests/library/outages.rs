//! Networks that go away and come back, between two hosts that are network namespaces.

use std::sync::mpsc;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use byway::{Endpoint, Listen, Tag};
use rustix::thread::{UnshareFlags, gettid, unshare_unsafe};

use crate::rig::{Side, assert_fails, config, eventually, noise};
use crate::sandbox::{in_own_network, ip};

const SILENCE: Duration = Duration::from_secs(4);
const OUTAGE: Duration = Duration::from_millis(3300);
const TWO_RAILS: &str = "tcp:wire0,tcp:wire1";
/// The last of three wires, for a control channel that shares none with a rail.
const APART: u8 = 2;

#[derive(Clone, Copy)]
enum Cut {
    /// Our interface is down, and the other host has no carrier.
    Interface,
    /// The frames still leave, for a card that does not exist.
    Silent,
}

impl Cut {
    fn begin(self, wire: u8) {
        ip(&match self {
            Self::Interface => format!("link set wire{wire} down"),
            Self::Silent => {
                format!("neighbour replace 10.77.{wire}.2 lladdr 02:00:00:00:00:99 dev wire{wire}")
            }
        });
    }

    fn end(self, wire: u8) {
        ip(&match self {
            Self::Interface => format!("link set wire{wire} up"),
            Self::Silent => format!("neighbour delete 10.77.{wire}.2 dev wire{wire}"),
        });
    }

    /// Runs `meanwhile` while a wire is cut for a time just short of the silence timeout.
    fn passes(self, wire: u8, meanwhile: impl FnOnce()) {
        self.begin(wire);
        scope(|threads| {
            threads.spawn(|| {
                sleep(OUTAGE);
                self.end(wire);
            });
            meanwhile();
        });
    }
}

fn open_on_host(n: u8, rails: &str, control: u8) -> Endpoint {
    for wire in 0..3 {
        ip(&format!("address add 10.77.{wire}.{n}/24 dev wire{wire}"));
        ip(&format!("link set wire{wire} up"));
    }
    eventually(|| {
        let interfaces = byway_btl::tcp::interfaces().unwrap();
        interfaces.iter().filter(|it| it.name.starts_with("wire")).count() == 3
    });
    let mut config = config(&Vec::from_iter(rails.split(',').map(|it| it.parse().unwrap())));
    config.listen = Listen::At(format!("10.77.{control}.{n}:7000").parse().unwrap());
    config.silence_timeout = SILENCE;
    Endpoint::open(&config).unwrap()
}

/// Runs `test` facing a host that echoes, and to which it is not yet connected. The control channel
/// will take the wire `control`.
fn facing_an_echo(rails: &'static str, control: u8, test: impl FnOnce(&Side)) {
    in_own_network(|| {
        let (first, (wired, is_wired)) = (gettid().as_raw_pid(), mpsc::channel());
        std::thread::spawn(move || {
            // SAFETY: only unsharing the descriptor table is hazardous.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            for n in 0..3 {
                ip(&format!("link add wire{n} type veth peer name wire{n} netns {first}"));
            }
            wired.send(None).unwrap();
            let echo = open_on_host(2, rails, control);
            wired.send(Some(echo.address())).unwrap();
            while let Ok((bytes, status)) = echo.recv_vec(Tag(1), 1 << 20) {
                let _gone = echo.send((status.source, Tag(1)), &bytes[..]);
            }
        });
        is_wired.recv().unwrap();
        test(&Side::facing(open_on_host(1, rails, control), &is_wired.recv().unwrap().unwrap()));
    });
}

fn echo(side: &Side) {
    for len in [8, 5000, 300_000] {
        side.send(side.tag(1), &noise(len)[..]).unwrap();
        side.expect(1, len);
    }
}

/// Waits until both rails serve the peer, and checks that both carry its traffic.
fn await_both_rails(side: &Side) {
    eventually(|| side.transports_to(side.peer).unwrap().len() == 2);
    let carried = || [0, 1].map(|rail| side.rail(rail).bulk_bytes);
    let before = carried();
    eventually(|| {
        echo(side);
        carried().iter().zip(before).all(|(&now, before)| now > before)
    });
}

fn outlasts_each_cut(rails: &'static str) {
    facing_an_echo(rails, 0, |side| {
        for cut in [Cut::Silent, Cut::Interface] {
            echo(side);
            cut.passes(0, || echo(side));
            // The control channel, which shared the wire, must have lived too.
            sleep(SILENCE / 2);
        }
        echo(side);
    });
}

#[test]
fn an_outage_of_a_lone_tcp_rail_costs_a_pause() {
    outlasts_each_cut("tcp");
}

#[test]
fn an_outage_of_a_lone_roce_rail_costs_a_pause() {
    outlasts_each_cut("verbs:udp/wire0");
}

#[test]
fn a_rail_that_flapped_carries_traffic_again_and_outlives_the_other() {
    facing_an_echo(TWO_RAILS, 0, |side| {
        for cut in [Cut::Silent, Cut::Interface] {
            await_both_rails(side);
            cut.passes(0, || {
                eventually(|| {
                    echo(side);
                    side.transports_to(side.peer).unwrap() == ["tcp:wire1"]
                })
            });
        }
        await_both_rails(side);
        Cut::Silent.begin(1);
        eventually(|| {
            echo(side);
            side.transports_to(side.peer).unwrap() == ["tcp:wire0"]
        });
        assert!(side.protocols().resent > 0);
    });
}

#[test]
fn a_call_waits_out_an_outage() {
    facing_an_echo("tcp", 0, |side| Cut::Interface.passes(0, || echo(side)));
}

#[test]
fn a_wire_up_waits_out_an_outage_of_its_only_rail() {
    facing_an_echo("verbs:udp/wire0", APART, |side| Cut::Silent.passes(0, || echo(side)));
}

#[test]
fn a_rail_that_was_down_while_connecting_is_used_once_it_is_back() {
    facing_an_echo(TWO_RAILS, APART, |side| {
        Cut::Interface.begin(0);
        echo(side);
        assert_eq!(side.transports_to(side.peer).unwrap(), ["tcp:wire1"]);
        Cut::Interface.end(0);
        await_both_rails(side);
    });
}

fn is_lost_for_a_lasting_cut(rails: &'static str, phrase: &str) {
    facing_an_echo(rails, APART, |side| {
        echo(side);
        let start = Instant::now();
        [0, 1].into_iter().for_each(|wire| Cut::Silent.begin(wire));
        side.send(side.tag(1), &[0_u8]).unwrap();
        assert_fails(side.recv(side.tag(1), &mut [0_u8]), &["lost peer", phrase]);
        assert!(start.elapsed() > SILENCE);
    });
}

#[test]
fn a_lasting_cut_of_a_lone_rail_loses_the_peer() {
    is_lost_for_a_lasting_cut("tcp:wire0", "no answer for 4s");
}

#[test]
fn a_lasting_cut_of_every_rail_loses_the_peer() {
    is_lost_for_a_lasting_cut(TWO_RAILS, "no link came back within 4s");
}
