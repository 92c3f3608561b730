//! A link's life: offered, connected, probed, and torn down.
//!
//! Once `disconnect` returns, no completion or event of the old queue pair exists anywhere. That is
//! what makes it safe for the device to reuse its number, and for the BTL to reuse its link.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use byway_verbs::{
    Provider, QpAddress, QpNumber, QueuePair, QueuePairConfig, Receives, RemoteAddress, RemoteKey,
};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Verbs;
use super::credits::Credits;
use super::rdma::{BEACON, VerbsSegment, describe};
use super::send_queue::{HeldFrame, SendQueue};
use super::sender::CHAIN;
use crate::{Card, Contact, Error, Link, Linked, PeerIndex, Role, sleep_on};

/// By default the device gives up much sooner. This bounds a probe under any retry timeout.
pub(super) const PROBE_PATIENCE: Duration = Duration::from_secs(8);
/// Hardware says within microseconds that a stopped queue pair has let go of the shared receive
/// queue. Soft-RoCE may never say so.
const DRAIN_PATIENCE: Duration = Duration::from_millis(5);

/// A port that goes down takes longer than this to train its link again.
const BRIEFEST_PORT_OUTAGE: Duration = Duration::from_secs(2);

/// The bytes of a card.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Introduction {
    address: QpAddress,
    /// The credits that this end grants.
    window: U32,
    /// The size of its receive buffers.
    frame: U32,
    beacon: VerbsSegment,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Offered(Role),
    /// The probe waits for room.
    Unproven,
    Probing,
    Up,
    /// What it received before it failed is still delivered.
    Failing,
    /// Nothing more is delivered.
    Down,
}

/// This end of a link.
pub(super) struct Connection<P: Provider> {
    pub(super) peer: PeerIndex,
    pub(super) number: QpNumber,
    pub(super) state: State,
    pub(super) queue: SendQueue<P>,
    pub(super) credits: Credits,
    /// Oldest first. The last may still grow.
    pub(super) held: Vec<HeldFrame>,
    /// Whether it is among the links that the next push visits.
    pub(super) is_due: bool,
    /// The peer's beacon, which probes and flushes read.
    pub(super) beacon: RemoteAddress,
    /// The request numbers of the last put, and of the last flush to complete.
    pub(super) last_put: u64,
    pub(super) last_flush: u64,
    /// Whether the device has said that it will take no more receive buffers.
    pub(super) is_drained: bool,
    /// When a stopped queue pair is given up as drained.
    drain_deadline: Option<Instant>,
    /// Whether it is patient enough to wait for its port to come back.
    pub(super) outlasts_port: bool,
}

impl<P: Provider> Verbs<P> {
    pub(super) fn make_link(&mut self, contact: Contact) -> Result<(Link, Card), Error> {
        self.check_device()?;
        if self.doubts_address {
            self.device().check_address()?;
            self.doubts_address = false;
        }
        let config = QueuePairConfig::new(
            &self.completions,
            self.sizes.send_queue,
            Receives::Shared(&self.receives.queue),
        );
        let qp = QueuePair::new(&self.domain, &config)?;
        let introduction = Introduction {
            address: qp.address(),
            window: self.sizes.window.into(),
            frame: (self.sizes.frame as u32).into(),
            beacon: describe(&self.beacon),
        };
        let link = Link(self.links.vacant_key() as u32);
        self.numbers.links.insert(qp.number(), link);
        self.links.insert(Connection {
            peer: contact.peer,
            number: qp.number(),
            state: State::Offered(contact.role),
            queue: SendQueue::new(qp),
            credits: Credits::granting(self.sizes.window),
            held: Vec::with_capacity(CHAIN),
            is_due: false,
            beacon: RemoteAddress { address: 0, key: RemoteKey(0) },
            last_put: 0,
            last_flush: 0,
            is_drained: false,
            drain_deadline: None,
            outlasts_port: false,
        });
        self.due.reserve(self.links.len());
        Ok((link, Card { bytes: introduction.as_bytes().into(), descriptors: Vec::new() }))
    }

