//! Who gets past a connection manager. Every socket here is the test's own, on loopback or in the
//! abstract namespace.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use byway_btl::control::*;
use byway_btl::sleep_on;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

const PATIENCE: Duration = Duration::from_secs(30);
/// The callers that may be unproven at once.
const SEATS: usize = 256;

/// Where the fields are in an address's bytes.
const PORT: std::ops::Range<usize> = 2..4;
const HOST: usize = 4;
const INCARNATION: usize = 12;
const SECRET: std::ops::Range<usize> = 20..36;

fn manager(timeout: Duration) -> ConnectionManager {
    ConnectionManager::open(None, Secret::random().unwrap(), timeout, PATIENCE).unwrap()
}

fn call(manager: &ConnectionManager) -> UnixStream {
    let bytes = manager.address().to_bytes();
    let incarnation = u64::from_le_bytes(*bytes[INCARNATION..].first_chunk().unwrap());
    let name = SocketAddr::from_abstract_name(format!("byway/{incarnation:016x}")).unwrap();
    let socket = UnixStream::connect_addr(&name).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// What has arrived, and whether the other end has hung up.
fn hear(mut socket: impl Read) -> (Vec<u8>, bool) {
    let mut bytes = Vec::new();
    let outcome = socket.read_to_end(&mut bytes);
    (bytes, !outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock))
}

/// Serves a connection manager, which must let nobody in, until `is_so` holds.
fn refuse_until(manager: &mut ConnectionManager, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        assert!(manager.poll().is_none() && Instant::now() < deadline);
        if is_so() {
            return;
        }
        sleep_on([manager.as_fd()], Some(Instant::now() + Duration::from_millis(5)));
    }
}

/// Serves both ends of a call, and `also`, and gives the caller's first event and any of the callee's.
fn outcome(
    [caller, callee]: [&mut ConnectionManager; 2],
    mut also: impl FnMut(),
) -> (Event, Option<Event>) {
    let (deadline, mut answered) = (Instant::now() + PATIENCE, None);
    loop {
        answered = answered.or(callee.poll().map(|(_, event)| event));
        also();
        if let Some((_, event)) = caller.poll() {
            return (event, answered);
        }
        assert!(Instant::now() < deadline, "the call came to nothing");
        sleep_on([caller.as_fd(), callee.as_fd()], Some(Instant::now() + Duration::from_millis(5)));
    }
}

#[test]
fn silent_callers_are_capped_and_give_way_to_a_real_one() {
    // Their full time would outlast the test's patience.
    let [mut caller, mut callee] = [(); 2].map(|()| manager(PATIENCE + Duration::from_secs(10)));
    let silent: Vec<_> = (0..SEATS + 20).map(|_| call(&callee)).collect();
    assert!(callee.poll().is_none());
    let seated =
        silent.iter().map(hear).filter(|(greeting, is_over)| !greeting.is_empty() && !is_over);
    assert!((1..=SEATS).contains(&seated.count()));

    caller.dial(&callee.address()).unwrap();
    let events = outcome([&mut caller, &mut callee], || ());
    assert!(matches!(events, (Event::Established(..), Some(Event::Established(..)))), "{events:?}");
    assert!(hear(&silent[0]).1);
}

#[test]
fn a_caller_that_never_finishes_its_claim_is_timed_out() {
    let mut manager = manager(Duration::from_millis(50));
    let (silent, mut slow) = (call(&manager), call(&manager));
    slow.write_all(&[b"BYWAY\0", &[PROTOCOL_VERSION, 0, 0x10, 0][..]].concat()).unwrap();
    refuse_until(&mut manager, || slow.write_all(b"x").is_err() && hear(&silent).1);
}

#[test]
fn an_unproven_caller_cannot_leave_descriptors() {
    let (mut manager, (kept, given)) = (manager(2 * PATIENCE), UnixStream::pair().unwrap());
    let (caller, fds) = (call(&manager), [given.as_fd()]);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    assert!(ancillary.push(SendAncillaryMessage::ScmRights(&fds)));
    sendmsg(&caller, &[IoSlice::new(b"B")], &mut ancillary, SendFlags::empty()).unwrap();
    drop(given);
    kept.set_nonblocking(true).unwrap();
    refuse_until(&mut manager, || hear(&kept).1 && hear(&caller).1);
}

/// Has a caller reach a callee through a TCP port, and from there by `onward`. It gives their
/// events, the callee's secret, and every byte that passed.
fn relay<S: Read + Write>(
    onward: fn(&ConnectionManager) -> S,
) -> ((Event, Option<Event>), Vec<u8>, Vec<u8>) {
    let [mut caller, mut callee] = [(); 2].map(|()| manager(PATIENCE));
    callee.listen(Listen::At((Ipv4Addr::LOCALHOST, 0).into()), &Reach::default()).unwrap();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let mut address = callee.address().to_bytes();
    address[PORT].copy_from_slice(&listener.local_addr().unwrap().port().to_le_bytes());
    address[HOST] ^= 1;
    caller.dial(&Address::from_bytes(&address).unwrap()).unwrap();
    let (mut near, mut far, mut passed) =
        (listener.accept().unwrap().0, onward(&callee), Vec::new());
    near.set_nonblocking(true).unwrap();
    let events = outcome([&mut caller, &mut callee], || {
        let (there, back) = (hear(&mut near).0, hear(&mut far).0);
        far.write_all(&there).and(near.write_all(&back)).unwrap();
        passed.extend([there, back].concat());
    });
    (events, address[SECRET].into(), passed)
}

#[test]
fn the_secret_is_in_no_byte_of_a_handshake() {
    let (events, secret, passed) = relay(|callee| {
        let socket = TcpStream::connect(callee.address().candidates().next().unwrap()).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    });
    assert!(matches!(events, (Event::Established(..), Some(Event::Established(..)))), "{events:?}");
    assert!(passed.len() > 100);
    assert!(secret.windows(6).all(|part| !passed.windows(6).any(|bytes| bytes == part)));
}

#[test]
fn a_call_over_tcp_cannot_be_relayed_to_the_socket_that_hands_out_shared_memory() {
    let (events, ..) = relay(call);
    assert!(matches!(events, (Event::Ended(ControlError::WrongSecret), None)), "{events:?}");
}

#[test]
fn a_greeting_that_comes_a_byte_at_a_time_does_not_put_off_the_deadline() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let at = listener.local_addr().unwrap();
    let server = std::thread::spawn(move || {
        let mut client = listener.accept().unwrap().0;
        let frame = [b"BYWAY\0", &[PROTOCOL_VERSION, 0, 0x10, 0][..], &[0; 0x1000]].concat();
        frame.chunks(1).try_for_each(|byte| {
            std::thread::sleep(Duration::from_millis(5));
            client.write_all(byte)
        })
    });
    let answer = Service::parse(&at.to_string())
        .unwrap()
        .look_up(Secret::random().unwrap(), Duration::from_millis(200));
    assert!(matches!(answer, Err(ControlError::TimedOut(_))), "{answer:?}");
    assert!(server.join().unwrap().is_err(), "the client waited for the whole frame");
}
