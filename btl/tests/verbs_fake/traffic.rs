//! What traffic costs in work requests, and that credits and signalling keep it moving.

use super::*;

/// The work requests, inline requests and doorbells that `act` costs the near device.
fn cost(act: impl FnOnce(&mut Pair)) -> (u64, u64, u64) {
    let fabric = fabric(rxe, |_| {});
    let mut bench = bench(&fabric);
    let before = fabric.counters("fake0").unwrap();
    act(&mut bench);
    let after = fabric.counters("fake0").unwrap();
    assert_eq!(counter(bench.near(), "work_requests"), after.work_requests);
    assert_eq!(counter(bench.near(), "doorbells"), after.doorbells);
    assert_eq!(counter(bench.near(), "signalled"), after.signalled);
    (
        after.work_requests - before.work_requests,
        after.inline - before.inline,
        after.doorbells - before.doorbells,
    )
}

#[test]
fn a_small_send_is_one_inline_work_request() {
    let (data, layout) = ([1_u8; 400], Strided::of::<u8>(8, &[(16, 24)]).unwrap());
    let strided = Source::strided(&data, &layout).unwrap();
    for source in [Source::EMPTY, data[..8].into(), data[..160].into(), strided] {
        for urgency in [Urgency::Now, Urgency::Hold] {
            let cost = cost(|bench| {
                let End { btl, link, .. } = bench.near();
                assert!(matches!(btl.sendi(*link, HEADER, &mut { source }, urgency), Sendi::Sent));
                assert_eq!(bench.receive().1.len(), source.len());
            });
            assert_eq!(cost, (1, 1, 1));
        }
    }
}

#[test]
fn an_8_byte_message_is_a_frame_of_32_bytes_however_it_is_sent() {
    for change in [|_: &mut Model| {}, |model: &mut Model| model.info.limits.inline = 0] {
        for urgency in [Urgency::Now, Urgency::Hold] {
            let fabric = fabric(rxe, change);
            let mut bench = bench(&fabric);
            bench.send(HEADER, "8 bytes!".into(), urgency);
            assert_eq!(bench.receive(), (HEADER.into(), "8 bytes!".into()));
            assert_eq!(fabric.counters("fake0").unwrap().bytes_sent, 32);
        }
    }
}

#[test]
fn the_fastest_cards_read_on_two_queue_pairs_but_never_past_a_put() {
    let mut bench = bench(&fabric(card, |model| model.info.limits.initiator_reads = 1));
    let (_, segment) = expose(&mut bench.far().btl, 64, EVERYTHING);
    let (local, _) = expose(&mut bench.near().btl, 64, EVERYTHING);
    let remote = Remote::new(&segment, 0);
    for expected in [2, 1] {
        let End { btl, link, .. } = bench.near();
        // SAFETY: both sides are leaked and registered.
        let get = |&token: &u64| unsafe { btl.get(*link, local, remote, Token(token)) }.unwrap();
        assert_eq!([0, 1, 2].iter().filter_map(get).count(), expected);
        (0..expected).for_each(|token| _ = bench.complete(Posted::Pending, Token(token as u64)));
        let End { btl, link, .. } = bench.near();
        // SAFETY: likewise.
        unsafe { btl.put(*link, local, remote, Token(9)) }.unwrap();
    }
}

#[test]
fn a_held_burst_is_a_few_work_requests_behind_one_doorbell() {
    let cost = cost(|bench| {
        for sent in 0..600_u64 {
            bench.send(HEADER, (&[sent]).into(), Urgency::Hold);
        }
        for sent in 0..600_u64 {
            assert_eq!(bench.receive().1, sent.to_ne_bytes());
        }
        assert_eq!(counter(bench.near(), "coalesced_fragments"), 597);
    });
    assert_eq!(cost, (3, 0, 1));
}

#[test]
fn a_ping_pong_needs_no_credit_update_and_few_completions() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    for _ in 0..1600 {
        bench.send(HEADER, "ping".into(), Urgency::Now);
        bench.receive();
        bench.turn();
    }
    assert_eq!(counter(bench.far(), "credit_updates"), 0);
    assert_eq!(counter(bench.far(), "signalled"), 800 / 8);
}

#[test]
fn a_sender_of_small_fragments_takes_back_slots_and_credits_without_a_poll() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    for sent in 0..1000_u64 {
        let End { btl, link, .. } = bench.near();
        assert!(try_send(btl, *link, &sent.to_ne_bytes(), Urgency::Now), "busy at {sent}");
        bench.far().poll();
        assert_eq!(bench.far().record.fragments.pop_front().unwrap().1, sent.to_ne_bytes());
    }
    assert_eq!(counter(bench.near(), "inline_sends"), 1000);
}

