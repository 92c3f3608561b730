//! Which of this host's addresses another host is likeliest to reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use byway_process::descriptor;
use if_addrs::Interface;

/// Addresses that are set aside for documentation, so that only a default route leads to them.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];

/// How the interfaces that lead to a host's own containers and guests are usually named.
const INWARD: [&str; 8] = ["br-", "cali", "cni", "docker", "lxcbr", "podman", "veth", "virbr"];

/// A sandbox may hide them, and the routes then still give some addresses.
fn interfaces() -> Vec<Interface> {
    if_addrs::get_if_addrs().unwrap_or_default()
}

/// Such an address means something only together with an interface.
pub(crate) fn needs_link(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The address from which the kernel would call each of `others`, of those that are not its own too.
pub fn sources_towards(others: &[IpAddr]) -> Vec<IpAddr> {
    let own = interfaces();
    let source = |&other: &IpAddr| {
        let any: IpAddr = if other.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = descriptor(|| UdpSocket::bind((any, 0))).ok()?;
        // This only looks up the route, and sends nothing.
        socket.connect((other, 9)).and(socket.local_addr()).ok().map(|local| local.ip())
    };
    others.iter().filter(|&&ip| own.iter().all(|it| it.ip() != ip)).filter_map(source).collect()
}

/// The addresses that another host might reach, likeliest first: those `preferred`, those that have a
/// default route, and then the rest.
pub fn own_addresses(preferred: &[IpAddr]) -> Vec<IpAddr> {
    let mut listed = interfaces();
    listed.retain(Interface::is_oper_up);
    let is_inward = |it: &Interface| INWARD.iter().any(|start| it.name.starts_with(start));
    listed.sort_by_key(|it| (is_inward(it), it.is_link_local(), it.ip().is_ipv6()));
    // Every interface has one of these, and each takes the room of four others.
    if listed.iter().any(|it| !it.is_loopback() && !is_inward(it) && !needs_link(it.ip())) {
        listed.retain(|it| !needs_link(it.ip()));
    }
    let routed = sources_towards(&FAR_AWAY).into_iter().filter(|&ip| !needs_link(ip));
    let mut addresses = Vec::new();
    for ip in preferred.iter().copied().chain(routed).chain(listed.iter().map(Interface::ip)) {
        if !ip.is_loopback() && !addresses.contains(&ip) {
            addresses.push(ip);
        }
    }
    addresses
}

/// `at`, once for each of our interfaces that is `wanted` if it needs one.
fn on_links(at: SocketAddr, wanted: impl Fn(&Interface) -> bool) -> Vec<SocketAddr> {
    let SocketAddr::V6(bare) = at else { return vec![at] };
    if !needs_link(at.ip()) || bare.scope_id() != 0 {
        return vec![at];
    }
    let links = interfaces().into_iter().filter(|it| needs_link(it.ip()) && wanted(it));
    let on = |link| SocketAddrV6::new(*bare.ip(), bare.port(), 0, link).into();
    links.filter_map(|it| it.index).map(on).collect()
}

/// Every place that `at` may mean.
pub fn on_each_link(at: SocketAddr) -> Vec<SocketAddr> {
    on_links(at, |_| true)
}

/// The place that `at` means to our address `own`.
pub fn on_link_of(own: IpAddr, at: SocketAddr) -> SocketAddr {
    on_links(at, |interface| interface.ip() == own).pop().unwrap_or(at)
}
