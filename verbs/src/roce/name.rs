//! The names of the links that the engine runs on.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use byway_driver::host;
use ipnet::IpNet;

use crate::Error;

/// An IP address for a NIC that the kernel does not have, such as `192.0.2.1/24` or
/// `2001:db8::1/64`. A gateway to other subnets, a VLAN and an MTU may follow, as in
/// `192.0.2.1/24/via/192.0.2.254/vlan/100/mtu/4200`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpSettings {
    pub(super) network: IpNet,
    pub(super) gateway: Option<IpAddr>,
    pub(super) vlan: Option<u16>,
    pub(super) mtu: Option<usize>,
}

/// Where the engine runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkName {
    /// `vfio/0000:00:05.0@192.0.2.1/24`: a NIC that Byway drives, and the address to give it.
    Vfio(host::Address, IpSettings),
    /// `xdp/eth1`: an interface that the kernel keeps, through AF_XDP. `xdp/eth1@2001:db8::1` also
    /// says which of its addresses to use.
    Xdp(String, Option<IpAddr>),
    /// `udp/eth1` or `udp/eth1@2001:db8::1`: UDP sockets on an interface.
    Udp(String, Option<IpAddr>),
    /// `vhost//run/switch.sock@192.0.2.1/24`: a vhost-user port as the driver names it, and the
    /// address to give it. `vhost-server/` listens at the socket.
    Vhost(String, IpSettings),
}

fn bad(text: &str, why: impl fmt::Display) -> Error {
    Error::BadName { name: text.into(), reason: why.to_string() }
}

impl FromStr for IpSettings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        let parts: Vec<_> = lower.split('/').map(str::trim).collect();
        let (network, options) = parts.split_at(parts.len().min(2));
        let example = |_| bad(text, "give an IP address and its prefix, such as 192.0.2.1/24");
        let network: IpNet = network.join("/").parse().map_err(example)?;
        let is_host = |ip: IpAddr| {
            let is_reserved = network.prefix_len() + 1 < network.max_prefix_len()
                && (ip == network.network() || ip.is_ipv4() && ip == network.broadcast());
            let is_unicast = !ip.is_multicast() && !ip.is_unspecified() && ip == ip.to_canonical();
            network.contains(&ip) && !is_reserved && is_unicast
        };
        if !is_host(network.addr()) {
            return Err(bad(text, format_args!("{} is not a host's address", network.addr())));
        }
        // An IPv6 router is usually known by its link-local address.
        let is_gateway = |&ip: &IpAddr| match (ip, network) {
            _ if ip == network.addr() => false,
            (IpAddr::V6(ip), IpNet::V6(_)) if ip.is_unicast_link_local() => true,
            _ => is_host(ip),
        };
        let mut settings = Self { network, gateway: None, vlan: None, mtu: None };
        for option in options.chunks(2) {
            match option {
                ["via", ip] if settings.gateway.is_none() => {
                    let why = format!("the gateway must be another host in {}", network.trunc());
                    let gateway = ip.parse().ok().filter(is_gateway);
                    settings.gateway = Some(gateway.ok_or_else(|| bad(text, why))?);
                }
                ["vlan", id] if settings.vlan.is_none() => {
                    let vlan = id.parse().ok().filter(|id| (1..=4094).contains(id));
                    settings.vlan =
                        Some(vlan.ok_or_else(|| bad(text, "a VLAN is from 1 to 4094"))?);
                }
                ["mtu", bytes] if settings.mtu.is_none() => {
                    let why = |_| bad(text, "give the MTU in bytes, as in /mtu/4200");
                    settings.mtu = Some(bytes.parse().map_err(why)?);
                }
                _ => {
                    return Err(bad(
                        text,
                        "only one each of /via/GATEWAY, /vlan/ID and /mtu/BYTES may follow the prefix",
                    ));
                }
            }
        }
        Ok(settings)
    }
}

impl fmt::Display for IpSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.network.fmt(f)?;
        self.gateway.iter().try_for_each(|gateway| write!(f, "/via/{gateway}"))?;
        self.vlan.iter().try_for_each(|vlan| write!(f, "/vlan/{vlan}"))?;
        self.mtu.iter().try_for_each(|mtu| write!(f, "/mtu/{mtu}"))
    }
}

