//! The packets that are known to be lost, when the peer keeps those that overtake them.
//!
//! A path keeps packets in order. So one that was sent again has been lost again, if one that was
//! first sent after it has arrived.

use std::collections::VecDeque;
use std::ops::Range;

use crate::roce::engine::sequence::Sequence;

struct Loss {
    /// A packet of a send or write, or of the response to a read or an atomic.
    packet: Sequence,
    /// The first packet that had never been sent when this one was last sent again, if it has been.
    resent_before: Option<Sequence>,
}

#[derive(Default)]
pub struct Losses {
    /// In order, with none twice.
    list: VecDeque<Loss>,
    /// How many of them are on their way again.
    resent: u32,
}

impl Losses {
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    pub fn resent(&self) -> u32 {
        self.resent
    }

    fn places(&self, packets: Range<Sequence>) -> Range<usize> {
        let place = |packet| self.list.partition_point(|loss| loss.packet < packet);
        place(packets.start)..place(packets.end.max(packets.start))
    }

    /// Notes a loss, and says whether it is news.
    pub fn insert(&mut self, packet: Sequence) -> bool {
        let place = self.list.binary_search_by_key(&packet, |loss| loss.packet);
        place
            .inspect_err(|&place| self.list.insert(place, Loss { packet, resent_before: None }))
            .is_err()
    }

    pub fn remove(&mut self, packets: Range<Sequence>) {
        let removed = self.list.drain(self.places(packets));
        self.resent -= removed.filter(|loss| loss.resent_before.is_some()).count() as u32;
    }

    /// The packet before `arrived` has arrived, and these have not. Counts those that this shows to
    /// have been lost again.
    pub fn review(&mut self, missing: Range<Sequence>, arrived: Sequence) -> u32 {
        let losses = self.list.range_mut(self.places(missing));
        let lost = losses.filter_map(|loss| loss.resent_before.take_if(|before| *before < arrived));
        let count = lost.count() as u32;
        self.resent -= count;
        count
    }

    /// The first unbroken run of those that are still to be sent again.
    #[inline]
    pub fn due(&self) -> Option<Range<Sequence>> {
        if self.list.len() == self.resent as usize {
            return None;
        }
        let mut due = self.list.iter().filter(|loss| loss.resent_before.is_none());
        let start = due.next()?.packet;
        let more = due.zip(1..).take_while(|&(loss, distance)| loss.packet == start + distance);
        Some(start..start + 1 + more.count() as u32)
    }

    /// Some that were [due](Self::due) have been sent again.
    pub fn note_resent(&mut self, packets: Range<Sequence>, before: Sequence) {
        for loss in self.list.range_mut(self.places(packets)) {
            self.resent += u32::from(loss.resent_before.replace(before).is_none());
        }
    }
}
