//! Sends, receives and notifications.

use std::time::Duration;

use byway_verbs::*;

use super::rig::*;

pub fn a_send_fills_the_oldest_receive(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = pair(devices);
    let message = pattern(10_000);
    b.receive(1, 0, 20_000);
    b.receive(2, 20_000, 20_000);
    let sent = a.run(send(&[a.stage(0, &message)]));
    assert_eq!((sent.status(), sent.opcode()), (Status::Success, Opcode::Send));

    let got = b.next();
    assert!(got.succeeded());
    assert_eq!((got.id(), got.opcode(), got.qp()), (1, Opcode::Receive, b.qp.number()));
    assert_eq!((got.byte_len(), got.immediate()), (10_000, None));
    assert_eq!(b.bytes(0, 10_001), [&message[..], &[0]].concat());
}

pub fn an_empty_send_carries_its_immediate(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = pair(devices);
    b.receive(1, 0, 8);
    let data = Payload::Registered(&[a.sge(0, 0)]);
    assert!(a.run(Operation::Send { data, immediate: Some(0x0102_0304) }).succeeded());
    let got = b.next();
    assert_eq!((got.byte_len(), got.immediate()), (0, Some(0x0102_0304)));
}

pub fn inline_data_is_gathered_and_free_after_the_post(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (mut a, mut b) = pair(devices);
    let (mut header, mut payload) = (*b"header ", *b"payload");
    let data = Payload::Inline(&[&header, &[], &payload]);
    let posted = a.qp.post(1, SIGNALLED, Operation::Send { data, immediate: None });
    if a.qp.capacity().inline == 0 {
        return assert_eq!(posted, Err(Refusal::InlineTooLong));
    }
    header.fill(0);
    payload.fill(0);
    std::hint::black_box((&header, &payload));
    b.receive(2, 0, 64);
    assert_eq!(a.outcome(), (1, Status::Success));
    assert_eq!(b.next().byte_len(), 14);
    assert_eq!(b.bytes(0, 14), b"header payload");
}

pub fn lists_are_gathered_and_scattered(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = pair(devices);
    let pieces = [a.stage(200, b"one "), a.stage(100, b"two "), a.stage(0, b"three")];
    if a.qp.capacity().entries < 3 {
        return assert_eq!(a.qp.post(1, SIGNALLED, send(&pieces)), Err(Refusal::TooManyEntries));
    }
    // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
    unsafe { b.qp.post_receives([(1, [b.sge(50, 6), b.sge(0, 20)])]) }.unwrap();
    assert!(a.run(send(&pieces)).succeeded());
    assert_eq!(b.next().byte_len(), 13);
    assert_eq!([b.bytes(50, 6), b.bytes(0, 7)].concat(), b"one two three");
}

pub fn a_chain_runs_in_order_and_completes_where_signalled(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (mut a, mut b) = pair(devices);
    let mut chain = SendChain::new();
    // Many rounds, so that the signalled completions must be freeing the other slots.
    for round in 0..40 {
        for index in 0..4 {
            b.receive(index.into(), index.into(), 1);
            let flags = if index == 3 { SIGNALLED } else { UNSIGNALLED };
            chain
                .push(index.into(), flags, send(&[a.stage(index.into(), &[round + index])]))
                .unwrap();
        }
        a.qp.post_chain(&mut chain).unwrap();
        assert!(chain.is_empty());
        assert_eq!(a.outcome(), (3, Status::Success));
        assert_eq!([(); 4].map(|()| b.next().id()), [0, 1, 2, 3]);
        assert_eq!(b.bytes(0, 4), [round, round + 1, round + 2, round + 3]);
    }
    assert!(a.try_next().is_none());
}

pub fn a_send_waits_for_a_late_receive(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = pair(devices);
    a.qp.post(1, SIGNALLED, send(&[a.stage(0, b"early")])).unwrap();
    // Far longer than seven of the receiver's back-offs.
    std::thread::sleep(Duration::from_millis(100));
    assert!(a.try_next().is_none());
    b.receive(2, 0, 5);
    assert_eq!(a.outcome(), (1, Status::Success));
    assert_eq!(b.outcome(), (2, Status::Success));
}

