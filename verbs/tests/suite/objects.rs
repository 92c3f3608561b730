//! Making, checking and dropping objects.

use std::time::Duration;

use byway_verbs::*;

use super::rig::*;

pub fn oversized_requests_are_refused_before_the_device(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (mut a, b) = pair(devices);
    let long = vec![0; a.qp.capacity().inline as usize + 1];
    let inline = Operation::Send { data: Payload::Inline(&[&long]), immediate: None };
    let short_result = Operation::FetchAdd { at: b.at(0), add: 1, old: a.sge(0, 4) };
    let many = [a.sge(0, 1); 40];
    assert_eq!(a.qp.post(1, SIGNALLED, inline), Err(Refusal::InlineTooLong));
    assert_eq!(a.qp.post(2, SIGNALLED, short_result), Err(Refusal::AtomicLength));
    assert_eq!(a.qp.post(3, SIGNALLED, send(&many)), Err(Refusal::TooManyEntries));

    let mut chain = SendChain::new();
    chain.push(4, SIGNALLED, write(&many[..1], b.at(0))).unwrap();
    chain.push(5, SIGNALLED, send(&many)).unwrap();
    assert_eq!(chain.push(6, SIGNALLED, send(&many)), Err(Refusal::Full));
    let refused = a.qp.post_chain(&mut chain).unwrap_err();
    assert_eq!((refused.posted, refused.refusal), (0, Refusal::TooManyEntries));
    // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
    assert_eq!(unsafe { a.qp.post_receives([(7, many)]) }, Err(refused));

    assert!(a.run(write(&many[..1], b.at(0))).succeeded());
}

pub fn sizes_beyond_the_device_name_its_limit((device, _): &Devices<impl Provider, impl Provider>) {
    let (domain, limits) = (ProtectionDomain::new(device).unwrap(), device.limits());
    let most = limits.completion_depth;
    assert_says(CompletionQueue::new(device, most + 1), &[device.name(), &format!("1 to {most}")]);
    let capacity = ReceiveCapacity { depth: 1, entries: limits.shared_entries + 1 };
    assert_says(SharedReceiveQueue::new(&domain, capacity), &[device.name(), "entries"]);
    assert_says(MemoryRegion::new(&domain, 0, Access::all()), &[device.name(), "not 0"]);
}

pub fn the_inline_limit_can_be_had(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = ends(devices);
    let config = QueuePairConfig::new(
        &a.cq,
        SendCapacity { depth: 1, entries: 1, inline: u32::MAX },
        Receives::Own(ReceiveCapacity { depth: 1, entries: 1 }),
    );
    a.qp = QueuePair::new(&a.domain, &config).unwrap();
    assert_eq!(a.qp.capacity().inline, devices.0.limits().inline);
    connect(&mut a.qp, &mut b.qp);
    let message = pattern(a.qp.capacity().inline as usize);
    b.receive(1, 0, 2048);
    assert!(
        a.run(Operation::Send { data: Payload::Inline(&[&message]), immediate: None }).succeeded()
    );
    let len = b.next().byte_len();
    assert_eq!(b.bytes(0, len as usize), message);
}

pub fn a_region_is_zeroed_aligned_and_bounded((device, _): &Devices<impl Provider, impl Provider>) {
    let region =
        MemoryRegion::new(&ProtectionDomain::new(device).unwrap(), 100, Access::empty()).unwrap();
    assert_eq!(region.as_ptr().addr().get() % 4096, 0);
    let mut bytes = [1; 100];
    region.read(0, &mut bytes).unwrap();
    assert_eq!(bytes, [0; 100]);

    assert!(region.sge(100, 0).is_some() && region.remote(100).is_some());
    assert!(region.sge(100, 1).is_none() && region.remote(101).is_none());
    assert!(region.sge(usize::MAX, 2).is_none());
    assert_says(region.read(1, &mut bytes), &["100 bytes at offset 1"]);
    assert_says(region.write(usize::MAX, &bytes), &["outside"]);
}

pub fn a_queue_pair_connects_once_and_sends_only_then(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (mut a, mut b) = ends(devices);
    assert_eq!(a.qp.post(1, SIGNALLED, send(&[])), Err(Refusal::NotConnected));
    b.receive(2, 0, 8);
    connect(&mut a.qp, &mut b.qp);
    assert_says(a.qp.connect(&b.qp.address()), &["already connected"]);
    assert!(a.run(send(&[])).succeeded());
    assert_eq!(b.outcome(), (2, Status::Success));
}

pub fn objects_outlive_their_parents_and_cross_threads(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (a, mut b) = pair(devices);
    b.receive(1, 0, 4);
    let message = a.stage(0, b"last");
    let End { domain, cq, mut qp, memory } = a;
    drop((domain, cq));
    let sender = std::thread::spawn(move || {
        qp.post(2, SIGNALLED, send(&[message])).unwrap();
        (qp, memory)
    });
    assert_eq!(b.outcome(), (1, Status::Success));
    assert_eq!(b.bytes(0, 4), b"last");
    sender.join().unwrap();
}

pub fn an_idle_device_has_no_event((device, _): &Devices<impl Provider, impl Provider>) {
    assert_eq!(device.next_event().unwrap(), None);
    assert!(!readable(device, Duration::ZERO));
}
