//! Back-pressure on a peer that asks and does not read the answers.
//!
//! A server answers with sends that it drops, so nothing of its own makes it wait for a deaf client.
//! Once too many bytes of those have piled up, the client's messages are *held*: no receive matches
//! them until it has taken some answers. Its credit then runs out, and its sends wait.
//!
//! Two peers that held each other's messages would both wait for ever. So all of them are held only
//! if they are a guest's, since a guest has added us and never holds ours. Of any other peer, only
//! the active messages are.

use byway_btl::Btl;

use crate::credit::cost;
use crate::engine::{Engine, State};
use crate::request::Sequel;
use crate::{Context, Peer, RequestId};

/// A peer's messages are held once its unattended sends cost this much, and until half is left.
const HOLD_ABOVE: usize = 64 << 20;
/// From here on, sends to it are refused.
pub const MAX_UNATTENDED: usize = 1 << 30;

/// Which of a peer's messages no receive may match for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Nothing,
    Calls,
    Everything,
}

impl Hold {
    /// The context under which a message of the peer's is filed.
    pub fn file(self, context: Context) -> Context {
        match (self, context) {
            (Self::Everything, _) | (Self::Calls, Context::ACTIVE) => Context::HELD,
            _ => context,
        }
    }
}

impl<B: Btl> Engine<B> {
    /// Counts a request against its peer, if it is a pending send, now that nobody waits for it.
    pub(super) fn mark_unattended(&mut self, id: RequestId) {
        let request = &mut self.state.requests[id];
        let peer = request.status.source;
        if request.extras.sequel != Sequel::Send || request.extras.unattended > 0 {
            return;
        }
        let Some(connection) = self.state.peers.connection(peer) else { return };
        request.extras.unattended = cost(request.status.len);
        connection.unattended += request.extras.unattended;
        if connection.unattended > HOLD_ABOVE && connection.hold == Hold::Nothing {
            tracing::info!("holding back the messages of {peer}, until it receives some of ours");
            let hold = if self.is_guest(peer) { Hold::Everything } else { Hold::Calls };
            self.state.hold_messages(peer, hold);
        }
    }
}

impl State {
    /// Notes that an unattended send of this `cost` is over.
    pub fn relieve(&mut self, peer: Peer, cost: usize) {
        let Some(connection) = self.peers.connection(peer) else { return };
        connection.unattended -= cost;
        if connection.hold != Hold::Nothing && connection.unattended <= HOLD_ABOVE / 2 {
            self.hold_messages(peer, Hold::Nothing);
        }
    }

    /// Holds back these of a peer's messages, and lets the others match.
    pub fn hold_messages(&mut self, peer: Peer, hold: Hold) {
        if let Some(connection) = self.peers.connection(peer) {
            connection.hold = hold;
            connection.sequence.screen(hold != Hold::Nothing);
        }
        let theirs = self.unexpected.iter().filter(|(_, it)| it.status.source == peer);
        let keys = theirs.map(|(node, it)| (node, it.key(hold.file(it.context))));
        for (node, key) in Vec::from_iter(keys) {
            self.unexpected.refile(node, key);
            if let Some(receive) = self.posted.take(key) {
                let arrival = self.remove_arrival(node);
                self.bind(receive, arrival);
            }
        }
        self.activity += 1;
    }
}
