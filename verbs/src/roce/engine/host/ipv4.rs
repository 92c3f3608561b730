//! ARP (RFC 826) and ping.

use std::net::Ipv4Addr;

use byway_driver::Mac;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, ArpPacketSlice, Icmpv4Slice, Icmpv4Type, Ipv4HeaderSlice,
};

use super::replies::Replies;
use super::{BROADCAST, News};

/// Asks who has an address. Asking about its own announces that (RFC 5227).
pub fn ask(own: Ipv4Addr, about: Ipv4Addr, replies: &mut Replies) {
    send_arp(ArpOperation::REQUEST, own, (about, BROADCAST), replies);
}

fn send_arp(
    operation: ArpOperation,
    own: Ipv4Addr,
    (ip, mac): (Ipv4Addr, Mac),
    replies: &mut Replies,
) {
    let arp = ArpEthIpv4Packet {
        operation,
        sender_mac: replies.mac().0,
        sender_ipv4: own.octets(),
        target_mac: if mac == BROADCAST { [0; 6] } else { mac.0 },
        target_ipv4: ip.octets(),
    };
    replies.push(mac, |start, frame| start.arp(arp.to_arp_packet()).write(frame));
}

pub fn receive_arp(own: Ipv4Addr, arp: &ArpPacketSlice<'_>, replies: &mut Replies) -> Option<News> {
    let arp = arp.to_packet().try_eth_ipv4().ok()?;
    let (ip, mac) = (arp.sender_ipv4_addr(), Mac(arp.sender_mac));
    let is_for_us = arp.target_ipv4_addr() == own;
    if is_for_us && arp.operation == ArpOperation::REQUEST && mac != replies.mac() {
        send_arp(ArpOperation::REPLY, own, (ip, mac), replies);
    }
    let is_news = (is_for_us || arp.target_ipv4_addr() == ip) && ip != own;
    Some(if is_news { News::Neighbour(ip.into(), mac) } else { News::Nothing })
}

pub fn receive_icmp(
    own: Ipv4Addr,
    sender: Mac,
    ip: &Ipv4HeaderSlice<'_>,
    icmp: &Icmpv4Slice<'_>,
    replies: &mut Replies,
) -> Option<News> {
    let Icmpv4Type::EchoRequest(echo) = icmp.icmp_type() else { return None };
    let is_intact = icmp.checksum() == icmp.icmp_type().calc_checksum(icmp.payload())
        && ip.header_checksum() == ip.to_header().calc_header_checksum();
    (is_intact && ip.destination_addr() == own).then(|| {
        replies.push(sender, |start, frame| {
            let packet = start.ipv4(own.octets(), ip.source(), 64);
            packet.icmpv4_echo_reply(echo.id, echo.seq).write(frame, icmp.payload())
        });
        News::Nothing
    })
}
