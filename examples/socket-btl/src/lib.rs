//! A transport over Unix sockets, written against nothing but the public contract.
//!
//! It delivers fragments and offers put, which the target carries out when it polls. Byway makes
//! everything else of those two. A packet starts with the length of its fragment's header, or with
//! one of three other kinds.

mod line;
mod regions;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use byway_btl::*;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use slab::Slab;
use zerocopy::{FromBytes, IntoBytes};

use self::line::Line;
use self::regions::{Key, Regions};

/// A key, an offset and the data follow.
const PUT: u8 = 255;
/// Asks for a [`FLUSHED`], which shows that every earlier put has been carried out.
const FLUSH: u8 = 254;
const FLUSHED: u8 = 253;

const MAX_PAYLOAD: usize = 32 << 10;
/// The most packets that one poll takes from one link.
const BATCH: usize = 16;
/// A poll tries every link, so epoll need not say which is ready.
const ANY: EventData = EventData::new_u64(0);

/// The BTL.
pub struct Sockets {
    attributes: Attributes,
    links: Slab<Connection>,
    regions: Regions,
    inbox: Vec<u8>,
    epoll: OwnedFd,
    /// A stalled line has moved since the last `arm`, and its sender may not have heard.
    has_made_room: bool,
}

struct Connection {
    peer: PeerIndex,
    /// An acceptor has none until it has the initiator's card.
    line: Option<Line>,
    flushes: VecDeque<Token>,
    answers_owed: usize,
}

fn failed(action: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| Error::System { action, cause: errno.into() }
}

impl Sockets {
    /// Opens a rail.
    pub fn open() -> Result<Self, Error> {
        let mut rdma = Rdma::new(Segment::<Key>::LEN, MAX_PAYLOAD);
        (rdma.put, rdma.unregistered_limit) = (true, usize::MAX);
        let mut attributes = Attributes::new("sockets");
        (attributes.eager_limit, attributes.max_fragment) = (MAX_PAYLOAD, MAX_PAYLOAD);
        (attributes.latency, attributes.exclusivity) = (Duration::from_micros(5), 100);
        (attributes.is_network, attributes.rdma) = (false, Some(rdma));
        Ok(Self {
            attributes,
            links: Slab::new(),
            regions: Regions::default(),
            inbox: vec![0; 1 + MAX_HEADER + MAX_PAYLOAD],
            epoll: epoll::create(CreateFlags::CLOEXEC).map_err(failed("make an epoll set"))?,
            has_made_room: false,
        })
    }

    fn watch(&self, socket: OwnedFd) -> Result<Line, Error> {
        epoll::add(&self.epoll, &socket, ANY, EventFlags::IN).map_err(failed("watch a socket"))?;
        Ok(Line::new(socket))
    }

    fn line(&mut self, link: Link) -> &mut Line {
        self.links[link.0 as usize].line.as_mut().expect("only a connected link is used")
    }

    /// Sends a packet that is not a fragment, unless the link is busy.
    fn post(&mut self, link: Link, parts: &[&[u8]]) -> Option<()> {
        self.line(link).compose(parts, 0)?;
        self.line(link).dispatch();
        Some(())
    }
}

impl Connection {
    /// Takes a batch of packets, and answers the flushes among them.
    fn serve(&mut self, inbox: &mut [u8], to: &Regions, sink: &mut impl Sink) -> Result<(), Error> {
        let Some(line) = &mut self.line else { return Ok(()) };
        let cut_short = || Error::Malformed("a packet that is cut short");
        for _ in 0..BATCH {
            match line.receive(inbox).map_err(failed("read a socket"))? {
                None => break,
                Some([]) => return Err(Error::Closed),
                Some([FLUSH]) => self.answers_owed += 1,
                Some([FLUSHED]) => {
                    let unasked = Error::Malformed("an answer to no flush");
                    sink.completed(self.peer, self.flushes.pop_front().ok_or(unasked)?, 0);
                }
                Some([PUT, rest @ ..]) => {
                    let (key, rest) = Key::read_from_prefix(rest).map_err(|_| cut_short())?;
                    let (offset, data) = u64::read_from_prefix(rest).map_err(|_| cut_short())?;
                    to.write(key, offset, data)?;
                }
                Some([len, rest @ ..]) => {
                    let parts = rest.split_at_checked(usize::from(*len));
                    let (header, payload) = parts.ok_or_else(cut_short)?;
                    sink.fragment(self.peer, header, payload);
                }
            }
        }
        while self.answers_owed > 0 && line.compose(&[&[FLUSHED]], 0).is_some() {
            self.answers_owed -= 1;
            line.dispatch();
        }
        Ok(())
    }
}