    pub(super) fn join_link(&mut self, link: Link, card: &Card) -> Result<Linked, Error> {
        let theirs = Introduction::read_from_bytes(&card.bytes)
            .ok()
            .filter(|theirs| theirs.window > 0)
            .ok_or(Error::Malformed("an invalid verbs card"))?;
        let address = theirs.beacon.locate(0, BEACON)?;
        if theirs.frame.get() as usize != self.sizes.frame {
            return Err(self.unreachable(format_args!(
                "its largest frame has {} bytes and this end's {}",
                theirs.frame, self.sizes.frame
            )));
        }
        let connection = &mut self.links[link.0 as usize];
        let State::Offered(role) = connection.state else {
            return Err(self.unreachable("the queue pair failed before it was connected"));
        };
        if connection.queue.qp.connect(&theirs.address)?.initiator_reads == 0 {
            return Err(self.unreachable("the two devices cannot do RDMA reads"));
        }
        connection.credits.open(theirs.window.get());
        connection.beacon = RemoteAddress { address, key: RemoteKey(theirs.beacon.key().get()) };
        if role == Role::Acceptor {
            connection.state = State::Up;
            return Ok(Linked::Up);
        }
        connection.state = State::Unproven;
        self.probes.push((link, Instant::now() + PROBE_PATIENCE));
        connection.make_due(link, &mut self.due);
        self.push_due();
        Ok(Linked::Probing)
    }

    pub(super) fn end_link(&mut self, link: Link) {
        while !self.stop(link) {
            sleep_on([self.domain.device().as_fd()], self.links[link.0 as usize].drain_deadline);
        }
        // Some drivers erase a queue pair's completions with it, and their buffers would be lost.
        self.drain_completions();
        let connection = self.links.remove(link.0 as usize);
        let number = connection.number;
        self.numbers.links.remove(&number);
        connection.queue.destroy(&mut self.supplies);
        for frame in connection.held {
            self.supplies.pool.give_back(frame.buffer);
        }
        // Others leave them, and may have added some since.
        self.drain_completions();
        self.read_events();
        for stale in self.backlog.extract_if(.., |completion| completion.qp() == number) {
            self.receives.discard(&stale);
        }
        self.refill();
        // A busy link may have room now.
        self.alarm.raise();
    }

    /// Moves a queue pair to the error state, and says whether it has let go of its receives.
    pub(super) fn stop(&mut self, link: Link) -> bool {
        let connection = &mut self.links[link.0 as usize];
        if connection.drain_deadline.is_none() {
            connection.abort();
            connection.state = State::Down;
            connection.is_drained |= connection.queue.qp.connection().is_none();
            connection.drain_deadline = Some(Instant::now() + DRAIN_PATIENCE);
            self.due.retain(|&due| due != link);
            self.probes.retain(|&(probed, _)| probed != link);
            self.failures.retain(|&(failed, _)| failed != link);
        }
        self.read_events();
        let connection = &self.links[link.0 as usize];
        connection.is_drained || connection.drain_deadline <= Some(Instant::now())
    }
}

impl<P: Provider> Connection<P> {
    pub(super) fn set_patience(&mut self, patience: Duration) {
        self.queue.qp.set_patience(patience);
        self.outlasts_port = patience > BRIEFEST_PORT_OUTAGE;
    }

    pub(super) fn abort(&mut self) {
        // It fails only with the whole device, which then moves no more bytes either.
        if let Err(error) = self.queue.qp.abort() {
            tracing::debug!(%error, "cannot stop a queue pair");
        }
    }

    /// Has the next push visit this link.
    #[inline]
    pub(super) fn make_due(&mut self, link: Link, due: &mut Vec<Link>) {
        if !self.is_due {
            self.is_due = true;
            due.push(link);
        }
    }
}
