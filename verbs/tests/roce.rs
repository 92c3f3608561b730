//! The suite between two of Byway's own RoCE engines.

mod suite;

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Duration;

use byway_driver::testing::{Capture, Faults, MemoryPort};
use byway_driver::{Options, Port};
use byway_verbs::roce::{Progress, Roce};
use byway_verbs::*;
use suite::rig::*;

fn device(roce: Result<Roce>) -> Device<Roce> {
    Device::open(&roce.unwrap(), None, &PortOptions::default()).unwrap()
}

fn on(port: impl Port + 'static, n: u8, progress: Progress) -> Device<Roce> {
    device(Roce::on(Box::new(port), format!("192.0.2.{n}/24").parse().unwrap(), progress))
}

fn ports(mtu: usize) -> (MemoryPort, MemoryPort) {
    let mut options = Options::default();
    // A ring that is smaller than a window pushes back.
    (options.mtu, options.ring_size) = (Some(mtu), 8);
    MemoryPort::pair(&options, 0).unwrap()
}

fn threaded((a, b): (impl Port + 'static, impl Port + 'static)) -> Devices<Roce> {
    (on(a, 1, Progress::Thread), on(b, 2, Progress::Thread))
}

mod in_memory {
    crate::suite::instantiate!(on super::threaded(super::ports(1500)));
}

fn sockets(name: &str) -> Devices<Roce> {
    let open = || device(Roce::open(&name.parse().unwrap(), Progress::Thread));
    (open(), open())
}

mod on_udp_sockets {
    crate::suite::instantiate!(on super::sockets("udp/lo"));
}

mod over_ipv6 {
    crate::suite::instantiate!(on super::sockets("udp/lo@::1"));
}

#[test]
fn every_path_mtu_carries_traffic_under_loss() {
    for mtu in Mtu::ALL {
        // One byte less would not hold a write with an immediate value.
        let (a, b) = ports(mtu.bytes() as usize + 64);
        let faults = Faults { loss: 0.05, duplication: 0.05, reordering: 0.05, corruption: 0.05 };
        [a.wire(), b.wire()].iter().for_each(|wire| wire.set_faults(faults));
        let devices = threaded((a, b));
        assert_eq!(devices.0.port().mtu, mtu);
        suite::one_sided::a_write_and_a_read_need_no_call_by_the_target(&devices);
        let (mut a, mut b) = pair(&devices);
        b.receive(1, 0, 0);
        let data = Payload::Registered(&[a.sge(0, mtu.bytes() as usize)]);
        assert!(a.run(Operation::Write { data, to: b.at(0), immediate: Some(1) }).succeeded());
    }
}

#[test]
fn a_port_that_is_too_small_is_refused() {
    let roce = Roce::on(Box::new(ports(319).0), "192.0.2.1/24".parse().unwrap(), Progress::Caller);
    assert_says(roce, &["memory/0", "319", "at least 320"]);
}

#[test]
fn two_queue_pairs_on_one_port_reach_each_other_without_the_wire() {
    let device = on(ports(1500).0, 1, Progress::Thread);
    suite::one_sided::a_write_and_a_read_need_no_call_by_the_target(&(device.clone(), device));
}

#[test]
fn a_caller_that_sleeps_is_woken_to_serve_its_peer_and_to_send_again() {
    let (near, far) = ports(1500);
    let wire = near.wire();
    let (mut a, mut b) = pair(&(on(near, 1, Progress::Caller), on(far, 2, Progress::Thread)));
    let mut sleep_until = |is_over: &mut dyn FnMut(&mut End<Roce>) -> bool| {
        loop {
            a.cq.acknowledge().unwrap();
            a.cq.arm(Wake::Always).unwrap();
            if is_over(&mut a) {
                break;
            }
            assert!(readable(&a.cq, PATIENCE));
        }
    };
    sleep_until(&mut |a| {
        b.qp.post(1, SIGNALLED, write(&[b.stage(0, b"served")], a.at(0))).unwrap();
        true
    });
    sleep_until(&mut |a| a.bytes(0, 6) == b"served");

    wire.set_faults(Faults { loss: 1.0, ..Faults::default() });
    sleep_until(&mut |a| a.qp.post(2, SIGNALLED, write(&[a.sge(0, 6)], b.at(8))).is_ok());
    sleep_until(&mut |_| wire.injected().lost > 2);
    wire.set_faults(Faults::default());
    sleep_until(&mut |a| a.try_next().is_some_and(|completion| completion.succeeded()));
    assert_eq!(b.bytes(8, 6), b"served");
}

