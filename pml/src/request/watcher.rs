//! Who hears that a request is complete: a queue, a task, nobody, or the heir of a dropped receive.

use std::task::Waker;

use byway_btl::Convertor;

use super::{Awaits, RequestId, Requests};
use crate::{Context, Error, Peer};

/// Who hears of the completion, if it is neither a caller that asks nor the queue.
pub enum Watcher {
    Task(Waker),
    /// Nobody: the request frees itself, and what it was given to keep alive.
    Nobody(Box<dyn Send>),
    /// The request is a receive that was dropped with this buffer, part-way through its message.
    /// The message goes to the heir if there is one by then, and is otherwise copied and kept.
    Successor {
        keep: Box<dyn Send>,
        heir: Option<RequestId>,
    },
}

/// The user's code, which may use the endpoint and so runs only once the engine has been left.
pub enum Deferred {
    Wake(Waker),
    Forget(Waker),
    Drop(Box<dyn Send>),
}

impl Deferred {
    pub fn run(self) {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::Forget(waker) => drop(waker),
            Self::Drop(kept) => drop(kept),
        }
    }
}

impl Requests {
    #[inline(never)]
    pub(super) fn tell_watcher(&mut self, id: RequestId) {
        let request = &mut self[id];
        request.is_watched = false;
        if std::mem::take(&mut request.is_queued) {
            self.finished.push_back(id);
        } else {
            self.release_watcher(id);
        }
    }

    #[inline(never)]
    fn release_watcher(&mut self, id: RequestId) {
        // The fast path numbers no message, so one that it has just delivered gets its number here.
        if self[id].extras.order == 0 && !self[id].has_failed {
            self[id].extras.order = self.next_order();
        }
        match self.replace_watcher(id, None) {
            None => {}
            Some(Watcher::Task(waker)) => self.deferred.push(Deferred::Wake(waker)),
            Some(Watcher::Nobody(keep)) => self.discard(id, keep),
            Some(Watcher::Successor { keep, heir }) => {
                match heir {
                    Some(heir) => self.pass_on(id, heir),
                    None => self.copy_message(id),
                }
                self.deferred.push(Deferred::Drop(keep));
            }
        }
    }

    /// Frees a complete request that nobody watches.
    fn discard(&mut self, id: RequestId, keep: Box<dyn Send>) {
        let request = &mut self.slots[id.slot()];
        request.vacate(&mut self.vacant);
        (request.has_failed, request.extras.error) = (false, None);
        request.extras.copy = Vec::new();
        if size_of_val(&*keep) > 0 {
            self.deferred.push(Deferred::Drop(keep));
        }
    }

    fn replace_watcher(&mut self, id: RequestId, watcher: Option<Watcher>) -> Option<Watcher> {
        self.tasks += usize::from(matches!(watcher, Some(Watcher::Task(_))));
        let old = std::mem::replace(&mut self[id].extras.watcher, watcher);
        self.tasks -= usize::from(matches!(old, Some(Watcher::Task(_))));
        old
    }

    /// Has `waker` woken when the pending request completes.
    pub fn watch(&mut self, id: RequestId, waker: Waker) {
        self.hand_over(id, Watcher::Task(waker));
    }

    /// Has a request that nobody watches join the finished ones once it is complete.
    #[inline(always)]
    pub fn queue(&mut self, id: RequestId) {
        match &mut self[id] {
            request if request.is_pending => (request.is_watched, request.is_queued) = (true, true),
            _ => self.finished.push_back(id),
        }
    }

    fn hand_over(&mut self, id: RequestId, watcher: Watcher) {
        // Only an id that has come round again finds a buffer here. Neither is known to be free.
        if let Some(Watcher::Nobody(_) | Watcher::Successor { .. }) = self[id].extras.watcher {
            return std::mem::forget(watcher);
        }
        (self[id].is_watched, self[id].is_queued) = (true, false);
        if let Some(Watcher::Task(waker)) = self.replace_watcher(id, Some(watcher)) {
            self.deferred.push(Deferred::Forget(waker));
        }
    }

