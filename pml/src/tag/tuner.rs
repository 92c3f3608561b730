//! Choosing, by what each achieves, between two ways for CPUs to move a long message.
//!
//! A pipeline copies twice, through the transport's memory, and is the faster while the two cores
//! share a cache. A split has the kernel copy once, half at each end, and hardly feels the distance
//! between them. The scheduler, or a hypervisor, may change that distance at any time.
//!
//! So a receiver times *samples*: stretches in which it has such messages under way without a break,
//! all by one way. The way that leads runs most samples, and the other gets a trial now and then.

use std::time::Instant;

/// The samples that a way runs before it is judged, by its best. The first may find the caches
/// cold, and any may be interrupted.
const TRIAL: u32 = 2;
/// The leader's samples between trials. Their number doubles with each trial that it survives.
const FIRST_LEAD: u32 = 8;
const LONGEST_LEAD: u32 = 256;
/// A stream that never runs dry is cut into samples of this many messages.
const LONGEST_SAMPLE: u32 = 256;
/// Lengths are tuned apart, each class being four times the last, since caches favour some.
const CLASSES: usize = 4;
const SHORTEST_CLASS: usize = 512 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Way {
    #[default]
    Split,
    Pipeline,
}

impl Way {
    fn other(self) -> Self {
        if self == Self::Split { Self::Pipeline } else { Self::Split }
    }
}

/// How the two ways stand, for one class of lengths.
#[derive(Clone, Copy, Default)]
struct Estimates {
    /// Each way's latest rates, in bytes a second.
    rates: [[f32; TRIAL as usize]; 2],
    leader: Way,
    running: Way,
    /// The samples that `running` has had in a row, and that the leader may have.
    samples: u32,
    lead: u32,
}

impl Estimates {
    fn best(&self, way: Way) -> f32 {
        self.rates[way as usize].into_iter().fold(0.0, f32::max)
    }

    fn record(&mut self, rate: f32) {
        self.rates[self.running as usize][(self.samples % TRIAL) as usize] = rate;
        self.samples += 1;
        let (leader, rival) = (self.leader, self.leader.other());
        let is_beaten = self.best(rival) > self.best(leader);
        if self.samples < TRIAL {
        } else if self.running == rival {
            (self.leader, self.lead) = match is_beaten {
                true => (rival, FIRST_LEAD),
                false => (leader, (2 * self.lead).clamp(FIRST_LEAD, LONGEST_LEAD)),
            };
            (self.running, self.samples) = (self.leader, 0);
        } else if is_beaten || self.samples >= self.lead {
            (self.running, self.samples) = (rival, 0);
        }
    }
}

struct Sample {
    class: usize,
    start: Instant,
    /// The messages of the last sample that are still under way. The clock starts when they end.
    stragglers: u32,
    finished: u32,
    bytes: usize,
}

/// One peer's tuner.
#[derive(Default)]
pub struct ProtocolTuner {
    classes: [Estimates; CLASSES],
    sample: Option<Sample>,
    under_way: u32,
}

impl ProtocolTuner {
    /// The way for a message of `len` bytes, whose [`finish`](Self::finish) is then owed.
    pub fn enter(&mut self, len: usize, now: Instant) -> Way {
        let stragglers = self.under_way;
        self.under_way += 1;
        let sample = self.sample.get_or_insert_with(|| {
            let class = (0..CLASSES - 1).take_while(|at| len >= SHORTEST_CLASS << (2 * at)).count();
            Sample { class, start: now, stragglers, finished: 0, bytes: 0 }
        });
        self.classes[sample.class].running
    }

    /// Notes that a message which entered is all here.
    pub fn finish(&mut self, len: usize, now: Instant) {
        self.under_way -= 1;
        let Some(sample) = &mut self.sample else { return };
        if sample.stragglers > 0 {
            (sample.stragglers, sample.start) = (sample.stragglers - 1, now);
            return;
        }
        (sample.finished, sample.bytes) = (sample.finished + 1, sample.bytes + len);
        if self.under_way == 0 || sample.finished == LONGEST_SAMPLE {
            self.classes[sample.class]
                .record(sample.bytes as f32 / (now - sample.start).as_secs_f32());
            self.sample = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::time::Duration;

    use super::*;

    const LEN: usize = 1 << 20;

    /// A stream that keeps `depth` messages under way, in virtual time.
    struct Stream {
        tuner: ProtocolTuner,
        now: Instant,
        queue: VecDeque<Way>,
        depth: usize,
    }

    impl Stream {
        fn new(depth: usize) -> Self {
            Self {
                tuner: ProtocolTuner::default(),
                now: Instant::now(),
                queue: VecDeque::new(),
                depth,
            }
        }

        /// The share of `count` messages that are pipelined, if each way takes these microseconds.
        fn run(&mut self, count: usize, [split, pipeline]: [u64; 2]) -> f64 {
            let mut pipelined = 0;
            for _ in 0..count {
                while self.queue.len() < self.depth {
                    self.queue.push_back(self.tuner.enter(LEN, self.now));
                }
                let is_pipelined = self.queue.pop_front() == Some(Way::Pipeline);
                self.now += Duration::from_micros(if is_pipelined { pipeline } else { split });
                self.tuner.finish(LEN, self.now);
                pipelined += usize::from(is_pipelined);
            }
            pipelined as f64 / count as f64
        }
    }

    #[test]
    fn the_faster_way_takes_nearly_all_as_the_cores_move_apart_and_back() {
        for (depth, count) in [(1, 10_000), (64, 3_000_000)] {
            let mut stream = Stream::new(depth);
            assert!(stream.run(count, [50, 25]) > 0.98);
            assert!(stream.run(count, [50, 170]) < 0.02);
            assert!(stream.run(count, [50, 25]) > 0.95);
        }
    }

    #[test]
    fn an_interruption_costs_the_leader_only_a_few_samples() {
        let mut stream = Stream::new(1);
        stream.run(1000, [50, 25]);
        stream.run(2, [5000, 5000]);
        assert!(stream.run(100, [50, 25]) > 0.8);
    }

    #[test]
    fn each_class_of_lengths_has_its_own_leader() {
        let (mut tuner, mut now, mut ways) = (ProtocolTuner::default(), Instant::now(), Vec::new());
        for _ in 0..6 {
            ways.clear();
            for (len, faster) in [(LEN / 4, Way::Pipeline), (64 * LEN, Way::Split)] {
                let way = *ways.push_mut(tuner.enter(len, now));
                now += Duration::from_micros(if way == faster { 1 } else { 2 });
                tuner.finish(len, now);
            }
        }
        assert_eq!(ways, [Way::Pipeline, Way::Split]);
    }
}
