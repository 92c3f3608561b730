//! Long messages on `sm`: the race between its ways, mapped buffers, and rings of both sizes.

use byway::Placement;

use crate::rig::isolation::alone;
use crate::rig::{Network, Side, noise, seccomp};

const LEN: usize = 1 << 20;

fn carry(near: &Side, far: &Side, data: &[u8], inbox: &mut [u8]) {
    inbox.fill(0);
    let sent = far.scope(|scope| {
        scope.recv(far.tag(1), &mut *inbox)?;
        near.send(near.tag(1), data)
    });
    sent.unwrap();
    assert!(inbox == data);
}

#[test]
fn both_the_split_copy_and_the_pipeline_get_a_trial() {
    let [near, far] = &Network::sm().pair();
    (0..8).for_each(|n| near.carry(far, LEN + n));
    let (split, pipelined) = (far.protocols().rendezvous_get, near.protocols().pipelined);
    assert!(split >= 2 && pipelined >= 2 && split + pipelined == 8, "{split} and {pipelined}");
}

#[test]
fn an_allocated_buffer_at_either_end_is_copied_once_and_without_the_kernel() {
    alone(|| {
        seccomp::deny(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
        let [near, far] = &Network::sm().pair();
        let pools = [near, far].map(|it| it.pool::<u8>(3, LEN, Placement::default()).unwrap());
        let _first = pools.each_ref().map(|pool| pool.take());
        let [mut data, mut inbox] = pools.each_ref().map(|pool| pool.take().unwrap());
        data.copy_from_slice(&noise(LEN));
        let moved = || [near.rail(0).put_bytes, far.rail(0).get_bytes].map(|it| it as usize);
        carry(near, far, &data, &mut inbox);
        assert_eq!(moved(), [LEN / 2; 2]);
        carry(near, far, &data[5..], &mut vec![0; LEN - 5]);
        assert_eq!(moved(), [LEN / 2, LEN / 2 + LEN - 5]);
        carry(near, far, &noise(LEN - 9), &mut inbox[9..]);
        assert_eq!(moved(), [LEN / 2 + LEN - 9, LEN / 2 + LEN - 5]);
    });
}

#[test]
fn more_buffers_than_a_peer_keeps_mapped_all_arrive_whole() {
    let [near, far] = &Network::sm().pair();
    let mut buffers = Vec::from_iter((0..40).map(|_| near.allocate::<u8>(LEN / 4).unwrap()));
    for (n, at) in (0..buffers.len()).cycle().take(100).enumerate() {
        if n % 7 == 0 {
            buffers[at] = near.allocate(LEN / 4).unwrap();
        }
        buffers[at].fill(n as u8 + 1);
        carry(near, far, &buffers[at], &mut vec![0; LEN / 4]);
    }
    assert_eq!(far.rail(0).get_bytes as usize, 100 * LEN / 4);
}

#[test]
fn a_dropped_buffer_gives_its_pages_back_though_the_peer_has_mapped_it() {
    let resident_kib = || {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let pools = maps.split("memfd:byway-pool").skip(1);
        let sizes = pools.filter_map(|it| it.split("Rss:").nth(1)?.split_whitespace().next());
        Vec::from_iter(sizes.map(|size| size.parse::<usize>().unwrap()))
    };
    alone(|| {
        let [near, far] = &Network::sm().pair();
        let mut data = near.allocate::<u8>(LEN).unwrap();
        data.fill(1);
        carry(near, far, &data, &mut vec![0; LEN]);
        assert_eq!(resident_kib(), [LEN >> 10; 2]);
        drop(data);
        assert_eq!(resident_kib(), [0]);
    });
}

#[test]
fn messages_of_uneven_lengths_wrap_both_the_first_rings_and_the_smaller_later_ones() {
    let network = Network::sm();
    let hub = std::rc::Rc::new(network.open(0));
    let spokes = Vec::from_iter((1..=10).map(|n| Side::facing(network.open(n), &hub.address())));
    for far in &spokes {
        let near = Side::facing(hub.clone(), &far.address());
        (0..30).for_each(|n| near.carry(far, [131_000, 4097, 70_001, 57, 4095][n % 5] - n));
    }
}
