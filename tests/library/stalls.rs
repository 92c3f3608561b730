//! What one slow, silent or departed peer may cost everyone else.

use std::sync::atomic::Ordering;
use std::time::Duration;

use byway::{
    Endpoint, Envelope, Error, Event, Group, Handlers, Pattern, Rank, Rights, Tag, Transport,
};
use byway_btl::testing::{Mock, Quirks};

use crate::rig::{MOMENT, assert_fails, config, noise, open_on};

fn on_mock(quirks: Quirks, close_timeout: Duration) -> Endpoint {
    let mut config = config(&[]);
    config.close_timeout = close_timeout;
    open_on(&config, vec![Box::new(Mock::<8>::new(quirks))])
}

fn on_sm() -> Endpoint {
    Endpoint::open(&config(&[Transport::Sm])).unwrap()
}

#[test]
fn a_client_that_stalls_in_a_long_call_holds_up_only_its_own_later_calls() {
    let quirks = || Quirks { put: false, get: false, ..Quirks::default() };
    let (stalling, patience) = (quirks(), Duration::from_secs(60));
    let probe = stalling.probe.clone();
    let [server, slow, quick] = [quirks(), stalling, quirks()].map(|it| on_mock(it, patience));
    let to_server = [&slow, &quick].map(|client| (client.add_peer(&server.address()), Tag(1)));
    let mut lengths = Vec::new();
    let mut handlers = Handlers::new(1 << 20);
    handlers.on(Tag(1), |_, _, bytes| {
        lengths.push(bytes.len());
        Ok(())
    });

    let slow = slow.share();
    std::thread::scope(|threads| {
        threads.spawn(|| slow.send_active(to_server[0], &noise(1 << 20)).unwrap());
        crate::rig::eventually(|| slow.counters().protocols.rendezvous == 1);
        slow.send_active(to_server[0], "after").unwrap();
        slow.send(to_server[0], "all announced").unwrap();
        server.recv_vec(Tag(1), 64).unwrap();
        probe.held.store(true, Ordering::SeqCst);
        quick.send_active(to_server[1], "hi").unwrap();
        server.serve(&mut handlers).unwrap();
        assert_eq!(server.try_serve(&mut handlers), Ok(None));
        probe.held.store(false, Ordering::SeqCst);
        (0..2).for_each(|_| _ = server.serve(&mut handlers).unwrap());
    });
    drop(handlers);
    assert_eq!(lengths, [2, 1 << 20, 5]);
}

#[test]
fn a_dead_clients_unsent_message_fails_nobody_elses_receive() {
    let server = on_sm();
    let mut quick_to_close = config(&[Transport::Sm]);
    quick_to_close.close_timeout = MOMENT;
    let client = Endpoint::open(&quick_to_close).unwrap();
    drop(client.start_send((client.add_peer(&server.address()), Tag(1)), noise(1 << 20)));
    server.probe(Tag(1)).unwrap();
    assert_eq!(client.close(), Err(Error::TimedOut));
    while !matches!(server.event().unwrap(), Event::Left(..)) {}
    assert_eq!(server.try_probe(Pattern::ANY), Ok(None));
}

#[test]
fn a_group_whose_collective_timed_out_refuses_the_next() {
    let (near, far) = (on_sm(), on_sm());
    let members = [&near, &far].map(|it| near.add_peer(&it.address())).into();
    let group = Group::new(1, members, Rank(0)).unwrap();
    assert_eq!(near.within(MOMENT).barrier(&group), Err(Error::TimedOut));
    assert_fails(near.barrier(&group), &["out of step"]);
}

#[test]
fn an_exchange_whose_send_fails_still_tells_what_it_received() {
    let (near, far) = (on_sm(), on_sm());
    let peer = near.add_peer(&far.address());
    far.send((far.add_peer(&near.address()), Tag(1)), "kept").unwrap();
    near.probe(peer).unwrap();
    let (never_taken, mut heard) = (Envelope::new(peer, Tag(2)).synchronous(), [0_u8; 4]);
    let outcome = near.within(MOMENT).send_recv(never_taken, "x", peer, &mut heard);
    let Err(Error::OnlyReceived { status, cause }) = outcome else { panic!("{outcome:?}") };
    assert_eq!((status.len, &heard, &*cause), (4, b"kept", &Error::TimedOut));
}

#[test]
fn news_that_one_thread_has_taken_is_still_news_to_another() {
    let (shared, other) = (on_sm().share(), on_sm());
    other.send((other.add_peer(&shared.address()), Tag(1)), "news").unwrap();
    shared.probe(Tag(1)).unwrap();
    while shared.within(MOMENT).idle().is_ok() {}
    std::thread::scope(|threads| _ = threads.spawn(|| shared.idle().unwrap()));
}

#[test]
fn a_window_gives_no_slice_once_a_peer_that_maps_it_has_been_cut_off() {
    for is_cut_off in [false, true] {
        let mut config = config(&[Transport::Sm]);
        config.close_timeout = if is_cut_off { MOMENT } else { config.close_timeout };
        let (owner, origin) = (Endpoint::open(&config).unwrap(), on_sm());
        let (peer, mut window) = (owner.add_peer(&origin.address()), owner.window(8).unwrap());
        origin.add_peer(&owner.address());
        let _remote = origin.attach(window.key(.., Rights::WRITE).unwrap().as_bytes()).unwrap();
        if is_cut_off {
            drop(owner.start_send((peer, Tag(1)), noise(1 << 20)));
        }
        assert_eq!(owner.remove_peer(peer).is_err(), is_cut_off);
        owner.revoke_all(&window).unwrap();
        assert_eq!(window.slice::<u8>(..).is_err(), is_cut_off);
    }
}
