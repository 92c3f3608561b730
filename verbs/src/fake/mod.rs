//! A strict in-process fabric, for testing code against limits and failures that soft-RoCE never
//! shows.
//!
//! Where hardware has a choice, the fabric takes the one that exposes mistakes:
//!
//! - Queues hold exactly what was asked for. A slot is freed only when the completion that covers
//!   it is polled, and a completion queue that overruns fails with all its queue pairs.
//! - Nothing happens at a post, except that inline data is copied. Requests run when any completion
//!   queue of the fabric is next polled, so a buffer that is reused early sends the wrong bytes.
//!   An armed queue is notified if there is work that its owner's poll would move along.
//! - Keys, ranges, rights and protection domains are checked at both ends. Keys are never reused.
//! - A message waits for a receive for ever, and is counted in [`Counters::receiver_not_ready`].
//! - A peer that is destroyed, failed or wrongly addressed gives
//!   [`RetryExceeded`](crate::Status::RetryExceeded) at once. One that has yet to connect, or is
//!   on another [network](Model::network), gets the usual retries. A thread that sleeps meanwhile is
//!   not woken when they run out.
//!
//! It may be used from any number of threads, and allocates nothing per work request.
//!
//! ```
//! use byway_verbs::fake::{Fabric, Model};
//! use byway_verbs::{Device, PortOptions};
//!
//! let fabric = Fabric::new([Model::roce(0), Model::meagre(1)]);
//! let device = Device::open(&fabric, Some("fake1"), &PortOptions::default())?;
//! assert_eq!(device.limits().inline, 0);
//! # Ok::<(), byway_verbs::Error>(())
//! ```

mod completion_queue;
mod delivery;
mod handle;
mod model;
#[allow(unsafe_code)]
mod provider;
mod queue_pair;
mod receive_queue;
mod state;
mod timeline;
mod transport;

use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

pub use model::Model;
use state::State;
use timeline::Timeline;

use crate::{Access, Event, LocalKey, QpNumber};

/// Whatever holds a registration's pages, for [`Fabric::pin_with`].
pub type Pages = Box<dyn Send + Sync>;
type Pinner = dyn Fn(LocalKey, NonNull<[u8]>, Access) -> io::Result<Pages> + Send + Sync;

/// Some devices and the network between them. Clones share it.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<State>>);

/// What a device has been asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Send-queue requests posted.
    pub work_requests: u64,
    /// Those with inline data.
    pub inline: u64,
    /// Those that were signalled.
    pub signalled: u64,
    /// Calls that posted any.
    pub doorbells: u64,
    /// The bytes of those that were sends.
    pub bytes_sent: u64,
    /// The bytes of sends and writes, and of its answers to the reads of others.
    pub bytes_transmitted: u64,
    /// Requests that found no receive at the peer, and had to wait.
    pub receiver_not_ready: u64,
    /// Those that found the peer not yet connected. On a real fabric each costs a retry interval.
    pub peer_not_connected: u64,
    /// Regions ever registered.
    pub registrations: u64,
    /// Regions registered now.
    pub live_regions: u64,
    /// Bytes pinned now, by regions and queues.
    pub pinned: u64,
}

/// The virtual clocks of a fabric's hosts, in nanoseconds. Once this is dropped, requests again take
/// no time.
pub struct Clocks(Fabric);

impl Clocks {
    fn with<T>(&self, act: impl FnOnce(&mut [f64]) -> T) -> T {
        self.0.with(|state| act(&mut state.timeline.as_mut().expect("the clocks run").clocks))
    }

    /// A host's time.
    pub fn now(&self, host: usize) -> f64 {
        self.with(|clocks| clocks[host])
    }

    /// The host whose time is the earliest, and which must therefore act next.
    pub fn behind(&self) -> usize {
        let earliest = |clocks: &mut [f64]| {
            (0..clocks.len()).min_by(|&one, &other| clocks[one].total_cmp(&clocks[other]))
        };
        self.with(earliest).unwrap_or(0)
    }

