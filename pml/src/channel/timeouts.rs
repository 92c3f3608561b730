//! Which links to leave untried, after joining some has timed out.
//!
//! Such a timeout holds the engine up, as it does for seconds on a RoCE card whose peer answers no
//! ARP. So the lanes that have timed out form a queue, and share one trial in each *rest*. Other
//! lanes are tried freely, unless two peers have timed out within a rest: the fault may then be at
//! this end, and they join the queue untried. A rail on which a link has been joined since its last
//! timeout holds no lane back.

use std::time::{Duration, Instant};

use byway_btl::Error;

use super::Lane;
use crate::types::RailIndex;

/// A lane's rail, the peer's rail, and the serial number of its channel.
type Key = (RailIndex, RailIndex, u32);

fn key(lane: &Lane) -> Key {
    (lane.rail, lane.remote_rail, lane.serial)
}

struct Waiting {
    lane: Key,
    since: Instant,
    /// A lane asks at least once in each rest, for as long as it exists and has no link.
    asked_at: Instant,
}

#[derive(Default)]
pub struct Timeouts {
    /// The longest wait is first.
    queue: Vec<Waiting>,
    /// The rails whose last join timed out, and when.
    rails: Vec<(RailIndex, Instant)>,
    /// The channel and time of the last timeout, and the time of the last of any other channel.
    latest: Option<(u32, Instant)>,
    previous: Option<Instant>,
    /// The rail and time of the last shared trial, unless a link has been joined there since.
    turn: Option<(RailIndex, Instant)>,
}

impl Timeouts {
    pub fn note_join(&mut self, lane: &Lane) {
        self.queue.retain(|it| it.lane != key(lane));
        self.rails.retain(|it| it.0 != lane.rail);
        self.turn.take_if(|it| it.0 == lane.rail);
    }

    pub fn note_timeout(&mut self, lane: &Lane, now: Instant) {
        self.enqueue(lane, now);
        self.rails.retain(|it| it.0 != lane.rail);
        self.rails.push((lane.rail, now));
        let other = self.latest.replace((lane.serial, now)).filter(|it| it.0 != lane.serial);
        self.previous = other.map(|it| it.1).or(self.previous);
    }

    /// Refuses a lane that `can_wait`, and queues it, if its rail has lately timed out and two peers
    /// have.
    pub fn admit(
        &mut self,
        lane: &Lane,
        can_wait: bool,
        rest: Duration,
        now: Instant,
    ) -> Result<(), Error> {
        self.forget(rest, now);
        let is_recent = |at: Option<Instant>| at.is_some_and(|at| now < at + rest);
        if can_wait && is_recent(self.previous) && is_recent(self.last_on(lane.rail)) {
            self.enqueue(lane, now);
            let reason = "it is put off, as finding the addresses of other peers has timed out";
            return Err(Error::TimedOut(reason.into()));
        }
        Ok(())
    }

    /// Refuses a trial to a lane that is in the queue, until its turn.
    pub fn admit_trial(&mut self, lane: &Lane, rest: Duration, now: Instant) -> Result<(), Error> {
        self.forget(rest, now);
        let is_held = |it: &Waiting| self.last_on(it.lane.0).is_some();
        let Some(place) = self.queue.iter().position(|it| it.lane == key(lane) && is_held(it))
        else {
            return self.admit(lane, true, rest, now);
        };
        let is_next = self.queue.iter().position(is_held) == Some(place);
        let waiting = &mut self.queue[place];
        waiting.asked_at = now;
        if !is_next || now < waiting.since + rest || self.turn.is_some_and(|it| now < it.1 + rest) {
            return Err(Error::TimedOut("it waits for its turn after a timeout".into()));
        }
        // The trial may fail in some other way, and must not keep the lane at the front then.
        self.enqueue(lane, now);
        self.turn = Some((lane.rail, now));
        Ok(())
    }

    fn last_on(&self, rail: RailIndex) -> Option<Instant> {
        self.rails.iter().find(|it| it.0 == rail).map(|it| it.1)
    }

    fn enqueue(&mut self, lane: &Lane, now: Instant) {
        self.queue.retain(|it| it.lane != key(lane));
        self.queue.push(Waiting { lane: key(lane), since: now, asked_at: now });
    }

    /// Drops the lanes that have stopped asking.
    fn forget(&mut self, rest: Duration, now: Instant) {
        self.queue.retain(|it| now <= it.asked_at + 2 * rest);
    }
}

#[cfg(test)]
mod tests {
    use byway_btl::Btl;
    use byway_btl::testing::{Mock, Quirks};

    use super::*;

    const REST: Duration = Duration::from_secs(30);

    /// The lanes of some peers, all on one rail.
    fn lanes<const N: usize>() -> [Lane; N] {
        let (mock, pair) = (Mock::<8>::new(Quirks::default()), (RailIndex(0), RailIndex(0)));
        std::array::from_fn(|serial| Lane::new(pair, serial as u32, mock.attributes()))
    }

    #[test]
    fn one_peer_that_times_out_holds_no_other_back() {
        let (mut timeouts, [dead, flapped], now) = (Timeouts::default(), lanes(), Instant::now());
        (0..3).for_each(|_| timeouts.note_timeout(&dead, now));
        assert!(timeouts.admit_trial(&dead, REST, now).is_err());
        assert!(timeouts.admit_trial(&flapped, REST, now).is_ok());
    }

    #[test]
    fn lanes_take_turns_in_the_order_of_their_timeouts_and_one_that_is_gone_loses_its_place() {
        let (mut timeouts, all, start) = (Timeouts::default(), lanes::<4>(), Instant::now());
        all.iter().rev().for_each(|lane| timeouts.note_timeout(lane, start));
        let mut tried = Vec::new();
        for now in (1..=8).map(|rests| start + rests * REST) {
            for lane in &all[..3] {
                if timeouts.admit_trial(lane, REST, now).is_ok() {
                    timeouts.note_timeout(lane, now);
                    tried.push(lane.serial);
                }
            }
        }
        assert_eq!(tried, [2, 1, 0, 2, 1, 0]);
    }

    #[test]
    fn a_lane_that_was_put_off_gets_its_turn_though_new_callers_keep_timing_out() {
        let (mut timeouts, start) = (Timeouts::default(), Instant::now());
        let [healthy, callers @ ..] = lanes::<12>();
        callers[..2].iter().for_each(|lane| timeouts.note_timeout(lane, start));
        assert!(timeouts.admit(&healthy, true, REST, start).is_err());
        let turn = (1..).zip(&callers[2..]).position(|(halves, caller)| {
            let now = start + halves * REST / 2;
            timeouts.note_timeout(caller, now);
            timeouts.admit_trial(&healthy, REST, now).is_ok()
        });
        assert_eq!(turn, Some(4));
    }
}
