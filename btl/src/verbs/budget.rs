//! The entries of the completion queue that all links share.
//!
//! A failure completes every request, signalled or not, so each request reserves an entry until it
//! is retired, and the queue cannot overrun. An idle link keeps the entries of its *tail*: the
//! unsignalled requests after its last signalled one. All tails together get only half of the
//! entries that receive buffers can never take, so whoever finds none free has a completion to wait
//! for.

pub(super) struct CompletionBudget {
    /// Entries that no request or receive has reserved.
    free: u32,
    /// How many more requests may join tails.
    tail_allowance: u32,
    /// How many more entries may go to receive buffers, and the eighths of new entries that may.
    receive_allowance: u32,
    receive_eighths: u32,
}

impl CompletionBudget {
    /// Links that have their own receive queues need most of the entries for those.
    pub(super) fn new(shares_receives: bool) -> Self {
        let receive_eighths = if shares_receives { 1 } else { 6 };
        Self { free: 0, tail_allowance: 0, receive_allowance: 0, receive_eighths }
    }

    /// Adds entries that the queue has gained.
    pub(super) fn grow(&mut self, count: u32) {
        let receives = count / 8 * self.receive_eighths;
        self.free += count;
        self.receive_allowance += receives;
        self.tail_allowance += (count - receives) / 2;
    }

    pub(super) fn can_spare(&self, count: u32) -> bool {
        self.free.min(self.receive_allowance) >= count
    }

    /// Gives entries for good to receive buffers.
    pub(super) fn set_aside(&mut self, count: u32) {
        self.free -= count;
        self.receive_allowance -= count;
    }

    #[inline(always)]
    pub(super) fn has(&self, count: u32) -> bool {
        self.free >= count
    }

    pub(super) fn free(&self) -> u32 {
        self.free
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
