//! What has passed over one channel.
//!
//! The fast paths have no instruction to spare for finding a lane's counts. A send adds to a tally
//! that belongs to the first lane. A receive adds to nothing: it advances the sequence and releases
//! credit, and whatever the slow path does not explain of those two is the fast path's. Both are
//! [settled](Channel::settle) before they are read, and before their lane changes.

use super::{Channel, cost};
use crate::types::{Activity, RailCounters, RailIndex, WindowBytes};
use crate::wire::{Body, Moved, is_report};

#[derive(Default)]
pub struct Meter {
    /// The fragments that the fast path has sent since it was last settled, and their bytes.
    fragments: u64,
    header_bytes: u64,
    payload_bytes: u64,
    /// The fragments that have been taken in, and the credit released, that are counted already.
    pub(super) explained_fragments: u64,
    pub(super) explained_credit: u64,
    /// The rail by which the peer's whole messages come.
    inbound: RailIndex,
    lanes: Vec<LaneMeter>,
    /// Its queues are left empty.
    pub(super) activity: Activity,
    /// What we have done to the peer's windows, and not told it.
    untold: WindowBytes,
    /// A report that was made for a goodbye, and found no room.
    pub(super) unsent: Option<Body>,
    /// Something is untold, here or on a lane.
    pub(super) has_news: bool,
}

/// A fragment can arrive before the lanes have their order, so these go by rail.
#[derive(Default)]
struct LaneMeter {
    rail: RailIndex,
    counters: RailCounters,
    untold: Moved,
}

impl Meter {
    fn lane(&mut self, rail: RailIndex) -> &mut LaneMeter {
        let index = self.lanes.iter().position(|it| it.rail == rail).unwrap_or_else(|| {
            self.lanes.reserve_exact(1);
            self.lanes.push(LaneMeter { rail, ..LaneMeter::default() });
            self.lanes.len() - 1
        });
        &mut self.lanes[index]
    }

    pub(super) fn on(&mut self, rail: RailIndex) -> &mut RailCounters {
        &mut self.lane(rail).counters
    }

    /// Adds its counts to those of the endpoint's `rails`. The channel must be settled.
    pub(super) fn add_to(&self, rails: &mut [RailCounters]) {
        self.lanes.iter().for_each(|it| rails[usize::from(it.rail.0)].add(&it.counters));
    }

    /// Counts a fragment that the fast path has sent.
    #[inline(always)]
    pub(super) fn count_express(&mut self, header: usize, payload: usize) {
        self.header_bytes += header as u64;
        self.fragments += 1;
        self.payload_bytes += payload as u64;
    }

    /// Counts any other fragment that has left. A report is no traffic of the program's.
    pub(super) fn count_sent(&mut self, rail: RailIndex, header: &[u8], payload: usize) {
        if !is_report(header) {
            let counters = self.on(rail);
            counters.header_bytes += header.len() as u64;
            counters.fragments += 1;
            counters.fragment_bytes += payload as u64;
        }
    }

    /// Counts a fragment that the fast path has not taken.
    pub(super) fn count_received(&mut self, rail: RailIndex, header: &[u8], payload: usize) {
        if !is_report(header) {
            let counters = self.on(rail);
            counters.received_fragments += 1;
            counters.received_bytes += payload as u64;
        }
    }

    /// Counts bytes that this end has moved by itself, of which the peer has yet to hear.
    fn count_moved(&mut self, rail: RailIndex, moved: Moved) {
        let LaneMeter { counters, untold, .. } = self.lane(rail);
        for (total, untold, len) in [
            (&mut counters.put_bytes, &mut untold.put, moved.put),
            (&mut counters.get_bytes, &mut untold.got, moved.got),
            (&mut counters.mapped_out_bytes, &mut untold.stored, moved.stored),
            (&mut counters.mapped_in_bytes, &mut untold.loaded, moved.loaded),
        ] {
            (*total, *untold) = (total.saturating_add(len), untold.saturating_add(len));
        }
        self.has_news = true;
    }
}

