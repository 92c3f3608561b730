//! The owner's side of one-sided access.

mod keys;
mod locks;
mod pages;
mod postponed;
mod signals;
mod target;

use std::time::Instant;

use byway_btl::Btl;
use foldhash::HashMap;
use slab::Slab;

use self::keys::{ExportedKey, Window};
pub use self::locks::LockKind;
use self::pages::Served;
use self::postponed::Postponed;
use self::signals::Watch;
use crate::bulk::Transfers;
use crate::channel::{Base, Rails};
use crate::op::{Continuation, Layer, OpRef};
use crate::types::{KeyId, OpId, Peer, PerPeer, Violation};
use crate::wire::{Body, GARBLED};

/// This side's state for an operation that has a continuation.
enum Task {
    /// The life of a key. Whatever uses the key holds the operation.
    Key(KeyId),
    /// A peer's get. It holds its key, and keeps the description that its buffer refers to.
    Serve(OpRef, Box<dyn Send>),
    /// This flush of a peer's, which waits for uploads to a GPU.
    Flush(OpId),
    Pages(Served),
}

/// The keys to an endpoint's windows, and its peers' operations on them.
#[derive(Default)]
pub struct Owner {
    keys: HashMap<KeyId, ExportedKey>,
    /// By the address of their [`Memory`](super::Memory).
    windows: HashMap<usize, Window>,
    tasks: Slab<Task>,
    postponed: Postponed,
    /// The cost of each peer's accumulates that are applied, and that it has not been told of.
    applied: PerPeer<usize>,
    /// How many batches of pages are being served for each peer.
    batches: PerPeer<usize>,
    watches: Vec<Watch>,
}

impl Owner {
    fn add_task(&mut self, task: Task) -> Continuation {
        Continuation(Layer::Owner, self.tasks.insert(task))
    }

    /// Takes a fragment of any kind that an origin sends.
    pub fn hear(
        &mut self,
        (base, transfers): (&mut Base, &mut Transfers),
        peer: Peer,
        body: Body,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        match body {
            Body::Attach { op, key } => {
                self.admit(base, (peer, op), Some(key), bytes);
                Ok(())
            }
            Body::AttachCovering { op, key, offset } => {
                let key = self.key_covering(peer, key, offset);
                self.admit(base, (peer, op), key, &[]);
                Ok(())
            }
            Body::Detach { key } => self.hear_detach(base, peer, key),
            Body::Put { site, position } => self.apply_put(base, peer, (site, position), bytes),
            Body::Get { site, position, len, op } => {
                self.serve_get((base, transfers), (peer, op), site, (position, len))
            }
            Body::Accumulate { site, position, reduction, op, is_fetching } => {
                let reply = (is_fetching != 0).then_some(op);
                self.hear_accumulate(base, (peer, reply), (site, position, reduction), bytes)
            }
            Body::GetPages { .. } | Body::PutPages { .. } | Body::CopyPages { .. } => {
                self.serve_pages((base, transfers), peer, (body, bytes))
            }
            Body::Skip { sink } => self.hear_skip(base, peer, sink),
            Body::Flush { op } if base.gpus.has_uploads() => self.flush_uploads(base, peer, op),
            Body::Flush { op } => self.hear_flush(base, peer, op),
            Body::Lock { key, op, kind } => {
                let kinds = [LockKind::Shared, LockKind::Exclusive, LockKind::SharedAhead];
                let kind = kinds.into_iter().find(|&it| it as u8 == kind).ok_or(GARBLED)?;
                self.hear_lock(base, (peer, op), key, kind)
            }
            Body::Unlock { key, op } => {
                // The claim may be gone already, with its attachment.
                self.drop_claims(base, key, |claim| (claim.peer, claim.op) == (peer, op));
                Ok(())
            }
            _ => Err(GARBLED),
        }
    }

    /// Runs the continuation of an operation that is ready.
    pub fn resume<B: Btl>(
        &mut self,
        base: &mut Base,
        rails: &mut Rails<B>,
        (id, index): (OpId, usize),
    ) {
        match self.tasks.remove(index) {
            Task::Key(key) => {
                base.ops.complete(id);
                self.end_key(base, rails, key);
            }
            Task::Pages(served) => self.finish_pages(base, id, served),
            Task::Flush(op) => {
                let (peer, is_severed) = (base.ops[id].peer(), base.ops[id].is_severed());
                base.finish(id);
                if !is_severed {
                    let outcome = self.hear_flush(base, peer, op);
                    base.channels.after_arrival(peer, outcome);
                }
            }
            Task::Serve(key, description) => {
                drop(description);
                base.finish(id);
                base.ops.release(key);
            }
        }
    }

    /// How much it keeps for operations. That is 0 once all have ended.
    #[cfg(test)]
    pub fn leftovers(&self) -> usize {
        self.tasks.len() + self.keys.len() + self.windows.len()
    }

    /// When [`expire`](Self::expire) next has something to do.
    pub fn timer(&self, now: Instant) -> Option<Instant> {
        self.watches.iter().map(|watch| watch.next_look(now)).chain(self.postponed.timer()).min()
    }

    /// Tries again what waits for a window's mutex, and looks at the signals that are awaited.
    pub fn expire(&mut self, base: &mut Base, now: Instant) {
        self.resume_postponed(base, now);
        self.watches.iter_mut().for_each(|watch| watch.prepare_to_sleep(now));
        self.look_at_signals(&mut base.ops);
    }
}
