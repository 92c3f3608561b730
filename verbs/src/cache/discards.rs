//! Memory that `madvise` may be about to discard.
//!
//! Linux announces `MADV_DONTNEED` and `MADV_FREE` before it takes the pages away, and says nothing
//! after. Pages that are pinned between the two would go stale unseen. So nothing there is kept until
//! a grace period has passed, in which every thread has been seen outside such a call.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;
use std::{fs, io};

use byway_process::Plugged;
use libc::pid_t;

use super::tenant::{includes, overlap};

/// The discards that may not be over, from the oldest, each with its number.
#[derive(Default)]
pub(super) struct Discards {
    pending: VecDeque<(Range<usize>, u64)>,
    count: u64,
}

impl Discards {
    const MOST: usize = 64;

    pub fn add(&mut self, pages: Range<usize>) {
        self.count += 1;
        self.pending.retain(|(older, _)| !includes(&pages, older));
        if self.pending.len() == Self::MOST
            && let Some((oldest, _)) = self.pending.pop_front()
        {
            let (next, _) = &mut self.pending[0];
            *next = oldest.start.min(next.start)..oldest.end.max(next.end);
        }
        self.pending.push_back((pages, self.count));
    }

    /// How many there have ever been.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Forgets the first `count`.
    pub fn forget(&mut self, count: u64) {
        self.pending.retain(|&(_, number)| number > count);
    }

    pub fn threaten(&self, pages: &Range<usize>) -> bool {
        self.pending.iter().any(|(discarded, _)| overlap(discarded, pages))
    }
}

/// The wait for every thread to leave whatever `madvise` it was in.
#[derive(Default)]
pub(super) struct GracePeriod {
    /// The discards that had been announced when it began.
    count: u64,
    /// The threads not yet seen outside, each with its time in user mode then.
    suspects: Vec<(pid_t, Option<(i64, i64)>)>,
    not_before: Option<Instant>,
}

impl GracePeriod {
    /// Looking at threads takes at most this part of the time.
    const RESTRAINT: u32 = 8;

    /// Begins a period for the first `count` discards, unless one is under way. If that one has
    /// ended, it says how many discards are over.
    pub fn advance(&mut self, count: u64) -> Option<u64> {
        let start = Instant::now();
        if self.not_before.is_some_and(|time| start < time) {
            return None;
        }
        let outcome = self.look(count);
        self.not_before = Some(start + start.elapsed() * Self::RESTRAINT);
        outcome
    }

    fn look(&mut self, count: u64) -> Option<u64> {
        let _plugged = Plugged::streams();
        if self.suspects.is_empty() {
            // A listing skips threads if one that it has named ends meanwhile.
            let listed = threads().ok()?;
            (listed == threads().ok()?).then_some(())?;
            self.count = count;
            self.suspects = listed.into_iter().map(|id| (id, user_time(id))).collect();
        }
        // SAFETY: it has no precondition.
        let own = unsafe { libc::gettid() };
        self.suspects.retain(|&(id, then)| {
            let has_run = || then.is_some_and(|then| user_time(id).is_some_and(|now| now > then));
            id != own && !has_run() && may_be_discarding(id)
        });
        self.suspects.is_empty().then_some(self.count)
    }
}

fn threads() -> io::Result<Vec<pid_t>> {
    let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    let entries = fs::read_dir("/proc/self/task")?;
    entries.map(|entry| id(entry?).ok_or(io::ErrorKind::InvalidData.into())).collect()
}

/// From its event to its end, the call only runs or sleeps uninterruptibly.
fn may_be_discarding(thread: pid_t) -> bool {
    match fs::read(format!("/proc/self/task/{thread}/stat")) {
        // The state follows the name, which is in brackets and may hold any byte.
        Ok(stat) => {
            let state = stat.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.get(1));
            matches!(state, Some(b'R' | b'D') | None)
        }
        Err(cause) => !matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
    }
}

/// It grows only while the thread is in user mode. The figure in `stat` is an estimate, which grows
/// in system calls too.
fn user_time(thread: pid_t) -> Option<(i64, i64)> {
    // Linux's `make_thread_cpuclock`, with `CPUCLOCK_VIRT`.
    let clock = !thread << 3 | 4 | 1;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only the time.
    (unsafe { libc::clock_gettime(clock, &mut time) } == 0).then_some((time.tv_sec, time.tv_nsec))
}
