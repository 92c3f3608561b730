//! The way to a queue pair's peer: how its packets are addressed, and which packets are from it.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use byway_driver::Mac;

use super::host::{Host, Place};
use super::sequence::Sequence;
use super::time::Time;
use crate::keys::Source;
use crate::provider::Route;
use crate::roce::wire::{self, Envelope, Flow, Header, Hosts, Packet, Tag, Verb};
use crate::{PartitionKey, PortSettings, QpNumber};

/// The least time between two questions about a next hop that is unknown, and about one that is
/// only in doubt.
const ASK_INTERVAL: Duration = Duration::from_millis(1);
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Where packets go.
pub trait Outlet {
    /// How many more it takes.
    fn room(&self) -> usize;

    /// Adds a packet whose datagram has `len` bytes, for the caller to fill. There must be room.
    fn packet(&mut self, path: &Path, len: usize) -> &mut [u8];
}

pub struct Path {
    pub envelope: Envelope,
    /// The addresses in the peer's packets.
    returning: Hosts,
    pub peer: QpNumber,
    partition: PartitionKey,
    /// Whether the peer is an engine too, whose ICRCs all take the IPv4 id to be 0.
    is_engine: bool,
    /// Whether that engine is on a UDP socket, and so cannot see if the id is another.
    pub ignores_ids: bool,
    pub next_hop: IpAddr,
    pub is_resolved: bool,
    ask_after: Time,
}

impl Path {
    /// `None` if there is no route.
    pub fn new(host: &Host, source_port: u16, port: &PortSettings, route: &Route) -> Option<Self> {
        let (&Place { mac: own_mac, vlan, network, .. }, ip) = (host.place(), route.gid?.ip());
        let (next_hop, mac) = host.route(ip)?;
        let to = SocketAddr::new(ip, route.engine_port.unwrap_or(byway_driver::ROCE_PORT));
        let flow = Flow::new(SocketAddr::new(network.addr(), source_port), to, port.traffic_class)?;
        // On Ethernet, a service level is a tag's priority.
        let tag = vlan.map(|vlan| Tag { vlan, priority: port.service_level & 7 });
        Some(Self {
            envelope: Envelope::new([own_mac, mac.unwrap_or(Mac([0; 6]))], tag, flow.with_ecn()),
            returning: Hosts::new(ip, network.addr())?,
            peer: route.number,
            partition: port.partition_key,
            is_engine: route.engine_port.is_some(),
            ignores_ids: route.is_socket,
            next_hop,
            is_resolved: mac.is_some(),
            ask_after: Time::ZERO,
        })
    }

    /// Whether the ICRC is right, as far as that can be told.
    #[inline(always)]
    pub fn verifies(&self, packet: &Packet<'_>, host: &Host) -> bool {
        packet.is_intact()
            || host.is_socket() && !self.is_engine && packet.is_intact_but_for_its_id()
    }

    #[inline(always)]
    pub fn carried(&self, packet: &Packet<'_>) -> bool {
        packet.flow.hosts == self.returning && self.partition.admits(packet.header.partition)
    }

    /// Asks for the next hop's MAC address, unless that was done lately.
    pub fn ask(&mut self, now: Time, host: &mut Host) {
        if now >= self.ask_after {
            self.ask_after = now + if self.is_resolved { RECHECK_INTERVAL } else { ASK_INTERVAL };
            host.ask(self.next_hop);
        }
    }

    pub fn resolve(&mut self, next_hop: Mac) {
        self.envelope.readdress(next_hop);
        self.is_resolved = true;
    }
}

/// The flags of a request.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    pub wants_ack: bool,
    pub is_solicited: bool,
}

/// Sends packets down a path.
pub struct Transmitter<'a, O> {
    pub path: &'a Path,
    pub outlet: &'a mut O,
}

impl<O: Outlet> Transmitter<'_, O> {
    /// Sends a packet, for which there must be room. Its payload has `len` bytes.
    #[inline(always)]
    pub fn send<'a>(
        &mut self,
        verb: Verb,
        packet: Sequence,
        Marks { wants_ack, is_solicited }: Marks,
        len: u32,
        payload: impl IntoIterator<Item = Source<'a>>,
    ) {
        let Path { ref envelope, peer: destination, partition, .. } = *self.path;
        let header =
            Header { verb, partition, destination, psn: packet.psn(), wants_ack, is_solicited };
        let (outlet, path) = (&mut *self.outlet, self.path);
        wire::encode(envelope.flow(), &header, len as usize, payload, move |len| {
            outlet.packet(path, len)
        });
    }
}
