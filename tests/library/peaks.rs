//! What clients can make a server keep is bounded, and memory comes back after a peak.

use std::sync::Arc;

use byway::{Endpoint, Envelope, Error, Event, Handlers, Pattern, Peer, Tag};

use crate::rig::isolation::alone;
use crate::rig::{MOMENT, Network, eventually, heap, noise};

on!([sm, tcp, udp]:
    departed_clients_cost_live_ones_nothing_and_the_oldest_give_way_past_the_limit,
    cutting_off_departed_clients_gives_their_memory_back,
    a_client_that_reads_no_answer_is_slowed_and_loses_nothing,
    peers_that_both_drop_their_sends_do_not_hold_each_other_up,
);

/// Has a new client send `count` messages that nobody waits for, and leave. Gives its name.
fn litter(network: &Network, server: &Endpoint, count: usize) -> Peer {
    let client = network.open(1);
    let (to, data) = ((client.add_peer(&server.address()), Tag(1)), noise(4000));
    (0..count).for_each(|_| client.send(to, &data).unwrap());
    assert_eq!(client.counters().protocols.short_of_credit, 0);
    client.close().unwrap();
    let left = std::iter::repeat_with(|| server.event().unwrap()).find_map(|event| match event {
        Event::Left(client, _) => Some(client),
        _ => None,
    });
    left.unwrap()
}

fn departed_clients_cost_live_ones_nothing_and_the_oldest_give_way_past_the_limit(
    mut network: Network,
) {
    network.config.departed_limit = 4 << 20;
    let server = network.open(0);
    let clients = [(); 4].map(|()| litter(&network, &server, 240));
    assert_eq!(server.try_event(), None);
    let last = litter(&network, &server, 240);
    let events = Vec::from_iter(std::iter::from_fn(|| server.try_event()));
    assert_eq!(events, [Event::Discarded(clients[0]), Event::Discarded(clients[1])]);
    for client in [clients[2], clients[3], last] {
        (0..240).for_each(|_| {
            assert_eq!(server.recv_vec(Pattern::ANY, 4000).unwrap().1.source, client)
        });
    }
    assert_eq!(server.try_probe(Pattern::ANY), Ok(None));
}

fn cutting_off_departed_clients_gives_their_memory_back(network: Network) {
    alone(|| {
        let server = network.open(0);
        let (kept, before) = (litter(&network, &server, 1), heap::resident());
        let clients = [(); 12].map(|()| litter(&network, &server, 1800));
        assert!(heap::resident() > before + (80 << 20));
        clients.into_iter().for_each(|client| server.cut_off(client));
        eventually(|| heap::resident() < before + (30 << 20));
        assert_eq!(server.recv_vec(Pattern::ANY, 4000).unwrap().1.source, kept);
        assert_eq!(server.try_probe(Pattern::ANY), Ok(None));
    });
}

fn a_client_that_reads_no_answer_is_slowed_and_loses_nothing(network: Network) {
    const CALLS: usize = 300;
    for is_active in [false, true] {
        let [server, deaf, other] = [0, 1, 2].map(|n| network.open(n));
        let answer: Arc<[u8]> = noise(1 << 20).into();
        let reply = |client| drop(server.start_send((client, Tag(2)), answer.clone()));
        let mut handlers = Handlers::new(0);
        handlers.on(Tag(1), |_, call, _| {
            reply(call.source);
            Ok(())
        });
        let mut serve = || match is_active {
            true => server.try_serve(&mut handlers).unwrap().is_some(),
            false => {
                server.try_claim(Tag(1)).unwrap().map(|it| reply(it.status().source)).is_some()
            }
        };
        let call = |client: &Endpoint| {
            let to = Envelope::new(client.add_peer(&server.address()), Tag(1)).confirmed();
            if is_active { client.send_active(to, "") } else { client.send(to, "") }.unwrap();
        };
        (0..CALLS).for_each(|_| call(&deaf));
        assert_eq!((0..).take_while(|_| serve()).count(), 64);
        call(&other);
        assert!(serve() && other.recv_vec(Tag(2), 1 << 20).is_ok());

        for _ in 0..CALLS {
            eventually(|| {
                while serve() {}
                deaf.try_probe(Tag(2)).unwrap().is_some()
            });
            assert!(Arc::strong_count(&answer) <= 2 + 65);
            assert_eq!(deaf.recv_vec(Tag(2), 1 << 20).unwrap().0.len(), 1 << 20);
        }
    }
}

fn peers_that_both_drop_their_sends_do_not_hold_each_other_up(network: Network) {
    let [near, far] = [0, 1].map(|n| network.open(n));
    let to_far = near.add_peer(&far.address());
    near.transports_to(to_far).unwrap();
    let Ok(Event::Joined(guest)) = far.event() else { panic!("nobody joined") };
    let block: Arc<[u8]> = noise(1 << 20).into();
    std::thread::scope(|threads| {
        for (endpoint, peer, block) in [(near, to_far, block.clone()), (far, guest, block)] {
            threads.spawn(move || {
                (0..100).for_each(|_| drop(endpoint.start_send((peer, Tag(1)), block.clone())));
                (0..100).for_each(|_| _ = endpoint.recv_vec(peer, block.len()).unwrap());
                endpoint.close().unwrap();
            });
        }
    });
}

#[test]
fn past_a_gibibyte_of_dropped_sends_the_next_is_refused_and_closing_says_so() {
    let [near, far] = [0, 1].map(|n| Network::sm().open(n));
    let (peer, block) = (near.add_peer(&far.address()), Arc::new(vec![0_u8; 64 << 20]));
    (0..16).for_each(|_| drop(near.start_send((peer, Tag(1)), block.clone())));
    assert_eq!(near.within(MOMENT).send((peer, Tag(1)), &block[..]), Err(Error::Backlog(peer)));
    drop(near.start_send((peer, Tag(1)), block));
    (0..16).for_each(|_| drop(far.claim(Tag(1)).unwrap()));
    assert_eq!(near.close(), Err(Error::Backlog(peer)));
}

#[test]
fn memory_comes_back_after_a_peak_of_receives_while_one_is_still_posted() {
    alone(|| {
        let [near, far] = &Network::sm().pair();
        let before = heap::resident();
        let receives = Vec::from_iter((0..300_000).map(|n| far.start_recv(Tag(n), vec![0_u8])));
        let peak = heap::resident() - before;
        assert!(peak > 80 << 20);
        drop(receives);
        eventually(|| {
            near.carry(far, 8);
            let _posted = far.start_recv(Tag(1), vec![0_u8]);
            std::thread::sleep(MOMENT);
            // glibc keeps some megabytes at the top of a thread's arena.
            heap::resident() < before + peak / 5
        });
    });
}

#[test]
fn a_logger_that_panics_as_a_send_is_dropped_cannot_free_its_buffer() {
    crate::rig::isolation::alone_until_aborted(|| {
        let [near, _far] = &Network::sm().pair();
        let send = near.start_send(near.tag(1), vec![0_u8; 65 << 20]);
        let logger = tracing_subscriber::fmt().with_writer(|| -> std::io::Sink { panic!() });
        tracing::subscriber::with_default(logger.finish(), || drop(send));
    });
}
