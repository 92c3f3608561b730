//! The listeners, and the connections that have come in and not yet presented a ticket.
//!
//! Anyone can connect, so a caller gets a few bytes of memory and a few seconds, and the one that
//! has waited longest is closed when the queue is full.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Instant;

use rustix::event::epoll::EventFlags;

use super::handshake::{TIMEOUT, Ticket, Unverified};
use super::socket::{Epoll, Socket};
use crate::Error;
use crate::ip::Ports;

/// The most connections that one poll takes from one listener.
const ACCEPTS: usize = 32;
/// Edge-triggered, so that a process with no descriptor left to accept into can still sleep.
const LISTENER_FLAGS: EventFlags = EventFlags::IN.union(EventFlags::ET);

struct Listener {
    socket: Socket,
    ip: IpAddr,
    port: u16,
}

pub(super) struct AcceptQueue {
    /// The listeners and the callers, each with its descriptor as its key.
    epoll: Epoll,
    ports: Ports,
    listeners: Vec<Listener>,
    /// Each with its deadline, oldest first.
    callers: VecDeque<(Instant, Unverified)>,
}

impl AcceptQueue {
    pub fn new(ports: Ports) -> Result<Self, Error> {
        Ok(Self { epoll: Epoll::new()?, ports, listeners: Vec::new(), callers: VecDeque::new() })
    }

    /// The port of the listener at `ip`, which is opened on first use.
    pub fn port(&mut self, ip: IpAddr) -> Result<u16, Error> {
        if let Some(listener) = self.listeners.iter().find(|listener| listener.ip == ip) {
            return Ok(listener.port);
        }
        if ip.is_unspecified() {
            return Err(Error::Unreachable(format!("cannot listen on {ip}: it is a wildcard")));
        }
        let (socket, port) = Socket::listen(ip, &self.ports)?;
        self.epoll.add(&socket, key(&socket), LISTENER_FLAGS)?;
        self.listeners.push(Listener { socket, ip, port });
        Ok(port)
    }

    /// When the oldest caller's time is up.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.callers.front().map(|&(deadline, _)| deadline)
    }

    /// Returns the callers that have presented a ticket, and lets at most `limit` others wait.
    #[cold]
    pub fn serve(&mut self, now: Instant, limit: usize) -> Vec<(Ticket, Socket)> {
        let mut presented = Vec::new();
        for event in self.epoll.ready(&mut [MaybeUninit::uninit(); _]) {
            let is_ready = |socket: &Socket| key(socket) == event.data.u64();
            if let Some(at) = self.listeners.iter().position(|it| is_ready(&it.socket)) {
                let known = self.callers.len();
                self.accept(at, now);
                // A peer's ticket has usually arrived already. Reading it now keeps a flood of other
                // callers from pushing the peer out of the queue.
                presented.extend(
                    (known..self.callers.len()).rev().filter_map(|at| self.read_ticket(at)),
                );
            } else if let Some(at) = self.callers.iter().position(|it| is_ready(&it.1.socket)) {
                presented.extend(self.read_ticket(at));
            }
        }
        while self.callers.len() > limit || self.deadline().is_some_and(|end| end <= now) {
            self.remove(0);
        }
        presented
    }

    fn accept(&mut self, listener: usize, now: Instant) {
        let listener = &self.listeners[listener].socket;
        for _ in 0..ACCEPTS {
            match listener.accept() {
                Ok(socket) => {
                    if self.epoll.add(&socket, key(&socket), EventFlags::IN).is_ok() {
                        self.callers.push_back((now + TIMEOUT, Unverified::new(socket)));
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return tracing::warn!(%error, "cannot accept a TCP connection"),
            }
        }
        // More may be queued, so ask for another edge. Failing that, the next caller brings one.
        let _ = self.epoll.modify(listener, key(listener), LISTENER_FLAGS);
    }

    /// Reads from a caller, who leaves the accept queue once it has presented a ticket or hung up.
    fn read_ticket(&mut self, caller: usize) -> Option<(Ticket, Socket)> {
        let heard = self.callers[caller].1.ticket().transpose()?;
        heard.ok().zip(self.remove(caller))
    }

    fn remove(&mut self, caller: usize) -> Option<Socket> {
        let (_, Unverified { socket, .. }) = self.callers.remove(caller)?;
        self.epoll.remove(&socket);
        Some(socket)
    }
}

/// Readable while there is something to serve.
impl AsFd for AcceptQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn key(socket: &Socket) -> u64 {
    socket.as_fd().as_raw_fd() as u64
}
