//! The retransmission timer.
//!
//! InfiniBand's has one long interval, which suits a fabric that loses nothing. This one follows the
//! round-trip time as TCP's does (RFC 6298), and gives up when InfiniBand's would have.

use std::time::Duration;

use super::sequence::Sequence;
use super::time::Time;
use crate::PortSettings;

const INITIAL: Duration = Duration::from_millis(2);
/// A peer in software answers late whenever its thread is away.
const SHORTEST: Duration = Duration::from_micros(500);
/// While packets are being lost, that is the likelier cause of a silence. A sender with a small
/// window learns of most losses from the timer, and would starve if it waited any longer.
const SHORTEST_AMID_LOSS: Duration = Duration::from_micros(20);
/// Backing off further would spare the network nothing, and leave few tries.
const LONGEST_BACKOFF: Duration = Duration::from_millis(32);

pub struct Timer {
    deadline: Time,
    interval: Duration,
    /// The smoothed round-trip time and its deviation.
    estimate: Option<(Duration, Duration)>,
    /// A packet that has been sent only once, and when.
    sample: Option<(Sequence, Time)>,
    /// The intervals that have run out since the peer last answered. Time for which this process
    /// was stopped is not among them.
    silence: Duration,
    /// The port's retry interval.
    longest: Duration,
}

impl Timer {
    pub fn new(longest: Duration) -> Self {
        let (interval, silence) = (INITIAL.min(longest), Duration::ZERO);
        Self { deadline: Time::NEVER, interval, estimate: None, sample: None, silence, longest }
    }

    pub fn deadline(&self) -> Time {
        self.deadline
    }

    pub fn start(&mut self, now: Time) {
        self.deadline = now + self.interval;
    }

    pub fn set(&mut self, deadline: Time) {
        self.deadline = deadline;
    }

    /// Times a new packet that will be answered, unless one is being timed.
    pub fn time(&mut self, packet: Sequence, now: Time) {
        self.sample.get_or_insert((packet, now));
    }

    /// An answer to a packet that is sent twice says nothing about the round trip.
    pub fn stop_timing(&mut self) {
        self.sample = None;
    }

    /// The peer has shown that it is there, and has told the fate of all before `delivered`. Gives
    /// the time of a round trip, if that ends one.
    pub fn hear(&mut self, delivered: Sequence, now: Time) -> Option<Duration> {
        self.silence = Duration::ZERO;
        let (_, sent) = self.sample.take_if(|(packet, _)| *packet < delivered)?;
        let trip = now - sent;
        let (mean, deviation) = self.estimate.map_or((trip, trip / 2), |(mean, deviation)| {
            ((7 * mean + trip) / 8, (3 * deviation + mean.abs_diff(trip)) / 4)
        });
        self.estimate = Some((mean, deviation));
        Some(trip)
    }

    /// Whether it has run out since the peer was last [heard](Self::hear).
    pub fn is_unanswered(&self) -> bool {
        !self.silence.is_zero()
    }

    /// Returns to the estimate. Only a new sample or a real loss shows that it is not too short.
    pub fn stop_backing_off(&mut self, is_amid_loss: bool) {
        let estimate = self.estimate.map_or(INITIAL, |(mean, deviation)| mean + 4 * deviation);
        let shortest = match self.estimate {
            Some((mean, _)) if is_amid_loss => SHORTEST_AMID_LOSS.max(2 * mean).min(SHORTEST),
            _ => SHORTEST,
        };
        self.interval = estimate.max(shortest).min(self.longest);
    }

    /// Backs off after the deadline has passed, and says whether the peer is worth another try.
    pub fn retry(&mut self, now: Time) -> bool {
        self.silence += self.interval;
        self.interval = self.interval.max(LONGEST_BACKOFF.min(2 * self.interval)).min(self.longest);
        self.start(now);
        self.silence < self.longest * (1 + u32::from(PortSettings::RETRIES))
    }
}
