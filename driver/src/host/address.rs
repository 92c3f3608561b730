//! The IP address that the kernel has for an interface.

use std::net::IpAddr;

use if_addrs::IfAddr;
use ipnet::IpNet;

use crate::error::During;
use crate::xdp::interface::Interface;
use crate::{Error, Result};

/// An interface of this thread's network namespace, and one of its addresses: the `wanted` one, or
/// else its first IPv4 one, or else its first IPv6 one that is not link-local. An error is about the
/// port `device`.
pub fn addressed(device: &str, name: &str, wanted: Option<IpAddr>) -> Result<(Interface, IpNet)> {
    let interface = Interface::find(name).map_err(|error| match error {
        Error::Unusable { cause, remedy, .. } => Error::unusable(device, cause, remedy),
        other => other,
    })?;
    let addresses = if_addrs::get_if_addrs().during("list the network addresses")?;
    let own = addresses.iter().filter(|it| it.index == Some(interface.index));
    let networks = own.filter_map(|it| match &it.addr {
        IfAddr::V4(address) => IpNet::new(address.ip.into(), address.prefixlen).ok(),
        IfAddr::V6(address) if address.ip.is_unicast_link_local() => None,
        IfAddr::V6(address) => IpNet::new(address.ip.into(), address.prefixlen).ok(),
    });
    let network = networks
        .filter(|network| wanted.is_none_or(|wanted| wanted == network.addr()))
        .min_by_key(|network| network.addr().is_ipv6());
    let missing = || match wanted {
        None => Error::unusable(
            device,
            "the interface has no IP address",
            format!("give it one with `ip address add ADDRESS/PREFIX dev {name}`"),
        ),
        Some(wanted) => Error::unusable(
            device,
            format!("{wanted} is not one of the interface's addresses, or is link-local"),
            format!("choose from `ip address show dev {name} scope global`"),
        ),
    };
    Ok((interface, network.ok_or_else(missing)?))
}
