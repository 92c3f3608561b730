//! The next hop towards a peer, from the kernel's routes and neighbour table.
//!
//! The kernel answers a netlink request before `send` returns, so nothing here waits.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;

use ipnet::Ipv4Net;
use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::neighbour::{
    NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::address::addressed;
use crate::error::During;
use crate::{Mac, Result};

/// The kernel's routing and ARP, for a port that shares an interface with it.
///
/// It stays with the network namespace of the thread that opened it.
#[derive(Debug)]
pub struct Neighbours {
    netlink: OwnedFd,
    index: u32,
    network: Ipv4Net,
}

impl Neighbours {
    /// Those that are reached through `interface`.
    ///
    /// # Errors
    /// [`Unusable`](crate::Error::Unusable), with the remedy, if the interface is unknown or has no
    /// IPv4 address.
    pub fn open(interface: &str) -> Result<Self> {
        let (interface, network) = addressed(&format!("xdp/{interface}"), interface)?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let netlink = net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, flags, None)
            .during("open a netlink socket")?;
        Ok(Self { netlink, index: interface.index, network })
    }

    /// The interface's first IPv4 address, with its prefix.
    pub fn network(&self) -> Ipv4Net {
        self.network
    }

    /// The address of the next hop towards `peer`: its own, or a gateway's.
    ///
    /// If the kernel does not know it, this has the kernel find out and returns `None`, so ask again
    /// later. A stale address is returned, and checked by the kernel. There is none for a peer with
    /// no route through the interface, or for one of this host's own addresses.
    ///
    /// # Errors
    /// If the kernel must find out and the caller lacks `CAP_NET_ADMIN`.
    pub fn find(&mut self, peer: Ipv4Addr) -> Result<Option<Mac>> {
        let Some(hop) = self.next_hop(peer).during("look up a route")? else { return Ok(None) };
        let mut query = NeighbourMessage::default();
        query.header.family =
            if hop.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        query.header.ifindex = self.index;
        query.attributes = vec![NeighbourAttribute::Destination(hop.into())];
        let entry = match self.ask(Message::GetNeighbour(query.clone()), 0) {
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
            self.ask(Message::NewNeighbour(query), NLM_F_CREATE | NLM_F_ACK)
                .during("have the kernel resolve a neighbour")?;
        }
        Ok(entry.attributes.into_iter().find_map(|attribute| match attribute {
            NeighbourAttribute::LinkLayerAddress(bytes) => bytes.try_into().ok().map(Mac),
            _ => None,
        }))
    }

    fn next_hop(&self, peer: Ipv4Addr) -> io::Result<Option<IpAddr>> {
        // Told the interface, the kernel takes a peer with no route to be on the link, unless it is
        // asked for the table's own entry. That entry, though, may leave a choice of gateways.
        if self.route(peer, RouteFlags::FibMatch)?.is_none() {
            return Ok(None);
        }
        let Some(route) = self.route(peer, RouteFlags::empty())? else { return Ok(None) };
        let gateway = route.attributes.iter().find_map(|attribute| match *attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(gateway)) => Some(gateway.into()),
            RouteAttribute::Via(RouteVia::Inet6(gateway)) => Some(gateway.into()),
            _ => None,
        });
        Ok(gateway.or(Some(peer.into())))
    }

    /// The route from our address to `peer` through the interface, if there is a unicast one.
    fn route(&self, peer: Ipv4Addr, flags: RouteFlags) -> io::Result<Option<RouteMessage>> {
        let mut query = RouteMessage::default();
        query.header.address_family = AddressFamily::Inet;
        query.header.destination_prefix_length = 32;
        query.header.source_prefix_length = 32;
        query.header.flags = flags;
        query.attributes = vec![
            RouteAttribute::Destination(peer.into()),
            RouteAttribute::Source(self.network.addr().into()),
            RouteAttribute::Oif(self.index),
        ];
        let is_no_route = |error: &io::Error| {
            use libc::{EACCES, EHOSTUNREACH, EINVAL, ENETUNREACH};
            // The last two are the kernel's words for "prohibit" and "blackhole".
            matches!(error.raw_os_error(), Some(ENETUNREACH | EHOSTUNREACH | EACCES | EINVAL))
        };
        match self.ask(Message::GetRoute(query), 0) {
            Ok(Some(Message::NewRoute(route))) if route.header.kind == RouteType::Unicast => {
                Ok(Some(route))
            }
            Err(error) if !is_no_route(&error) => Err(error),
            _ => Ok(None),
        }
    }

    /// Makes a request that has exactly one answer, which is `None` for a bare acknowledgement.
    fn ask(&self, request: Message, flags: u16) -> io::Result<Option<Message>> {
        let mut request = NetlinkMessage::from(request);
        request.header.flags = NLM_F_REQUEST | flags;
        request.finalize();
        let mut buffer = [0; 8192];
        let bytes = &mut buffer[..request.buffer_len()];
        request.serialize(bytes);
        net::send(&self.netlink, bytes, SendFlags::empty())?;
        let (len, _) = net::recv(&self.netlink, &mut buffer, RecvFlags::empty())?;
        match NetlinkMessage::deserialize(&buffer[..len]).map_err(io::Error::other)?.payload {
            NetlinkPayload::InnerMessage(answer) => Ok(Some(answer)),
            NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
            _ => Ok(None),
        }
    }
}
