//! The entries of the completion queue that all links share.
//!
//! A failure completes every request, signalled or not, so each request reserves an entry until it
//! is retired, and the queue cannot overrun. An idle link keeps the entries of its *tail*: the
//! unsignalled requests after its last signalled one. All tails together get only half of the
//! entries, so whoever finds none free has a completion to wait for.

#[derive(Default)]
pub(super) struct CompletionBudget {
    /// Entries that no request or receive has reserved.
    free: u32,
    /// How many more requests may join tails.
    tail_allowance: u32,
}

impl CompletionBudget {
    /// Adds entries that the queue has gained.
    pub(super) fn grow(&mut self, count: u32) {
        self.free += count;
        self.tail_allowance += count / 2;
    }

    /// Whether `count` entries can be set aside, with tails still held to half of the rest.
    pub(super) fn can_spare(&self, count: u32) -> bool {
        self.free > count && self.tail_allowance >= count.div_ceil(2)
    }

    /// Gives entries for good to receive buffers.
    pub(super) fn set_aside(&mut self, count: u32) {
        self.free -= count;
        self.tail_allowance -= count.div_ceil(2);
    }

    #[inline(always)]
    pub(super) fn has(&self, count: u32) -> bool {
        self.free >= count
    }

    /// Takes entries that [`has`](Self::has) found.
    #[inline(always)]
    pub(super) fn reserve(&mut self, count: u32) {
        self.free -= count;
    }

    #[inline(always)]
    pub(super) fn release(&mut self, count: u32) {
        self.free += count;
    }

    /// Says whether `count` more requests may go unsignalled, and if so counts them.
    #[inline(always)]
    pub(super) fn extend_tail(&mut self, count: u32) -> bool {
        self.tail_allowance.checked_sub(count).map(|left| self.tail_allowance = left).is_some()
    }

    /// Accounts for the end of a tail of `count` requests.
    #[inline(always)]
    pub(super) fn end_tail(&mut self, count: u32) {
        self.tail_allowance += count;
    }
}
