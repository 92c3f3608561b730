//! One direction of an in-memory link: a bounded queue of frames, with seeded faults.
//!
//! A frame's fate depends only on the seed and on the frames sent before it, never on when the
//! receiver looks, so a failure repeats even with a thread at each end.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::{Frame, Pool};

/// The most frames that overtake a reordered one.
const MAX_OVERTAKERS: u8 = 4;

/// The chance of each fault for each frame, from 0 to 1. The default is a perfect link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Faults {
    /// That it vanishes.
    pub loss: f64,
    /// That it arrives twice.
    pub duplication: f64,
    /// That it waits until one to four later frames have passed, however long they take to come.
    /// Only one frame waits at a time.
    pub reordering: f64,
    /// That one of its bits, in any header or the payload, is flipped.
    pub corruption: f64,
}

/// The frames that have met each fault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Injected {
    /// Those that vanished.
    pub lost: u64,
    /// Those that were sent twice.
    pub duplicated: u64,
    /// Those that were made to wait.
    pub reordered: u64,
    /// Those with a flipped bit.
    pub corrupted: u64,
}

/// A handle on what one port transmits. It stays with the test when the port is given away.
#[derive(Clone, Debug)]
pub struct Wire(Arc<Mutex<Queue>>);

impl Wire {
    /// The buffers that one takes, if every frame is duplicated and one more is made to wait.
    pub(super) fn buffers(depth: usize) -> usize {
        2 * depth + 1
    }

    pub(super) fn new(pool: &mut Pool, depth: usize, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Queue {
            pool: pool.split_off(Self::buffers(depth)),
            frames: VecDeque::with_capacity(Self::buffers(depth)),
            depth,
            overtaken: None,
            random: fastrand::Rng::with_seed(seed),
            faults: Faults::default(),
            injected: Injected::default(),
            wake_receiver: false,
            wake_sender: false,
        })))
    }

    /// Sets the faults of the frames that are sent from now on.
    pub fn set_faults(&self, faults: Faults) {
        self.lock().faults = faults;
    }

    /// The faults so far.
    pub fn injected(&self) -> Injected {
        self.lock().injected
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Queue> {
        // A test that has panicked at one end should not fail again at the other.
        byway_process::lock(&self.0)
    }
}

#[derive(Debug)]
pub(super) struct Queue {
    pool: Pool,
    frames: VecDeque<Frame>,
    depth: usize,
    /// A reordered frame, and how many more must pass it.
    overtaken: Option<(Frame, u8)>,
    random: fastrand::Rng,
    faults: Faults,
    injected: Injected,
    /// The receiver may be asleep until a frame comes.
    pub wake_receiver: bool,
    /// The sender may be asleep until there is room.
    pub wake_sender: bool,
}

impl Queue {
    /// The frames that can be pushed. Duplicates and a reordered frame come on top.
    pub fn room(&self) -> usize {
        self.depth.saturating_sub(self.frames.len())
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Takes the oldest frame into a port's pool, if that has a free buffer.
    #[inline]
    pub fn pop(&mut self, to: &mut Pool) -> Option<Frame> {
        let frame = self.frames.pop_front_if(|_| to.available() > 0)?;
        Some(self.pool.trade(frame, to))
    }

    /// Sends a port's frame, which is not empty, to its fate. There must be room.
    #[inline]
    pub fn push(&mut self, frame: Frame, from: &mut Pool) {
        if self.happens(self.faults.loss) {
            self.injected.lost += 1;
            return from.give(frame);
        }
        if self.happens(self.faults.duplication) {
            self.injected.duplicated += 1;
            self.frames.extend(self.pool.copy(from.bytes(&frame)));
        }
        let mut frame = from.trade(frame, &mut self.pool);
        if self.happens(self.faults.corruption) {
            self.injected.corrupted += 1;
            let bytes = self.pool.bytes_mut(&mut frame);
            bytes[self.random.usize(..bytes.len())] ^= 1 << self.random.u8(..8);
        }
        if self.overtaken.is_none() && self.happens(self.faults.reordering) {
            self.injected.reordered += 1;
            self.overtaken = Some((frame, self.random.u8(1..=MAX_OVERTAKERS)));
            return;
        }
        self.frames.push_back(frame);
        match self.overtaken.take() {
            Some((late, 1)) => self.frames.push_back(late),
            waiting => self.overtaken = waiting.map(|(late, to_pass)| (late, to_pass - 1)),
        }
    }

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.random.f64() < chance
    }
}
