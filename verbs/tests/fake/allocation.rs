//! Neither the interface nor the fake allocates per work request.

use byway_verbs::fake::Model;
use byway_verbs::*;

use crate::suite::rig::*;
use crate::two;

#[test]
fn no_work_request_allocates() {
    let (mut a, mut b) = pair(&two(Model::roce).1);
    let (list, at, old) = ([a.sge(0, 100), a.sge(200, 100)], b.at(1024), a.sge(512, 8));
    let operations = [
        Operation::Send { data: Payload::Inline(&[b"header", b"payload"]), immediate: Some(1) },
        send(&list),
        write(&list, at),
        Operation::Read { into: &list, from: at },
        Operation::FetchAdd { at, add: 1, old },
    ];
    let round = |_| {
        // SAFETY: an end's memory is writable, and lasts as long as its completion queue.
        unsafe { b.qp.post_receives([(0, [b.sge(0, 256)]); 2]) }.unwrap();
        b.cq.arm(Wake::Always).unwrap();
        let mut chain = SendChain::new();
        operations.iter().for_each(|&operation| chain.push(0, UNSIGNALLED, operation).unwrap());
        a.qp.post_chain(&mut chain).unwrap();
        assert!(a.run(Operation::CompareSwap { at, expected: 0, new: 1, old }).succeeded());
        assert!(b.cq.acknowledge().unwrap() && b.next().succeeded() && b.next().succeeded());
    };
    assert_eq!(allocation_counter::measure(|| (0..1000).for_each(round)).count_total, 0);
}
