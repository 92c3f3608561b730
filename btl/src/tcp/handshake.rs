//! How a connection proves that it joins the right two processes.
//!
//! Each end's card carries a ticket, which only the other end learns. The initiator dials and
//! presents the acceptor's ticket, and the acceptor answers with the initiator's. Frames follow.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::interface::Address;
use super::socket::{Epoll, Socket};
use crate::control::random;
use crate::{Card, Error, Link};

/// How long either end waits for the other's ticket.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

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

    /// Writes the ticket to a new socket. `false` means that it is not connected yet.
    pub fn present(self, socket: &Socket) -> Result<bool, Error> {
        let greeting = Greeting { link: self.link.into(), secret: self.secret.into() };
        match socket.write(greeting.as_bytes())? {
            0 => Ok(false),
            len if len == size_of::<Greeting>() => Ok(true),
            _ => Err(Error::Unreachable("a new TCP socket has no room to send".into())),
        }
    }
}

/// The bytes of a card.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    pub ticket: Ticket,
    /// Where an acceptor listens. None means the address that the control channel proved.
    pub addresses: Vec<Address>,
    /// The port at each address.
    pub ports: Vec<u16>,
}

impl Introduction {
    pub fn parse(card: &Card) -> Result<Self, Error> {
        postcard::from_bytes(&card.bytes).map_err(|_| Error::Malformed("an incomplete TCP card"))
    }

    pub fn card(&self) -> Card {
        let bytes = postcard::to_stdvec(self).expect("plain data can be encoded");
        Card { bytes, descriptors: Vec::new() }
    }
}

/// A socket whose other end has yet to present a ticket.
pub(super) struct Stranger {
    pub socket: Socket,
    greeting: Greeting,
    heard: usize,
}

impl Stranger {
    pub fn new(socket: Socket) -> Self {
        Self { socket, greeting: Greeting::default(), heard: 0 }
    }

    /// Reads the ticket, and nothing past it.
    pub fn ticket(&mut self) -> Result<Option<Ticket>, Error> {
        self.heard += self.socket.read(&mut self.greeting.as_mut_bytes()[self.heard..])?;
        let ticket = Ticket { link: self.greeting.link.get(), secret: self.greeting.secret.get() };
        Ok((self.heard == size_of::<Greeting>()).then_some(ticket))
    }
}

/// The initiator's side of a handshake.
pub(super) struct Probe {
    pub callee: Stranger,
    to: SocketAddr,
    ours: Ticket,
    /// The acceptor's ticket, until it has been presented.
    theirs: Option<Ticket>,
}

impl Probe {
    /// Dials, and has `epoll` watch the socket under the link that `ours` names.
    pub fn start(
        from: Option<IpAddr>,
        to: SocketAddr,
        ours: Ticket,
        theirs: Ticket,
        epoll: &Epoll,
    ) -> Result<Self, Error> {
        let socket = Socket::dial(from, to).map_err(|cause| no_way(to, cause))?;
        epoll.add(&socket, ours.link.into(), EventFlags::OUT)?;
        Ok(Self { callee: Stranger::new(socket), to, ours, theirs: Some(theirs) })
    }

    /// Takes the next step, and says whether the right process has answered.
    pub fn advance(&mut self, epoll: &Epoll) -> Result<bool, Error> {
        self.step(epoll).map_err(|error| match error {
            Error::System { cause, .. } => no_way(self.to, cause),
            Error::Closed => no_way(self.to, "whatever listens there refused this link's token"),
            other => other,
        })
    }

    pub fn timed_out(&self) -> Error {
        no_way(self.to, format_args!("no answer in {TIMEOUT:?}; check routes and firewalls"))
    }

    fn step(&mut self, epoll: &Epoll) -> Result<bool, Error> {
        if let Some(theirs) = self.theirs {
            if theirs.present(&self.callee.socket)? {
                self.theirs = None;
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
