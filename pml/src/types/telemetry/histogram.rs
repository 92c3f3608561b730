//! A histogram of times, whose buckets are the same everywhere so that any two can be added.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The buckets' upper bounds, in seconds.
pub(super) const BOUNDS: [f64; 18] = [
    1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
    1.0, 2.5, 10.0,
];

/// How long something took, each time that it happened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Histogram {
    /// How many times there were.
    pub count: u64,
    /// Their sum.
    pub seconds: f64,
    /// Buckets from 10 µs to 10 s, each of which includes those before it. There are none while the
    /// count is 0.
    pub buckets: Vec<Bucket>,
}

impl Histogram {
    pub(crate) fn record(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.grow(1, seconds, BOUNDS.iter().map(|&bound| u64::from(seconds <= bound)));
    }

    pub(super) fn add(&mut self, other: &Self) {
        if other.count > 0 {
            self.grow(other.count, other.seconds, other.buckets.iter().map(|it| it.count));
        }
    }

    fn grow(&mut self, count: u64, seconds: f64, by_bucket: impl Iterator<Item = u64>) {
        if self.buckets.is_empty() {
            self.buckets = BOUNDS.map(|seconds| Bucket { seconds, count: 0 }).into();
        }
        (self.count, self.seconds) = (self.count + count, self.seconds + seconds);
        self.buckets.iter_mut().zip(by_bucket).for_each(|(bucket, count)| bucket.count += count);
    }
}

/// The times in a [`Histogram`] that were no longer than some bound.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Bucket {
    /// The bound.
    pub seconds: f64,
    /// How many there were.
    pub count: u64,
}
