//! Peers that have stopped polling keep what their links hold, and hold up nobody else.

use std::time::{Duration, Instant};

use byway_btl::testing::Record;
use byway_verbs::roce::{Progress, Roce};

use super::*;

/// The bytes of a send buffer, with its padding.
const BUFFER: u64 = 8384;

/// A bench whose near end also has links to a third device, which nobody polls.
struct Stalled {
    fabric: Fabric,
    bench: Pair,
    links: Vec<Link>,
    stopped: Verbs<Fabric>,
}

impl Stalled {
    fn new(count: usize, near: Model) -> Self {
        let fabric = Fabric::new([near, rxe(1), rxe(2)]);
        let (mut bench, mut stopped) = (bench(&fabric), open(&fabric, "fake2"));
        let link = |_| {
            let (far, call) = offer(&mut stopped, Role::Acceptor);
            let (near, answer) = offer(&mut bench.near().btl, Role::Initiator);
            assert_eq!(stopped.connect(far, answer).unwrap(), Linked::Up);
            assert_eq!(bench.near().btl.connect(near, call).unwrap(), Linked::Probing);
            bench.until(|bench| bench.near().record.up.pop())
        };
        let links = (0..count).map(link).collect();
        Self { fabric, bench, links, stopped }
    }

    /// Has each stalled link take what `send` can get for it, and counts the sends.
    fn flood(&mut self, send: impl Fn(&mut Verbs<Fabric>, Link) -> bool) -> usize {
        let mut total = 0;
        loop {
            let (before, near) = (total, self.bench.near());
            for &link in &self.links {
                total += std::iter::from_fn(|| send(&mut near.btl, link).then_some(())).count();
            }
            (0..20).for_each(|_| near.poll());
            if total == before {
                return total;
            }
        }
    }

    /// Floods with fragments that need buffers, and then with inline ones that fill every slot.
    fn flood_with_fragments(&mut self) -> usize {
        self.flood(|btl, link| try_send(btl, link, &[1; 8000], Urgency::Hold))
            + self.flood(|btl, link| try_send(btl, link, &[], Urgency::Now))
    }

    fn pinned(&self) -> u64 {
        self.fabric.counters("fake0").unwrap().pinned
    }

    /// Does every kind of operation on the healthy link, more often than any queue is deep.
    fn assert_healthy_link_works(&mut self) {
        let bench = &mut self.bench;
        let (_, segment) = expose(&mut bench.far().btl, 4096, EVERYTHING);
        let (remote, mut bytes) = (Remote::new(&segment, 0), [0_u8; 4096]);
        for round in 0..40_u8 {
            for _ in 0..2 {
                bench.send(HEADER, (&[round; 4096]).into(), Urgency::Now);
                assert_eq!(bench.receive().1, [round; 4096]);
                bench.turn();
            }
            let mut perform = |attempt: &dyn Fn(&mut Verbs<Fabric>, Link) -> Attempt| {
                let posted = bench.until(|bench| {
                    let End { btl, link, .. } = bench.near();
                    attempt(btl, *link).unwrap()
                });
                bench.complete(posted, Token(1))
            };
            bytes.fill(round);
            let local = Local::new(&raw mut bytes, None);
            // SAFETY: each operation ends before `bytes` is used again, and the segment is leaked.
            let old = unsafe {
                perform(&|btl, link| btl.put(link, local, remote, Token(1)));
                perform(&|btl, link| btl.flush(link, Token(1)));
                let old =
                    perform(&|btl, link| btl.atomic(link, Atomic::FetchAdd(1), remote, Token(1)));
                perform(&|btl, link| btl.get(link, local, remote, Token(1)));
                old
            };
            assert_eq!(old.to_ne_bytes(), [round; 8]);
            assert_eq!(bytes[..8], (old + 1).to_ne_bytes());
        }
    }
}

#[test]
fn more_stalled_links_than_the_shared_queues_began_with_room_for_hold_up_nobody() {
    let mut stalled = Stalled::new(600, rxe(0));
    let sent = stalled.flood_with_fragments();
    assert!(sent > 8191, "only {sent} requests were posted");
    stalled.assert_healthy_link_works();

    let mut record = Record::default();
    stalled.bench.until(|_| {
        stalled.stopped.poll(Instant::now(), &mut record);
        (record.fragments.len() == sent).then_some(())
    });
}