    /// Charges a host for work that the fabric does not see.
    pub fn spend(&self, host: usize, time: f64) {
        self.with(|clocks| clocks[host] += time);
    }
}

impl Drop for Clocks {
    fn drop(&mut self) {
        self.0.with(State::stop_clocks);
    }
}

impl Fabric {
    /// Has calls and requests take the time that they would on cards of their ports' speeds. `hosts`
    /// has the host of each device. Until the clocks are dropped, only this thread gets completions.
    pub fn start_clocks(&self, hosts: &[usize]) -> Clocks {
        self.with(|state| state.timeline = Some(Timeline::new(hosts.into())));
        Clocks(self.clone())
    }

    /// A fabric of these devices, which should differ in name and address.
    pub fn new(devices: impl IntoIterator<Item = Model>) -> Self {
        Self(Arc::new(Mutex::new(State::new(devices))))
    }

    /// The counters of the named device, if there is one.
    pub fn counters(&self, device: &str) -> Option<Counters> {
        self.with(|state| Some(state.nodes[state.find(device)?].counters))
    }

    /// The queue pairs on the named device, from the oldest.
    pub fn queue_pairs(&self, device: &str) -> Vec<QpNumber> {
        self.with(|state| {
            let node = state.find(device);
            let here = state.qps.iter().filter(|(_, qp)| Some(qp.owner.node) == node);
            let mut numbers: Vec<_> = here.map(|(id, _)| id.qp_number()).collect();
            numbers.sort();
            numbers
        })
    }

    /// Fails a queue pair, as a fault in its device would, and says whether it exists. Numbers are
    /// unique across the fabric.
    pub fn fail_queue_pair(&self, number: QpNumber) -> bool {
        self.with(|state| {
            let exists = state.qps.get(number.into()).is_some();
            if exists {
                state.fail(number.into(), Some(Event::QueuePairFailed(number)));
            }
            exists
        })
    }

    /// Raises an event, and does nothing else, wherever the named device is open.
    pub fn raise(&self, device: &str, event: Event) {
        self.with(|state| {
            let node = state.find(device);
            for (_, context) in state.contexts.iter_mut() {
                if Some(context.node) == node {
                    context.raise(event);
                }
            }
        });
    }

    /// Gives the named device's first port another LID, as a subnet manager may.
    pub fn reassign(&self, device: &str, lid: crate::Lid) {
        self.with(|state| {
            let node = state.find(device).expect("the fabric has the device");
            state.nodes[node].model.info.ports[0].lid = lid;
        });
        self.raise(device, Event::AddressChanged(1));
    }

    /// Plugs the named device into another [network](Model::network).
    pub fn replug(&self, device: &str, network: u8) {
        self.with(|state| {
            let node = state.find(device).expect("the fabric has the device");
            state.nodes[node].model.network = network;
        });
    }

    /// Calls `pin` in each later registration, and keeps what it returns until deregistration. The
    /// fabric itself copies by address, so only this can show which pages a card would have.
    pub fn pin_with(
        &self,
        pin: impl Fn(LocalKey, NonNull<[u8]>, Access) -> io::Result<Pages> + Send + Sync + 'static,
    ) {
        self.with(|state| state.pinner = Some(Arc::new(pin)));
    }

    /// Lets the named device pin only `room` bytes beyond what it has pinned now.
    pub fn limit_memlock(&self, device: &str, room: u64) {
        self.with(|state| {
            let node = state.find(device).expect("the fabric has the device");
            state.nodes[node].model.memlock = Some(state.nodes[node].counters.pinned + room);
        });
    }

    /// Makes every deregistration fail from now on, or succeed again.
    pub fn refuse_deregistration(&self, refuse: bool) {
        self.with(|state| state.refuse_deregistration = refuse);
    }

    /// The only way to the state, so that no change can leave work to do and its pollers asleep.
    fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        // Handles are dropped while a failed test unwinds, and must not panic again.
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut state);
        state.wake_pollers();
        result
    }
}
