//! What connections leave for the next push or poll to do.

use std::mem;

use crate::{Error, Link, Signal};

pub(super) struct Worklist {
    /// The links that may have held frames, a probe or a credit update to post.
    due: Vec<Link>,
    /// The failures that are yet to be reported.
    failures: Vec<(Link, Error)>,
    /// Wakes a sleeper for what happens outside a poll and wakes no other descriptor.
    alarm: Signal,
}

impl Worklist {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self { due: Vec::new(), failures: Vec::new(), alarm: Signal::new()? })
    }

    /// Makes sure that sending allocates nothing, even if this many links are due at once.
    pub(super) fn reserve(&mut self, links: usize) {
        self.due.reserve(links);
    }

    /// The number of due links and failures.
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.due.len() + self.failures.len()
    }

    #[inline(always)]
    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    #[inline]
    pub(super) fn add_due(&mut self, link: Link) {
        self.due.push(link);
    }

    /// Exchanges the list of due links for another.
    #[inline]
    pub(super) fn replace_due(&mut self, due: Vec<Link>) -> Vec<Link> {
        mem::replace(&mut self.due, due)
    }

    pub(super) fn has_failures(&self) -> bool {
        !self.failures.is_empty()
    }

    pub(super) fn add_failure(&mut self, link: Link, error: Error) {
        self.failures.push((link, error));
        self.alarm.raise();
    }

    pub(super) fn take_failures(&mut self) -> Vec<(Link, Error)> {
        mem::take(&mut self.failures)
    }

    /// Drops whatever is listed for a link.
    pub(super) fn forget(&mut self, link: Link) {
        self.due.retain(|&due| due != link);
        self.failures.retain(|&(failed, _)| failed != link);
    }

    pub(super) fn alarm(&self) -> &Signal {
        &self.alarm
    }
}
