//! The parts that every connection of a rail uses.

use byway_verbs::{ProtectionDomain, Provider};

use super::budget::CompletionBudget;
use super::counters::Counters;
use super::send_pool::SendPool;
use super::sizes::Sizes;
use super::worklist::Worklist;
use crate::Error;

/// The connection table lends this to a connection for the length of one call. Each part keeps its
/// own state, and none depends on another.
pub(super) struct Shared<P: Provider> {
    pub(super) buffers: SendPool<P>,
    pub(super) entries: CompletionBudget,
    pub(super) counters: Counters,
    pub(super) work: Worklist,
}

impl<P: Provider> Shared<P> {
    pub(super) fn new(domain: &ProtectionDomain<P>, sizes: &Sizes) -> Result<Self, Error> {
        let mut entries = CompletionBudget::new(sizes.shares_receives());
        entries.grow(sizes.completions - sizes.receive_buffers);
        let (buffers, work) = (SendPool::new(domain, sizes)?, Worklist::new()?);
        Ok(Self { buffers, entries, counters: Counters::default(), work })
    }
}
