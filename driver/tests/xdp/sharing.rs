//! Several ports on one interface, in one process or in many.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use byway_driver::testing::Xdp;
use byway_driver::testing::traffic::{eventually, expect, send};
use byway_driver::{Options, Port};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::veth::{self, End};
use crate::{ROCE, frames_for, next_datagram, udp, wakes_for};

/// Those at which the copy to a ring buffer changes, for an MTU of 1500.
const LENS: [usize; 9] = [60, 64, 65, 255, 256, 257, 1152, 1153, 1514];

/// Sends to both ends of a port's numbers, and has that wake it.
#[track_caller]
fn reaches(from: &mut Xdp, to: &mut Xdp) {
    for qp in [to.queue_pairs().start, to.queue_pairs().end - 1] {
        let frames = frames_for(from, to, qp, LENS);
        wakes_for(from, to, &frames);
    }
}

fn all_reach_each_other(ports: &mut [Xdp]) {
    let count = ports.len();
    for (from, to) in (0..count * count).map(|pair| (pair / count, pair % count)) {
        if let Ok([from, to]) = ports.get_disjoint_mut([from, to]) {
            reaches(from, to);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn ports_on_both_sides_reach_each_other_as_they_come_and_go() {
    let (near, far) = veth::pair(1500, 1);
    let mut ports = vec![near.open(), near.open(), near.open(), far.open(), far.open()];
    let numbers = |ports: &[Xdp]| ports.iter().map(Xdp::queue_pairs).collect::<Vec<_>>();
    assert_eq!(numbers(&ports[..3]), [2..0x80_0000, 0x80_0000..0x81_0000, 0x81_0000..0x82_0000]);
    all_reach_each_other(&mut ports);

    ports.drain(..2);
    all_reach_each_other(&mut ports);
    // A child that another test is starting has copies of the closed sockets for a moment.
    for start in [2, 0x80_0000] {
        eventually("the seat was taken again", || {
            ports.push(near.open());
            ports.pop_if(|port| port.queue_pairs().start != start).is_none()
        });
    }
    all_reach_each_other(&mut ports);
    ports.clear();
    eventually("the programs went", || !near.has_program() && !far.has_program());
}

#[test]
#[ignore = "needs root"]
fn a_later_port_gets_frames_from_every_queue_and_at_either_hook() {
    for (mtu, len) in [(1500, 1400), (9000, 3798)] {
        let (near, far) = veth::pair(mtu, 4);
        let (mut first, mut second) = (far.open(), far.open());
        let mut datagram = vec![0; len];
        // The sender's kernel spreads these flows over the queues by their hash.
        for flow in 0..16 {
            datagram[len - 1] = flow;
            // The last is a vacant seat's.
            for seat in [0, 0x80, 0xff] {
                datagram[5] = seat;
                udp(&near, "198.51.100.1:0").send_to(&datagram, ROCE).unwrap();
                let port = if seat == 0x80 { &mut second } else { &mut first };
                assert_eq!(next_datagram(port), datagram);
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_ring_buffer_counts_what_it_drops_and_then_recovers() {
    let (near, far) = veth::pair(1500, 1);
    let mut options = Options::default();
    options.ring_size = 8;
    let (mut sender, _first, mut port) =
        (near.open(), far.open(), far.open_with(&options).unwrap());
    let frames = frames_for(&sender, &port, port.queue_pairs().start, [1514; 100]);
    // The ring buffer has 128 KiB, and each record 2,192 bytes.
    for round in 1..=3 {
        send(&mut sender, &frames);
        eventually("it overflowed", || port.counters().dropped == round * 41);
        expect(&mut port, &frames[..59]);
    }
}

#[test]
#[ignore = "needs root"]
fn ports_that_open_and_close_at_once_never_share_a_seat() {
    let (near, _far) = veth::pair(1500, 1);
    let taken = std::sync::Mutex::new(std::collections::HashSet::new());
    let mut options = Options::default();
    options.ring_size = 8;
    let churn = || {
        for _ in 0..5 {
            let port = near.open_with(&options).unwrap();
            assert!(taken.lock().unwrap().insert(port.queue_pairs()));
            std::thread::yield_now();
            taken.lock().unwrap().remove(&port.queue_pairs());
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(churn))));
    eventually("the program went", || !near.has_program());
}

const IS_VICTIM: &str = "XDP_TEST_VICTIM";

/// A process that has a port, and is stopped. It is killed when this is dropped.
struct Victim(Child);

impl Victim {
    fn at(end: &End) -> Self {
        end.enter();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--nocapture", "sharing::ports_go_on"])
            .env(IS_VICTIM, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("attached")));
        kill_process(Pid::from_child(&child), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&child)), WaitOptions::UNTRACED).unwrap();
        Self(child)
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn ports_go_on_while_others_are_stopped_and_killed_and_the_program_goes_with_the_last() {
    if std::env::var_os(IS_VICTIM).is_some() {
        let _port = Xdp::open(veth::NAME, &Options::default()).unwrap();
        println!("attached");
        // Stdin closes if the parent fails first.
        std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let (near, far) = veth::pair(1500, 1);
    let victims = [Victim::at(&far), Victim::at(&far)];
    let mut ports = vec![near.open(), far.open()];
    assert_eq!(ports[1].queue_pairs().start, 0x81_0000);
    // More than either victim has room for.
    for qp in [2, 0x80_0000] {
        let flood = frames_for(&ports[0], &ports[1], qp, [1514; 100]);
        (0..20).for_each(|_| send(&mut ports[0], &flood));
    }
    all_reach_each_other(&mut ports);

    drop(victims);
    all_reach_each_other(&mut ports);
    // They take the victims' seats, and nothing that was left in those.
    ports.extend([far.open(), far.open()]);
    assert_eq!(ports[2].queue_pairs().start, 2);
    all_reach_each_other(&mut ports);

    let last = Victim::at(&far);
    ports.clear();
    assert!(far.has_program());
    drop(last);
    eventually("the program went", || !far.has_program());
}
