//! Ending a channel, in good order or by a failure.
//!
//! ```text
//! one end   -> Goodbye   once its operations are over
//! other end -> Goodbye   at once, or an Ack if it has said its own
//! one end      hangs up
//! ```
//!
//! An end hangs up only when it has the peer's goodbye, and its own is acknowledged. So a hang-up
//! that follows a goodbye is a receipt for everything, and any other may have lost something.
//!
//! A link can take time to *drain*, as when a local peer is stopped in the middle of a copy. Nothing
//! waits for that but the operations whose buffers the link could still touch. Their references are
//! kept as [`Remains`], so a buffer comes back only when nothing can still write it.

use byway_btl::Btl;

use super::state::{CloseState, Phase, Queued};
use super::{Base, Blocked, Channels, DeferredEvent, Held, Lane, Outlet, Rails};
use crate::op::{OpRef, Ops};
use crate::types::{Error, Event, Peer};
use crate::wire::Body;

/// What is kept until the disconnected links of one channel have drained.
pub(super) struct Remains {
    pub peer: Peer,
    pub serial: u32,
    pub held: Vec<Held>,
}

/// A channel that has been taken down, while the protocols let go of it.
pub struct Ended {
    pub peer: Peer,
    pub error: Error,
    /// The peer will be forgotten.
    pub is_guest: bool,
    /// The peer may still have our windows mapped, and write them.
    pub may_have_mappings: bool,
    /// The peer's goodbye has confirmed that it has all that we sent.
    pub has_said_goodbye: bool,
    /// The cost of its eager messages that are stored here.
    pub stored: usize,
    had_joined: bool,
    is_undelivered: bool,
    remains: Remains,
}

impl Ended {
    /// Keeps an operation whose memory the peer had a key to, until the links have drained.
    pub fn keep(&mut self, operation: OpRef) {
        self.remains.held.push(Held::Buffer(operation));
    }

    /// Notes that the peer has gone without something that was sent to it.
    pub fn note_undelivered(&mut self) {
        self.is_undelivered = true;
    }
}

impl Channels {
    /// Starts an orderly end: the peer is told once everything sent to it is delivered.
    pub fn say_goodbye(&mut self, peer: Peer) {
        self.log.await_goodbye(peer);
        let Some(channel) = self.get(peer) else { return };
        if channel.is_calling() && channel.operations == 0 {
            self.end(peer, Error::PeerLeft(peer));
        } else if !channel.is_closing() {
            channel.close_state = CloseState::Wanted;
            channel.close_express();
            self.schedule(peer);
        }
    }

    pub fn hear_goodbye(&mut self, peer: Peer) {
        let Some(channel) = self.get(peer) else { return };
        if channel.close_state == CloseState::Said {
            channel.sequence.make_overdue();
        }
        channel.close_state = CloseState::Heard;
        channel.close_express();
        self.schedule(peer);
    }

    /// Has a channel that has broken torn down. After the peer's goodbye, that is its normal end.
    pub fn fail(&mut self, peer: Peer, mut cause: String) {
        let Some(channel) = self.get(peer) else { return };
        channel.has_broken |= channel.is_open() && channel.close_state != CloseState::Heard;
        if let Some(identity) = &channel.identity {
            cause = format!("{cause} [{identity}]");
        }
        let error = match channel.close_state {
            CloseState::Heard => Error::PeerLeft(peer),
            _ if channel.is_open() => Error::PeerLost { peer, cause: cause.into() },
            _ => Error::Unreachable { peer, cause: cause.into() },
        };
        self.end(peer, error);
    }

    /// Has a channel torn down, with `error` for whatever depends on it. It takes in nothing more.
    pub fn end(&mut self, peer: Peer, error: Error) {
        if let Some(channel) = self.get(peer).filter(|it| it.failure.is_none()) {
            channel.failure = Some(error);
            channel.close_express();
            channel.sequence.screen(true);
            self.defer(peer, DeferredEvent::Failed(peer));
        }
    }

    /// Keeps what a channel's disconnected links could still touch, until they have drained.
    pub(super) fn keep_remains(&mut self, remains: Remains) {
        self.remains.push(remains);
        self.deferred.push_back(DeferredEvent::Drained);
    }

    pub(super) fn release_remains<B: Btl>(&mut self, rails: &mut Rails<B>, ops: &mut Ops) {
        let drained = self.remains.extract_if(.., |it| !rails.is_draining(it.serial));
        for Remains { peer, serial, held } in Vec::from_iter(drained) {
            held.into_iter().for_each(|held| drop(held.release(ops, None)));
            if self.get(peer).is_some_and(|channel| channel.serial == serial) {
                self.announce_epochs(rails, peer);
            }
        }
    }

