//! Packet sequence numbers with the wrap taken out.

use std::ops::{Add, AddAssign, Range, Sub};

use crate::provider::Psn;

const CYCLE: u64 = 1 << 24;

/// A packet's place in one direction of a connection. Only its low 24 bits cross the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(u64);

impl Sequence {
    /// The first of a connection. It starts a cycle in, so that stale packets can lie before it.
    pub fn first(psn: Psn) -> Self {
        Self(CYCLE + u64::from(psn.0))
    }

    pub fn psn(self) -> Psn {
        Psn((self.0 % CYCLE) as u32)
    }

    /// The nearest with this number: half of all numbers are old, and half are yet to come (§9.7.1).
    pub fn nearest(self, psn: Psn) -> Self {
        let distance = (psn.0.wrapping_sub(self.0 as u32) << 8).cast_signed() >> 8;
        Self(self.0.wrapping_add_signed(distance.into()))
    }

    pub fn each(packets: Range<Self>) -> impl Iterator<Item = Self> {
        (packets.start.0..packets.end.0).map(Self)
    }

    pub fn previous(self) -> Self {
        Self(self.0 - 1)
    }
}

impl Add<u32> for Sequence {
    type Output = Self;

    fn add(self, packets: u32) -> Self {
        Self(self.0 + u64::from(packets))
    }
}

impl AddAssign<u32> for Sequence {
    fn add_assign(&mut self, packets: u32) {
        *self = *self + packets;
    }
}

impl Sub for Sequence {
    type Output = u32;

    /// The packets from `earlier` up to this one, which are at most a message or a window.
    fn sub(self, earlier: Self) -> u32 {
        (self.0 - earlier.0) as u32
    }
}
