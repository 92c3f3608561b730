//! From responses to completions.
//!
//! Any response acknowledges the sends and writes before it. It cannot stand in for an earlier read
//! or atomic, whose own response must then have been lost (§9.7.6.1).

use super::{Pace, Requester};
use crate::Status;
use crate::provider::{Action, Psn};
use crate::roce::engine::send_queue::Data;
use crate::roce::engine::sequence::Sequence;
use crate::roce::engine::{Resources, Time};
use crate::roce::wire::{Nak, Response, Syndrome};

impl Requester {
    #[inline]
    pub fn receive(
        &mut self,
        now: Time,
        psn: Psn,
        response: Response,
        payload: &[u8],
        shared: &mut Resources,
    ) -> Result<(), Status> {
        let (before, packet) =
            ((self.acknowledged, self.delivered()), self.acknowledged.nearest(psn));
        if !(self.acknowledged..self.sent).contains(&packet) {
            shared.counters.stale_responses += 1;
            return Ok(());
        }
        let fate = if let Response::Ack(aeth) = response { Some(aeth.syndrome) } else { None };
        let is_ack = matches!(fate, Some(Syndrome::Ack(_)));
        let is_report =
            self.is_selective && fate == Some(Syndrome::Nak(Nak::Sequence)) && !payload.is_empty();
        let is_in_order = self.acknowledge(packet + u32::from(is_ack), shared);
        let is_taken = match fate {
            None if is_in_order => self.take_data(response, payload, shared).map(|()| true)?,
            None => self.is_selective && self.keep(packet, response, payload, shared),
            Some(_) => is_in_order || self.is_selective && (is_ack || is_report),
        };
        if is_taken && (!is_in_order || !self.losses.is_empty() || !self.early.is_empty()) {
            self.catch_up(packet + u32::from(is_ack || fate.is_none()), shared)?;
        }
        // A responder that is not ready has dropped what it had kept.
        if is_report && matches!(self.pace, Pace::Free | Pace::Probing) {
            self.take_report(packet, payload, shared);
        }
        if (self.acknowledged, self.delivered()) != before {
            // What was known before going back is no news, or a packet that can never pass would be
            // tried for ever.
            if self.acknowledged > before.0 || self.delivered() > self.furthest {
                self.hear(now);
            }
            self.note_progress(self.delivered() - before.1, response);
        }
        match fate {
            _ if !is_taken => self.miss_response(packet, shared),
            Some(fate) if !is_report => self.obey(now, fate, shared)?,
            _ => {}
        }
        Ok(())
    }

    /// Finishes the sends and writes before `end`. Says whether nothing else stood in the way.
    #[inline]
    pub(super) fn acknowledge(&mut self, end: Sequence, shared: &mut Resources) -> bool {
        while self.acknowledged < end {
            let Some(work) = self.queue.oldest().filter(|work| !work.fetches()) else {
                return false;
            };
            self.acknowledged = end.min(work.end);
            if self.acknowledged == work.end {
                self.queue.finish(&mut shared.completions);
            }
        }
        true
    }

    /// Stores the next packet of the oldest request's response.
    pub(super) fn take_data(
        &mut self,
        response: Response,
        payload: &[u8],
        shared: &mut Resources,
    ) -> Result<(), Status> {
        let (is_read, data) = match response {
            Response::Atomic(_, old) => (false, &old.to_ne_bytes()[..]),
            _ => (true, payload),
        };
        let work = self.queue.oldest().filter(|work| work.fetches()).ok_or(Status::BadResponse)?;
        let Data::Registered(list) = self.queue.data(work) else { return Err(Status::BadResponse) };
        let offset = (self.acknowledged - work.first) * self.agreed.mtu.bytes();
        let len = self.agreed.mtu.bytes().min(work.len - offset);
        if is_read != matches!(work.action, Action::Read { .. }) || data.len() != len as usize {
            return Err(Status::BadResponse);
        }
        shared.keys.scatter(self.domain, list, offset, data).ok_or(Status::LocalProtection)?;
        self.acknowledged += 1;
        self.fetches.pop_front_if(|end| *end == self.acknowledged);
        if self.acknowledged == work.end {
            self.queue.finish(&mut shared.completions);
        }
        Ok(())
    }

    fn note_progress(&mut self, packets: u32, response: Response) {
        let delivered = self.delivered();
        match self.pace {
            // The peer has more than the probe, so it was only slow.
            Pace::Probing if delivered > self.next || delivered == self.sent => {
                (self.next, self.asked) = (self.sent, self.sent);
            }
            // Data comes a packet at a time, so it cannot show that. A gap in it would show a loss.
            Pace::Probing if matches!(response, Response::Ack(_)) => self.note_loss(),
            _ => self.window.grow(packets),
        }
        (self.pace, self.last_stray) = (Pace::Free, None);
        self.next = self.next.max(delivered);
    }

    /// The peer has told of a packet for the first time.
    fn hear(&mut self, now: Time) {
        self.furthest = self.furthest.max(self.delivered());
        if let Some(trip) = self.timer.hear(self.delivered(), now) {
            self.window.note_trip(trip);
            self.timer.stop_backing_off(self.window.is_in_debt());
        }
        match self.queue.oldest() {
            Some(_) => self.timer.start(now),
            None => self.timer.set(Time::NEVER),
        }
    }

    /// Asks again for a lost response, once for each time that the responder has passed it.
    fn miss_response(&mut self, stray: Sequence, shared: &mut Resources) {
        if self.last_stray.replace(stray).is_none_or(|last| stray < last) {
            shared.counters.missed_responses += 1;
            self.note_loss();
            self.go_back();
        }
    }

    /// Acts on the fate of the oldest packet.
    fn obey(&mut self, now: Time, fate: Syndrome, shared: &mut Resources) -> Result<(), Status> {
        match fate {
            Syndrome::Ack(_) => {}
            Syndrome::NotReady(code) => {
                shared.counters.not_ready_naks += 1;
                self.go_back();
                self.pace = Pace::Paused;
                self.timer.hear(self.acknowledged, now);
                self.timer.set(now + Syndrome::delay(code));
            }
            Syndrome::Nak(Nak::Sequence) => {
                shared.counters.sequence_naks += 1;
                self.note_loss();
                self.go_back();
            }
            Syndrome::Nak(Nak::InvalidRequest) => return Err(Status::RemoteInvalidRequest),
            Syndrome::Nak(Nak::Access) => return Err(Status::RemoteAccess),
            Syndrome::Nak(Nak::Operation) => return Err(Status::RemoteOperation),
        }
        Ok(())
    }
}
