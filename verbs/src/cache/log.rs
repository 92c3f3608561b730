//! The changes to watched memory, in a ring that one thread writes and any may read.
//!
//! A thread that unmaps watched memory sleeps until the writer has taken its event, and may hold any
//! lock meanwhile, the allocator's included. So the writer waits for nothing: it overwrites, and a
//! reader that falls behind is told that everything has changed.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};
use std::thread;
use std::time::{Duration, Instant};

const CAPACITY: u64 = 8192;

/// Pages that are no longer the ones that were at these addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Change {
    pub pages: Range<usize>,
    /// Whether it is `madvise`, which is announced before it takes the pages away.
    pub is_discard: bool,
}

pub(super) struct Log {
    /// A start, whose lowest bit marks a discard, and an end.
    slots: Box<[[AtomicUsize; 2]]>,
    written: AtomicU64,
    /// Odd while the writer may have events that it has yet to write.
    round: AtomicU64,
}

impl Log {
    pub fn new() -> Self {
        let slots = (0..CAPACITY).map(|_| Default::default()).collect();
        Self { slots, written: AtomicU64::new(0), round: AtomicU64::new(0) }
    }

    /// Writes what `take` gets from the kernel, which wakes the threads that made the changes.
    pub fn write<I: Iterator<Item = Change>, E>(
        &self,
        take: impl FnOnce() -> Result<I, E>,
    ) -> Result<(), E> {
        self.round.fetch_add(1, SeqCst);
        fence(SeqCst);
        let outcome = take().map(|changes| {
            for Change { pages, is_discard } in changes {
                let [start, end] = self.slot(self.written.load(SeqCst));
                start.store(pages.start | usize::from(is_discard), SeqCst);
                end.store(pages.end, SeqCst);
                self.written.fetch_add(1, SeqCst);
            }
        });
        self.round.fetch_add(1, SeqCst);
        outcome
    }

    /// Waits a little for all that the writer has taken to be written, and says whether it is.
    pub fn settle(&self, patience: Duration) -> bool {
        fence(SeqCst);
        let round = self.round.load(SeqCst);
        round.is_multiple_of(2) || persist(patience, || self.round.load(SeqCst) != round)
    }

    /// Passes on the changes from a position, and gives the position after them.
    pub fn read(&self, from: u64, mut apply: impl FnMut(Change)) -> u64 {
        let to = self.written.load(SeqCst);
        for position in from..to {
            let [start, end] = self.slot(position).each_ref().map(|word| word.load(SeqCst));
            let written = self.written.load(SeqCst);
            if written - position >= CAPACITY {
                apply(Change { pages: 0..usize::MAX, is_discard: true });
                return written;
            }
            apply(Change { pages: start & !1..end, is_discard: start & 1 == 1 });
        }
        to
    }

    fn slot(&self, position: u64) -> &[AtomicUsize; 2] {
        &self.slots[(position % CAPACITY) as usize]
    }
}

/// Tries until it works or patience runs out, and lets the threads that it waits for have the core.
pub(super) fn persist(patience: Duration, mut works: impl FnMut() -> bool) -> bool {
    /// The writer, and then the thread that it wakes, may each need a turn.
    const LEAST_TURNS: u32 = 3;
    let start = Instant::now();
    (0..).take_while(|&turn| turn < LEAST_TURNS || start.elapsed() < patience).any(|_| {
        thread::yield_now();
        works()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(n: u64) -> Change {
        Change { pages: (n as usize) << 12..(n as usize + 1) << 12, is_discard: n % 3 == 1 }
    }

    fn read(log: &Log, from: u64) -> (Vec<Change>, u64) {
        let mut changes = Vec::new();
        let to = log.read(from, |change| changes.push(change));
        (changes, to)
    }

    #[test]
    fn a_reader_that_falls_behind_is_told_that_everything_has_changed() {
        let (log, count) = (Log::new(), CAPACITY + 10);
        log.write(|| Ok::<_, ()>((0..count).map(change))).unwrap();
        assert_eq!(read(&log, 11), ((11..count).map(change).collect(), count));
        let everything = Change { pages: 0..usize::MAX, is_discard: true };
        assert_eq!(read(&log, 10), (vec![everything], count));
    }

    #[test]
    fn the_log_is_unsettled_while_its_writer_holds_events() {
        let log = Log::new();
        let take = || Err::<std::iter::Empty<_>, _>(log.settle(Duration::ZERO));
        assert_eq!(log.write(take), Err(false));
        assert!(log.settle(Duration::ZERO));
    }
}
