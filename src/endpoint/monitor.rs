//! Watching an endpoint's connections from another thread.

use crate::transport::WorkerRef;
use crate::{Endpoint, Peer, Result};

/// A view of an [`Endpoint`]'s connections, for a thread that supervises the one that uses it.
///
/// It answers while that thread is blocked in a call, and it does not keep the endpoint open.
pub struct Monitor(WorkerRef);

impl Endpoint {
    /// Makes a [`Monitor`]. Unlike [`share`](Self::share), this adds no lock to the endpoint's calls.
    pub fn monitor(&self) -> Monitor {
        Monitor(self.worker.reference())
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
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
