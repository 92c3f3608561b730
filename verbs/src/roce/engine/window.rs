//! The congestion window: how many packets a requester may have in flight.
//!
//! It doubles each round trip until the first sign of congestion, and from then on grows slowly and
//! shrinks by a fraction. It stops growing once the round trip lengthens, since the path is then
//! full and more packets would only wait in a queue.

use std::time::Duration;

use super::reorder::REACH;
use super::sequence::Sequence;

const SMALLEST: u32 = 2;
const INITIAL: u32 = 16;
/// It may be this large on any path. Past that, the round trip must show a need.
const MODEST: u32 = 128;
/// It leaves room to go on sending while a loss is made good.
const LARGEST: u32 = REACH / 2;
/// A round trip may be twice the shortest and this much more, with the path not yet full. A peer in
/// software takes packets in bursts.
const SLACK: Duration = Duration::from_micros(100);
/// The fewest and the most delivered packets that earn another. Where a loss costs all that follows
/// it, a small window must grow more slowly than TCP's would.
const PRICES: (u32, u32) = (16, 64);

/// A packet that can be sent again alone adds this much to the debt, and each that is delivered takes
/// one off. So a link may lose about 3% of packets at random before that counts as congestion.
const LOSS_DEBT: u32 = 32;
const MAX_DEBT: u32 = 4 * LOSS_DEBT;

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
    ceiling: u32,
    /// Packets delivered since it last grew.
    earned: u32,
    debt: u32,
    /// The packets before this were sent under a larger window, so their fate is no news.
    cut_at: Option<Sequence>,
    shortest_trip: Duration,
    /// Whether it has held a packet back since the last round trip was timed.
    pub was_full: bool,
}

impl Window {
    pub fn new() -> Self {
        Self {
            size: INITIAL,
            ceiling: MODEST,
            earned: 0,
            debt: 0,
            cut_at: None,
            shortest_trip: Duration::MAX,
            was_full: false,
        }
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    /// Whether packets have lately been [lost](Self::lose).
    pub fn is_in_debt(&self) -> bool {
        self.debt > 0
    }

    pub fn grow(&mut self, delivered: u32) {
        let price = if self.cut_at.is_some() { self.size.clamp(PRICES.0, PRICES.1) } else { 1 };
        self.debt = self.debt.saturating_sub(delivered);
        self.earned += delivered;
        if self.earned >= price {
            self.size = self.ceiling.min(self.size + self.earned / price);
            self.earned %= price;
        }
    }

    /// Takes the time of a round trip.
    pub fn note_trip(&mut self, trip: Duration) {
        self.shortest_trip = self.shortest_trip.min(trip);
        if std::mem::take(&mut self.was_full) && trip < 2 * self.shortest_trip + SLACK {
            self.ceiling = self.ceiling.max(LARGEST.min(2 * self.size));
        }
    }

    /// Counts packets that were lost and can be sent again alone, and [cuts](Self::cut) if they are
    /// too many to be chance.
    pub fn lose(&mut self, packets: u32, oldest: Sequence, sent: Sequence) {
        self.debt = MAX_DEBT.min(self.debt + packets * LOSS_DEBT);
        if self.debt == MAX_DEBT {
            self.cut(Congestion::Loss, oldest, sent);
        }
    }

    /// Shrinks, at most once a round trip. The packets from `oldest` up to `sent` are in flight.
    pub fn cut(&mut self, sign: Congestion, oldest: Sequence, sent: Sequence) {
        if self.cut_at.is_none_or(|cut_at| oldest >= cut_at && sent > cut_at) {
            let size = match sign {
                Congestion::Loss => self.size / 2,
                Congestion::Mark => self.size * 3 / 4,
            };
            (self.size, self.earned, self.cut_at) = (size.max(SMALLEST), 0, Some(sent));
        }
    }
}
