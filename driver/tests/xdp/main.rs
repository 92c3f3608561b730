//! AF_XDP on veth pairs, in network namespaces of the tests' own.

mod claims;
mod neighbours;
mod refusals;
mod sharing;
mod udp;
mod veth;

use std::net::UdpSocket;
use std::time::Duration;

use byway_driver::testing::traffic::{collect, eventually, expect, numbered, pooled, send, sleep};
use byway_driver::testing::{Xdp, conformance};
use byway_driver::{Armed, Options, Port};

const ROCE: &str = "198.51.100.2:4791";

fn with_mtu(mtu: usize) -> Options {
    let mut options = Options::default();
    options.mtu = Some(mtu);
    options
}

fn frames(from: &Xdp, to: &Xdp, count: u64, len: usize) -> Vec<Vec<u8>> {
    (0..count).map(|number| numbered(from.mac(), to.mac(), number, len)).collect()
}

/// Frames of these lengths for the queue pair number `qp`.
fn frames_for(
    from: &Xdp,
    to: &Xdp,
    qp: u32,
    lens: impl IntoIterator<Item = usize>,
) -> Vec<Vec<u8>> {
    let frame = |(number, len)| {
        let mut frame = numbered(from.mac(), to.mac(), number, len);
        frame[47..50].copy_from_slice(&qp.to_be_bytes()[1..]);
        frame
    };
    (0..).zip(lens).map(frame).collect()
}

/// Has a port go to sleep, and be woken by these frames.
#[track_caller]
fn wakes_for(from: &mut Xdp, to: &mut Xdp, frames: &[Vec<u8>]) {
    // Only the first arming may set a timer, which would hide a lost wake-up.
    assert_eq!([(); 2].map(|()| to.arm().unwrap()), [Armed::Quiet; 2]);
    send(from, frames);
    sleep(to);
    expect(to, frames);
}

