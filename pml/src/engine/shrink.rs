//! Giving memory back after a peak.
//!
//! The tables only grow while they are in use, so that steady traffic allocates nothing. Once they
//! have been mostly empty for a while they are cut down, and the allocator returns what is free.

use std::time::{Duration, Instant};

use byway_btl::Btl;

use super::{Engine, Layers};

/// Longer than the gaps in a program that reaches the same peak over and over.
const PATIENCE: Duration = Duration::from_millis(500);
/// Once messages have freed this many bytes, the allocator is likely to be keeping some.
const WORTH_TRIMMING: usize = 32 << 20;

/// A time in which the engine has had more memory than it needs.
#[derive(Default)]
pub struct Lull {
    since: Option<Instant>,
    /// What the pool had freed by then.
    freed: usize,
    /// The engine's activity when it last shrank. Until that changes there is no more to gain.
    shrunk_at: u64,
}

impl Lull {
    /// When the engine will shrink, unless the peak comes back.
    pub fn end(&self) -> Option<Instant> {
        self.since.map(|since| since + PATIENCE)
    }
}

impl<B: Btl> Engine<B> {
    pub(super) fn shrink_after_a_peak(&mut self) {
        let (activity, Layers { base, messages, collectives, .. }, lull) =
            (self.activity(), &self.layers, &mut self.lull);
        let freed = base.pool.freed();
        let is_oversized = base.ops.is_oversized()
            || messages.is_oversized()
            || collectives.is_oversized()
            || freed >= WORTH_TRIMMING;
        let is_freeing = std::mem::replace(&mut lull.freed, freed) != freed;
        if !is_oversized || lull.shrunk_at == activity {
            lull.since = None;
        } else if is_freeing || lull.since.is_none() {
            lull.since = Some(self.now);
        } else if lull.end().is_some_and(|end| end <= self.now) {
            *lull = Lull { shrunk_at: activity, ..Lull::default() };
            self.shrink();
        }
    }

    fn shrink(&mut self) {
        let Layers { base, transfers, messages, origin, collectives, .. } = &mut self.layers;
        base.ops.shrink();
        base.channels.shrink();
        base.pool = Default::default();
        transfers.shrink();
        messages.shrink();
        origin.shrink();
        collectives.shrink();
        // glibc keeps freed memory that lies below any block in use, unless it is asked.
        #[cfg(target_env = "gnu")]
        // SAFETY: it touches only memory that is free.
        unsafe {
            libc::malloc_trim(0)
        };
    }
}
