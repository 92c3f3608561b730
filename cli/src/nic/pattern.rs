//! The frames that `pktgen` sends. Each follows from the seed and its number, so none is kept.
//!
//! A frame is UDP to RoCE's port, which is what an AF_XDP port takes. Its data is the run's tag,
//! the frame's number, and random bytes.

use std::ops::{Range, RangeInclusive};

use byway_driver::{HEADER_LEN, MAX_MTU, Mac, ROCE_PORT};
use fastrand::Rng;

/// From Ethernet's shortest frame, less its checksum, to the longest that any port takes.
pub const SIZES: RangeInclusive<usize> = 60..=HEADER_LEN + MAX_MTU;

const IP: Range<usize> = HEADER_LEN..HEADER_LEN + 20;
const UDP: Range<usize> = IP.end..IP.end + 8;
const TAG: Range<usize> = UDP.end..UDP.end + 8;
const NUMBER: Range<usize> = TAG.end..TAG.end + 8;

const IPV4: u16 = 0x0800;
const SOURCE_PORT: u16 = 49152;

/// What a frame that arrives turns out to be.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The frame of this number, as a forwarder should return it.
    Intact(u64),
    /// Of this run, but changed.
    Wrong,
    /// Other traffic, such as what is left of an earlier run.
    Foreign,
}

pub struct Pattern {
    own: Mac,
    peer: Mac,
    sizes: RangeInclusive<usize>,
    tag: u64,
    expected: Vec<u8>,
}

impl Pattern {
    /// `sizes` must lie within [`SIZES`].
    pub fn new(own: Mac, peer: Mac, sizes: RangeInclusive<usize>, seed: u64) -> Self {
        // Scrambled, so that a seed such as 0 does not match other frames' padding.
        let tag = Rng::with_seed(seed).u64(..);
        Self { own, peer, expected: Vec::with_capacity(*sizes.end()), sizes, tag }
    }

    /// A frame's length. The first two have the extremes, so that every run tries them.
    pub fn len(&self, number: u64) -> usize {
        match number {
            0 => *self.sizes.start(),
            1 => *self.sizes.end(),
            _ => Rng::with_seed(!(self.tag ^ number)).usize(self.sizes.clone()),
        }
    }

    /// Writes the frame of this number into `frame`, which has its [length](Self::len).
    pub fn write(&self, number: u64, frame: &mut [u8]) {
        compose(frame, [self.peer, self.own], self.tag, number);
    }

    /// Compares every byte of a frame with what should have come back.
    pub fn judge(&mut self, frame: &[u8]) -> Verdict {
        let field = |at: Range<usize>| Some(u64::from_be_bytes(frame.get(at)?.try_into().ok()?));
        if field(TAG) != Some(self.tag) {
            return Verdict::Foreign;
        }
        let Some(number) = field(NUMBER) else { return Verdict::Wrong };
        self.expected.resize(self.len(number), 0);
        compose(&mut self.expected, [self.own, self.peer], self.tag, number);
        if frame == self.expected { Verdict::Intact(number) } else { Verdict::Wrong }
    }
}

fn compose(frame: &mut [u8], [destination, source]: [Mac; 2], tag: u64, number: u64) {
    let len = frame.len();
    frame[..6].copy_from_slice(&destination.0);
    frame[6..12].copy_from_slice(&source.0);
    put_words(&mut frame[12..], &[IPV4]);
    put_words(&mut frame[IP], &ip_header((len - IP.start) as u16));
    // A checksum of 0 means none, as in RoCE.
    put_words(&mut frame[UDP], &[SOURCE_PORT, ROCE_PORT, (len - UDP.start) as u16, 0]);
    frame[TAG].copy_from_slice(&tag.to_be_bytes());
    frame[NUMBER].copy_from_slice(&number.to_be_bytes());
    Rng::with_seed(tag ^ number).fill(&mut frame[NUMBER.end..]);
}

/// UDP, not to be fragmented, from 198.18.0.1 to 198.18.0.2: RFC 2544's range for benchmarks.
fn ip_header(len: u16) -> [u16; 10] {
    const CHECKSUM: usize = 5;
    let mut words = [0x4500, len, 0, 0x4000, 0x4011, 0, 0xc612, 1, 0xc612, 2];
    words[CHECKSUM] = !words.iter().fold(0_u16, |sum, &word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    });
    words
}

fn put_words(bytes: &mut [u8], words: &[u16]) {
    for (pair, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *pair = word.to_be_bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(seed: u64) -> Pattern {
        Pattern::new(Mac([2; 6]), Mac([4; 6]), 60..=200, seed)
    }

    fn returned(pattern: &Pattern, number: u64) -> Vec<u8> {
        let mut frame = vec![0; pattern.len(number)];
        pattern.write(number, &mut frame);
        frame[..12].rotate_left(6);
        frame
    }

    #[test]
    fn no_changed_missing_or_extra_byte_passes() {
        let mut pattern = pattern(0);
        let frame = returned(&pattern, 7);
        assert_eq!(pattern.judge(&frame), Verdict::Intact(7));
        for at in 0..frame.len() {
            let mut changed = frame.clone();
            changed[at] ^= 1;
            let verdict = |is_tagged| if is_tagged { Verdict::Wrong } else { Verdict::Foreign };
            assert_eq!(pattern.judge(&changed), verdict(!TAG.contains(&at)), "byte {at}");
            assert_eq!(pattern.judge(&frame[..at]), verdict(at >= TAG.end), "{at} bytes");
        }
        assert_eq!(pattern.judge(&[&frame[..], &[0]].concat()), Verdict::Wrong);
    }

    #[test]
    fn another_runs_frames_are_foreign() {
        assert_eq!(pattern(0).judge(&returned(&pattern(1), 7)), Verdict::Foreign);
        assert_eq!(pattern(0).judge(&[0; 60]), Verdict::Foreign);
    }

    #[test]
    fn the_ip_header_sums_to_all_ones() {
        for len in 46..=9000 {
            assert_eq!(ip_header(len).map(u32::from).iter().sum::<u32>() % 0xffff, 0);
        }
    }
}
