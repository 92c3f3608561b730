//! The half of a queue pair that sends requests and hears what became of them (§9.7.6).
//!
//! ```text
//!   acknowledged          next           sent
//! ───────┼─────────────────┼──────────────┼──────────────▶
//!  done  │    in flight    │ to send again│ never sent
//! ```
//!
//! With another engine, the fate of some packets past `acknowledged` may be known as well. Those end
//! at [`delivered`](Requester::delivered), and only the rest are in flight.
//!
//! Other devices keep nothing that arrives out of order, so recovery moves `next` back. With another
//! engine that is the last resort, and `recovery` sends only what was lost.
//!
//! An error from any method is the fate of the oldest request, and the end of the queue pair.

mod losses;
mod recovery;
mod responses;
mod transmit;

use std::collections::VecDeque;

use self::losses::Losses;
use super::reorder::Reorder;
use super::send_queue::SendQueue;
use super::sequence::Sequence;
use super::time::Time;
use super::timer::Timer;
use super::window::{Congestion, Window};
use super::{DomainId, Resources};
use crate::provider::{Route, SendRequest};
use crate::roce::wire::Response;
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

    /// Whether the peer is an engine, with which the five that follow are used.
    is_selective: bool,
    /// The responder has carried out and answered every request before this one.
    answered: Sequence,
    /// It has said of every request before this one whether it has it.
    reported: Sequence,
    /// The furthest that those two have been. They start again when the requester goes back.
    furthest: Sequence,
    losses: Losses,
    /// The responses that have overtaken a lost one.
    early: Reorder<Response>,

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
            is_selective: route.engine_port.is_some(),
            answered: first,
            reported: first,
            furthest: first,
            losses: Losses::default(),
            early: Reorder::new(),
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

    /// Every packet before this one has either arrived or is known to be lost.
    #[inline]
    fn delivered(&self) -> Sequence {
        self.acknowledged.max(self.answered).max(self.reported)
    }

    pub fn back_off(&mut self, sign: Congestion) {
        if self.acknowledged < self.sent {
            self.window.cut(sign, self.delivered(), self.sent);
        }
    }

    /// Takes a loss that sends the requester back.
    fn note_loss(&mut self) {
        self.back_off(Congestion::Loss);
        if self.is_selective {
            self.charge(1);
        } else {
            self.timer.stop_backing_off(false);
        }
    }

    /// Counts lost packets against the window, which lets a few pass.
    fn charge(&mut self, lost: u32) {
        if lost > 0 {
            self.window.lose(lost, self.delivered(), self.sent);
            // A loss that only a timeout has brought to light again is no sign of life.
            if !self.timer.is_unanswered() {
                self.timer.stop_backing_off(true);
            }
        }
    }

    /// Fails the oldest request with `status`, and flushes the others.
    pub fn fail(&mut self, status: Status, shared: &mut Resources) {
        self.queue.fail(status, &mut shared.completions);
        self.timer.set(Time::NEVER);
        self.drop_kept(shared);
    }

    pub fn drop_kept(&mut self, shared: &mut Resources) {
        self.early.clear(&mut shared.spares);
        self.losses = Losses::default();
    }

    fn go_back(&mut self) {
        [self.next, self.asked, self.answered, self.reported] = [self.acknowledged; 4];
        self.losses = Losses::default();
        self.timer.stop_timing();
    }
}
