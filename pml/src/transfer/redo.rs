//! What becomes of transfers when a lane is lost.
//!
//! Fragments are sent again from their copies, so a transfer in fragments only changes lanes. One by
//! RDMA is *spoiled*: it starts no more pieces, waits for those on other lanes, and then starts over.
//! That is why a put that may have to be redone holds its data until it is visible at the peer.
//! A spoiled atomic may have been applied, so it fails instead.

use byway_btl::Btl;

use super::{Motion, TransferId};
use crate::connection::Connection;
use crate::dispatch::Dispatch;
use crate::engine::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attempt {
    First,
    Spoiled,
    Again,
}

impl State {
    /// Takes a lost lane out of every plan.
    pub fn spoil_transfers(&mut self, connection: &Connection, lost: usize) {
        for (_, transfer) in self.transfers.iter_mut().filter(|(_, it)| it.peer == connection.peer)
        {
            transfer.unflushed.remove(lost);
            let Some(lanes) = transfer.lanes.as_mut().filter(|it| it.contains(lost)) else {
                continue;
            };
            lanes.remove(lost);
            if let Motion::Get | Motion::Put = transfer.motion {
                // Its RDMA may be what breaks the links, so a third attempt is made in fragments.
                if transfer.attempt == Attempt::Again {
                    transfer.segments.clear();
                }
                (transfer.attempt, transfer.next) = (Attempt::Spoiled, transfer.range.end);
            }
        }
    }

    /// Spoils a transfer that had an operation on a lost lane, if that was an atomic.
    pub fn doubt_atomic(&mut self, id: TransferId) {
        let transfer = &mut self.transfers[id.0 as usize];
        if let Motion::Atomic(..) = transfer.motion {
            transfer.attempt = Attempt::Spoiled;
        }
    }
}

impl<B: Btl> Dispatch<'_, B> {
    /// Has a spoiled transfer, of which nothing is left in flight, go next.
    pub(super) fn redo(&mut self, id: TransferId) {
        let transfer = self.transfer(id);
        (transfer.next, transfer.lanes) = (transfer.range.start, None);
        (transfer.attempt, transfer.is_queued) = (Attempt::Again, true);
        self.connection.transfers.push_front(id);
        self.state.protocols.redone += 1;
    }
}