    /// Lets a request free itself, and `keep`, when it completes.
    pub fn orphan(&mut self, id: RequestId, keep: Box<dyn Send>) {
        if self.is_pending(id) {
            self.hand_over(id, Watcher::Nobody(keep));
        } else {
            self.discard(id, keep);
        }
    }

    /// Records where a receive's message stands in the order of arrival, so that it can go back
    /// there. With no number yet, the receive gets one when it has a message.
    pub fn make_returnable(&mut self, id: RequestId, context: Context, order: Option<u64>) {
        let request = &mut self[id];
        (request.context, request.extras.returnable) = (context, Some(id));
        request.extras.order = order.unwrap_or(0);
        request.is_watched |= order.is_none();
    }

    /// Whether the request is such a receive, and has matched a message.
    pub fn has_returnable_message(&self, id: RequestId) -> bool {
        self[id].extras.returnable == Some(id) && self[id].extras.order != 0
    }

    /// Keeps a dropped receive's message for an heir. `keep`, which owns the buffer, goes as soon
    /// as nothing writes to that.
    pub fn keep_message(&mut self, id: RequestId, keep: Box<dyn Send>) {
        self.hand_over(id, Watcher::Successor { keep, heir: None });
        if !self.is_pending(id) {
            self.tell_watcher(id);
        }
    }

    /// Gives up the message that a dropped receive has kept.
    pub fn discard_message(&mut self, id: RequestId) {
        match self.replace_watcher(id, None) {
            Some(Watcher::Successor { keep, .. }) => self.orphan(id, keep),
            _ => self.orphan(id, Box::new(())),
        }
    }

    /// Gives the receive `heir` the message of a `dropped` one, once that is all here.
    pub fn inherit(&mut self, dropped: RequestId, heir: RequestId) {
        if !self.is_pending(dropped) {
            return self.pass_on(dropped, heir);
        }
        // It depends on no peer of its own, and fails when the dropped receive does.
        (self[heir].awaits, self[heir].status.source) = (Awaits::Dropped(dropped), Peer::ANY);
        self.set_heir(dropped, Some(heir));
    }

    /// Says who gets the message of a dropped receive that is still pending.
    pub fn set_heir(&mut self, dropped: RequestId, new: Option<RequestId>) {
        if let Some(Watcher::Successor { heir, .. }) = &mut self[dropped].extras.watcher {
            *heir = new;
        }
    }

    /// Moves a complete receive's message out of the user's buffer.
    fn copy_message(&mut self, id: RequestId) {
        let request = &mut self[id];
        let len = if request.has_failed { 0 } else { request.received_len() };
        let mut copy = Vec::with_capacity(len);
        // SAFETY: the buffer is still kept, and its first `len` bytes fill the vector.
        unsafe {
            request.buffer.pack(copy.as_mut_ptr(), len);
            copy.set_len(len);
        }
        request.buffer = Convertor::contiguous(copy.as_mut_ptr(), len);
        request.extras.copy = copy;
    }

    /// Completes `heir` as the `dropped` receive has completed, and frees that.
    fn pass_on(&mut self, dropped: RequestId, heir: RequestId) {
        let [from, to] = self.slots.get_disjoint_mut([dropped.slot(), heir.slot()]).expect("two");
        to.accept(from.status);
        let len = from.received_len().min(to.buffer.remaining());
        if from.has_failed {
            to.fail(from.take_failure());
        } else {
            // SAFETY: both buffers are kept, nothing writes to the first, and each has `len` bytes.
            unsafe { to.buffer.slice(0, len).copy_from(from.buffer.slice(0, len)) };
            if len < to.status.len {
                to.fail(Error::Truncated { status: to.status, capacity: len });
            }
        }
        self.discard(dropped, Box::new(()));
        self.complete(heir);
    }
}
