//! Pinned memory, the heap, and buffers that must all come back.

use std::time::Instant;

use super::*;

/// A sink that only counts fragments and completions.
struct Tally(u64);

// SAFETY: it offers no landing.
unsafe impl Sink for Tally {
    fn fragment(&mut self, _: PeerIndex, _: &[u8], _: &[u8]) -> Appetite {
        self.0 += 1;
        Appetite::More
    }

    fn landing(&mut self, _: PeerIndex, _: &[u8], _: usize) -> Option<*mut u8> {
        None
    }

    fn landed(&mut self, _: PeerIndex, _: &[u8], _: usize) {}

    fn completed(&mut self, _: PeerIndex, _: Token, _: u64) {
        self.0 += 1;
    }

    fn link_up(&mut self, _: PeerIndex, _: Link) {}

    fn link_down(&mut self, _: PeerIndex, _: Link, error: Error) {
        panic!("{error}");
    }
}

#[test]
fn the_steady_state_allocates_nothing() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    let (_, segment) = expose(&mut bench.far().btl, 4096, EVERYTHING);
    let (local, _) = expose(&mut bench.near().btl, 4096, EVERYTHING);
    let (remote, mut tally) = (Remote::new(&segment, 0), Tally(0));
    let round = |_| {
        let End { btl, link, .. } = bench.near();
        for (len, urgency) in [(8, Urgency::Now), (8, Urgency::Hold), (8192, Urgency::Now)] {
            assert!(try_send(btl, *link, &[0; 8192][..len], urgency));
        }
        // SAFETY: both sides are leaked and registered.
        let attempts = unsafe {
            [
                btl.put(*link, local, remote, Token(0)),
                btl.get(*link, Local::new(local.memory, None), remote, Token(0)),
                btl.atomic(*link, Atomic::FetchAdd(1), remote, Token(0)),
                btl.flush(*link, Token(0)),
            ]
        };
        assert_eq!(attempts.map(Result::unwrap), [Some(Posted::Pending); 4]);
        let _ = btl.arm();
        bench.far().btl.poll(Instant::now(), &mut tally);
        bench.near().btl.poll(Instant::now(), &mut tally);
    };
    let heap = allocation_counter::measure(|| (0..1000).for_each(round));
    assert_eq!((heap.count_total, tally.0), (0, 7000));
}

#[test]
fn any_number_of_rails_together_take_half_of_an_8_mib_memlock_limit() {
    for (count, model) in [1, 2, 4, 8].into_iter().flat_map(|n| [(n, rxe as fn(_) -> _), (n, card)])
    {
        let fabric = Fabric::new((0..count).map(|n| Model { memlock: Some(8 << 20), ..model(n) }));
        let _rail = open(&fabric, "fake0");
        let pinned = fabric.counters("fake0").unwrap().pinned * u64::from(count);
        assert!((3 << 20..=(4 << 20) + (128 << 10)).contains(&pinned), "{count} pin {pinned}");
    }
}

#[test]
fn links_with_their_own_receive_queues_pass_their_buffers_on() {
    let fabric = fabric(rxe, no_shared_queue);
    let mut bench = bench(&fabric);
    let pinned = fabric.counters("fake1").unwrap().pinned;
    for unread in 0..12 {
        for read in (0..40).map(|number| number >= unread) {
            bench.send(HEADER, "alive".into(), Urgency::Now);
            if read {
                assert_eq!(bench.receive().1, b"alive");
            }
        }
        bench.relink();
        bench.far().record.fragments.clear();
    }
    assert_eq!(fabric.counters("fake1").unwrap().pinned, pinned);
    assert_eq!(fabric.counters("fake0").unwrap().receiver_not_ready, 0);
}

#[test]
fn a_low_memlock_limit_is_named_with_its_remedy() {
    for kib in [64, 192] {
        let fabric = Fabric::new([Model { memlock: Some(kib << 10), ..rxe(0) }]);
        let error = Verbs::open(&fabric, None, &PortOptions::default()).err().unwrap().to_string();
        assert!(error.contains(&format!("{kib} KiB")) && error.contains("ulimit -l"), "{error}");
        assert_eq!(fabric.counters("fake0").unwrap().pinned, 0);
    }
}

#[test]
fn disconnecting_under_load_gives_back_every_buffer_and_slot() {
    let fabric = fabric(Model::meagre, |_| {});
    let mut bench = bench(&fabric);
    let mut floods = (0..150).map(|_| {
        let mut sent = 0;
        for _ in 0..2 {
            bench.near().poll();
            let End { btl, link, .. } = bench.near();
            while try_send(btl, *link, &[0; 5000], Urgency::Hold) {
                sent += 1;
            }
        }
        bench.relink();
        sent
    });
    let first = floods.next().unwrap();
    assert!(first > 0 && floods.all(|sent| sent == first));
    assert_eq!(fabric.counters("fake0").unwrap().receiver_not_ready, 0);
}

#[test]
fn a_drop_with_live_links_and_registrations_leaves_nothing() {
    let fabric = fabric(rxe, |_| {});
    let mut bench = bench(&fabric);
    expose(&mut bench.near().btl, 4096, EVERYTHING);
    bench.send(HEADER, (&[0_u8; 4096]).into(), Urgency::Now);
    bench.send(HEADER, Source::EMPTY, Urgency::Hold);
    drop(bench);
    for device in ["fake0", "fake1"] {
        let counters = fabric.counters(device).unwrap();
        assert_eq!((counters.live_regions, counters.pinned), (0, 0));
        assert_eq!(fabric.queue_pairs(device), []);
    }
}
