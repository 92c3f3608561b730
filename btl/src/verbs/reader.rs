//! A link's second queue pair, for a card whose link is faster than one queue pair can read.
//!
//! It carries only gets into registered memory, all signalled, and receives nothing.

use std::collections::VecDeque;

use byway_verbs::{Operation, Provider, QueuePair, Refusal, RemoteAddress, SendFlags, Sge};

use super::shared::Shared;
use crate::Token;

/// The id of each of its requests. The send queue's numbers start at 1.
pub(super) const READ: u64 = 0;
/// A few reads cover a round trip, since only long ones come here.
pub(super) const DEPTH: u32 = 7;

pub(super) struct Reader<P: Provider> {
    qp: QueuePair<P>,
    /// The gets in flight, oldest first. Each has reserved a completion entry.
    tokens: VecDeque<Token>,
}

impl<P: Provider> Reader<P> {
    pub(super) fn new(qp: QueuePair<P>) -> Self {
        Self { tokens: VecDeque::with_capacity(qp.capacity().depth as usize), qp }
    }

    pub(super) fn qp(&self) -> &QueuePair<P> {
        &self.qp
    }

    pub(super) fn qp_mut(&mut self) -> &mut QueuePair<P> {
        &mut self.qp
    }

    /// Whether it can take a read, and has fewer in flight than `others`.
    pub(super) fn is_freer_than(&self, others: u8, shared: &Shared<P>) -> bool {
        let most = self.qp.connection().map_or(0, |agreed| agreed.initiator_reads).min(others);
        self.tokens.len() < usize::from(most).min(self.qp.capacity().depth as usize)
            && shared.entries.has(1)
    }

    pub(super) fn read(
        &mut self,
        (into, from): (Sge, RemoteAddress),
        token: Token,
        shared: &mut Shared<P>,
    ) -> Result<(), Refusal> {
        shared.entries.reserve(1);
        shared.counters.doorbells += 1;
        shared.counters.signalled += 1;
        self.tokens.push_back(token);
        self.qp.post(READ, SendFlags::SIGNALLED, Operation::Read { into: &[into], from })
    }

    /// Ends the oldest get, which the device has completed.
    pub(super) fn retire(&mut self, shared: &mut Shared<P>) -> Option<Token> {
        self.tokens.pop_front().inspect(|_| shared.entries.release(1))
    }

    pub(super) fn destroy(self, shared: &mut Shared<P>) {
        shared.entries.release(self.tokens.len() as u32);
    }
}
