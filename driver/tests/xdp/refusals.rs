//! What a user is told when a port cannot be opened, and what a port makes do with.

#[expect(dead_code, reason = "only a program that does nothing is needed")]
#[path = "../../src/xdp/assembler.rs"]
mod assembler;
#[expect(dead_code, reason = "as above")]
#[path = "../../src/xdp/bpf.rs"]
mod bpf;

use std::os::fd::AsFd;

use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE};
use byway_driver::testing::traffic::eventually;
use byway_driver::testing::{Xdp, conformance};
use byway_driver::{Error, Options, Port, Result};
use rustix::process::{Resource, Rlimit, Uid, getrlimit, setrlimit};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_thread_res_uid,
};

use self::assembler::Assembler;
use crate::veth::{self, End};
use crate::{ROCE, next_datagram, udp, with_mtu};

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
    let error = Xdp::open("lo@192.0.2", &Options::default()).unwrap_err().to_string();
    assert_eq!(error, "xdp/lo@192.0.2: \"192.0.2\" is not an IP address");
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
fn another_users_process_and_one_with_too_little_privilege_cannot_share() {
    let (near, _far) = veth::pair(1500, 1);
    let _port = near.open();
    assert_refused(open_having(&near, ADVISED), "may not share", "cap_sys_admin");
    assert_eq!(open_having(&near, ADVISED | CapabilitySet::SYS_ADMIN).unwrap().name(), "xdp/wire");
    let as_another = || {
        set_thread_res_uid(Uid::from_raw(65534), Uid::ROOT, Uid::ROOT).unwrap();
        near.open_with(&Options::default())
    };
    let outcome = std::thread::scope(|scope| scope.spawn(as_another).join().unwrap());
    assert_refused(outcome, "another user's", "wait");
}

#[test]
#[ignore = "needs root"]
fn an_interface_with_some_other_program_is_refused() {
    let mut code = Assembler::default();
    // This is XDP_PASS.
    code.exit(2);
    let program = bpf::load("other", &code.finish()).unwrap();
    for hook in [XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE] {
        let (near, _far) = veth::pair(1500, 1);
        near.enter();
        // SAFETY: the name ends in a zero.
        let index = unsafe { libc::if_nametoindex(c"wire".as_ptr()) };
        let _link = bpf::link(program.as_fd(), index, hook).unwrap();
        assert_refused(near.open_with(&Options::default()), "already has", "end the process");
    }
}

#[test]
#[ignore = "needs root"]
fn a_lack_of_privilege_names_capabilities_that_suffice() {
    let (near, _far) = veth::pair(1500, 1);
    for having in [CapabilitySet::empty(), ADVISED - CapabilitySet::NET_RAW] {
        assert_refused(open_having(&near, having), "may not use AF_XDP", "setcap cap_bpf");
        eventually("the program went", || !near.has_program());
    }
    let _port = open_having(&near, ADVISED | CapabilitySet::IPC_LOCK).unwrap();
    assert!(near.has_program());
}

#[test]
#[ignore = "needs root"]
fn a_low_memlock_limit_leaves_some_or_all_queues_to_the_ring_buffer() {
    // The limit and the warning are the whole process's, so the test runs in one of its own.
    const IS_CHILD: &str = "XDP_TEST_CHILD";
    if std::env::var_os(IS_CHILD).is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child.args(["--ignored", "--nocapture", "a_low_memlock_limit"]).env(IS_CHILD, "1");
        let output = child.output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        let warning = ["on 0 of 4 receive queues", "limit is 64 KiB", "17920 KiB with `ulimit -l`"];
        let is_warned = warning.iter().all(|part| stderr.contains(part));
        return assert!(output.status.success() && is_warned, "{stderr}");
    }
    let limit = getrlimit(Resource::Memlock);
    let open_within = |end, bytes| {
        setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..limit }).unwrap();
        let outcome = open_having(end, ADVISED);
        setrlimit(Resource::Memlock, limit).unwrap();
        outcome.unwrap()
    };
    let (near, far) = veth::pair(1500, 4);
    conformance::check(&mut open_within(&near, 64 << 10), &mut open_within(&far, 64 << 10));

    // There is room for one queue.
    let mut port = open_within(&far, 8 << 20);
    for flow in 0..64 {
        udp(&near, "198.51.100.1:0").send_to(&[flow], ROCE).unwrap();
        assert_eq!(next_datagram(&mut port), [flow]);
    }
}
