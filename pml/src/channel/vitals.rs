//! What the simulator looks at inside the channels, and the bounds that it lowers.

use super::Channels;
use super::retransmit::Bounds;
use crate::types::Peer;

/// The state of one channel.
#[derive(Clone, Copy, Default)]
pub struct Vitals {
    pub is_open: bool,
    pub is_recovering: bool,
    /// There is no room for the copy of another fragment.
    pub is_full: bool,
    /// All the credit that we have spent, and all that the peer's messages have taken here.
    pub spent: u32,
    pub taken: u32,
}

impl Channels {
    pub fn vitals(&mut self, peer: Peer) -> Option<Vitals> {
        let channel = self.peers.channel(peer)?;
        let failover = channel.failover.as_ref();
        Some(Vitals {
            is_open: channel.is_open(),
            is_recovering: failover.is_some_and(|it| it.is_recovering),
            is_full: failover.is_some_and(|it| !it.copies.has_room(&self.store)),
            spent: channel.allowance.spent(),
            taken: channel.ledger.total().wrapping_add(channel.ledger.stored() as u32),
        })
    }

    /// Sets the bounds on copies, so that a test can reach them.
    pub fn bound_copies(&mut self, bounds: Bounds) {
        self.store.bounds = bounds;
    }

    /// The bytes that copies take, and how many disconnected links are still held.
    pub fn leftovers(&self) -> (usize, usize) {
        (self.store.used, self.remains.len())
    }
}
