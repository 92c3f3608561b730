//! Transfers: moving a range of a request's buffer to or from a peer, for a rendezvous or a window.
//!
//! A connection works on its transfers in order. Each is first [planned](plan): it goes by RDMA on
//! the lanes that can, and otherwise in fragments. This is the one place where missing or failing
//! RDMA is emulated. It then moves in [pieces]. RDMA that a lost lane had a part in is planned again,
//! and [redone](redo).

mod pieces;
mod plan;
mod redo;

use std::ops::Range;

use byway_btl::{Atomic, Btl};

pub use self::plan::CHUNK;
use self::redo::Attempt;
use crate::bml::{Grant, LaneSet, RailIndex};
use crate::connection::{Connection, Outgoing};
use crate::dispatch::{Blocked, Dispatch, Holder};
use crate::engine::{Incident, State};
use crate::header::Body;
use crate::window::{Reduction, Site};
use crate::{Error, Peer, RequestId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Get,
    Put,
    /// A put, in fragments.
    Stream,
    /// Fragments that the target combines with what it has. It answers with the old values if there
    /// is a request to take them.
    Accumulate(Reduction, Option<RequestId>),
    /// An atomic by the NIC behind this rail of the target's. The request's data gets its result.
    Atomic(Atomic, RailIndex),
    /// No bytes: it ends when every earlier put to a window is visible.
    Flush,
}

/// The other side of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Far {
    /// The peer's end of a rendezvous, whose buffer starts at this offset of ours.
    Message(RequestId, usize),
    /// A peer's get from our window.
    Get(RequestId),
    Window(Site),
    Nowhere,
}

pub struct Transfer {
    pub peer: Peer,
    request: RequestId,
    motion: Motion,
    range: Range<usize>,
    /// Everything below this has been started.
    next: usize,
    far: Far,
    segments: Vec<u8>,
    /// Registrations of the range, where the request has none.
    pub grant: Grant,
    /// Chosen when the transfer first gets its turn.
    lanes: Option<LaneSet>,
    /// The lanes on which it has puts that may not be visible yet.
    unflushed: LaneSet,
    pub in_flight: u32,
    is_queued: bool,
    /// It is a window's put that counts among the connection's held ones.
    is_held: bool,
    attempt: Attempt,
}

impl Transfer {
    /// With no `segments`, it cannot go by RDMA.
    pub fn new(
        (peer, request): (Peer, RequestId),
        motion: Motion,
        range: Range<usize>,
        (far, segments): (Far, Vec<u8>),
    ) -> Self {
        Self {
            peer,
            request,
            motion,
            next: range.start,
            range,
            far,
            segments,
            grant: Grant::default(),
            lanes: None,
            unflushed: LaneSet::default(),
            in_flight: 0,
            is_queued: true,
            is_held: false,
            attempt: Attempt::First,
        }
    }
}

impl State {
    fn add_transfer(&mut self, transfer: Transfer) -> TransferId {
        self.requests[transfer.request].holds += 1;
        TransferId(self.transfers.insert(transfer) as u32)
    }

    /// Queues a transfer, which holds its request until it ends.
    pub fn start_transfer(&mut self, connection: &mut Connection, transfer: Transfer) {
        connection.transfers.push_back(self.add_transfer(transfer));
        connection.schedule(&mut self.agenda);
    }

    /// Notes that one of a transfer's operations is complete, with `value` if it is an atomic.
    pub fn transfer_advanced(&mut self, connection: &mut Connection, id: TransferId, value: u64) {
        let transfer = &mut self.transfers[id.0 as usize];
        transfer.in_flight -= 1;
        if let Motion::Atomic(..) = transfer.motion {
            self.requests[transfer.request].status.data = Some(value);
        }
        if transfer.in_flight == 0 && !std::mem::replace(&mut transfer.is_queued, true) {
            connection.transfers.push_front(id);
            connection.schedule(&mut self.agenda);
        }
    }
}

