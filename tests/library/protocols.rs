//! Messages of every length arrive whole, by the protocol that their length calls for.

use byway::{Envelope, Error, Protocols, Source, Strided, Tag};

use crate::rig::{MOMENT, Network, noise};

on_every_btl!(
    each_length_takes_the_protocol_that_the_thresholds_name,
    scattered_data_is_eager_up_to_twice_the_threshold,
    a_long_message_moves_by_the_best_means_that_the_btl_has,
    a_message_of_any_length_waits_for_its_receive,
    the_status_gives_the_source_tag_length_and_user_data,
    a_synchronous_send_ends_only_when_it_is_received,
    a_sender_with_no_credit_keeps_its_payload,
);
between_endpoints!(
    every_length_makes_the_round_trip_between_two_threads,
    two_sides_that_both_send_first_do_not_block_each_other,
    closing_delivers_what_was_sent,
);
on!([own, sm, tcp, roce, key_0, key_256]: a_tiny_message_goes_inline);
on!([meagre, in_place]: a_tiny_message_takes_a_descriptor_where_nothing_goes_inline);

fn each_length_takes_the_protocol_that_the_thresholds_name(network: Network) {
    let [near, far] = &network.pair();
    let tally = |count: Protocols| [count.inline + count.eager, count.rendezvous];
    for len in network.edges() {
        let mut expected = tally(near.protocols());
        expected[usize::from(len > network.attributes.rendezvous_threshold)] += 1;
        near.carry(far, len);
        assert_eq!(tally(near.protocols()), expected, "at {len} bytes");
    }
}

fn scattered_data_is_eager_up_to_twice_the_threshold(network: Network) {
    let [near, far] = &network.pair();
    let blocks = network.attributes.rendezvous_threshold / 4;
    for (blocks, rendezvous) in [(blocks, 0), (blocks + 1, 1)] {
        let (data, layout) = (noise(16 * blocks), Strided::of::<u8>(8, &[(blocks, 16)]).unwrap());
        let receive = far.start_recv(far.tag(1), vec![0_u8; layout.len()]);
        near.send(near.tag(1), Source::strided(&data, &layout).unwrap()).unwrap();
        assert!(receive.finish().1.chunks(8).eq(data.chunks(8).step_by(2)));
        assert_eq!(near.protocols().rendezvous, rendezvous);
    }
}

fn a_tiny_message_goes_inline(network: Network) {
    assert_eq!(inline_and_eager_after_a_tiny_message(network), (1, 0));
}

fn a_tiny_message_takes_a_descriptor_where_nothing_goes_inline(network: Network) {
    assert_eq!(inline_and_eager_after_a_tiny_message(network), (0, 1));
}

fn inline_and_eager_after_a_tiny_message(network: Network) -> (u64, u64) {
    let [near, far] = &network.pair();
    near.carry(far, 8);
    (near.protocols().inline, near.protocols().eager)
}

fn a_long_message_moves_by_the_best_means_that_the_btl_has(network: Network) {
    let [near, far] = &network.pair();
    near.carry(far, network.long());
    let rdma = network.attributes.rdma;
    let by_get = rdma.is_some_and(|rdma| rdma.get);
    let by_put = rdma.is_some_and(|rdma| rdma.put && (rdma.cpu_driven || !rdma.get));
    let (sender, receiver) = (near.protocols(), far.protocols());
    assert_eq!(
        [receiver.rendezvous_get, sender.rendezvous_put, sender.pipelined],
        [by_get, by_put, rdma.is_none()].map(u64::from)
    );
}

fn a_message_of_any_length_waits_for_its_receive(network: Network) {
    let [near, far] = &network.pair();
    for (earlier, len) in (0..).zip(network.edges()) {
        let send = near.start_send(near.tag(1), noise(len));
        assert_eq!(far.probe(far.tag(1)).unwrap().len, len);
        assert_eq!(far.protocols().unexpected, earlier + 1);
        far.expect(1, len);
        send.finish().0.unwrap();
    }
}

fn the_status_gives_the_source_tag_length_and_user_data(network: Network) {
    let [near, far] = &network.pair();
    let tag = Tag(u64::MAX - 1);
    for len in [0].into_iter().chain(network.lengths()) {
        for data in [None, Some(0), Some(u64::MAX)] {
            let plain = Envelope::new(near.peer, tag);
            let receive = far.start_recv(tag, vec![0_u8; len + 9]);
            near.send(data.map_or(plain, |data| plain.with_data(data)), &noise(len)).unwrap();
            let got = receive.finish().0.unwrap();
            assert_eq!((got.source, got.tag, got.len, got.data), (far.peer, tag, len, data));
        }
    }
}

fn a_synchronous_send_ends_only_when_it_is_received(network: Network) {
    let [near, far] = &network.pair();
    for len in [0, 8, network.long()] {
        let mut send = near.start_send(Envelope::from(near.tag(1)).synchronous(), noise(len));
        far.probe(far.tag(1)).unwrap();
        assert_eq!(near.within(MOMENT).wait(&mut send), Err(Error::TimedOut));
        far.expect(1, len);
        assert_eq!(near.wait(&mut send).unwrap().len, len);
    }
}

fn a_sender_with_no_credit_keeps_its_payload(mut network: Network) {
    network.config.credit = 0;
    let [near, far] = &network.pair();
    for len in [0, 8, network.attributes.rendezvous_threshold] {
        near.carry(far, len);
    }
    assert_eq!(near.protocols().short_of_credit, 3);
}

fn every_length_makes_the_round_trip_between_two_threads(network: Network) {
    // The short ones cross whatever a BTL keeps to itself, such as its inline limit.
    let lengths: Vec<usize> = (0..300).chain(network.edges()).collect();
    network.duet(|side, leads| lengths.iter().for_each(|&len| side.ping_pong(leads, len)));
}

fn two_sides_that_both_send_first_do_not_block_each_other(network: Network) {
    let lengths = network.lengths();
    network.duet(|side, _| {
        for len in lengths {
            let (sent, mut received) = (noise(len), vec![0_u8; len]);
            side.send_recv(side.tag(1), &sent, side.tag(1), &mut received).unwrap();
            assert!(received == sent, "at {len} bytes");
        }
    });
}

fn closing_delivers_what_was_sent(network: Network) {
    let [near, far] = network.pair();
    (0..1000).for_each(|len| drop(near.start_send(near.tag(1), noise(len))));
    drop(near);
    (0..1000).for_each(|len| far.expect(1, len));
    assert_eq!(far.recv(far.tag(1), &mut [0_u8]), Err(Error::PeerLeft(far.peer)));
}
