//! What lists cost, how they share a link, and their rate in the model's virtual time.

use super::*;

const PAGE: usize = 16 << 10;

type Start = unsafe fn(&mut Verbs<Fabric>, Link, List, Token) -> ListAttempt;
const CALLS: [(&str, Start); 2] = [("rdma_writes", Btl::put_list), ("rdma_reads", Btl::get_list)];

/// A link, and a list for it whose memory is never freed.
struct Lane {
    bench: Pair,
    pieces: Vec<Piece>,
    local: Local,
    segment: Vec<u8>,
}

impl Lane {
    fn new(mut bench: Pair) -> Self {
        let (_, segment) = expose(&mut bench.far().btl, PAGE, EVERYTHING);
        let (local, _) = expose(&mut bench.near().btl, PAGE, EVERYTHING);
        let pieces = vec![Piece { local: local.memory.cast(), offset: 0, len: PAGE }; 128];
        Self { bench, pieces, local, segment }
    }

    /// The pieces that one call starts.
    fn try_start(&mut self, start: Start, token: u64) -> Result<Option<usize>, Error> {
        let list = List::new(&self.pieces, self.local.registration, Remote::new(&self.segment, 0));
        let End { btl, link, .. } = self.bench.near();
        // SAFETY: both sides are leaked and registered.
        Ok(unsafe { start(btl, *link, list, Token(token)) }?.map(|(count, _)| count))
    }

    /// Starts lists until the link is busy, and gives their lengths.
    fn fill(&mut self, start: Start) -> Vec<usize> {
        (0..).map_while(|token| self.try_start(start, token).unwrap()).collect()
    }
}

#[test]
fn a_list_is_a_chain_with_one_doorbell_and_one_completion() {
    for (name, start) in CALLS {
        let fabric = fabric(card, |_| {});
        let mut lane = Lane::new(bench(&fabric));
        let before = fabric.counters("fake0").unwrap();
        assert_eq!(lane.try_start(start, 1).unwrap(), Some(32));
        lane.bench.complete(Posted::Pending, Token(1));
        let after = fabric.counters("fake0").unwrap();
        assert_eq!(after.work_requests - before.work_requests, 32);
        assert_eq!(
            (after.doorbells - before.doorbells, after.signalled - before.signalled),
            (1, 1)
        );
        assert_eq!(counter(lane.bench.near(), "work_requests"), after.work_requests);
        assert_eq!(counter(lane.bench.near(), name), 32);
    }
}

#[test]
fn lists_leave_a_link_room_for_fragments_and_a_flush() {
    let expected = [&[32, 32, 32, 16][..], &[32, 32, 32, 32, 32, 16]];
    for ((_, start), expected) in CALLS.into_iter().zip(expected) {
        let mut lane = Lane::new(bench(&fabric(card, |_| {})));
        assert_eq!(lane.fill(start), expected);
        let End { btl, link, .. } = lane.bench.near();
        assert!((0..14).all(|_| try_send(btl, *link, b"between", Urgency::Now)));
        assert!(btl.flush(*link, Token(9)).unwrap().is_some());
    }
}

#[test]
fn a_list_of_puts_is_flushed_by_a_read_and_no_get_overtakes_it() {
    let mut lane = Lane::new(bench(&fabric(card, |_| {})));
    assert_eq!(lane.try_start(Btl::put_list, 9).unwrap(), Some(32));
    assert_eq!(lane.fill(Btl::get_list), [32, 32, 16]);
    let End { btl, link, .. } = lane.bench.near();
    assert_eq!(btl.flush(*link, Token(10)).unwrap(), Some(Posted::Pending));
}

#[test]
fn a_lone_list_takes_whatever_slots_fragments_have_left() {
    let mut lane = Lane::new(bench(&fabric(card, |_| {})));
    let End { btl, link, .. } = lane.bench.near();
    assert!((0..126).all(|_| try_send(btl, *link, b"flood", Urgency::Now)));
    assert_eq!(lane.fill(Btl::put_list), [1]);
}

#[test]
fn a_bad_piece_refuses_its_whole_chain() {
    let mut short = card(1);
    short.info.ports[0].max_message = 64 << 10;
    let fabric = Fabric::new([card(0), short]);
    let mut lane = Lane::new(bench(&fabric));
    (_, lane.segment) = expose(&mut lane.bench.far().btl, 1 << 17, EVERYTHING);
    (lane.local, _) = expose(&mut lane.bench.near().btl, 1 << 17, EVERYTHING);
    let good = Piece { local: lane.local.memory.cast(), offset: 0, len: 8 };
    let before = fabric.counters("fake0").unwrap().work_requests;
    for (_, start) in CALLS {
        lane.pieces = vec![good, Piece { offset: 1 << 17, ..good }];
        assert!(matches!(lane.try_start(start, 0), Err(Error::OutsideSegment { .. })));
        lane.pieces[1] = Piece { len: 1 << 17, ..good };
        assert!(matches!(lane.try_start(start, 0), Err(Error::Unsupported(_))));
    }
    assert_eq!(fabric.counters("fake0").unwrap().work_requests, before);
}

#[test]
fn chains_in_flight_give_their_completion_entries_back_with_their_link() {
    let mut lane = Lane::new(bench(&fabric(card, |it| it.info.limits.completion_depth = 511)));
    let first = lane.fill(Btl::get_list);
    for _ in 0..10 {
        lane.bench.relink();
        assert_eq!(lane.fill(Btl::get_list), first);
    }
}

/// The bytes a nanosecond at which one core moves pages over this many cards, with four lists in
/// flight on each. Only the card's costs are charged.
fn modelled_rate(cards: u8, start: Start) -> f64 {
    let fabric = Fabric::new((0..2 * cards).map(card));
    let open = |n| open(&fabric, &format!("fake{n}"));
    let lanes = (0..cards).map(|n| (Lane::new(Bench::new(open(n), open(cards + n), PATH)), 0));
    let mut lanes = Vec::from_iter(lanes);
    let hosts = Vec::from_iter((0..2 * cards).map(|n| usize::from(n >= cards)));
    let (clocks, mut left, mut in_flight) = (fabric.start_clocks(&hosts), 4096 * lanes.len(), 0);
    let bytes = left * PAGE;
    while left + in_flight > 0 {
        for (lane, lists) in &mut lanes {
            if left > 0
                && *lists < 4
                && let Some(count) = lane.try_start(start, 0).unwrap()
            {
                (left, *lists, in_flight) = (left.saturating_sub(count), *lists + 1, in_flight + 1);
            }
            clocks.spend(1, clocks.now(0) - clocks.now(1));
            lane.bench.near().poll();
            let done = lane.bench.near().record.completions.drain(..).count();
            (*lists, in_flight) = (*lists - done, in_flight - done);
        }
    }
    bytes as f64 / clocks.now(0)
}

/// The clock is virtual, so the rate is the same on any machine.
#[test]
fn pages_of_16_kib_fill_the_modelled_link_of_one_card_and_of_four() {
    for ((name, start), cards) in CALLS.into_iter().flat_map(|call| [(call, 1), (call, 4)]) {
        let rate = modelled_rate(cards, start);
        println!("{name} on {cards}: {rate:.1} GB/s, modelled");
        assert!(rate >= 0.9 * 50.0 * f64::from(cards));
    }
}
