//! What gets registered with a device, how often, and how much is pinned at once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use byway::{Atomics, Placement};
use byway_btl::testing::{Probe, Quirks};
use byway_verbs::fake::{Counters, Fabric, Model};

use crate::rig::{Network, Side, assert_fails, eventually, mock, noise, verbs};
use crate::windows::{contents, open};

const MIB: usize = 1 << 20;

/// Two sides on fake RoCE cards.
struct Cards {
    fabric: Fabric,
    sides: [Side; 2],
}

impl Cards {
    fn new() -> Self {
        let fabric = Fabric::new([0, 1].map(Model::roce));
        let rails = fabric.clone();
        Self { fabric, sides: Network::of(move |n| vec![verbs(&rails, n)]).pair() }
    }

    /// The near card may pin `room` bytes beyond its queues.
    fn with_room(room: usize) -> Self {
        let cards = Self::new();
        cards.fabric.limit_memlock("fake0", room as u64);
        cards
    }

    fn counters(&self) -> [Counters; 2] {
        ["fake0", "fake1"].map(|name| self.fabric.counters(name).unwrap())
    }

    fn registrations(&self) -> [u64; 2] {
        self.counters().map(|card| card.registrations)
    }

    /// Moves `len` heap bytes out of the near side and into it, by message and by window.
    fn exercise(&self, len: usize) {
        let [near, far] = &self.sides;
        let (_window, remote) = open(near, far, len);
        near.carry(far, len);
        far.carry(near, len);
        near.put(&remote, 0, &noise(len)).unwrap();
        near.flush(near.peer).unwrap();
        assert!(near.start_get(&remote, 0, vec![0_u8; len]).finish().1 == noise(len));
    }

    fn bytes_by_rdma(&self) -> usize {
        let rails = self.sides.iter().map(|side| side.rail(0));
        rails.map(|rail| (rail.put_bytes + rail.get_bytes) as usize).sum()
    }
}

#[test]
fn registered_buffers_and_any_slice_of_them_are_never_registered_again() {
    let cards = Cards::new();
    let [near, far] = &cards.sides;
    let (_window, remote) = open(near, far, 3 * MIB);
    let pool = near.pool::<u8>(2, 3 * MIB, Placement::default()).unwrap();
    let (mut data, mut inbox) =
        (near.register(noise(3 * MIB)).unwrap(), far.allocate(3 * MIB).unwrap());
    let (before, mut moved) = (cards.registrations(), 0);
    for part in [0..3 * MIB, 1..MIB, MIB + 5..3 * MIB] {
        let (_first, mut back) = (pool.take().unwrap(), pool.take().unwrap());
        data.rotate_left(1);
        let (data, back) = (&data[part.clone()], &mut back[part.clone()]);
        let inbox: &mut [u8] = &mut inbox[part.clone()];
        let sent = far.scope(|scope| {
            scope.recv(far.tag(1), &mut *inbox)?;
            near.send(near.tag(1), data)
        });
        sent.unwrap();
        near.put(&remote, 0, data).unwrap();
        near.flush(near.peer).unwrap();
        near.get(&remote, 0, &mut *back).unwrap();
        assert!(inbox == data && back == data);
        moved += 3 * part.len();
    }
    assert_eq!((cards.registrations(), cards.bytes_by_rdma()), (before, moved));
}

#[test]
fn a_pool_stays_registered_until_its_last_buffer_is_dropped() {
    let cards = Cards::new();
    let pinned = || cards.counters()[0].pinned;
    let before = pinned();
    let buffer = cards.sides[0].pool::<u8>(4, MIB, Placement::default()).unwrap().take();
    assert_eq!(pinned(), before + 4 * MIB as u64);
    drop(buffer);
    assert_eq!(pinned(), before);
}

#[test]
fn a_long_heap_transfer_goes_by_rdma_with_only_a_few_chunks_pinned() {
    let cards = Cards::with_room(4 * MIB + MIB / 2);
    cards.exercise(16 * MIB + 5);
    assert_eq!(cards.bytes_by_rdma(), 4 * (16 * MIB + 5));
}

