//! The receive buffers: on one queue that serves every link, or where the device has no such queue
//! that is safe to use, on each queue pair's own.
//!
//! Used buffers gather in a chain, which is posted once it holds more than the links' windows can
//! spare. So a buffer is never missing for a credit that has been returned.
//!
//! A software sender that is stopped between two packets of a frame keeps one buffer indefinitely.
//! So where a shared queue is deep enough, it grows to have more buffers than there are links.

use std::iter;
use std::ops::Range;

use byway_verbs::{
    Completion, PostError, ProtectionDomain, Provider, ReceiveCapacity, ReceiveChain, Receives,
    SharedReceiveQueue,
};

use super::budget::CompletionBudget;
use super::pool::{Buffer, Pool};
use super::port::fault;
use super::sizes::Sizes;
use super::table::ConnectionTable;
use crate::{Error, Link};

/// Marks the id of a receive, since a failed completion has no opcode. The low 32 bits of the id are
/// the index of its buffer. The bits between name the link, if the buffer is that link's own.
const RECEIVE: u64 = 1 << 63;
/// The buffers that a growing queue has beyond one for each link.
const HEADROOM: usize = 128;
/// The buffers that one registration adds to it.
const GROWTH: usize = 32;

#[inline(always)]
pub(super) fn is_receive(completion: &Completion) -> bool {
    completion.id() & RECEIVE != 0
}

fn owner(id: u64) -> Link {
    Link(((id & !RECEIVE) >> 32) as u32)
}

/// How a device has failed its receive queue, which is fatal to the rail.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("it completed a receive that was never posted")]
    UnknownId,
    #[error("cannot post receives: {0}")]
    Refused(PostError),
}

#[cold]
#[inline(never)]
fn fail<P: Provider>(error: Fault, table: &mut ConnectionTable<P>) {
    table.fail_device(fault(table.port().device(), error));
}

enum Queues<P: Provider> {
    Shared(SharedReceiveQueue<P>),
    /// The indices of each link's buffers, which pass to the next link of the same number.
    Own(Vec<Range<usize>>),
}

pub(super) struct ReceiveQueue<P: Provider> {
    queues: Queues<P>,
    /// Every buffer, whether it is posted or used.
    buffers: Vec<Buffer>,
    used: ReceiveChain,
    sizes: Sizes,
    pool: Pool<P>,
}

impl<P: Provider> ReceiveQueue<P> {
    pub(super) fn new(domain: &ProtectionDomain<P>, sizes: &Sizes) -> Result<Self, Error> {
        let capacity = ReceiveCapacity { depth: sizes.receive_depth, entries: 1 };
        let mut receives = Self {
            queues: match sizes.shares_receives() {
                true => Queues::Shared(SharedReceiveQueue::new(domain, capacity)?),
                false => Queues::Own(Vec::new()),
            },
            buffers: Vec::new(),
            used: ReceiveChain::new(sizes.spare_receives as usize + 1),
            sizes: *sizes,
            pool: Pool::new(domain, sizes.frame),
        };
        if sizes.shares_receives() {
            receives.grow(sizes.receive_buffers as usize)?;
        }
        Ok(receives)
    }

    /// The buffers that there should be once a link is added.
    pub(super) fn buffers_with(&self, link: Link) -> usize {
        let (known, index) = (self.buffers.len(), link.0 as usize);
        let added = match &self.queues {
            Queues::Own(links) if index < links.len() => 0,
            Queues::Own(_) => self.sizes.own_receives(link) as usize,
            Queues::Shared(_) => {
                let most = (self.sizes.receive_depth as usize).min(index + 1 + HEADROOM + GROWTH);
                if known + GROWTH <= most { GROWTH } else { 0 }
            }
        };
        known + added
    }

    /// Adds the buffers that a new link calls for, and says where its queue pair is to receive.
    pub(super) fn provide_for(
        &mut self,
        link: Link,
        entries: &mut CompletionBudget,
    ) -> Result<Receives<'_, P>, Error> {
        let added = self.buffers_with(link) - self.buffers.len();
        if added > 0 && entries.can_spare(added as u32) {
            self.grow(added)?;
            entries.set_aside(added as u32);
        }
        match &self.queues {
            Queues::Shared(queue) => Ok(Receives::Shared(queue)),
            Queues::Own(links) => match links.get(link.0 as usize) {
                Some(own) => {
                    Ok(Receives::Own(ReceiveCapacity { depth: own.len() as u32, entries: 1 }))
                }
                None => {
                    let count = links.len();
                    let why = format_args!("its completion queue has room for only {count} links");
                    Err(fault(self.pool.device(), why))
                }
            },
        }
    }

    fn grow(&mut self, count: usize) -> Result<(), Error> {
        let known = self.buffers.len();
        self.pool.grow(count, &mut self.buffers)?;
        match &mut self.queues {
            Queues::Own(links) => links.push(known..known + count),
            Queues::Shared(queue) => {
                let receives = (RECEIVE..).zip(self.buffers.iter().map(|it| [*it.entry()]));
                // SAFETY: the pool is writable, and goes only with the BTL, which then polls no more.
                unsafe { queue.post(receives.skip(known)) }
                    .map_err(|error| fault(self.pool.device(), Fault::Refused(error)))?;
            }
        }
        Ok(())
    }

    /// Posts a new link's own buffers, if it has any.
    pub(super) fn fill(&mut self, link: Link, table: &mut ConnectionTable<P>) {
        if let Queues::Own(links) = &self.queues {
            let receives = links[link.0 as usize].clone().map(|index| {
                (RECEIVE | u64::from(link.0) << 32 | index as u64, [*self.buffers[index].entry()])
            });
            // SAFETY: as in `grow`, and the link that last had these buffers is destroyed.
            unsafe { table.post_receives(link, receives) };
        }
    }

    /// Lends `read` the buffer of a completed receive, and then has the buffer posted again.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        id: u64,
        table: &mut ConnectionTable<P>,
        read: impl FnOnce(&[u8], &mut ConnectionTable<P>),
    ) {
        let Some(buffer) = self.buffers.get(id as u32 as usize) else {
            return fail(Fault::UnknownId, table);
        };
        self.used.push(id, buffer.entry());
        read(buffer.bytes(), table);
        if self.used.is_full() {
            self.post_used(table);
        }
    }

    /// Posts the used buffers again, but for those of a link that has stopped or gone.
    #[inline(never)]
    pub(super) fn post_used(&mut self, table: &mut ConnectionTable<P>) {
        if let Queues::Shared(queue) = &mut self.queues {
            // SAFETY: as in `grow`, and a buffer is not empty.
            let posted = unsafe { queue.post_chain(&mut self.used) };
            return posted.unwrap_or_else(|error| fail(Fault::Refused(error), table));
        }
        let mut used = self.used.drain().peekable();
        while let Some(link) = used.peek().map(|&(id, _)| owner(id)) {
            let mut run = iter::from_fn(|| used.next_if(|&(id, _)| owner(id) == link));
            // SAFETY: as in `grow`.
            unsafe { table.post_receives(link, &mut run) };
            run.for_each(drop);
        }
    }
}
