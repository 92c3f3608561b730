//! An open link: its socket, its two halves, and the choice of when to write.
//!
//! Bytes that wait are never forgotten: either the link is on the list that `push` writes, or it
//! is blocked and epoll watches it for room. A full link gains room only in a poll, so a sender
//! that found it busy cannot sleep through the change. Only a read ends a link, so that what was
//! received is delivered first.

use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;

use super::buffer::Pool;
use super::inbound::{Inbound, SCRATCH};
use super::outbound::Outbound;
use super::socket::{Epoll, Socket};
use super::watch::Watch;
use crate::*;

#[derive(Default)]
pub(super) struct Counters {
    /// Every attempt to write, whether or not the kernel took anything.
    pub writes: u64,
    /// Reads that brought something.
    pub reads: u64,
    /// Bytes that the kernel copied straight into the sink's memory.
    pub bytes_landed_in_place: u64,
}

/// What the streams of one rail have in common.
pub(super) struct Shared {
    /// Every link's socket, with the link as its key.
    pub epoll: Epoll,
    pub scratch: Box<[u8]>,
    pub pool: Pool,
    /// The links that have held a fragment since the last push. Some may have ended since.
    pub holding: Vec<Link>,
    /// Some link may have bytes that its peer has not acknowledged.
    pub is_sending: bool,
    pub counters: Counters,
}

impl Shared {
    pub fn new() -> Result<Self, Error> {
        Ok(Self {
            epoll: Epoll::new()?,
            scratch: vec![0; SCRATCH].into(),
            pool: Pool::default(),
            holding: Vec::new(),
            is_sending: false,
            counters: Counters::default(),
        })
    }
}

pub(super) struct Stream {
    pub socket: Socket,
    link: Link,
    inbound: Inbound,
    outbound: Outbound,
    is_holding: bool,
    /// The kernel refused part of the last write.
    is_blocked: bool,
    /// Why a write failed, kept until reading has caught up.
    fault: Option<Error>,
    watch: Watch,
}

impl Stream {
    /// Takes over a socket that epoll already watches for input.
    pub fn new(socket: Socket, link: Link, peer: PeerIndex) -> Self {
        let (inbound, outbound) = (Inbound::new(peer), Outbound::default());
        let (is_holding, is_blocked, watch) = (false, false, Watch::default());
        Self { socket, link, inbound, outbound, is_holding, is_blocked, fault: None, watch }
    }

    /// The sending half, unless the link is busy.
    #[inline]
    pub fn outbound(&mut self) -> Option<&mut Outbound> {
        (!self.outbound.is_full() && self.fault.is_none()).then_some(&mut self.outbound)
    }

    /// Sends the frame that was started last. Its payload is in the buffer, or else `in_place`.
    ///
    /// # Safety
    /// As for [`Btl::send_gathered`].
    #[inline]
    pub unsafe fn send(
        &mut self,
        shared: &mut Shared,
        in_place: Option<Convertor>,
        token: Token,
        urgency: Urgency,
    ) -> Posted {
        let Some(payload) = in_place else {
            self.commit(shared, urgency);
            return Posted::Done;
        };
        // SAFETY: the caller keeps the payload readable until completion or disconnection.
        unsafe { self.outbound.attach(payload, token) };
        self.write(shared).map_or(Posted::Pending, |_| Posted::Done)
    }

    /// Writes or holds a frame that is all in the buffer.
    #[inline]
    pub fn commit(&mut self, shared: &mut Shared, urgency: Urgency) {
        if urgency == Urgency::Now || self.outbound.is_full() {
            self.write(shared);
        } else if !self.is_holding {
            self.is_holding = true;
            shared.holding.push(self.link);
        }
    }

    /// Writes what is held.
    pub fn push(&mut self, shared: &mut Shared) {
        self.is_holding = false;
        if !self.is_blocked && !self.outbound.is_empty() {
            self.write(shared);
        }
    }

    /// Writes and reads, as far as `ready` says that it is worth trying.
    #[inline]
    pub fn poll(
        &mut self,
        ready: EventFlags,
        shared: &mut Shared,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        if self.is_blocked
            && ready.contains(EventFlags::OUT)
            && let Some(token) = self.write(shared)
        {
            sink.completed(self.inbound.peer, token, 0);
        }
        if ready == EventFlags::OUT {
            return Ok(());
        }
        let received = self.inbound.receive(&self.socket, shared, sink);
        received.map_err(|error| self.fault.take().unwrap_or(error))
    }

    /// Gives the link up if it is cut, and says whether it needs another look.
    pub fn look(&mut self, now: Instant, patience: Duration) -> bool {
        if self.watch.is_sending
            && let Err(error) = self.watch.look(&self.socket, now, patience)
        {
            self.abandon(error);
        }
        self.watch.is_sending
    }

    fn write(&mut self, shared: &mut Shared) -> Option<Token> {
        shared.counters.writes += 1;
        (self.watch.is_sending, shared.is_sending) = (true, true);
        let written = self.outbound.write(&self.socket, &mut shared.pool);
        let token = written.map_err(|error| self.abandon(error)).ok().flatten();
        if self.is_blocked == self.outbound.is_empty() {
            self.is_blocked = !self.is_blocked;
            let mut interest = EventFlags::IN;
            interest.set(EventFlags::OUT, self.is_blocked);
            if let Err(error) = shared.epoll.modify(&self.socket, self.link.0.into(), interest) {
                self.abandon(error);
            }
        }
        token
    }

    /// Gives up sending, and makes sure that a read will find the end.
    #[cold]
    fn abandon(&mut self, error: Error) {
        self.fault.get_or_insert(error);
        self.outbound = Outbound::default();
        self.socket.shut_down();
    }
}