impl FromStr for LinkName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (kind, rest) = text.trim().split_once('/').unwrap_or_default();
        match &*kind.to_ascii_lowercase() {
            "vfio" => {
                let missing =
                    || bad(text, "add an IP address, as in vfio/0000:00:05.0@192.0.2.1/24");
                let (address, ip) = rest.split_once('@').ok_or_else(missing)?;
                Ok(Self::Vfio(address.parse().map_err(|error| bad(text, error))?, ip.parse()?))
            }
            kind @ ("vhost" | "vhost-server") => {
                let example = format!("{kind}//run/switch.sock@192.0.2.1/24");
                let missing =
                    || bad(text, format!("give a socket and an IP address, as in {example}"));
                // A path may have an @ of its own.
                let parts = rest.rsplit_once('@').filter(|(socket, _)| !socket.is_empty());
                let (socket, settings) = parts.ok_or_else(missing)?;
                Ok(Self::Vhost(format!("{kind}/{socket}"), settings.parse()?))
            }
            kind @ ("xdp" | "udp") if !rest.is_empty() => {
                let (interface, address) = rest.split_once('@').unzip();
                let why =
                    |_| bad(text, "after the @, give one of the interface's IP addresses alone");
                let address = address.map(|ip| ip.trim().parse().map_err(why)).transpose()?;
                let link = if kind == "xdp" { Self::Xdp } else { Self::Udp };
                Ok(link(interface.unwrap_or(rest).trim().into(), address))
            }
            _ => Err(bad(
                text,
                "choose from: udp/INTERFACE, xdp/INTERFACE, vfio/PCI@IP/PREFIX, vhost/SOCKET@IP/PREFIX",
            )),
        }
    }
}

impl fmt::Display for LinkName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vfio(address, ip) => write!(f, "vfio/{address}@{ip}"),
            Self::Xdp(interface, address) | Self::Udp(interface, address) => {
                let kind = if matches!(self, Self::Xdp(..)) { "xdp" } else { "udp" };
                write!(f, "{kind}/{interface}")?;
                address.iter().try_for_each(|address| write!(f, "@{address}"))
            }
            Self::Vhost(port, ip) => write!(f, "{port}@{ip}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_as_typed_come_back_in_one_spelling() {
        let spell = |text: &str| text.parse::<LinkName>().unwrap().to_string();
        assert_eq!(spell(" UDP/Eth0\r\n"), "udp/Eth0");
        assert_eq!(spell("xdp/eth1 @ 2001:DB8:0::1"), "xdp/eth1@2001:db8::1");
        assert_eq!(
            spell("vfio/00:05.0@2001:DB8::1/64/VLAN/ 7/via/FE80::1"),
            "vfio/0000:00:05.0@2001:db8::1/64/via/fe80::1/vlan/7"
        );
        assert_eq!(spell("VHost//Run/a@B/mtu/1@192.0.2.1/24"), "vhost//Run/a@B/mtu/1@192.0.2.1/24");
        assert_eq!(
            spell("vhost-server/s@192.0.2.1/24/MTU/4200"),
            "vhost-server/s@192.0.2.1/24/mtu/4200"
        );
        assert_eq!(spell("vfio/00:1A.0@192.0.2.0/31"), "vfio/0000:00:1a.0@192.0.2.0/31");
        assert_eq!(
            spell("Vfio/0000:00:05.0@192.0.2.1/24/VIA/192.0.2.254"),
            "vfio/0000:00:05.0@192.0.2.1/24/via/192.0.2.254"
        );
    }

    #[test]
    fn a_bad_name_is_told_what_it_lacks() {
        let cases = [
            ("dpdk/eth0", "choose from"),
            ("udp/", "choose from"),
            ("xdp/eth0@192.0.2.1/24", "addresses alone"),
            ("vhost//run/switch.sock", "a socket and an IP address"),
            ("vhost/@192.0.2.1/24", "a socket and an IP address"),
            ("vhost/s@192.0.2.1/24/mtu/jumbo", "as in /mtu/4200"),
            ("vfio/00:05.0", "add an IP address"),
            ("vfio/eth0@192.0.2.1/24", "PCI address"),
            ("vfio/00:05.0@192.0.2.1", "its prefix"),
            ("vfio/00:05.0@ff02::1/64", "not a host's"),
            ("vfio/00:05.0@192.0.2.1/24/via/fe80::1", "another host"),
            ("vfio/00:05.0@192.0.2.1/24/vlan/4095", "from 1 to 4094"),
            ("vfio/00:05.0@192.0.2.1/24/vlan/1/vlan/2", "only one"),
            ("vfio/00:05.0@192.0.2.1/24/via", "only one"),
            ("vfio/00:05.0@192.0.2.0/24", "not a host's"),
            ("vfio/00:05.0@192.0.2.1/24/via/198.51.100.1", "another host in 192.0.2.0/24"),
            ("vfio/00:05.0@192.0.2.1/24/via/192.0.2.1", "another host"),
        ];
        for (text, phrase) in cases {
            let message = text.parse::<LinkName>().unwrap_err().to_string();
            assert!(message.contains(phrase), "{text}: {message}");
        }
    }
}
