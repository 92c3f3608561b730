//! The Ethernet, IPv4 and UDP headers that a frame has and a socket's datagram has not.

use std::net::SocketAddrV4;

use etherparse::{
    EtherType, Ethernet2Header, IpDscp, IpEcn, IpNumber, Ipv4Header, Ipv4HeaderSlice, UdpHeader,
    UdpSlice,
};

use crate::{HEADER_LEN, Mac};

/// The bytes in all three.
pub const LEN: usize = HEADER_LEN + Ipv4Header::MIN_LEN + UdpHeader::LEN;
/// The port's address and every peer's. Both are locally administered, and never reach a wire.
pub const OWN_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);
const PEER_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);

/// What a socket tells or is told of a datagram, besides its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub peer: SocketAddrV4,
    pub tos: u8,
}

/// Where a frame is going and its UDP payload, unless it is not UDP over IPv4.
pub fn strip(frame: &[u8]) -> Option<(Envelope, &[u8])> {
    let (ethernet, packet) = Ethernet2Header::from_slice(frame).ok()?;
    let ip = Ipv4HeaderSlice::from_slice(packet).ok()?;
    let udp = UdpSlice::from_slice(&packet[ip.slice().len()..]).ok()?;
    let peer = SocketAddrV4::new(ip.destination_addr(), udp.destination_port());
    let envelope = Envelope { peer, tos: ip.dcp().value() << 2 | ip.ecn().value() };
    let is_udp = ethernet.ether_type == EtherType::IPV4 && ip.protocol() == IpNumber::UDP;
    is_udp.then_some((envelope, udp.payload()))
}

/// Fills the first [`LEN`] bytes of a frame whose others have arrived at `local`.
pub fn make_up(frame: &mut [u8], Envelope { peer, tos }: Envelope, local: SocketAddrV4) {
    let total_len = (frame.len() - HEADER_LEN) as u16;
    let ethernet =
        Ethernet2Header { source: PEER_MAC.0, destination: OWN_MAC.0, ether_type: EtherType::IPV4 };
    let mut ip = Ipv4Header {
        dscp: IpDscp::try_new(tos >> 2).expect("six bits"),
        ecn: IpEcn::try_new(tos & 3).expect("two bits"),
        total_len,
        identification: 0,
        dont_fragment: true,
        time_to_live: 64,
        protocol: IpNumber::UDP,
        source: peer.ip().octets(),
        destination: local.ip().octets(),
        ..Ipv4Header::default()
    };
    ip.header_checksum = ip.calc_header_checksum();
    let udp = UdpHeader {
        source_port: peer.port(),
        destination_port: local.port(),
        length: total_len - Ipv4Header::MIN_LEN as u16,
        checksum: 0,
    };
    frame[..HEADER_LEN].copy_from_slice(&ethernet.to_bytes());
    frame[HEADER_LEN..LEN - UdpHeader::LEN].copy_from_slice(&ip.to_bytes());
    frame[LEN - UdpHeader::LEN..LEN].copy_from_slice(&udp.to_bytes());
}
