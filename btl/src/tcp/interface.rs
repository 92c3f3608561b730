//! This host's network interfaces, and the addresses by which a peer might reach them.

use std::fmt;
use std::net::IpAddr;

use if_addrs::IfAddr;
use serde::{Deserialize, Serialize};

use crate::error::{During, Error};
use crate::ip::needs_link;

/// An IP address and the size of its subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// The address.
    pub ip: IpAddr,
    /// How many of its leading bits name the subnet.
    pub prefix: u8,
}

impl Address {
    /// An address whose subnet is not known.
    pub(super) fn alone(ip: IpAddr) -> Self {
        Self { ip: ip.to_canonical(), prefix: if ip.to_canonical().is_ipv4() { 32 } else { 128 } }
    }

    pub(super) fn subnet_has(self, other: IpAddr) -> bool {
        let common = match (self.ip, other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common >= self.prefix.into()
    }

    /// Whether it names one host, with no need to say on which link.
    pub(super) fn is_usable(self) -> bool {
        !needs_link(self.ip) && !self.ip.is_unspecified() && !self.ip.is_multicast()
    }

    /// Whether a host gave it to itself, for want of any other.
    fn is_makeshift(&self) -> bool {
        matches!(self.ip, IpAddr::V4(ip) if ip.is_link_local())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.ip, self.prefix)
    }
}

/// A network interface that can carry a rail.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Its name, such as `eth0`.
    pub name: String,
    /// Its addresses, of which there is at least one. Those in 169.254/16 count only if it has no other.
    pub addresses: Vec<Address>,
}

/// The interfaces that are up and have an address, other than IPv6's link-local one.
pub fn interfaces() -> Result<Vec<Interface>, Error> {
    let mut interfaces: Vec<Interface> = Vec::new();
    for entry in entries()? {
        let address = address_of(&entry);
        if !entry.is_oper_up() || !address.is_usable() {
            continue;
        }
        match interfaces.iter_mut().find(|interface| interface.name == entry.name) {
            Some(interface) => interface.addresses.push(address),
            None => interfaces.push(Interface { name: entry.name, addresses: vec![address] }),
        }
    }
    for Interface { addresses, .. } in &mut interfaces {
        if !addresses.iter().all(Address::is_makeshift) {
            addresses.retain(|address| !address.is_makeshift());
        }
    }
    Ok(interfaces)
}

/// The usable interface with this name.
pub(super) fn find(name: &str) -> Result<Interface, Error> {
    let usable = interfaces()?;
    usable.iter().find(|interface| interface.name == name).cloned().ok_or_else(|| {
        let names: Vec<&str> = usable.iter().map(|interface| &*interface.name).collect();
        let names = if names.is_empty() { "none".into() } else { names.join(", ") };
        Error::Unreachable(format!(
            "interface `{name}` does not exist, is down or has no usable address; \
             usable interfaces: {names}"
        ))
    })
}

/// Every address that leads to this host. One on an idle bridge does too, though it is not up.
pub(super) fn host_addresses() -> Result<Vec<IpAddr>, Error> {
    Ok(entries()?.iter().map(if_addrs::Interface::ip).collect())
}

fn entries() -> Result<Vec<if_addrs::Interface>, Error> {
    if_addrs::get_if_addrs().during("list the network interfaces")
}

fn address_of(entry: &if_addrs::Interface) -> Address {
    match &entry.addr {
        IfAddr::V4(v4) => Address { ip: v4.ip.into(), prefix: v4.prefixlen },
        IfAddr::V6(v6) => Address { ip: v6.ip.into(), prefix: v6.prefixlen },
    }
}
