//! The shared receive queue, whose buffers serve every link.
//!
//! A buffer is either posted or free. Free ones are posted together, with one doorbell, once there
//! are more than the links' windows can spare, and so before their credits can leave.

use byway_verbs::{
    Completion, Opcode, PostError, ProtectionDomain, Provider, QpNumber, ReceiveCapacity,
    SharedReceiveQueue,
};

use super::pool::{Buffer, Pool};
use super::sizes::Sizes;

/// Marks the id of a receive, since a failed completion has no opcode.
const RECEIVE: u64 = 1 << 63;

#[inline(always)]
pub(super) fn is_receive(completion: &Completion) -> bool {
    completion.id() & RECEIVE != 0
}

/// What the completion of a frame says.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) qp: QpNumber,
    pub(super) buffer: u32,
    pub(super) len: u32,
    pub(super) credits: u32,
}

impl Arrival {
    #[inline(always)]
    pub(super) fn of(completion: &Completion) -> Option<Self> {
        if !completion.succeeded() || completion.opcode() != Opcode::Receive {
            return None;
        }
        let (buffer, len) = (completion.id() as u32, completion.byte_len());
        Some(Self { qp: completion.qp(), buffer, len, credits: completion.immediate()? })
    }
}

pub(super) struct ReceiveQueue<P: Provider> {
    pub(super) queue: SharedReceiveQueue<P>,
    pool: Pool<P>,
    /// How many buffers may stay free.
    spare: usize,
}

impl<P: Provider> ReceiveQueue<P> {
    /// Makes the queue, with nothing posted yet.
    pub(super) fn new(domain: &ProtectionDomain<P>, sizes: &Sizes) -> byway_verbs::Result<Self> {
        let capacity = ReceiveCapacity { depth: sizes.receive_buffers, entries: 1 };
        Ok(Self {
            queue: SharedReceiveQueue::new(domain, capacity)?,
            pool: Pool::new(domain, sizes.receive_buffers, sizes.frame)?,
            spare: sizes.spare_receives as usize,
        })
    }

    /// Frees the buffer of a completed receive, and lends the frame in it if it has one.
    #[inline(always)]
    pub(super) fn complete(&mut self, buffer: u32, len: u32) -> Option<&[u8]> {
        let buffer = self.pool.find(buffer)?;
        self.pool.give_back(buffer);
        // SAFETY: the receive is over, and the borrow keeps the buffer from being posted again.
        unsafe { self.pool.bytes(buffer) }.get(..len as usize)
    }

    /// Frees the buffer of a completion, if it has one.
    pub(super) fn discard(&mut self, completion: &Completion) {
        if is_receive(completion) {
            self.complete(completion.id() as u32, 0);
        }
    }

    /// Whether it is time to refill.
    #[inline(always)]
    pub(super) fn is_low(&self) -> bool {
        self.pool.available() > self.spare
    }

    /// Posts every free buffer.
    #[inline]
    pub(super) fn refill(&mut self) -> Result<(), PostError> {
        let id = |buffer: Buffer| RECEIVE | u64::from(buffer.id());
        let receives = self.pool.take_all().map(|(buffer, entry)| (id(buffer), [entry]));
        // SAFETY: the pool is writable, and goes only with the BTL, which then polls no more.
        unsafe { self.queue.post(receives) }
    }
}
