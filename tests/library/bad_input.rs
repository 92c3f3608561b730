//! Names, addresses, secrets and limits that are wrong: each gets a clear error and does no harm.

use std::io::{Read, Write};
use std::net::TcpListener;

use byway::{Address, AddressError, Endpoint, Error, Group, Rank, Secret, Tag, Transport};
use byway_btl::control::PROTOCOL_VERSION;
use byway_btl::testing::Quirks;
use byway_verbs::fake::Model;

use crate::rig::{Network, Side, assert_fails, config, serve, with_secret};

#[test]
fn an_unknown_rank_is_refused_with_the_size_of_the_group() {
    Network::sm().job(2, |endpoint, group| {
        let refusal = Error::UnknownRank { rank: 2, size: 2 };
        assert_eq!(group.peer(Rank(2)).unwrap_err(), refusal);
        assert_eq!(Group::new(1, group.members().into(), Rank(2)).unwrap_err(), refusal);
        assert_eq!(endpoint.broadcast(group, Rank(2), &mut [0_u8]), Err(refusal));
    });
}

#[test]
fn a_removed_peer_stays_unknown_when_another_takes_its_place() {
    let network = Network::sm();
    let ([near, _far], next) = (network.pair(), network.open(2));
    near.remove_peer(near.peer).unwrap();
    let successor = near.add_peer(&next.address());

    let refusal = Err(Error::UnknownPeer(near.peer));
    assert_eq!(near.send(near.tag(1), "lost"), refusal);
    assert_eq!(near.recv(near.tag(1), &mut [0_u8]).map(drop), refusal);
    assert_eq!(near.flush(near.peer), refusal);
    assert_eq!(near.remove_peer(near.peer), refusal);
    near.send((successor, Tag(1)), "found").unwrap();
    assert_eq!(next.recv_vec(Tag(1), 8).unwrap().0, b"found");
}

#[test]
fn an_unknown_interface_or_device_is_named() {
    let open = |transport| Endpoint::open(&config(&[transport]));
    assert_fails(open(Transport::Tcp(Some("nowhere0".into()))), &["tcp:nowhere0", "usable", "lo"]);
    assert_fails(open(Transport::Verbs(Some("nowhere0".into()))), &["verbs:nowhere0"]);
}

#[test]
fn bytes_that_are_no_address_are_refused() {
    let good = Network::sm().open(0).address().to_bytes();
    assert_eq!(Address::from_bytes(&good[..63]), Err(AddressError::Length(63)));
    assert_eq!(Address::from_bytes(&[0xff; 64]), Err(AddressError::Version(0xff)));
    assert_eq!(
        Address::from_bytes(&[&good[..1], &[0xff; 63]].concat()),
        Err(AddressError::Damaged)
    );
}

#[test]
fn the_address_of_a_closed_endpoint_is_unreachable() {
    let network = Network::sm();
    let closed = network.open(1).address();
    let side = Side::facing(network.open(0), &closed);
    assert_fails(side.send(side.tag(1), "anyone?"), &["cannot connect", "does not answer"]);
}

#[test]
fn endpoints_with_no_transport_in_common_are_told_what_each_lacks() {
    let far = Network::tcp().open(1);
    let near = Side::facing(Network::sm().open(0), &far.address());
    assert_fails(near.send(near.tag(1), "hello"), &["no transport", "sm: the peer does not have"]);
}

#[test]
fn a_wrong_secret_is_refused_and_the_right_one_then_works() {
    let network = Network::sm();
    let far = network.open(1);
    let near = Side::facing(network.open(0), &far.address().with_secret(Secret::from_phrase(b"?")));
    assert_fails(near.send(near.tag(1), "let me in"), &["secret is wrong"]);
    assert_eq!(far.try_event(), None);

    near.send((near.add_peer(&far.address()), Tag(1)), "please").unwrap();
    assert_eq!(far.recv_vec(Tag(1), 16).unwrap().0, b"please");
}

#[test]
fn a_service_refuses_a_client_with_another_secret() {
    let network = Network::tcp();
    let (server, service) = serve(&with_secret(network.config.clone()), "127.0.0.1:0");
    assert_fails(network.open(0).connect(&service), &[&service, "secret is wrong"]);
    assert_eq!(server.try_event(), None);
}

#[test]
fn a_service_name_with_no_port_is_explained() {
    assert_fails(Network::tcp().open(0).connect("127.0.0.1"), &["host:port"]);
}

/// Connects to a listener of the test's own, which says `greeting`.
fn assert_greeting_fails(greeting: &[u8], phrases: &[&str]) {
    let (client, listener) = (Network::tcp().open(0), TcpListener::bind("127.0.0.1:0").unwrap());
    let service = listener.local_addr().unwrap().to_string();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut caller, _) = listener.accept().unwrap();
            caller.write_all(greeting).unwrap();
            // Stays on the line until the client hangs up, however it does.
            let _ = caller.read(&mut [0]);
        });
        assert_fails(client.connect(&service), phrases);
    });
}

#[test]
fn a_peer_of_another_protocol_version_is_refused_with_both_versions() {
    let ours = format!("this is version {PROTOCOL_VERSION}");
    assert_greeting_fails(b"BYWAY\0\x63", &["protocol version 99", &ours, "same release"]);
}

#[test]
fn a_listener_that_is_not_byway_is_recognised() {
    assert_greeting_fails(b"HTTP/1.1 400 Bad Request\r\n", &["not Byway"]);
}

#[test]
fn under_a_low_memlock_limit_a_key_names_the_remedy_and_messages_still_go() {
    let network = Network::fabric(|n| Model { memlock: Some(8 << 20), ..Model::roce(n) });
    let [near, far] = &network.pair();
    assert_fails(far.window(16 << 20).unwrap().key(.., byway::Rights::READ), &["ulimit -l"]);
    near.carry(far, 16 << 20);
}

#[test]
fn a_message_is_copied_if_either_end_cannot_register_it() {
    for unable in [0, 1] {
        let quirks = move |n| Quirks { can_register: n != unable, ..Quirks::default() };
        let network = Network::of(move |n| vec![crate::rig::mock::<8>(&quirks(n))]);
        let [near, far] = &network.pair();
        near.carry(far, network.long());
        assert_eq!(near.protocols().pipelined, 1);
    }
}

#[test]
fn ending_a_peer_that_is_gone_leaves_alone_the_one_that_has_its_place() {
    let network = Network::sm();
    let [near, far] = [0, 1].map(|n| network.open(n));
    let stale = near.add_peer(&network.open(2).address());
    near.cut_off(stale);
    let [to_far, foreign] = [(&near, &far), (&far, &near)].map(|(a, b)| a.add_peer(&b.address()));
    near.transports_to(to_far).unwrap();
    for peer in [stale, foreign] {
        near.cut_off(peer);
        assert_eq!(near.remove_peer(peer), Err(Error::UnknownPeer(peer)));
    }
    assert!(matches!(near.event(), Ok(byway::Event::Joined(_))));
    assert_eq!(near.within(crate::rig::MOMENT).event(), Err(Error::TimedOut));
    near.send(byway::Envelope::new(to_far, Tag(1)).confirmed(), "still here").unwrap();
}
