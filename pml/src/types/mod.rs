//! The names, envelopes and errors that every layer shares. Nothing here holds an endpoint's state.

mod choice;
mod counters;
mod envelope;
mod error;
mod ids;
mod telemetry;

pub use choice::{RailChoice, RailState};
pub use counters::{Counters, Protocols, RailCounters};
pub use envelope::{Context, Envelope, Pattern, Status, Tag, Until};
pub use error::{Error, Event, NOT_THROUGH_NIC, Result, Violation};
pub use ids::{KeyId, NO_PEER, OpId, Peer, PerPeer, RailIndex, Rights};
pub use telemetry::{
    Activity, Bucket, EndpointName, Histogram, LaneTelemetry, PeerTelemetry, Queues, Telemetry,
    TransferTimes, WindowBytes,
};

/// The most BTLs that an endpoint may have.
pub const MAX_RAILS: usize = 32;
/// The most lanes to one peer that are equally exclusive, and so carry its traffic together.
pub const MAX_ACTIVE_LANES: usize = 8;
/// The most lanes to one peer, which leaves room for one to stand by.
pub const MAX_LANES: usize = MAX_ACTIVE_LANES + 1;
/// The most sends and one-sided operations that may wait for one peer. It also bounds the headers
/// that a flood leaves at the receiver.
pub const MAX_OUTSTANDING: usize = 200_000;
