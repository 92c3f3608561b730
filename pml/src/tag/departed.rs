//! What becomes of messages when a channel ends.
//!
//! The peer's unread messages can still be received. Those of peers that are known are bounded by
//! the peers' credit, but any number of guests may come and go. So past a limit, the guests whose
//! messages have waited longest lose them all, and an event says so.

use foldhash::{HashMap, HashSet};

use super::receive::{Content, Reassembly};
use super::rendezvous::Offer;
use super::send::Stage;
use super::{Messages, Task};
use crate::channel::{Base, Ended, cost};
use crate::types::{Context, Event, OpId, Peer};

impl Messages {
    /// Lets go of a channel that has ended. `severed` are the operations that depended on it.
    ///
    /// An RTS stays, to fail the receive that would have had it, unless it is a guest's with no
    /// whole message that could take its place.
    pub fn disconnect(&mut self, base: &mut Base, ended: &mut Ended, severed: &[OpId]) {
        for &id in severed {
            let is_exposed = match self.task(&base.ops, id) {
                Some(Task::Send(send)) => {
                    send.unpark(&mut base.ops);
                    // A collective tells of its own losses.
                    let is_wanted = !matches!(send.stage, Stage::Recalled | Stage::Withdrawn)
                        && !send.is_cancelled;
                    if is_wanted
                        && !matches!(send.context, Context::COLLECTIVE | Context::AGREEMENT)
                    {
                        ended.note_undelivered();
                    }
                    !send.handle.is_empty()
                }
                Some(Task::Receive(receive)) => !receive.handle.is_empty(),
                Some(Task::Part(part)) => !part.handle.is_empty(),
                _ => false,
            };
            if is_exposed {
                ended.keep(base.ops.hold(id));
            }
        }
        let returned = self.returned.iter().map(|(_, it)| base.ops[it.receive].status());
        self.abandoned +=
            returned.filter(|it| it.source == ended.peer).map(|it| cost(it.len)).sum::<usize>();
        let Some(partner) = self.partners.remove(ended.peer) else { return };
        let (mut stored, is_held) = (ended.stored, partner.is_held());
        match partner.reassembly {
            Some(Reassembly::Matched(receive, _)) => base.ops.release(receive),
            Some(Reassembly::Stored(_, status, _)) => stored -= cost(status.len),
            None => {}
        }
        self.abandoned += stored;
        for offer in partner.offers.into_values() {
            match offer {
                Offer::Stored(node) if ended.is_guest && stored == 0 => {
                    _ = self.unexpected.remove(node)
                }
                Offer::Stored(node) => {
                    self.abandoned += cost(0);
                    if let Content::Rts(rts) = &mut self.unexpected.get_mut(node).content {
                        rts.is_orphaned = true;
                    }
                }
                Offer::Claimed | Offer::Matched(_) => {}
            }
        }
        if is_held {
            self.refile(base, ended.peer);
        }
    }

    /// Discards every unread message from a peer.
    pub fn discard_messages_of(&mut self, base: &mut Base, peer: Peer) {
        self.discard_calls(base, peer);
        self.discard_all(base, |status, _| status.source == peer);
    }

    /// Keeps what forgotten peers have left within the limit.
    pub fn bound_departed(&mut self, base: &mut Base) {
        let limit = base.channels.settings().departed_limit;
        if self.abandoned <= limit {
            return;
        }
        let (mut oldest_first, mut costs) = (Vec::new(), HashMap::<Peer, usize>::default());
        for (_, message) in self.unexpected.iter() {
            let peer = message.status.source;
            if base.channels.incarnation_of(peer).is_err() {
                oldest_first.extend((!costs.contains_key(&peer)).then_some(peer));
                let len =
                    if let Content::Rts(_) = message.content { 0 } else { message.status.len };
                *costs.entry(peer).or_default() += cost(len);
            }
        }
        // Some room is made, so that the next departure does not bring the next count.
        self.abandoned = costs.values().sum();
        let mut losers = HashSet::default();
        for peer in oldest_first {
            if self.abandoned <= limit - limit / 8 {
                break;
            }
            self.abandoned -= costs[&peer];
            losers.insert(peer);
            let who = base.channels.who(peer);
            tracing::warn!("discarded what {who} left unread; see BYWAY_DEPARTED_LIMIT");
            base.channels.record(Event::Discarded(peer));
        }
        self.discard_all(base, |status, _| losers.contains(&status.source));
    }
}
