//! How the `tcp` BTL treats strangers, bad cards and bad frames at its own loopback listener.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use byway_btl::tcp::{Address, Tcp, interfaces};
use byway_btl::testing::{Bench, End, Record};
use byway_btl::*;

const PATH: Path = Path::Unix { pid: None };
const PATIENCE: Duration = Duration::from_secs(30);

/// A card's contents: the link and secret of its ticket, then addresses and ports.
type Contents = ((u32, u128), Vec<Address>, Vec<u16>);

fn offer(mut btl: Tcp, role: Role) -> (End<Tcp>, Contents) {
    let (link, card) = btl.offer(Contact::new(PeerIndex(7), role, PATH)).unwrap();
    (End { btl, link, record: Record::default() }, postcard::from_bytes(&card.bytes).unwrap())
}

fn connect(end: &mut End<Tcp>, contents: &Contents) -> Result<Linked, Error> {
    let bytes = postcard::to_stdvec(contents).unwrap();
    end.btl.connect(end.link, Card { bytes, descriptors: Vec::new() })
}

/// An initiator and an acceptor that have exchanged cards, which `tamper` saw in that order.
fn introduce(tamper: impl FnOnce(&mut Contents, &mut Contents)) -> [End<Tcp>; 2] {
    let (mut near, mut card) = offer(Tcp::open(None).unwrap(), Role::Initiator);
    let (mut far, mut answer) = offer(Tcp::open(None).unwrap(), Role::Acceptor);
    tamper(&mut card, &mut answer);
    assert_eq!(connect(&mut far, &card).unwrap(), Linked::Up);
    assert_eq!(connect(&mut near, &answer).unwrap(), Linked::Probing);
    [near, far]
}

fn poll_until(ends: &mut [End<Tcp>], mut done: impl FnMut(&[End<Tcp>]) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !done(ends) {
        assert!(Instant::now() < deadline, "the BTL made no progress");
        ends.iter_mut().for_each(End::poll);
    }
}

fn call((_, _, ports): &Contents) -> TcpStream {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, ports[0])).unwrap();
    stream.set_nonblocking(true).and(stream.set_nodelay(true)).unwrap();
    stream
}

fn is_hung_up(mut stream: &TcpStream) -> bool {
    stream.read(&mut [0]).map_or_else(|error| error.kind() != ErrorKind::WouldBlock, |len| len == 0)
}

/// An acceptor, and a plain socket that has presented its ticket.
fn bare_peer() -> ([End<Tcp>; 1], TcpStream) {
    let (mut far, answer) = offer(Tcp::open(None).unwrap(), Role::Acceptor);
    connect(&mut far, &((0, 0), vec![], vec![])).unwrap();
    let (mut peer, (link, secret)) = (call(&answer), answer.0);
    peer.write_all(&[&link.to_le_bytes()[..], &secret.to_le_bytes()].concat()).unwrap();
    ([far], peer)
}

fn prefix(header: u32, payload: u32) -> Vec<u8> {
    [header.to_le_bytes(), payload.to_le_bytes()].concat()
}

#[test]
fn junk_and_silent_callers_are_capped_timed_out_and_harmless() {
    let (mut junk, mut silent) = (Vec::new(), Vec::new());
    let mut ends = introduce(|_, answer| {
        junk.extend((0..20).map(|_| call(answer)));
        silent.extend((0..100).map(|_| call(answer)));
    });
    junk.iter_mut().zip(0..).for_each(|(caller, n)| caller.write_all(&[n; 100]).unwrap());
    silent[99].write_all(b"half").unwrap();
    let waiting = || silent.iter().filter(|caller| !is_hung_up(caller)).count();
    poll_until(&mut ends, |ends| {
        !ends[0].record.up.is_empty() && junk.iter().all(is_hung_up) && waiting() <= 40
    });
    let far = &mut ends[1];
    let Armed::Until(Some(deadline)) = far.btl.arm() else { panic!("callers have a deadline") };
    far.btl.poll(deadline + Duration::from_secs(5), &mut far.record);
    assert_eq!(far.btl.arm(), Armed::Until(None));
    assert!(matches!(far.btl.sendi(far.link, b"hi", &mut "".into(), Urgency::Now), Sendi::Sent));
    poll_until(&mut ends, |ends| waiting() == 0 && ends[0].record.fragments.len() == 1);
}