    /// Ends a teardown, once every protocol has let go of the channel.
    pub fn bury(&mut self, ended: Ended) {
        let Ended { peer, error, is_guest, had_joined, is_undelivered, remains, .. } = ended;
        self.keep_remains(remains);
        if is_undelivered {
            self.log.note_undelivered(peer, &error);
        }
        match self.peers.known(peer) {
            Ok(known) if !is_guest => {
                // A call that we have refused says nothing against the caller.
                let is_refusal = !had_joined && !self.is_closing && error == Error::Closed;
                known.failure = (!is_refusal).then(|| Box::new(error.clone()));
                if had_joined {
                    known.ending.clone_from(&known.failure);
                }
            }
            _ => self.peers.forget(peer),
        }
        if had_joined {
            self.record(Event::Left(peer, error));
        }
    }

    /// Frees the name of a peer that has no channel.
    pub fn forget(&mut self, peer: Peer) {
        self.peers.forget(peer);
    }

    /// Records that a send to `peer` was refused, and dropped before anyone had seen why.
    pub fn note_undelivered(&mut self, peer: Peer, why: &Error) {
        self.log.note_undelivered(peer, why);
    }

    /// Notes that the user is told of a peer's loss, which this end may be yet to see.
    pub fn excuse(&mut self, peer: Peer) {
        self.log.reported(Error::PeerLeft(peer));
        self.get(peer).into_iter().for_each(|channel| channel.is_excused = true);
    }

    /// Why a peer went without all that was sent to it, or for `None` why any peer did, unless the
    /// user has heard so already.
    pub fn take_undelivered(&mut self, peer: Option<Peer>) -> Option<Error> {
        self.log.take_undelivered(peer)
    }

    /// Stops listening, and ends the thread of the resolver.
    pub fn shut(&mut self) {
        self.control.stop_listening();
        self.peers.resolver = None;
    }
}

impl Base {
    /// Begins the teardown of a channel that has failed. The caller has each protocol let go of it,
    /// and then [buries](Channels::bury) it.
    pub fn take_down<B: Btl>(&mut self, rails: &mut Rails<B>, peer: Peer) -> Option<Ended> {
        let channels = &mut self.channels;
        let error = channels.get(peer)?.failure.clone()?;
        let (is_guest, mut channel) = (channels.is_guest(peer), channels.peers.take(peer)?);
        channels.losses += u64::from(error.is_loss());
        channels.ready_peers.retain(|&ready| ready != peer);
        if let Phase::Wiring(wireup) = &mut channel.phase {
            wireup.abandon(rails);
        }
        channel.lanes.iter_mut().for_each(|lane| rails.disconnect(lane));
        let mut held = channel.in_flight.take(None);
        if let Some(failover) = &mut channel.failover {
            failover.copies.clear(&mut channels.store);
            held.append(&mut failover.held);
        }
        channels.control.hang_up(channel.incarnation);
        channels.history.absorb(rails, &mut channel, &error);
        channel.identity.take().into_iter().for_each(|it| channels.names.keep(peer, it));
        match channel.has_broken {
            true => tracing::warn!("{error}"),
            false => tracing::debug!("{}", channels.explain(&error)),
        }
        for queued in channel.queue.drain(..) {
            if let Queued::Operation(operation) = queued {
                self.ops[operation.id()].sever(error.clone());
                self.ops.release(operation);
            }
        }
        let has_said_goodbye = channel.close_state == CloseState::Heard;
        let can_map = |lane: &Lane| rails.attributes(lane.rail).rdma.is_some_and(|it| it.map);
        let has_let_go = channel.has_hung_up || has_said_goodbye;
        Some(Ended {
            peer,
            error,
            is_guest,
            may_have_mappings: !has_let_go && channel.lanes.iter().any(can_map),
            has_said_goodbye,
            stored: channel.ledger.stored(),
            had_joined: !channel.is_calling(),
            is_undelivered: !(has_said_goodbye
                || channel.is_excused
                || channel.are_messages_acknowledged()),
            remains: Remains { peer, serial: channel.serial, held },
        })
    }
}

impl<B: Btl> Outlet<'_, B> {
    pub(super) fn send_goodbye(&mut self) -> Result<(), Blocked> {
        self.send_last_reports();
        self.send_control(Body::Goodbye {})?;
        self.channel.goodbye_end = Some(self.channel.sequence.next);
        Ok(())
    }

    /// Takes a turn after the peer's goodbye. What has not begun stays unsent.
    pub(super) fn answer_goodbye(&mut self) -> Result<(), Blocked> {
        match self.channel.goodbye_end {
            None => self.send_goodbye(),
            Some(_) if self.channel.sequence.is_overdue() => self.send_control(Body::Ack {}),
            Some(_) => Ok(()),
        }
    }
}
