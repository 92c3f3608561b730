//! What a send costs below the PML: copies, descriptors, registrations and work requests.

use std::sync::atomic::Ordering::Relaxed;

use byway::{Source, Strided, Target};
use byway_btl::testing::Quirks;

use crate::rig::{Network, mock, noise};

#[test]
fn a_prepared_send_points_into_the_callers_buffer_with_no_copy_and_one_descriptor() {
    let [sender, receiver] = [(); 2].map(|()| Quirks { in_place: true, ..Quirks::default() });
    let probe = sender.probe.clone();
    let network = Network::of(move |n| vec![mock::<8>(if n == 0 { &sender } else { &receiver })]);
    let [near, far] = &network.pair();
    for (earlier, len) in [1, 100, network.attributes.eager_limit].into_iter().enumerate() {
        let data = noise(len);
        near.send(near.tag(1), &data).unwrap();
        assert_eq!(probe.last_in_place.load(Relaxed), data.as_ptr().addr());
        assert_eq!(probe.descriptors.load(Relaxed), earlier + 1);
        assert_eq!(probe.bytes_staged.load(Relaxed), 0);
        far.expect(1, len);
    }
}

#[test]
fn a_rendezvous_copies_no_payload_and_leaves_nothing_registered() {
    for get in [true, false] {
        let quirks = Quirks { get, ..Quirks::default() };
        let probe = quirks.probe.clone();
        let [near, far] = &Network::mock::<8>(quirks).pair();
        near.carry(far, 1 << 20);
        assert!(probe.bytes_staged.load(Relaxed) < 100, "more than a segment was copied");
        assert_eq!(probe.registrations.load(Relaxed), 0);
    }
}

#[test]
fn tcp_leaves_long_blocks_in_place_at_both_ends() {
    const LEN: usize = 4 << 20;
    for (block, is_in_place) in [(4096, true), (64, false)] {
        let [near, far] = &Network::tcp().pair();
        let layout = Strided::of::<u8>(block, &[(LEN / block, 2 * block)]).unwrap();
        let (sent, mut received) = (noise(2 * LEN), vec![0; 2 * LEN]);
        let outcome = near.scope(|scope| {
            scope.send(near.tag(1), Source::strided(&sent, &layout)?)?;
            far.recv(far.tag(1), Target::strided(&mut received, &layout)?)
        });
        assert_eq!(outcome.unwrap().len, LEN);
        let is_right = |(ours, theirs): (&[u8], &[u8])| {
            ours[..block] == theirs[..block] && theirs[block..].iter().all(|&gap| gap == 0)
        };
        assert!(sent.chunks(2 * block).zip(received.chunks(2 * block)).all(is_right));
        let landed = far.rail(0).transport["bytes_landed_in_place"] as usize;
        assert!(if is_in_place { landed > LEN / 2 } else { landed == 0 }, "{landed} landed");
    }
}

#[test]
fn a_small_strided_message_is_one_inline_work_request() {
    let [near, far] = &Network::roce().pair();
    let costs = || ["work_requests", "inline_sends"].map(|name| near.rail(0).transport[name]);
    let (matrix, column) = (Vec::from_iter(0..64_u64), Strided::of::<u64>(1, &[(8, 8)]).unwrap());
    let before = costs();
    near.send(near.tag(1), Source::strided(&matrix, &column).unwrap()).unwrap();
    assert_eq!(costs(), before.map(|count| count + 1));
    assert_eq!(near.protocols().inline, 1);
    let (_, received) = far.start_recv(far.tag(1), vec![0_u64; 8]).finish();
    assert_eq!(received, [0, 8, 16, 24, 32, 40, 48, 56]);
}
