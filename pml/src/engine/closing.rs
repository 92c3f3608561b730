//! Ending connections in good order, and telling the user of whatever that could not deliver.
//!
//! ```text
//! one end   -> Goodbye   once its operations are over
//! other end -> Goodbye   at once, or an Ack if it has said its own
//! one end      hangs up
//! ```
//!
//! An end hangs up only when it has the peer's goodbye, and its own is acknowledged. So a hang-up
//! that follows a goodbye is a receipt for everything, and any other may have lost something.

use std::collections::BTreeMap;

use byway_btl::Btl;

use super::{Engine, State};
use crate::connection::{Connection, Farewell, Phase};
use crate::dispatch::{Blocked, Dispatch};
use crate::header::Body;
use crate::request::Sequel;
use crate::{Context, Error, Peer, RequestId, Result};

/// One error stands for them all, so a service that never looks need not keep more.
const MAX_UNDELIVERED: usize = 1024;

/// The peers that have gone without all that was sent to them, while the user has yet to hear so.
#[derive(Default)]
pub struct Undelivered {
    losses: BTreeMap<Peer, Error>,
    /// The peers whose goodbyes someone waits for, and must hear the outcome of.
    awaited: foldhash::HashSet<Peer>,
}

impl Undelivered {
    fn note(&mut self, peer: Peer, why: &Error) {
        if self.losses.len() < MAX_UNDELIVERED || self.awaited.contains(&peer) {
            self.losses.entry(peer).or_insert_with(|| why.clone());
        }
    }

    /// Notes that the user is getting this error, which may be the news of a loss.
    pub fn reported(&mut self, error: Error) -> Error {
        if let Some(peer) = error.gone_peer().filter(|peer| !self.awaited.contains(peer)) {
            self.losses.remove(&peer);
        }
        error
    }
}

impl State {
    pub fn hear_goodbye(&mut self, connection: &mut Connection) {
        if connection.farewell == Farewell::Said {
            connection.sequence.make_overdue();
        }
        (connection.farewell, connection.express) = (Farewell::Heard, 0);
        connection.schedule(&mut self.agenda);
        self.unmap_windows_of(connection.peer);
    }
}

impl<B: Btl> Dispatch<'_, B> {
    pub fn send_goodbye(&mut self) -> Result<(), Blocked> {
        self.send_control(Body::Goodbye {})?;
        self.connection.goodbye_end = Some(self.connection.sequence.next);
        Ok(())
    }

    /// Takes a turn after the peer's goodbye. What has not begun stays unsent.
    pub fn answer_goodbye(&mut self) -> Result<(), Blocked> {
        self.finish_completed_transfers();
        match self.connection.goodbye_end {
            None => self.send_goodbye(),
            Some(_) if self.connection.sequence.is_overdue() => self.send_control(Body::Ack {}),
            Some(_) => Ok(()),
        }
    }
}

impl<B: Btl> Engine<B> {
    /// Starts an orderly end: the peer is told once everything sent to it is delivered.
    pub(crate) fn say_goodbye(&mut self, peer: Peer) {
        self.state.requests.undelivered.awaited.insert(peer);
        let Some(connection) = self.state.peers.connection(peer) else { return };
        if matches!(connection.phase, Phase::Dialing) && connection.operations == 0 {
            self.disconnect(peer, Error::PeerLeft(peer));
        } else if connection.farewell == Farewell::None {
            (connection.farewell, connection.express) = (Farewell::Wanted, 0);
            connection.schedule(&mut self.state.agenda);
            self.state.unmap_windows_of(peer);
        }
    }

    pub(crate) fn has_connection(&mut self, peer: Peer) -> bool {
        self.state.peers.connection(peer).is_some()
    }

    /// Records what a connection that is ending may not have delivered.
    pub(super) fn note_undelivered(&mut self, connection: &Connection, why: &Error) {
        let requests = &mut self.state.requests;
        let is_outgoing = |&id: &RequestId| match requests[id].extras.sequel {
            // A collective tells of its own losses.
            Sequel::Send => requests[id].context != Context::COLLECTIVE,
            Sequel::Access(_) => !connection.puts.are_flushed(),
            _ => false,
        };
        if (connection.farewell != Farewell::Heard && connection.has_unconfirmed())
            || requests.pending(|peer| peer == connection.peer).iter().any(is_outgoing)
        {
            requests.undelivered.note(connection.peer, why);
        }
    }

    /// Records that a send to `peer` was refused, and dropped before anyone had seen why.
    pub fn note_unseen_refusal(&mut self, peer: Peer, why: &Error) {
        // That a guest has left is told by its event.
        if !matches!(why, Error::UnknownPeer(_)) {
            tracing::warn!("a send that was dropped has failed: {why}");
            self.state.requests.undelivered.note(peer, why);
        }
    }

    /// Forgets a peer, and cuts its connection if it still has one. This fails if the peer has gone
    /// without all that was sent to it, and the user has yet to hear so.
    pub(crate) fn remove_peer(&mut self, peer: Peer) -> Result<()> {
        let cause = "this endpoint cut it off".into();
        self.disconnect(peer, Error::PeerLost { peer, cause });
        self.state.peers.forget(peer);
        let undelivered = &mut self.state.requests.undelivered;
        undelivered.awaited.remove(&peer);
        undelivered.losses.remove(&peer).map_or(Ok(()), Err)
    }

    /// Forgets a peer at once, with whatever is on its way to it and its unread messages.
    pub fn cut_off(&mut self, peer: Peer) {
        // The caller has chosen the loss.
        let _ = self.remove_peer(peer);
        self.discard_messages_of(peer);
    }

    /// Refuses new connections, says goodbye on the others, and returns their peers. It listens on,
    /// since one of those may need a detour for its control channel.
    pub(crate) fn begin_closing(&mut self) -> Vec<Peer> {
        self.is_closing = true;
        let peers: Vec<Peer> = self.state.peers.connected().collect();
        peers.iter().for_each(|&peer| self.say_goodbye(peer));
        peers
    }

    /// Cuts every connection that is left, fails every request, and ends every key. This fails as
    /// [`remove_peer`](Self::remove_peer) does, for the first such peer.
    pub(crate) fn finish_closing(&mut self) -> Result<()> {
        self.switchboard.stop_listening();
        let loss = self.state.requests.undelivered.losses.pop_first();
        for peer in self.state.peers.connected().collect::<Vec<_>>() {
            self.disconnect(peer, Error::Closed);
        }
        self.fail_requests(|_| true, &Error::Closed);
        self.state.abandon_postponed();
        self.revoke_all_keys();
        self.deal_with_incidents();
        loss.map_or(Ok(()), |(_, why)| Err(why))
    }

    /// Whether a send that nobody waits for is still under way.
    pub(crate) fn has_unattended_sends(&mut self) -> bool {
        self.state.peers.connections().any(|connection| connection.unattended > 0)
    }

    /// Starts a round trip behind whatever a peer may not have yet, for each such peer.
    pub(crate) fn confirm_deliveries(&mut self) -> Vec<RequestId> {
        let doubtful = self.state.peers.connections().filter(|it| it.has_unconfirmed());
        let peers = Vec::from_iter(doubtful.map(|connection| connection.peer));
        peers.into_iter().filter_map(|peer| self.start_round_trip(peer).ok()).collect()
    }
}