impl<B: Btl> Dispatch<'_, B> {
    fn transfer(&mut self, id: TransferId) -> &mut Transfer {
        &mut self.state.transfers[id.0 as usize]
    }

    pub fn run_transfers(&mut self) -> Result<(), Blocked> {
        while let Some(id) = self.connection.transfers.pop_front() {
            if let Err(blocked) = self.advance(id) {
                self.connection.transfers.push_front(id);
                return Err(blocked);
            }
            // What it has to tell the peer should not wait for the transfers behind it.
            if !self.connection.backlog.is_empty() {
                self.send_backlog()?;
            }
        }
        Ok(())
    }

    /// Ends the transfers that need nothing more of the lanes, so that a goodbye does not fail them.
    pub fn finish_completed_transfers(&mut self) {
        let is_complete = |it: &Transfer| {
            it.lanes.is_some()
                && it.next == it.range.end
                && it.unflushed.is_empty()
                && it.in_flight == 0
                && it.attempt != Attempt::Spoiled
        };
        for id in std::mem::take(&mut self.connection.transfers) {
            if is_complete(self.transfer(id)) {
                self.finish(id);
            } else {
                self.connection.transfers.push_back(id);
            }
        }
    }

    /// Takes a transfer as far as it can go. If it is not blocked it has ended, or has left the
    /// queue until its operations complete.
    fn advance(&mut self, id: TransferId) -> Result<(), Blocked> {
        if self.transfer(id).lanes.is_none() {
            self.plan(id)?;
        }
        while let &mut Transfer { next, range: Range { end, .. }, lanes: Some(lanes), .. } =
            self.transfer(id)
            && next < end
        {
            self.start_piece(id, lanes)?;
        }
        self.flush_lanes(id)?;
        let transfer = self.transfer(id);
        transfer.is_queued = false;
        if transfer.in_flight == 0 {
            self.finish(id);
        }
        Ok(())
    }

    /// Ends a transfer at `offset`, and queues the rest of its range to go next.
    fn split(&mut self, id: TransferId, offset: usize) -> &mut Transfer {
        let whole = &mut self.state.transfers[id.0 as usize];
        let range = offset..std::mem::replace(&mut whole.range.end, offset);
        let far = (whole.far, self.state.pool.copy(&whole.segments, whole.segments.len()));
        let rest = Transfer::new((whole.peer, whole.request), whole.motion, range, far);
        let rest = self.state.add_transfer(rest);
        self.connection.transfers.push_front(rest);
        self.transfer(rest)
    }

    fn flush_lanes(&mut self, id: TransferId) -> Result<(), Blocked> {
        for lane in self.transfer(id).unflushed.iter() {
            let (route, holder) = (&self.connection.lanes[lane], Holder::Transfer(id));
            match self.rails[route.rail].btl.flush(route.link, holder.token(lane)) {
                Ok(None) => return Err(Blocked),
                Ok(Some(posted)) => self.hold(posted, holder, lane),
                Err(error) => {
                    // With no way to learn whether the puts landed, the link is as good as down.
                    let incident =
                        Incident::Link(self.connection.peer, route.rail, route.link, Some(error));
                    self.state.incidents.push(incident);
                    return Err(Blocked);
                }
            }
            self.transfer(id).unflushed.remove(lane);
        }
        Ok(())
    }

    fn finish(&mut self, id: TransferId) {
        let transfer = &mut self.state.transfers[id.0 as usize];
        self.connection.puts.held -= usize::from(std::mem::take(&mut transfer.is_held));
        self.connection.pinned -= transfer.grant.pinned();
        transfer.grant.revoke(self.rails);
        match (transfer.attempt, transfer.motion) {
            (Attempt::Spoiled, Motion::Atomic(..)) => {
                self.state.requests[transfer.request].fail(Error::Uncertain(transfer.peer));
            }
            (Attempt::Spoiled, _) => return self.redo(id),
            _ => {}
        }
        let Transfer { peer, request, motion, range, far, segments, .. } =
            self.state.transfers.remove(id.0 as usize);
        self.state.pool.recycle(segments);
        match (motion, far) {
            _ if range.is_empty() => {}
            (Motion::Get, _) => {
                if let Err(violation) = self.state.requests[request].count_bytes(range.len()) {
                    // The hold stays, so that the request fails with the connection.
                    return self.state.incidents.push(Incident::Violation(peer, violation));
                }
            }
            (Motion::Put, Far::Message(request, _)) => {
                let written = Body::Written { request, len: range.len() };
                self.connection.enqueue(Outgoing::Control(written));
            }
            _ => {}
        }
        self.state.requests.release(request);
    }
}
