//! Everything on the fabric, behind its one lock.
//!
//! Objects name each other by [`Id`]. A handle keeps its object and that object's parents in their
//! tables, so indexing by one's own or a parent's id cannot fail. Any other id is looked up.

use std::collections::VecDeque;
use std::io;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;
use rustix::io::Errno;

use super::completion_queue::CompletionQueue;
use super::delivery::Scratch;
use super::queue_pair::QueuePair;
use super::receive_queue::ReceiveQueue;
use super::timeline::Timeline;
use super::{Counters, Model};
use crate::keys::Keys;
use crate::signal::Signal;
use crate::{Event, Limits, QpNumber};

const PAGE: u64 = 4096;
/// What one slot of any queue pins.
const SLOT_BYTES: u64 = 64;

/// Names an object, and is never reused. A queue pair's is its number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Id(u32);

impl Id {
    pub(super) fn qp_number(self) -> QpNumber {
        QpNumber(self.0)
    }
}

impl From<QpNumber> for Id {
    fn from(number: QpNumber) -> Self {
        Self(number.0)
    }
}

/// The device that an object is on, and the opening of it that gets the object's events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Owner {
    pub(super) node: usize,
    pub(super) context: Id,
}

/// The objects of one kind.
pub(super) struct Table<T>(HashMap<Id, T>);

impl<T> Table<T> {
    pub(super) fn insert(&mut self, id: Id, object: T) {
        self.0.insert(id, object);
    }

    pub(super) fn get(&self, id: Id) -> Option<&T> {
        self.0.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.0.get_mut(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.0.iter().map(|(&id, object)| (id, object))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (Id, &mut T)> {
        self.0.iter_mut().map(|(&id, object)| (id, object))
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T> Index<Id> for Table<T> {
    type Output = T;

    fn index(&self, id: Id) -> &T {
        self.get(id).expect("a handle keeps its object alive")
    }
}

impl<T> IndexMut<Id> for Table<T> {
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("a handle keeps its object alive")
    }
}

/// A device.
pub(super) struct Node {
    pub(super) model: Model,
    pub(super) counters: Counters,
}

impl Node {
    /// Charges whole pages to the memlock limit, and says how many bytes that was.
    pub(super) fn pin(&mut self, address: u64, len: u64) -> io::Result<u64> {
        let bytes = (address % PAGE + len).next_multiple_of(PAGE);
        if self.model.memlock.is_some_and(|limit| self.counters.pinned + bytes > limit) {
            return Err(Errno::NOMEM.into());
        }
        self.counters.pinned += bytes;
        Ok(bytes)
    }
}

/// One opening of a device.
pub(super) struct Context {
    pub(super) node: usize,
    events: VecDeque<Event>,
    signal: Signal,
}

impl Context {
    pub(super) fn raise(&mut self, event: Event) {
        self.events.push_back(event);
        self.signal.set();
    }

    pub(super) fn next_event(&mut self) -> Option<Event> {
        if self.events.len() == 1 {
            self.signal.clear();
        }
        self.events.pop_front()
    }
}

#[derive(Default)]
pub(super) struct State {
    pub(super) nodes: Vec<Node>,
    pub(super) contexts: Table<Context>,
    pub(super) cqs: Table<CompletionQueue>,
    /// Shared receive queues, and queue pairs' own under the queue pair's id.
    pub(super) receive_queues: Table<ReceiveQueue>,
    pub(super) qps: Table<QueuePair>,
    pub(super) regions: Keys<Id>,
    pub(super) pinner: Option<std::sync::Arc<super::Pinner>>,
    /// The queue pairs that have been posted to since they were last found empty.
    pub(super) active: Vec<Id>,
    pub(super) scratch: Scratch,
    pub(super) refuse_deregistration: bool,
    pub(super) timeline: Option<Timeline>,
    /// The node and bytes that each queue has pinned.
    pins: Table<(usize, u64)>,
    last_id: u32,
}

impl State {
    pub(super) fn new(models: impl IntoIterator<Item = Model>) -> Self {
        let nodes = models.into_iter().map(|model| Node { model, counters: Counters::default() });
        // Starting here keeps ids clear of the numbers reserved for management queue pairs.
        Self { nodes: nodes.collect(), last_id: 0x10, ..Self::default() }
    }

    pub(super) fn find(&self, device: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.model.info.name == device)
    }

    pub(super) fn limits(&self, owner: Owner) -> Limits {
        self.nodes[owner.node].model.info.limits
    }

    pub(super) fn new_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }

    /// An id for a queue of this many slots, which stay pinned until it is destroyed.
    pub(super) fn new_queue(&mut self, owner: Owner, slots: u64) -> io::Result<Id> {
        let bytes = self.nodes[owner.node].pin(0, slots * SLOT_BYTES)?;
        let id = self.new_id();
        self.pins.insert(id, (owner.node, bytes));
        Ok(id)
    }

    /// Pins more slots for a queue.
    pub(super) fn grow_queue(&mut self, id: Id, slots: u64) -> io::Result<()> {
        let (node, bytes) = &mut self.pins[id];
        *bytes += self.nodes[*node].pin(0, slots * SLOT_BYTES)?;
        Ok(())
    }

    pub(super) fn open(&mut self, node: usize, signal: Signal) -> Owner {
        let context = self.new_id();
        self.contexts.insert(context, Context { node, events: VecDeque::new(), signal });
        Owner { node, context }
    }

    /// Removes an object of any kind.
    pub(super) fn destroy(&mut self, id: Id) {
        self.contexts.0.remove(&id);
        self.cqs.0.remove(&id);
        self.receive_queues.0.remove(&id);
        self.qps.0.remove(&id);
        self.active.retain(|&active| active != id);
        if let Some((node, bytes)) = self.pins.0.remove(&id) {
            self.nodes[node].counters.pinned -= bytes;
        }
    }
}

/// Refuses as a driver does, with a bare `EINVAL`.
pub(super) fn require(valid: bool) -> io::Result<()> {
    if valid { Ok(()) } else { Err(Errno::INVAL.into()) }
}