pub fn a_shared_queue_serves_several_queue_pairs(devices: &Devices<impl Provider, impl Provider>) {
    let mut hub = End::new(&devices.1);
    // More than one chain's worth, where the device allows.
    let depth = devices.1.limits().shared_depth.min(70);
    let mut srq =
        SharedReceiveQueue::new(&hub.domain, ReceiveCapacity { depth, entries: 1 }).unwrap();
    // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
    unsafe { srq.post((0..depth as usize).map(|slot| (slot as u64, [hub.sge(slot, 1)]))) }.unwrap();
    let mut spokes = [(); 2].map(|()| {
        let (mut spoke, mut qp) =
            (End::new(&devices.0), queue_pair(&hub.domain, &hub.cq, Some(&srq)));
        connect(&mut spoke.qp, &mut qp);
        (spoke, qp)
    });
    // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
    let refused = unsafe { spokes[0].1.post_receives([(0, [hub.sge(0, 1)])]) }.unwrap_err();
    assert_eq!(refused.refusal, Refusal::SharedReceives);

    let message = pattern(depth as usize);
    for (slot, &byte) in message.iter().enumerate() {
        let (spoke, qp) = &mut spokes[slot % 2];
        assert!(spoke.run(send(&[spoke.stage(0, &[byte])])).succeeded());
        let got = hub.next();
        assert_eq!((got.id(), got.qp()), (slot as u64, qp.number()));
    }
    assert_eq!(hub.bytes(0, message.len()), message);
}

pub fn an_armed_queue_notifies_once(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = pair(devices);
    b.receive(1, 0, 8);
    b.receive(2, 8, 8);
    b.cq.arm(Wake::Always).unwrap();
    assert!(!readable(&b.cq, Duration::ZERO) && !b.cq.acknowledge().unwrap());

    // The sender makes no further call, as after a blocking send.
    a.qp.post(0, UNSIGNALLED, send(&[a.sge(0, 8)])).unwrap();
    assert!(readable(&b.cq, PATIENCE) && b.cq.acknowledge().unwrap());
    assert_eq!(b.outcome(), (1, Status::Success));

    a.run(send(&[a.sge(0, 8)]));
    assert_eq!(b.outcome(), (2, Status::Success));
    assert!(!readable(&b.cq, Duration::ZERO));
}

pub fn only_a_solicited_message_wakes_a_solicited_sleeper(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (mut a, mut b) = pair(devices);
    b.receive(1, 0, 8);
    b.receive(2, 8, 8);
    b.cq.arm(Wake::Solicited).unwrap();
    a.run(send(&[a.sge(0, 8)]));
    assert!(!readable(&b.cq, Duration::from_millis(20)));
    a.qp.post(0, SendFlags::SOLICITED, send(&[a.sge(0, 8)])).unwrap();
    assert!(readable(&b.cq, PATIENCE));
}

pub fn a_sleeper_is_woken_by_its_own_request(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, b) = pair(devices);
    a.qp.post(1, SIGNALLED, write(&[a.sge(0, 8)], b.at(0))).unwrap();
    let completion = loop {
        a.cq.arm(Wake::Always).unwrap();
        if let Some(completion) = a.try_next() {
            break completion;
        }
        assert!(readable(&a.cq, PATIENCE) && a.cq.acknowledge().unwrap());
    };
    assert!(completion.succeeded());

    a.cq.acknowledge().unwrap();
    a.cq.arm(Wake::Always).unwrap();
    a.qp.post(2, SIGNALLED, write(&[a.sge(0, 8)], b.at(0))).unwrap();
    assert!(readable(&a.cq, PATIENCE));
    assert_eq!(a.outcome(), (2, Status::Success));
}

pub fn a_receive_chain_is_reused_at_any_length(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = ends(devices);
    let capacity = ReceiveCapacity { depth: 4, entries: 1 };
    let mut srq = SharedReceiveQueue::new(&b.domain, capacity).unwrap();
    let (mut qp, mut chain) = (queue_pair(&b.domain, &b.cq, Some(&srq)), ReceiveChain::new(4));
    connect(&mut a.qp, &mut qp);
    for len in [2, 4, 0, 1, 3] {
        (0..len).for_each(|slot| chain.push((10 * len + slot) as u64, &b.sge(slot, 1)));
        assert_eq!(chain.is_full(), len == 4);
        // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
        unsafe { srq.post_chain(&mut chain) }.unwrap();
        for slot in 0..len {
            assert!(a.run(send(&[a.stage(0, &[len as u8])])).succeeded());
            assert_eq!(b.outcome(), ((10 * len + slot) as u64, Status::Success));
        }
        assert_eq!(b.bytes(0, len), vec![len as u8; len]);
    }
}

pub fn a_completion_queue_grows_and_loses_nothing(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = (End::new(&devices.0), End::with_completions(&devices.1, 3));
    connect(&mut a.qp, &mut b.qp);
    for id in 0..DEPTH.into() {
        if id == 2 {
            b.cq.grow(2 * DEPTH).unwrap();
        }
        b.receive(id, 0, 8);
        assert!(a.run(send(&[a.sge(0, 8)])).succeeded());
    }
    (0..DEPTH.into()).for_each(|id| assert_eq!(b.outcome(), (id, Status::Success)));
}
