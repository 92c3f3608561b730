//! The suite on the first usable RDMA device, between queue pairs in loopback. Run it with
//! `--ignored` where there is one.

#![cfg(feature = "ibv")]

#[path = "cache/memory.rs"]
mod memory;
#[path = "cache/remaps.rs"]
mod remaps;
mod suite;

use std::sync::Mutex;

use byway_verbs::ibv::Ibv;
use byway_verbs::*;
use memory::{Span, alone};
use remaps::Card;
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
fn the_device_proves_its_inline_data_and_only_a_card_has_a_speed() {
    let (device, _) = open();
    assert!(device.limits().inline >= 32, "{:?}", device.limits());
    assert_eq!(device.port().speed.is_none(), device.name().starts_with("rxe"));
    assert_eq!(device.next_event().unwrap(), None);
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_with_relaxed_ordering_takes_a_write() {
    let (mut a, b) = pair(&open());
    let relaxed = Access::REMOTE_WRITE | Access::RELAXED_ORDERING;
    let region = MemoryRegion::new(&b.domain, 8, relaxed).unwrap();
    let (data, to) = (Payload::Inline(&[b"in order"]), region.remote(0).unwrap());
    assert!(a.run(Operation::Write { data, to, immediate: None }).succeeded());
    let mut arrived = [0; 8];
    region.read(0, &mut arrived).unwrap();
    assert_eq!(&arrived, b"in order");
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

/// The limit is the whole process's, so a test that calls this runs alone.
fn limit_locked_memory(bytes: u64) {
    use rustix::process::{Resource, Rlimit, setrlimit};
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

    let mut sets = capabilities(None).unwrap();
    sets.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, sets).unwrap();
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: Some(bytes) }).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_low_memlock_limit_is_named_with_its_remedy() {
    alone(120, || {
        let domain = ProtectionDomain::new(&open().0).unwrap();
        limit_locked_memory(64 << 10);
        let region = MemoryRegion::new(&domain, 1 << 20, Access::all());
        assert_says(region, &[domain.device().name(), "64 KiB", "ulimit -l"]);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_memlock_limit_is_reported_only_where_the_kernel_enforces_it() {
    use rustix::process::{Resource, Rlimit, setrlimit};

    alone(120, || {
        let domain = ProtectionDomain::new(&open().0).unwrap();
        let is_enforced = || MemoryRegion::new(&domain, 1 << 20, Access::all()).is_err();
        let limit = Some(64 << 10);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        assert_eq!(domain.device().memlock_limit().is_some(), is_enforced());
        limit_locked_memory(64 << 10);
        assert_eq!((domain.device().memlock_limit(), is_enforced()), (limit, true));
    });
}

/// Shows what the device has at a lease by writing it to the other end.
struct Loopback {
    domain: ProtectionDomain<Ibv>,
    ends: Mutex<(End<Ibv>, End<Ibv>)>,
}

impl Loopback {
    fn new() -> Self {
        let ends = pair(&open());
        Self { domain: ends.0.domain.clone(), ends: Mutex::new(ends) }
    }
}

impl Card for Loopback {
    type Provider = Ibv;

    fn domain(&self) -> &ProtectionDomain<Ibv> {
        &self.domain
    }

    fn see(&self, lease: &Lease<Ibv>, span: Span) -> Vec<u8> {
        let (a, b) = &mut *self.ends.lock().unwrap();
        let offset = span.start - lease.region().as_ptr().addr().get();
        let list = [lease.region().sge(offset, span.len).unwrap()];
        assert_eq!(a.run(write(&list, b.at(0))).status(), Status::Success);
        b.bytes(0, span.len)
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_thousand_leases_of_one_buffer_make_one_registration() {
    alone(120, || {
        let (card, mut buffer) = (Loopback::new(), vec![0u8; 1 << 20]);
        let span = Span::at(buffer.as_mut_ptr().cast(), buffer.len());
        let is_new = |round: &usize| {
            let part = span.part(round * 1000, 1000);
            let (expected, lease) = (part.fill(), span.lease(&card.domain, Access::REMOTE_READ));
            assert!(card.see(&lease, part) == expected);
            lease.is_new()
        };
        assert_eq!((0..1000).filter(is_new).count(), 1);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_cache_notices_each_change_and_no_other() {
    alone(300, || {
        let card = Loopback::new();
        remaps::pages_that_stay_are_still_hit(&card);
        remaps::each_change_is_noticed(&card);
        remaps::a_segment_attached_over_a_buffer_is_noticed(&card);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn racing_remaps_deliver_no_stale_byte() {
    alone(500, || remaps::race(&Loopback::new(), 1000));
}

/// Such pages start as the kernel's one page of zeros, or are shared with the child of a fork.
#[test]
#[ignore = "needs an RDMA device"]
fn a_buffer_that_was_pinned_read_only_stays_right_once_it_is_written() {
    alone(120, || {
        let (card, span) = (Loopback::new(), Span::map(3 * memory::page()));
        span.part(0, 1).fill();
        span.protect(libc::PROT_READ);
        memory::in_fork(|| {});
        assert!(span.is_kept(&card.domain, Access::REMOTE_READ));
        memory::in_fork(|| {});
        span.protect(memory::WRITABLE);
        let (expected, lease) = (span.fill(), span.lease(&card.domain, Access::REMOTE_READ));
        assert!(!lease.is_new() && card.see(&lease, span) == expected);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn cached_registrations_give_way_at_the_memlock_limit() {
    alone(120, || {
        limit_locked_memory(2 << 20);
        let (domain, span) = (ProtectionDomain::new(&open().0).unwrap(), Span::map(1 << 20));
        assert!(span.is_kept(&domain, Access::REMOTE_READ));
        MemoryRegion::new(&domain, 3 << 19, Access::all()).unwrap();
        assert!(span.lease(&domain, Access::REMOTE_READ).is_new());
    });
}
