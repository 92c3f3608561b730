//! The engine as an IPv4 host: its address and routes, and on a port of its own, ARP and ping.
//!
//! There is no table of neighbours. Each queue pair keeps the one MAC address that it needs.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};

use byway_driver::Mac;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Icmpv4Type, NetSlice, PacketBuilder, SlicedPacket,
    TransportSlice,
};
use ipnet::Ipv4Net;

use super::path::Outlet;
use crate::QpNumber;
use crate::roce::wire::Place;

const BROADCAST: Mac = Mac([0xff; 6]);
/// Replies beyond these are dropped, so that a flood of pings takes no memory.
const MAX_WAITING: usize = 64;

/// Who looks after IP on a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    /// The engine, which has the NIC to itself.
    Own { gateway: Option<Ipv4Addr> },
    /// The kernel, which must be asked for each peer's next hop.
    Kernel,
    /// A UDP socket. It ignores MAC addresses, and hides the IP id of what it receives.
    Socket,
}

/// What a frame that is not RoCE meant.
pub enum News {
    Nothing,
    /// It was for someone else, or of a kind that is not served.
    Foreign,
    Neighbour(Ipv4Addr, Mac),
}

pub struct Host {
    mac: Mac,
    network: Ipv4Net,
    udp_port: u16,
    stack: Stack,
    /// ARP and ICMP frames to send.
    waiting: VecDeque<Vec<u8>>,
    /// The peers that the kernel is to be asked about.
    pub questions: Vec<Ipv4Addr>,
}

impl Host {
    pub fn new(mac: Mac, network: Ipv4Net, udp_port: u16, stack: Stack) -> Self {
        let (waiting, questions) = Default::default();
        let mut host = Self { mac, network, udp_port, stack, waiting, questions };
        // Announces the address, in case neighbours remember it on another NIC (RFC 5227).
        if matches!(stack, Stack::Own { .. }) {
            host.ask(network.addr());
        }
        host
    }

    pub fn network(&self) -> Ipv4Net {
        self.network
    }

    /// Where its packets arrive.
    pub fn socket(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.network.addr(), self.udp_port)
    }

    pub fn hides_ids(&self) -> bool {
        self.stack == Stack::Socket
    }

    /// Where a queue pair's packets come from. Switches spread flows over links by source port.
    pub fn place_of(&self, qp: QpNumber) -> Place {
        let port = if self.stack == Stack::Socket { self.udp_port } else { 0xc000 | qp.0 as u16 };
        Place { mac: self.mac, socket: SocketAddrV4::new(self.network.addr(), port) }
    }

    /// The address to ask about for packets to `peer`, and the answer if it needs no asking.
    pub fn route(&self, peer: Ipv4Addr) -> Option<(Ipv4Addr, Option<Mac>)> {
        match self.stack {
            Stack::Socket => Some((peer, Some(BROADCAST))),
            _ if peer == self.network.addr() => Some((peer, Some(self.mac))),
            Stack::Own { gateway } if !self.network.contains(&peer) => Some((gateway?, None)),
            Stack::Own { .. } | Stack::Kernel => Some((peer, None)),
        }
    }

    pub fn ask(&mut self, ip: Ipv4Addr) {
        match self.stack {
            Stack::Own { .. } => self.send_arp(ArpOperation::REQUEST, ip, BROADCAST),
            Stack::Kernel => self.questions.push(ip),
            Stack::Socket => {}
        }
    }

    /// Answers ARP and ping.
    #[cold]
    pub fn receive(&mut self, frame: &[u8]) -> News {
        let Stack::Own { .. } = self.stack else { return News::Foreign };
        let Ok(packet) = SlicedPacket::from_ethernet(frame) else { return News::Foreign };
        let own = self.network.addr();
        match (packet.net, packet.transport) {
            _ if !packet.link_exts.is_empty() => News::Foreign,
            (Some(NetSlice::Arp(arp)), _) => {
                let Ok(arp) = arp.to_packet().try_eth_ipv4() else { return News::Foreign };
                let (ip, mac) = (arp.sender_ipv4_addr(), Mac(arp.sender_mac));
                let is_for_us = arp.target_ipv4_addr() == own;
                if is_for_us && arp.operation == ArpOperation::REQUEST && mac != self.mac {
                    self.send_arp(ArpOperation::REPLY, ip, mac);
                }
                let is_news = (is_for_us || arp.target_ipv4_addr() == ip) && ip != own;
                if is_news { News::Neighbour(ip, mac) } else { News::Nothing }
            }
            (Some(NetSlice::Ipv4(ip)), Some(TransportSlice::Icmpv4(icmp))) => {
                let (ip, data) = (ip.header(), icmp.payload());
                let Icmpv4Type::EchoRequest(echo) = icmp.icmp_type() else { return News::Foreign };
                let is_intact = icmp.checksum() == icmp.icmp_type().calc_checksum(data)
                    && ip.header_checksum() == ip.to_header().calc_header_checksum();
                if ip.destination_addr() != own || !is_intact {
                    return News::Foreign;
                }
                let sender = *frame[6..].first_chunk().expect("it has an Ethernet header");
                let reply = PacketBuilder::ethernet2(self.mac.0, sender)
                    .ipv4(own.octets(), ip.source(), 64)
                    .icmpv4_echo_reply(echo.id, echo.seq);
                self.send(|frame| reply.write(frame, data).is_ok());
                News::Nothing
            }
            _ => News::Foreign,
        }
    }

    fn send_arp(&mut self, operation: ArpOperation, ip: Ipv4Addr, mac: Mac) {
        let arp = ArpEthIpv4Packet {
            operation,
            sender_mac: self.mac.0,
            sender_ipv4: self.network.addr().octets(),
            target_mac: if mac == BROADCAST { [0; 6] } else { mac.0 },
            target_ipv4: ip.octets(),
        };
        let packet = PacketBuilder::ethernet2(self.mac.0, mac.0).arp(arp.to_arp_packet());
        self.send(|frame| packet.write(frame).is_ok());
    }

    fn send(&mut self, build: impl FnOnce(&mut Vec<u8>) -> bool) {
        let mut frame = Vec::new();
        if self.waiting.len() < MAX_WAITING && build(&mut frame) {
            self.waiting.push_back(frame);
        }
    }

    pub fn has_output(&self) -> bool {
        !self.waiting.is_empty()
    }

    #[inline]
    pub fn transmit(&mut self, outlet: &mut impl Outlet) {
        while let Some(frame) = self.waiting.pop_front_if(|_| outlet.room() > 0) {
            outlet.frame(frame.len()).copy_from_slice(&frame);
        }
    }
}
