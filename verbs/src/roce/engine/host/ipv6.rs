//! Neighbour discovery (RFC 4861) and ping.

use std::net::Ipv6Addr;

use byway_driver::Mac;
use etherparse::icmpv6::{Icmpv6PayloadSlice, NdpOptionSlice, NeighborAdvertisementHeader};
use etherparse::{Icmpv6Slice, Icmpv6Type, Ipv6HeaderSlice};

use super::News;
use super::replies::Replies;

/// No router has passed on a message that still has this hop limit.
const ON_LINK: u8 = 255;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// With the last 24 bits of an address, this is the group of those who may have it.
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
/// The type and length of the options that carry a MAC address.
const SOURCE_MAC: [u8; 2] = [1, 1];
const TARGET_MAC: [u8; 2] = [2, 1];

/// Asks who has an address.
pub fn ask(own: Ipv6Addr, about: Ipv6Addr, replies: &mut Replies) {
    let to = group(SOLICITED_NODES | Ipv6Addr::from_bits(about.to_bits() & 0xff_ffff));
    let body = [&about.octets()[..], &SOURCE_MAC, &replies.mac().0].concat();
    send(own, to, Icmpv6Type::NeighborSolicitation, &body, replies);
}

pub fn announce(own: Ipv6Addr, replies: &mut Replies) {
    advertise(own, group(ALL_NODES), replies);
}

fn advertise(own: Ipv6Addr, to: (Ipv6Addr, Mac), replies: &mut Replies) {
    let flags = NeighborAdvertisementHeader {
        router: false,
        solicited: !to.0.is_multicast(),
        r#override: true,
    };
    let body = [&own.octets()[..], &TARGET_MAC, &replies.mac().0].concat();
    send(own, to, Icmpv6Type::NeighborAdvertisement(flags), &body, replies);
}

/// A multicast address, with its Ethernet one (RFC 2464).
fn group(ip: Ipv6Addr) -> (Ipv6Addr, Mac) {
    let [.., a, b, c, d] = ip.octets();
    (ip, Mac([0x33, 0x33, a, b, c, d]))
}

fn send(own: Ipv6Addr, to: (Ipv6Addr, Mac), kind: Icmpv6Type, body: &[u8], replies: &mut Replies) {
    replies.push(to.1, |start, frame| {
        start.ipv6(own.octets(), to.0.octets(), ON_LINK).icmpv6(kind).write(frame, body)
    });
}

pub fn receive_icmp(
    own: Ipv6Addr,
    sender: Mac,
    ip: &Ipv6HeaderSlice<'_>,
    icmp: &Icmpv6Slice<'_>,
    replies: &mut Replies,
) -> Option<News> {
    let from = ip.source_addr();
    if !icmp.is_checksum_valid(ip.source(), ip.destination()) || sender == replies.mac() {
        return None;
    }
    if let Icmpv6Type::EchoRequest(echo) = icmp.icmp_type()
        && ip.destination_addr() == own
    {
        send(own, (from, sender), Icmpv6Type::EchoReply(echo), icmp.payload(), replies);
        return Some(News::Nothing);
    }
    let (about, options) = match icmp.payload_slice().ok().filter(|_| ip.hop_limit() == ON_LINK)? {
        Icmpv6PayloadSlice::NeighborSolicitation(asked) if asked.target_address() == own => {
            // A host that checks whether its new address is free has none to be answered at.
            advertise(
                own,
                if from.is_unspecified() { group(ALL_NODES) } else { (from, sender) },
                replies,
            );
            (from, asked.options_iterator())
        }
        Icmpv6PayloadSlice::NeighborAdvertisement(told) => {
            (told.target_address(), told.options_iterator())
        }
        _ => return None,
    };
    let mac = options.map_while(Result::ok).find_map(|option| match option {
        NdpOptionSlice::SourceLinkLayerAddress(it) => it.link_layer_address().try_into().ok(),
        NdpOptionSlice::TargetLinkLayerAddress(it) => it.link_layer_address().try_into().ok(),
        _ => None,
    });
    let mac = mac.filter(|_| about != own);
    Some(mac.map_or(News::Nothing, |mac| News::Neighbour(about.into(), Mac(mac))))
}
