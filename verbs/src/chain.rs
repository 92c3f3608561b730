//! Chains: several send-queue requests for the price of one doorbell.
//!
//! A doorbell is a write across PCIe on hardware and a system call on soft-RoCE, and costs more
//! than the requests that it announces.

use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::{ptr, slice};

use crate::send::{Demand, MAX_ENTRIES, SendRequest};
use crate::{Operation, PostError, Refusal, SendCapacity, SendFlags, Sge};

/// Requests gathered for [`QueuePair::post_chain`](crate::QueuePair::post_chain) to post with one
/// doorbell.
///
/// Its storage is within it and is left uninitialised, so making one on the stack costs nothing. It
/// copies scatter lists, but borrows inline data until it is posted:
///
/// ```compile_fail,E0505
/// # use byway_verbs::*;
/// # fn post<P: Provider>(qp: &mut QueuePair<P>) {
/// let mut chain = SendChain::new();
/// let bytes = vec![1, 2, 3];
/// let send = Operation::Send { data: Payload::Inline(&[&bytes]), immediate: None };
/// chain.push(0, SendFlags::empty(), send);
/// drop(bytes);
/// qp.post_chain(&mut chain);
/// # }
/// ```
pub struct SendChain<'data> {
    /// The first `len` are initialised. They are linked only when posted, so a chain may move.
    requests: [MaybeUninit<SendRequest>; SendChain::CAPACITY],
    len: usize,
    /// The requests' lists, end to end in the first `entry_count`.
    entries: [MaybeUninit<Sge>; 2 * MAX_ENTRIES],
    entry_count: usize,
    /// The most that any one request needs.
    demand: Demand,
    inline_data: PhantomData<&'data [u8]>,
}

// SAFETY: its pointers are to itself, and are set afresh before use; its data is `&[u8]`.
unsafe impl Send for SendChain<'_> {}

impl<'data> SendChain<'data> {
    /// The most requests in a chain. They may have 64 scatter entries between them.
    pub const CAPACITY: usize = 32;

    /// An empty chain.
    #[inline]
    pub fn new() -> Self {
        Self {
            requests: [const { MaybeUninit::uninit() }; SendChain::CAPACITY],
            len: 0,
            entries: [const { MaybeUninit::uninit() }; 2 * MAX_ENTRIES],
            entry_count: 0,
            demand: Demand::default(),
            inline_data: PhantomData,
        }
    }

    /// How many requests it holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds a request, whose completion will carry `id`.
    ///
    /// # Errors
    ///
    /// [`Refusal::Full`] if the chain must be posted first. The chain is unchanged by any error.
    #[inline(always)]
    pub fn push(
        &mut self,
        id: u64,
        flags: SendFlags,
        operation: Operation<'_, 'data>,
    ) -> Result<(), Refusal> {
        let slot = self.requests.get_mut(self.len).ok_or(Refusal::Full)?;
        let room = &mut self.entries[self.entry_count..];
        let (request, demand) = match SendRequest::encode(id, flags, operation, room) {
            Err(Refusal::TooManyEntries) if self.entry_count > 0 => Err(Refusal::Full),
            encoded => encoded,
        }?;
        slot.write(request);
        self.len += 1;
        self.entry_count += demand.entries;
        self.demand.entries = self.demand.entries.max(demand.entries);
        self.demand.inline = self.demand.inline.max(demand.inline);
        Ok(())
    }

    /// Links the requests, hands them to `submit`, and leaves the chain empty.
    #[inline]
    pub(crate) fn post(
        &mut self,
        capacity: &SendCapacity,
        submit: impl FnOnce(&[SendRequest]) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        let len = mem::take(&mut self.len);
        self.entry_count = 0;
        let fits = mem::take(&mut self.demand).check(capacity);
        fits.map_err(|refusal| PostError { posted: 0, refusal })?;
        if len == 0 {
            return Ok(());
        }
        let first = self.requests.as_mut_ptr().cast::<SendRequest>();
        let mut entries = self.entries.as_ptr().cast::<Sge>();
        // SAFETY: `push` wrote the first `len` requests, and their lists in the same order.
        let chain = unsafe {
            for index in 0..len {
                let request = first.add(index);
                (*request).next = if index + 1 < len { request.add(1) } else { ptr::null() };
                (*request).entries = entries;
                entries = entries.add((*request).entry_count as usize);
            }
            slice::from_raw_parts(first, len)
        };
        submit(chain)
    }
}

impl Default for SendChain<'_> {
    fn default() -> Self {
        Self::new()
    }
}
