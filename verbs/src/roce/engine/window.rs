//! The congestion window: how many packets a requester may have in flight.
//!
//! It doubles each round trip until the first sign of congestion, and from then on grows by a
//! packet at a time and shrinks by a fraction. A loss costs a whole window here, since the
//! responder drops all that follows it, so a small window grows more slowly than TCP's would.

use super::sequence::Sequence;

const SMALLEST: u32 = 2;
const INITIAL: u32 = 16;
/// Half of a port's receive ring.
const LARGEST: u32 = 128;
/// The fewest acknowledged packets that earn another.
const SLOWEST_GROWTH: u32 = 16;

/// A sign of congestion.
#[derive(Clone, Copy)]
pub enum Congestion {
    /// A queue overflowed.
    Loss,
    /// A queue is long.
    Mark,
}

pub struct Window {
    size: u32,
    /// Packets acknowledged since it last grew.
    earned: u32,
    /// The packets before this were sent under a larger window, so their fate is no news.
    cut_at: Option<Sequence>,
}

impl Window {
    pub fn new() -> Self {
        Self { size: INITIAL, earned: 0, cut_at: None }
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn grow(&mut self, acknowledged: u32) {
        let price = if self.cut_at.is_some() { self.size.max(SLOWEST_GROWTH) } else { 1 };
        self.earned += acknowledged;
        if self.earned >= price {
            self.size = LARGEST.min(self.size + self.earned / price);
            self.earned %= price;
        }
    }

    /// Shrinks, at most once a round trip. The packets from `oldest` up to `sent` are in flight.
    pub fn cut(&mut self, sign: Congestion, oldest: Sequence, sent: Sequence) {
        if oldest < sent && self.cut_at.is_none_or(|cut_at| oldest >= cut_at) {
            let size = match sign {
                Congestion::Loss => self.size / 2,
                Congestion::Mark => self.size * 3 / 4,
            };
            *self = Self { size: size.max(SMALLEST), earned: 0, cut_at: Some(sent) };
        }
    }
}
