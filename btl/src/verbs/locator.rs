//! Which of a peer's rails this one is likely to reach, judged from addresses alone.
//!
//! This only orders the attempts and rules out the hopeless. The probe decides.

use std::net::IpAddr;

use byway_verbs::{Device, Gid, GidKind, Provider};
use if_addrs::IfAddr;

/// The bits of an affinity, from the weightiest.
const SAME_SUBNET: u8 = 1 << 2;
const SAME_PORT: u8 = 1 << 1;
const SAME_NUMA_NODE: u8 = 1 << 0;

/// The bits of a GID before an IPv4 address.
const IPV4_MAPPED: u32 = 96;

/// Where a rail is.
pub(super) struct Locator {
    kind: GidKind,
    gid: Gid,
    /// The leading bits of the GID that name its subnet.
    prefix: u32,
    /// Whether the device is on the NUMA node of the thread that opened it.
    is_near: bool,
}

impl Locator {
    pub(super) fn of<P: Provider>(device: &Device<P>) -> Self {
        let (kind, gid) = (device.port().gid.kind, device.port().gid.gid);
        let prefix = match device.port().engine {
            Some(engine) => IPV4_MAPPED + u32::from(engine.prefix),
            None if kind == GidKind::InfiniBand => 64,
            None => subnet_prefix(gid.ip()),
        };
        Self { kind, gid, prefix, is_near: device.info().numa_node.is_some_and(is_running_on) }
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        [&[self.kind as u8], &self.gid.0[..]].concat()
    }

    /// How likely this rail is to reach the one that `theirs` locates, or why it cannot.
    pub(super) fn affinity(&self, theirs: &[u8]) -> Result<u8, String> {
        let (kind, gid) = parse(theirs).ok_or("its locator is malformed")?;
        if kind != self.kind || gid.ip().is_ipv4() != self.gid.ip().is_ipv4() {
            return Err(format!("it uses {kind} {gid} and this end {} {}", self.kind, self.gid));
        }
        let difference = u128::from_be_bytes(gid.0) ^ u128::from_be_bytes(self.gid.0);
        let same_subnet = difference.leading_zeros() >= self.prefix;
        if kind == GidKind::InfiniBand && !same_subnet {
            return Err(format!("{gid} and {} are on different InfiniBand subnets", self.gid));
        }
        let bit = |holds: bool, bit| if holds { bit } else { 0 };
        Ok(bit(same_subnet, SAME_SUBNET)
            | bit(difference == 0, SAME_PORT)
            | bit(self.is_near, SAME_NUMA_NODE))
    }
}

fn parse(locator: &[u8]) -> Option<(GidKind, Gid)> {
    let (&code, gid) = locator.split_first()?;
    let kinds = [GidKind::InfiniBand, GidKind::RoceV2, GidKind::RoceV1];
    Some((kinds.into_iter().find(|&kind| kind as u8 == code)?, Gid(gid.try_into().ok()?)))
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

fn is_running_on(node: u32) -> bool {
    let cpu = rustix::thread::sched_getcpu();
    std::fs::exists(format!("/sys/devices/system/node/node{node}/cpu{cpu}")).unwrap_or(false)
}
