//! The IPv4 address that the kernel has for an interface.

use if_addrs::IfAddr;
use ipnet::Ipv4Net;

use crate::error::During;
use crate::xdp::interface::Interface;
use crate::{Error, Result};

/// An interface of this thread's network namespace, and its first IPv4 address. An error is about
/// the port `device`.
pub fn addressed(device: &str, name: &str) -> Result<(Interface, Ipv4Net)> {
    let interface = Interface::find(name).map_err(|error| match error {
        Error::Unusable { cause, remedy, .. } => Error::unusable(device, cause, remedy),
        other => other,
    })?;
    let addresses = if_addrs::get_if_addrs().during("list the network addresses")?;
    let mut own = addresses.iter().filter(|it| it.index == Some(interface.index));
    let network = own.find_map(|it| match &it.addr {
        IfAddr::V4(address) => Ipv4Net::new(address.ip, address.prefixlen).ok(),
        IfAddr::V6(_) => None,
    });
    let remedy = format!("give it one with `ip address add ADDRESS/PREFIX dev {name}`");
    let missing = || Error::unusable(device, "the interface has no IPv4 address", remedy);
    Ok((interface, network.ok_or_else(missing)?))
}
