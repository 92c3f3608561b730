//! What a user is told when a port cannot be opened.

use byway_driver::testing::Xdp;
use byway_driver::{Error, Options, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::veth::{self, End};
use crate::with_mtu;

/// What the remedy for a lack of privilege names.
const ADVISED: CapabilitySet = CapabilitySet::BPF
    .union(CapabilitySet::PERFMON)
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::NET_RAW);

#[track_caller]
fn assert_refused(outcome: Result<Xdp>, part_of_cause: &str, part_of_remedy: &str) {
    let Err(Error::Unusable { cause, remedy, .. }) = &outcome else {
        panic!("not refused with a remedy: {:?}", outcome.err());
    };
    assert!(cause.contains(part_of_cause) && remedy.contains(part_of_remedy), "{cause}; {remedy}");
}

/// Opens a port on a thread that has only these capabilities.
fn open_having(end: &End, effective: CapabilitySet) -> Result<Xdp> {
    let open = || {
        end.enter();
        let sets = CapabilitySets { effective, ..capabilities(None).unwrap() };
        set_capabilities(None, sets).unwrap();
        Xdp::open(veth::NAME, &Options::default())
    };
    std::thread::scope(|scope| scope.spawn(open).join().unwrap())
}

#[test]
fn an_unknown_interface_is_refused() {
    for name in ["no-such-nic", "", "a-name-that-is-too-long-for-linux", "nul\0"] {
        assert_refused(Xdp::open(name, &Options::default()), "no such interface", "ip link");
    }
}

#[test]
#[ignore = "needs root"]
fn an_interface_that_is_not_ethernet_is_refused() {
    let (near, _far) = veth::pair(1500, 1);
    near.enter();
    assert_refused(Xdp::open("lo", &Options::default()), "not Ethernet", "choose");
}

#[test]
#[ignore = "needs root"]
fn an_mtu_beyond_a_buffer_or_the_interface_is_refused() {
    let (near, _far) = veth::pair(1500, 1);
    assert_refused(near.open_with(&with_mtu(3827)), "does not fit", "at most 3826");
    assert_refused(near.open_with(&with_mtu(1501)), "MTU is 1500", "ip link set wire mtu 1501");
}

#[test]
#[ignore = "needs root"]
fn an_interface_has_one_port_at_a_time() {
    let (near, _far) = veth::pair(1500, 2);
    for _ in 0..3 {
        let _port = near.open();
        assert_refused(near.open_with(&Options::default()), "already has", "end the process");
    }
    assert!(!near.has_program());
}

#[test]
#[ignore = "needs root"]
fn a_lack_of_privilege_names_capabilities_that_suffice() {
    let (near, _far) = veth::pair(1500, 1);
    for having in [CapabilitySet::empty(), ADVISED - CapabilitySet::NET_RAW] {
        assert_refused(open_having(&near, having), "may not use AF_XDP", "setcap cap_bpf");
        assert!(!near.has_program());
    }
    let _port = open_having(&near, ADVISED | CapabilitySet::IPC_LOCK).unwrap();
    assert!(near.has_program());
}

#[test]
#[ignore = "needs root"]
fn a_low_memlock_limit_is_named() {
    let (near, _far) = veth::pair(1500, 2);
    // The limit is the whole process's, but every other test has CAP_IPC_LOCK.
    let limit = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), ..limit }).unwrap();
    let outcome = open_having(&near, ADVISED);
    setrlimit(Resource::Memlock, limit).unwrap();
    assert_refused(outcome, "the memlock limit is 64 KiB", "ulimit -l");
    assert!(!near.has_program());
}
