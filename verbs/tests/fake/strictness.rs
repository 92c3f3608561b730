//! The mistakes that the fake exists to catch, and its counters and faults.

use std::time::Duration;
use std::{iter, thread};

use byway_verbs::fake::{Fabric, Model};
use byway_verbs::*;

use crate::suite::rig::*;
use crate::two;

fn events(device: &Device<Fabric>) -> Vec<Event> {
    iter::from_fn(|| device.next_event().unwrap()).collect()
}

#[test]
fn send_slots_are_freed_only_by_polling_a_later_completion() {
    let (mut a, mut b) = pair(&two(Model::roce).1);
    let list = [a.sge(0, 8)];
    let put = write(&list, b.at(0));
    for id in 0..DEPTH {
        a.qp.post(id.into(), if id == 2 { SIGNALLED } else { UNSIGNALLED }, put).unwrap();
    }
    // The peer's poll runs them all, and frees none.
    assert!(b.try_next().is_none());
    assert_eq!(a.qp.post(0, SIGNALLED, put), Err(Refusal::Full));

    assert_eq!(a.outcome(), (2, Status::Success));
    let mut chain = SendChain::new();
    (0..SendChain::CAPACITY).for_each(|_| chain.push(0, UNSIGNALLED, put).unwrap());
    assert_eq!(chain.push(0, UNSIGNALLED, put), Err(Refusal::Full));
    let refused = a.qp.post_chain(&mut chain).unwrap_err();
    assert_eq!((refused.posted, refused.refusal), (3, Refusal::Full));
}

#[test]
fn a_full_shared_queue_says_how_many_it_took() {
    let end = End::new(&two(Model::roce).1.0);
    let mut srq =
        SharedReceiveQueue::new(&end.domain, ReceiveCapacity { depth: 40, entries: 1 }).unwrap();
    // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
    let posted = unsafe { srq.post(iter::repeat((0, [end.sge(0, 8)]))) };
    let refused = posted.unwrap_err();
    assert_eq!((refused.posted, refused.refusal), (40, Refusal::Full));
}

#[test]
fn a_buffer_that_is_reused_early_sends_the_wrong_bytes() {
    let (mut a, b) = pair(&two(Model::roce).1);
    a.qp.post(1, SIGNALLED, write(&[a.stage(0, b"first")], b.at(0))).unwrap();
    a.stage(0, b"later");
    a.next();
    assert_eq!(b.bytes(0, 5), b"later");
}

#[test]
fn an_overrun_fails_the_queue_and_its_queue_pairs() {
    let (_, devices) = two(Model::roce);
    let (mut a, mut b) = (End::with_completions(&devices.0, 2), End::new(&devices.1));
    connect(&mut a.qp, &mut b.qp);
    for id in 0..4 {
        a.qp.post(id, SIGNALLED, write(&[a.sge(0, 8)], b.at(0))).unwrap();
    }
    assert_says(a.cq.poll(&mut [Completion::default()]), &["fake0", "poll"]);
    let failed = Event::QueuePairFailed(a.qp.number());
    assert_eq!(events(&devices.0), [Event::CompletionQueueOverrun, failed]);
}

#[test]
fn a_misused_key_fails_the_target_too() {
    let (_, devices) = two(Model::roce);
    let (mut a, mut b) = pair(&devices);
    b.receive(1, 0, 8);
    let other_domain = End::new(&devices.1);
    assert_eq!(a.run(write(&[a.sge(0, 8)], other_domain.at(0))).status(), Status::RemoteAccess);
    assert_eq!(b.outcome(), (1, Status::Flushed));
    assert_eq!(events(&devices.1), [Event::AccessViolation(b.qp.number())]);
}

#[test]
fn a_local_key_is_no_remote_key() {
    let (mut a, b) = pair(&two(Model::roce).1);
    let to = RemoteAddress { key: RemoteKey(b.sge(0, 8).key().0), ..b.at(0) };
    assert_eq!(a.run(write(&[a.sge(0, 8)], to)).status(), Status::RemoteAccess);
}

#[test]
fn the_largest_message_and_the_longest_read_list_are_enforced() {
    let (_, devices) = two(|n| {
        let mut model = Model::roce(n);
        model.info.limits.read_entries = 1;
        model.info.ports[0].max_message = 1000;
        model
    });
    let (mut a, b) = pair(&devices);
    assert!(a.run(write(&[a.sge(0, 1000)], b.at(0))).succeeded());
    assert_eq!(a.run(write(&[a.sge(0, 1001)], b.at(0))).status(), Status::LocalLength);
    let (mut a, b) = pair(&devices);
    let read = Operation::Read { into: &[a.sge(0, 1); 2], from: b.at(0) };
    assert_eq!(a.run(read).status(), Status::LocalOperation);
}

