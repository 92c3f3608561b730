//! The next hop towards a peer, from the kernel's routes and neighbour table.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE};
use netlink_packet_route::neighbour::{
    NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::address::addressed;
use crate::error::During;
use crate::xdp::netlink::Netlink;
use crate::{Mac, Result};

fn family_of(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// The kernel's routing, ARP and neighbour discovery, for a port that shares an interface with it.
///
/// It stays with the network namespace of the thread that opened it.
#[derive(Debug)]
pub struct Neighbours {
    netlink: Netlink,
    index: u32,
    network: IpNet,
    vlan: Option<u16>,
}

impl Neighbours {
    /// Those that are reached through `interface`, from its `wanted` address. With none, that is its
    /// first IPv4 address, or else its first IPv6 one that is not link-local.
    ///
    /// # Errors
    /// [`Unusable`](crate::Error::Unusable), with the remedy, if the interface is unknown or has no
    /// such address.
    pub fn open(interface: &str, wanted: Option<IpAddr>) -> Result<Self> {
        let (interface, network) = addressed(&format!("xdp/{interface}"), interface, wanted)?;
        let netlink = Netlink::open().during("open a netlink socket")?;
        let vlan = interface.vlan()?.map(|vlan| vlan.id);
        Ok(Self { netlink, index: interface.index, network, vlan })
    }

    /// Our address, with its prefix.
    pub fn network(&self) -> IpNet {
        self.network
    }

    /// The tag that frames must carry, if the interface is a VLAN whose port runs on its parent.
    pub fn vlan(&self) -> Option<u16> {
        self.vlan
    }

    /// The address of the next hop towards `peer`: its own, or a gateway's.
    ///
    /// If the kernel does not know it, this has the kernel find out and returns `None`, so ask again
    /// later. A stale address is returned, and checked by the kernel. There is none for a peer with
    /// no route through the interface or of the other IP version, or for this host's own addresses.
    ///
    /// # Errors
    /// If the kernel must find out and the caller lacks `CAP_NET_ADMIN`.
    pub fn find(&mut self, peer: IpAddr) -> Result<Option<Mac>> {
        let Some(hop) = self.next_hop(peer).during("look up a route")? else { return Ok(None) };
        let mut query = NeighbourMessage::default();
        query.header.family = family_of(hop);
        query.header.ifindex = self.index;
        query.attributes = vec![NeighbourAttribute::Destination(hop.into())];
        let entry = match self.netlink.ask(Message::GetNeighbour(query.clone()), 0) {
            Ok(Some(Message::NewNeighbour(entry))) => entry,
            Err(error) if error.raw_os_error() != Some(libc::ENOENT) => {
                return Err(error).during("look up a neighbour");
            }
            _ => NeighbourMessage::default(),
        };
        // Only these: the request would also make the kernel forget a permanent entry.
        if let NeighbourState::None | NeighbourState::Failed | NeighbourState::Stale =
            entry.header.state
        {
            query.header.flags = NeighbourFlags::Use;
            self.netlink
                .ask(Message::NewNeighbour(query), NLM_F_CREATE | NLM_F_ACK)
                .during("have the kernel resolve a neighbour")?;
        }
        Ok(entry.attributes.into_iter().find_map(|attribute| match attribute {
            NeighbourAttribute::LinkLayerAddress(bytes) => bytes.try_into().ok().map(Mac),
            _ => None,
        }))
    }

    fn next_hop(&self, peer: IpAddr) -> io::Result<Option<IpAddr>> {
        // Told the interface, the kernel takes a peer with no route to be on the link, unless it is
        // asked for the table's own entry. That entry, though, may leave a choice of gateways.
        if family_of(peer) != family_of(self.network.addr())
            || self.route(peer, RouteFlags::FibMatch)?.is_none()
        {
            return Ok(None);
        }
        let Some(route) = self.route(peer, RouteFlags::empty())? else { return Ok(None) };
        let gateway = route.attributes.iter().find_map(|attribute| match *attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(gateway)) => Some(gateway.into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(gateway))
            | RouteAttribute::Via(RouteVia::Inet6(gateway)) => Some(gateway.into()),
            _ => None,
        });
        Ok(gateway.or(Some(peer)))
    }

    /// The route from our address to `peer` through the interface, if there is a unicast one.
    fn route(&self, peer: IpAddr, flags: RouteFlags) -> io::Result<Option<RouteMessage>> {
        let mut query = RouteMessage::default();
        query.header.address_family = family_of(peer);
        query.header.destination_prefix_length = self.network.max_prefix_len();
        query.header.source_prefix_length = self.network.max_prefix_len();
        query.header.flags = flags;
        query.attributes = vec![
            RouteAttribute::Destination(peer.into()),
            RouteAttribute::Source(self.network.addr().into()),
            RouteAttribute::Oif(self.index),
        ];
        let is_elsewhere =
            |it: &RouteAttribute| matches!(*it, RouteAttribute::Oif(index) if index != self.index);
        let is_no_route = |error: &io::Error| {
            use libc::{EACCES, EHOSTUNREACH, EINVAL, ENETUNREACH};
            // The last two are the kernel's words for "prohibit" and "blackhole".
            matches!(error.raw_os_error(), Some(ENETUNREACH | EHOSTUNREACH | EACCES | EINVAL))
        };
        match self.netlink.ask(Message::GetRoute(query), 0) {
            // For IPv6, the kernel may answer with a route through another interface.
            Ok(Some(Message::NewRoute(route)))
                if route.header.kind == RouteType::Unicast
                    && !route.attributes.iter().any(is_elsewhere) =>
            {
                Ok(Some(route))
            }
            Err(error) if !is_no_route(&error) => Err(error),
            _ => Ok(None),
        }
    }
}
