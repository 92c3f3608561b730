//! Telling threads and `asyncio` tasks that a request may be over, from a thread that has no interpreter.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Wake;
use std::thread::Thread;

use byway_btl::Signal;
use byway_process::lock;
use pyo3::prelude::*;

use crate::error::translate;

/// The tokens of an event loop's tasks that have been woken, and a descriptor that says there are some.
pub struct Woken(Mutex<Vec<u64>>, Signal);

/// An event loop's end of that.
#[pyclass(frozen, name = "_Wakeups", module = "byway._native")]
pub struct Wakeups(pub Arc<Woken>);

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(Woken(Mutex::default(), Signal::new().map_err(translate)?))))
    }

    /// The descriptor, which is readable while there are tokens.
    fn fileno(&self) -> RawFd {
        self.0.1.as_fd().as_raw_fd()
    }

    /// Takes the tokens.
    fn take(&self) -> Vec<u64> {
        self.0.1.clear();
        std::mem::take(&mut lock(&self.0.0))
    }
}

/// Someone who waits for a request.
pub enum Waiter {
    Thread(Thread),
    Task(Arc<Woken>, u64),
}

impl Waiter {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Thread(this), Self::Thread(that)) => this.id() == that.id(),
            (Self::Task(_, this), Self::Task(_, that)) => this == that,
            _ => false,
        }
    }

    fn wake(self) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Task(woken, token) => {
                lock(&woken.0).push(token);
                woken.1.raise();
            }
        }
    }
}

/// The one waker of a request, however many wait for that.
#[derive(Default)]
pub struct Waiters {
    pub is_woken: AtomicBool,
    list: Mutex<Vec<Waiter>>,
}

impl Waiters {
    /// Has `waiter` woken once.
    pub fn add(&self, waiter: Waiter) {
        let mut list = lock(&self.list);
        if !list.iter().any(|known| known.is(&waiter)) {
            list.push(waiter);
        }
    }

    /// Takes back an [`add`](Self::add).
    pub fn remove(&self, waiter: &Waiter) {
        lock(&self.list).retain(|known| !known.is(waiter));
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        let waiters = std::mem::take(&mut *lock(&self.list));
        waiters.into_iter().for_each(Waiter::wake);
    }
}
