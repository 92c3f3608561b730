//! UDP ports on the loopback interface.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use byway_driver::testing::traffic::{
    collect, eventually, expect, is_signalled, pooled, send, sleep,
};
use byway_driver::udp::Udp;
use byway_driver::{Armed, Error, Gathered, Options, Port};
use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder};

fn open() -> Udp {
    Udp::open("lo", &Options::default()).unwrap()
}

fn with_mtu(mtu: usize) -> byway_driver::Result<Udp> {
    let mut options = Options::default();
    options.mtu = Some(mtu);
    Udp::open("lo", &options)
}

/// A frame, exactly as the port that is bound to `to` should receive it.
fn frame(from: &Udp, to: u16, tos: u8, payload: &[u8]) -> Vec<u8> {
    let host = Ipv4Addr::LOCALHOST.octets();
    let mut ip = Ipv4Header::new(0, 64, IpNumber::UDP, host, host).unwrap();
    (ip.dscp, ip.ecn) = ((tos >> 2).try_into().unwrap(), (tos & 3).try_into().unwrap());
    let mut frame = Vec::new();
    PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], from.mac().0)
        .ip(IpHeaders::Ipv4(ip, Default::default()))
        .udp(from.udp_port(), to)
        .write(&mut frame, payload)
        .unwrap();
    // The UDP checksum.
    frame[40..42].fill(0);
    frame
}

#[test]
fn ports_share_an_address_and_carry_every_length_and_tos() {
    let (mut a, mut b) = (open(), open());
    assert_eq!((a.name(), a.mtu()), ("udp/lo", 4200));
    assert!(a.is_link_up().unwrap());
    assert_eq!(a.network().to_string(), "127.0.0.1/8");
    assert_ne!(a.udp_port(), b.udp_port());
    let free = a.pool().available();
    let bytes: Vec<u8> = (0..4200 - 28).map(|index| (index % 251) as u8).collect();
    let frames: Vec<_> =
        (0..=bytes.len()).map(|len| frame(&a, b.udp_port(), len as u8, &bytes[..len])).collect();
    for burst in frames.chunks(16) {
        send(&mut a, burst);
        expect(&mut b, burst);
    }
    assert_eq!(a.counters().transmit_doorbells, frames.chunks(16).len() as u64);
    assert_eq!(a.counters().transmitted_bytes, b.counters().received_bytes);
    assert_eq!((a.pool().available(), b.pool().available()), (free, free));
}

#[test]
fn a_gathered_frame_reaches_an_ordinary_socket_without_its_padding() {
    let (mut port, socket) = (open(), UdpSocket::bind("127.0.0.1:0").unwrap());
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let whole = frame(&port, socket.local_addr().unwrap().port(), 0, b"payload, end");
    let wrapper = port.pool().copy(&[&whole[..42], b", end", &[0; 6]].concat()).unwrap();
    // SAFETY: the bytes are static.
    let mapping = unsafe { port.map(b"payload".as_slice()) }.unwrap();
    let payload = mapping.payload(0, 7).unwrap();
    let mut burst = vec![Gathered { wrapper, header_len: 42, payload }];
    // SAFETY: as above.
    assert_eq!(unsafe { port.transmit_gathered(&mut burst) }.unwrap(), 1);
    assert_eq!(port.released().unwrap(), 1);
    let mut buffer = [0; 64];
    let (len, from) = socket.recv_from(&mut buffer).unwrap();
    assert_eq!((&buffer[..len], from.port()), (&whole[42..], port.udp_port()));
}

#[test]
fn a_frame_that_cannot_be_sent_is_lost_alone() {
    let (mut a, mut b) = (open(), open());
    let free = a.pool().available();
    let good = frame(&a, b.udp_port(), 0, b"good");
    let (mut arp, mut tcp) = (good.clone(), good.clone());
    (arp[13], tcp[23]) = (6, 6);
    // The kernel refuses port 0.
    for bad in [frame(&a, 0, 0, b"bad"), arp, tcp, good[..14].into(), good[..44].into()] {
        send(&mut a, &[bad.clone(), good.clone(), bad.clone(), bad, good.clone()]);
        expect(&mut b, &[good.clone(), good.clone()]);
    }
    assert_eq!((collect(&mut b, 1).len(), a.pool().available()), (0, free));
}

#[test]
fn datagrams_that_are_too_long_or_find_no_room_are_counted() {
    let (mut a, mut b) = (open(), with_mtu(1028).unwrap());
    let [long, short] = [1001, 1000].map(|len| frame(&a, b.udp_port(), 0, &vec![7; len]));
    send(&mut a, &[long, short.clone()]);
    expect(&mut b, std::slice::from_ref(&short));
    assert_eq!((b.counters().received, b.counters().dropped), (1, 1));
    eventually("the socket overflowed", || {
        send(&mut a, &vec![short.clone(); 64]);
        b.counters().dropped > 1
    });
}

#[test]
fn a_datagram_waits_while_the_program_holds_every_buffer() {
    let (mut a, mut b) = (open(), open());
    let mut held: Vec<_> = std::iter::from_fn(|| b.pool().take(0)).collect();
    let frames = [frame(&a, b.udp_port(), 0, b"patient")];
    send(&mut a, &frames);
    sleep(&b);
    assert!(collect(&mut b, 1).is_empty());
    b.pool().give(held.pop().unwrap());
    expect(&mut b, &frames);
}

#[test]
fn a_port_wakes_for_a_datagram_and_for_the_rest_of_a_burst() {
    let (mut a, mut b) = (open(), open());
    assert_eq!(b.arm().unwrap(), Armed::Quiet);
    assert!(!is_signalled(&b, Duration::ZERO));
    let frames = vec![frame(&a, b.udp_port(), 0, b"wake"); 65];
    let mut burst = pooled(&mut a, &frames);
    assert_eq!(a.transmit(&mut burst).unwrap(), 64);
    assert_eq!(a.arm().unwrap(), Armed::Busy);
    assert_eq!(a.transmit(&mut burst).unwrap(), 1);
    sleep(&b);
    assert_eq!(b.arm().unwrap(), Armed::Busy);
    expect(&mut b, &frames);
    assert_eq!(b.arm().unwrap(), Armed::Quiet);
    assert!(!is_signalled(&b, Duration::ZERO));
}

#[test]
fn an_unknown_interface_or_too_large_an_mtu_is_refused_with_the_remedy() {
    let unknown = Udp::open("nowhere0", &Options::default()).unwrap_err();
    assert!(matches!(unknown, Error::Unusable { .. }));
    assert_eq!(unknown.to_string(), "udp/nowhere0: there is no such interface; see `ip link`");
    let large = with_mtu(4201).unwrap_err().to_string();
    assert_eq!(large, "udp/lo: an MTU of 4201 is more than it can carry; ask for at most 4200");
}
