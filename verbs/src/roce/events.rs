//! The asynchronous events of one opening of the device.

use std::collections::VecDeque;
use std::io;
use std::sync::Mutex;

use byway_process::lock;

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
        let mut queue = lock(&self.queue);
        queue.push_back(event);
        self.signal.set();
    }

    pub fn pop(&self) -> Option<Event> {
        let mut queue = lock(&self.queue);
        let event = queue.pop_front()?;
        if queue.is_empty() {
            self.signal.clear();
        }
        Some(event)
    }
}
