//! The suite on the first usable RDMA device, between queue pairs in loopback. Run it with
//! `--ignored` where there is one.

#![cfg(feature = "ibv")]

mod suite;

use std::process::Command;

use byway_verbs::ibv::Ibv;
use byway_verbs::*;
use suite::rig::*;

fn open_with(options: PortOptions) -> Devices<Ibv> {
    [(); 2].map(|()| Device::open(&Ibv, None, &options).unwrap()).into()
}

fn open() -> Devices<Ibv> {
    open_with(PortOptions::default())
}

suite::instantiate!(
    #[ignore = "needs an RDMA device"]
    on open()
);

#[test]
fn a_missing_device_is_an_error_on_any_machine() {
    let error = Device::open(&Ibv, Some("absent0"), &PortOptions::default()).unwrap_err();
    let expected =
        matches!(error, Error::NoLibrary | Error::NoDevice | Error::UnknownDevice { .. });
    assert!(expected, "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_description_matches_what_opening_puts_in_force() {
    let (device, _) = open();
    let info = Device::describe(&Ibv, device.name()).unwrap();
    assert_eq!(&info, device.info());
    assert_eq!(&info.settings(&PortOptions::default()).unwrap(), device.port());
    assert_eq!(device.port().gid.interface.is_some(), device.port().link == Link::Ethernet);
}

#[test]
#[ignore = "needs an RDMA device"]
fn overridden_settings_carry_traffic() {
    let mut options = PortOptions::default();
    options.mtu = Some(256);
    options.traffic_class = Some(32);
    options.retry_exponent = Some(18);
    let devices = open_with(options);
    assert_eq!(pair(&devices).0.qp.connection().unwrap().mtu.bytes(), 256);
    suite::messages::a_send_fills_the_oldest_receive(&devices);
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_overrun_raises_an_event() {
    let devices = open();
    let (mut a, mut b) = (End::with_completions(&devices.0, 1), End::new(&devices.1));
    connect(&mut a.qp, &mut b.qp);
    let list = [a.sge(0, 8)];
    for id in 0..DEPTH {
        // The queue pair may have failed already.
        let _ = a.qp.post(id.into(), SIGNALLED, write(&list, b.at(0)));
    }
    assert!(readable(&devices.0, PATIENCE));
    assert_eq!(devices.0.next_event().unwrap(), Some(Event::CompletionQueueOverrun));
}

/// The limit is the whole process's, so the test runs itself again in a child.
#[test]
#[ignore = "needs an RDMA device"]
fn a_low_memlock_limit_is_named_with_its_remedy() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    const IN_CHILD: &str = "VERBS_TEST_IN_CHILD";
    if std::env::var_os(IN_CHILD).is_none() {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--ignored", "a_low_memlock_limit"]).env(IN_CHILD, "1");
        return assert!(child.status().unwrap().success());
    }
    let domain = ProtectionDomain::new(&open().0).unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, sets).unwrap();
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) })
        .unwrap();
    let region = MemoryRegion::new(&domain, 1 << 20, Access::all());
    assert_says(region, &[domain.device().name(), "64 KiB", "ulimit -l"]);
}
