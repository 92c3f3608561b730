//! An origin's synchronisation: flushes, and locks, whose release begins with one.

use std::sync::atomic::{Ordering, fence};

use byway_btl::{Btl, Convertor};
use foldhash::HashSet;

use super::{AttachmentId, KeyId, LockKind};
use crate::connection::Connection;
use crate::engine::{Engine, State};
use crate::header::Body;
use crate::request::{Awaits, Requests, Sequel};
use crate::transfer::{Far, Motion, Transfer};
use crate::{Peer, RequestId, Result};

/// The puts and accumulates to one peer that a flush must cover.
#[derive(Default)]
pub struct Puts {
    pub started: u64,
    /// How many of those are known to be visible.
    flushed: u64,
    /// Of those that are not, some went by RDMA.
    pub some_direct: bool,
    /// Of those that are not, some went in fragments.
    pub some_emulated: bool,
    /// The transfers by RDMA that flush themselves, so that they can be redone if a lane is lost.
    pub held: usize,
    /// An earlier connection lost some, and no flush has reported that.
    pub has_lost: bool,
    /// The unlocks that are held back, each with the earlier accesses that have yet to end.
    unlocks: Vec<(RequestId, HashSet<RequestId>)>,
}

impl Puts {
    /// Notes that the first `count` are visible.
    pub fn mark_flushed(&mut self, count: u64) {
        self.flushed = self.flushed.max(count);
        if self.are_flushed() {
            (self.some_direct, self.some_emulated) = (false, false);
        }
    }

    /// Notes that an access is over, and lets go of the unlocks that waited only for it.
    pub fn end_access(&mut self, access: RequestId, requests: &mut Requests) {
        self.unlocks.retain_mut(|(unlock, earlier)| {
            earlier.remove(&access);
            earlier.is_empty().then(|| requests.release(*unlock)).is_none()
        });
    }

    #[inline(always)]
    pub fn are_flushed(&self) -> bool {
        self.flushed == self.started
    }
}

/// What the peer is told once a flush is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Afterwards {
    Nothing,
    Detach(KeyId),
    Unlock(KeyId, RequestId),
}

impl Afterwards {
    pub fn word(self) -> Option<Body> {
        match self {
            Self::Nothing => None,
            Self::Detach(key) => Some(Body::Detach { key }),
            Self::Unlock(key, request) => Some(Body::Unlock { key, request }),
        }
    }
}

impl State {
    pub(super) fn start_flush(
        &mut self,
        connection: &mut Connection,
        then: Afterwards,
    ) -> RequestId {
        let sequel = Sequel::Flush { puts: connection.puts.started, then };
        let (id, _) = self.requests.start_operation(connection, Convertor::EMPTY, sequel);
        let flush =
            Transfer::new((connection.peer, id), Motion::Flush, 0..0, (Far::Nowhere, Vec::new()));
        self.start_transfer(connection, flush);
        id
    }
}

impl<B: Btl> Engine<B> {
    /// Makes the stores to mapped windows visible before any later load.
    #[inline(always)]
    fn fence_stores(&mut self) {
        if self.has_unfenced_stores {
            self.has_unfenced_stores = false;
            fence(Ordering::SeqCst);
        }
    }

    /// Whether every operation on the peer's windows is complete at both ends. A flush is then over.
    #[inline(always)]
    pub fn is_flushed(&mut self, peer: Peer) -> bool {
        let connection = self.state.peers.connection(peer);
        let is_flushed = connection
            .is_some_and(|it| it.operations == 0 && it.puts.are_flushed() && !it.puts.has_lost);
        self.fence_stores();
        is_flushed
    }

    /// Starts a flush, which is complete when every earlier put and accumulate is visible at the peer.
    pub fn flush(&mut self, peer: Peer) -> Result<Option<RequestId>> {
        self.fence_stores();
        if self.state.peers.connection(peer).is_none() {
            return self.state.peers.known(peer)?.failure.clone().map_or(Ok(None), |it| Err(*it));
        }
        if self.state.peers.connection(peer).is_some_and(|it| it.puts.are_flushed()) {
            return Ok(None);
        }
        let start = |state: &mut State, connection: &mut _| {
            state.start_flush(connection, Afterwards::Nothing)
        };
        self.operate(peer, start).map(Some)
    }

