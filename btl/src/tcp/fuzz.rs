//! Harnesses for what a TCP peer says. None of them dials, since the addresses are made up.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::net::UnixStream;

use zerocopy::IntoBytes;

use super::frame::{MAX_PAYLOAD, Prefix};
use super::handshake::{CardBody, Ticket};
use super::inbound::Inbound;
use super::route::Site;
use super::socket::Socket;
use super::stream::Shared;
use super::{Address, Tcp};
use crate::testing::fuzz::{Result, Unstructured, mangle, one_in, some_bytes, sometimes_mangle};
use crate::testing::{PEER, Record};
use crate::*;

type Fragment = (Vec<u8>, Vec<u8>);

/// The locators and cards of `tcp`, as far as the choice of a route.
pub fn tcp_cards(input: &mut Unstructured) -> Result<usize> {
    thread_local!(static RAILS: [(Tcp, Site); 2] = [None, Some("lo")].map(|name| {
        (Tcp::open(name).expect("a rail"), Site::new(name).expect("a site"))
    }));
    let (local, remote) = (Ipv4Addr::new(192, 0, 2, 1).into(), Ipv4Addr::new(192, 0, 2, 2).into());
    let path = *input.choose(&[Path::Unix { pid: None }, Path::Ip { local, remote }])?;
    let addresses = [remote, IpAddr::V6(Ipv6Addr::LOCALHOST)].map(Address::alone).to_vec();
    let mut locator = postcard::to_stdvec(&addresses).expect("plain data can be encoded");
    let ticket = Ticket::new(Link(0)).expect("a ticket");
    let mut card = CardBody { ticket, addresses, ports: vec![1, 2] }.card();
    mangle(input, &mut locator)?;
    mangle(input, &mut card.bytes)?;
    RAILS.with(|rails| {
        let (tcp, site) = input.choose(rails)?;
        let _affinity = tcp.affinity(path, &locator);
        let Ok(CardBody { addresses, .. }) = CardBody::parse(&card) else { return Ok(0) };
        let Ok(route) = site.route(path, &addresses) else { return Ok(0) };
        assert!(addresses.is_empty() || addresses[route.index].ip == route.to);
        assert!(Address::alone(route.to).is_usable() || route.to.to_canonical() != route.to);
        Ok(1)
    })
}

/// The whole frames at the start of a stream, and whether a bad one follows them.
fn frames_in(mut stream: &[u8]) -> (Vec<Fragment>, bool) {
    let mut frames = Vec::new();
    while let Some((&lengths, rest)) = stream.split_first_chunk() {
        let lengths = u64::from_le_bytes(lengths) as usize;
        let (header, payload) = (lengths & 0xffff_ffff, lengths >> 32);
        if header == 0 || header > MAX_HEADER || payload > MAX_PAYLOAD {
            return (frames, true);
        }
        let Some((frame, rest)) = rest.split_at_checked(header + payload) else { break };
        frames.push((frame[..header].into(), frame[header..].into()));
        stream = rest;
    }
    (frames, false)
}

/// The frames of `tcp`. However a stream is cut, it must yield what it would if read at once.
pub fn tcp_frames(input: &mut Unstructured) -> Result<usize> {
    let mut stream = Vec::new();
    for _ in 0..input.int_in_range(1..=8)? {
        let header = vec![1; input.int_in_range(1..=MAX_HEADER)?];
        let payload = some_bytes(input, 32)?.repeat(if one_in(input, 8)? { 700 } else { 1 });
        let mut prefix = Prefix::new(header.len(), payload.len()).as_bytes().to_vec();
        sometimes_mangle(input, 4, &mut prefix)?;
        stream.extend([prefix, header, payload].concat());
    }
    let (mut peer, ours) = UnixStream::pair().expect("a socket pair");
    ours.set_nonblocking(true).expect("a socket need not block");
    let (socket, mut shared) =
        (Socket::from(socket2::Socket::from(ours)), Shared::new().expect("an epoll"));
    let (mut inbound, mut record) = (Inbound::new(PEER), Record::default());
    (record.offers_landing, record.offers_blocks) =
        *input.choose(&[(false, None), (true, None), (false, Some(8)), (false, Some(1025))])?;
    let (mut rest, mut has_failed) = (&stream[..], false);
    while !rest.is_empty() && !has_failed {
        let longest = *input.choose(&[4096, 200, 8])?;
        let len = rest.len().min(longest - input.int_in_range(0..=longest - 1)?);
        peer.write_all(rest.split_off(..len).expect("it is that long")).expect("there is room");
        has_failed = inbound.receive(&socket, &mut shared, &mut record).is_err();
    }
    let delivered = record.fragments.len();
    assert!((record.fragments.into(), has_failed) == frames_in(&stream));
    Ok(delivered)
}
