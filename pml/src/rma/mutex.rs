//! What those who share a window's memory share beside it: the mutex on its atomics, and a count of
//! the threads that wait for a signal.
//!
//! The mutex is one word that names its holder's process, so that a waiter can take it over from
//! one that has died. A robust mutex would do the same, at twice the cost of an atomic.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::sync::barrier;

const FREE: u64 = 0;
const SPINS: u32 = 200;
/// Longer than a running holder keeps the mutex.
const MOMENT: Duration = Duration::from_micros(100);
/// Between attempts at a mutex that is kept for longer.
pub const RETRY: Duration = Duration::from_millis(1);

/// A process: its id, and some of its start time, since ids are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    /// This process, and the PID namespace in which that name holds. Without `/proc` that is 0,
    /// and no other process shares the mutex.
    pub fn this() -> (Self, u64) {
        let namespace = std::fs::metadata("/proc/self/ns/pid").map(|found| found.ino());
        let this = Self::living(std::process::id()).ok().flatten().zip(namespace.ok());
        this.unwrap_or((Self(std::process::id().into()), 0))
    }

    /// The process that has an id now, unless there is none or all its threads have ended.
    fn living(pid: u32) -> std::io::Result<Option<Self>> {
        // qemu-user makes up a process's own `stat`, with another start time for each thread that asks.
        let stat = match std::fs::read(format!("/proc/{pid}/task/{pid}/stat")) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {
                // `/proc` may be absent, or hide the process.
                let found = Pid::from_raw(pid.cast_signed().max(0)).map(test_kill_process);
                return if matches!(found, None | Some(Err(Errno::SRCH))) {
                    Ok(None)
                } else {
                    Err(error)
                };
            }
            other => other?,
        };
        // The fields after the name, which may hold anything, start with proc_pid_stat(5)'s third.
        let stat = String::from_utf8_lossy(&stat);
        let fields: Vec<_> = stat.rsplit(')').next().unwrap_or("").split_whitespace().collect();
        let [state, threads, started] = [3, 20, 22].map(|field| fields.get(field - 3).copied());
        let started: u64 = started.and_then(|ticks| ticks.parse().ok()).unwrap_or(0);
        let has_ended = matches!((state, threads), (Some("Z" | "X"), Some("0" | "1")));
        Ok((!has_ended).then_some(Self(started << 32 | u64::from(pid))))
    }

    fn is_dead(self) -> bool {
        Self::living(self.0 as u32).is_ok_and(|now| now != Some(self))
    }
}

#[repr(C, align(128))]
pub struct Control {
    holder: AtomicU64,
    /// The owner's PID namespace. Only processes in it can tell whether a holder lives.
    pub namespace: AtomicU64,
    pub sleepers: AtomicU32,
}

impl Control {
    /// Does `work`, which must not panic, under the mutex, unless a living holder keeps that for
    /// more than a moment. Such a holder may be stopped, so an engine must not wait for it.
    ///
    /// A holder that died leaves each element with its old value or its new one.
    ///
    /// A get, a `read` and a NIC reach the same words without the mutex. So that a signal still orders
    /// its data for them, `work` stores after every earlier access, and loads before every later one.
    #[inline(always)]
    pub fn try_locked<T>(&self, this: Process, work: impl FnOnce() -> T) -> Option<T> {
        if !self.take_from(FREE, this) && !self.contend(this) {
            return None;
        }
        barrier::before_publishing();
        let result = work();
        barrier::after_observing();
        self.holder.store(FREE, Ordering::Release);
        Some(result)
    }

    #[inline(always)]
    fn take_from(&self, holder: u64, Process(this): Process) -> bool {
        self.holder.compare_exchange(holder, this, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    fn contend(&self, this: Process) -> bool {
        let start = Instant::now();
        for attempt in 0.. {
            if self.holder.load(Ordering::Relaxed) == FREE && self.take_from(FREE, this) {
                return true;
            }
            match attempt {
                ..SPINS => std::hint::spin_loop(),
                _ if start.elapsed() < MOMENT => std::thread::yield_now(),
                _ => break,
            }
        }
        let holder = self.holder.load(Ordering::Relaxed);
        // Our own name may lack its start time, and would then look like a dead process's.
        (holder == FREE || (holder != this.0 && Process(holder).is_dead()))
            && self.take_from(holder, this)
    }
}

/// Repeats an attempt at the mutex until it succeeds. It is never called inside the engine.
#[inline(always)]
pub fn insist<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(result) => return result,
            None => std::thread::sleep(RETRY),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_is_taken_over_from_a_holder_that_died_whether_or_not_it_is_reaped() {
        let (this, _) = Process::this();
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let holder = Process::living(child.id()).unwrap().unwrap();
        assert!(!holder.is_dead() && !this.is_dead() && Process(this.0 ^ 1 << 32).is_dead());
        child.kill().unwrap();
        for _ in 0..2 {
            let control =
                Control { holder: holder.0.into(), namespace: 0.into(), sleepers: 0.into() };
            let holder = || control.holder.load(Ordering::Relaxed);
            assert_eq!(insist(|| control.try_locked(this, holder)), this.0);
            child.wait().unwrap();
        }
    }
}
