//! `Ok` is a promise: what was sent arrives, or a flush or the closing says that it may not have.

use std::time::Duration;

use byway::{Endpoint, Error, Event, LockKind, Op, Peer, Rights, Tag};

use crate::rig::isolation::apart_until_exit;
use crate::rig::{MOMENT, Network, Side, Victim, assert_fails, eventually, noise};

on!([sm, tcp, udp]:
    closing_names_a_peer_that_dies_with_a_dropped_send_undelivered,
    removing_names_a_peer_that_dies_with_a_completed_send_unacknowledged,
    closing_names_a_peer_that_died_unnoticed_and_not_one_whose_death_was_told,
    a_flush_fails_for_a_dead_owner_even_if_it_is_added_again,
    completed_sends_survive_an_exit_with_the_endpoint_open,
);
on!([tcp, udp]: a_flush_fails_once_for_what_an_earlier_connection_lost);
between_endpoints!(
    closing_names_a_peer_that_left_without_taking_a_long_message,
    messages_that_cross_two_goodbyes_all_arrive,
    a_lock_that_was_lost_with_its_connection_fails_to_unlock,
);

/// An endpoint that is connected to the victim, which is then stopped.
fn facing_stopped(network: &Network, victim: &Victim) -> (Endpoint, Peer) {
    let endpoint = network.open(0);
    let peer = endpoint.add_peer(&victim.address);
    endpoint.send(byway::Envelope::new(peer, Tag(1)).confirmed(), "").unwrap();
    victim.stop();
    (endpoint, peer)
}

fn kill_during<T: Send>(victim: &Victim, call: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|threads| {
        let caller = threads.spawn(call);
        std::thread::sleep(5 * MOMENT);
        victim.kill();
        caller.join().unwrap()
    })
}

fn closing_names_a_peer_that_dies_with_a_dropped_send_undelivered(network: Network) {
    Victim::with(&network.config, |victim| {
        let (endpoint, peer) = facing_stopped(&network, victim);
        drop(endpoint.start_send((peer, Tag(1)), noise(network.long())));
        assert_fails(kill_during(victim, || endpoint.close()), &[&format!("lost {peer}")]);
    });
}

fn removing_names_a_peer_that_dies_with_a_completed_send_unacknowledged(network: Network) {
    Victim::with(&network.config, |victim| {
        let (endpoint, peer) = facing_stopped(&network, victim);
        endpoint.send((peer, Tag(1)), "short").unwrap();
        let (removed, endpoint) =
            kill_during(victim, move || (endpoint.remove_peer(peer), endpoint));
        assert_fails(removed, &[&format!("lost {peer}")]);
        assert_eq!(endpoint.close(), Ok(()));
    });
}

fn closing_names_a_peer_that_died_unnoticed_and_not_one_whose_death_was_told(network: Network) {
    Victim::with(&network.config, |victim| {
        let [unaware, aware, idle] = [0, 1, 2].map(|n| network.open(n));
        let peers = [&unaware, &aware, &idle].map(|it| it.add_peer(&victim.address));
        for (endpoint, peer) in [&unaware, &aware, &idle].into_iter().zip(peers) {
            endpoint.send(byway::Envelope::new(peer, Tag(1)).confirmed(), "").unwrap();
        }
        victim.stop();
        for (endpoint, peer) in [&unaware, &aware].into_iter().zip(peers) {
            drop(endpoint.start_send((peer, Tag(1)), noise(network.long())));
        }
        victim.kill();
        while !matches!(aware.event().unwrap(), Event::Left(..)) {}
        std::thread::sleep(5 * MOMENT);
        assert_eq!(unaware.close().unwrap_err().gone_peer(), Some(peers[0]));
        assert_eq!([aware.close(), idle.close()], [Ok(()), Ok(())]);
    });
}

fn closing_names_a_peer_that_left_without_taking_a_long_message(network: Network) {
    let [near, far] = [0, 1].map(|n| network.open(n));
    let peer = near.add_peer(&far.address());
    drop(near.start_send((peer, Tag(1)), noise(network.long())));
    far.probe(Tag(1)).unwrap();
    far.close().unwrap();
    assert_eq!(near.close(), Err(Error::PeerLeft(peer)));
}

