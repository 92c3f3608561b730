//! Watching an endpoint's connections from another thread.

use crate::transport::WorkerRef;
use crate::{Counters, Endpoint, Peer, RailChoice, Result, Telemetry};

/// A view of an [`Endpoint`]'s connections, for a thread that supervises the one that uses it.
///
/// It answers while that thread is blocked in a call, and it does not keep the endpoint open.
pub struct Monitor(WorkerRef);

impl Endpoint {
    /// Makes a [`Monitor`]. Unlike [`share`](Self::share), this adds no lock to the endpoint's calls.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.worker.reference())
    }

    /// The endpoint's traffic, errors, queues and transfer times, in all and by peer. It includes the
    /// [`counters`](Self::counters).
    pub fn telemetry(&self) -> Telemetry {
        self.worker.with(|core| core.telemetry()).unwrap_or_default()
    }
}

impl Monitor {
    /// Says whether a peer is connected yet, and starts to connect if need be. It never waits.
    ///
    /// # Errors
    /// The error that a send to the peer would give, such as [`PeerLost`](crate::Error::PeerLost).
    pub fn is_connected(&self, peer: Peer) -> Result<bool> {
        self.0.with(|core| core.is_connected(peer))?
    }

    /// What each rail does for a peer, and why: first those that are paired with one of the peer's, from
    /// the most exclusive and quickest. The list is empty until the peer is connected.
    ///
    /// # Errors
    /// As for [`is_connected`](Self::is_connected), and it starts to connect in the same way.
    pub fn rail_choices(&self, peer: Peer) -> Result<Vec<RailChoice>> {
        self.0.with(|core| core.is_connected(peer).map(|_| core.rail_choices(peer)))?
    }

    /// As [`Endpoint::counters`].
    ///
    /// # Errors
    /// If the endpoint is gone.
    pub fn counters(&self) -> Result<Counters> {
        self.0.with(|core| core.counters())
    }

    /// As [`Endpoint::telemetry`].
    ///
    /// # Errors
    /// In a forked child.
    pub fn telemetry(&self) -> Result<Telemetry> {
        self.0.with(|core| core.telemetry())
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
