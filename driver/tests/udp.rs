//! UDP sockets on the loopback interface.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use byway_driver::testing::traffic::eventually;
use byway_driver::udp::{Route, Udp};
use byway_driver::{Armed, Error};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const ADDRESSES: [&str; 2] = ["127.0.0.1", "::1"];

fn open(address: &str) -> Udp {
    Udp::open("lo", Some(address.parse().unwrap())).unwrap()
}

fn route(from: &mut Udp, to: SocketAddr) -> Route {
    Route { from: from.lend_source(), to, traffic_class: 0x6a, may_segment: true }
}

fn send(udp: &mut Udp, route: Route, datagrams: &[Vec<u8>]) {
    datagrams.iter().for_each(|bytes| udp.push(route, bytes.len()).copy_from_slice(bytes));
    udp.flush();
}

fn expect(udp: &mut Udp, route: Route, datagrams: &[Vec<u8>]) {
    let mut arrived = Vec::new();
    eventually("every datagram arrived", || {
        udp.receive(|datagram| {
            let sender = (datagram.from.ip(), datagram.from.port(), datagram.traffic_class);
            assert_eq!(sender, (route.to.ip(), route.from, route.traffic_class));
            arrived.push(datagram.bytes.to_vec());
        })
        .unwrap();
        arrived.len() >= datagrams.len()
    });
    assert!(arrived == datagrams);
}

fn of_lengths(lengths: impl IntoIterator<Item = usize>) -> Vec<Vec<u8>> {
    lengths.into_iter().zip((0..251).cycle()).map(|(len, byte)| vec![byte; len]).collect()
}

#[test]
fn sockets_share_an_address_and_carry_every_length_and_traffic_class() {
    let first = Udp::open("lo", None).unwrap();
    assert!(first.is_link_up().unwrap() && first.mtu().unwrap() > 4200);
    assert_eq!(first.network().to_string(), "127.0.0.1/8");
    for address in ADDRESSES {
        let (mut a, mut b) = (open(address), open(address));
        assert_ne!(a.local(), b.local());
        let (route, mut random) = (route(&mut a, b.local()), fastrand::Rng::with_seed(1));
        for traffic_class in 0..=255 {
            let (route, len) = (Route { traffic_class, ..route }, random.usize(2..4200));
            let datagrams =
                of_lengths((0..20).map(|_| [len, len, len, len - 1, 1][random.usize(..5)]));
            send(&mut a, route, &datagrams);
            expect(&mut b, route, &datagrams);
        }
    }
}

#[test]
fn a_train_is_as_long_as_the_kernel_allows_and_an_ordinary_socket_sees_its_datagrams() {
    let (mut udp, socket) = (open("127.0.0.1"), UdpSocket::bind("127.0.0.1:0").unwrap());
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let route = route(&mut udp, socket.local_addr().unwrap());
    let cases = [
        (true, [vec![4112; 14], vec![20]].concat(), 1),
        (true, vec![4112; 16], 2),
        (true, vec![24; 65], 2),
        (true, vec![24, 20, 20], 2),
        (true, vec![20, 24], 2),
        (false, vec![24; 3], 3),
    ];
    for (may_segment, lengths, sends) in cases {
        let (before, datagrams) = (udp.sends(), of_lengths(lengths));
        send(&mut udp, Route { may_segment, ..route }, &datagrams);
        assert_eq!(udp.sends() - before, sends);
        for datagram in datagrams {
            let mut buffer = [0; 5000];
            let len = socket.recv(&mut buffer).unwrap();
            assert_eq!(buffer[..len], datagram);
        }
    }
}

#[test]
fn flows_have_a_source_port_each_up_to_32_and_the_last_to_leave_one_closes_it() {
    let mut udp = open("127.0.0.1");
    let ports: Vec<_> = (0..64).map(|_| udp.lend_source()).collect();
    let distinct = |ports: &[u16]| BTreeSet::from_iter(ports).len();
    assert_eq!([&ports[..32], &ports[32..], &ports].map(distinct), [32; 3]);
    let is_free = || UdpSocket::bind(("127.0.0.1", ports[0])).is_ok();
    udp.return_source(ports[0]);
    assert!(!is_free());
    udp.return_source(ports[0]);
    eventually("the port was free", is_free);
}

#[test]
fn a_datagram_that_cannot_be_sent_is_lost_alone() {
    let (mut a, mut b) = (open("127.0.0.1"), open("127.0.0.1"));
    let (route, datagrams) = (route(&mut a, b.local()), of_lengths([5, 5]));
    // The kernel refuses port 0.
    let nowhere = Route { to: SocketAddr::new(route.to.ip(), 0), ..route };
    for bytes in &datagrams {
        a.push(nowhere, 5).fill(9);
        a.push(route, 5).copy_from_slice(bytes);
    }
    a.flush();
    expect(&mut b, route, &datagrams);
}

#[test]
fn what_finds_no_room_is_counted() {
    let (mut a, b) = (open("127.0.0.1"), open("127.0.0.1"));
    let (route, datagrams) = (route(&mut a, b.local()), of_lengths([4000; 64]));
    assert_eq!(b.dropped(), 0);
    eventually("the socket overflowed", || {
        send(&mut a, route, &datagrams);
        b.dropped() > 0
    });
}

#[test]
fn a_sleeper_wakes_for_a_datagram() {
    let is_signalled = |udp: &Udp| {
        poll(&mut [PollFd::new(&udp.signal(), PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    };
    let (mut a, mut b) = (open("127.0.0.1"), open("127.0.0.1"));
    let (route, datagrams) = (route(&mut a, b.local()), of_lengths([4]));
    for _ in 0..2 {
        assert!(b.arm().unwrap() == Armed::Quiet && !is_signalled(&b));
        send(&mut a, route, &datagrams);
        eventually("it was signalled", || is_signalled(&b));
        assert_eq!(b.arm().unwrap(), Armed::Busy);
        expect(&mut b, route, &datagrams);
    }
}

#[test]
fn an_unknown_interface_or_address_is_refused_with_the_remedy() {
    let unknown = Udp::open("nowhere0", None).unwrap_err();
    assert!(matches!(unknown, Error::Unusable { .. }));
    assert_eq!(unknown.to_string(), "udp/nowhere0: there is no such interface; see `ip link`");
    let foreign = Udp::open("lo", Some(IpAddr::from([192, 0, 2, 1]))).unwrap_err().to_string();
    assert!(foreign.starts_with("udp/lo: ") && foreign.contains("192.0.2.1"), "{foreign}");
}