#[test]
fn with_no_room_to_pin_everything_is_copied() {
    let cards = Cards::with_room(0);
    cards.exercise(3 * MIB);
    assert_eq!(cards.bytes_by_rdma(), 0);
    let (error, vector) = cards.sides[0].register(noise(MIB)).unwrap_err();
    assert!(error.to_string().contains("ulimit -l") && vector == noise(MIB), "{error}");
}

#[test]
fn a_long_message_from_registered_memory_reaches_a_buffer_that_cannot_be_pinned() {
    let cards = Cards::with_room(0);
    let [near, far] = &cards.sides;
    let send = far.start_send(far.tag(1), far.register(noise(64 * MIB)).unwrap());
    near.expect(1, 64 * MIB);
    send.finish().0.unwrap();
}

/// Sides on mock rails, with the near one's probe.
fn probed() -> ([Side; 2], Arc<Probe>) {
    let quirks = [(); 2].map(|()| Quirks { depth: 64, ..Quirks::default() });
    let probe = quirks[0].probe.clone();
    (Network::of(move |n| vec![mock::<8>(&quirks[usize::from(n)])]).pair(), probe)
}

#[test]
fn the_next_chunks_are_registered_before_the_first_has_completed() {
    let ([near, far], probe) = &probed();
    let (window, remote) = open(near, far, 16 * MIB);
    probe.held.store(true, Relaxed);
    let put = near.start_put(&remote, 0, noise(16 * MIB));
    eventually(|| probe.registrations.load(Relaxed) == 3);
    probe.held.store(false, Relaxed);
    put.finish().0.unwrap();
    near.flush(near.peer).unwrap();
    assert!(contents::<u8>(&window) == noise(16 * MIB));
    assert_eq!(probe.registrations.load(Relaxed), 0);
}

#[test]
fn a_pending_request_that_owns_a_registered_buffer_can_be_dropped() {
    let ([near, far], probe) = &probed();
    let (window, remote) = open(near, far, MIB);
    probe.held.store(true, Relaxed);
    drop(near.start_put(&remote, 0, near.register(noise(MIB)).unwrap()));
    assert_eq!(probe.registrations.load(Relaxed), 1);
    probe.held.store(false, Relaxed);
    near.flush(near.peer).unwrap();
    assert!(contents::<u8>(&window) == noise(MIB));
    eventually(|| probe.registrations.load(Relaxed) == 0);
}

