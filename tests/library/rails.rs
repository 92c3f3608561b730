//! Several rails at once: which carries what, and the one order across them.

use std::sync::atomic::Ordering::Relaxed;

use byway::{Endpoint, Pattern, Tag, Transport};
use byway_btl::testing::Quirks;
use byway_verbs::fake::{Fabric, Model};

use crate::rig::{Network, Side, config, eventually, loopback, mock, noise, open_on, verbs};

const SLOW: usize = 0;
const FAST: usize = 1;
const LARGE: usize = 8 << 20;

/// Two sides joined by two rails. The slow one is listed first, so that its place cannot explain a
/// choice.
fn pair(slow: Quirks, fast: Quirks) -> [Side; 2] {
    let slow = Quirks { network: 1, latency: 2 * fast.latency, ..slow };
    let mut network = Network::of(move |_| vec![mock::<64>(&slow), mock::<64>(&fast)]);
    network.config.credit = 32 << 20;
    network.pair()
}

/// Rails shaped 3:1, and slow enough that a busy CPU still keeps both full.
fn shaped(put: bool, get: bool) -> [Side; 2] {
    let rail = |rate| Quirks { put, get, rate: Some(rate), ..Quirks::default() };
    pair(rail(1_500_000), rail(4_500_000))
}

fn assert_fast_rail_leads(mover: &Side) {
    let [slow, fast] = [SLOW, FAST].map(|rail| mover.rail(rail).bulk_bytes);
    assert_eq!(slow + fast, LARGE as u64);
    let share = 100.0 * fast as f64 / LARGE as f64;
    println!("the fast rail carried {share:.1}%");
    assert!((65.0..=85.0).contains(&share));
}

#[test]
fn a_message_that_is_got_is_striped_by_rate() {
    let [near, far] = &shaped(true, true);
    // A heap buffer this long would be put in parts.
    let data = near.register(noise(LARGE)).unwrap();
    near.scope(|scope| scope.send(near.tag(1), &data[..]).map(|_| far.expect(1, LARGE))).unwrap();
    assert_fast_rail_leads(far);
}

#[test]
fn a_message_that_is_put_or_pipelined_is_striped_by_rate() {
    for put in [true, false] {
        let [near, far] = &shaped(put, false);
        near.carry(far, LARGE);
        assert_fast_rail_leads(near);
    }
}

#[test]
fn a_get_from_a_window_is_striped_by_rate() {
    let [near, far] = &shaped(true, true);
    let window = far.window(LARGE).unwrap();
    window.write(0, &noise(LARGE)).unwrap();
    let remote = near.attach(window.key(.., byway::Rights::all()).unwrap().as_bytes()).unwrap();
    assert!(near.start_get(&remote, 0, vec![0_u8; LARGE]).finish().1 == noise(LARGE));
    assert_fast_rail_leads(near);
}

#[test]
fn eager_traffic_takes_the_quickest_rail() {
    let [near, far] = &shaped(true, true);
    [0, 8, 4096, 20_000].into_iter().for_each(|len| near.carry(far, len));
    assert_eq!([SLOW, FAST].map(|rail| near.rail(rail).fragment_bytes), [0, 24_104]);
}

#[test]
fn order_is_kept_while_one_rail_lags() {
    let [near, far] = &shaped(false, false);
    let lengths = [200_000, 8, 20_000, 0].repeat(5);
    let post = |&len| far.start_recv(Pattern::ANY, vec![0_u8; len]);
    let receives: Vec<_> = lengths.iter().map(post).collect();
    lengths.iter().for_each(|&len| near.say(len));
    for (receive, len) in receives.into_iter().zip(lengths) {
        let (status, bytes) = receive.finish();
        assert!(status.unwrap().len == len && bytes == noise(len), "at {len} bytes");
    }
    assert!(far.protocols().reordered > 0);
}

/// Sequence numbers start just short of their wrap, so this crosses that as well as 16 bits.
#[test]
fn seventy_thousand_messages_wait_in_order_behind_a_held_rail() {
    const COUNT: u64 = 70_000;
    let [slow, fast] = [(); 2].map(|()| Quirks { put: false, get: false, ..Quirks::default() });
    let probe = slow.probe.clone();
    let [near, far] = &pair(slow, fast);

    probe.held.store(true, Relaxed);
    let mut striped = far.start_recv(far.tag(1), vec![0_u8; 128 << 10]);
    let _send = near.start_send(near.tag(1), noise(128 << 10));
    eventually(|| near.rail(SLOW).bulk_bytes > 0);
    (0..COUNT).for_each(|number| near.send(near.tag(2), &[number]).unwrap());
    eventually(|| far.protocols().reordered >= COUNT);
    assert_eq!((far.test(&mut striped), far.try_probe(Pattern::ANY)), (None, Ok(None)));

    probe.held.store(false, Relaxed);
    assert!(striped.finish().1 == noise(128 << 10));
    for number in 0..COUNT {
        assert_eq!(far.start_recv(far.tag(2), vec![COUNT]).finish().1, [number]);
    }
}

#[test]
fn a_peer_gets_only_as_many_lanes_as_one_fragment_has_room_for_the_keys_of() {
    let rail = |network| mock::<256>(&Quirks { network, ..Quirks::default() });
    let [near, far] = &Network::of(move |_| (0..8).map(rail).collect()).pair();
    assert_eq!(near.transports_to(near.peer).unwrap().len(), 7);
    near.carry(far, 1 << 20);
}

#[test]
fn each_pair_of_a_mixed_job_takes_the_best_transport_that_both_have() {
    let fabric = Fabric::new([0, 1, 2].map(Model::roce));
    let (local, remote) = (config(&[loopback(), Transport::Sm]), config(&[loopback()]));
    let with_verbs = |config, n| open_on(config, vec![verbs(&fabric, n)]);
    let mut ends = vec![with_verbs(&local, 0), with_verbs(&local, 1), with_verbs(&remote, 2)];
    ends.push(Endpoint::open(&remote).unwrap());

    Network::job_of(ends, |endpoint, group| {
        let rank = group.rank().0 as usize;
        for other in (0..4).map(|step| rank ^ step) {
            let (peer, sent) = (group.members()[other], noise(1 << 20));
            let mut received = vec![0_u8; sent.len()];
            endpoint.send_recv((peer, Tag(1)), &sent, peer, &mut received).unwrap();
            assert!(received == sent);
            let kind =
                if other == rank { "self" } else { ["", "sm", "verbs", "tcp"][rank.max(other)] };
            let names = endpoint.transports_to(peer).unwrap();
            assert!(names.len() == 1 && names[0].starts_with(kind), "{rank} to {other}: {names:?}");
        }
    });
}
