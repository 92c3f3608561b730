//! A deadline is a deadline, and a call that is cancelled frees its buffer, whatever the peer is doing.
//!
//! Most of these freeze the peer by staying inside its engine, which works on every BTL. A call that
//! waited for the peer would hang.

use std::sync::Arc;

use byway::{Endpoint, Envelope, Error, Event, Group, LockKind, Op, Pattern, Rank, Rights, Tag};

use crate::rig::{MOMENT, Network, Side, Victim, eventually, noise, worker};

between_endpoints!(
    a_send_that_times_out_is_never_delivered_and_keeps_the_peer,
    a_receive_that_had_matched_a_send_which_timed_out_takes_the_next,
    a_send_that_times_out_in_mid_transfer_is_whole_or_absent,
    a_receive_that_times_out_in_mid_transfer_loses_no_message,
    an_eager_send_that_has_begun_succeeds_at_its_deadline,
    accesses_that_time_out_never_touch_their_buffers_again,
    a_signal_that_times_out_never_shows_without_its_data,
    a_cancelled_send_gives_its_buffer_back_without_the_peer,
    an_accumulate_that_has_not_begun_can_be_cancelled,
    a_collective_times_out_in_mid_transfer,
);
on!([sm, tcp, udp]: every_timed_call_ends_while_its_peer_is_stopped);

/// Runs `work` while a side's engine can do nothing.
fn frozen<T>(side: &Side, work: impl FnOnce() -> T) -> T {
    let _inside = worker(side).enter().unwrap();
    work()
}

fn a_send_that_times_out_is_never_delivered_and_keeps_the_peer(network: Network) {
    let [near, far] = &network.pair();
    for len in [0, 8, network.long(), 3 << 20] {
        let envelope = Envelope::from(near.tag(1)).synchronous();
        let sent = frozen(far, || near.within(MOMENT).send(envelope, &vec![7_u8; len]));
        assert_eq!(sent, Err(Error::TimedOut));
        near.send(near.tag(1), &noise(9)).unwrap();
        far.expect(1, 9);
    }
    assert_eq!(far.try_probe(Pattern::ANY), Ok(None));
}

fn a_receive_that_had_matched_a_send_which_timed_out_takes_the_next(network: Network) {
    let [near, far] = &network.pair();
    for len in [0, network.long(), 3 << 20] {
        let receive = far.start_recv(far.tag(1), vec![0_u8; len.max(9)]);
        let envelope = Envelope::from(near.tag(1)).synchronous();
        assert_eq!(
            frozen(far, || near.within(MOMENT).send(envelope, &vec![7_u8; len])),
            Err(Error::TimedOut)
        );
        near.send(near.tag(2), "the withdrawal is ahead of this").unwrap();
        far.probe(far.tag(2)).unwrap();
        near.send(near.tag(1), &noise(9)).unwrap();
        let (status, bytes) = receive.finish();
        assert_eq!((status.unwrap().len, &bytes[..9]), (9, &noise(9)[..]));
        far.recv_vec(far.tag(2), 64).unwrap();
    }
}

#[test]
fn a_receive_fails_rather_than_take_a_message_out_of_order_after_a_withdrawal() {
    let [near, far] = &Network::tcp().pair();
    let [first, second] = [(); 2].map(|()| far.start_recv(far.tag(1), vec![0_u8; 1 << 20]));
    assert_eq!(
        frozen(far, || near.within(MOMENT).send(near.tag(1), &noise(1 << 20))),
        Err(Error::TimedOut)
    );
    near.send(near.tag(1), &noise(9)).unwrap();
    assert_eq!(first.finish().0, Err(Error::Withdrawn(far.peer)));
    assert_eq!(second.finish().0.unwrap().len, 9);
}

/// Deadlines from none at all to long enough, so that some fall in the middle of a transfer.
fn patiences() -> impl Iterator<Item = std::time::Duration> {
    (0..24).map(|step| std::time::Duration::from_micros(step * step * step))
}

fn a_send_that_times_out_in_mid_transfer_is_whole_or_absent(network: Network) {
    let data = noise(3 << 20);
    network.duet(|side, is_sender| {
        for patience in patiences() {
            let mut buffer = if is_sender { data.clone() } else { vec![0; data.len()] };
            if is_sender {
                side.hear(1);
                let sent = side.within(patience).send(side.tag(1), &buffer);
                std::hint::black_box(&mut buffer).fill(0);
                assert!(matches!(sent, Ok(()) | Err(Error::TimedOut)), "{sent:?}");
                side.send(side.tag(1), &[u8::from(sent.is_ok())]).unwrap();
            } else {
                side.say(1);
                let is_delivered = side.recv(side.tag(1), &mut buffer).unwrap().len > 1;
                if is_delivered {
                    assert!(buffer == data, "half a message was delivered");
                    side.recv(side.tag(1), &mut buffer).unwrap();
                }
                assert_eq!(buffer[0], u8::from(is_delivered));
            }
        }
    });
}

