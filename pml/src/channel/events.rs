//! What the user has yet to hear about peers: who came and went, and who went with data undelivered.

use std::collections::{BTreeMap, VecDeque};

use crate::types::{Error, Event, Peer};

/// Older events give way when this many are unread.
const MAX_EVENTS: usize = 4096;
/// One error stands for them all, so a service that never looks need not keep more.
const MAX_UNDELIVERED: usize = 1024;

#[derive(Default)]
pub struct EventLog {
    events: VecDeque<Event>,
    /// Why each peer went without all that was sent to it.
    undelivered: BTreeMap<Peer, Error>,
    /// The peers whose goodbyes someone waits for, and must hear the outcome of.
    awaited: foldhash::HashSet<Peer>,
}

impl EventLog {
    pub fn record(&mut self, event: Event) {
        if self.events.len() == MAX_EVENTS {
            let count = |event| if let Event::Missed(count) = event { count } else { 1 };
            let missed = self.events.drain(..2).map(count).sum();
            self.events.push_front(Event::Missed(missed));
        }
        self.events.push_back(event);
    }

    pub fn next(&mut self) -> Option<Event> {
        self.events.pop_front().map(|event| match event {
            Event::Left(peer, why) => Event::Left(peer, self.reported(why)),
            other => other,
        })
    }

    pub fn note_undelivered(&mut self, peer: Peer, why: &Error) {
        if self.undelivered.len() < MAX_UNDELIVERED || self.awaited.contains(&peer) {
            self.undelivered.entry(peer).or_insert_with(|| why.clone());
        }
    }

    pub fn is_undelivered(&self, peer: Peer) -> bool {
        self.undelivered.contains_key(&peer)
    }

    /// Notes that the user is getting this error. A loss that it tells of is not told again.
    pub fn reported(&mut self, error: Error) -> Error {
        if let Some(peer) = error.gone_peer().filter(|peer| !self.awaited.contains(peer)) {
            self.undelivered.remove(&peer);
        }
        error
    }

    pub fn await_goodbye(&mut self, peer: Peer) {
        self.awaited.insert(peer);
    }

    /// Why a peer went without all that was sent to it, or for `None` why any peer did.
    pub fn take_undelivered(&mut self, peer: Option<Peer>) -> Option<Error> {
        let peer = peer.or_else(|| self.undelivered.keys().next().copied())?;
        self.awaited.remove(&peer);
        self.undelivered.remove(&peer)
    }
}
