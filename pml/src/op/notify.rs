//! Who hears that an operation is complete.

use std::sync::Arc;
use std::task::Waker;

use super::{Callout, OpRef, Ops};
use crate::types::OpId;

/// Who hears that an operation is complete.
#[derive(Default)]
pub enum Notify {
    /// The caller asks.
    #[default]
    Poll,
    /// The operation joins the queue of finished ones.
    Queue,
    /// A task is woken.
    Wake(Waker),
    /// Another operation is released, and will take the outcome.
    Parent(OpRef),
    /// Another operation, which waits for any of several and so is held by none, has its continuation run. It must
    /// take the outcome before it ends.
    Rouse(OpId),
    /// Nobody hears. The operation frees itself, and then drops what was keeping its buffer.
    Forget(Box<dyn Send>),
}

/// The user's code. It may use the endpoint, so it runs only once the engine has been left.
pub enum Deferred {
    Wake(Waker),
    Drop(Box<dyn Send>),
    /// A waker that has been replaced, and is only to be dropped.
    Discard(Waker),
}

impl Deferred {
    pub fn run(self) {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::Drop(kept) => drop(kept),
            Self::Discard(waker) => drop(waker),
        }
    }
}

impl Ops {
    /// Says who hears of an operation's outcome, in place of whoever was to. If there is an outcome
    /// already, they hear at once.
    #[inline(always)]
    pub fn notify(&mut self, id: OpId, notify: Notify) {
        let operation = &mut self[id];
        match notify {
            Notify::Queue if operation.is_pending() => {
                (operation.is_watched, operation.is_queued) = (true, true);
            }
            other => self.replace_notify(id, other),
        }
    }

    /// Lets an operation that has no buffer of the caller's free itself when it ends.
    pub fn forget(&mut self, id: OpId) {
        self.replace_notify(id, Notify::Forget(Box::new(())));
    }

    #[inline(never)]
    fn replace_notify(&mut self, id: OpId, new: Notify) {
        let operation = &mut self[id];
        // Only an id that has come round again finds a buffer here. Neither is known to be free.
        if let Notify::Forget(_) = operation.extras.notify {
            return std::mem::forget(new);
        }
        (operation.is_watched, operation.is_queued) = (true, false);
        let is_waker = matches!(new, Notify::Wake(_));
        match std::mem::replace(&mut operation.extras.notify, new) {
            Notify::Wake(waker) => {
                self.wakers -= 1;
                self.deferred.push(Deferred::Discard(waker));
            }
            Notify::Parent(parent) => self.release(parent),
            _ => {}
        }
        self.wakers += usize::from(is_waker);
        if !self[id].is_pending() {
            self.announce(id);
        }
    }

    /// Tells of an operation's outcome.
    #[inline(never)]
    pub(super) fn announce(&mut self, id: OpId) {
        if !self[id].has_simply_succeeded() {
            self.note_failure();
        }
        let operation = &mut self[id];
        if !std::mem::take(&mut operation.is_watched) {
        } else if std::mem::take(&mut operation.is_queued) {
            self.finished.push_back(id);
        } else {
            self.announce_slowly(id);
        }
    }

    #[inline(never)]
    fn announce_slowly(&mut self, id: OpId) {
        let now = self.note_activity();
        self[id].stamp_arrival(now);
        match std::mem::take(&mut self[id].extras.notify) {
            Notify::Poll => {}
            Notify::Queue => self.finished.push_back(id),
            Notify::Wake(waker) => {
                self.wakers -= 1;
                self.deferred.push(Deferred::Wake(waker));
            }
            Notify::Parent(parent) => self.release(parent),
            Notify::Rouse(other) => self.settle(other),
            Notify::Forget(keep) => {
                self.take(id);
                self.drop_later(keep);
            }
        }
    }

    /// Whether anyone will see the operation's outcome.
    pub fn is_attended(&self, id: OpId) -> bool {
        self[id].is_pending() && !matches!(self[id].extras.notify, Notify::Forget(_))
    }

    /// Whether any task waits for an operation.
    pub fn has_wakers(&self) -> bool {
        self.wakers > 0
    }

    /// Has something of the user's dropped once the engine has been left.
    pub fn drop_later(&mut self, kept: Box<dyn Send>) {
        if size_of_val(&*kept) > 0 {
            self.deferred.push(Deferred::Drop(kept));
        }
    }

    /// Runs code of the user's inside the engine. It must not unwind.
    #[inline(never)]
    pub fn call_out<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let (result, postponed) = self.callout.run(work);
        self.deferred.extend(postponed.into_iter().map(Deferred::Drop));
        result
    }

    pub fn callout(&self) -> Arc<Callout> {
        self.callout.clone()
    }

    /// Has something woken once the engine has been left.
    pub fn wake_later(&mut self, waker: Waker) {
        self.deferred.push(Deferred::Wake(waker));
    }

    #[inline(always)]
    pub fn deferred_count(&self) -> usize {
        self.deferred.len()
    }

    pub fn take_deferred(&mut self) -> Vec<Deferred> {
        std::mem::take(&mut self.deferred)
    }
}
