//! How a connection proves that it joins the right two processes.
//!
//! Each end's card carries a ticket, which only the other end learns. The initiator dials and
//! presents the acceptor's ticket, and the acceptor answers with the initiator's. Frames follow.
//!
//! The initiator pads its ticket to fill a jumbo frame, so a path that drops those is found at once.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use byway_process::explained;
use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::interface::Address;
use super::socket::{Epoll, Socket};
use crate::control::random;
use crate::ip::retransmission::has_unacknowledged;
use crate::{Card, Error, Link};

/// How long either end waits for the other's ticket.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// The bit of a presented ticket's link that says that padding follows, and how much that is.
const PADDED: u32 = 1 << 31;
const PADDING: usize = 9000;

/// The right to become one link's connection.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub link: u32,
    secret: u128,
}

/// A ticket as it is presented.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    link: U32,
    secret: U128,
}

impl Ticket {
    pub fn new(link: Link) -> Result<Self, Error> {
        Ok(Self { link: link.0, secret: u128::from_le_bytes(random()?) })
    }

    fn greeting(self, flags: u32) -> Greeting {
        Greeting { link: (self.link | flags).into(), secret: self.secret.into() }
    }

    /// Writes the ticket to a socket that has just been accepted, and says whether that took it.
    pub fn answer(self, socket: &Socket) -> bool {
        socket.write(self.greeting(0).as_bytes()).is_ok_and(|len| len == size_of::<Greeting>())
    }
}

/// The bytes of a card.
#[derive(Serialize, Deserialize)]
pub(super) struct CardBody {
    pub ticket: Ticket,
    /// Where an acceptor listens. None means the address that the control channel proved.
    pub addresses: Vec<Address>,
    /// The port at each address.
    pub ports: Vec<u16>,
}

impl CardBody {
    pub fn parse(card: &Card) -> Result<Self, Error> {
        postcard::from_bytes(&card.bytes).map_err(|_| Error::Malformed("an incomplete TCP card"))
    }

    pub fn card(&self) -> Card {
        let bytes = postcard::to_stdvec(self).expect("plain data can be encoded");
        Card { bytes, descriptors: Vec::new() }
    }
}

/// A socket whose other end has yet to present a ticket.
pub(super) struct Unverified {
    pub socket: Socket,
    greeting: Greeting,
    heard: usize,
}

impl Unverified {
    pub fn new(socket: Socket) -> Self {
        Self { socket, greeting: Greeting::default(), heard: 0 }
    }

    /// Reads the ticket and its padding, and nothing past them.
    pub fn ticket(&mut self) -> Result<Option<Ticket>, Error> {
        const LEN: usize = size_of::<Greeting>();
        if self.heard < LEN {
            self.heard += self.socket.read(&mut self.greeting.as_mut_bytes()[self.heard..])?;
        }
        let link = self.greeting.link.get();
        let whole = LEN + if link & PADDED == 0 { 0 } else { PADDING };
        if (LEN..whole).contains(&self.heard) {
            self.heard += self.socket.read(&mut vec![0; whole - self.heard])?;
        }
        let ticket = Ticket { link: link & !PADDED, secret: self.greeting.secret.get() };
        Ok((self.heard == whole).then_some(ticket))
    }
}

/// The initiator's side of a handshake.
pub(super) struct Probe {
    pub callee: Unverified,
    to: SocketAddr,
    ours: Ticket,
    /// What is left to write of the acceptor's ticket and its padding.
    unsent: Vec<u8>,
    started: Instant,
}

impl Probe {
    /// Dials, and has `epoll` watch the socket under the link that `ours` names.
    pub fn start(
        (from, to, max_segment): (Option<IpAddr>, SocketAddr, Option<u32>),
        ours: Ticket,
        theirs: Ticket,
        epoll: &Epoll,
    ) -> Result<Self, Error> {
        let socket =
            Socket::dial(from, to, max_segment).map_err(|cause| no_way(to, explained(&cause)))?;
        epoll.add(&socket, ours.link.into(), EventFlags::OUT)?;
        let unsent = [theirs.greeting(PADDED).as_bytes(), &[0; PADDING]].concat();
        Ok(Self { callee: Unverified::new(socket), to, ours, unsent, started: Instant::now() })
    }

    /// Takes the next step, and says whether the right process has answered.
    pub fn advance(&mut self, epoll: &Epoll) -> Result<bool, Error> {
        self.step(epoll).map_err(|error| match error {
            Error::System { cause, .. } => no_way(self.to, cause),
            Error::Closed => no_way(self.to, "whatever listens there refused this link's token"),
            other => other,
        })
    }

    /// The address that was dialled and the error, if it took the call and then lost each full packet.
    pub fn black_hole(&self) -> Option<(IpAddr, Error)> {
        let is_connected = self.unsent.len() < size_of::<Greeting>() + PADDING;
        // One that is refused at once may have had no acknowledgement either.
        let is_stuck =
            self.started.elapsed() > TIMEOUT / 2 && has_unacknowledged(&self.callee.socket);
        (is_connected && is_stuck).then_some(())?;
        let why = "small packets get through and full ones do not \
                   (likely cause: a switch or a tunnel has a smaller MTU than the two hosts)";
        Some((self.to.ip(), no_way(self.to, why)))
    }

    pub fn timed_out(&self) -> Error {
        let remedy = "check routes and firewalls, and name the open ports in BYWAY_PORTS";
        no_way(self.to, format_args!("no answer in {TIMEOUT:?}; {remedy}"))
    }

    fn step(&mut self, epoll: &Epoll) -> Result<bool, Error> {
        if !self.unsent.is_empty() {
            self.unsent.drain(..self.callee.socket.write(&self.unsent)?);
            if self.unsent.is_empty() {
                epoll.modify(&self.callee.socket, self.ours.link.into(), EventFlags::IN)?;
            }
            return Ok(false);
        }
        match self.callee.ticket()? {
            Some(ticket) if ticket != self.ours => Err(no_way(self.to, "a stranger answered")),
            answer => Ok(answer.is_some()),
        }
    }
}

fn no_way(to: SocketAddr, why: impl std::fmt::Display) -> Error {
    Error::Unreachable(format!("cannot reach the peer at {to}: {why}"))
}
