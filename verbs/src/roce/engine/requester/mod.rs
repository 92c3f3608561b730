//! The half of a queue pair that sends requests and hears what became of them (§9.7.6).
//!
//! ```text
//!   acknowledged          next           sent
//! ───────┼─────────────────┼──────────────┼──────────────▶
//!  done  │    in flight    │ to send again│ never sent
//! ```
//!
//! A responder keeps nothing that arrives out of order, so every recovery moves `next` back.
//! An error from any method is the fate of the oldest request, and the end of the queue pair.

mod responses;
mod transmit;

use std::collections::VecDeque;

use super::queues::Completions;
use super::send_queue::SendQueue;
use super::sequence::Sequence;
use super::time::Time;
use super::timer::Timer;
use super::window::{Congestion, Window};
use super::{DomainId, Resources};
use crate::provider::{Route, SendRequest};
use crate::{Connection, PortSettings, Refusal, Status};

/// How freely packets may go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    /// As the window allows.
    Free,
    /// One, after a timeout. Its answer shows whether anything was lost, or the peer was only slow.
    Probing,
    /// None until the timer runs out, for the peer has no receive.
    Paused,
    /// One, after such a pause.
    Resuming,
}

/// Why the timer ran out.
pub enum Expiry {
    /// No answer was due.
    Routine,
    Unanswered,
}

pub struct Requester {
    queue: SendQueue,
    domain: DomainId,
    agreed: Connection,

    /// Every packet before this one has arrived, and has brought back any data that it asked for.
    acknowledged: Sequence,
    next: Sequence,
    sent: Sequence,
    /// The packets before this one will be answered if they arrive.
    asked: Sequence,
    /// Where each read or atomic in flight ends. The responder has room for only so many.
    fetches: VecDeque<Sequence>,
    /// The last response that came while an earlier one is missing.
    last_stray: Option<Sequence>,

    pace: Pace,
    window: Window,
    /// It runs whenever the queue holds a request.
    timer: Timer,
}

impl Requester {
    pub fn new(queue: SendQueue, domain: DomainId, port: &PortSettings, route: &Route) -> Self {
        let first = Sequence::first(route.send_psn);
        Self {
            queue,
            domain,
            agreed: route.connection,
            acknowledged: first,
            next: first,
            sent: first,
            asked: first,
            fetches: VecDeque::with_capacity(route.connection.initiator_reads.into()),
            last_stray: None,
            pace: Pace::Free,
            window: Window::new(),
            timer: Timer::new(port.retry_interval()),
        }
    }

    #[inline]
    pub fn post(&mut self, now: Time, request: &SendRequest) -> Result<(), Refusal> {
        if self.queue.oldest().is_none() {
            self.timer.start(now);
        }
        self.queue.push(request, self.acknowledged, self.agreed.mtu.bytes())
    }

    pub fn deadline(&self) -> Time {
        self.timer.deadline()
    }

    /// Acts on the deadline having passed.
    pub fn expire(&mut self, now: Time, shared: &mut Resources) -> Result<Expiry, Status> {
        let is_tail_unasked = self.asked <= self.acknowledged && self.acknowledged < self.next;
        if self.pace == Pace::Paused {
            self.pace = Pace::Resuming;
        } else if is_tail_unasked {
            // No answer is due. Sending the last packet again asks for one.
            shared.counters.tail_probes += 1;
            self.next = self.next.previous();
            self.asked = self.next + 1;
        } else {
            shared.counters.timeouts += 1;
            if self.acknowledged < self.sent {
                self.go_back();
                self.pace = Pace::Probing;
            }
            return self
                .timer
                .retry(now)
                .then_some(Expiry::Unanswered)
                .ok_or(Status::RetryExceeded);
        }
        self.timer.start(now);
        Ok(Expiry::Routine)
    }

    pub fn back_off(&mut self, sign: Congestion) {
        self.window.cut(sign, self.acknowledged, self.sent);
    }

    fn note_loss(&mut self) {
        self.back_off(Congestion::Loss);
        self.timer.stop_backing_off();
    }

    /// Fails the oldest request with `status`, and flushes the others.
    pub fn fail(&mut self, status: Status, completions: &mut Completions) {
        self.queue.fail(status, completions);
        self.timer.set(Time::NEVER);
    }

    fn go_back(&mut self) {
        (self.next, self.asked) = (self.acknowledged, self.acknowledged);
        self.timer.stop_timing();
    }
}
