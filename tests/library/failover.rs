//! Losing a rail under traffic, on the real BTLs. The PML's simulator tries the rarer moments.

use std::sync::mpsc;
use std::time::Duration;

use byway::{Config, Endpoint, Error, Listen, Op, Rights, Transport};
use byway_verbs::fake::{Fabric, Model};
use rustix::thread::{UnshareFlags, gettid, unshare_unsafe};

use crate::rig::{Side, config, eventually, loopback, noise, open_on, verbs};
use crate::sandbox::{in_own_network, ip};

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
        open_on(&config(more), rails)
    };
    let sides = face([0, 1].map(open));
    (fabric, sides)
}

/// Fails the queue pair of a side's first rail.
fn fail_first_rail(fabric: &Fabric, side: &Side) {
    let name = side.transports_to(side.peer).unwrap().remove(0);
    assert!(fabric.fail_queue_pair(fabric.queue_pairs(&name["verbs:".len()..])[0]));
}

fn failovers(side: &Side) -> u64 {
    side.counters().rails.iter().map(|rail| rail.failovers).sum()
}

/// Has messages, puts and accumulates under way when `cut` is called, and checks them all.
fn cut_under_traffic([near, far]: &[Side; 2], cut: impl FnOnce()) {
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
    eventually(|| [near, far].map(failovers) == [before + 1; 2]);
}

#[test]
fn traffic_moves_from_verbs_to_verbs_and_then_to_the_tcp_that_stood_by() {
    let (fabric, sides @ [near, far]) = &on_fabric(2, &[loopback()]);
    cut_under_traffic(sides, || fail_first_rail(fabric, near));
    assert_eq!(near.transports_to(near.peer).unwrap().len(), 1);
    assert_eq!(near.rail(0).fragment_bytes, 0, "TCP carried data while it stood by");

    cut_under_traffic(sides, || fail_first_rail(fabric, far));
    assert_eq!(near.transports_to(near.peer).unwrap(), ["tcp:lo"]);
    assert!(far.protocols().resent + near.protocols().resent > 0);
}

#[test]
fn losing_the_last_rail_is_losing_the_peer() {
    let (fabric, sides @ [near, _]) = &on_fabric(2, &[]);
    cut_under_traffic(sides, || fail_first_rail(fabric, near));
    fail_first_rail(fabric, near);
    for side in sides {
        let outcome = side.recv(side.tag(2), &mut [0_u8]);
        assert!(matches!(outcome, Err(Error::PeerLost { .. })), "{outcome:?}");
    }
}

#[test]
fn nothing_stands_by_for_shared_memory() {
    let config = config(&[Transport::Sm, loopback()]);
    let [near, _] = &face([(); 2].map(|()| Endpoint::open(&config).unwrap()));
    assert_eq!([0, 1].map(|rail| near.rail(rail).links), [1, 0]);
}

/// Opens an endpoint on the `n`th host, whose control channel takes the last of three wires.
fn open_on_host(n: u8) -> Endpoint {
    for wire in 0..3 {
        ip(&format!("address add 10.77.{wire}.{n}/24 dev wire{wire}"));
        ip(&format!("link set wire{wire} up"));
    }
    eventually(|| {
        let interfaces = byway_btl::tcp::interfaces().unwrap();
        interfaces.iter().filter(|it| it.name.starts_with("wire")).count() == 3
    });
    let mut config: Config = config(&[0, 1].map(|n| Transport::Tcp(Some(format!("wire{n}")))));
    config.listen = Listen::At(format!("10.77.2.{n}:7000").parse().unwrap());
    config.silence_timeout = Duration::from_secs(4);
    Endpoint::open(&config).unwrap()
}

#[test]
fn tcp_rails_that_are_cut_with_no_word_are_given_up_one_after_the_other() {
    in_own_network(|| {
        let (first, (wired, is_wired)) = (gettid().as_raw_pid(), mpsc::channel());
        let second = std::thread::spawn(move || {
            // SAFETY: only unsharing the descriptor table is hazardous.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            for n in 0..3 {
                ip(&format!("link add wire{n} type veth peer name wire{n} netns {first}"));
            }
            wired.send(()).unwrap();
            open_on_host(2)
        });
        is_wired.recv().unwrap();
        let sides @ [near, _] = &face([open_on_host(1), second.join().unwrap()]);
        // The frames still leave, for a card that does not exist.
        let cut = || {
            let name = near.transports_to(near.peer).unwrap().remove(0);
            let n = &name["tcp:wire".len()..];
            ip(&format!("neighbour replace 10.77.{n}.2 lladdr 02:00:00:00:00:99 dev wire{n}"));
        };
        cut_under_traffic(sides, cut);
        assert!(near.protocols().resent > 0);

        cut();
        near.send(near.tag(2), &[0_u8]).unwrap();
        // Either end may be the first to give up, and then it hangs up on the other.
        let errors = sides.each_ref().map(|side| side.recv(side.tag(3), &mut [0_u8]).unwrap_err());
        assert!(errors.iter().any(|it| it.to_string().contains("no answer for 4s")), "{errors:?}");
    });
}
