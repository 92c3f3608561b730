//! Requests that fail, and what they leave behind.

use byway_verbs::*;

use super::rig::*;

pub fn a_write_past_the_region_fails_and_changes_nothing(
    devices: &Devices<impl Provider, impl Provider>,
) {
    let (mut a, b) = pair(devices);
    let data = [a.stage(0, b"too long")];
    let mut chain = SendChain::new();
    chain.push(1, UNSIGNALLED, write(&data, b.at(MEMORY - 7))).unwrap();
    chain.push(2, UNSIGNALLED, write(&data, b.at(0))).unwrap();
    a.qp.post_chain(&mut chain).unwrap();
    assert_eq!(a.outcome(), (1, Status::RemoteAccess));
    assert_eq!(a.outcome(), (2, Status::Flushed));
    assert_eq!(b.bytes(0, MEMORY), [0; MEMORY]);
}

pub fn each_remote_right_is_separate(devices: &Devices<impl Provider, impl Provider>) {
    for withheld in [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC] {
        let (mut a, b) = pair(devices);
        let region = MemoryRegion::new(&b.domain, 8, Access::all() - withheld).unwrap();
        let (local, at) = ([a.sge(0, 8)], region.remote(0).unwrap());
        let operation = match withheld {
            Access::REMOTE_WRITE => write(&local, at),
            Access::REMOTE_READ => Operation::Read { into: &local, from: at },
            _ if a.qp.connection().unwrap().atomics => {
                Operation::FetchAdd { at, add: 1, old: local[0] }
            }
            _ => continue,
        };
        assert_eq!(a.run(operation).status(), Status::RemoteAccess, "without {withheld:?}");
    }
}

pub fn a_revoked_remote_key_fails(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, b) = pair(devices);
    let stale = b.at(0);
    b.memory.deregister().unwrap();
    assert_eq!(a.run(write(&[a.sge(0, 8)], stale)).status(), Status::RemoteAccess);
}

pub fn an_entry_that_outlives_its_region_fails(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, b) = pair(devices);
    let stale = MemoryRegion::new(&a.domain, 8, Access::all()).unwrap().sge(0, 8).unwrap();
    let status = a.run(write(&[stale], b.at(0))).status();
    // The second is soft-RoCE's.
    assert!(matches!(status, Status::LocalProtection | Status::LocalOperation), "{status}");
}

pub fn a_read_needs_the_right_to_write_locally(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, b) = pair(devices);
    let region = MemoryRegion::new(&a.domain, 8, Access::empty()).unwrap();
    let read = Operation::Read { into: &[region.sge(0, 8).unwrap()], from: b.at(0) };
    assert_eq!(a.run(read).status(), Status::LocalProtection);
}

pub fn a_short_receive_fails_both_ends(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, mut b) = pair(devices);
    b.receive(1, 0, 4);
    // Devices differ in which status they give each end.
    assert!(!a.run(send(&[a.stage(0, b"too long")])).succeeded());
    assert!(!b.next().succeeded());
    assert_eq!(b.bytes(4, 4), [0; 4]);
}

pub fn aborting_flushes_every_request(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, _b) = pair(devices);
    a.receive(1, 0, 8);
    // With no receive at the peer, this stays in the queue.
    a.qp.post(2, UNSIGNALLED, send(&[a.sge(0, 8)])).unwrap();
    a.qp.abort().unwrap();
    let mut flushed = [a.outcome(), a.outcome()];
    flushed.sort_by_key(|&(id, _)| id);
    assert_eq!(flushed, [(1, Status::Flushed), (2, Status::Flushed)]);
    assert_eq!(a.run(send(&[a.sge(0, 8)])).status(), Status::Flushed);
}

pub fn a_destroyed_peer_exceeds_the_retries(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, b) = pair(devices);
    drop(b);
    let status = a.run(send(&[a.sge(0, 8)])).status();
    assert_eq!(status, Status::RetryExceeded);
    assert!(status.to_string().contains("the peer is gone"));
}

pub fn a_full_send_queue_refuses_more(devices: &Devices<impl Provider, impl Provider>) {
    let (mut a, _b) = pair(devices);
    let list = [a.sge(0, 8)];
    // A device may round the depth up. With no receive at the peer, nothing leaves the queue.
    let mut posts = (0..1000).map(|id| (id, a.qp.post(id, SIGNALLED, send(&list))));
    let (taken, refusal) = posts.find(|(_, posted)| posted.is_err()).unwrap();
    assert!(taken >= DEPTH.into());
    assert_eq!(refusal, Err(Refusal::Full));
}
