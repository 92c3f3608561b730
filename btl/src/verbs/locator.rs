//! Where a rail is: on its network, among its host's cards, and from the CPU that opened it.
//!
//! This only orders the attempts and rules out the hopeless. The probe decides.

use std::fs;
use std::net::IpAddr;
use std::time::Duration;

use byway_verbs::{Device, DeviceInfo, Gid, GidKind, Provider};
use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

/// The bits of an affinity, from the weightiest. Hosts that are built alike have each rail's card in
/// the same slot and under the same name, even when another card is missing or down.
const SAME_SUBNET: u8 = 1 << 3;
const SAME_PORT: u8 = 1 << 2;
const SAME_SLOT: u8 = 1 << 1;
const SAME_NAME: u8 = 1 << 0;

/// The bits of a GID before an IPv4 address.
const IPV4_MAPPED: u32 = 96;

/// The kernel's distances between NUMA nodes: from a node to itself, and the usual between sockets.
const LOCAL: u32 = 10;
const ACROSS_SOCKETS: u32 = 30;
/// What each further unit of that distance adds, which makes 500 ns across sockets.
const PER_DISTANCE: Duration = Duration::from_nanos(25);
/// What each bridge beyond the root port adds. A PCIe switch is two.
const PER_BRIDGE: Duration = Duration::from_nanos(50);
/// The path of a card that is behind no switch: the root, its port and the card.
const SHORTEST_PATH: usize = 3;

/// What a peer is told.
#[derive(Serialize, Deserialize)]
struct Place {
    kind: u8,
    gid: [u8; 16],
    /// The card's PCI address.
    slot: Option<String>,
    name: String,
}

pub(super) struct Locator {
    kind: GidKind,
    place: Place,
    /// The leading bits of the GID that name its subnet.
    prefix: u32,
}

impl Locator {
    pub(super) fn of<P: Provider>(device: &Device<P>) -> Self {
        let (kind, gid) = (device.port().gid.kind, device.port().gid.gid);
        let prefix = match device.port().engine {
            Some(engine) if gid.ip().is_ipv4() => IPV4_MAPPED + u32::from(engine.prefix),
            Some(engine) => engine.prefix.into(),
            None if kind == GidKind::InfiniBand => 64,
            None => subnet_prefix(gid.ip()),
        };
        let (slot, name) = (device.info().pci_path.last().cloned(), device.name().into());
        Self { kind, place: Place { kind: kind as u8, gid: gid.0, slot, name }, prefix }
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&self.place).expect("plain data can be encoded")
    }

    /// How likely this rail is to reach the one that `theirs` locates, or why it cannot.
    pub(super) fn affinity(&self, theirs: &[u8]) -> Result<u8, String> {
        let (kind, theirs) = parse(theirs).ok_or("its locator is malformed")?;
        let (gid, ours) = (Gid(theirs.gid), Gid(self.place.gid));
        if kind != self.kind || gid.ip().is_ipv4() != ours.ip().is_ipv4() {
            return Err(format!("it uses {kind} {gid} and this end {} {ours}", self.kind));
        }
        let difference = u128::from_be_bytes(gid.0) ^ u128::from_be_bytes(ours.0);
        let same_subnet = difference.leading_zeros() >= self.prefix;
        if kind == GidKind::InfiniBand && !same_subnet {
            return Err(format!("{gid} and {ours} are on different InfiniBand subnets"));
        }
        let bit = |holds: bool, bit| if holds { bit } else { 0 };
        Ok(bit(same_subnet, SAME_SUBNET)
            | bit(difference == 0, SAME_PORT)
            | bit(theirs.slot.is_some() && theirs.slot == self.place.slot, SAME_SLOT)
            | bit(theirs.name == self.place.name, SAME_NAME))
    }
}

/// The rough time that a device's distance from this thread's CPU adds to a message. As part of the
/// rail's latency, it makes the nearest card a peer's first lane.
pub(super) fn detour(device: &DeviceInfo) -> Duration {
    let distance = device.numa_node.map_or(LOCAL, distance_to);
    let bridges = device.pci_path.len().saturating_sub(SHORTEST_PATH);
    PER_DISTANCE * distance.saturating_sub(LOCAL) + PER_BRIDGE * bridges as u32
}

fn parse(locator: &[u8]) -> Option<(GidKind, Place)> {
    let place: Place = postcard::from_bytes(locator).ok()?;
    let kinds = [GidKind::InfiniBand, GidKind::RoceV2, GidKind::RoceV1];
    Some((kinds.into_iter().find(|&kind| kind as u8 == place.kind)?, place))
}

/// The prefix length of an address in GID form. One that the kernel does not know gets the usual.
fn subnet_prefix(ip: IpAddr) -> u32 {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    match interfaces.into_iter().find(|interface| interface.ip() == ip).map(|found| found.addr) {
        Some(IfAddr::V4(address)) => IPV4_MAPPED + u32::from(address.prefixlen),
        Some(IfAddr::V6(address)) => address.prefixlen.into(),
        None if ip.is_ipv4() => IPV4_MAPPED + 24,
        None => 64,
    }
}

/// The distance from this thread's CPU to a NUMA node.
fn distance_to(node: u32) -> u32 {
    let cpu = rustix::thread::sched_getcpu();
    let path = |node, file: &str| format!("/sys/devices/system/node/node{node}/{file}");
    let has_cpu = |node| fs::exists(path(node, &format!("cpu{cpu}"))).unwrap_or(false);
    if has_cpu(node) {
        return LOCAL;
    }
    // The file has a distance for each node that is online, in order, and their numbers may have gaps.
    let distances = fs::read_to_string(path(node, "distance")).unwrap_or_default();
    let online = (0..1024).filter(|&node| fs::exists(path(node, "")).unwrap_or(false));
    let ours = distances.split_whitespace().zip(online).find(|&(_, node)| has_cpu(node));
    ours.and_then(|(distance, _)| distance.parse().ok()).unwrap_or(ACROSS_SOCKETS)
}
