//! When each lost lane of a connection is tried again, and when to stop hoping.
//!
//! Only the initiator makes trials, so only it gives up. It goes by the trials that failed and not
//! by the clock: a process that is stopped answers no trial, and that says nothing of the network.

use std::time::{Duration, Instant};

/// The waits between trials are fractions of the silence timeout, or of this if that is longer.
const LONGEST_UNIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Trial {
    Due(Instant),
    /// The peer has yet to answer with its card.
    Offered,
    /// The probe began at this time.
    Probing(Instant),
}

#[derive(Clone, Copy, Default)]
struct Record {
    /// When the lane was lost, while it is.
    lost_at: Option<Instant>,
    restored_at: Option<Instant>,
    /// The start of its present run of outages, so that a lane that flaps is tried ever less often.
    troubled_since: Option<Instant>,
    trial: Option<Trial>,
    /// While no lane lives: how long this one is known to have been down, and as of when.
    proven: Option<(Duration, Instant)>,
}

pub struct Outages {
    silence: Duration,
    makes_trials: bool,
    lanes: Box<[Record]>,
}

impl Outages {
    pub fn new(silence: Duration, makes_trials: bool, lanes: usize) -> Self {
        Self { silence, makes_trials, lanes: vec![Record::default(); lanes].into() }
    }

    /// The wait between trials while the connection has no lane. By default it is 250 ms.
    pub fn urgent_wait(silence: Duration) -> Duration {
        silence.min(LONGEST_UNIT) / 40
    }

    /// The shortest and the longest wait at other times. By default they are 100 ms and 30 s.
    pub fn waits(silence: Duration) -> (Duration, Duration) {
        let unit = silence.min(LONGEST_UNIT);
        (unit / 100, 3 * unit)
    }

    /// The rest after a [timeout](crate::channel::timeouts), which is the longest wait.
    pub fn rest(&self) -> Duration {
        Self::waits(self.silence).1
    }

    /// Notes that a lane is lost, and whether it `was_last`.
    pub fn begin(&mut self, lane: usize, was_last: bool, now: Instant) {
        let ((_, longest), record) = (Self::waits(self.silence), &mut self.lanes[lane]);
        if record.restored_at.is_none_or(|restored| now - restored >= longest) {
            record.troubled_since = Some(now);
        }
        record.lost_at = Some(now);
        self.back_off(lane, now);
        if was_last {
            let soon = now + Self::urgent_wait(self.silence);
            for record in &mut self.lanes {
                record.proven = Some((Duration::ZERO, now));
                if let Some(Trial::Due(at)) = &mut record.trial {
                    *at = soon.min(*at);
                }
            }
        }
    }

    /// Notes that a lane is back.
    pub fn end(&mut self, lane: usize, now: Instant) {
        let record = &mut self.lanes[lane];
        (record.lost_at, record.restored_at, record.trial) = (None, Some(now), None);
        self.lanes.iter_mut().for_each(|record| record.proven = None);
    }

    fn back_off(&mut self, lane: usize, now: Instant) {
        let ((shortest, longest), record) = (Self::waits(self.silence), &mut self.lanes[lane]);
        let wait = match (record.proven, record.troubled_since) {
            (None, Some(since)) => ((now - since) / 4).clamp(shortest, longest),
            _ => Self::urgent_wait(self.silence),
        };
        record.trial = self.makes_trials.then_some(Trial::Due(now + wait));
    }

    /// A lane that should be tried now.
    pub fn due(&self, now: Instant) -> Option<usize> {
        self.lanes.iter().position(|it| matches!(it.trial, Some(Trial::Due(at)) if at <= now))
    }

    /// When a trial next falls due, or an outage stops being [recent](Self::is_recent).
    pub fn next_change(&self, now: Instant) -> Option<Instant> {
        let changes = self.lanes.iter().flat_map(|record| {
            let due = if let Some(Trial::Due(at)) = record.trial { Some(at) } else { None };
            [due, record.lost_at.map(|at| at + self.silence).filter(|&end| end > now)]
        });
        changes.flatten().min()
    }

