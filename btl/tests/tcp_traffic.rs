//! What the `tcp` BTL promises about open links beyond the conformance suite, over loopback.

use std::time::{Duration, Instant};

use byway_btl::tcp::Tcp;
use byway_btl::testing::{Bench, End, Record};
use byway_btl::*;

const PATH: Path = Path::Unix { pid: None };

fn bench() -> Bench<Tcp> {
    Bench::new(Tcp::open(None).unwrap(), Tcp::open(None).unwrap(), PATH)
}

fn counter(end: &End<Tcp>, name: &str) -> u64 {
    end.btl.counters().into_iter().find(|counter| counter.0 == name).unwrap().1
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8).collect()
}

/// Sends all of `data` in place, with no poll. Returns `None` if the link is busy.
fn post(end: &mut End<Tcp>, data: &'static [u8]) -> Option<Posted> {
    let descriptor = end.btl.prepare_src(end.link, b"large", &mut data.into())?;
    assert_eq!((descriptor.in_place, descriptor.len), (Some(data.as_ptr()), data.len()));
    // SAFETY: the descriptor is fresh, and the data is static.
    Some(unsafe { end.btl.send(end.link, descriptor, Token(1), Urgency::Now) })
}

#[test]
fn a_held_burst_takes_one_write_and_one_read() {
    let mut bench = bench();
    for turn in 0..64_u64 {
        bench.send(b"burst", (&[turn]).into(), Urgency::Hold);
    }
    assert_eq!(counter(bench.near(), "writes"), 0);
    bench.near().btl.push();
    for turn in 0..64_u64 {
        assert_eq!(bench.receive().1, turn.to_ne_bytes());
    }
    assert_eq!((counter(bench.near(), "writes"), counter(bench.far(), "reads")), (1, 1));
}

/// Sends a longest frame from blocks of this length, with no poll. The data is what is to arrive.
fn gather(end: &mut End<Tcp>, block: usize) -> (Posted, Vec<u8>) {
    let len = end.btl.attributes().max_fragment;
    let layout =
        Box::leak(Box::new(Strided::of::<u8>(block, &[(len / block, block + 1)]).unwrap()));
    let mut source = Source::strided(pattern(layout.extent()).leak(), layout).unwrap();
    let mut data = vec![0; len];
    { source }.pack(&mut data);
    // SAFETY: the data and its layout are leaked.
    let posted =
        unsafe { end.btl.send_gathered(end.link, b"pages", &mut source, Token(1), Urgency::Now) };
    (posted.expect("the link has room"), data)
}

/// Sends frames from blocks of 4 KiB until one is only partly written, and gives their number.
fn gather_until_pending(end: &mut End<Tcp>) -> (usize, Vec<u8>) {
    let mut frames = (1..100).map(|count| (count, gather(end, 4096)));
    let (count, (_, data)) = frames.find(|(_, (posted, _))| *posted == Posted::Pending).unwrap();
    (count, data)
}

#[test]
fn only_long_blocks_leave_and_land_in_place() {
    for (block, is_in_place) in [(512, false), (1024, true)] {
        let mut bench = bench();
        bench.far().record.offers_blocks = Some(block);
        let (posted, data) = gather(bench.near(), block);
        assert!(is_in_place || posted == Posted::Done);
        assert!(bench.receive().1 == data);
        assert_eq!(counter(bench.far(), "bytes_landed_in_place") > 0, is_in_place);
    }
}

#[test]
fn scattered_memory_can_be_taken_back_while_the_sender_is_stopped_in_mid_frame() {
    let mut bench = bench();
    bench.far().record.offers_blocks = Some(4096);
    let (count, data) = gather_until_pending(bench.near());
    let far = bench.far();
    far.sleep_until(|record| (record.fragments.len() == count - 1).then_some(()));
    (0..100).for_each(|_| far.poll());
    far.record.is_recalled = true;
    let landed = counter(far, "bytes_landed_in_place");

    bench.complete(Posted::Pending, Token(1));
    bench.send(b"after", "more".into(), Urgency::Now);
    (1..count).for_each(|_| assert!(bench.receive().1 == data));
    let cut = bench.receive().1;
    let kept = cut.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    assert!(kept < data.len() && cut[..kept] == data[..kept]);
    assert_eq!(counter(bench.far(), "bytes_landed_in_place"), landed);
    assert_eq!(bench.receive(), (b"after".into(), b"more".into()));
}

#[test]
fn held_bytes_share_a_write_with_a_payload_sent_in_place() {
    let (mut bench, data) = (bench(), pattern(20_000).leak());
    bench.send(b"held", Source::EMPTY, Urgency::Hold);
    assert_eq!(post(bench.near(), data), Some(Posted::Done));
    assert_eq!(counter(bench.near(), "writes"), 1);
    assert_eq!(bench.receive().0, b"held");
    assert!(bench.receive().1 == pattern(20_000));
}

