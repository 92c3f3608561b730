//! Receives that are dropped, at any step: each one's message goes to the next, in order.

use std::time::Duration;

use byway::{Envelope, Error, Pattern, Placement, Section, Strided, Tag};
use tokio::time::timeout;

use crate::rig::{MOMENT, Network, Side, eventually, noise};

on_every_btl!(
    a_message_that_had_arrived_goes_to_the_next_receive,
    messages_go_back_in_their_order_whichever_receive_is_dropped_first,
    a_receive_that_was_waiting_gets_the_message,
    a_message_that_was_cut_is_reported_as_cut,
    a_dropped_buffer_goes_back_to_its_pool_and_its_layout_is_undone,
);
between_endpoints!(receives_that_time_out_at_any_step_lose_nothing);

/// Returns once the far side has all that the near one has sent.
fn settle(near: &Side, far: &Side) {
    near.send(Envelope::from(near.tag(99)).confirmed(), "").unwrap();
    far.recv(far.tag(99), &mut [0_u8; 0]).unwrap();
}

fn a_message_that_had_arrived_goes_to_the_next_receive(network: Network) {
    let [near, far] = &network.pair();
    for len in network.lengths() {
        let receive = far.start_recv(far.tag(1), vec![0_u8; len]).into_future();
        near.send(Envelope::from(near.tag(1)).with_data(7), &noise(len)).unwrap();
        settle(near, far);
        drop(receive);
        drop(far.start_recv(Pattern::ANY, vec![0_u8; len]));
        drop(far.claim(far.tag(1)).unwrap().start_recv(vec![0_u8; len]).into_future());
        assert_eq!(far.probe(far.peer).map(|it| (it.len, it.data)), Ok((len, Some(7))));
        far.expect(1, len);
        assert_eq!(far.try_probe(Pattern::ANY), Ok(None));
    }
}

fn messages_go_back_in_their_order_whichever_receive_is_dropped_first(network: Network) {
    let [near, far] = &network.pair();
    let lengths = network.lengths().repeat(3);
    let post = |n: usize| far.start_recv(far.tag(n as u64), vec![0_u8; lengths[n]]);
    let mut receives = Vec::from_iter([1, 2, 3, 4, 7, 8].map(post));
    let send = |(tag, &len)| near.start_send(near.tag(tag), noise(len));
    let mut sends = Vec::from_iter((0..).zip(&lengths).map(send));
    settle(near, far);
    // This search makes an index, which the messages that come back must not be missing from.
    assert!(far.probe(far.tag(11)).is_ok());
    fastrand::shuffle(&mut receives);
    drop(receives);
    for (tag, &len) in (0..).zip(&lengths) {
        assert_eq!(far.probe(far.peer).unwrap().tag, Tag(tag));
        far.expect(tag, len);
    }
    near.wait_all(&mut sends).unwrap();
}

fn a_receive_that_was_waiting_gets_the_message(network: Network) {
    let [near, far] = &network.pair();
    for len in network.lengths() {
        let [first, second] = [(); 2].map(|()| far.start_recv(far.tag(1), vec![0_u8; len]));
        near.send(near.tag(1), &noise(len)).unwrap();
        settle(near, far);
        drop(first);
        assert!(matches!(second.finish(), (Ok(_), bytes) if bytes == noise(len)));
    }
}

fn a_message_that_was_cut_is_reported_as_cut(network: Network) {
    let [near, far] = &network.pair();
    let receive = far.start_recv(far.tag(1), vec![0_u8; 3]);
    near.send(near.tag(1), "longer").unwrap();
    settle(near, far);
    drop(receive);
    let mut bytes = [0_u8; 6];
    assert!(matches!(far.recv(far.peer, &mut bytes), Err(Error::Truncated { capacity: 3, .. })));
    assert_eq!(&bytes, b"lon\0\0\0");
}

fn a_dropped_buffer_goes_back_to_its_pool_and_its_layout_is_undone(network: Network) {
    let [near, far] = &network.pair();
    let pool = far.pool::<u8>(1, 4, Placement::default()).unwrap();
    let section = Section::new(vec![0_u8; 8], Strided::of::<u8>(1, &[(4, 2)]).unwrap()).unwrap();
    let receives =
        (far.start_recv(far.tag(1), pool.take().unwrap()), far.start_recv(far.tag(1), section));
    ["pool", "gaps"].into_iter().for_each(|text| near.send(near.tag(1), text).unwrap());
    settle(near, far);
    drop(receives);
    eventually(|| pool.take().is_some());
    assert_eq!([(); 2].map(|()| far.recv_vec(far.peer, 4).unwrap().0), [b"pool", b"gaps"]);
}

fn receives_that_time_out_at_any_step_lose_nothing(network: Network) {
    let (sender, receiver) = (network.open(0), network.open(1).share());
    let to = (sender.add_peer(&receiver.address()), Tag(1));
    let messages = Vec::from_iter(
        [8, 100_000, 4 << 20].repeat(8).into_iter().zip(0..).map(|(len, n)| noise(len + n)),
    );
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    // Each attempt is polled once, and dropped a little later.
    let attempt = async |len: usize| match fastrand::u8(..3) {
        0 => timeout(Duration::ZERO, receiver.recv_vec_async(Tag(1), len))
            .await
            .ok()
            .map(|it| it.unwrap().0),
        1 => {
            let mut buffer = vec![0; len];
            receiver.within(MOMENT / 200).recv(Tag(1), &mut buffer).ok().map(|_| buffer)
        }
        _ => {
            let _unpolled = receiver.start_recv(Tag(1), vec![0_u8; len]).into_future();
            std::thread::sleep(Duration::from_micros(fastrand::u64(..300)));
            None
        }
    };
    std::thread::scope(|threads| {
        let messages = &messages;
        threads.spawn(move || messages.iter().for_each(|bytes| sender.send(to, bytes).unwrap()));
        for expected in messages {
            let received = std::iter::repeat_with(|| runtime.block_on(attempt(expected.len())))
                .flatten()
                .next();
            assert!(received.as_ref() == Some(expected), "a message was lost or out of order");
        }
    });
}

#[test]
fn a_scope_whose_deadline_cuts_nothing_short_succeeds() {
    let [near, far] = &Network::tcp().pair();
    let (len, mut buffer) = (64 << 10, vec![0_u8; 64 << 10]);
    let send = near.start_send(near.tag(1), noise(len));
    far.probe(far.tag(1)).unwrap();
    let received =
        far.within(Duration::ZERO).scope(|it| it.recv(far.tag(1), &mut buffer).map(drop));
    assert!(received.is_ok() && send.finish().1 == buffer);
}
