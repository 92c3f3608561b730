//! What an operator wants to know of an endpoint: its [`Counters`], and the same by peer.

mod histogram;
mod prometheus;

use serde::{Deserialize, Serialize};

pub use self::histogram::{Bucket, Histogram};
use super::{Counters, Peer, RailCounters, RailState};

/// A snapshot of an endpoint's traffic, errors, queues and transfer times.
///
/// Counts are since the endpoint opened, or for one peer since it connected. The totals include the
/// peers that have gone, so they never fall.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Telemetry {
    /// The endpoint itself.
    pub endpoint: EndpointName,
    /// The totals by protocol and by rail.
    pub counters: Counters,
    /// The totals of the rest.
    pub totals: Activity,
    /// How many peers are connected.
    pub connected_peers: u64,
    /// The connections that broke, as when a peer died. A goodbye is not one, nor is a peer that
    /// this endpoint cut off.
    pub lost_peers: u64,
    /// The connections that could not be made.
    pub failed_connections: u64,
    /// The peers that are connected, and then the last 32 that were lost and have not come back.
    pub peers: Vec<PeerTelemetry>,
}

impl Telemetry {
    /// The entry of a peer, if it has one. A snapshot that has been deserialised finds none.
    pub fn peer(&self, peer: Peer) -> Option<&PeerTelemetry> {
        self.peers.iter().find(|it| it.peer == Some(peer))
    }

    /// The snapshot in Prometheus's text format, version 0.0.4.
    pub fn prometheus(&self) -> String {
        Self::prometheus_of([self])
    }

    /// The snapshots of several endpoints as one page of Prometheus's text format. Pages cannot simply
    /// be joined, since the format wants the lines of each metric together.
    pub fn prometheus_of<'a>(snapshots: impl IntoIterator<Item = &'a Self>) -> String {
        prometheus::render(snapshots)
    }
}

/// Which endpoint something is about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct EndpointName {
    /// Its host, as that names itself.
    pub host: String,
    /// The id of its process there.
    pub process: u32,
    /// 16 hex digits that no other endpoint has, by which all of its peers know it too.
    pub id: String,
}

/// One connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PeerTelemetry {
    #[serde(skip)]
    pub(crate) peer: Option<Peer>,
    /// The number by which errors and logs name the peer. In a job it is the rank.
    pub number: u32,
    /// The peer's endpoint.
    pub endpoint: EndpointName,
    /// Why the peer was lost, unless it is connected.
    pub lost: Option<String>,
    /// What has passed between the two, by any rail.
    pub activity: Activity,
    /// Each rail's link to the peer, from the most exclusive and quickest.
    pub lanes: Vec<LaneTelemetry>,
}

/// One rail's link to one peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneTelemetry {
    /// The rail's place in [`Counters::rails`].
    pub rail: usize,
    /// The peer's rail that it is paired with.
    pub remote_rail: String,
    /// The part that it plays.
    pub state: RailState,
    /// The sends and RDMA operations that the transport has yet to complete.
    pub in_flight: u64,
    /// This peer's share of the rail's counts. A transport's own counts are not kept by peer.
    pub counters: RailCounters,
}

/// What is counted for a peer, or for all, whichever rails it takes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Activity {
    /// What peers have done to this endpoint's windows, as far as they have reported it.
    pub our_windows: WindowBytes,
    /// What this endpoint has done to peers' windows.
    pub their_windows: WindowBytes,
    /// The operations that started, and gave the program an error other than a cancellation or an abort.
    pub failed_operations: u64,
    /// What is waiting now.
    pub queues: Queues,
    /// How long transfers took.
    pub times: TransferTimes,
}

impl Activity {
    pub(crate) fn add(&mut self, other: &Self) {
        self.our_windows.add(other.our_windows);
        self.their_windows.add(other.their_windows);
        self.failed_operations += other.failed_operations;
        self.queues.operations += other.queues.operations;
        self.queues.fragments += other.queues.fragments;
        self.queues.transfers += other.queues.transfers;
        self.queues.unexpected += other.queues.unexpected;
        self.times.paged.add(&other.times.paged);
        self.times.rendezvous.add(&other.times.rendezvous);
        self.times.window.add(&other.times.window);
    }
}

/// The bytes of one-sided operations that have succeeded, by any means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct WindowBytes {
    /// By gets and paged reads.
    pub read: u64,
    /// By puts and paged writes.
    pub written: u64,
    /// By accumulates, atomics and signals.
    pub accumulated: u64,
}

impl WindowBytes {
    /// It saturates, since the numbers may be a peer's.
    pub(crate) fn add(&mut self, other: Self) {
        self.read = self.read.saturating_add(other.read);
        self.written = self.written.saturating_add(other.written);
        self.accumulated = self.accumulated.saturating_add(other.accumulated);
    }
}

/// The depths of queues, at the time of the snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Queues {
    /// The operations that are under way. A receive is one only once it has matched a rendezvous.
    pub operations: u64,
    /// The messages and headers that wait for room on a lane.
    pub fragments: u64,
    /// The long transfers, or parts of them, that have pieces left to start.
    pub transfers: u64,
    /// The messages that have arrived, and wait for a receive.
    pub unexpected: u64,
}

/// The times of transfers that succeeded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TransferTimes {
    /// Paged transfers that this endpoint started, from start to end.
    pub paged: Histogram,
    /// Messages of 64 KiB or more that it received by rendezvous, from the match to the last byte.
    pub rendezvous: Histogram,
    /// Its puts, gets and accumulates of 64 KiB or more, but for those done at once through a mapping.
    pub window: Histogram,
}
