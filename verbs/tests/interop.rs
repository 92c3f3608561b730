//! The suite between Byway's RoCE engine and Linux's soft-RoCE, across a veth pair.
//!
//! Soft-RoCE works only in the first network namespace, which these tests change. So run them in a
//! guest: `testbed/run --nodes 1 -- TEST_BINARY --ignored --test-threads 1`.

#![cfg(feature = "ibv")]

mod suite;

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::LazyLock;

use byway_verbs::ibv::Ibv;
use byway_verbs::roce::{Progress, Roce};
use byway_verbs::*;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use suite::rig::*;

/// The namespace of the engine's end.
static FAR_SIDE: LazyLock<File> = LazyLock::new(|| {
    let script = "set -e; test -d /run/testbed
        ip netns add engine
        ip link add soft type veth peer wire netns engine
        ip address add 198.51.100.1/24 dev soft; ip link set soft up
        ip -n engine address add 198.51.100.2/24 dev wire; ip -n engine link set wire up
        rdma link add soft0 type rxe netdev soft
        add() {
            $1 address add 2001:db8::$3/64 dev $2 nodad
            $1 link add link $2 name $2.100 up type vlan id 100
            $1 address add 198.18.0.$3/24 dev $2.100
        }
        add ip soft 1; add 'ip -n engine' wire 2
        gids=/sys/class/infiniband/soft0/ports/1/gids
        for gid in ffff:c633:6401 2001:0db8 ffff:c612:0001; do
            timeout 20 sh -c \"until grep -qs $gid $gids/?; do sleep .1; done\"
        done";
    assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
    File::open("/run/netns/engine").unwrap()
});

fn engine(link: &'static str) -> Device<Roce> {
    let namespace = FAR_SIDE.as_fd();
    let open = move || {
        move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network)).unwrap();
        Roce::open(&link.parse().unwrap(), Progress::Thread).unwrap()
    };
    Device::open(&std::thread::spawn(open).join().unwrap(), None, &PortOptions::default()).unwrap()
}

fn rxe_in(subnet: &str) -> Device<Ibv> {
    LazyLock::force(&FAR_SIDE);
    let mut options = PortOptions::default();
    options.subnets = Some(subnet.parse().unwrap());
    Device::open(&Ibv, Some("soft0"), &options).unwrap()
}

fn rxe() -> Device<Ibv> {
    rxe_in("198.51.100.0/24")
}

mod engine_to_rxe {
    crate::suite::instantiate!(
        #[ignore = "needs a guest"]
        on(crate::engine("xdp/wire"), crate::rxe())
    );
}

/// On a UDP socket, which hides the IP ids that rxe's ICRCs cover.
mod rxe_to_engine {
    crate::suite::instantiate!(
        #[ignore = "needs a guest"]
        on(crate::rxe(), crate::engine("udp/wire"))
    );
}

/// These are in `make test-ecosystem`.
mod variants {
    mod ipv6_to_rxe {
        crate::suite::instantiate!(
            #[ignore = "needs a guest"]
            on(crate::engine("xdp/wire@2001:db8::2"), crate::rxe_in("2001:db8::/64"))
        );
    }

    mod ipv6_from_rxe {
        crate::suite::instantiate!(
            #[ignore = "needs a guest"]
            on(crate::rxe_in("2001:db8::/64"), crate::engine("udp/wire@2001:db8::2"))
        );
    }

    /// The engine's frames carry their tag, and rxe's have lost theirs by the time XDP sees them.
    mod vlan_to_rxe {
        crate::suite::instantiate!(
            #[ignore = "needs a guest"]
            on(crate::engine("xdp/wire.100"), crate::rxe_in("198.18.0.0/24"))
        );
    }
}

#[test]
#[ignore = "needs a guest"]
fn the_engine_meets_rxe_over_ipv6_and_on_a_vlan() {
    let links = [
        ("xdp/wire@2001:db8::2", "2001:db8::/64"),
        ("udp/wire@2001:db8::2", "2001:db8::/64"),
        ("xdp/wire.100", "198.18.0.0/24"),
    ];
    for (link, subnet) in links {
        let devices = (engine(link), rxe_in(subnet));
        suite::one_sided::a_write_and_a_read_need_no_call_by_the_target(&devices);
    }
}

#[test]
#[ignore = "needs a guest"]
fn an_engine_that_did_not_get_port_4791_and_rxe_each_say_why_they_cannot_meet() {
    let (_first, second) = (engine("udp/wire"), engine("udp/wire"));
    let (mut a, mut b) = (End::new(&second), End::new(&rxe()));
    assert_says(a.qp.connect(&b.qp.address()), &["udp/wire", "only to 4791"]);
    assert_says(b.qp.connect(&a.qp.address()), &["soft0", "only to 4791"]);
}
