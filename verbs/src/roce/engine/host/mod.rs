//! The engine as an IP host: its address and routes, and on a port of its own, finding neighbours
//! and answering pings.
//!
//! There is no table of neighbours. Each queue pair keeps the one MAC address that it needs.

mod ipv4;
mod ipv6;
mod replies;

use std::net::IpAddr;

use byway_driver::Mac;
use etherparse::{LinkSlice, NetSlice, SlicedPacket, TransportSlice};
use ipnet::IpNet;

use self::replies::Replies;

const BROADCAST: Mac = Mac([0xff; 6]);

/// Who looks after IP on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    /// The engine, which has the NIC to itself.
    Own { gateway: Option<IpAddr> },
    /// The kernel, which must be asked for each peer's next hop.
    Kernel,
    /// A UDP socket. It has no use for MAC addresses, and hides the IP id of what it receives.
    Socket,
}

/// Where a host is.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub mac: Mac,
    pub vlan: Option<u16>,
    pub network: IpNet,
    /// The port that its packets arrive at.
    pub udp_port: u16,
}

/// What a frame that is not RoCE meant.
pub enum News {
    Nothing,
    /// It was for someone else, or of a kind that is not served.
    Foreign,
    Neighbour(IpAddr, Mac),
}

pub struct Host {
    place: Place,
    stack: Stack,
    replies: Replies,
    /// The peers that the kernel is to be asked about.
    pub questions: Vec<IpAddr>,
}

impl Host {
    pub fn new(place: Place, stack: Stack) -> Self {
        let mut replies = Replies::new(place.mac, place.vlan);
        // Announces the address, in case neighbours remember it on another NIC.
        match (stack, place.network.addr()) {
            (Stack::Own { .. }, IpAddr::V4(own)) => ipv4::ask(own, own, &mut replies),
            (Stack::Own { .. }, IpAddr::V6(own)) => ipv6::announce(own, &mut replies),
            _ => {}
        }
        Self { place, stack, replies, questions: Vec::new() }
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn is_socket(&self) -> bool {
        self.stack == Stack::Socket
    }

    /// Whether a frame of this VLAN, or of none if that is 0, is on this host's network.
    #[inline]
    pub fn is_on(&self, vlan: u16) -> bool {
        // A NIC that the kernel drives may have stripped the tag.
        vlan == self.place.vlan.unwrap_or(0) || vlan == 0 && self.stack == Stack::Kernel
    }

    /// The address to ask about for packets to `peer`, and the answer if it needs no asking.
    pub fn route(&self, peer: IpAddr) -> Option<(IpAddr, Option<Mac>)> {
        let Place { network, mac, .. } = self.place;
        match self.stack {
            Stack::Socket => Some((peer, Some(BROADCAST))),
            _ if peer == network.addr() => Some((peer, Some(mac))),
            Stack::Own { gateway } if !network.contains(&peer) => Some((gateway?, None)),
            Stack::Own { .. } | Stack::Kernel => Some((peer, None)),
        }
    }

    pub fn ask(&mut self, about: IpAddr) {
        match (self.stack, self.place.network.addr(), about) {
            (Stack::Own { .. }, IpAddr::V4(own), IpAddr::V4(about)) => {
                ipv4::ask(own, about, &mut self.replies);
            }
            (Stack::Own { .. }, IpAddr::V6(own), IpAddr::V6(about)) => {
                ipv6::ask(own, about, &mut self.replies);
            }
            (Stack::Kernel, ..) => self.questions.push(about),
            _ => {}
        }
    }

    /// Answers ARP, neighbour solicitations and pings.
    #[cold]
    pub fn receive(&mut self, frame: &[u8]) -> News {
        let Stack::Own { .. } = self.stack else { return News::Foreign };
        let Ok(packet) = SlicedPacket::from_ethernet(frame) else { return News::Foreign };
        let Some(LinkSlice::Ethernet2(ethernet)) = &packet.link else { return News::Foreign };
        let vlan = packet.vlan_ids().first().map_or(0, |id| id.value());
        if packet.link_exts.len() > packet.vlan_ids().len().min(1) || !self.is_on(vlan) {
            return News::Foreign;
        }
        let (sender, replies) = (Mac(ethernet.source()), &mut self.replies);
        let news = match (self.place.network.addr(), &packet.net, &packet.transport) {
            (IpAddr::V4(own), Some(NetSlice::Arp(arp)), _) => ipv4::receive_arp(own, arp, replies),
            (IpAddr::V4(own), Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Icmpv4(icmp))) => {
                ipv4::receive_icmp(own, sender, &ip.header(), icmp, replies)
            }
            (IpAddr::V6(own), Some(NetSlice::Ipv6(ip)), Some(TransportSlice::Icmpv6(icmp))) => {
                ipv6::receive_icmp(own, sender, &ip.header(), icmp, replies)
            }
            _ => None,
        };
        news.unwrap_or(News::Foreign)
    }

    pub fn has_output(&self) -> bool {
        !self.replies.is_empty()
    }

    /// The next frame to send.
    #[inline]
    pub fn transmit(&mut self) -> Option<Vec<u8>> {
        self.replies.pop()
    }
}
