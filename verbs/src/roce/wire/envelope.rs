//! The Ethernet, IP and UDP headers around a packet (annex A17).
//!
//! The UDP checksum is neither set nor checked, over IPv6 too, since the ICRC is stronger.

use std::net::{IpAddr, SocketAddr};

use byway_driver::Mac;

use super::Flaw;

const IPV4: [u8; 2] = [0x08, 0x00];
const IPV6: [u8; 2] = [0x86, 0xdd];
const VLAN: [u8; 2] = [0x81, 0x00];
/// Version 4, and a header of five words. RoCE allows no IP options.
const PLAIN_IPV4: u8 = 0x45;
/// An id of 0, as a UDP socket's would be, and "don't fragment".
const ID_AND_FLAGS: [u8; 4] = [0, 0, 0x40, 0];
const HOP_LIMIT: u8 = 64;
pub(super) const UDP: u8 = 17;

const MACS_LEN: usize = 12;
pub const TAG_LEN: usize = 4;
pub(super) const IPV4_LEN: usize = 20;
pub(super) const IPV6_LEN: usize = 40;
pub(super) const UDP_LEN: usize = 8;
const LONGEST: usize = MACS_LEN + TAG_LEN + 2 + IPV6_LEN + UDP_LEN;

/// The two low bits of the traffic class (RFC 3168).
const ECN: u8 = 0b11;
const ECN_CAPABLE: u8 = 0b10;

/// The source address and then the destination, as in an IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosts {
    V4([u8; 8]),
    V6([u8; 32]),
}

impl Hosts {
    /// `None` if they are of different versions.
    #[inline]
    pub fn new(from: IpAddr, to: IpAddr) -> Option<Self> {
        match (from, to) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                [from.octets(), to.octets()].as_flattened().try_into().ok().map(Self::V4)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                [from.octets(), to.octets()].as_flattened().try_into().ok().map(Self::V6)
            }
            _ => None,
        }
    }
}

/// What a datagram's IP and UDP headers say, besides its length.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub hosts: Hosts,
    /// The source port and then the destination.
    pub(super) ports: [u8; 4],
    /// IPv4's id and flags.
    pub(super) id: [u8; 4],
    pub traffic_class: u8,
}

/// A frame's IEEE 802.1Q tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub vlan: u16,
    pub priority: u8,
}

impl Tag {
    /// Puts it in a frame that has none.
    pub fn insert(self, frame: &mut Vec<u8>) {
        let control = u16::from(self.priority) << 13 | self.vlan;
        frame.splice(MACS_LEN..MACS_LEN, [VLAN, control.to_be_bytes()].concat());
    }
}

impl Flow {
    /// `None` if the addresses are of different versions.
    #[inline]
    pub fn new(from: SocketAddr, to: SocketAddr, traffic_class: u8) -> Option<Self> {
        let ports = (u32::from(from.port()) << 16 | u32::from(to.port())).to_be_bytes();
        Some(Self {
            hosts: Hosts::new(from.ip(), to.ip())?,
            ports,
            id: ID_AND_FLAGS,
            traffic_class,
        })
    }

    /// Splits a frame into its VLAN, which is 0 if it names none, its flow and its datagram,
    /// without any Ethernet padding.
    #[inline(always)]
    pub fn open(frame: &[u8]) -> Result<(u16, Self, &[u8]), Flaw> {
        let (vlan, ether_type, packet) = match *frame.get(MACS_LEN..).unwrap_or_default() {
            [t, u, high, low, a, b, ref packet @ ..] if [t, u] == VLAN => {
                (u16::from_be_bytes([high & 0x0f, low]), [a, b], packet)
            }
            [a, b, ref packet @ ..] => (0, [a, b], packet),
            _ => return Err(Flaw::OtherProtocol),
        };
        let (hosts, id, traffic_class, udp_len, udp) = if ether_type == IPV4
            && let Some((ip, udp)) = packet.split_first_chunk::<IPV4_LEN>()
            && (ip[0], ip[9], number(ip, 6) & !0x4000) == (PLAIN_IPV4, UDP, 0)
        {
            if sum(ip) != u16::MAX {
                return Err(Flaw::Malformed);
            }
            let len = usize::from(number(ip, 2)).wrapping_sub(IPV4_LEN);
            (Hosts::V4(field(ip, 12)), field(ip, 4), ip[1], len, udp)
        } else if ether_type == IPV6
            && let Some((ip, udp)) = packet.split_first_chunk::<IPV6_LEN>()
            && (ip[0] >> 4, ip[6]) == (6, UDP)
        {
            let class = (number(ip, 0) >> 4) as u8;
            (Hosts::V6(field(ip, 8)), ID_AND_FLAGS, class, number(ip, 4).into(), udp)
        } else {
            return Err(Flaw::OtherProtocol);
        };
        let udp = udp.get(..udp_len).and_then(<[u8]>::split_first_chunk::<UDP_LEN>);
        let (udp, datagram) = udp
            .filter(|(udp, _)| usize::from(number(*udp, 4)) == udp_len)
            .ok_or(Flaw::Malformed)?;
        Ok((vlan, Self { hosts, ports: field(udp, 0), id, traffic_class }, datagram))
    }

