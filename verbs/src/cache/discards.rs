//! Memory that `madvise` may be about to discard.
//!
//! Linux announces `MADV_DONTNEED` and `MADV_FREE` before it takes the pages away, and says nothing
//! after. Pages that are pinned between the two would go stale unseen. So nothing there is kept until
//! a grace period has passed, in which every thread has been seen outside such a call.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{fs, io};

use byway_process::{Plugged, warn_once};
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
    began: Option<Instant>,
    looks: u32,
    not_before: Option<Instant>,
}

impl GracePeriod {
    /// Looking at threads takes at most this part of the time.
    const RESTRAINT: u32 = 8;
    /// A period is too long after this time and this many looks. Only leases look, and may be rare.
    const TOO_LONG: (Duration, u32) = (Duration::from_secs(1), 8);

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
            (self.count, self.began, self.looks) = (count, Some(Instant::now()), 0);
            self.suspects = listed.into_iter().map(|id| (id, user_time(id))).collect();
        }
        // SAFETY: it has no precondition.
        let own = unsafe { libc::gettid() };
        self.suspects.retain(|&(id, then)| {
            let has_run = || then.is_some_and(|then| user_time(id).is_some_and(|now| now > then));
            id != own && !has_run() && may_be_discarding(id)
        });
        self.looks = self.looks.saturating_add(1);
        let Some(&(id, _)) = self.suspects.first() else { return Some(self.count) };
        let (time, looks) = Self::TOO_LONG;
        if self.looks >= looks && self.began.is_some_and(|began| began.elapsed() > time) {
            warn_once("grace period", || {
                let name = read(id, "comm").unwrap_or_default();
                format!(
                    "buffers in memory that madvise has discarded are slow on RDMA, because thread \
                     {id} ({}) stays in the kernel and may still be discarding; reuse buffers \
                     without freeing them, or have the allocator keep its pages",
                    name.trim_end()
                )
            });
        }
        None
    }
}

fn threads() -> io::Result<Vec<pid_t>> {
    let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    let entries = fs::read_dir("/proc/self/task")?;
    entries.map(|entry| id(entry?).ok_or(io::ErrorKind::InvalidData.into())).collect()
}

fn read(thread: pid_t, file: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/self/task/{thread}/{file}"))?).into())
}

/// From its event to its end, the call only runs or sleeps uninterruptibly.
fn may_be_discarding(thread: pid_t) -> bool {
    const PF_IO_WORKER: u32 = 0x10;
    let stat = match read(thread, "stat") {
        Ok(stat) => stat,
        Err(cause) => return !matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
    };
    // The state follows the name, which is in brackets and may hold any byte.
    let Some((name, rest)) = stat.rsplit_once(") ") else { return true };
    let flags = rest.split(' ').nth(6).and_then(|flags| flags.parse::<u32>().ok());
    match (rest.chars().next(), flags.map(|flags| flags & PF_IO_WORKER != 0)) {
        // io_uring leaves `madvise` to its workers, and never to the thread that polls its queue.
        (Some('R' | 'D'), Some(true)) => !name.contains("(iou-sqp-"),
        // A sleeper's file starts with the number of its system call, or with -1 if it is in none.
        (Some('D'), Some(false)) => {
            let call = read(thread, "syscall").unwrap_or_default();
            let number = call.split(' ').next().and_then(|number| number.parse().ok());
            matches!(number, Some(libc::SYS_madvise | libc::SYS_process_madvise) | None)
        }
        (state, _) => matches!(state, Some('R' | 'D') | None),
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
