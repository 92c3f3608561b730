//! The names of the links that the engine runs on.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use byway_driver::host;
use ipnet::Ipv4Net;

use crate::Error;

/// An IPv4 address for a NIC that the kernel does not have: `192.0.2.1/24`, or with a gateway to
/// other subnets, `192.0.2.1/24/via/192.0.2.254`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpSettings {
    pub(super) network: Ipv4Net,
    pub(super) gateway: Option<Ipv4Addr>,
}

/// Where the engine runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkName {
    /// `vfio/0000:00:05.0@192.0.2.1/24`: a NIC that Byway drives, and the address to give it.
    Vfio(host::Address, IpSettings),
    /// `xdp/eth1`: an interface that the kernel keeps, through AF_XDP.
    Xdp(String),
    /// `udp/eth1`: a UDP socket on an interface.
    Udp(String),
    /// `vhost//run/switch.sock@192.0.2.1/24`: a vhost-user port as the driver names it, the address to
    /// give it, and the MTU if `/mtu/4200` follows. `vhost-server/` listens at the socket.
    Vhost(String, IpSettings, Option<usize>),
}

fn bad(text: &str, why: impl fmt::Display) -> Error {
    Error::BadName { name: text.into(), reason: why.to_string() }
}

impl FromStr for IpSettings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.trim().to_ascii_lowercase();
        let (network, gateway) = match lower.split_once("/via/") {
            Some((network, gateway)) => (network, Some(gateway)),
            None => (&*lower, None),
        };
        let example = |_| bad(text, "give an IPv4 address and its prefix, such as 192.0.2.1/24");
        let network: Ipv4Net = network.parse().map_err(example)?;
        let is_host = |ip: Ipv4Addr| {
            let is_reserved =
                network.prefix_len() < 31 && [network.network(), network.broadcast()].contains(&ip);
            network.contains(&ip) && !is_reserved && !ip.is_multicast() && !ip.is_unspecified()
        };
        if !is_host(network.addr()) {
            return Err(bad(text, format_args!("{} is not a host's address", network.addr())));
        }
        let check = |gateway: &str| {
            let gateway = gateway.parse().ok().filter(|&ip| is_host(ip) && ip != network.addr());
            gateway.ok_or_else(|| {
                bad(text, format_args!("the gateway must be another host in {}", network.trunc()))
            })
        };
        Ok(Self { network, gateway: gateway.map(check).transpose()? })
    }
}

impl fmt::Display for IpSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.network.fmt(f)?;
        self.gateway.iter().try_for_each(|gateway| write!(f, "/via/{gateway}"))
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
                let settings = settings.to_ascii_lowercase();
                let (ip, mtu) = settings.split_once("/mtu/").unzip();
                let mtu = mtu.map(str::parse).transpose();
                let mtu =
                    mtu.map_err(|_| bad(text, "end it with the MTU's bytes, as in /mtu/4200"))?;
                Ok(Self::Vhost(format!("{kind}/{socket}"), ip.unwrap_or(&settings).parse()?, mtu))
            }
            "xdp" | "udp" if rest.contains('@') => {
                Err(bad(text, "it has its interface's IP address, so leave out the @ and the rest"))
            }
            "xdp" if !rest.is_empty() => Ok(Self::Xdp(rest.into())),
            "udp" if !rest.is_empty() => Ok(Self::Udp(rest.into())),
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
            Self::Xdp(interface) => write!(f, "xdp/{interface}"),
            Self::Udp(interface) => write!(f, "udp/{interface}"),
            Self::Vhost(port, ip, None) => write!(f, "{port}@{ip}"),
            Self::Vhost(port, ip, Some(mtu)) => write!(f, "{port}@{ip}/mtu/{mtu}"),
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
        assert_eq!(spell("xdp/eth1"), "xdp/eth1");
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
            ("vhost//run/switch.sock", "a socket and an IP address"),
            ("vhost/@192.0.2.1/24", "a socket and an IP address"),
            ("vhost/s@192.0.2.1/24/mtu/jumbo", "as in /mtu/4200"),
            ("xdp/eth0@192.0.2.1/24", "leave out"),
            ("vfio/00:05.0", "add an IP address"),
            ("vfio/eth0@192.0.2.1/24", "PCI address"),
            ("vfio/00:05.0@192.0.2.1", "its prefix"),
            ("vfio/00:05.0@2001:db8::1/64", "IPv4"),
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
