//! Which of our addresses should call which of a peer's.
//!
//! A rail on a named interface has that interface's addresses. Any other rail declares none, and
//! stands for the address that the control channel proved. A route is only a good guess: the
//! handshake has the last word.

use std::net::{IpAddr, Ipv4Addr};

use super::interface::{self, Address};
use crate::{Error, Path};

/// The most addresses that a rail declares, which keeps its card small.
const MAX_ADDRESSES: usize = 8;

/// A pair of addresses to connect.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Route {
    /// The address to call from, unless that is the kernel's choice.
    pub from: Option<IpAddr>,
    pub to: IpAddr,
    /// Where `to` stands among the peer's addresses.
    pub index: usize,
    /// 2 if the pair shares a subnet, plus 1 if the control channel reached the peer there.
    pub affinity: u8,
}

/// Where a rail is.
pub(super) struct Site {
    /// What the rail declares.
    pub addresses: Vec<Address>,
    /// All of this host's addresses.
    host: Vec<IpAddr>,
}

impl Site {
    pub fn new(name: Option<&str>) -> Result<Self, Error> {
        let mut addresses =
            name.map(interface::find).transpose()?.map_or(vec![], |it| it.addresses);
        addresses.truncate(MAX_ADDRESSES);
        // A rail with no interface must work in a sandbox that hides them.
        Ok(Self { addresses, host: interface::host_addresses().unwrap_or_default() })
    }

    pub fn is_named(&self) -> bool {
        !self.addresses.is_empty()
    }

    /// The addresses that this end has towards a peer.
    pub fn local(&self, path: Path) -> Result<Vec<Address>, Error> {
        let (local, remote) = ends(path)?;
        if !self.is_named() {
            return Ok(vec![local]);
        }
        let mut addresses = self.addresses.clone();
        addresses.retain(|it| !it.ip.is_loopback() || is_one_host(local, remote));
        if addresses.is_empty() {
            return Err(Error::Unreachable("loopback does not lead to another host".into()));
        }
        Ok(addresses)
    }

    /// The best route to a rail that declares `theirs`.
    pub fn route(&self, path: Path, theirs: &[Address]) -> Result<Route, Error> {
        let (local, remote) = ends(path)?;
        if !self.is_named() && theirs.is_empty() {
            return Ok(Route { from: None, to: remote.ip, index: 0, affinity: 3 });
        }
        let ours = self.local(path)?;
        let theirs = if theirs.is_empty() { &[remote] } else { theirs };
        // An address that both hosts have, as their container bridges do, leads each to itself.
        let crosses = |from: Address, to: Address| {
            !to.ip.is_loopback()
                && !self.host.contains(&to.ip)
                && theirs.iter().all(|it| it.ip != from.ip)
        };
        let pairs = ours.iter().flat_map(|&from| (0..).zip(theirs).map(move |to| (from, to)));
        let routes = pairs
            .filter(|(from, (_, to))| from.ip.is_ipv4() == to.ip.is_ipv4() && to.is_usable())
            .filter(|&(from, (_, &to))| is_one_host(local, remote) || crosses(from, to))
            .map(|(from, (index, to))| {
                let share_a_subnet = from.subnet_has(to.ip) || to.subnet_has(from.ip);
                let affinity = 2 * u8::from(share_a_subnet) + u8::from(to.ip == remote.ip);
                Route { from: self.is_named().then_some(from.ip), to: to.ip, index, affinity }
            });
        routes.min_by_key(|route| std::cmp::Reverse(route.affinity)).ok_or_else(|| {
            Error::Unreachable(format!(
                "none of {} leads to the peer's {}: a pair must be of one family, \
                 and not on both hosts",
                list(&ours),
                list(theirs)
            ))
        })
    }
}

/// The two addresses that are known to reach each other, ours first.
fn ends(path: Path) -> Result<(Address, Address), Error> {
    let loopback = Address::alone(Ipv4Addr::LOCALHOST.into());
    match path {
        Path::Own => Err(Error::Unreachable("TCP does not link an endpoint to itself".into())),
        Path::Unix { .. } => Ok((loopback, loopback)),
        Path::Ip { local, remote } => Ok((Address::alone(local), Address::alone(remote))),
    }
}

fn is_one_host(local: Address, remote: Address) -> bool {
    local == remote || remote.ip.is_loopback()
}

fn list(addresses: &[Address]) -> String {
    addresses.iter().map(Address::to_string).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIX: Path = Path::Unix { pid: None };
    /// A control channel between two hosts, on a network of its own.
    const AFAR: Path = Path::Ip {
        local: IpAddr::V4(Ipv4Addr::new(203, 0, 113, 1)),
        remote: IpAddr::V4(Ipv4Addr::new(203, 0, 113, 2)),
    };

    fn addresses(list: &str) -> Vec<Address> {
        let parse = |(ip, prefix): (&str, &str)| Address {
            ip: ip.parse().unwrap(),
            prefix: prefix.parse().unwrap(),
        };
        list.split_whitespace().map(|it| parse(it.split_once('/').unwrap())).collect()
    }

    /// The best route from a host that also has a container bridge.
    fn route(ours: &str, theirs: &str, path: Path) -> Result<Route, Error> {
        let host = addresses(&format!("{ours} 172.17.0.1/16")).iter().map(|it| it.ip).collect();
        Site { addresses: addresses(ours), host }.route(path, &addresses(theirs))
    }

    #[test]
    fn a_shared_subnet_ranks_first() {
        let near = route("192.0.2.1/24 2001:db8::1/64", "198.51.100.2/24 2001:db8::2/64", AFAR);
        let near = near.unwrap();
        assert_eq!((near.from, near.index), ("2001:db8::1".parse().ok(), 1));
        assert!(near.affinity > route("192.0.2.1/24", "198.51.100.2/24", AFAR).unwrap().affinity);
    }

    #[test]
    fn rails_with_no_common_family_do_not_pair() {
        assert!(route("192.0.2.1/24", "2001:db8::2/64", AFAR).is_err());
    }

    #[test]
    fn loopback_reaches_only_this_host() {
        assert!(route("127.0.0.1/8", "127.0.0.1/8", UNIX).is_ok());
        assert!(route("127.0.0.1/8", "192.0.2.2/24", AFAR).is_err());
        assert!(route("192.0.2.1/24", "127.0.0.2/8", AFAR).is_err());
    }

    #[test]
    fn scoped_and_wildcard_addresses_are_skipped() {
        let theirs = "fe80::2/64 0.0.0.0/0";
        assert!(route("192.0.2.1/24 2001:db8::1/64", theirs, AFAR).is_err());
    }

    #[test]
    fn an_address_that_both_hosts_have_is_no_route() {
        assert!(route("172.17.0.1/16", "172.17.0.1/16 172.17.0.9/16", AFAR).is_err());
        assert!(route("192.0.2.1/24", "172.17.0.1/16", AFAR).is_err());
        assert!(route("172.17.0.1/16", "172.17.0.1/16", UNIX).is_ok());
    }

    #[test]
    fn a_rail_with_no_interface_stands_for_the_proven_address() {
        for (ours, path, to) in [
            ("", AFAR, "203.0.113.2"),
            ("192.0.2.1/24", AFAR, "203.0.113.2"),
            ("", UNIX, "127.0.0.1"),
        ] {
            assert_eq!(route(ours, "", path).unwrap().to.to_string(), to);
        }
    }

    #[test]
    fn an_endpoint_has_no_route_to_itself() {
        assert!(route("", "", Path::Own).is_err());
    }
}