    /// The peers that have puts or accumulates to flush.
    pub fn unflushed_peers(&mut self) -> Vec<Peer> {
        self.fence_stores();
        let mut peers: Vec<_> = self.state.peers.connected().collect();
        peers.retain(|&peer| {
            self.state.peers.connection(peer).is_some_and(|it| !it.puts.are_flushed())
        });
        peers
    }

    /// Starts a flush that the peer answers only once it has every earlier fragment too.
    pub(crate) fn start_round_trip(&mut self, peer: Peer) -> Result<RequestId> {
        self.operate(peer, |state, connection| {
            connection.puts.started += 1;
            connection.puts.some_emulated = true;
            state.start_flush(connection, Afterwards::Nothing)
        })
    }

    /// The error with which a peer went while puts were unflushed, since this last said so.
    pub fn take_lost_puts(&mut self, peer: Peer) -> Result<()> {
        self.state.peers.connection(peer).into_iter().for_each(|it| it.puts.has_lost = false);
        let lost = self.state.peers.known(peer).ok().and_then(|known| known.lost_puts.take());
        lost.map_or(Ok(()), |why| Err(self.state.requests.undelivered.reported(*why)))
    }

    /// The error of the first peer to have gone with puts unflushed, since this last said so.
    pub fn take_any_lost_puts(&mut self) -> Result<()> {
        let Some(why) = self.lost_puts.take() else { return Ok(()) };
        why.gone_peer().map(|peer| self.take_lost_puts(peer));
        Err(self.state.requests.undelivered.reported(why))
    }

    pub(crate) fn note_lost_puts(&mut self, connection: &Connection, why: &crate::Error) {
        if !connection.puts.are_flushed() {
            self.lost_puts.get_or_insert_with(|| why.clone());
            if let Ok(known) = self.state.peers.known(connection.peer) {
                known.lost_puts.get_or_insert_with(|| why.clone().into());
            }
        }
    }

    /// The pending operations that have a buffer, on one peer's windows or on all.
    pub fn pending_accesses(&mut self, peer: Option<Peer>) -> Vec<RequestId> {
        let has_none = |peer| self.state.peers.connection(peer).is_none_or(|it| it.operations == 0);
        if peer.is_some_and(has_none) {
            return Vec::new();
        }
        let mut pending = self.state.requests.pending(|its| peer.is_none_or(|peer| peer == its));
        pending.retain(|&id| {
            let request = &self.state.requests[id];
            matches!(request.extras.sequel, Sequel::Access(_)) && request.buffer.remaining() > 0
        });
        pending
    }

    /// Asks for a lock. It is held if the request succeeds and the attachment has not ended, and
    /// must be [unlocked](Self::unlock) in any case.
    pub fn lock(&mut self, id: AttachmentId, kind: LockKind) -> Result<RequestId> {
        self.check_attached(id)?;
        let attachment = self.state.attachment(id);
        let (owner, key, is_exclusive) =
            (attachment.owner, attachment.key, kind == LockKind::Exclusive);
        self.operate(owner, |state, connection| {
            let request = state.start_using(connection, id, Convertor::EMPTY);
            state.requests[request].awaits = Awaits::Word;
            connection.reply(
                Body::Lock { key, request, is_exclusive: is_exclusive.into() },
                &mut state.agenda,
            );
            request
        })
    }

    /// Starts a flush, after which the lock that `request` asked for is released or no longer wanted.
    /// That also waits for earlier gets, which could otherwise read under the next holder's lock.
    pub fn unlock(&mut self, id: AttachmentId, request: RequestId) -> Result<RequestId> {
        self.fence_stores();
        let attachment = self.state.attachment(id);
        // The lock went with the connection, whatever has become of the peer since.
        if let Some(why) = attachment.ended.as_ref().filter(|why| why.gone_peer().is_some()) {
            return Err(why.clone());
        }
        let (owner, then) = (attachment.owner, Afterwards::Unlock(attachment.key, request));
        let accesses = self.pending_accesses(Some(owner));
        self.operate(owner, |state, connection| {
            let flush = state.start_flush(connection, then);
            if !accesses.is_empty() {
                state.requests[flush].holds += 1;
                connection.puts.unlocks.push((flush, accesses.into_iter().collect()));
            }
            flush
        })
    }
}
