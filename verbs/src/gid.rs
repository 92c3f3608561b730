//! GIDs, and which entry of a port's table to use.
//!
//! A RoCE port has an entry for each IP address and RoCE version, in no fixed order and with gaps.
//! Index 0 is usually a link-local RoCEv1 entry, which no router forwards, so the choice goes by
//! what an entry holds.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A port's global address. On RoCE it is an IP address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID read as an IP address.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub(crate) fn is_unicast(self) -> bool {
        !self.ip().is_unspecified() && !self.ip().is_multicast()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

/// The protocol that a GID is used with, from the most preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
#[non_exhaustive]
pub enum GidKind {
    /// Native InfiniBand.
    InfiniBand = 0,
    /// RoCE over UDP, which can be routed.
    RoceV2 = 1,
    /// RoCE directly over Ethernet.
    RoceV1 = 2,
}

impl GidKind {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        [Self::InfiniBand, Self::RoceV2, Self::RoceV1].into_iter().find(|&kind| kind as u8 == code)
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV2 => "RoCEv2",
            Self::RoceV1 => "RoCEv1",
        })
    }
}

/// One entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol.
    pub kind: GidKind,
    /// The network interface that the address belongs to, on RoCE.
    pub interface: Option<String>,
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} {}", self.index, self.kind, self.gid)?;
        if let Some(interface) = &self.interface {
            write!(f, " on {interface}")?;
        }
        f.write_str(")")
    }
}

/// How likely an address is to be one that peers reach, from the most likely.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Ipv4,
    GlobalIpv6,
    LinkLocal,
}

impl Scope {
    fn of(gid: Gid) -> Self {
        match gid.ip() {
            IpAddr::V4(ip) if !ip.is_link_local() => Self::Ipv4,
            IpAddr::V6(ip) if !ip.is_unicast_link_local() => Self::GlobalIpv6,
            _ => Self::LinkLocal,
        }
    }
}

/// The entry most likely to reach other hosts.
pub(crate) fn best<'a>(table: impl Iterator<Item = &'a GidEntry>) -> Option<&'a GidEntry> {
    table.min_by_key(|entry| (entry.kind, Scope::of(entry.gid), entry.index))
}