// SAFETY: a payload is copied during the call that names it, and registered memory is written only
// during a poll, for a link that is still there.
unsafe impl Btl for Sockets {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn affinity(&self, path: Path, _locator: &[u8]) -> Result<u8, Error> {
        match path {
            Path::Unix { .. } => Ok(0),
            _ => Err(Error::Unreachable("it reaches only other endpoints on this host".into())),
        }
    }

    /// The initiator makes a pair of sockets, and its card carries one of them.
    fn offer(&mut self, contact: Contact) -> Result<(Link, Card), Error> {
        let (mut line, mut card) = (None, Card::default());
        if contact.role == Role::Initiator {
            let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
            let pair = socketpair(family, kind, SocketFlags::CLOEXEC, None);
            let (ours, theirs) = pair.map_err(failed("make a pair of sockets"))?;
            line = Some(self.watch(ours)?);
            card.descriptors.push(theirs);
        }
        let (peer, flushes) = (contact.peer, VecDeque::new());
        let index = self.links.insert(Connection { peer, line, flushes, answers_owed: 0 });
        Ok((Link(index as u32), card))
    }

    fn connect(&mut self, link: Link, mut card: Card) -> Result<Linked, Error> {
        if self.links[link.0 as usize].line.is_none() {
            let socket = card.descriptors.pop().ok_or(Error::Malformed("a card with no socket"))?;
            self.links[link.0 as usize].line = Some(self.watch(socket)?);
        }
        Ok(Linked::Up)
    }

    fn disconnect(&mut self, link: Link) {
        self.links.remove(link.0 as usize);
    }

    fn sendi(&mut self, link: Link, header: &[u8], data: &mut Source, _: Urgency) -> Sendi {
        match self.prepare_src(link, header, data) {
            None => Sendi::Busy,
            Some(descriptor) if !data.is_empty() => Sendi::Prepared(descriptor),
            Some(_) => {
                self.line(link).dispatch();
                Sendi::Sent
            }
        }
    }

    fn alloc(&mut self, link: Link, header: &[u8], len: usize) -> Option<(Descriptor, &mut [u8])> {
        let payload = self.line(link).compose(&[&[header.len() as u8], header], len)?;
        Some((Descriptor { slot: 0, len, in_place: None }, payload))
    }

    unsafe fn send(&mut self, link: Link, _: Descriptor, _: Token, _: Urgency) -> Posted {
        self.line(link).dispatch();
        Posted::Done
    }

    unsafe fn register(&mut self, region: Region<'_>) -> Result<Registration, Error> {
        // SAFETY: passed on to the caller.
        unsafe { self.regions.insert(region) }
    }

    fn segment(&self, registration: Registration, out: &mut Vec<u8>) {
        out.extend_from_slice(self.regions.segment(registration));
    }

    fn revoke(&mut self, registration: Registration) {
        self.regions.remove(registration);
    }

    unsafe fn put(&mut self, link: Link, from: Local, to: Remote, _: Token) -> Attempt {
        let segment = Segment::<Key>::parse(to.segment)?;
        let (key, len) = (segment.key(), from.memory.len());
        segment.locate(to.offset, len)?;
        let line = self.line(link);
        let Some(data) = line.compose(&[&[PUT], key.as_bytes(), to.offset.as_bytes()], len) else {
            return Ok(None);
        };
        // SAFETY: the caller keeps the memory readable, and `data` is as long.
        unsafe { std::ptr::copy_nonoverlapping(from.memory.cast(), data.as_mut_ptr(), len) };
        line.dispatch();
        Ok(Some(Posted::Done))
    }

    fn flush(&mut self, link: Link, token: Token) -> Attempt {
        Ok(self.post(link, &[&[FLUSH]]).map(|()| {
            self.links[link.0 as usize].flushes.push_back(token);
            Posted::Pending
        }))
    }

    fn poll(&mut self, _now: Instant, sink: &mut impl Sink) {
        for (index, connection) in &mut self.links {
            if let Some(line) = connection.line.as_mut().filter(|line| line.is_stalled()) {
                line.dispatch();
                self.has_made_room |= !line.is_stalled();
            }
            if let Err(error) = connection.serve(&mut self.inbox, &self.regions, sink) {
                sink.link_down(connection.peer, Link(index as u32), error);
            }
        }
    }

    fn arm(&mut self) -> Armed {
        let mut lines = self.links.iter().filter_map(|(_, connection)| connection.line.as_ref());
        let is_watching = lines.all(|line| {
            let room = if line.is_stalled() { EventFlags::OUT } else { EventFlags::empty() };
            epoll::modify(&self.epoll, &line.socket, ANY, EventFlags::IN | room).is_ok()
        });
        let has_news = std::mem::take(&mut self.has_made_room);
        if is_watching && !has_news { Armed::Until(None) } else { Armed::Busy }
    }

    fn signal(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }
}
