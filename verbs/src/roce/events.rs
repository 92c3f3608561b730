//! The asynchronous events of one opening of the device.

use std::collections::VecDeque;
use std::io;
use std::sync::{Mutex, PoisonError};

use crate::Event;
use crate::signal::Signal;

pub struct Events {
    queue: Mutex<VecDeque<Event>>,
    /// Set while the queue has an event.
    pub signal: Signal,
}

impl Events {
    pub fn new() -> io::Result<Self> {
        Ok(Self { queue: Mutex::default(), signal: Signal::new()? })
    }

    pub fn push(&self, event: Event) {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        queue.push_back(event);
        self.signal.set();
    }

    pub fn pop(&self) -> Option<Event> {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let event = queue.pop_front()?;
        if queue.is_empty() {
            self.signal.clear();
        }
        Some(event)
    }
}
