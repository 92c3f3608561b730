//! What a responder that keeps packets says about them, as the payload of a sequence NAK.
//!
//! A report counts from the NAK's own sequence number, which is missing. It is a list of pairs of
//! 16-bit numbers: so many packets are missing, and then so many have been kept.

use std::ops::Range;

use super::sequence::Sequence;

/// The pairs that fit the smallest path MTU. Later gaps wait for a later report.
const MAX_RUNS: usize = 64;

/// Some missing packets, and the end of the kept ones that follow them.
pub struct Run {
    pub missing: Range<Sequence>,
    pub end: Sequence,
}

pub struct Report {
    runs: [[[u8; 2]; 2]; MAX_RUNS],
    len: usize,
}

impl Report {
    /// `kept` is in order, and within [`HORIZON`](super::reorder::HORIZON) of `expected`.
    pub fn new(expected: Sequence, kept: impl Iterator<Item = Range<Sequence>>) -> Self {
        let (mut report, mut kept) = (Self { runs: [[[0; 2]; 2]; _], len: 0 }, kept.peekable());
        let mut told = expected;
        while report.len < MAX_RUNS
            && let Some(Range { start, mut end }) = kept.next()
        {
            while let Some(next) = kept.next_if(|next| next.start <= end) {
                end = end.max(next.end);
            }
            report.runs[report.len] = [start - told, end - start].map(|n| (n as u16).to_be_bytes());
            (report.len, told) = (report.len + 1, end);
        }
        report
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.runs[..self.len].as_flattened().as_flattened()
    }

    /// The runs in a peer's report, as far as they stay within `numbers`, which start at its NAK's.
    pub fn read(bytes: &[u8], numbers: Range<Sequence>) -> impl Iterator<Item = Run> + Clone {
        let pairs = bytes.as_chunks().0.iter().take(MAX_RUNS);
        pairs.scan(numbers.start, move |told, &[a, b, c, d]| {
            let missing = *told..*told + u16::from_be_bytes([a, b]).into();
            *told = missing.end + u16::from_be_bytes([c, d]).into();
            (*told <= numbers.end).then_some(Run { missing, end: *told })
        })
    }
}