    pub fn offer_trial(&mut self, lane: usize) {
        self.lanes[lane].trial = Some(Trial::Offered);
    }

    /// Notes the answer to an offer, and says whether one was awaited.
    pub fn answer_trial(&mut self, lane: usize, now: Instant) -> bool {
        self.replace_offer(lane, Trial::Probing(now))
    }

    /// Has an offer that is unanswered made again, and says whether there was one.
    pub fn withdraw_trial(&mut self, lane: usize, now: Instant) -> bool {
        self.replace_offer(lane, Trial::Due(now))
    }

    fn replace_offer(&mut self, lane: usize, next: Trial) -> bool {
        let offer = self.lanes[lane].trial.as_mut().filter(|it| matches!(it, Trial::Offered));
        offer.map(|trial| *trial = next).is_some()
    }

    /// Notes that a trial has failed. That proves the lane down at the start of the probe, and
    /// since the trial before, unless a stopped process has left a long gap between the two.
    pub fn fail_trial(&mut self, lane: usize, now: Instant) {
        let record = &mut self.lanes[lane];
        let tried_at = if let Some(Trial::Probing(at)) = record.trial { at } else { now };
        if let Some((down_for, as_of)) = &mut record.proven {
            *down_for += (tried_at - *as_of).min(self.silence / 2);
            *as_of = tried_at.max(*as_of);
        }
        self.back_off(lane, now);
    }

    /// Whether the lane is lost, and has been for less than the silence timeout.
    pub fn is_recent(&self, lane: usize, now: Instant) -> bool {
        self.lanes[lane].lost_at.is_some_and(|at| now - at < self.silence)
    }

    /// The silence timeout, if all of the connection's lanes have been down together for longer.
    pub fn outlasted(&self) -> Option<Duration> {
        let is_gone = |it: &Record| it.proven.is_some_and(|(down_for, _)| down_for > self.silence);
        (self.makes_trials && self.lanes.iter().all(is_gone)).then_some(self.silence)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SILENCE: Duration = Duration::from_secs(10);

    /// Makes the next trial of lane 0, which the peer answers after `delay`, and which fails.
    fn fail_once(outages: &mut Outages, now: &mut Instant, delay: Duration) {
        while outages.due(*now).is_none() {
            *now = outages.next_change(*now).unwrap();
        }
        outages.offer_trial(0);
        *now += delay;
        assert!(outages.answer_trial(0, *now));
        outages.fail_trial(0, *now);
    }

    #[test]
    fn a_lane_that_stays_lost_is_tried_ever_less_often_and_never_given_up() {
        let (mut outages, start) = (Outages::new(SILENCE, true, 1), Instant::now());
        outages.begin(0, false, start);
        let (mut now, mut trials) = (start, 0);
        while now - start < Duration::from_secs(3600) {
            fail_once(&mut outages, &mut now, Duration::ZERO);
            trials += 1;
        }
        assert!((120..160).contains(&trials), "{trials} trials in an hour");
        assert_eq!(outages.outlasted(), None);
    }

    #[test]
    fn the_last_lane_is_given_up_just_after_the_silence_timeout() {
        let (mut outages, start) = (Outages::new(SILENCE, true, 1), Instant::now());
        outages.begin(0, true, start);
        let mut now = start;
        while outages.outlasted().is_none() {
            fail_once(&mut outages, &mut now, Duration::ZERO);
        }
        assert!(now - start > SILENCE && now - start <= SILENCE + Outages::urgent_wait(SILENCE));
    }

    #[test]
    fn the_time_for_which_a_peer_was_stopped_is_not_held_against_it() {
        let (mut outages, mut now) = (Outages::new(SILENCE, true, 1), Instant::now());
        outages.begin(0, true, now);
        fail_once(&mut outages, &mut now, 100 * SILENCE);
        fail_once(&mut outages, &mut now, Duration::ZERO);
        assert_eq!(outages.outlasted(), None);
    }
}
