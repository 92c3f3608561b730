//! The two threads that serve a [`Watcher`]: the reader of its events, and the reaper.

use std::io;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use byway_process::{Plugged, spawn};

use super::watcher::Watcher;
use crate::signal::Signal;

/// How long the reaper lets changes gather.
const REAPER_PAUSE: Duration = Duration::from_millis(10);

/// Dropping it ends the watch and joins the threads. Every change is in the log by then.
pub(super) struct Threads {
    watcher: Arc<Watcher>,
    stop_reader: Signal,
    stop_reaper: Arc<AtomicBool>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    /// Starts the reader, and the reaper, which calls `reap` soon after the log grows.
    pub fn start(watcher: &Arc<Watcher>, reap: impl Fn() + Send + 'static) -> io::Result<Self> {
        let _plugged = Plugged::streams();
        let mut this = Self {
            watcher: Arc::clone(watcher),
            stop_reader: Signal::new()?,
            stop_reaper: Arc::default(),
            handles: Vec::new(),
        };
        let stop = Arc::clone(&this.stop_reaper);
        let reaper = this.add("byway-unpin", move || {
            while !stop.load(Ordering::Acquire) {
                thread::park();
                if !stop.load(Ordering::Acquire) {
                    reap();
                    thread::sleep(REAPER_PAUSE);
                }
            }
        })?;
        // Only the reader may stay real-time, since the program's threads wait for it.
        // SAFETY: the thread has not been joined, and the parameters are plain numbers.
        unsafe {
            libc::pthread_setschedparam(
                reaper.as_pthread_t(),
                libc::SCHED_OTHER,
                &std::mem::zeroed(),
            )
        };
        let reaper = reaper.thread().clone();

        // A thread allocates and frees as it starts, so nothing may be watched until it has.
        let started = Arc::new(Barrier::new(2));
        let (watcher, stop, own) = (Arc::clone(watcher), this.stop_reader.clone(), started.clone());
        this.add("byway-watch", move || {
            own.wait();
            watcher.read_events(&stop, &reaper);
        })?;
        started.wait();
        Ok(this)
    }

    /// Starts a thread that may run on any CPU, since its maker may be pinned to one and spin there.
    fn add(
        &mut self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<&JoinHandle<()>> {
        /// Linux has at most 8,192 CPUs, and leaves out those that the cpuset does not allow.
        const ALL: [u64; 128] = [u64::MAX; 128];
        let handle = spawn(name, work)?;
        // SAFETY: the thread has not been joined, and the mask is as long as stated.
        unsafe {
            libc::pthread_setaffinity_np(
                handle.as_pthread_t(),
                size_of_val(&ALL),
                ALL.as_ptr().cast(),
            )
        };
        self.handles.push(handle);
        Ok(&self.handles[self.handles.len() - 1])
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.watcher.unwatch();
        self.stop_reader.set();
        self.stop_reaper.store(true, Ordering::Release);
        for handle in self.handles.drain(..) {
            handle.thread().unpark();
            // A panic there has been reported already.
            let _ = handle.join();
        }
    }
}
