//! Receive requests, chained on the stack in the layout of `ibv_recv_wr`.
//!
//! A [`ReceiveRequest`] is only ever lent to a provider, and its pointers are valid for the loan.

use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::{PostError, Refusal, Sge};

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
    pub(crate) id: u64,
    pub(crate) next: *const Self,
    pub(crate) entries: *const Sge,
    pub(crate) entry_count: u32,
}

impl ReceiveRequest {
    /// The id for its completion.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Where the message goes. The keys are unchecked.
    pub fn entries(&self) -> &[Sge] {
        // SAFETY: `post` lends a request only while its entries are initialised and in place.
        unsafe { slice::from_raw_parts(self.entries, self.entry_count as usize) }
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
            unsafe { first.add(count).write(ReceiveRequest { id, next, entries, entry_count }) };
            count += 1;
        }
        if count == 0 {
            return Ok(());
        }
        // SAFETY: the first `count` requests were just written.
        let chain = unsafe {
            (*first.add(count - 1)).next = ptr::null();
            slice::from_raw_parts(first, count)
        };
        submit(chain).map_err(|error| PostError { posted: posted + error.posted, ..error })?;
        if count < CHAIN {
            return Ok(());
        }
        posted += count;
    }
}
