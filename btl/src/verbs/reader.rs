//! A link's second queue pair, for a card whose link is faster than one queue pair can read.
//!
//! It carries only chains of gets into registered memory, and receives nothing.

use std::collections::VecDeque;

use byway_verbs::{Provider, QueuePair, Refusal};

use super::chain::{self, Chain};
use super::shared::Shared;
use crate::Token;

/// The id of each of its requests. The send queue's numbers start at 1.
pub(super) const READ: u64 = 0;

pub(super) struct Reader<P: Provider> {
    qp: QueuePair<P>,
    /// The chains in flight, oldest first, each with the slots and completion entries that it holds.
    chains: VecDeque<(Token, u32)>,
    /// Slots that no chain holds.
    slots: u32,
}

impl<P: Provider> Reader<P> {
    pub(super) fn new(qp: QueuePair<P>) -> Self {
        let slots = qp.capacity().depth;
        Self { chains: VecDeque::with_capacity(slots as usize), slots, qp }
    }

    pub(super) fn qp(&self) -> &QueuePair<P> {
        &self.qp
    }

    pub(super) fn qp_mut(&mut self) -> &mut QueuePair<P> {
        &mut self.qp
    }

    /// How many of `wanted` gets it would take now. It takes none unless it has fewer chains in flight
    /// than `others`.
    pub(super) fn room(&self, wanted: u32, others: u8, shared: &Shared<P>) -> Option<u32> {
        let most = self.qp.connection().map_or(0, |agreed| agreed.initiator_reads).min(others);
        (self.chains.len() < usize::from(most)).then_some(())?;
        chain::length(wanted, self.slots.min(shared.entries.free()))
    }

    /// Posts a chain that it has [room](Self::room) for.
    pub(super) fn read(
        &mut self,
        chain: &Chain<P>,
        token: Token,
        shared: &mut Shared<P>,
    ) -> Result<(), Refusal> {
        let count = chain.len();
        self.slots -= count;
        shared.entries.reserve(count);
        shared.counters.doorbells += 1;
        shared.counters.chained_requests += u64::from(count - 1);
        shared.counters.signalled += 1;
        self.chains.push_back((token, count));
        chain.post(&mut self.qp, READ)
    }

    /// Ends the oldest chain, which the device has completed.
    pub(super) fn retire(&mut self, shared: &mut Shared<P>) -> Option<Token> {
        let (token, count) = self.chains.pop_front()?;
        self.slots += count;
        shared.entries.release(count);
        Some(token)
    }

    pub(super) fn destroy(self, shared: &mut Shared<P>) {
        shared.entries.release(self.qp.capacity().depth - self.slots);
    }
}
