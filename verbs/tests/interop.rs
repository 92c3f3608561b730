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
        timeout 20 sh -c 'until grep -qs :ffff: /sys/class/infiniband/soft0/ports/1/gids/1; do sleep .1; done'";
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

fn rxe() -> Device<Ibv> {
    LazyLock::force(&FAR_SIDE);
    Device::open(&Ibv, Some("soft0"), &PortOptions::default()).unwrap()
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

#[test]
#[ignore = "needs a guest"]
fn an_engine_that_did_not_get_port_4791_and_rxe_each_say_why_they_cannot_meet() {
    let (_first, second) = (engine("udp/wire"), engine("udp/wire"));
    let (mut a, mut b) = (End::new(&second), End::new(&rxe()));
    assert_says(a.qp.connect(&b.qp.address()), &["udp/wire", "only to 4791"]);
    assert_says(b.qp.connect(&a.qp.address()), &["soft0", "only to 4791"]);
}
