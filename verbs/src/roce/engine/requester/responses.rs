//! From responses to completions.
//!
//! Any response acknowledges the sends and writes before it. It cannot stand in for an earlier read
//! or atomic, whose own response must then have been lost (§9.7.6.1).

use super::{Pace, Requester};
use crate::Status;
use crate::keys::{Source, excerpt, transfer};
use crate::provider::{Action, Psn};
use crate::roce::engine::send_queue::Data;
use crate::roce::engine::sequence::Sequence;
use crate::roce::engine::{Resources, Time};
use crate::roce::wire::{Aeth, Nak, Response, Syndrome};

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
        let (before, packet) = (self.acknowledged, self.acknowledged.nearest(psn));
        if !(before..self.sent).contains(&packet) {
            shared.counters.stale_responses += 1;
            return Ok(());
        }
        let is_ack = matches!(response, Response::Ack(Aeth { syndrome: Syndrome::Ack(_), .. }));
        let is_in_order = self.acknowledge(packet + u32::from(is_ack), shared);
        match response {
            Response::Read(..) if is_in_order => self.take_data(true, payload, shared)?,
            Response::Atomic(_, old) if is_in_order => {
                self.take_data(false, &old.to_ne_bytes(), shared)?;
            }
            _ => {}
        }
        if self.acknowledged > before {
            self.note_progress(now, self.acknowledged - before, response);
        }
        match response {
            _ if !is_in_order => self.miss_response(packet, shared),
            Response::Ack(aeth) => self.obey(now, aeth.syndrome, shared)?,
            _ => {}
        }
        Ok(())
    }

    /// Finishes the sends and writes before `end`. Says whether nothing else stood in the way.
    #[inline]
    fn acknowledge(&mut self, end: Sequence, shared: &mut Resources) -> bool {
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
    fn take_data(
        &mut self,
        is_read: bool,
        data: &[u8],
        shared: &mut Resources,
    ) -> Result<(), Status> {
        let work = self.queue.oldest().filter(|work| work.fetches()).ok_or(Status::BadResponse)?;
        let Data::Registered(list) = self.queue.data(work) else { return Err(Status::BadResponse) };
        let offset = (self.acknowledged - work.first) * self.agreed.mtu.bytes();
        let len = self.agreed.mtu.bytes().min(work.len - offset);
        if is_read != matches!(work.action, Action::Read { .. }) || data.len() != len as usize {
            return Err(Status::BadResponse);
        }
        let sinks = shared.keys.sinks(self.domain, excerpt(list, offset, len));
        transfer([Source::from(data)], sinks.ok_or(Status::LocalProtection)?);
        self.acknowledged += 1;
        self.fetches.pop_front_if(|end| *end == self.acknowledged);
        if self.acknowledged == work.end {
            self.queue.finish(&mut shared.completions);
        }
        Ok(())
    }

    fn note_progress(&mut self, now: Time, packets: u32, response: Response) {
        match self.pace {
            // The peer has more than the probe, so it was only slow.
            Pace::Probing if self.acknowledged > self.next || self.acknowledged == self.sent => {
                (self.next, self.asked) = (self.sent, self.sent);
            }
            // Data comes a packet at a time, so it cannot show that. A gap in it would show a loss.
            Pace::Probing if matches!(response, Response::Ack(_)) => self.note_loss(),
            _ => self.window.grow(packets),
        }
        (self.pace, self.last_stray) = (Pace::Free, None);
        self.next = self.next.max(self.acknowledged);
        self.timer.hear(self.acknowledged, now);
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