fn udp(end: &veth::End, address: &str) -> UdpSocket {
    end.enter();
    let socket = UdpSocket::bind(address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket
}

#[track_caller]
fn kernel_delivers(from: &UdpSocket, to: &UdpSocket, datagram: &[u8]) {
    from.send_to(datagram, to.local_addr().unwrap()).unwrap();
    let mut buffer = [0; 8192];
    let len = to.recv(&mut buffer).unwrap();
    assert_eq!(&buffer[..len], datagram);
}

/// Sleeps until a frame arrives, and returns its UDP payload.
fn next_datagram(port: &mut Xdp) -> Vec<u8> {
    if port.arm().unwrap() == Armed::Quiet {
        sleep(port);
    }
    collect(port, 1).remove(0).split_off(42)
}

#[test]
#[ignore = "needs root"]
fn ports_conform() {
    let (near, far) = veth::pair(1500, 1);
    let (mut a, mut b) = (near.open(), far.open());
    assert_eq!((a.name(), a.mtu()), ("xdp/wire", 1500));
    let shown = near.ip("link show wire");
    assert!(shown.contains(&a.mac().to_string()) && !shown.contains("xdpgeneric"), "{shown}");
    conformance::check(&mut a, &mut b);
}

#[test]
#[ignore = "needs root"]
fn ports_conform_with_jumbo_frames_several_queues_and_small_rings() {
    let (near, far) = veth::pair(9000, 3);
    let mut options = Options::default();
    options.ring_size = 8;
    let (mut a, mut b) = (near.open_with(&options).unwrap(), far.open_with(&options).unwrap());
    assert_eq!(a.mtu(), 3826);
    conformance::check(&mut a, &mut b);
}

#[test]
#[ignore = "needs root"]
fn only_roce_is_taken_from_the_kernel() {
    let (near, far) = veth::pair(1500, 1);
    let mut port = far.open();
    let (sender, roce) = (udp(&near, "198.51.100.1:4791"), udp(&far, ROCE));
    // Each differs from 4791 in one byte, and the first also needs an answer to ARP.
    for other in ["198.51.100.2:4792", "198.51.100.2:5047"] {
        kernel_delivers(&sender, &udp(&far, other), b"for the kernel");
    }
    // RoCE is never fragmented.
    kernel_delivers(&sender, &roce, &[7; 4000]);

    sender.send_to(b"for the port", ROCE).unwrap();
    assert_eq!(next_datagram(&mut port), b"for the port");
    assert_eq!(port.counters().received, 1);
    drop(port);
    eventually("the program went", || !far.has_program());
    kernel_delivers(&sender, &roce, b"for the kernel again");
}

#[test]
#[ignore = "needs root"]
fn a_frame_that_is_almost_roce_is_not_taken() {
    let (near, far) = veth::pair(1500, 1);
    let (mut a, mut b) = (near.open(), far.open());
    let roce = frames(&a, &b, 1, 100);
    // The EtherType, IP options, a later fragment, and TCP.
    for (offset, value) in [(12, 0x81), (13, 0x06), (14, 0x46), (21, 1), (23, 6)] {
        let mut other = roce[0].clone();
        other[offset] = value;
        send(&mut a, &[other, roce[0][..41].to_vec(), roce[0].clone()]);
        expect(&mut b, &roce);
    }
}

#[test]
#[ignore = "needs root"]
fn frames_arrive_from_every_queue() {
    let (near, far) = veth::pair(1500, 4);
    let mut port = far.open();
    // The sender's kernel spreads these flows over the queues by their hash.
    for flow in 0..64 {
        udp(&near, "198.51.100.1:0").send_to(&[flow], ROCE).unwrap();
        assert_eq!(next_datagram(&mut port), [flow]);
    }
}

#[test]
#[ignore = "needs root"]
fn frames_that_are_too_long_or_find_no_buffer_are_counted() {
    let (near, far) = veth::pair(1500, 1);
    let mut options = with_mtu(1000);
    options.ring_size = 8;
    let (mut a, mut b) = (near.open(), far.open_with(&options).unwrap());
    let (long, short) = (frames(&a, &b, 1, 1015), frames(&a, &b, 34, 1014));
    send(&mut a, &[long, short.clone()].concat());
    eventually("the ring overflowed", || b.counters().dropped == 3);
    expect(&mut b, &short[..31]);
    assert_eq!(b.counters().dropped, 4);
}

#[test]
#[ignore = "needs root"]
fn an_interface_that_is_down_pushes_back_and_then_recovers() {
    let (near, far) = veth::pair(1500, 1);
    let (mut a, mut b) = (near.open(), far.open());
    let free = a.pool().available();
    near.ip("link set wire down");
    assert!(!a.is_link_up().unwrap());
    let frames = frames(&a, &b, 40, 100);
    let mut burst = pooled(&mut a, &frames);
    assert_eq!(a.transmit(&mut burst).unwrap(), 32);
    assert_eq!(a.transmit(&mut burst).unwrap(), 0);
    assert_eq!(a.arm().unwrap(), Armed::Quiet);

    near.ip("link set wire up");
    eventually("the link came up", || a.is_link_up().unwrap() && b.is_link_up().unwrap());
    sleep(&a);
    eventually("every frame left", || {
        a.transmit(&mut burst).unwrap();
        a.pool().available() == free
    });
    expect(&mut b, &frames);
}

#[test]
#[ignore = "needs root"]
fn transmitting_on_a_deleted_interface_is_an_error() {
    let (near, far) = veth::pair(1500, 1);
    let (ports, peer) = ([near.open(), near.open()], far.open());
    near.ip("link delete wire");
    for mut port in ports {
        let frames = frames(&port, &peer, 1, 100);
        let mut burst = pooled(&mut port, &frames);
        let error = port.transmit(&mut burst).unwrap_err().to_string();
        assert!(error.starts_with("xdp/wire: the interface has gone"), "{error}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_port_that_has_been_polled_for_a_while_still_wakes() {
    let (near, far) = veth::pair(1500, 1);
    let (mut sender, ports) = (near.open(), [far.open(), far.open()]);
    for mut port in ports {
        for count in [1, 100, 1, 100, 1] {
            let frames = frames_for(&sender, &port, port.queue_pairs().start, vec![100; count]);
            wakes_for(&mut sender, &mut port, &frames);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_burst_of_a_thousand_frames_waits_for_a_busy_program() {
    let (near, far) = veth::pair(1500, 1);
    let (mut sender, ports) = (near.open(), [far.open(), far.open()]);
    for mut port in ports {
        let burst = frames_for(&sender, &port, port.queue_pairs().start, [1100; 1000]);
        burst.chunks(100).for_each(|frames| send(&mut sender, frames));
        expect(&mut port, &burst);
    }
}
