//! The send buffers that all links share, for frames and for unregistered puts, gets and atomics.
//!
//! A link whose peer is stopped keeps its buffers indefinitely. So every link is guaranteed a few,
//! and the pool grows if that is the only way to give them. A link gets more than its guarantee
//! only while fewer are in use than the pool started with, which bounds the pool.

use std::mem;

use byway_verbs::{ProtectionDomain, Provider, Result};

use super::pool::{Buffer, Pool};
use super::sizes::Sizes;

/// The buffers that a link can have whatever the others hold.
const GUARANTEED: u32 = 4;
/// The buffers that one registration adds.
const GROWTH: usize = 32;

pub(super) struct SendPool<P: Provider> {
    /// A stack, so that the next buffer is the one most likely to be in the cache.
    free: Vec<Buffer>,
    /// The buffers that the pool starts with and shrinks back to, and how many more it has now.
    initial: usize,
    added: usize,
    /// Whether the initial buffers have been too few since the last review.
    was_short: bool,
    /// Whether a registration has failed since the last review.
    is_growth_paused: bool,
    pool: Pool<P>,
}

impl<P: Provider> SendPool<P> {
    pub(super) fn new(domain: &ProtectionDomain<P>, sizes: &Sizes) -> Result<Self> {
        let (mut pool, mut free) = (Pool::new(domain, sizes.frame), Vec::new());
        let initial = sizes.send_buffers as usize;
        pool.grow(initial, &mut free)?;
        Ok(Self { free, initial, added: 0, was_short: false, is_growth_paused: false, pool })
    }

    /// Whether a link that already has `held` buffers can have one more, without the pool growing.
    #[inline]
    pub(super) fn has_buffer_for(&self, held: u32) -> bool {
        self.free.len() > if held < GUARANTEED { 0 } else { self.added }
    }

    /// Whether a link that has `held` buffers is unlikely to want for one, if it keeps them a while.
    pub(super) fn can_lend_more(&self, held: u32) -> bool {
        held < GUARANTEED || self.free.len() > self.added + self.initial / 4 * 3
    }

    /// Takes a buffer for a link that already has `held`.
    #[inline]
    pub(super) fn take(&mut self, held: u32) -> Option<Buffer> {
        if self.free.len() <= self.added {
            self.was_short = true;
            if held >= GUARANTEED {
                return None;
            }
            if self.free.is_empty() && !self.is_growth_paused {
                self.grow();
            }
        }
        self.free.pop()
    }

    #[inline]
    pub(super) fn give_back(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    #[cold]
    fn grow(&mut self) {
        match self.pool.grow(GROWTH, &mut self.free) {
            Ok(()) => self.added += GROWTH,
            Err(error) => {
                self.is_growth_paused = true;
                byway_process::warn_once("send buffers", || {
                    format!("peers must wait for each other's send buffers: {error}")
                });
            }
        }
    }

    /// Frees the added buffers if none has been needed since the last review, and lets a failed
    /// growth be tried again.
    pub(super) fn review(&mut self) {
        let is_idle =
            !mem::take(&mut self.was_short) && self.free.len() == self.initial + self.added;
        if is_idle && mem::take(&mut self.added) > 0 {
            self.pool.shrink(&mut self.free);
        }
        self.is_growth_paused = false;
    }
}