fn a_receive_that_times_out_in_mid_transfer_loses_no_message(network: Network) {
    let data = noise(3 << 20);
    network.duet(|side, is_sender| {
        for patience in patiences() {
            if is_sender {
                side.send(side.tag(1), &data).unwrap();
                continue;
            }
            let (mut first, mut second) = (vec![0; data.len()], vec![0; data.len()]);
            side.probe(side.tag(1)).unwrap();
            match side.within(patience).recv(side.tag(1), &mut first) {
                Ok(_) => assert!(first == data),
                Err(error) => {
                    first.fill(9);
                    side.recv(side.tag(1), &mut second).unwrap();
                    assert!(error == Error::TimedOut && second == data);
                    assert!(
                        first.iter().all(|&byte| byte == 9),
                        "a buffer was written after its call"
                    );
                }
            }
        }
    });
}

#[test]
fn a_sender_that_stops_in_a_message_catches_only_one_receive_from_any_source() {
    let network = Network::tcp();
    let server = std::rc::Rc::new(network.open(0));
    let [stalled, healthy] = [1, 2].map(|n| Side::facing(network.open(n), &server.address()));
    let (long, mut room) = (noise(3 << 20), vec![0_u8; 3 << 20]);
    let send = stalled.start_send(stalled.tag(1), long.clone());
    stalled.send(stalled.tag(1), &noise(8)).unwrap();
    stalled.send(stalled.tag(2), &noise(8)).unwrap();
    server.probe(Tag(2)).unwrap();
    frozen(&stalled, || {
        assert_eq!(server.within(MOMENT).recv(Tag(1), &mut room), Err(Error::TimedOut));
        healthy.send(healthy.tag(1), &noise(9)).unwrap();
        assert_eq!(server.recv(Tag(1), &mut room).unwrap().len, 9);
        assert_eq!(server.within(MOMENT).recv(Tag(1), &mut room), Err(Error::TimedOut));
    });
    assert!(server.recv(Tag(1), &mut room).unwrap().len == long.len() && room == long);
    assert_eq!(server.recv(Tag(1), &mut room).unwrap().len, 8);
    send.finish().0.unwrap();
}

#[test]
fn the_message_of_a_receive_that_timed_out_counts_against_the_limit_once_its_client_has_left() {
    let mut network = Network::tcp();
    network.config.departed_limit = 1 << 20;
    let server = network.open(0);
    let client = Side::facing(network.open(1), &server.address());
    let _send = client.start_send(client.tag(1), noise(3 << 20));
    let guest = server.probe(Tag(1)).unwrap().source;
    let received = frozen(&client, || server.within(MOMENT).recv(guest, &mut vec![0_u8; 3 << 20]));
    assert_eq!(received, Err(Error::TimedOut));
    client.cut_off(client.peer);
    while server.event().unwrap() != Event::Discarded(guest) {}
    assert_eq!(server.try_probe(Pattern::ANY), Ok(None));
}

fn an_eager_send_that_has_begun_succeeds_at_its_deadline(network: Network) {
    let ([near, far], len) = (&network.pair(), network.lengths()[2]);
    let sent = frozen(far, || {
        let send = |_: &usize| near.within(MOMENT).send(near.tag(1), &noise(len));
        (0..)
            .take_while(|n| send(n).inspect_err(|it| assert_eq!(*it, Error::TimedOut)).is_ok())
            .count()
    });
    near.send(near.tag(1), &noise(9)).unwrap_or_else(|error| panic!("{error}"));
    (0..sent).for_each(|_| far.expect(1, len));
    far.expect(1, 9);
}

fn accesses_that_time_out_never_touch_their_buffers_again(network: Network) {
    let ([near, far], len) = (&network.pair(), 5 << 20);
    let window = far.window_from(vec![1_u8; len], Default::default()).unwrap();
    let remote = near.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
    let (mut got, mut old, mut ones) = (vec![0_u8; len], vec![0_u8; len], vec![1_u8; len]);
    frozen(far, || {
        let timed = || near.within(MOMENT);
        // A NIC, or a neighbour's CPU, may need nothing of the owner.
        for outcome in [
            timed().get(&remote, 0, &mut got),
            timed().get(&remote, 0, &mut got[..8]),
            timed().put(&remote, 0, &ones),
        ] {
            assert!(matches!(outcome, Ok(()) | Err(Error::TimedOut)), "{outcome:?}");
        }
        assert_eq!(
            timed().get_accumulate(&remote, 0, Op::Max, &ones, &mut old),
            Err(Error::TimedOut)
        );
        assert_eq!(timed().fetch_op(&remote, 0, Op::Max, 1_u8), Err(Error::TimedOut));
        assert_eq!(timed().lock(&remote, LockKind::Exclusive).err(), Some(Error::TimedOut));
        assert_eq!(timed().flush(near.peer), Err(Error::TimedOut));
    });
    [&mut got, &mut old, &mut ones].into_iter().for_each(|buffer| buffer.fill(9));
    near.lock(&remote, LockKind::Exclusive).unwrap().unlock().unwrap();
    assert!(got == ones && old == ones, "a buffer was written after its call");
    near.get(&remote, 0, &mut got).unwrap();
    assert!(got.iter().all(|&byte| byte == 1), "a buffer was read after its call");
}

