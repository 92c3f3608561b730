//! Flow control for eager messages, which a receiver must store if it has no buffer for them.
//!
//! A receiver grants each peer a window of bytes. A message costs its length and a fixed overhead,
//! and the cost comes back when a receive takes it. A sender without credit sends an RTS
//! and keeps the payload. The counts run for ever and wrap, so each header repeats them for free.

use std::ops::RangeInclusive;

use crate::types::Violation;

/// The bytes of credit that an endpoint may grant each peer.
pub const CREDIT_RANGE: RangeInclusive<u32> = 0..=32 << 20;

/// About what it takes to store and index a message, beyond its payload.
const OVERHEAD: usize = 128;

#[inline(always)]
pub fn cost(len: usize) -> usize {
    len.saturating_add(OVERHEAD)
}

/// The credit that we hold for sending to a peer.
#[derive(Default)]
pub struct Allowance {
    window: u32,
    spent: u32,
    released: u32,
}

impl Allowance {
    pub fn open(&mut self, window: u32) {
        self.window = window.min(*CREDIT_RANGE.end());
    }

    #[inline(always)]
    pub fn covers(&self, len: usize) -> bool {
        cost(len).saturating_add(self.spent.wrapping_sub(self.released) as usize)
            <= self.window as usize
    }

    #[inline(always)]
    pub fn spend(&mut self, len: usize) {
        self.spent = self.spent.wrapping_add(cost(len) as u32);
    }

    #[cfg(test)]
    pub fn spent(&self) -> u32 {
        self.spent
    }

    /// Takes the peer's running total from a header.
    #[inline(always)]
    pub fn update(&mut self, released: u32) {
        self.released = released;
    }
}

/// The credit that we have granted a peer.
pub struct Ledger {
    window: u32,
    /// The cost of the peer's messages that we store.
    stored: usize,
    /// A header has only its low half. The [meter](super::meter) needs it all.
    released: u64,
    /// The total that the peer has been told.
    reported: u32,
}

impl Ledger {
    pub fn new(window: u32) -> Self {
        Self { window, stored: 0, released: 0, reported: 0 }
    }

    pub fn window(&self) -> u32 {
        self.window
    }

    /// The cost of the peer's messages that we store.
    pub fn stored(&self) -> usize {
        self.stored
    }

    /// Accounts for a message that no receive was waiting for.
    pub fn store(&mut self, len: usize) -> Result<(), Violation> {
        let stored = self.stored.saturating_add(cost(len));
        if stored > self.window as usize {
            return Err(Violation("more than its credit allows"));
        }
        self.stored = stored;
        Ok(())
    }

    /// Accounts for a stored message that a receive took.
    #[inline]
    pub fn unstore(&mut self, len: usize) {
        self.stored -= cost(len);
    }

    /// Gives a message's cost back.
    #[inline(always)]
    pub fn release(&mut self, len: usize) {
        self.released += len.wrapping_add(OVERHEAD) as u64;
    }

    /// All the credit that has been given back.
    pub fn released(&self) -> u64 {
        self.released
    }

    /// Whether so much is unreported that it is worth a fragment of its own.
    #[inline(always)]
    pub fn is_overdue(&self) -> bool {
        self.total().wrapping_sub(self.reported) > self.window / 4
    }

    /// The running total, for a header.
    #[inline(always)]
    pub fn total(&self) -> u32 {
        self.released as u32
    }

    /// Notes that a header with the current total has left.
    #[inline(always)]
    pub fn mark_reported(&mut self) {
        self.reported = self.total();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_holds_across_the_wrap_of_the_totals() {
        let (mut allowance, mut ledger) = (Allowance::default(), Ledger::new(1 << 20));
        allowance.open(1 << 20);
        let len = (1 << 18) - OVERHEAD;
        for _ in 0..5000 {
            for _ in 0..4 {
                assert!(allowance.covers(len));
                allowance.spend(len);
                ledger.store(len).unwrap();
            }
            assert!(!allowance.covers(0) && ledger.store(0).is_err());
            for _ in 0..4 {
                ledger.unstore(len);
                ledger.release(len);
            }
            assert!(ledger.is_overdue());
            allowance.update(ledger.total());
            ledger.mark_reported();
        }
    }
}