#[test]
fn counters_tell_what_was_asked_for() {
    let (fabric, devices) = two(Model::roce);
    let (mut a, mut b) = pair(&devices);
    let mut chain = SendChain::new();
    let inline = Operation::Send { data: Payload::Inline(&[b"hello"]), immediate: None };
    chain.push(1, UNSIGNALLED, inline).unwrap();
    chain.push(2, SIGNALLED, write(&[a.sge(0, 8)], b.at(0))).unwrap();
    a.qp.post_chain(&mut chain).unwrap();
    assert!(a.try_next().is_none() && a.try_next().is_none());
    b.receive(3, 0, 8);
    a.next();

    let seen = fabric.counters("fake0").unwrap();
    assert_eq!((seen.work_requests, seen.inline, seen.signalled, seen.doorbells), (2, 1, 1, 1));
    assert_eq!((seen.receiver_not_ready, seen.registrations, seen.live_regions), (1, 1, 1));
    drop(a);
    let left = fabric.counters("fake0").unwrap();
    assert_eq!((left.registrations, left.live_regions, left.pinned), (1, 0, 0));
}

#[test]
fn a_failed_queue_pair_leaves_shared_receives_alone() {
    let (fabric, devices) = two(Model::roce);
    let (mut a, mut b) = ends(&devices);
    let mut srq =
        SharedReceiveQueue::new(&b.domain, ReceiveCapacity { depth: 1, entries: 1 }).unwrap();
    // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
    unsafe { srq.post([(1, [b.sge(0, 8)])]) }.unwrap();
    b.qp = queue_pair(&b.domain, &b.cq, Some(&srq));
    connect(&mut a.qp, &mut b.qp);

    let number = b.qp.number();
    assert_eq!(fabric.queue_pairs("fake1"), [number]);
    assert!(fabric.fail_queue_pair(number) && !fabric.fail_queue_pair(QpNumber(1)));
    assert_eq!(
        events(&devices.1),
        [Event::QueuePairFailed(number), Event::LastReceiveTaken(number)]
    );
    assert_eq!(a.run(send(&[])).status(), Status::RetryExceeded);
    assert!(b.try_next().is_none());
}

#[test]
fn the_descriptor_is_readable_while_events_wait() {
    let (fabric, (device, other)) = two(Model::roce);
    let raised = [Event::PortDown(1), Event::PortUp(1)];
    raised.into_iter().for_each(|event| fabric.raise("fake0", event));
    for event in raised {
        assert!(readable(&device, Duration::ZERO));
        assert_eq!(device.next_event().unwrap(), Some(event));
    }
    assert!(!readable(&device, Duration::ZERO) && !readable(&other, Duration::ZERO));
}

#[test]
fn memory_that_cannot_be_deregistered_is_leaked() {
    let (fabric, devices) = two(Model::roce);
    let (mut a, b) = pair(&devices);
    b.stage(0, b"still here");
    let from = b.at(0);
    fabric.refuse_deregistration(true);
    assert_says(b.memory.deregister(), &["fake1", "deregister"]);
    assert!(a.run(Operation::Read { into: &[a.sge(0, 10)], from }).succeeded());
    assert_eq!(a.bytes(0, 10), b"still here");
}

#[test]
fn two_sleeping_threads_lose_no_wake_up() {
    let (a, b) = pair(&two(Model::meagre).1);
    let play = |mut end: End<Fabric>| {
        for _ in 0..2000 {
            // Sending first makes some messages wait for their receive.
            end.qp.post(0, SIGNALLED, send(&[end.sge(0, 8)])).unwrap();
            end.receive(1, 8, 8);
            let mut pending = 2;
            while pending > 0 {
                end.cq.arm(Wake::Always).unwrap();
                match end.try_next() {
                    Some(completion) => pending -= u32::from(completion.succeeded()),
                    None => assert!(readable(&end.cq, PATIENCE) && end.cq.acknowledge().unwrap()),
                }
            }
        }
        end
    };
    let other = thread::spawn(move || play(a));
    let _b = play(b);
    other.join().unwrap();
}