impl Channel {
    /// Gives the lanes what the fast paths have carried.
    pub(super) fn settle(&mut self) {
        let meter = &mut self.meter;
        let [fragments, header_bytes, fragment_bytes] =
            [&mut meter.fragments, &mut meter.header_bytes, &mut meter.payload_bytes]
                .map(std::mem::take);
        if fragments > 0 {
            let sent =
                RailCounters { fragments, header_bytes, fragment_bytes, ..Default::default() };
            meter.on(self.first_rail).add(&sent);
        }
        let news = |total: u64, explained: &mut u64| total - std::mem::replace(explained, total);
        let messages = news(self.sequence.taken(), &mut meter.explained_fragments);
        let credit = news(self.ledger.released(), &mut meter.explained_credit);
        if messages > 0 {
            let counters = meter.on(meter.inbound);
            counters.received_fragments += messages;
            counters.received_bytes += credit - messages * cost(0) as u64;
        }
    }

    /// Notes the rail by which the peer's whole messages come from now on, and lets the fast path have them.
    pub(super) fn expect_messages_on(&mut self, rail: RailIndex) {
        self.settle();
        self.meter.inbound = rail;
        self.sequence.end_doubt();
    }

    /// Counts a piece of a transfer that a lane has taken, by any means.
    pub fn count_piece(&mut self, lane: usize, len: usize) {
        self.meter.on(self.lanes[lane].rail).bulk_bytes += len as u64;
    }

    /// Counts a put or a get that a lane has taken.
    pub fn count_rdma(&mut self, lane: usize, is_get: bool, len: usize) {
        let (got, put) = if is_get { (len as u64, 0) } else { (0, len as u64) };
        self.meter.count_moved(self.lanes[lane].rail, Moved { put, got, ..Moved::default() });
    }

    /// Counts accesses to the peer's windows. If they were not `mapped`, a lane has counted them too.
    pub(super) fn count_accesses(&mut self, bytes: WindowBytes, is_mapped: bool) {
        self.meter.activity.their_windows.add(bytes);
        self.meter.untold.add(bytes);
        self.meter.has_news = true;
        if is_mapped {
            let (stored, loaded) = (bytes.written + bytes.accumulated, bytes.read);
            self.meter.count_moved(self.first_rail, Moved { stored, loaded, ..Moved::default() });
        }
    }

    /// Takes some of what the peer has yet to hear, unless there is nothing. The channel must be open.
    pub(super) fn next_report(&mut self) -> Option<Body> {
        let meter = &mut self.meter;
        let lane = meter.lanes.iter_mut().find(|it| it.untold != Moved::default());
        let (rail, moved) = lane.map_or((self.first_rail, Moved::default()), |it| {
            (it.rail, std::mem::take(&mut it.untold))
        });
        let untold = std::mem::take(&mut meter.untold);
        meter.has_news = (moved, untold) != Default::default();
        meter.has_news.then_some(())?;
        let rail = self.lanes.iter().find(|it| it.rail == rail)?.remote_rail.0;
        let WindowBytes { read, written, accumulated } = untold;
        Some(Body::Report { read, written, accumulated, moved, rail })
    }

    /// Takes the peer's report, and says whether that names a lane. Its numbers can be anything.
    pub(super) fn take_report(&mut self, report: Body) -> bool {
        let Body::Report { read, written, accumulated, moved, rail } = report else { return false };
        let has_lane = self.lanes.iter().any(|lane| lane.rail == RailIndex(rail));
        if has_lane {
            self.meter.activity.our_windows.add(WindowBytes { read, written, accumulated });
            self.meter.on(RailIndex(rail)).add(&RailCounters {
                peer_put_bytes: moved.put,
                peer_get_bytes: moved.got,
                mapped_in_bytes: moved.stored,
                mapped_out_bytes: moved.loaded,
                ..RailCounters::default()
            });
        }
        has_lane
    }
}
