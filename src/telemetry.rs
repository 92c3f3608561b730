//! The parts of a [`Telemetry`](crate::Telemetry).

pub use byway_pml::{
    Activity, Bucket, EndpointName, Histogram, LaneTelemetry, PeerTelemetry, Queues, TransferTimes,
    WindowBytes,
};
