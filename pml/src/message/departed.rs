//! The unread messages of peers whose connections have ended.
//!
//! They can still be received. Those of peers that are known are bounded by the peers' credit, but
//! any number of guests may come and go. So past a limit, the guests whose messages have waited
//! longest lose them all, and an event says so.

use byway_btl::Btl;
use foldhash::HashMap;

use super::receive::Content;
use super::{Arrival, Assembly, Hold};
use crate::connection::Connection;
use crate::credit::cost;
use crate::engine::{Engine, State};
use crate::{Context, Event, Pattern, Peer};

impl Arrival {
    fn cost(&self) -> usize {
        cost(if let Content::Announced(_) = self.content { 0 } else { self.status.len })
    }
}

impl State {
    /// Accounts for the unexpected messages of a connection that has ended.
    ///
    /// An announcement stays, to fail the receive that would have had it, unless it is a guest's
    /// with no whole message that could take its place.
    pub fn abandon_messages(&mut self, connection: &mut Connection, is_guest: bool) {
        if let Some(Assembly::Stored(_, status, _)) = connection.assembly.take() {
            connection.ledger.unstore(status.len);
        }
        if is_guest && connection.ledger.stored() == 0 {
            connection.announced.drain().for_each(|(_, node)| _ = self.unexpected.remove(node));
        }
        self.abandoned += connection.ledger.stored() + connection.announced.len() * cost(0);
        if connection.hold != Hold::Nothing {
            self.hold_messages(connection.peer, Hold::Nothing);
        }
    }
}

impl<B: Btl> Engine<B> {
    /// Discards every unread message from a peer.
    pub(crate) fn discard_messages_of(&mut self, peer: Peer) {
        self.discard_calls(peer);
        Context::all().for_each(|context| self.discard_all(context.pattern(Pattern::from(peer))));
    }

    /// Keeps what forgotten peers have left within the limit.
    pub(crate) fn bound_departed(&mut self) {
        let limit = self.settings().departed_limit;
        let State { abandoned, unexpected, peers, .. } = &mut self.state;
        if *abandoned <= limit {
            return;
        }
        let (mut oldest_first, mut costs) = (Vec::new(), HashMap::<Peer, usize>::default());
        for (_, arrival) in unexpected.iter() {
            let peer = arrival.status.source;
            if peers.known(peer).is_err() {
                oldest_first.extend((!costs.contains_key(&peer)).then_some(peer));
                *costs.entry(peer).or_default() += arrival.cost();
            }
        }
        // Some room is made, so that the next departure does not bring the next count.
        let mut left: usize = costs.values().sum();
        let mut losers = Vec::new();
        for peer in oldest_first {
            if left <= limit - limit / 8 {
                break;
            }
            left -= costs[&peer];
            losers.push(peer);
        }
        *abandoned = left;
        let doomed = foldhash::HashSet::from_iter(losers.iter().copied());
        let theirs = unexpected.iter().filter(|(_, it)| doomed.contains(&it.status.source));
        for node in Vec::from_iter(theirs.map(|(node, _)| node)) {
            let arrival = self.state.remove_arrival(node);
            self.state.discard(arrival);
        }
        for peer in losers {
            tracing::warn!("discarded what {peer} left unread; see BYWAY_DEPARTED_LIMIT");
            self.record(Event::Discarded(peer));
        }
    }
}