#[test]
fn room_that_another_links_send_took_back_keeps_the_caller_awake() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    let (stalled, _) = add_link(&mut bench);
    let End { btl, link, .. } = bench.near();
    while try_send(btl, stalled, &[], Urgency::Now) {}
    while try_send(btl, *link, &[], Urgency::Now) {}
    (0..16).for_each(|_| bench.far().poll());

    let End { btl, link, .. } = bench.near();
    assert!(try_send(btl, *link, &[], Urgency::Now));
    assert_eq!(btl.arm(), Armed::Busy);
    assert_eq!(btl.arm(), Armed::Until(None), "the send had emptied the completion queue");
    assert!(try_send(btl, stalled, &[], Urgency::Now));
}

#[test]
fn what_a_sender_finds_while_it_makes_room_waits_in_order_for_the_next_poll() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    let send_back = |bench: &mut Pair, number: u8| {
        let End { btl, link, .. } = bench.far();
        assert!(try_send(btl, *link, &[number], Urgency::Now));
        bench.far().poll();
    };
    (0..3).for_each(|number| send_back(&mut bench, number));
    let End { btl, link, .. } = bench.near();
    while try_send(btl, *link, b"flood", Urgency::Now) {}
    (3..6).for_each(|number| send_back(&mut bench, number));

    assert_eq!(bench.near().btl.arm(), Armed::Busy);
    bench.until(|bench| (bench.near().record.fragments.len() == 6).then_some(()));
    let received = bench.near().record.fragments.iter().map(|(_, payload)| payload[0]);
    assert_eq!(received.collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn seven_floods_find_buffers_however_many_wait_to_be_posted_again() {
    for earlier in 0..40 {
        let fabric = fabric(rxe, |_| {});
        let mut bench = bench(&fabric);
        let links: Vec<_> = (0..7).map(|_| add_link(&mut bench).0).collect();
        for _ in 0..earlier {
            bench.send(HEADER, "earlier".into(), Urgency::Now);
            bench.receive();
        }
        let mut sent = 0;
        for &link in links.iter().cycle().take(7 * 40) {
            sent += usize::from(try_send(&mut bench.near().btl, link, b"flood", Urgency::Now));
            bench.near().poll();
        }
        assert_eq!(sent, 7 * 32);
        assert_eq!(fabric.counters("fake0").unwrap().receiver_not_ready, 0, "after {earlier}");
    }
}

#[test]
fn a_two_way_flood_never_finds_the_receiver_not_ready() {
    let own = [rxe, Model::meagre].map(|model| fabric(model, no_shared_queue));
    let shared = [fabric(rxe, |_| {}), fabric(Model::meagre, |_| {}), fabric(rxe, tiny)];
    for fabric in shared.into_iter().chain(own) {
        let (mut bench, mut sent) = (bench(&fabric), 0);
        for round in 0..400 {
            // One end stays away for a while, so that the other spends its whole window.
            for _ in 0..1 + round % 7 {
                let End { btl, link, .. } = bench.near();
                while try_send(btl, *link, &[0; 600][..round], Urgency::Now) {
                    sent += 1;
                }
                bench.near().poll();
            }
            bench.turn();
        }
        bench.until(|bench| {
            let received = bench.near().record.fragments.len() + bench.far().record.fragments.len();
            (received == sent).then_some(())
        });
        (0..10).for_each(|_| bench.poll());
        let quiet = ["fake0", "fake1"].map(|device| fabric.counters(device).unwrap());
        assert_eq!(quiet.map(|counters| counters.receiver_not_ready), [0, 0]);
        (0..10).for_each(|_| bench.poll());
        assert_eq!(fabric.counters("fake0"), Some(quiet[0]), "credit updates answer each other");
    }
}

#[test]
fn many_links_share_small_queues_without_overrun_or_starvation() {
    const LINKS: usize = 300;
    const EACH: usize = 21;
    let shared = [fabric(rxe, |_| {}), fabric(Model::meagre, |_| {}), fabric(rxe, tiny)];
    for fabric in shared.into_iter().chain([fabric(rxe, no_shared_queue)]) {
        let mut bench = bench(&fabric);
        let links: Vec<_> = (0..LINKS).map(|_| add_link(&mut bench).0).collect();
        // One link at a time, so that each is left idle with requests unsignalled; then all at once.
        let in_turn = (0..LINKS * EACH).map(|index| (index / EACH, Urgency::Now));
        let together = (0..LINKS * EACH).map(|index| (index % LINKS, Urgency::Hold));
        let mut sent = vec![0_u16; LINKS];
        for (index, urgency) in in_turn.chain(together) {
            let payload = [index as u16, sent[index]].map(u16::to_ne_bytes).concat();
            bench.until(|bench| {
                try_send(&mut bench.near().btl, links[index], &payload, urgency).then_some(())
            });
            sent[index] += 1;
        }
        let mut received = vec![0; LINKS];
        for _ in 0..2 * LINKS * EACH {
            let payload = bench.receive().1;
            let [index, number] =
                [0, 2].map(|at| u16::from_ne_bytes([payload[at], payload[at + 1]]));
            assert_eq!(number, received[index as usize]);
            received[index as usize] += 1;
        }
        // A failure completes every request that is left, all at once.
        fabric.queue_pairs("fake0").into_iter().for_each(|qp| assert!(fabric.fail_queue_pair(qp)));
        assert_eq!(bench.near().btl.arm(), Armed::Busy);
        bench.near().poll();
        assert_eq!(bench.near().record.down.len(), LINKS + 1);
        offer(&mut bench.near().btl, Role::Initiator);
    }
}

#[test]
fn idle_links_leave_new_ones_the_completion_entries_for_their_own_receive_queues() {
    let fabric = fabric(card, |model| {
        (model.info.limits.shared_depth, model.info.limits.completion_depth) = (0, 2047);
    });
    let mut bench = bench(&fabric);
    for _ in 0..15 {
        let (link, _) = add_link(&mut bench);
        for _ in 0..63 {
            bench.until(|it| try_send(&mut it.near().btl, link, &[], Urgency::Now).then_some(()));
        }
    }
    let contact = Contact::new(PeerIndex(7), Role::Initiator, PATH);
    let refusal = std::iter::repeat_with(|| bench.near().btl.offer(contact)).find_map(Result::err);
    assert!(refusal.unwrap().to_string().contains("has room for only 23 links"));
}

#[test]
fn a_flush_reads_only_if_a_put_is_unconfirmed() {
    let mut bench = bench(&fabric(rxe, |_| {}));
    let (_, segment) = expose(&mut bench.far().btl, 64, EVERYTHING);
    // A source needs no rights.
    let (local, _) = expose(&mut bench.near().btl, 64, Access::default());
    let End { btl, link, .. } = bench.near();
    assert_eq!(btl.flush(*link, Token(1)).unwrap(), Some(Posted::Done));
    // SAFETY: both sides are leaked and registered.
    let put = unsafe { btl.put(*link, local, Remote::new(&segment, 0), Token(2)) };
    assert_eq!(put.unwrap(), Some(Posted::Done));
    for token in [Token(3), Token(4)] {
        assert_eq!(btl.flush(*link, token).unwrap(), Some(Posted::Pending));
    }
    bench.complete(Posted::Pending, Token(4));
    let End { btl, link, .. } = bench.near();
    assert_eq!(btl.flush(*link, Token(5)).unwrap(), Some(Posted::Done));
}

#[test]
fn reads_past_the_limit_in_flight_are_busy() {
    let mut bench = bench(&fabric(Model::meagre, |_| {}));
    let (_, segment) = expose(&mut bench.far().btl, 64, EVERYTHING);
    let (local, _) = expose(&mut bench.near().btl, 64, EVERYTHING);
    let (End { btl, link, .. }, remote) = (bench.near(), Remote::new(&segment, 0));
    // SAFETY: both sides are leaked and registered.
    let attempts = [1, 2].map(|token| unsafe { btl.get(*link, local, remote, Token(token)) });
    assert_eq!(attempts.map(Result::unwrap), [Some(Posted::Pending), None]);
}

#[test]
fn affinity_prefers_the_same_subnet_and_refuses_another_fabric() {
    let moved = |mut model: Model, byte: usize| {
        model.info.ports[0].gids.iter_mut().for_each(|entry| entry.gid.0[byte] ^= 1);
        model
    };
    let roce = [Model::roce(0), Model::roce(1), moved(Model::roce(2), 13)];
    let infiniband = [Model::infiniband(3), Model::infiniband(4), moved(Model::infiniband(5), 7)];
    let fabric = Fabric::new(roce.into_iter().chain(infiniband));
    let affinity =
        |here, there| open(&fabric, here).affinity(PATH, &open(&fabric, there).locator());
    assert!(affinity("fake0", "fake1").unwrap() > affinity("fake0", "fake2").unwrap());
    assert!(affinity("fake3", "fake4").is_ok());
    assert!(matches!(affinity("fake0", "fake3"), Err(Error::Unreachable(_))));
    assert!(affinity("fake3", "fake5").unwrap_err().to_string().contains("InfiniBand subnets"));
    assert!(open(&fabric, "fake0").affinity(PATH, &[1, 2, 3]).is_err());
}
