//! Tagged messages.
//!
//! | Protocol | When | How |
//! |---|---|---|
//! | Inline | The BTL's `sendi` takes it | One fragment, and no operation |
//! | Eager | Up to the rendezvous threshold, or twice that if scattered, with credit | One fragment or several, sent unasked |
//! | Rendezvous | Otherwise, or if synchronous | An RTS; the matching receive then gets the data, has it put, or has it pipelined |
//!
//! A send from a GPU first waits in [line].

mod back_pressure;
mod calls;
mod departed;
mod dropped;
mod line;
mod matching;
mod merges;
mod receive;
mod rendezvous;
mod send;
mod tuner;
mod withdrawal;

use std::collections::VecDeque;
use std::time::Instant;

use byway_btl::Btl;
use foldhash::HashMap;
use slab::Slab;

use self::back_pressure::Hold;
use self::calls::Line;
use self::dropped::Returned;
use self::matching::{Posted, Unexpected};
pub use self::merges::Merge;
use self::merges::Merges;
pub use self::receive::UnexpectedMessage;
use self::receive::{Content, Reassembly};
use self::rendezvous::{Offer, Part, Receive};
use self::send::Send;
pub use self::send::{Mode, Outgoing};
use self::tuner::ProtocolTuner;
use crate::bulk::Transfers;
use crate::channel::{Base, Rails};
use crate::op::{Continuation, Layer, Ops};
use crate::types::{OpId, Peer, PerPeer, Violation};
use crate::wire::Body;

/// This layer's state for an operation that has a continuation.
enum Task {
    Send(Send),
    /// A receive that has matched an RTS.
    Receive(Receive),
    Part(Part),
    /// It waits for the dropped receive that has this index among the [`Returned`].
    Keeper(usize),
}

/// This layer's state for one connected peer.
#[derive(Default)]
struct Partner {
    /// The eager message that is partly here.
    reassembly: Option<Reassembly>,
    /// The send of that message, if it waits to hear that the message is whole.
    unconfirmed: Option<OpId>,
    /// What has become of each RTS of the peer's that has not had its FIN, by its send.
    offers: HashMap<OpId, Offer>,
    /// The peer's [`Returned`] messages whose bytes are still on their way, by index.
    unfinished: Vec<usize>,
    /// It is made for the first long message that could come by either protocol.
    tuner: Option<Box<ProtocolTuner>>,
    /// The cost of our pending sends that nobody waits for.
    unattended: usize,
    hold: Hold,
    /// Our sends that wait for a GPU, and those behind them. Some may have ended since.
    line: VecDeque<OpId>,
}

/// An endpoint's sends and receives.
#[derive(Default)]
pub struct Messages {
    posted: Posted,
    unexpected: Unexpected<UnexpectedMessage>,
    /// How many times a message has matched a receive.
    matches: u64,
    partners: PerPeer<Partner>,
    tasks: Slab<Task>,
    returned: Slab<Returned>,
    calls: Vec<Line>,
    pub merges: Merges,
    /// The cancelled sends that stop waiting for the peer's answer at these times, earliest first.
    cancelled: VecDeque<(Instant, OpId)>,
    /// At least the cost of the unexpected messages from peers that are forgotten.
    abandoned: usize,
    /// The bytes that sends have had to copy, and still keep.
    copied: usize,
}

impl Messages {
    /// A count that grows with every match. The fast path raises no other.
    #[inline(always)]
    pub fn activity(&self) -> u64 {
        self.matches
    }

    /// Stores a task, and gives the continuation that leads to it.
    fn add_task(&mut self, task: Task) -> Continuation {
        Continuation(Layer::Tag, self.tasks.insert(task))
    }

    fn task(&mut self, ops: &Ops, id: OpId) -> Option<&mut Task> {
        Some(&mut self.tasks[ops[id].index_in(Layer::Tag)?])
    }

    /// Takes a fragment of any kind that this layer sends, other than a whole message.
    pub fn hear(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        (peer, context): (Peer, crate::types::Context),
        body: Body,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        match body {
            Body::First { label } => self.open_eager(base, context, label.status(peer), bytes),
            Body::Confirm { label, send } => {
                self.partners.of(peer).unconfirmed = Some(send);
                self.open_eager(base, context, label.status(peer), bytes)
            }
            Body::More {} => self.continue_eager(base, peer, bytes),
            Body::Rts { .. } => self.hear_rts(base, (peer, context), body, bytes),
            Body::Cts { .. } => self.hear_cts((base, transfers), peer, body, bytes),
            Body::Matched { send, receive, total } => {
                self.hear_match(base, peer, (send, receive), total)
            }
            Body::Keys { receive } => self.hear_keys(base, peer, receive, bytes),
            Body::Fin { send } => self.hear_fin(base, peer, send, false),
            Body::Withdrawn { send } => self.hear_fin(base, peer, send, true),
            Body::Withdraw { send, is_final } => {
                self.hear_withdrawal(base, peer, send, is_final != 0);
                Ok(())
            }
            _ => Err(crate::wire::GARBLED),
        }
    }

    /// Runs the continuation of an operation that is ready.
    pub fn resume<B: Btl>(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        rails: &mut Rails<B>,
        (id, index): (OpId, usize),
    ) {
        match self.tasks[index] {
            Task::Send(_) => self.resume_send(base, rails, id, index),
            Task::Receive(_) => self.resume_receive((base, transfers), rails, id, index),
            Task::Part(_) => self.resume_part(base, rails, id, index),
            Task::Keeper(returned) => {
                self.tasks.remove(index);
                base.ops.complete(id);
                self.finish_returned(base, returned);
            }
        }
    }

    /// How many messages of each peer wait for a receive.
    pub fn unread(&self) -> HashMap<Peer, u64> {
        let mut counts = HashMap::default();
        self.unexpected
            .iter()
            .for_each(|(_, it)| *counts.entry(it.status.source).or_default() += 1);
        counts
    }

    /// Whether [`shrink`](Self::shrink) is likely to free much.
    pub fn is_oversized(&self) -> bool {
        self.unexpected.is_oversized()
    }

    /// How much it keeps for operations. That is 0 once all have ended.
    #[cfg(test)]
    pub fn leftovers(&self) -> usize {
        self.tasks.len() + self.returned.len() + self.copied
    }

    /// Gives back the memory of a peak.
    pub fn shrink(&mut self) {
        self.posted.shrink();
        self.tasks.shrink_to_fit();
        self.partners.iter().for_each(|(_, partner)| partner.offers.shrink_to_fit());
        if !self.is_oversized() {
            return;
        }
        self.unexpected.shrink();
        for (node, message) in self.unexpected.iter() {
            if let Some(offer) = Self::offer_of(&mut self.partners, message) {
                *offer = Offer::Stored(node);
            }
        }
    }

    /// The record of a stored RTS, unless its channel has ended or it has been withdrawn.
    fn offer_of<'a>(
        partners: &'a mut PerPeer<Partner>,
        message: &UnexpectedMessage,
    ) -> Option<&'a mut Offer> {
        let Content::Rts(rts) = &message.content else { return None };
        let offer = partners.get(message.status.source)?.offers.get_mut(&rts.send);
        offer.filter(|_| !rts.is_orphaned)
    }
}