fn a_signal_that_times_out_never_shows_without_its_data(network: Network) {
    let [near, far] = &network.pair();
    let window = far.window_from(vec![0_u8; 8 + (3 << 20)], Default::default()).unwrap();
    let remote = near.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
    for (round, patience) in (1..).zip(patiences()) {
        let data = vec![round; if round % 2 == 0 { 60 << 10 } else { 3 << 20 }];
        let signal = (0, Op::Replace, u64::from(round));
        let outcome = near.within(patience).put_signal(&remote, 8, &data, signal);
        near.flush(near.peer).unwrap();
        let mut found = vec![0_u8; 8 + data.len()];
        window.read(0, &mut found).unwrap();
        assert!(if found[0] == round {
            found[8..] == data
        } else {
            outcome == Err(Error::TimedOut)
        });
    }
}

fn a_cancelled_send_gives_its_buffer_back_without_the_peer(network: Network) {
    let ([near, far], block) = (&network.pair(), Arc::new(noise(4 << 20)));
    frozen(far, || {
        let start = |_| near.start_send(near.tag(1), block.clone()).into_future();
        let mut replies = Vec::from_iter((0..50).map(start));
        replies.iter_mut().for_each(byway::Completion::cancel);
        assert_eq!(pollster::block_on(replies.swap_remove(0)).0, Err(Error::Cancelled));
        drop(replies);
        eventually(|| Arc::strong_count(&block) == 1);
    });
    near.send(near.tag(1), &noise(9)).unwrap();
    far.expect(1, 9);
}

fn an_accumulate_that_has_not_begun_can_be_cancelled(network: Network) {
    let [near, far] = &network.pair();
    let window = far.window_from(vec![0_u8; 3 << 20], Default::default()).unwrap();
    let remote = near.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
    let first = frozen(far, || {
        // The first takes all of the credit, and cannot be cancelled any more.
        let [mut first, mut second] =
            [1, 2].map(|it| near.start_accumulate(&remote, 0, Op::Sum, vec![it as u8; 3 << 20]));
        first.cancel();
        second.cancel();
        assert_eq!(second.finish().0, Err(Error::Cancelled));
        first
    });
    first.finish().0.unwrap();
    assert_eq!(near.fetch_op(&remote, (3 << 20) - 1, Op::Read, 0_u8), Ok(1));
}

fn a_collective_times_out_in_mid_transfer(network: Network) {
    let [near, far] = &network.pair();
    let own = |side: &Side| side.add_peer(&side.address());
    let ours = byway_pml::job_group(vec![own(near), near.peer], Rank(0)).unwrap();
    let theirs: Group = byway_pml::job_group(vec![far.peer, own(far)], Rank(1)).unwrap();
    let mut data = vec![1_u8; network.long()];
    let reduced = frozen(far, || near.within(MOMENT).allreduce(&ours, &mut data, u8::max));
    assert_eq!(reduced, Err(Error::TimedOut));
    crate::rig::assert_fails(far.allreduce(&theirs, &mut data, u8::max), &["out of step"]);
    near.carry(far, network.long());
}

fn every_timed_call_ends_while_its_peer_is_stopped(network: Network) {
    Victim::with(&network.config, |victim| {
        let side = Side::facing(Endpoint::open(&network.config).unwrap(), &victim.address);
        let (remote, mut data) = (side.attach(&victim.key).unwrap(), noise(1 << 20));
        victim.stop();
        let timed = || side.within(5 * MOMENT);
        assert_eq!(timed().send((side.peer, Tag(1)), &data), Err(Error::TimedOut));
        assert_eq!(timed().recv(side.peer, &mut data), Err(Error::TimedOut));
        assert_eq!(timed().attach(&victim.key).err(), Some(Error::TimedOut));
        assert_eq!(timed().fetch_op(&remote, 0, Op::Sum, 1_u64), Err(Error::TimedOut));
        let expected = if network.attributes.kind == "sm" { Ok(()) } else { Err(Error::TimedOut) };
        assert_eq!(timed().get(&remote, 0, &mut data[..8]), expected);
        victim.resume();
        assert_eq!(side.fetch_op(&remote, 0, Op::Read, 0_u64), Ok(1));
    });
}
