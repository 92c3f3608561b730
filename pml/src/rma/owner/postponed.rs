//! Peers' accumulates that wait for a window's mutex, so that the owner's engine need not.
//!
//! A process that maps the window may be stopped while it holds the mutex. A peer's later accumulates
//! and flushes then queue behind its first, and all other traffic goes on. The peer's credit for
//! accumulates bounds what is kept.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use byway_btl::Convertor;
use foldhash::HashMap;

use super::Owner;
use crate::channel::Base;
use crate::clock::now;
use crate::mem::Reduction;
use crate::op::{OpRef, Ops};
use crate::rma::mutex::RETRY;
use crate::rma::{ACCUMULATE_CREDIT, accumulate_cost};
use crate::types::{MAX_OUTSTANDING, OpId, Peer, Violation};
use crate::wire::{Body, Site};

/// A fragment of an accumulate, which has been checked against its key.
pub struct Accumulate {
    pub site: Site,
    pub position: usize,
    pub reduction: Reduction,
    /// The peer's operation that wants the old values.
    pub reply: Option<OpId>,
}

enum Work {
    /// It holds the life of its key.
    Accumulate(Box<Accumulate>, Vec<u8>, OpRef),
    Flush(OpId),
}

/// A peer, and the serial number of its channel. What a peer sent is applied even once it has left.
type Sender = (Peer, u32);

#[derive(Default)]
pub struct Postponed {
    /// Each sender's work, which is never empty, and the cost of its accumulates.
    queues: HashMap<Sender, (VecDeque<Work>, usize)>,
    retry_at: Option<Instant>,
}

impl Postponed {
    /// When to try the mutexes again, if anything waits.
    pub fn timer(&self) -> Option<Instant> {
        self.retry_at
    }

    fn holds_up(&self, sender: Sender) -> bool {
        self.retry_at.is_some() && self.queues.contains_key(&sender)
    }

    fn push(&mut self, sender: Sender, work: Work) -> Result<(), Violation> {
        let (queue, cost) = self.queues.entry(sender).or_default();
        if let Work::Accumulate(_, bytes, _) = &work {
            *cost += accumulate_cost(bytes.len());
        }
        queue.push_back(work);
        self.retry_at.get_or_insert_with(|| now() + RETRY);
        let is_within = *cost <= ACCUMULATE_CREDIT && queue.len() <= 4 * MAX_OUTSTANDING;
        is_within.then_some(()).ok_or(Violation("more accumulates at once than it may"))
    }
}

fn sender_of(base: &mut Base, peer: Peer) -> Sender {
    (peer, base.channels.get(peer).map_or(0, |channel| channel.serial()))
}

impl Owner {
    pub(super) fn accumulate_or_postpone(
        &mut self,
        base: &mut Base,
        peer: Peer,
        accumulate: Accumulate,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let sender = sender_of(base, peer);
        if !self.postponed.holds_up(sender) && self.try_accumulate(base, sender, &accumulate, bytes)
        {
            return Ok(());
        }
        let life = base.ops.hold(self.keys[&accumulate.site.key].life);
        self.postponed.push(sender, Work::Accumulate(accumulate.into(), bytes.into(), life))
    }

    /// Tells a peer once its earlier operations are visible.
    pub(super) fn hear_flush(
        &mut self,
        base: &mut Base,
        peer: Peer,
        op: OpId,
    ) -> Result<(), Violation> {
        let sender = sender_of(base, peer);
        if self.postponed.holds_up(sender) {
            return self.postponed.push(sender, Work::Flush(op));
        }
        base.channels.post(peer, Body::Reply { op });
        Ok(())
    }

    /// Does as much of what was postponed as the mutexes allow, if it is time to.
    pub(super) fn resume_postponed(&mut self, base: &mut Base, now: Instant) {
        if self.postponed.retry_at.is_none_or(|at| now < at) {
            return;
        }
        let mut queues = std::mem::take(&mut self.postponed.queues);
        // A try takes a while, so each window that is found locked is left alone for this round.
        let mut locked = Vec::new();
        queues.retain(|&sender, (queue, cost)| {
            while let Some(work) = queue.pop_front_if(|work| match work {
                Work::Accumulate(it, bytes, _) => {
                    let memory = Arc::as_ptr(&self.keys[&it.site.key].memory);
                    if locked.contains(&memory) {
                        return false;
                    }
                    let is_applied = self.try_accumulate(base, sender, it, bytes);
                    locked.extend((!is_applied).then_some(memory));
                    is_applied
                }
                Work::Flush(_) => true,
            }) {
                base.ops.note_activity();
                match work {
                    Work::Accumulate(_, bytes, life) => {
                        *cost -= accumulate_cost(bytes.len());
                        base.ops.release(life);
                    }
                    Work::Flush(op) if sender_of(base, sender.0) == sender => {
                        base.channels.post(sender.0, Body::Reply { op })
                    }
                    Work::Flush(_) => {}
                }
            }
            !queue.is_empty()
        });
        self.postponed = Postponed {
            retry_at: (!queues.is_empty()).then(|| crate::clock::now() + RETRY),
            queues,
        };
    }

    /// Drops what still waits, so that its keys can end.
    pub fn abandon_postponed(&mut self, ops: &mut Ops) {
        for work in std::mem::take(&mut self.postponed).queues.into_values().flat_map(|it| it.0) {
            if let Work::Accumulate(.., life) = work {
                ops.release(life);
            }
        }
    }

    /// Applies an accumulate and answers it, unless the mutex cannot be had.
    fn try_accumulate(
        &mut self,
        base: &mut Base,
        sender: Sender,
        accumulate: &Accumulate,
        bytes: &[u8],
    ) -> bool {
        let (&Accumulate { ref site, position, reduction, reply }, len) = (accumulate, bytes.len());
        let key = &self.keys[&site.key];
        let view = key.memory.view_from(key.scope.start);
        let mut to = site.place().within(view.base, site.layout.len());
        let mut old = reply.map(|op| (op, base.pool.copy(bytes, len)));
        let from = Convertor::contiguous(bytes.as_ptr().cast_mut(), len);
        let into = old.as_mut().map(|(_, old)| Convertor::contiguous(old.as_mut_ptr(), len));
        // SAFETY: the site is checked, its key keeps the memory, and all three are `len` bytes of
        // whole elements.
        if unsafe { view.try_accumulate(to.slice(position, len), reduction, from, into) }.is_none()
        {
            return false;
        }
        let peer = sender.0;
        if sender_of(base, peer) != sender {
            return true;
        }
        if let Some((op, old)) = old {
            for (index, part) in old.chunks(byway_btl::MIN_EAGER_LIMIT).enumerate() {
                let offset = position + index * byway_btl::MIN_EAGER_LIMIT;
                base.post_copy(peer, Body::Data { op, offset }, part);
            }
            base.pool.recycle(old);
        }
        let applied = self.applied.of(peer);
        *applied += accumulate_cost(len);
        if *applied >= ACCUMULATE_CREDIT / 4 {
            base.channels.post(peer, Body::Applied { cost: std::mem::take(applied) });
        }
        true
    }
}
