//! The Ethernet, IPv4 and UDP headers around a packet (annex A17).

use std::net::SocketAddrV4;

use byway_driver::{HEADER_LEN, Mac};
use etherparse::checksum::Sum16BitWords;
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Flaw;

const IPV4: u16 = 0x0800;
/// Version 4, and a header of five words. RoCE allows no IP options.
const PLAIN_HEADER: u8 = 0x45;
const DONT_FRAGMENT: u16 = 0x4000;
const UDP: u8 = 17;
const IP_LEN: usize = 20;
const UDP_LEN: usize = 8;

/// The two low bits of the traffic class (RFC 3168).
const ECN: u8 = 0b11;
const ECN_CAPABLE: u8 = 0b10;

/// One end of a path.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub mac: Mac,
    pub socket: SocketAddrV4,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Envelope {
    destination_mac: [u8; 6],
    source_mac: [u8; 6],
    ether_type: U16,

    version_and_len: u8,
    traffic_class: u8,
    ip_len: U16,
    id: U16,
    fragment: U16,
    time_to_live: u8,
    protocol: u8,
    ip_checksum: [u8; 2],
    source_ip: [u8; 4],
    destination_ip: [u8; 4],

    source_port: U16,
    destination_port: U16,
    udp_len: U16,
    /// Neither set nor checked, since the ICRC is stronger.
    udp_checksum: U16,
}

impl Envelope {
    /// The envelope for every packet on a path. Its id is 0, as a UDP socket's would be.
    pub fn new(from: Place, to: Place, traffic_class: u8) -> Self {
        Self {
            destination_mac: to.mac.0,
            source_mac: from.mac.0,
            ether_type: IPV4.into(),
            version_and_len: PLAIN_HEADER,
            traffic_class: traffic_class & !ECN | ECN_CAPABLE,
            ip_len: U16::ZERO,
            id: U16::ZERO,
            fragment: DONT_FRAGMENT.into(),
            time_to_live: 64,
            protocol: UDP,
            ip_checksum: [0; 2],
            source_ip: from.socket.ip().octets(),
            destination_ip: to.socket.ip().octets(),
            source_port: from.socket.port().into(),
            destination_port: to.socket.port().into(),
            udp_len: U16::ZERO,
            udp_checksum: U16::ZERO,
        }
    }

    /// Splits a frame into its envelope and its datagram, without any Ethernet padding.
    #[inline]
    pub(super) fn open(frame: &[u8]) -> Result<(&Self, &[u8]), Flaw> {
        let (envelope, rest) = Self::ref_from_prefix(frame).map_err(|_| Flaw::OtherProtocol)?;
        if (envelope.ether_type.get(), envelope.version_and_len) != (IPV4, PLAIN_HEADER)
            || (envelope.protocol, envelope.fragment.get() & !DONT_FRAGMENT) != (UDP, 0)
        {
            return Err(Flaw::OtherProtocol);
        }
        let udp_len = usize::from(envelope.udp_len.get());
        let is_sound =
            usize::from(envelope.ip_len.get()) == IP_LEN + udp_len && envelope.checksum() == [0; 2];
        let datagram = rest.get(..udp_len.wrapping_sub(UDP_LEN)).filter(|_| is_sound);
        Ok((envelope, datagram.ok_or(Flaw::Malformed)?))
    }

    /// This envelope, with the lengths and checksum for a datagram of `len` bytes.
    #[inline]
    pub(super) fn sealed(mut self, len: usize) -> Self {
        self.udp_len.set((UDP_LEN + len) as u16);
        self.ip_len.set((IP_LEN + UDP_LEN + len) as u16);
        self.ip_checksum = [0; 2];
        Self { ip_checksum: self.checksum(), ..self }
    }

    #[inline]
    fn checksum(&self) -> [u8; 2] {
        let header = &self.as_bytes()[HEADER_LEN..][..IP_LEN];
        Sum16BitWords::new().add_slice(header).ones_complement().to_ne_bytes()
    }

    pub fn readdress(&mut self, next_hop: Mac) {
        self.destination_mac = next_hop.0;
    }

    pub fn source(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.source_ip.into(), self.source_port.get())
    }

    pub fn destination(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.destination_ip.into(), self.destination_port.get())
    }

    /// Whether a switch has marked it for having met a long queue.
    pub fn met_congestion(&self) -> bool {
        self.traffic_class & ECN == ECN
    }

    /// Does what such a switch does.
    #[cfg(test)]
    pub fn mark(frame: &mut [u8]) {
        let (envelope, _) = Self::mut_from_prefix(frame).unwrap();
        envelope.traffic_class |= ECN;
        *envelope = envelope.sealed(usize::from(envelope.udp_len.get()) - UDP_LEN);
    }
}
