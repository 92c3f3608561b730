//! Receive requests, chained in the layout of `ibv_recv_wr`.
//!
//! A [`ReceiveRequest`] is only ever lent to a provider, and its pointers are valid for the loan.

use std::cell::Cell;
use std::mem::{self, MaybeUninit, offset_of};
use std::rc::{Rc, Weak};
use std::{array, fmt, ptr, slice};

use crate::{LocalKey, PostError, Refusal, Sge};

/// Receives in one call to the provider.
const CHAIN: usize = 32;

/// The size of a receive queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReceiveCapacity {
    /// Receives that are posted and whose completions have not been polled.
    pub depth: u32,
    /// Scatter entries in each.
    pub entries: u32,
}

/// A receive, as a provider sees it.
#[repr(C)]
pub struct ReceiveRequest {
    pub(crate) id: Cell<u64>,
    pub(crate) next: Cell<*const Self>,
    pub(crate) entries: *const Sge,
    pub(crate) entry_count: u32,
}

impl ReceiveRequest {
    #[inline(always)]
    fn new(id: u64, next: *const Self, entries: *const Sge, entry_count: u32) -> Self {
        Self { id: id.into(), next: next.into(), entries, entry_count }
    }

    /// The id for its completion.
    pub fn id(&self) -> u64 {
        self.id.get()
    }

    /// Where the message goes. The keys are unchecked.
    pub fn entries(&self) -> &[Sge] {
        // SAFETY: a request is lent only while its entries are initialised and in place.
        unsafe { slice::from_raw_parts(self.entries, self.entry_count as usize) }
    }
}

/// Receives of one entry each, gathered for
/// [`SharedReceiveQueue::post_chain`](crate::SharedReceiveQueue::post_chain).
///
/// Its requests are linked once, when it is made. So adding a receive takes two stores, and posting
/// the chain takes no work for each.
pub struct ReceiveChain {
    /// Unlike a `Box`, an `Rc` allows its contents to point into themselves.
    storage: Rc<Storage>,
    len: usize,
    capacity: usize,
}

struct Storage {
    /// Each points to the next, and to its entry.
    requests: [ReceiveRequest; CHAIN],
    entries: [Cell<Sge>; CHAIN],
}

// SAFETY: the `Rc` is never cloned, and the requests point only into it.
unsafe impl Send for ReceiveChain {}

impl ReceiveChain {
    /// An empty chain that is full at `capacity` receives, but at no fewer than 1 or more than 32.
    pub fn new(capacity: usize) -> Self {
        let storage = Rc::new_cyclic(|own: &Weak<Storage>| {
            let field = |offset| own.as_ptr().wrapping_byte_add(offset);
            let requests = field(offset_of!(Storage, requests)).cast::<ReceiveRequest>();
            let entries = field(offset_of!(Storage, entries)).cast::<Sge>();
            let request = |at: usize| {
                ReceiveRequest::new(0, requests.wrapping_add(at + 1), entries.wrapping_add(at), 1)
            };
            let blank = |_| Cell::new(Sge { address: 0, len: 0, key: LocalKey(0) });
            Storage { requests: array::from_fn(request), entries: array::from_fn(blank) }
        });
        Self { storage, len: 0, capacity: capacity.clamp(1, CHAIN) }
    }

    /// Whether it is time to post it.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.len >= self.capacity
    }

    /// Adds a receive, whose completion will carry `id`.
    ///
    /// # Panics
    ///
    /// If the chain already has 32.
    #[inline(always)]
    pub fn push(&mut self, id: u64, entry: &Sge) {
        let (storage, index) = (&*self.storage, self.len);
        storage.entries[index].set(*entry);
        storage.requests[index].id.set(id);
        self.len = index + 1;
    }

    /// Empties it, and gives its receives as [`QueuePair::post_receives`](crate::QueuePair::post_receives)
    /// takes them.
    pub fn drain(&mut self) -> impl Iterator<Item = (u64, [Sge; 1])> {
        let Storage { requests, entries } = &*self.storage;
        let receives = requests.iter().zip(entries).take(mem::take(&mut self.len));
        receives.map(|(request, entry)| (request.id(), [entry.get()]))
    }

    /// Hands the receives to `submit`, and leaves the chain empty.
    #[inline]
    pub(crate) fn post(
        &mut self,
        capacity: ReceiveCapacity,
        submit: impl FnOnce(&[ReceiveRequest]) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        let chain = &self.storage.requests[..mem::take(&mut self.len)];
        let Some(last) = chain.last() else { return Ok(()) };
        if capacity.entries == 0 {
            return Err(PostError { posted: 0, refusal: Refusal::TooManyEntries });
        }
        let next = last.next.replace(ptr::null());
        let outcome = submit(chain);
        last.next.set(next);
        outcome
    }
}

impl fmt::Debug for ReceiveChain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ReceiveChain({} of {})", self.len, self.capacity)
    }
}

/// Hands `receives` to `submit`, a chain at a time.
#[inline]
pub(crate) fn post<const N: usize>(
    receives: impl IntoIterator<Item = (u64, [Sge; N])>,
    capacity: ReceiveCapacity,
    mut submit: impl FnMut(&[ReceiveRequest]) -> Result<(), PostError>,
) -> Result<(), PostError> {
    if N > capacity.entries as usize {
        return Err(PostError { posted: 0, refusal: Refusal::TooManyEntries });
    }
    let mut receives = receives.into_iter();
    let mut posted = 0;
    loop {
        let mut requests = [const { MaybeUninit::<ReceiveRequest>::uninit() }; CHAIN];
        let mut lists = [const { [MaybeUninit::<Sge>::uninit(); N] }; CHAIN];
        let first = requests.as_mut_ptr().cast::<ReceiveRequest>();
        let mut count = 0;
        for (room, (id, list)) in lists.iter_mut().zip(&mut receives) {
            let entry_count =
                Sge::pack(list, room).map_err(|refusal| PostError { posted, refusal })? as u32;
            let (next, entries) = (first.wrapping_add(count + 1), room.as_ptr().cast());
            // SAFETY: there are as many requests as lists.
            unsafe { first.add(count).write(ReceiveRequest::new(id, next, entries, entry_count)) };
            count += 1;
        }
        if count == 0 {
            return Ok(());
        }
        // SAFETY: the first `count` requests were just written.
        let chain = unsafe {
            (*first.add(count - 1)).next.set(ptr::null());
            slice::from_raw_parts(first, count)
        };
        submit(chain).map_err(|error| PostError { posted: posted + error.posted, ..error })?;
        if count < CHAIN {
            return Ok(());
        }
        posted += count;
    }
}
