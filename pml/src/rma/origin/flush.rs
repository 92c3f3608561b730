//! An origin's synchronisation: flushes, and locks, whose release begins with one.
//!
//! A flush first waits for the earlier accesses to end here, and then has [`Transfers`] make what they
//! wrote visible at the owner.

use std::collections::VecDeque;

use byway_btl::{Btl, Convertor};

use super::{AttachmentId, Origin, Task};
use crate::bulk::{Opcode, RemoteBuffer, Transfers};
use crate::channel::{Base, Rails};
use crate::op::{Awaits, Loan, OpRef, Ops, Started};
use crate::rma::LockKind;
use crate::sync::barrier;
use crate::types::{OpId, Peer, Result};
use crate::wire::{Body, segments};

/// One peer's accesses that have yet to end, counted by generation. Each flush closes a generation.
#[derive(Default)]
pub(super) struct Generations {
    /// The count of each closed generation, oldest first, and the flush that closed it.
    closed: VecDeque<(usize, OpRef)>,
    /// The number of the open generation, and its count.
    current: u64,
    open: usize,
}

impl Generations {
    /// Counts an access, and gives its generation.
    pub fn enter(&mut self) -> u64 {
        self.open += 1;
        self.current
    }

    pub fn leave(&mut self, ops: &mut Ops, generation: u64) {
        let position = self.closed.len() - (self.current - generation) as usize;
        *self.closed.get_mut(position).map_or(&mut self.open, |(count, _)| count) -= 1;
        while let Some((_, flush)) = self.closed.pop_front_if(|(count, _)| *count == 0) {
            ops.release(flush);
        }
    }

    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.open == 0 && self.closed.is_empty()
    }

    /// Holds an operation until every access so far has ended.
    fn wait(&mut self, ops: &mut Ops, id: OpId) {
        if !self.is_empty() {
            self.closed.push_back((std::mem::take(&mut self.open), ops.hold(id)));
            self.current += 1;
        }
    }

    pub fn release_all(self, ops: &mut Ops) {
        self.closed.into_iter().for_each(|(_, flush)| ops.release(flush));
    }
}

pub(super) struct Flush {
    /// The earlier accesses have ended, and the owner has been asked.
    is_asked: bool,
    /// What the owner is told once the flush is over, and the segments that the BTLs let go of before that.
    then: Option<(Body, Vec<u8>)>,
    /// The flush of all peers that this is a part of.
    whole: Option<OpRef>,
}

impl Origin {
    /// Makes the stores to mapped windows visible before any later load.
    #[inline(always)]
    pub(super) fn fence_stores(&mut self) {
        if self.has_unfenced_stores {
            self.has_unfenced_stores = false;
            barrier::full();
        }
    }

    /// Whether a flush of the peer would have nothing to wait for, and no loss to report.
    #[inline(always)]
    pub fn is_flushed(&mut self, transfers: &mut Transfers, peer: Peer) -> bool {
        self.fence_stores();
        self.lost_puts.is_empty() && self.is_flushed_locally(peer) && transfers.is_flushed(peer)
    }

    fn has_unflushed(&mut self, transfers: &mut Transfers, peer: Peer) -> bool {
        !self.is_flushed_locally(peer) || !transfers.is_flushed(peer)
    }

    /// Starts a flush of a peer that has a channel.
    pub(super) fn start_flush(
        &mut self,
        base: &mut Base,
        peer: Peer,
        then: Option<(Body, Vec<u8>)>,
        whole: Option<OpRef>,
    ) -> OpId {
        let task = self.add_task(Task::Flush(Flush { is_asked: false, then, whole }));
        let id = base.start((peer, Convertor::EMPTY, Loan::Recallable), task);
        self.targets.of(peer).generations.wait(&mut base.ops, id);
        base.ops.settle(id);
        id
    }

    /// Holds an operation until what the accesses that have ended wrote to its peer is visible.
    pub(super) fn flush_now(&mut self, (base, transfers): (&mut Base, &mut Transfers), id: OpId) {
        self.fence_stores();
        if !transfers.is_flushed(base.ops[id].peer()) {
            transfers.start(base, (id, Opcode::Flush, 0..0), (RemoteBuffer::None, &[]));
        }
    }

