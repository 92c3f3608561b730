//! The shared receive queue, whose buffers serve every link.
//!
//! Used buffers gather in a chain, which is posted with one doorbell once it holds more than the
//! links' windows can spare. So a buffer is never missing for a credit that has been returned.
//!
//! A software sender that is stopped between two packets of a frame keeps one buffer indefinitely.
//! So where the queue is deep enough, it grows to have more buffers than there are links.

use byway_verbs::{
    Completion, PostError, ProtectionDomain, Provider, ReceiveCapacity, ReceiveChain,
    SharedReceiveQueue,
};

use super::budget::CompletionBudget;
use super::pool::{Buffer, Pool};
use super::port::fault;
use super::sizes::Sizes;
use crate::Error;

/// Marks the id of a receive, since a failed completion has no opcode. The low bits of the id are
/// the index of its buffer.
const RECEIVE: u64 = 1 << 63;
/// The buffers that a growing queue has beyond one for each link.
const HEADROOM: usize = 128;
/// The buffers that one registration adds.
const GROWTH: usize = 32;

#[inline(always)]
pub(super) fn is_receive(completion: &Completion) -> bool {
    completion.id() & RECEIVE != 0
}

/// How a device has failed its receive queue, which is fatal to the rail.
#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("it completed a receive that was never posted")]
    UnknownId,
    #[error("cannot post receives: {0}")]
    Refused(PostError),
}

pub(super) struct ReceiveQueue<P: Provider> {
    queue: SharedReceiveQueue<P>,
    /// Every buffer, whether it is posted or used.
    buffers: Vec<Buffer>,
    used: ReceiveChain,
    /// The most buffers that the queue can hold.
    depth: usize,
    pool: Pool<P>,
}

impl<P: Provider> ReceiveQueue<P> {
    pub(super) fn new(domain: &ProtectionDomain<P>, sizes: &Sizes) -> Result<Self, Error> {
        let capacity = ReceiveCapacity { depth: sizes.receive_depth, entries: 1 };
        let mut receives = Self {
            queue: SharedReceiveQueue::new(domain, capacity)?,
            buffers: Vec::new(),
            used: ReceiveChain::new(sizes.spare_receives as usize + 1),
            depth: sizes.receive_depth as usize,
            pool: Pool::new(domain, sizes.frame),
        };
        receives.grow(sizes.receive_buffers as usize)?;
        Ok(receives)
    }

    pub(super) fn queue(&self) -> &SharedReceiveQueue<P> {
        &self.queue
    }

    /// The most buffers that it may come to have for this many links.
    pub(super) fn buffers_for(&self, links: usize) -> usize {
        self.buffers.len().max(self.depth.min(links + HEADROOM + GROWTH))
    }

    /// Adds buffers if this many links need more, and the queue and `entries` have room for them.
    pub(super) fn provide_for(
        &mut self,
        links: usize,
        entries: &mut CompletionBudget,
    ) -> Result<(), Error> {
        if self.buffers.len() + GROWTH <= self.buffers_for(links) && entries.has(GROWTH as u32) {
            self.grow(GROWTH)?;
            entries.reserve(GROWTH as u32);
        }
        Ok(())
    }

    fn grow(&mut self, count: usize) -> Result<(), Error> {
        let known = self.buffers.len();
        self.pool.grow(count, &mut self.buffers)?;
        let receives = (RECEIVE..).zip(self.buffers.iter().map(|buffer| [*buffer.entry()]));
        // SAFETY: the pool is writable, and goes only with the BTL, which then polls no more.
        unsafe { self.queue.post(receives.skip(known)) }
            .map_err(|error| fault(self.pool.device(), Fault::Refused(error)))
    }

    /// Lends `read` the buffer of a completed receive, and then has the buffer posted again.
    #[inline(always)]
    pub(super) fn complete(&mut self, id: u64, read: impl FnOnce(&[u8])) -> Result<(), Fault> {
        let buffer = self.buffers.get(id as u32 as usize).ok_or(Fault::UnknownId)?;
        self.used.push(id, buffer.entry());
        read(buffer.bytes());
        if self.used.is_full() { self.post_used() } else { Ok(()) }
    }

    #[inline(never)]
    fn post_used(&mut self) -> Result<(), Fault> {
        // SAFETY: as in `grow`, and a buffer is not empty.
        unsafe { self.queue.post_chain(&mut self.used) }.map_err(Fault::Refused)
    }
}
