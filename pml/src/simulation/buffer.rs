//! The memory that simulated operations borrow. It outlives the run, so that a use after an
//! operation has ended shows as wrong bytes.

use std::sync::LazyLock;

use byway_btl::{Convertor, Strided};
use fastrand::Rng;

/// No buffer is longer.
pub const LONGEST: usize = 5 << 20;
/// What memory holds when nothing may use it.
pub const POISON: u8 = 0xEE;

/// Some bytes that are unlike any others.
pub fn noise(rng: &mut Rng, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut bytes = vec![0; LONGEST + (1 << 16)];
        Rng::with_seed(0).fill(&mut bytes);
        bytes
    });
    &NOISE[rng.usize(..1 << 16)..][..len]
}

pub fn is_poisoned(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|chunk| chunk == &[POISON; 4096][..chunk.len()])
}

pub struct Buffer {
    bytes: Vec<u8>,
    layout: Option<Box<Strided>>,
}

impl Buffer {
    /// Room for `len` bytes, which now and then has a gap in the middle.
    pub fn new(rng: &mut Rng, len: usize) -> Self {
        let has_gap = len > 0 && len.is_multiple_of(16) && rng.bool();
        let layout =
            has_gap.then(|| Strided::of::<u8>(len / 2, &[(2, len / 2 + 8)]).unwrap().into());
        Self { bytes: vec![POISON; len + if has_gap { 8 } else { 0 }], layout }
    }

    pub fn holding(rng: &mut Rng, bytes: &[u8]) -> Self {
        let mut buffer = Self::new(rng, bytes.len());
        // SAFETY: the convertor describes the buffer's own bytes.
        unsafe { buffer.convertor().unpack(bytes) };
        buffer
    }

    pub fn convertor(&mut self) -> Convertor {
        match &self.layout {
            Some(layout) => Convertor::strided(self.bytes.as_mut_ptr(), layout),
            None => Convertor::contiguous(self.bytes.as_mut_ptr(), self.bytes.len()),
        }
    }

    pub fn holds(&self, expected: &[u8]) -> bool {
        let (front, back) = expected.split_at(expected.len() / 2);
        let (ours, rest) = self.bytes.split_at(front.len());
        let (gap, rest) = rest.split_at(rest.len() - back.len());
        ours == front && is_poisoned(gap) && rest == back
    }
}

/// The buffers of operations that have ended.
#[derive(Default)]
pub struct Graveyard(Vec<Buffer>);

impl Graveyard {
    pub fn bury(&mut self, mut buffer: Buffer) {
        // SAFETY: the range is the vector's own. Unlike `fill`, this is quick in a debug build.
        unsafe { buffer.bytes.as_mut_ptr().write_bytes(POISON, buffer.bytes.len()) };
        self.0.push(buffer);
    }

    pub fn check(&self) {
        let is_intact = self.0.iter().all(|buffer| is_poisoned(&buffer.bytes));
        assert!(is_intact, "a buffer was written after its operation had ended");
    }
}