#[test]
fn large_payloads_land_in_place() {
    let mut bench = bench();
    let len = bench.near().btl.attributes().max_fragment;
    let data = &*pattern(len).leak();
    bench.far().record.offers_landing = true;
    // The first meets a read of the whole receive buffer, and the next only a glance.
    for copied in [len / 3, 4096] {
        let before = counter(bench.far(), "bytes_landed_in_place");
        let posted = post(bench.near(), data).unwrap();
        bench.complete(posted, Token(1));
        assert!(bench.receive().1 == data);
        assert!(counter(bench.far(), "bytes_landed_in_place") - before >= (len - copied) as u64);
    }
}

#[test]
fn a_payload_that_the_kernel_refuses_completes_later() {
    let (mut bench, data) = (bench(), &*pattern(300_000).leak());
    let done = (0..1000).position(|_| post(bench.near(), data) == Some(Posted::Pending)).unwrap();
    assert_eq!(post(bench.near(), data), None);
    bench.complete(Posted::Pending, Token(1));
    assert!((0..=done).all(|_| bench.receive().1 == data));
}

#[test]
fn the_end_of_the_stream_comes_after_its_data() {
    let mut bench = bench();
    for _ in 0..10 {
        bench.send(b"parting", (&[7_u8; 3000]).into(), Urgency::Now);
    }
    let End { btl, link, .. } = bench.near();
    btl.disconnect(*link);
    assert!(matches!(bench.far().next_failure().1, Error::Closed));
    assert_eq!(bench.far().record.fragments.len(), 10);
}

#[test]
fn a_reset_that_a_write_notices_comes_after_the_data() {
    let mut bench = bench();
    bench.send(b"parting", Source::EMPTY, Urgency::Now);
    let End { btl, link, .. } = bench.near();
    btl.disconnect(*link);
    let End { btl, link, .. } = bench.far();
    let mut send = || btl.sendi(*link, b"late", &mut "".into(), Urgency::Now);
    assert!((0..1_000_000).any(|_| matches!(send(), Sendi::Busy)));
    assert!(matches!(bench.far().next_failure().1, Error::Closed));
    assert_eq!(bench.far().record.fragments.len(), 1);
}

#[test]
fn many_links_interleave_without_mixing_their_frames() {
    const LINKS: usize = 200;
    let end = || End { btl: Tcp::open(None).unwrap(), link: Link(0), record: Record::default() };
    let (mut near, mut far) = (end(), end());
    let contact = |role| Contact::new(PeerIndex(7), role, PATH);
    let deadline = Instant::now() + Duration::from_secs(60);
    let poll = |near: &mut End<Tcp>, far: &mut End<Tcp>| {
        assert!(Instant::now() < deadline && near.record.down.is_empty());
        near.poll();
        far.poll();
    };
    for _ in 0..LINKS {
        let (caller, card) = near.btl.offer(contact(Role::Initiator)).unwrap();
        let (callee, answer) = far.btl.offer(contact(Role::Acceptor)).unwrap();
        assert_eq!(far.btl.connect(callee, card).unwrap(), Linked::Up);
        assert_eq!(near.btl.connect(caller, answer).unwrap(), Linked::Probing);
    }
    while near.record.up.len() < LINKS {
        poll(&mut near, &mut far);
    }
    // Longer than the receive buffer, so that many links have a frame cut short at once.
    for &link in &near.record.up {
        let (descriptor, payload) = near.btl.alloc(link, &[link.0 as u8], 200_000).unwrap();
        payload.fill(link.0 as u8);
        // SAFETY: the descriptor is fresh.
        let _done = unsafe { near.btl.send(link, descriptor, Token(0), Urgency::Hold) };
    }
    while far.record.fragments.len() < LINKS {
        poll(&mut near, &mut far);
    }
    let mut fragments = Vec::from(far.record.fragments);
    fragments.sort();
    assert!((0..).zip(fragments).all(|(n, it)| it == (vec![n], vec![n; 200_000])));
}

#[test]
fn a_peer_that_only_stops_reading_does_not_use_up_a_links_patience() {
    let (mut bench, data) = (bench(), &*pattern(400_000).leak());
    let near = bench.near();
    // The least that the PML sets. Linux answers window probes at most twice a second.
    near.btl.set_patience(near.link, Duration::from_secs(2));
    let (mut sent, end) = (0, Instant::now() + Duration::from_secs(7));
    while Instant::now() < end {
        sent += usize::from(post(near, data).is_some());
        near.poll();
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(near.record.down.is_empty(), "{:?}", near.record.down);
    assert_eq!(post(near, data), None);
    (0..sent).for_each(|_| assert!(bench.receive().1 == data));
}