    pub(super) fn resume_flush<B: Btl>(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        rails: &mut Rails<B>,
        id: OpId,
        index: usize,
    ) {
        let (peer, is_severed) = (base.ops[id].peer(), base.ops[id].is_severed());
        if let Task::Flush(Flush { is_asked: is_asked @ false, .. }) = &mut self.tasks[index]
            && !is_severed
        {
            *is_asked = true;
            self.flush_now((base, transfers), id);
            return base.ops.settle(id);
        }
        let Task::Flush(Flush { then, whole, .. }) = self.tasks.remove(index) else {
            unreachable!("it is a flush")
        };
        if let Some(((body, list), channel)) =
            then.zip(base.channels.get(peer)).filter(|_| !is_severed)
        {
            for lane in channel.lanes().iter().filter(|lane| lane.is_living()) {
                if let Some(start) = segments::find(&list, lane.remote_rail()) {
                    rails[lane.rail()].btl.close_segment(lane.link(), start.segment);
                }
            }
            base.channels.post(peer, body);
        }
        if let Some(whole) = whole {
            base.ops[id]
                .error()
                .cloned()
                .into_iter()
                .for_each(|error| base.ops[whole.id()].fail(error));
            base.ops.release(whole);
        } else if let Some(why) =
            base.ops.is_attended(id).then(|| self.lost_puts.remove(&peer)).flatten()
        {
            base.ops[id].fail(why);
        }
        base.finish(id);
    }

    /// Starts a flush, which is complete when every earlier access to the peer's windows is.
    pub fn flush(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        peer: Peer,
    ) -> Result<Started> {
        self.fence_stores();
        if self.has_unflushed(transfers, peer) {
            base.channels.admit(peer)?;
            return Ok(Started::Pending(self.start_flush(base, peer, None, None)));
        }
        let lost = self.lost_puts.remove(&peer);
        lost.or(base.channels.failure_of(peer)?.cloned()).map_or(Ok(Started::Done), Err)
    }

    /// Starts to flush every peer. It fails if, since it last did, a peer has gone with puts unflushed.
    pub fn flush_all(&mut self, (base, transfers): (&mut Base, &mut Transfers)) -> OpId {
        self.fence_stores();
        let whole = base.ops.start_local(Some(self.add_task(Task::FlushAll)));
        for peer in base.channels.connected() {
            if self.has_unflushed(transfers, peer) {
                let whole = Some(base.ops.hold(whole));
                let part = self.start_flush(base, peer, None, whole);
                base.ops.forget(part);
            }
        }
        base.ops.settle(whole);
        whole
    }

    pub(super) fn finish_flushing_all(&mut self, base: &mut Base, id: OpId, index: usize) {
        self.tasks.remove(index);
        if let Some(why) = self.first_lost_puts.take_if(|_| base.ops.is_attended(id)) {
            why.gone_peer().map(|peer| self.lost_puts.remove(&peer));
            base.ops[id].fail(why);
        }
        base.ops.complete(id);
    }

    /// Whether the earlier accesses to a peer are all done with their buffers.
    #[inline(always)]
    pub fn is_flushed_locally(&mut self, peer: Peer) -> bool {
        self.targets.get(peer).is_none_or(|it| it.generations.is_empty())
    }

    /// Starts to wait until the earlier accesses to one peer, or to all, are done with their buffers.
    pub fn flush_local(&mut self, ops: &mut Ops, peer: Option<Peer>) -> OpId {
        let id = ops.start_wait();
        match peer {
            Some(peer) => {
                self.targets.get(peer).into_iter().for_each(|it| it.generations.wait(ops, id))
            }
            None => self.targets.iter().for_each(|(_, it)| it.generations.wait(ops, id)),
        }
        ops.settle(id);
        id
    }

    /// Asks for a lock, which the id of the operation names from then on.
    pub fn lock(&mut self, base: &mut Base, id: AttachmentId, kind: LockKind) -> Result<OpId> {
        self.check_attached(id)?;
        let attachment = self.attachment(id);
        let (owner, key) = (attachment.owner, attachment.key);
        base.channels.admit(owner)?;
        attachment.users += 1;
        let op =
            base.start((owner, Convertor::EMPTY, Loan::Recallable), self.add_task(Task::Lock(id)));
        base.ops[op].expect(Awaits::Reply);
        base.channels.post(owner, Body::Lock { key, op, kind: kind as u8 });
        Ok(op)
    }

    /// Starts a flush, after which the lock that `op` asked for is released or no longer wanted. That
    /// also waits for earlier gets, which could otherwise read under the next holder's lock.
    pub fn unlock(&mut self, base: &mut Base, id: AttachmentId, op: OpId) -> Result<OpId> {
        let attachment = self.attachment(id);
        let (owner, key) = (attachment.owner, attachment.key);
        // The lock went with the channel, whatever has become of the peer since.
        if let Some(why) = attachment.ended.clone().filter(|why| why.gone_peer().is_some()) {
            return Err(self.lost_puts.remove(&owner).unwrap_or(why));
        }
        base.channels.connect(owner)?;
        Ok(self.start_flush(base, owner, Some((Body::Unlock { key, op }, Vec::new())), None))
    }
}