fn messages_that_cross_two_goodbyes_all_arrive(network: Network) {
    let both_have_sent = std::sync::Barrier::new(2);
    network.duet(|side, _| {
        side.transports_to(side.peer).unwrap();
        (0..100).for_each(|_| side.say(1000));
        both_have_sent.wait();
        side.remove_peer(side.peer).unwrap();
        (0..100).for_each(|_| side.hear(1000));
    });
}

fn a_flush_fails_for_a_dead_owner_even_if_it_is_added_again(network: Network) {
    Victim::with(&network.config, |victim| {
        let origin = network.open(0);
        let owner = origin.add_peer(&victim.address);
        let remote = origin.attach(&victim.key).unwrap();
        victim.stop();
        origin.accumulate(&remote, 0, Op::Sum, &[7_u64]).unwrap();
        victim.kill();
        while !matches!(origin.event().unwrap(), Event::Left(..)) {}
        assert_eq!(origin.add_peer(&victim.address), owner);
        assert_fails(origin.flush(owner), &[&format!("lost {owner}")]);
        assert_fails(origin.flush_all(), &[&format!("lost {owner}")]);
    });
}

/// Has `far` cut `near` off, and call it again.
fn reconnect(near: &Side, far: &Side) {
    far.cut_off(far.peer);
    while !matches!(near.event().unwrap(), Event::Left(..)) {}
    far.send((far.add_peer(&near.address()), Tag(1)), "").unwrap();
    near.recv(Tag(1), &mut [0_u8; 0]).unwrap();
}

fn a_flush_fails_once_for_what_an_earlier_connection_lost(network: Network) {
    let [near, far] = &network.pair();
    let window = far.window(8).unwrap();
    let key = window.key(.., Rights::all()).unwrap();
    let old = near.attach(key.as_bytes()).unwrap();
    // Only a flush confirms an accumulate, whereas a put by RDMA may confirm itself.
    near.accumulate(&old, 0, Op::Sum, &[7_u64]).unwrap();
    reconnect(near, far);
    // Letting go of an attachment flushes too, and must not take the news.
    drop(near.attach(key.as_bytes()).unwrap());
    near.send(byway::Envelope::from(near.tag(1)).confirmed(), "").unwrap();
    assert_fails(near.flush(near.peer), &["lost peer"]);
    near.put(&near.attach(key.as_bytes()).unwrap(), 0, &[8_u64]).unwrap();
    assert_eq!(near.flush(near.peer), Ok(()));
}

fn a_lock_that_was_lost_with_its_connection_fails_to_unlock(network: Network) {
    let [near, far] = &network.pair();
    let window = far.window(8).unwrap();
    let remote = near.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
    let lock = near.lock(&remote, LockKind::Exclusive).unwrap();
    reconnect(near, far);
    assert_fails(lock.unlock(), &["lost peer"]);
}

fn completed_sends_survive_an_exit_with_the_endpoint_open(network: Network) {
    const COUNT: usize = 3000;
    let receiver = |side: &Side| {
        // Unread bytes make the sender's kernel reset its socket, and discard what is queued.
        eventually(|| side.try_probe(side.tag(1)).unwrap().is_some());
        (0..100).for_each(|_| _ = side.within(Duration::from_secs(1)).send(side.tag(2), "unread"));
        (0..COUNT).for_each(|_| side.expect(1, 1000));
        assert_fails(side.recv(side.tag(1), &mut [0_u8]), &[&side.peer.to_string()]);
    };
    apart_until_exit(network.config.clone(), receiver, |side| {
        let mut sends =
            Vec::from_iter((0..COUNT - 1).map(|_| side.start_send(side.tag(1), noise(1000))));
        side.wait_all(&mut sends).unwrap();
        drop(side.start_send(side.tag(1), noise(1000)));
        std::process::exit(0);
    });
}