#[test]
fn a_caller_cannot_keep_an_unused_rail_awake() {
    let (mut far, answer) = offer(Tcp::open(None).unwrap(), Role::Acceptor);
    far.btl.disconnect(far.link);
    let _caller = call(&answer);
    assert_eq!(sleep_on([far.btl.signal().unwrap()], Some(Instant::now() + PATIENCE)), [true]);
    assert_eq!(far.btl.arm(), Armed::Until(None));
    assert_eq!(sleep_on([far.btl.signal().unwrap()], Some(Instant::now())), [false]);
}

#[test]
fn a_wrong_token_either_way_fails_the_probe() {
    for mut ends in [introduce(|_, answer| answer.0.1 ^= 1), introduce(|card, _| card.0.1 ^= 1)] {
        poll_until(&mut ends, |ends| !ends[0].record.down.is_empty());
        let Record { up, down, .. } = &ends[0].record;
        assert!(up.is_empty() && !down[0].1.to_string().contains("no answer"), "{down:?}");
    }
}

#[test]
fn a_probe_that_gets_no_answer_fails_at_its_deadline() {
    let [mut near, _never_polled] = introduce(|_, _| ());
    near.poll();
    let Armed::Until(Some(deadline)) = near.btl.arm() else { panic!("a probe has a deadline") };
    assert!(near.record.down.is_empty() && deadline <= Instant::now() + Duration::from_secs(5));
    near.btl.poll(deadline, &mut near.record);
    assert!(matches!(near.record.down[..], [(_, Error::Unreachable(_))]));
}

#[test]
fn a_frame_outside_the_limits_ends_the_link_after_the_frames_before_it() {
    let largest = Tcp::open(None).unwrap().attributes().max_fragment as u32;
    for (header, payload) in [(1, largest + 1), (1, u32::MAX), (0, 0), (MAX_HEADER as u32 + 1, 0)] {
        let (mut far, mut peer) = bare_peer();
        peer.write_all(&[prefix(2, 0), b"ok".into(), prefix(header, payload)].concat()).unwrap();
        poll_until(&mut far, |far| !far[0].record.down.is_empty());
        assert!(matches!(far[0].record.down[..], [(_, Error::Malformed(_))]));
        assert_eq!(far[0].record.fragments, [(b"ok".into(), vec![])]);
    }
}

#[test]
fn frames_survive_being_cut_at_any_byte() {
    let frames = [prefix(4, 7), b"headpayload".into()].concat().repeat(3);
    for step in 1..frames.len() {
        let (mut far, mut peer) = bare_peer();
        far[0].record.offers_landing = step % 2 == 0;
        far[0].poll();
        for piece in frames.chunks(step) {
            peer.write_all(piece).unwrap();
            far[0].poll();
        }
        poll_until(&mut far, |far| far[0].record.fragments.len() == 3);
        assert_eq!(far[0].record.fragments, vec![(b"head".into(), b"payload".into()); 3]);
    }
}

#[test]
fn a_malformed_card_or_locator_is_an_error() {
    let (mut near, card) = offer(Tcp::open(None).unwrap(), Role::Initiator);
    assert!(card.2.is_empty(), "an initiator does not listen");
    assert!(matches!(near.btl.affinity(PATH, &[200, 1]), Err(Error::Malformed(_))));
    assert!(matches!(near.btl.connect(near.link, Card::default()), Err(Error::Malformed(_))));
    assert!(matches!(connect(&mut near, &card), Err(Error::Malformed(_))));
}

#[test]
fn links_share_the_listener_at_an_address() {
    let (far, first) = offer(Tcp::open(None).unwrap(), Role::Acceptor);
    assert_eq!(offer(far.btl, Role::Acceptor).1.2, first.2);
}

#[test]
fn a_named_rail_links_to_an_unnamed_one() {
    for (near, far) in [(Some("lo"), None), (None, Some("lo"))] {
        let mut bench = Bench::new(Tcp::open(near).unwrap(), Tcp::open(far).unwrap(), PATH);
        bench.send(b"mixed", Source::EMPTY, Urgency::Now);
        assert_eq!(bench.receive().0, b"mixed");
    }
}

#[test]
fn an_unknown_interface_is_refused_with_the_usable_ones() {
    let message = Tcp::open(Some("nonesuch0")).err().unwrap().to_string();
    assert!(message.contains("nonesuch0"));
    assert!(interfaces().unwrap().iter().all(|usable| message.contains(&usable.name)));
}
