//! Writes, reads and atomics.

use std::ptr::NonNull;

use byway_verbs::*;

use super::rig::*;

pub fn a_write_and_a_read_need_no_call_by_the_target(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (mut a, mut b) = pair(devices);
    let data = pattern(30_000);
    let wrote = a.run(write(&[a.stage(0, &data)], b.at(7)));
    assert_eq!((wrote.status(), wrote.opcode()), (Status::Success, Opcode::Write));
    let read = a.run(Operation::Read { into: &[a.sge(30_000, 30_002)], from: b.at(6) });
    assert_eq!((read.status(), read.opcode()), (Status::Success, Opcode::Read));

    assert_eq!(b.bytes(7, 30_000), data);
    assert_eq!(a.bytes(30_000, 30_002), [&[0], &data[..], &[0]].concat());
    assert!(b.try_next().is_none());
}

pub fn a_write_with_an_immediate_completes_a_receive(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (mut a, mut b) = pair(devices);
    b.receive(1, 0, 8);
    let data = Payload::Registered(&[a.stage(0, b"placed")]);
    assert!(a.run(Operation::Write { data, to: b.at(100), immediate: Some(7) }).succeeded());
    let got = b.next();
    assert_eq!((got.id(), got.opcode(), got.immediate()), (1, Opcode::ReceiveWrite, Some(7)));
    assert_eq!((b.bytes(100, 6), b.bytes(0, 8)), (b"placed".to_vec(), vec![0; 8]));
}

pub fn a_fenced_write_carries_what_a_read_fetched(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, b) = pair(devices);
    let data = pattern(20_000);
    b.stage(0, &data);
    let bounce = [a.sge(0, data.len())];
    let mut chain = SendChain::new();
    chain.push(1, UNSIGNALLED, Operation::Read { into: &bounce, from: b.at(0) }).unwrap();
    chain.push(2, SIGNALLED | SendFlags::FENCE, write(&bounce, b.at(30_000))).unwrap();
    a.qp.post_chain(&mut chain).unwrap();
    assert_eq!(a.outcome(), (2, Status::Success));
    assert_eq!(b.bytes(30_000, data.len()), data);
}

pub fn atomics_return_the_old_value(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, b) = pair(devices);
    let (at, old) = (b.at(8), a.sge(0, 8));
    let add = Operation::FetchAdd { at, add: 2, old };
    if !a.qp.connection().unwrap().atomics {
        return assert!(!a.run(add).succeeded());
    }
    b.stage(8, &40u64.to_ne_bytes());
    let swap = |expected, new| Operation::CompareSwap { at, expected, new, old };
    let steps = [
        (add, Opcode::FetchAdd, 40u64, 42u64),
        (swap(41, 1), Opcode::CompareSwap, 42, 42),
        (swap(42, 7), Opcode::CompareSwap, 42, 7),
    ];
    for (operation, opcode, before, after) in steps {
        let done = a.run(operation);
        assert_eq!((done.status(), done.opcode()), (Status::Success, opcode));
        assert_eq!(a.bytes(0, 8), before.to_ne_bytes());
        assert_eq!(b.bytes(8, 8), after.to_ne_bytes());
    }
    let misaligned = Operation::FetchAdd { at: b.at(4), add: 1, old };
    assert_eq!(a.qp.post(1, SIGNALLED, misaligned), Err(Refusal::AtomicAlignment));
}

pub fn foreign_memory_is_used_in_place(devices: &Devices<impl Provider, impl Provider>) {
    static CONSTANT: &[u8] = b"read-only pages";
    let (mut a, b) = pair(devices);
    let mut heap = vec![0; CONSTANT.len()];
    // SAFETY: the constant is only read, and `heap` is left alone until it is deregistered.
    let (source, target) = unsafe {
        let source = MemoryRegion::register(&a.domain, CONSTANT.into(), Access::empty());
        let target =
            MemoryRegion::register(&b.domain, NonNull::from(&mut heap[..]), Access::REMOTE_WRITE);
        (source.unwrap(), target.unwrap())
    };
    assert!(matches!(source.write(0, b"x"), Err(Error::ReadOnly)));
    let list = [source.sge(0, source.len()).unwrap()];
    assert!(a.run(write(&list, target.remote(0).unwrap())).succeeded());
    target.deregister().unwrap();
    assert_eq!(heap, CONSTANT);
}
