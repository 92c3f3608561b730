//! Next hops, as the kernel at the near end of a veth pair finds them.

use std::net::{IpAddr, Ipv4Addr};

use byway_driver::host::Neighbours;
use byway_driver::testing::traffic::eventually;
use byway_driver::{Mac, Port};

use crate::veth::{self, End};

const FAR: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 2));
const REMOTE: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 9));
const OTHER_MAC: Mac = Mac([2, 0, 0, 0, 0, 9]);

fn open(end: &End) -> Neighbours {
    end.enter();
    Neighbours::open(veth::NAME, None).unwrap()
}

#[track_caller]
fn resolves(neighbours: &mut Neighbours, peer: IpAddr, mac: Mac) {
    eventually("the next hop was found", || neighbours.find(peer).unwrap() == Some(mac));
}

#[test]
#[ignore = "needs root"]
fn a_peer_on_the_link_is_resolved_from_any_namespace_while_ports_are_open() {
    let (near, far) = veth::pair(1500, 1);
    let (_own, port, mut neighbours) = (near.open(), far.open(), open(&near));
    assert_eq!(neighbours.network().to_string(), "198.51.100.1/24");
    far.enter();
    assert_eq!(neighbours.find(FAR).unwrap(), None);
    resolves(&mut neighbours, FAR, port.mac());
    // Itself, nobody, and everybody.
    for host in [1, 3, 255, 1, 3, 255] {
        assert_eq!(neighbours.find([198, 51, 100, host].into()).unwrap(), None);
    }
    near.ip("link set wire down");
    assert_eq!(neighbours.find(FAR).unwrap(), None);
    near.ip("link delete wire");
    assert_eq!(neighbours.find(FAR).unwrap(), None);
}

#[test]
#[ignore = "needs root"]
fn a_remote_peer_has_its_gateways_address_and_none_without_a_route() {
    let (near, far) = veth::pair(1500, 1);
    far.ip(&format!("link set wire address {OTHER_MAC}"));
    let mut neighbours = open(&near);
    assert_eq!(neighbours.find(REMOTE).unwrap(), None);
    for kind in ["blackhole", "prohibit", "unreachable"] {
        near.ip(&format!("route replace {kind} default"));
        assert_eq!(neighbours.find(REMOTE).unwrap(), None);
    }
    assert_eq!(near.ip("-4 neighbour show"), "");

    near.ip(&format!("route replace default via {FAR}"));
    resolves(&mut neighbours, REMOTE, OTHER_MAC);
    near.ip("neighbour add fe80::7 lladdr 02:00:00:00:00:07 dev wire");
    near.ip("route add 203.0.113.0/24 via inet6 fe80::7 dev wire");
    resolves(&mut neighbours, REMOTE, Mac([2, 0, 0, 0, 0, 7]));
}

#[test]
#[ignore = "needs root"]
fn a_stale_entry_is_checked_and_a_permanent_one_is_left_alone() {
    let (near, _far) = veth::pair(1500, 1);
    let mut neighbours = open(&near);
    for (state, stays) in [("stale", false), ("permanent", true)] {
        near.ip(&format!("neighbour replace {FAR} lladdr {OTHER_MAC} dev wire nud {state}"));
        assert_eq!(neighbours.find(FAR).unwrap(), Some(OTHER_MAC));
        let shown = near.ip("-4 neighbour show");
        assert_eq!(shown.contains(&state.to_uppercase()), stays, "{shown}");
    }
}

#[test]
#[ignore = "needs root"]
fn an_interface_with_no_address_is_refused_with_the_remedy() {
    let (near, _far) = veth::pair(1500, 1);
    near.ip("-4 address flush dev wire");
    assert_eq!(
        Neighbours::open(veth::NAME, None).unwrap_err().to_string(),
        "xdp/wire: the interface has no IP address; \
         give it one with `ip address add ADDRESS/PREFIX dev wire`"
    );
    let error = Neighbours::open(veth::NAME, Some(FAR)).unwrap_err().to_string();
    assert!(error.contains("198.51.100.2 is not one of the interface's addresses"), "{error}");
}

#[test]
#[ignore = "needs root"]
fn ipv6_is_used_when_it_is_asked_for_or_all_that_there_is() {
    let (near, far) = veth::pair(1500, 1);
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    far.ip(&format!("link set wire address {OTHER_MAC}"));
    far.ip("address add 2001:db8::2/64 dev wire nodad");
    near.ip("address add 2001:db8::1/64 dev wire nodad");
    assert_eq!(open(&near).find(ip("2001:db8::2")).unwrap(), None);
    let mut neighbours = Neighbours::open(veth::NAME, Some(ip("2001:db8::1"))).unwrap();
    resolves(&mut neighbours, ip("2001:db8::2"), OTHER_MAC);

    near.ip("link add other up type veth");
    near.ip("link set veth0 up");
    near.ip("route add 2001:db8:2::/64 dev other");
    for peer in [FAR, ip("2001:db8::1"), ip("2001:db8:1::9"), ip("2001:db8:2::9")] {
        assert_eq!(neighbours.find(peer).unwrap(), None);
    }
    assert!(!near.ip("-6 neighbour show nud all").contains("::9"));
    near.ip("route add default via 2001:db8::2");
    resolves(&mut neighbours, ip("2001:db8:1::9"), OTHER_MAC);

    near.ip("-4 address flush dev wire");
    let neighbours = open(&near);
    assert_eq!(
        (neighbours.network().to_string(), neighbours.vlan()),
        ("2001:db8::1/64".into(), None)
    );
}