#[test]
fn puts_that_wait_in_bounce_buffers_hold_up_nobody() {
    let mut stalled = Stalled::new(60, rxe(0));
    let (_, segment) = expose(&mut stalled.stopped, 4096, EVERYTHING);
    // Each link's puts queue behind a fragment for which the peer has no buffer.
    let End { btl, record, .. } = stalled.bench.near();
    for &link in stalled.links.iter().cycle().take(60 * 6) {
        assert!(try_send(btl, link, &[], Urgency::Now));
        btl.poll(Instant::now(), record);
    }
    let puts = stalled.flood(|btl, link| {
        let (mut bytes, remote) = ([0_u8; 4096], Remote::new(&segment, 0));
        // SAFETY: a put from unregistered memory is over on return, and the segment is leaked.
        unsafe { btl.put(link, Local::new(&raw mut bytes, None), remote, Token(0)) }
            .unwrap()
            .is_some()
    });
    assert!(puts > 128);
    stalled.assert_healthy_link_works();
}

#[test]
fn a_stalled_link_adds_at_most_four_buffers_which_are_freed_after_it() {
    let mut stalled = Stalled::new(100, rxe(0));
    let before = stalled.pinned();
    stalled.flood_with_fragments();
    let growth = stalled.pinned() - before;
    assert!(growth > 0 && growth <= (4 * 100 + 32) * BUFFER, "{growth} bytes");

    let End { btl, record, .. } = stalled.bench.near();
    stalled.links.iter().for_each(|&link| btl.disconnect(link));
    let regions = |fabric: &Fabric| fabric.counters("fake0").unwrap().live_regions;
    assert!(regions(&stalled.fabric) > 3);
    (1..=2).for_each(|seconds| btl.poll(Instant::now() + Duration::from_secs(seconds), record));
    assert_eq!(regions(&stalled.fabric), 3, "the two pools and the scratch page");
    stalled.assert_healthy_link_works();
}

#[test]
fn at_the_memlock_limit_short_fragments_still_go_and_long_ones_wait_for_a_buffer() {
    let mut stalled = Stalled::new(60, Model { memlock: Some(1 << 20), ..rxe(0) });
    stalled.flood_with_fragments();
    let End { btl, link, .. } = stalled.bench.near();
    assert!(!try_send(btl, *link, &[1; 4096], Urgency::Now));
    assert!(try_send(btl, *link, b"short", Urgency::Now));
    stalled.links.iter().for_each(|&link| btl.disconnect(link));
    assert_eq!(stalled.bench.receive().1, b"short");
    stalled.assert_healthy_link_works();
}

#[test]
fn a_credit_update_that_waited_for_a_slot_leaves_when_the_peer_resumes() {
    // A link has four slots and four credits.
    let mut bench = bench(&fabric(rxe, |model| {
        (model.info.limits.queue_depth, model.info.limits.shared_depth) = (4, 12);
    }));
    let others: Vec<_> = (0..3).map(|_| add_link(&mut bench).0).collect();
    let flood = |end: &mut End<Verbs<Fabric>>, link| {
        std::iter::from_fn(|| try_send(&mut end.btl, link, &[], Urgency::Now).then_some(())).count()
    };
    // The other links take every receive buffer of the far end, so this one's slots stay full.
    let (near, far) = (bench.near().link, bench.far().link);
    for link in others.into_iter().chain([near]) {
        assert_eq!(flood(bench.near(), link), 4);
    }
    assert_eq!(flood(bench.far(), far), 4);
    bench.near().poll();
    assert_eq!(
        (bench.near().record.fragments.len(), counter(bench.near(), "credit_updates")),
        (4, 0)
    );
    bench.until(|bench| try_send(&mut bench.far().btl, far, &[], Urgency::Now).then_some(()));
}

#[test]
fn the_own_engine_has_more_receive_buffers_than_links_that_could_stop_in_mid_frame() {
    const LINKS: usize = 600;
    let open = || {
        let roce = Roce::open(&"udp/lo".parse().unwrap(), Progress::Thread).unwrap();
        Verbs::open(&roce, None, &PortOptions::default()).unwrap()
    };
    let mut bench = Bench::new(open(), open(), PATH);
    let links: Vec<_> = (0..LINKS).map(|_| add_link(&mut bench).0).collect();
    let (_, segment) = expose(&mut bench.far().btl, 8, EVERYTHING);
    // The far end never polls, so each frame keeps its buffer. An atomic behind it shows that it arrived.
    let (near, deadline) = (bench.near(), Instant::now() + Duration::from_secs(60));
    for (sent, &link) in links.iter().cycle().take(LINKS + 128).enumerate() {
        assert!(try_send(&mut near.btl, link, &[], Urgency::Now));
        // SAFETY: the segment is leaked and registered.
        unsafe { near.btl.atomic(link, Atomic::FetchAdd(1), Remote::new(&segment, 0), Token(0)) }
            .unwrap();
        while near.record.completions.len() == sent {
            assert!(Instant::now() < deadline, "frame {sent} found no buffer");
            near.poll();
            std::thread::yield_now();
        }
    }
}
