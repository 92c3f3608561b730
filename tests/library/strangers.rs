//! What those without the secret get from an endpoint: nothing, and no harm is done to it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use byway::{Endpoint, Event, Secret, Tag};

use crate::rig::isolation::alone;
use crate::rig::{Network, assert_fails, noise, serve, with_secret};

on!([sm, tcp]: junk_and_silent_clients_are_sent_away_while_a_real_one_is_served);

fn junk_and_silent_clients_are_sent_away_while_a_real_one_is_served(network: Network) {
    let mut config = with_secret(network.config);
    config.connect_timeout = Duration::from_secs(3);
    let (server, service) = serve(&config, "127.0.0.1:0");
    let preamble = [&b"BYWAY\0"[..], &server.address().to_bytes()[..1]].concat();
    let words = [
        Vec::new(),
        b"GET / HTTP/1.1\r\n\r\n".into(),
        noise(3000),
        b"BYWAY\0\xff".into(),
        preamble[..4].into(),
        [&preamble[..], &[0xff, 0xff, 0]].concat(),
        [&preamble[..], &[1, 0, 9, 0]].concat(),
        [&preamble[..], &[200, 0, 0], &noise(200)].concat(),
    ];
    let strangers = words.map(|bytes| {
        let mut stranger = TcpStream::connect(&service).unwrap();
        stranger.write_all(&bytes).unwrap();
        stranger
    });
    drop(TcpStream::connect(&service).unwrap());

    let client = Endpoint::open(&config).unwrap();
    let peer = client.connect(&service).unwrap();
    for mut stranger in strangers {
        let mut heard = Vec::new();
        // It ends with the end of the stream or a reset, and the watchdog bounds the wait.
        let _ = stranger.read_to_end(&mut heard);
        assert!(heard.len() < 64, "a stranger got more than a greeting and a refusal");
    }
    client.send((peer, Tag(1)), "still here").unwrap();
    let (bytes, status) = server.recv_vec(Tag(1), 16).unwrap();
    assert_eq!(bytes, b"still here");
    assert_eq!(
        (server.try_event(), server.try_event()),
        (Some(Event::Joined(status.source)), None)
    );
}

#[test]
fn only_the_right_secret_gets_shared_memory() {
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd").count();
    alone(|| {
        let network = Network::sm();
        let (near, far) = (network.open(0), network.open(1));
        let before = mappings();
        let peer = near.add_peer(&far.address().with_secret(Secret::from_phrase(b"a guess")));
        assert_fails(near.send((peer, Tag(1)), "let me in"), &["secret is wrong"]);
        assert_eq!((mappings(), far.try_event()), (before, None));

        near.send((near.add_peer(&far.address()), Tag(1)), "please").unwrap();
        assert!(mappings() > before, "the count misses shared memory");
    });
}
