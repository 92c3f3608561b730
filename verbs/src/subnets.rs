//! The IP subnets from which a RoCE port may take its address.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::{Error, Gid, Result};

/// They are held in place, so that [`PortOptions`](crate::PortOptions) is `Copy`.
const MOST: usize = 32;

/// From 1 to 32 ranges of IP addresses.
///
/// ```
/// let subnets: byway_verbs::Subnets = "10.1.2.3/16, FD00::/8".parse()?;
/// assert_eq!(subnets.to_string(), "10.1.0.0/16,fd00::/8");
/// # Ok::<(), byway_verbs::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Subnets([Option<IpNet>; MOST]);

impl Subnets {
    pub(crate) fn contains(&self, gid: Gid) -> bool {
        self.0.iter().flatten().any(|subnet| subnet.contains(&gid.ip()))
    }
}

impl FromStr for Subnets {
    type Err = Error;

    /// Reads CIDR ranges with commas, semicolons or white space between them.
    fn from_str(text: &str) -> Result<Self> {
        let bad =
            |name: &str, reason: &str| Error::BadName { name: name.into(), reason: reason.into() };
        let tight = text.split('/').map(str::trim).collect::<Vec<_>>().join("/");
        let is_separator = |c: char| c.is_whitespace() || matches!(c, ',' | ';');
        let mut subnets = [None; MOST];
        for (index, range) in tight.split(is_separator).filter(|it| !it.is_empty()).enumerate() {
            let too_many = || bad(range, &format!("it comes after {MOST} other ranges"));
            let place = subnets.get_mut(index).ok_or_else(too_many)?;
            *place = Some(parse_range(range).map_err(|reason| bad(range, reason))?);
        }
        if subnets[0].is_none() {
            return Err(bad(text, "it names no range"));
        }
        Ok(Self(subnets))
    }
}

fn parse_range(range: &str) -> Result<IpNet, &'static str> {
    let (address, prefix) = range.split_once('/').unwrap_or((range, ""));
    let address: IpAddr = address.parse().map_err(|_| "it does not start with an IP address")?;
    let prefix: u8 =
        prefix.parse().map_err(|_| "it does not end in a prefix length, such as /24")?;
    // Tools show an IPv4 address in a GID table as `::ffff:10.1.2.3`.
    let subnet = match (address.to_canonical(), prefix.checked_sub(96)) {
        (mapped, Some(rest)) if mapped != address => IpNet::new(mapped, rest),
        _ => IpNet::new(address, prefix),
    };
    subnet.map(|subnet| subnet.trunc()).map_err(|_| "its prefix is longer than its address")
}

impl fmt::Display for Subnets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges: Vec<_> = self.0.iter().flatten().map(IpNet::to_string).collect();
        f.pad(&ranges.join(","))
    }
}

impl fmt::Debug for Subnets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subnets({self})")
    }
}