#[test]
fn memory_that_is_mapped_again_at_the_same_address_is_registered_again() {
    let cards = Cards::new();
    let [near, far] = &cards.sides;
    let (mut address, before) = (std::ptr::null_mut(), cards.counters()[0]);
    for (fill, fixed) in [(1, 0), (2, libc::MAP_FIXED)] {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed;
        // SAFETY: the second mapping replaces only the first, whose slice is no longer in use.
        let bytes = unsafe {
            address = libc::mmap(address, MIB, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            assert_ne!(address, libc::MAP_FAILED);
            std::slice::from_raw_parts_mut(address.cast::<u8>(), MIB)
        };
        bytes.fill(fill);
        let receive = far.start_recv(far.tag(1), vec![0_u8; MIB]);
        near.send(near.tag(1), &*bytes).unwrap();
        assert!(receive.finish().1 == bytes);
        assert_eq!(cards.counters()[0].live_regions, before.live_regions);
    }
    assert_eq!(cards.registrations()[0], before.registrations + 2);
}

#[test]
fn a_hundred_thousand_buffers_leave_nothing_pinned() {
    let cards = Cards::with_room(MIB);
    let [near, far] = &cards.sides;
    let len = Network::roce().attributes.rdma.unwrap().unregistered_limit + 1;
    let ((_window, remote), before) = (open(near, far, len), cards.counters()[0]);
    noise(len + 99_999).windows(len).for_each(|buffer| near.put(&remote, 0, buffer).unwrap());
    let after = cards.counters()[0];
    assert_eq!(
        (after.registrations - before.registrations, after.pinned),
        (100_000, before.pinned)
    );
}

#[test]
fn memory_that_cannot_be_placed_is_explained_and_node_0_works() {
    let (endpoint, anywhere) = (Network::own().open(0), Placement::default());
    // No machine has a terabyte of huge pages to spare.
    assert_fails(endpoint.pool::<u8>(1 << 20, MIB, anywhere.huge_pages()), &["vm.nr_hugepages"]);
    for node in [1000, u32::MAX] {
        let window = endpoint.window_with(MIB, anywhere.on_node(node), Atomics::Lock);
        assert_fails(window, &[&format!("NUMA node {node}"), "numactl"]);
    }
    assert_fails(endpoint.pool::<u64>(2, usize::MAX / 8, anywhere), &["address space"]);
    let mut buffer = endpoint.pool(1, MIB, anywhere.on_node(0)).unwrap().take().unwrap();
    buffer.copy_from_slice(&noise(MIB));
    assert!(buffer[..] == noise(MIB));
}

/// Two sides with this many cards of 400 Gb/s each, which pin pages and so have a cache.
fn fast_cards(count: u8) -> [Side; 2] {
    let fabric = Fabric::new((0..2 * count).map(|n| {
        let mut model = Model::roce(n);
        (model.info.pins_pages, model.info.ports[0].speed) = (true, Some(400_000_000_000));
        model
    }));
    Network::of(move |n| (0..count).map(|at| verbs(&fabric, n % 2 * count + at)).collect()).pair()
}

/// The registrations that each of a side's rails has asked its device for.
fn registered(side: &Side, rails: usize) -> Vec<u64> {
    (0..rails).map(|rail| side.rail(rail).transport["registrations"]).collect()
}

/// Sends `data`, with new contents, into `inbox`.
fn pass([near, far]: &[Side; 2], data: &mut [u8], inbox: &mut [u8]) {
    data.rotate_left(1);
    let sent = far.scope(|scope| {
        scope.recv(far.tag(1), &mut *inbox)?;
        near.send(near.tag(1), &*data)
    });
    assert!(sent.is_ok() && inbox == data, "{sent:?}");
}

#[test]
fn a_buffer_that_is_used_once_is_copied_and_one_that_is_reused_is_registered_once() {
    for len in [64 << 10, MIB] {
        let (sides, mut data, mut inbox) = (fast_cards(1), noise(len), vec![0; len]);
        pass(&sides, &mut data, &mut inbox);
        assert_eq!(sides.each_ref().map(|side| registered(side, 1)), [[0], [0]]);
        (0..100).for_each(|_| pass(&sides, &mut data, &mut inbox));
        assert_eq!(sides.each_ref().map(|side| registered(side, 1)), [[1], [1]]);
        assert!(sides[1].rail(0).get_bytes as usize >= 99 * len);
    }
}

#[test]
fn a_buffer_that_echoes_what_it_received_comes_to_need_no_copy() {
    const LEN: usize = 64 << 10;
    let (mut sides, mut buffers) = (fast_cards(1), [noise(LEN), vec![0; LEN]]);
    for _ in 0..40 {
        let [data, inbox] = &mut buffers;
        pass(&sides, data, inbox);
        sides.reverse();
        buffers.reverse();
    }
    assert!(sides.iter().all(|side| side.rail(0).get_bytes as usize >= 16 * LEN));
}

#[test]
fn each_use_registers_a_buffer_on_one_more_card() {
    let (sides, mut data, mut inbox) = (fast_cards(4), noise(MIB), vec![0; MIB]);
    for cards in [1, 2, 3, 4, 4] {
        pass(&sides, &mut data, &mut inbox);
        assert_eq!(
            sides.each_ref().map(|side| registered(side, 4).iter().sum::<u64>()),
            [cards; 2]
        );
    }
    assert!((0..4).all(|rail| sides[1].rail(rail).get_bytes > 0));
}

#[test]
fn a_reused_buffer_that_its_request_owns_is_read_from_the_cache_too() {
    let [near, far] = &fast_cards(1);
    let (mut data, mut inbox) = (noise(MIB), vec![0_u8; MIB]);
    for _ in 0..20 {
        data.rotate_left(1);
        let (send, receive) =
            (near.start_send(near.tag(1), data), far.start_recv(far.tag(1), inbox));
        (inbox, data) = (receive.finish().1, send.finish().1);
        assert!(inbox == data);
    }
    assert_eq!([near, far].map(|side| registered(side, 1)), [[1], [1]]);
    assert_eq!(near.rail(0).put_bytes, 0);
}
