//! Watching memory: the userfaultfd, and the log of its events.
//!
//! Linux splits a mapping that is watched in part. So whole mappings are watched.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, Thread};
use std::time::Duration;

use byway_process::warn_once;
use rustix::io::Errno;
use rustix::param::page_size;

use super::log::{Log, persist};
use super::maps;
use super::userfaultfd::{Events, Probe, Userfaultfd, explain};
use crate::signal::Signal;

/// How many mappings are watched between one count of the process's mappings and the next.
const CENSUS_INTERVAL: usize = 1024;

pub(super) struct Watcher {
    userfaultfd: Userfaultfd,
    log: Log,
    /// How often a mapping that was not watched has been asked for.
    newcomers: AtomicUsize,
    is_crowded: AtomicBool,
}

impl Watcher {
    /// The error has the remedy, and is `Unsupported` if it is no use trying again.
    pub fn new() -> io::Result<Self> {
        let userfaultfd = Userfaultfd::open()?;
        // Nothing is watched yet. A sandbox may refuse every probe in the way that means `Watched`.
        if userfaultfd.probe(&any_page()) != Probe::Unwatched {
            let message = "userfaultfd does not behave as Linux's; run on Linux";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let stack = (&raw const userfaultfd).addr();
        maps::covering(&(stack..stack + 1))
            .map_err(|cause| explain("cannot read the process's mappings", cause, "mount /proc"))?;
        let (newcomers, is_crowded) = Default::default();
        Ok(Self { userfaultfd, log: Log::new(), newcomers, is_crowded })
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// As [`Userfaultfd::probe`], but it waits a little for changes to end, and `Watched` also means
    /// that every change that began before the call is in the log.
    pub fn probe(&self, pages: &Range<usize>, patience: Duration) -> Probe {
        let Self { userfaultfd, log, .. } = self;
        let mut probe = userfaultfd.probe(pages);
        if probe == Probe::Changing {
            persist(patience, || {
                probe = userfaultfd.probe(pages);
                probe != Probe::Changing
            });
        }
        if probe == Probe::Watched && !log.settle(patience) { Probe::Changing } else { probe }
    }

    /// Watches these pages, and cuts them at the ends of their mappings. Each mapping that was not
    /// watched before is first passed to `forget`.
    ///
    /// It gives `None` if changes got in the way, and fails with pages that cannot be watched.
    pub fn watch(
        &self,
        pages: &Range<usize>,
        patience: Duration,
        forget: impl Fn(&Range<usize>),
    ) -> Result<Option<Vec<Range<usize>>>, Range<usize>> {
        let register = |pages: &Range<usize>| {
            self.userfaultfd.register(pages).map_err(|cause| refuse(pages, cause))
        };
        match self.probe(pages, patience) {
            // It may be another userfaultfd that watches them.
            Probe::Watched => return register(pages).map(|()| Some(vec![pages.clone()])),
            Probe::Changing => return Ok(None),
            Probe::Unwatched => {}
        }
        let mappings = maps::covering(pages).map_err(|cause| refuse(pages, cause))?;
        if let Some(other) = mappings.iter().find(|mapping| !mapping.is_private_anonymous) {
            return Err(refuse(&other.pages, "it is a file or shared memory"));
        }
        let mut pieces = Vec::new();
        for maps::Mapping { pages: whole, .. } in mappings {
            let piece = whole.start.max(pages.start)..whole.end.min(pages.end);
            match self.probe(&piece, patience) {
                Probe::Watched => {}
                Probe::Changing => return Ok(None),
                Probe::Unwatched if self.is_crowded() => return Err(piece),
                Probe::Unwatched => forget(&whole),
            }
            register(&whole)?;
            pieces.push(piece);
        }
        // The mappings may have changed since they were listed.
        let are_watched = pieces.iter().all(|piece| self.probe(piece, patience) == Probe::Watched);
        Ok(are_watched.then_some(pieces))
    }

    /// Whether the process is short of mappings. One that is watched no longer merges with new ones
    /// beside it, and `malloc` fails when there are too many.
    fn is_crowded(&self) -> bool {
        if self.newcomers.fetch_add(1, Ordering::Relaxed) % CENSUS_INTERVAL == CENSUS_INTERVAL - 1 {
            let is_crowded = maps::all().map_or(true, |all| all.count() > most_mappings() / 4);
            self.is_crowded.store(is_crowded, Ordering::Relaxed);
            if is_crowded {
                warn_once("crowded mappings", || {
                    "new buffers are slow on RDMA, because the process has too many mappings for \
                     their registrations to be kept; raise the sysctl vm.max_map_count"
                        .into()
                });
            }
        }
        self.is_crowded.load(Ordering::Relaxed)
    }

    /// Stops watching every mapping. Closing does so only if no child has a copy of the descriptor,
    /// and one that ran no fork handler may. Each `munmap` would then wait for that child to end.
    pub fn unwatch(&self) {
        for maps::Mapping { pages, is_private_anonymous } in maps::all().into_iter().flatten() {
            if is_private_anonymous && self.userfaultfd.probe(&pages) != Probe::Unwatched {
                self.userfaultfd.unregister(&pages);
            }
        }
    }

    /// Logs events until `stop` is set, and then closes the userfaultfd.
    ///
    /// It never allocates, frees or takes a lock, since a thread that waits for it may hold any.
    pub fn read_events(&self, stop: &Signal, reaper: &Thread) {
        let mut events = Events::default();
        loop {
            let is_stopped = self.userfaultfd.wait(stop);
            match self.log.write(|| self.userfaultfd.read(&mut events)) {
                Ok(()) => reaper.unpark(),
                // The program has closed it. Nothing is watched now, and every probe says so.
                Err(Errno::BADF) => return,
                Err(_) => {}
            }
            if is_stopped {
                // The next watcher must know of a discard that has begun.
                if self.userfaultfd.probe(&any_page()) != Probe::Changing {
                    // A thread frees memory as it ends, and this one must not wait for itself.
                    return self.userfaultfd.close(stop);
                }
                thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

fn any_page() -> Range<usize> {
    1 << 20..(1 << 20) + page_size()
}

fn refuse(pages: &Range<usize>, cause: impl std::fmt::Display) -> Range<usize> {
    tracing::debug!(%cause, "registrations of {pages:x?} will not be cached");
    pages.clone()
}

fn most_mappings() -> usize {
    const LINUX_DEFAULT: usize = 65530;
    let mut text = String::new();
    let _ = maps::open("/proc/sys/vm/max_map_count").map(|mut it| it.read_to_string(&mut text));
    text.trim().parse().unwrap_or(LINUX_DEFAULT)
}
