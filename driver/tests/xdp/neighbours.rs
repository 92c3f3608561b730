//! Next hops, as the kernel at the near end of a veth pair finds them.

use std::net::Ipv4Addr;

use byway_driver::host::Neighbours;
use byway_driver::testing::traffic::eventually;
use byway_driver::{Mac, Port};

use crate::veth::{self, End};

const FAR: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 2);
const REMOTE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 9);
const OTHER_MAC: Mac = Mac([2, 0, 0, 0, 0, 9]);

fn open(end: &End) -> Neighbours {
    end.enter();
    Neighbours::open(veth::NAME).unwrap()
}

#[track_caller]
fn resolves(neighbours: &mut Neighbours, peer: Ipv4Addr, mac: Mac) {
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
        assert_eq!(neighbours.find(Ipv4Addr::new(198, 51, 100, host)).unwrap(), None);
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
        Neighbours::open(veth::NAME).unwrap_err().to_string(),
        "xdp/wire: the interface has no IPv4 address; \
         give it one with `ip address add ADDRESS/PREFIX dev wire`"
    );
}
