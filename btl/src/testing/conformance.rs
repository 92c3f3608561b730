//! The conformance suite: what every BTL must do. [`conformance!`](crate::conformance) turns it
//! into tests. A BTL that declares no RDMA is held to refusing it.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use super::bench::PATIENCE;
use super::{Bench, End, Record};
use crate::*;

/// Instantiates the conformance suite as a module of tests. The expression makes a fresh
/// [`Bench`](crate::testing::Bench), and the attributes go on every test.
#[macro_export]
macro_rules! conformance {
    ($(#[$attribute:meta])* $module:ident, $bench:expr) => {
        mod $module {
            use super::*;
            $crate::conformance!(@each [$(#[$attribute])*] $bench;
                attributes_are_coherent
                fragments_of_every_size_arrive_whole_both_ways
                strided_sources_arrive_packed
                allocated_and_prepared_fragments_keep_their_order
                gathered_fragments_arrive_whole_in_scattered_memory
                a_flood_pushes_back_and_loses_nothing
                held_fragments_leave_on_a_push
                a_sleeper_is_woken_by_a_fragment
                a_blocked_sender_is_woken_by_room
                put_and_get_move_exactly_their_range
                lists_move_exactly_their_pieces
                bad_segments_are_refused_and_the_link_survives
                atomics_yield_the_old_value
                a_link_can_be_remade_with_traffic_in_flight
                a_link_quiesces_in_silence_without_its_peers_help
            );
        }
    };
    (@each $attributes:tt $bench:expr; $($test:ident)*) => {
        $($crate::conformance!(@one $attributes $bench; $test);)*
    };
    (@one [$($attribute:tt)*] $bench:expr; $test:ident) => {
        #[test]
        $($attribute)*
        fn $test() {
            $crate::testing::conformance::$test($bench);
        }
    };
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|i| ((i + 31 * seed) % 251) as u8).collect()
}

/// The declared limits agree with each other and with the contract's.
pub fn attributes_are_coherent<B: Btl>(mut bench: Bench<B>) {
    let attributes = bench.near().btl.attributes();
    assert!((MIN_EAGER_LIMIT..=attributes.max_fragment).contains(&attributes.eager_limit));
    assert!(attributes.rendezvous_threshold >= attributes.eager_limit);
    assert!(attributes.name.starts_with(attributes.kind));
    if let Some(rdma) = attributes.rdma {
        assert!((Segment::<()>::LEN..=MAX_SEGMENT).contains(&rdma.segment_len));
        assert!(rdma.max_transfer > 0 && (rdma.put || rdma.get));
    }
}

/// Header and payload arrive as they left, at every length near a likely boundary.
pub fn fragments_of_every_size_arrive_whole_both_ways<B: Btl>(mut bench: Bench<B>) {
    let limit = bench.near().btl.attributes().eager_limit;
    let boundaries = (7..).map(|shift| 1 << shift).take_while(|&len| len < limit).chain([limit]);
    let lengths = (0..72).chain(boundaries.flat_map(|len| [len - 25, len - 1, len, len + 1]));
    for (turn, len) in lengths.enumerate() {
        let header = pattern(turn, [24, 1, 56, 57, MAX_HEADER][turn % 5]);
        let payload = pattern(len, len);
        let sent = bench.send(&header, (&payload).into(), Urgency::Now);
        assert_eq!(bench.receive(), (header, payload[..sent].to_vec()), "{len} bytes");
        bench.turn();
    }
}

/// A source that is not contiguous is packed, whether small or large.
pub fn strided_sources_arrive_packed<B: Btl>(mut bench: Bench<B>) {
    for count in [2, 5, 200] {
        let (data, layout) = (pattern(count, count * 24), Strided::of::<u8>(8, &[(count, 24)]));
        let layout = layout.unwrap();
        bench.send(b"strided", Source::strided(&data, &layout).unwrap(), Urgency::Now);
        let packed: Vec<u8> = data.chunks(24).flat_map(|row| row[..8].to_vec()).collect();
        assert_eq!(bench.receive().1, packed);
    }
}

/// The three ways to send share one order, and a payload may land in place.
pub fn allocated_and_prepared_fragments_keep_their_order<B: Btl>(mut bench: Bench<B>) {
    let largest = bench.near().btl.attributes().max_fragment;
    let data = pattern(1, largest + 100);
    for round in 0..6 {
        bench.far().record.offers_landing = round % 2 == 1;
        bench.send(b"first", "held".into(), Urgency::Hold);
        let mut source = Source::from(&data);
        let prepared = bench.until(|bench| {
            let End { btl, link, .. } = bench.near();
            let descriptor = btl.prepare_src(*link, b"prepared", &mut source)?;
            // SAFETY: the descriptor is fresh, and `data` is kept until completion.
            Some(unsafe { btl.send(*link, descriptor, Token(1), Urgency::Hold) })
        });
        assert_eq!(source.len(), 100);
        let allocated = bench.until(|bench| {
            let End { btl, link, .. } = bench.near();
            let (descriptor, payload) = btl.alloc(*link, b"allocated", largest >> round)?;
            payload.fill(9);
            // SAFETY: the descriptor is fresh.
            Some(unsafe { btl.send(*link, descriptor, Token(2), Urgency::Now) })
        });
        assert_eq!(allocated, Posted::Done);
        bench.complete(prepared, Token(1));
        assert_eq!(bench.receive(), (b"first".into(), b"held".into()));
        assert!(bench.receive() == (b"prepared".into(), data[..largest].into()));
        assert!(bench.receive() == (b"allocated".into(), vec![9; largest >> round]));
    }
}

/// Long data in blocks of any length keeps its order among other fragments, and may land in blocks.
pub fn gathered_fragments_arrive_whole_in_scattered_memory<B: Btl>(mut bench: Bench<B>) {
    let largest = bench.near().btl.attributes().max_fragment;
    // These are leaked, since a failed test could leave the BTL reading them.
    let data = &*pattern(1, 3 * largest + 20_000).leak();
    for (sent, received) in [(8, 4096), (1024, 1024), (5000, 24), (1500, 70_000)] {
        let rows = || data.chunks_exact(sent + 3).map(|row| &row[..sent]);
        let layout = Strided::of::<u8>(sent, &[(rows().len(), sent + 3)]).unwrap();
        let strided = Source::strided(data, Box::leak(Box::new(layout))).unwrap();
        let listed = Source::gather(Vec::from_iter(rows().map(IoSlice::new)).leak()).unwrap();
        bench.far().record.offers_blocks = Some(received);
        for mut source in [strided, listed] {
            let mut arrived = Vec::new();
            while let left @ 1.. = source.len() {
                bench.send(b"first", "held".into(), Urgency::Hold);
                let posted = bench.until(|bench| {
                    let End { btl, link, .. } = bench.near();
                    assert_eq!(source.len(), left, "a busy link must not move the source");
                    // SAFETY: the data and its description are leaked.
                    unsafe {
                        btl.send_gathered(*link, b"long", &mut source, Token(1), Urgency::Now)
                    }
                });
                assert_eq!(left - source.len(), left.min(largest));
                bench.complete(posted, Token(1));
                assert_eq!(bench.receive(), (b"first".into(), b"held".into()));
                let (header, payload) = bench.receive();
                assert_eq!(header, b"long");
                arrived.extend(payload);
            }
            assert!(arrived == Vec::from_iter(rows()).concat(), "blocks of {sent} to {received}");
        }
    }
}

/// Sends copied fragments of `len` bytes until the link is busy, and returns their number.
fn flood<B: Btl>(end: &mut End<B>, len: usize) -> usize {
    for sent in 0..(1 << 30) / len.max(256) {
        let Some((descriptor, payload)) = end.btl.alloc(end.link, &sent.to_le_bytes(), len) else {
            return sent;
        };
        payload.fill(sent as u8);
        // SAFETY: the descriptor is fresh.
        let _done = unsafe { end.btl.send(end.link, descriptor, Token(0), Urgency::Now) };
    }
    panic!("the link never pushed back");
}

/// A sender whose peer does not poll becomes busy. All that it had sent still arrives, in order.
pub fn a_flood_pushes_back_and_loses_nothing<B: Btl>(mut bench: Bench<B>) {
    for len in [200, 1000, MIN_EAGER_LIMIT] {
        let outward = flood(bench.near(), len);
        assert!(outward > 0);
        let inward = flood(bench.far(), len);
        for count in [outward, inward] {
            for sent in 0..count {
                assert_eq!(bench.receive(), (sent.to_le_bytes().into(), vec![sent as u8; len]));
            }
            bench.turn();
        }
        // There and back, so that both directions have their room again.
        for _ in 0..4 {
            bench.send(b"after", Source::EMPTY, Urgency::Now);
            assert_eq!(bench.receive().0, b"after");
            bench.turn();
        }
    }
}

/// After `push`, held fragments arrive with no further call at the sender.
pub fn held_fragments_leave_on_a_push<B: Btl>(mut bench: Bench<B>) {
    for header in [b"one", b"two"] {
        bench.send(header, Source::EMPTY, Urgency::Hold);
    }
    bench.near().btl.push();
    bench.far().sleep_until(|record| (record.fragments.len() == 2).then_some(()));
    assert_eq!([bench.receive().0, bench.receive().0], [b"one", b"two"]);
}

/// An idle BTL lets its caller sleep, and a fragment ends the sleep.
pub fn a_sleeper_is_woken_by_a_fragment<B: Btl>(mut bench: Bench<B>) {
    for _ in 0..4 {
        bench.until(|bench| {
            let btl = &mut bench.far().btl;
            let brief = Some(Instant::now() + Duration::from_millis(5));
            let quiet = |btl: &B| btl.signal().is_none_or(|fd| sleep_on([fd], brief) == [false]);
            (btl.arm() != Armed::Busy && quiet(btl)).then_some(())
        });
        let End { btl, link, .. } = bench.near();
        let (descriptor, _) = btl.alloc(*link, b"wake", 0).expect("an idle link has room");
        // SAFETY: the descriptor is fresh.
        let _done = unsafe { btl.send(*link, descriptor, Token(0), Urgency::Now) };
        let far = &mut bench.far().btl;
        match far.signal() {
            Some(signal) => assert_eq!(sleep_on([signal], Some(Instant::now() + PATIENCE)), [true]),
            None => assert_eq!(far.arm(), Armed::Busy),
        }
        assert_eq!(bench.receive().0, b"wake");
        bench.turn();
    }
}

/// A sender that sleeps on a full link wakes when the receiver has made room.
pub fn a_blocked_sender_is_woken_by_room<B: Btl>(mut bench: Bench<B>) {
    let sent = flood(bench.near(), MIN_EAGER_LIMIT);
    let deadline = Instant::now() + PATIENCE;
    // The sender polls only when its BTL tells it to, so a lost wake-up stalls the link.
    let mut armed = Armed::Busy;
    loop {
        let near = bench.near();
        let woken = match (armed, near.btl.signal()) {
            (Armed::Until(timer), Some(signal)) => {
                timer.is_some_and(|timer| timer <= Instant::now())
                    || sleep_on([signal], Some(Instant::now())) == [true]
            }
            _ => true,
        };
        if woken {
            near.poll();
            if let Some((descriptor, _)) = near.btl.alloc(near.link, b"last", MIN_EAGER_LIMIT) {
                // SAFETY: the descriptor is fresh.
                let _done = unsafe { near.btl.send(near.link, descriptor, Token(0), Urgency::Now) };
                break;
            }
            armed = near.btl.arm();
        }
        assert!(Instant::now() < deadline, "nothing woke the sender");
        bench.far().poll();
    }
    assert_eq!((0..=sent).map(|_| bench.receive().0).last(), Some(b"last".into()));
}

const EVERYTHING: Access =
    Access { local_write: true, remote_read: true, remote_write: true, remote_atomic: true };

/// Registered memory that is leaked, since a failed test could leave a device writing it.
struct Exposed {
    memory: *mut [u8],
    registration: Registration,
    segment: Vec<u8>,
}

impl Exposed {
    fn new<B: Btl>(btl: &mut B, contents: &[u8]) -> Option<Self> {
        let words = vec![0_u64; contents.len().div_ceil(8)].leak();
        let memory = std::ptr::slice_from_raw_parts_mut(words.as_mut_ptr().cast(), contents.len());
        // SAFETY: the words hold that many bytes, and are never freed.
        let registered = unsafe {
            (*memory).copy_from_slice(contents);
            btl.register(Region::new(memory, None, EVERYTHING))
        };
        let Some(rdma) = btl.attributes().rdma else {
            assert!(matches!(registered, Err(Error::Unsupported(_))));
            return None;
        };
        let (registration, mut segment) = (registered.expect("a registration"), Vec::new());
        btl.segment(registration, &mut segment);
        assert_eq!(segment.len(), rdma.segment_len);
        Some(Self { memory, registration, segment })
    }

    fn local(&self, offset: usize, len: usize, rdma: Rdma) -> Local {
        let start = self.memory.cast::<u8>().wrapping_add(offset);
        let registration = (len > rdma.unregistered_limit).then_some(self.registration);
        Local { memory: std::ptr::slice_from_raw_parts_mut(start, len), registration }
    }

    fn piece(&self, here: usize, there: usize, len: usize) -> Piece {
        Piece { local: self.memory.cast::<u8>().wrapping_add(here), offset: there as u64, len }
    }

    fn remote(&self, offset: usize) -> Remote<'_> {
        Remote { segment: &self.segment, offset: offset as u64 }
    }

    fn contents(&self) -> Vec<u8> {
        // SAFETY: the memory is never freed, and tests look only when nothing is in flight.
        unsafe { (*self.memory).to_vec() }
    }
}

/// Retries an operation at the near end while it is busy, and then waits for it.
fn perform<B: Btl>(bench: &mut Bench<B>, attempt: impl Fn(&mut B, Link, Token) -> Attempt) -> u64 {
    let posted = bench.until(|bench| {
        let End { btl, link, .. } = bench.near();
        attempt(btl, *link, Token(3)).expect("a valid operation")
    });
    bench.complete(posted, Token(3))
}

/// One registration serves many puts and gets, and none spills past its range.
pub fn put_and_get_move_exactly_their_range<B: Btl>(mut bench: Bench<B>) {
    let size = (1 << 20) + 64;
    let (mut ours, mut theirs) = (pattern(1, size), pattern(2, size));
    let Some(near) = Exposed::new(&mut bench.near().btl, &ours) else { return };
    let far = Exposed::new(&mut bench.far().btl, &theirs).expect("both ends are alike");
    let rdma = bench.near().btl.attributes().rdma.expect("it registered");
    let bounce = rdma.unregistered_limit.clamp(1, 70_000);
    for len in [1, 8, 300, bounce, bounce + 1, 1 << 20].map(|len| len.min(rdma.max_transfer)) {
        if rdma.put {
            // SAFETY: both sides are leaked and registered.
            perform(&mut bench, |btl, link, token| unsafe {
                btl.put(link, near.local(3, len, rdma), far.remote(17), token)
            });
            perform(&mut bench, |btl, link, token| btl.flush(link, token));
            theirs[17..17 + len].copy_from_slice(&ours[3..3 + len]);
        }
        if rdma.get {
            // SAFETY: as above.
            perform(&mut bench, |btl, link, token| unsafe {
                btl.get(link, near.local(5, len, rdma), far.remote(40), token)
            });
            ours[5..5 + len].copy_from_slice(&theirs[40..40 + len]);
        }
        assert!(near.contents() == ours && far.contents() == theirs, "{len} bytes");
    }
    bench.near().btl.revoke(near.registration);
    bench.far().btl.revoke(far.registration);
}

type StartList<B> = unsafe fn(&mut B, Link, List, Token) -> ListAttempt;

/// The calls for lists of puts and of gets, if the BTL declares them.
fn list_calls<B: Btl>(rdma: Rdma) -> [Option<StartList<B>>; 2] {
    [rdma.put.then_some(B::put_list), rdma.get.then_some(B::get_list)]
}

/// Starts all of a list, with as many calls in flight as the BTL takes, and waits for them. A fragment
/// goes whenever the link is busy.
///
/// # Safety
/// As for `start`.
unsafe fn perform_list<B: Btl>(bench: &mut Bench<B>, start: StartList<B>, mut list: List) {
    let mut pending = Vec::new();
    while !list.pieces.is_empty() {
        let (token, mut has_sent) = (Token(list.pieces.len() as u64), false);
        let (count, posted) = bench.until(|bench| {
            let End { btl, link, .. } = bench.near();
            // SAFETY: passed on to the caller.
            let started = unsafe { start(btl, *link, list, token) }.expect("a valid list");
            if started.is_none() && !std::mem::replace(&mut has_sent, true) {
                bench.send(b"between", Source::EMPTY, Urgency::Now);
                assert_eq!(bench.receive().0, b"between");
            }
            started
        });
        assert!((1..=list.pieces.len()).contains(&count));
        list.pieces = &list.pieces[count..];
        pending.push((posted, token));
    }
    pending.into_iter().for_each(|(posted, token)| _ = bench.complete(posted, token));
    perform(bench, |btl, link, token| btl.flush(link, token));
    assert_eq!(bench.near().record.completions, [], "a token is reported once");
}

/// Lists of any length move each piece and nothing else, whether or not pieces touch at either end.
pub fn lists_move_exactly_their_pieces<B: Btl>(mut bench: Bench<B>) {
    const SIZE: usize = 1 << 20;
    let (mut ours, mut theirs) = (pattern(1, SIZE), pattern(2, SIZE + 9));
    let Some(near) = Exposed::new(&mut bench.near().btl, &ours) else { return };
    let far = Exposed::new(&mut bench.far().btl, &theirs).expect("both ends are alike");
    let rdma = bench.near().btl.attributes().rdma.expect("it registered");
    for (count, len) in [(1, 300), (3, 1), (1100, 40), (40, 16 << 10), (5, 100_000)] {
        let len = rdma.max_transfer.min(len);
        let registration =
            (count != 3 || len > rdma.unregistered_limit).then_some(near.registration);
        for (is_get, start) in [false, true].into_iter().zip(list_calls::<B>(rdma)) {
            let Some(start) = start else { continue };
            // Pairs touch here and triples there. Gets take the far places in another order.
            let places = Vec::from_iter((0..count).map(|n| {
                let other = if is_get { (n + 2) % count } else { n };
                (n * len + n / 2 + count, other * len + other / 3)
            }));
            let pieces = Vec::from_iter(places.iter().map(|&(at, to)| near.piece(at, to, len)));
            // SAFETY: both sides are leaked and registered.
            unsafe {
                perform_list(&mut bench, start, List::new(&pieces, registration, far.remote(9)))
            };
            for (here, there) in places {
                let (here, there) = (&mut ours[here..][..len], &mut theirs[9 + there..][..len]);
                if is_get { here.copy_from_slice(there) } else { there.copy_from_slice(here) }
            }
            assert!(near.contents() == ours && far.contents() == theirs, "{count} of {len} bytes");
        }
    }
    bench.near().btl.revoke(near.registration);
    bench.far().btl.revoke(far.registration);
}

/// A segment of the wrong length, or a range outside one, is an error that changes nothing.
pub fn bad_segments_are_refused_and_the_link_survives<B: Btl>(mut bench: Bench<B>) {
    let Some(near) = Exposed::new(&mut bench.near().btl, &[1; 64]) else { return };
    let far = Exposed::new(&mut bench.far().btl, &[2; 64]).expect("both ends are alike");
    let End { btl, link, .. } = bench.near();
    let rdma = btl.attributes().rdma.expect("it registered");
    let (segment, longer) = (&far.segment[..], [&far.segment[..], &[0]].concat());
    for (segment, offset) in [(&segment[1..], 0), (&longer, 0), (segment, 57), (segment, u64::MAX)]
    {
        let (local, remote) = (near.local(0, 8, rdma), Remote { segment, offset });
        // SAFETY: both sides are leaked, and a BTL checks a segment before use.
        let refusals = unsafe {
            [
                rdma.put.then(|| btl.put(*link, local, remote, Token(0))),
                rdma.get.then(|| btl.get(*link, local, remote, Token(0))),
            ]
        };
        // The same place, by the piece's offset and by the list's.
        let lists = [(offset, 0), (1, offset.wrapping_sub(1)), (offset.max(57), u64::MAX)];
        let lists = lists.into_iter().flat_map(|it| list_calls::<B>(rdma).map(|call| (it, call)));
        let lists = lists.filter_map(|((own, offset), call)| {
            let pieces = [Piece { offset: own, ..near.piece(0, 0, 8) }];
            let list = List::new(&pieces, Some(near.registration), Remote { segment, offset });
            // SAFETY: as above.
            Some(unsafe { call?(btl, *link, list, Token(0)) }.map(|it| it.map(|it| it.1)))
        });
        for refusal in refusals.into_iter().flatten().chain(lists) {
            assert!(matches!(
                refusal,
                Err(Error::SegmentLength { .. } | Error::OutsideSegment { .. })
            ));
        }
    }
    bench.send(b"alive", Source::EMPTY, Urgency::Now);
    assert_eq!(bench.receive().0, b"alive");
    assert_eq!((near.contents(), far.contents()), (vec![1; 64], vec![2; 64]));
}

/// Atomics work if they are declared, and are refused if not.
pub fn atomics_yield_the_old_value<B: Btl>(mut bench: Bench<B>) {
    let Some(far) = Exposed::new(&mut bench.far().btl, &[0; 16]) else { return };
    // SAFETY: the memory is leaked and registered.
    let apply =
        |btl: &mut B, link, token, op| unsafe { btl.atomic(link, op, far.remote(8), token) };
    let End { btl, link, .. } = bench.near();
    if !btl.attributes().rdma.is_some_and(|rdma| rdma.atomics) {
        let refusal = apply(btl, *link, Token(0), Atomic::FetchAdd(1));
        return assert!(matches!(refusal, Err(Error::Unsupported(_))));
    }
    let olds = [
        Atomic::FetchAdd(5),
        Atomic::CompareSwap { expected: 4, new: 100 },
        Atomic::CompareSwap { expected: 5, new: u64::MAX },
        Atomic::FetchAdd(3),
    ]
    .map(|op| perform(&mut bench, |btl, link, token| apply(btl, link, token, op)));
    assert_eq!(olds, [0, 5, 5, u64::MAX]);
    assert_eq!(far.contents(), [0_u64.to_ne_bytes(), 2_u64.to_ne_bytes()].concat());
}

/// Disconnecting gives every resource back, and nothing from an old link shows on a new one.
pub fn a_link_can_be_remade_with_traffic_in_flight<B: Btl>(mut bench: Bench<B>) {
    for round in 0..20_u8 {
        bench.send(&[round], Source::EMPTY, Urgency::Now);
        assert_eq!(bench.receive().0, [round]);
        assert!(bench.near().record.completions.is_empty());
        flood(bench.near(), MIN_EAGER_LIMIT);
        bench.relink();
    }
}

/// With traffic in flight both ways and a peer that is not polled, `quiesce` comes to answer true.
/// Until then nothing is reported, and afterwards the BTL serves a new link.
pub fn a_link_quiesces_in_silence_without_its_peers_help<B: Btl>(mut bench: Bench<B>) {
    for round in 0..4_u8 {
        bench.ends().iter_mut().for_each(|end| _ = flood(end, MIN_EAGER_LIMIT));
        for end in bench.ends() {
            let deadline = Instant::now() + PATIENCE;
            end.record = Record::default();
            while !end.btl.quiesce(end.link) {
                assert!(Instant::now() < deadline, "the link never quiesced");
                let _armed = end.btl.arm();
                end.poll();
            }
            assert!(end.btl.quiesce(end.link), "a true answer is final");
            end.btl.disconnect(end.link);
            end.poll();
            let Record { fragments, completions, up, down, .. } = &end.record;
            assert_eq!([fragments.len(), completions.len(), up.len(), down.len()], [0; 4]);
        }
        bench.link();
        bench.send(&[round], Source::EMPTY, Urgency::Now);
        assert_eq!(bench.receive().0, [round]);
        bench.turn();
    }
}
