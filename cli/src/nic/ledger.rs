//! `pktgen`'s account of which frames have come back.
//!
//! A frame stops counting as in flight once a later one is back, so that loss does not close the
//! window. If it turns up after all, it is reordered and not lost.

use std::fmt;

use byway_driver::Counters;
use serde::Serialize;

use super::pattern::Verdict;
use super::report::Tally;

/// How many of the latest frames are remembered. An older one that comes back counts as foreign.
pub const HORIZON: u64 = 1 << 20;

#[derive(Default, Serialize)]
pub struct Ledger {
    pub sent: u64,
    pub verified: u64,
    pub wrong: u64,
    duplicates: u64,
    reordered: u64,
    foreign: u64,
    /// The number of the first frame that is in flight.
    #[serde(skip)]
    front: u64,
    /// By number, modulo the horizon.
    #[serde(skip)]
    is_back: Vec<bool>,
}

impl Ledger {
    pub fn new() -> Self {
        Self { is_back: vec![false; HORIZON as usize], ..Self::default() }
    }

    pub fn in_flight(&self) -> u64 {
        self.sent - self.front
    }

    /// Enters the next `count` frames.
    pub fn send(&mut self, count: usize) {
        for _ in 0..count {
            self.is_back[(self.sent % HORIZON) as usize] = false;
            self.sent += 1;
        }
    }

    /// Enters a frame that has arrived.
    pub fn receive(&mut self, verdict: Verdict) {
        match verdict {
            Verdict::Intact(number) if number < self.sent && self.sent - number <= HORIZON => {
                if std::mem::replace(&mut self.is_back[(number % HORIZON) as usize], true) {
                    self.duplicates += 1;
                } else {
                    self.verified += 1;
                    self.reordered += u64::from(number < self.front);
                    self.front = self.front.max(number + 1);
                }
            }
            Verdict::Intact(_) | Verdict::Foreign => self.foreign += 1,
            Verdict::Wrong => self.wrong += 1,
        }
    }

    /// Stops waiting for the frames in flight.
    pub fn write_off(&mut self) {
        self.front = self.sent;
    }
}

impl Tally for Ledger {
    fn loss(&self, _: &Counters) -> (u64, u64) {
        (self.sent - self.verified, self.sent)
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sent, verified, wrong, duplicates, reordered, foreign, .. } = self;
        write!(f, "{sent} sent, {verified} verified, {wrong} wrong, ")?;
        write!(f, "{duplicates} duplicates, {reordered} reordered, {foreign} foreign")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_opens_the_window_and_a_duplicate_hides_no_loss() {
        let mut ledger = Ledger::new();
        ledger.send(5);
        [2, 2, 0, 9].into_iter().for_each(|number| ledger.receive(Verdict::Intact(number)));
        ledger.receive(Verdict::Wrong);
        assert_eq!((ledger.in_flight(), ledger.loss(&Counters::default())), (2, (3, 5)));
        let summary = "5 sent, 2 verified, 1 wrong, 1 duplicates, 1 reordered, 1 foreign";
        assert_eq!(ledger.to_string(), summary);
    }

    #[test]
    fn a_frame_is_not_taken_for_the_one_a_horizon_before_it() {
        let mut ledger = Ledger::new();
        ledger.send(1);
        ledger.receive(Verdict::Intact(0));
        ledger.send(HORIZON as usize);
        [0, HORIZON].into_iter().for_each(|number| ledger.receive(Verdict::Intact(number)));
        assert_eq!((ledger.verified, ledger.duplicates, ledger.foreign), (2, 0, 1));
    }
}
