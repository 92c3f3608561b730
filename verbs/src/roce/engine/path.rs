//! The way to a queue pair's peer: how its packets are addressed, and which packets are from it.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use byway_driver::Mac;

use super::host::Host;
use super::sequence::Sequence;
use super::time::Time;
use crate::provider::Route;
use crate::roce::wire::{self, Envelope, Header, Packet, Place, Verb};
use crate::{PartitionKey, PortSettings, QpNumber};

/// The least time between two questions about a next hop that is unknown, and about one that is
/// only in doubt.
const ASK_INTERVAL: Duration = Duration::from_millis(1);
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Where frames go.
pub trait Outlet {
    /// How many more it takes.
    fn room(&self) -> usize;

    /// Adds a frame of `len` bytes, for the caller to fill. There must be room.
    fn frame(&mut self, len: usize) -> &mut [u8];
}

pub struct Path {
    envelope: Envelope,
    peer: QpNumber,
    partition: PartitionKey,
    /// Whether the peer is an engine too, whose packets all have IP id 0.
    is_engine: bool,
    pub next_hop: Ipv4Addr,
    pub is_resolved: bool,
    ask_after: Time,
}

impl Path {
    /// `None` if there is no route.
    pub fn new(host: &Host, qp: QpNumber, port: &PortSettings, route: &Route) -> Option<Self> {
        let std::net::IpAddr::V4(ip) = route.gid?.ip() else { return None };
        let (next_hop, mac) = host.route(ip)?;
        let socket = SocketAddrV4::new(ip, route.engine_port.unwrap_or(byway_driver::ROCE_PORT));
        let to = Place { mac: mac.unwrap_or(Mac([0; 6])), socket };
        Some(Self {
            envelope: Envelope::new(host.place_of(qp), to, port.traffic_class),
            peer: route.number,
            partition: port.partition_key,
            is_engine: route.engine_port.is_some(),
            next_hop,
            is_resolved: mac.is_some(),
            ask_after: Time::ZERO,
        })
    }

    /// Whether the ICRC is right, as far as that can be told.
    #[inline]
    pub fn verifies(&self, packet: &Packet<'_>, host: &Host) -> bool {
        packet.is_intact()
            || host.hides_ids() && !self.is_engine && packet.is_intact_but_for_its_id()
    }

    #[inline]
    pub fn carried(&self, packet: &Packet<'_>) -> bool {
        packet.envelope.source().ip() == self.envelope.destination().ip()
            && self.partition.admits(packet.header.partition)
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
    /// Sends a packet, for which there must be room. `fill` writes its `len` bytes of payload.
    #[inline]
    pub fn send(
        &mut self,
        verb: Verb,
        packet: Sequence,
        Marks { wants_ack, is_solicited }: Marks,
        len: u32,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let Path { ref envelope, peer: destination, partition, .. } = *self.path;
        let header =
            Header { verb, partition, destination, psn: packet.psn(), wants_ack, is_solicited };
        let outlet = &mut *self.outlet;
        wire::encode(envelope, &header, len as usize, move |len| outlet.frame(len), fill);
    }
}
