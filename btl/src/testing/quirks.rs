//! The ways in which a [`Mock`](super::Mock) can be odd, slow or wrong.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// A breach of the contract, committed on every `n`th fragment that has a payload.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Flips a bit of the payload.
    Corrupt(u64),
    /// Loses the fragment.
    Drop(u64),
    /// Delivers the fragment twice.
    Duplicate(u64),
    /// Damages fragments by the probe's [`recipes`](Probe::recipes) instead. A bad segment is then
    /// an error, and not the caller's bug.
    Mangle,
}

/// Lets a test observe and steer a mock that an endpoint owns.
#[derive(Debug, Default)]
pub struct Probe {
    /// While set, nothing leaves the mock.
    pub held: AtomicBool,
    /// How many more calls of `connect` time out, as if nobody answered ARP.
    pub connect_timeouts: AtomicUsize,
    /// How many more calls of `quiesce` answer false, as if the peer were stopped in mid-copy. Until
    /// one answers true, the peer's puts and gets still reach this end's memory.
    pub quiesce_refusals: AtomicUsize,
    /// The calls of `disconnect` that came before `quiesce` had answered true. A real BTL might have
    /// blocked in them.
    pub early_disconnects: AtomicUsize,
    /// The descriptors that it has made.
    pub descriptors: AtomicUsize,
    /// The payload bytes that it has copied out of a source before sending them.
    pub bytes_staged: AtomicUsize,
    /// The address of the last payload that it sent in place.
    pub last_in_place: AtomicUsize,
    /// The registrations that are not yet revoked.
    pub registrations: AtomicUsize,
    /// The fuzzer's bytes for each of the next fragments, under [`Fault::Mangle`].
    pub recipes: Mutex<VecDeque<Vec<u8>>>,
}

/// How a mock behaves.
#[derive(Clone, Debug)]
pub struct Quirks {
    /// Mocks reach each other only if this is equal. It also names the rail.
    pub network: u8,
    /// `sendi` never sends a payload; contiguous ones are prepared in place.
    pub in_place: bool,
    /// It declares put.
    pub put: bool,
    /// It declares get.
    pub get: bool,
    /// Its registrations succeed. A low memlock limit makes real ones fail.
    pub can_register: bool,
    /// The operations that a link queues before it is busy.
    pub depth: usize,
    /// The latency that it declares.
    pub latency: Duration,
    /// The bytes per second that a link really carries, if that is limited.
    pub rate: Option<u64>,
    /// What it gets wrong.
    pub fault: Option<Fault>,
    /// Shared with the test.
    pub probe: Arc<Probe>,
}

impl Default for Quirks {
    fn default() -> Self {
        Self {
            network: 0,
            in_place: false,
            put: true,
            get: true,
            can_register: true,
            depth: 16,
            latency: Duration::from_micros(1),
            rate: None,
            fault: None,
            probe: Arc::default(),
        }
    }
}