#[test]
fn users_of_one_engine_sleep_side_by_side_and_outlast_each_others_polling() {
    let (near, far) = ports(1500);
    let devices = (on(near, 1, Progress::Caller), on(far, 2, Progress::Thread));
    let ((mut sleeper, mut peer), mut other) = (pair(&devices), End::new(&devices.0));
    let doze = |end: &mut End<Roce>| {
        end.cq.acknowledge().unwrap();
        end.cq.arm(Wake::Always).unwrap();
        end.try_next()
    };
    // Neither's arming wakes the other, so both get to sleep once ARP is over.
    let is_quiet = |end: &End<Roce>| !readable(&end.cq, Duration::from_millis(20));
    assert!((0..100).any(|_| {
        doze(&mut sleeper);
        doze(&mut other);
        is_quiet(&sleeper) && is_quiet(&other)
    }));
    // This disarms the port, and the other is never heard from again.
    assert!(other.try_next().is_none());
    sleeper.receive(1, 0, 8);
    peer.qp.post(2, UNSIGNALLED, send(&[])).unwrap();
    while readable(&sleeper.cq, PATIENCE) {
        if let Some(completion) = doze(&mut sleeper) {
            return assert_eq!(completion.id(), 1);
        }
    }
    panic!("the sleeper was left asleep");
}

#[test]
fn tshark_decodes_every_kind_of_frame_and_finds_no_fault() {
    through_tshark(|n| format!("192.0.2.{n}/24"), "");
}

#[test]
fn tshark_decodes_them_over_ipv6_and_behind_a_vlan_tag() {
    through_tshark(|n| format!("2001:db8::{n}/64/vlan/100"), "100");
}

fn through_tshark(address: fn(u8) -> String, vlan: &str) {
    let (file, (a, b)) = (tempfile::NamedTempFile::new().unwrap(), ports(1500));
    let open = |port, n| device(Roce::on(port, address(n).parse().unwrap(), Progress::Thread));
    let wire = a.wire();
    let devices =
        (open(Box::new(Capture::create(a, file.path()).unwrap()), 1), open(Box::new(b), 2));
    suite::messages::a_send_fills_the_oldest_receive(&devices);
    suite::messages::an_empty_send_carries_its_immediate(&devices);
    suite::messages::a_send_waits_for_a_late_receive(&devices);
    suite::one_sided::a_write_and_a_read_need_no_call_by_the_target(&devices);
    suite::one_sided::a_write_with_an_immediate_completes_a_receive(&devices);
    suite::one_sided::atomics_return_the_old_value(&devices);
    suite::failures::a_revoked_remote_key_fails(&devices);
    let (mut a, mut b) = pair(&devices);
    (0..2).for_each(|id| b.receive(id, 0, 2000));
    let (list, to, immediate) = ([a.sge(0, 2000)], b.at(0), Some(1));
    let data = Payload::Registered(&list);
    a.run(Operation::Send { data, immediate });
    a.run(Operation::Write { data, to, immediate });
    a.run(Operation::Read { into: &[a.sge(0, 8)], from: to });
    // These bring reports.
    wire.set_faults(Faults { loss: 0.2, ..Faults::default() });
    (0..30).for_each(|_| _ = a.run(Operation::Write { data, to, immediate: None }));
    drop((a, b, devices));

    // RoCE has no UDP checksum. That dissector takes any empty send for a malformed message of its
    // own protocol.
    let arguments = "-n -o ip.check_checksum:TRUE -o udp.ignore_ipv6_zero_checksum:TRUE \
        --disable-protocol rpcordma -T fields \
        -e vlan.id -e infiniband.bth.opcode -e arp.opcode -e icmpv6.checksum.status \
        -e _ws.malformed -e _ws.expert.message -r";
    let output =
        Command::new("tshark").args(arguments.split_whitespace()).arg(file.path()).output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let mut opcodes = BTreeSet::new();
    for line in text.lines() {
        match line.split('\t').collect::<Vec<_>>()[..] {
            [tag, ..] if tag != vlan => panic!("tshark says {line:?}"),
            [_, "", "1" | "2", "", "", ""] | [_, "", "", "1", "", ""] => {}
            [_, opcode, "", "", "", ""] => _ = opcodes.insert(opcode.parse::<u8>().unwrap()),
            _ => panic!("tshark says {line:?}"),
        }
    }
    assert!(opcodes.iter().copied().eq(0..=20), "{opcodes:?}");
}