    #[inline]
    pub fn source_port(&self) -> u16 {
        number(&self.ports, 0)
    }

    #[inline]
    pub fn destination(&self) -> SocketAddr {
        let ip = match &self.hosts {
            Hosts::V4(hosts) => IpAddr::from(field::<4>(hosts, 4)),
            Hosts::V6(hosts) => IpAddr::from(field::<16>(hosts, 16)),
        };
        SocketAddr::new(ip, self.destination_port())
    }

    pub fn destination_port(&self) -> u16 {
        number(&self.ports, 2)
    }

    /// This flow, which switches may mark instead of dropping its packets.
    pub fn with_ecn(self) -> Self {
        Self { traffic_class: self.traffic_class & !ECN | ECN_CAPABLE, ..self }
    }

    /// Whether a switch has marked it for having met a long queue.
    pub fn met_congestion(&self) -> bool {
        self.traffic_class & ECN == ECN
    }
}

/// The headers of every packet on a path, ready but for their lengths.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    flow: Flow,
    template: [u8; LONGEST],
    len: usize,
    /// The sum of an IPv4 header whose length and checksum are zero.
    sum: u16,
}

impl Envelope {
    pub fn new([from, to]: [Mac; 2], tag: Option<Tag>, flow: Flow) -> Self {
        let mut headers = [to.0, from.0].concat();
        tag.inspect(|tag| tag.insert(&mut headers));
        let (class, start) = (flow.traffic_class, headers.len() + 2);
        headers.extend(match &flow.hosts {
            Hosts::V4(hosts) => {
                [&IPV4[..], &[PLAIN_IPV4, class, 0, 0], &flow.id, &[HOP_LIMIT, UDP, 0, 0], hosts]
                    .concat()
            }
            Hosts::V6(hosts) => {
                [&IPV6[..], &[0x60 | class >> 4, class << 4, 0, 0, 0, 0, UDP, HOP_LIMIT], hosts]
                    .concat()
            }
        });
        headers.extend([flow.ports, [0; 4]].concat());
        let mut template = [0; LONGEST];
        template[..headers.len()].copy_from_slice(&headers);
        Self { flow, template, len: headers.len(), sum: sum(&field(&headers, start)) }
    }

    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// The bytes in its headers.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn next_hop(&self) -> Mac {
        Mac(field(&self.template, 0))
    }

    pub fn readdress(&mut self, next_hop: Mac) {
        self.template[..6].copy_from_slice(&next_hop.0);
    }

    /// Writes the headers of a frame, and gives the room for its datagram.
    #[inline(always)]
    pub fn wrap<'a>(&self, frame: &'a mut [u8]) -> &'a mut [u8] {
        const HALF: usize = LONGEST.div_ceil(2);
        let (headers, datagram) = frame.split_at_mut(self.len);
        // Two copies of a fixed size, which overlap, serve for every length with no call.
        let rest = self.len - HALF;
        headers[..HALF].copy_from_slice(&self.template[..HALF]);
        headers[rest..].copy_from_slice(&self.template[rest..self.len]);

        let (udp, udp_len) = (self.len - UDP_LEN, (UDP_LEN + datagram.len()) as u16);
        let mut set =
            |at: usize, value: u16| headers[at..][..2].copy_from_slice(&value.to_be_bytes());
        set(udp + 4, udp_len);
        match self.flow.hosts {
            Hosts::V4(_) => {
                let ip_len = udp_len + IPV4_LEN as u16;
                let (sum, carry) = self.sum.overflowing_add(ip_len);
                set(udp - IPV4_LEN + 2, ip_len);
                set(udp - IPV4_LEN + 10, !(sum + u16::from(carry)));
            }
            Hosts::V6(_) => set(udp - IPV6_LEN + 4, udp_len),
        }
        datagram
    }

    /// Does to a frame what a switch with a long queue does.
    #[cfg(test)]
    pub fn mark(frame: &mut [u8]) {
        let (vlan, flow, _) = Flow::open(frame).unwrap();
        let (macs, tag) = ([6, 0].map(|at| Mac(field(frame, at))), Tag { vlan, priority: 0 });
        let flow = Flow { traffic_class: flow.traffic_class | ECN, ..flow };
        Self::new(macs, (vlan != 0).then_some(tag), flow).wrap(frame);
    }
}

#[inline(always)]
fn field<const N: usize>(header: &[u8], at: usize) -> [u8; N] {
    *header[at..].first_chunk().expect("the header has the field")
}

#[inline(always)]
fn number(header: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(header, at))
}

/// The ones' complement sum of an IPv4 header (RFC 1071).
#[inline(always)]
fn sum(header: &[u8; IPV4_LEN]) -> u16 {
    let wide: u64 =
        header.as_chunks().0.iter().map(|&word| u64::from(u32::from_le_bytes(word))).sum();
    let half = (wide.wrapping_add(wide.rotate_left(32)) >> 32) as u32;
    ((half.wrapping_add(half.rotate_left(16)) >> 16) as u16).swap_bytes()
}
