//! Servers at a `host:port`, the clients that come and go, and who can reach an endpoint.

use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::thread;

use byway::{Config, Endpoint, Error, Event, Peer, Tag, Transport};
use rustix::net::{getsockname, sockopt::socket_acceptconn};

use crate::rig::isolation::alone;
use crate::rig::{Network, assert_fails, config, heap, loopback, serve, with_secret};

on!([sm, tcp]:
    a_server_answers_a_client_that_it_never_added_and_sees_it_come_and_go,
    a_client_reaches_a_restarted_server_at_the_same_port,
    a_stalled_client_that_is_cut_off_gives_the_buffer_back,
);

/// A client's whole life: it connects, asks, is answered, and leaves.
fn visit(config: &Config, service: &str) {
    let client = Endpoint::open(config).unwrap();
    let server = client.connect(service).unwrap();
    client.send((server, Tag(1)), "ping").unwrap();
    assert_eq!(client.recv_vec(server, 4).unwrap().0, b"pong");
    client.close().unwrap();
}

/// Answers one client, and says which.
fn answer(server: &Endpoint) -> Peer {
    let (question, status) = server.recv_vec(Tag(1), 4).unwrap();
    assert_eq!(question, b"ping");
    server.send((status.source, Tag(2)), "pong").unwrap();
    status.source
}

fn a_server_answers_a_client_that_it_never_added_and_sees_it_come_and_go(network: Network) {
    let config = with_secret(network.config);
    let (server, service) = serve(&config, "127.0.0.1:0");
    let client = thread::spawn(move || visit(&config, &service));
    let guest = answer(&server);
    client.join().unwrap();
    assert_eq!(server.event(), Ok(Event::Joined(guest)));
    assert_eq!(server.event(), Ok(Event::Left(guest, Error::PeerLeft(guest))));
    assert_eq!(server.try_event(), None);
    assert_eq!(server.send((guest, Tag(2)), "gone"), Err(Error::UnknownPeer(guest)));
}

fn a_stalled_client_that_is_cut_off_gives_the_buffer_back(network: Network) {
    let config = with_secret(network.config);
    let ((server, service), client) =
        (serve(&config, "127.0.0.1:0"), Endpoint::open(&config).unwrap());
    let host = client.connect(&service).unwrap();
    let Ok(Event::Joined(guest)) = server.event() else { panic!("nobody joined") };
    let block = Arc::new(vec![7_u8; 4 << 20]);
    let send = server.start_send((guest, Tag(1)), block.clone());
    server.cut_off(guest);
    let error = send.finish().0.unwrap_err();
    assert_eq!((error.gone_peer(), Arc::strong_count(&block)), (Some(guest), 1));
    assert_fails(Err::<(), _>(error), &["lost", "cut it off"]);
    assert_eq!(server.send((guest, Tag(1)), "").unwrap_err().gone_peer(), Some(guest));
    assert_eq!(client.recv((host, Tag(2)), &mut [0_u8]).unwrap_err().gone_peer(), Some(host));
    assert_eq!(Error::TimedOut.gone_peer(), None);
}

fn a_client_reaches_a_restarted_server_at_the_same_port(network: Network) {
    // Alone and at an address of its own, so that nothing else takes or holds the port meanwhile.
    alone(|| {
        let config = with_secret(network.config);
        let host = if network.attributes.kind == "sm" { "127.0.77.1:0" } else { "127.0.77.2:0" };
        let ((server, service), client) = (serve(&config, host), Endpoint::open(&config).unwrap());
        let first = client.connect(&service).unwrap();
        server.close().unwrap();
        assert_eq!(client.recv(first, &mut [0_u8]), Err(Error::PeerLeft(first)));
        assert_fails(client.connect(&service), &[&service, "does not answer"]);

        let (server, _) = serve(&config, &service);
        let second = client.connect(&service).unwrap();
        assert_ne!(second, first);
        client.send((second, Tag(1)), "again").unwrap();
        assert_eq!(server.recv_vec(Tag(1), 8).unwrap().0, b"again");
    });
}

/// The process's open descriptors, and what each leads to.
fn descriptors() -> Vec<(RawFd, String)> {
    let describe = |entry: std::fs::DirEntry| {
        let target = std::fs::read_link(entry.path()).ok()?.display().to_string();
        Some((entry.file_name().to_str()?.parse().ok()?, target))
    };
    std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter_map(describe).collect()
}

/// Serves `count` clients, several at a time and with each of `configs`, until all have left.
fn serve_crowd(server: &Endpoint, service: &str, configs: &[Config], count: usize) {
    const AT_ONCE: usize = 20;
    let mut events = 0;
    thread::scope(|scope| {
        for config in configs.iter().cycle().take(AT_ONCE) {
            scope.spawn(move || (0..count / AT_ONCE).for_each(|_| visit(config, service)));
        }
        for _ in 0..count {
            answer(server);
            events += std::iter::from_fn(|| server.try_event()).count();
        }
    });
    (events..2 * count).for_each(|_| assert!(matches!(server.event(), Ok(Event::Left(..)))));
}

#[test]
fn ten_thousand_clients_leave_memory_and_descriptors_flat() {
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd").count();
    alone(|| {
        let configs = [Transport::Sm, loopback()].map(|only| with_secret(config(&[only])));
        let both = with_secret(config(&[Transport::Sm, loopback()]));
        let (server, service) = serve(&both, "127.0.0.1:0");
        serve_crowd(&server, &service, &configs, 200);

        let before = (descriptors().len(), mappings());
        let growth = heap::growth(|| serve_crowd(&server, &service, &configs, 10_000));
        println!("{growth:?}");
        assert!(growth.blocks < 100 && growth.bytes < 32 * 10_000);
        assert_eq!((descriptors().len(), mappings()), before);
    });
}

/// The IP addresses at which the process listens.
fn listeners() -> Vec<SocketAddr> {
    let place = |(fd, _)| {
        // SAFETY: the caller's endpoints are idle, so no socket is closed meanwhile.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        socket_acceptconn(socket).unwrap().then(|| getsockname(socket).unwrap().try_into().ok())?
    };
    let sockets = descriptors().into_iter().filter(|(_, target)| target.starts_with("socket:"));
    sockets.filter_map(place).collect()
}

#[test]
fn an_endpoint_that_listens_on_its_host_opens_no_outside_port() {
    alone(|| {
        let mut network = Network::tcp();
        network.config.transports = vec![Transport::Tcp(None)];
        let unused = network.open(2);
        assert_eq!((listeners(), unused.address().candidates().count()), (vec![], 0));

        let [near, far] = &network.pair();
        near.carry(far, 8);
        let (_server, service) = serve(&network.config, "127.0.0.1:0");
        let found = listeners();
        assert!(found.contains(&service.parse().unwrap()), "the search misses listeners");
        assert!(found.iter().all(|place| place.ip().is_loopback()), "{found:?}");
    });
}
