//! Back-pressure on a peer that asks and does not read the answers.
//!
//! A server answers with sends that it drops, so nothing of its own makes it wait for a deaf client.
//! Once too many bytes of those have piled up, the client's messages are *held*: no receive matches
//! them until it has taken some answers. Its credit then runs out, and its sends wait.
//!
//! Two peers that held each other's messages would both wait for ever. So all of them are held only
//! if they are a guest's, since a guest has added us and never holds ours. Of any other peer, only
//! the active messages are.

use super::{Messages, Partner};
use crate::channel::{Base, cost};
use crate::types::{Context, OpId, Peer};

/// A peer's messages are held once its unattended sends cost this much, and until half is left.
const HOLD_ABOVE: usize = 64 << 20;
/// From here on, sends to it are refused.
pub const MAX_UNATTENDED: usize = 1 << 30;

/// Which of a peer's messages no receive may match for now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hold {
    #[default]
    Nothing,
    Calls,
    Everything,
}

impl Partner {
    /// The context under which a message of the peer's is filed.
    pub fn file(&self, context: Context) -> Context {
        match (self.hold, context) {
            (Hold::Everything, _) | (Hold::Calls, Context::ACTIVE) => Context::HELD,
            (_, Context::USER) if !self.unfinished.is_empty() => Context::HELD,
            _ => context,
        }
    }

    pub fn is_held(&self) -> bool {
        self.hold != Hold::Nothing || !self.unfinished.is_empty()
    }
}

impl Messages {
    /// Counts an operation against its peer, if it is a pending send, now that nobody waits for it.
    pub(super) fn mark_unattended(&mut self, base: &mut Base, id: OpId) {
        let (status, is_severed) = (base.ops[id].status(), base.ops[id].is_severed());
        let Some(send) = self.send_of(&base.ops, id).filter(|it| it.unattended == 0 && !is_severed)
        else {
            return;
        };
        send.unattended = cost(status.len);
        let (peer, partner) = (status.source, self.partners.of(status.source));
        partner.unattended += cost(status.len);
        if partner.unattended > HOLD_ABOVE && partner.hold == Hold::Nothing {
            let who = base.channels.who(peer);
            tracing::info!("holding back the messages of {who}, until it receives some of ours");
            partner.hold =
                if base.channels.is_guest(peer) { Hold::Everything } else { Hold::Calls };
            self.refile(base, peer);
        }
    }

    /// Whether a send that nobody waits for is still under way.
    pub fn has_unattended_sends(&mut self) -> bool {
        self.partners.iter().any(|(_, partner)| partner.unattended > 0)
    }

    /// Notes that an unattended send of this `cost` is over.
    pub(super) fn relieve(&mut self, base: &mut Base, peer: Peer, cost: usize) {
        let partner = self.partners.of(peer);
        partner.unattended -= cost;
        if partner.hold != Hold::Nothing && partner.unattended <= HOLD_ABOVE / 2 {
            partner.hold = Hold::Nothing;
            self.refile(base, peer);
        }
    }

    /// Files a peer's messages anew, once more or fewer of them are held. Those that are free may match.
    pub(super) fn refile(&mut self, base: &mut Base, peer: Peer) {
        let partner = self.partners.get(peer).map(|it| &*it);
        if let Some(channel) = base.channels.get(peer) {
            channel.screen(partner.is_some_and(Partner::is_held));
        }
        let file = |context| partner.map_or(context, |it| it.file(context));
        let theirs = self.unexpected.iter().filter(|(_, it)| it.status.source == peer);
        let keys = theirs.map(|(node, it)| (node, it.status.key(file(it.context))));
        for (node, key) in Vec::from_iter(keys) {
            self.unexpected.refile(node, key);
            if let Some((receive, pattern)) = self.posted.take(key) {
                let message = self.remove_unexpected(node);
                self.bind(base, receive, message, Some(pattern));
            }
        }
        base.ops.note_activity();
    }
}
