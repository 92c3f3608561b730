//! The endpoint: opening and closing one, and its peers.
//!
//! Its other methods are in the modules below, by subject. Their futures are in [`shared`].

mod access;
mod active;
mod atomic;
mod collective;
mod group_window;
mod groups;
mod messages;
mod monitor;
mod registered;
mod requests;
mod shared;
mod sync;
mod transfer;
mod waiter;
mod waiting;
mod window;

use std::time::Instant;

use byway_btl::control::{Incarnation, Reach, Service};
use byway_pml::{NO_PEER, Settings};
use byway_process::Plugged;

pub use self::active::Handlers;
pub use self::group_window::GroupWindow;
pub use self::monitor::Monitor;
pub use self::shared::SharedEndpoint;
pub use self::sync::{AsyncWindowLock, WindowLock};
pub use self::transfer::{NoBuffer, Transfer};
use self::waiter::{Waiter, block};
pub use self::waiting::Timed;
use crate::transport::{self, Worker};
use crate::{Address, Config, Counters, Error, Listen, Peer, Result, Secret, StartError, log};

/// One end of any number of connections.
///
/// One thread at a time uses an endpoint, and two endpoints share nothing. For many threads on one
/// endpoint, [`share`](Self::share) it. Dropping it [closes](Self::close) it.
pub struct Endpoint {
    pub(crate) worker: Worker,
    address: Address,
}

impl Endpoint {
    /// Opens an endpoint on the transports that `config` names.
    pub fn open(config: &Config) -> Result<Self, StartError> {
        Self::open_as(config, None)
    }

    /// Opens an endpoint that its peers may know of in advance.
    pub(crate) fn open_as(
        config: &Config,
        incarnation: Option<Incarnation>,
    ) -> Result<Self, StartError> {
        let _plugged = Plugged::streams();
        log::start(config.log_level()?);
        let mut btls = transport::open_all(config)?;
        btls.push(transport::own());
        let secret = config.secret.map_or_else(Secret::random, Ok).map_err(Error::from)?;
        let Config {
            credit, departed_limit, connect_timeout, silence_timeout, close_timeout, ..
        } = *config;
        let settings = Settings {
            secret,
            incarnation,
            credit,
            departed_limit,
            connect_timeout,
            silence_timeout,
            close_timeout,
        };
        // SAFETY: only the safe API drives the engine, and that keeps every promise to the peers.
        let worker = unsafe { Worker::open(btls, settings)? };
        let mut endpoint = Self { address: worker.with(|core| core.address())?, worker };
        endpoint
            .listen(config.listen, &Reach { ports: config.ports.clone(), ..Reach::default() })?;
        Ok(endpoint)
    }

    /// Lets other hosts connect to an endpoint that listened only on its own.
    pub(crate) fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<()> {
        self.address =
            self.worker.with(|core| core.listen(listen, reach).map(|()| core.address()))??;
        Ok(())
    }

    /// The endpoint's worker, for a binding that keeps buffers by another interface's rules. Its type is
    /// `byway-pml`'s, and may change in any release.
    ///
    /// # Safety
    /// Only whoever started an operation may take its outcome or end it. The caller must leave peers' windows
    /// alone whenever they have been promised that, as between the fences of a group.
    #[inline(always)]
    pub unsafe fn worker(&self) -> &Worker {
        &self.worker
    }

    /// What a peer needs in order to connect. It holds the secret.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Makes a peer known. Nothing is connected until the peer is first used.
    ///
    /// Adding a known peer gives the same [`Peer`], and lets a failed connection be tried again.
    pub fn add_peer(&self, address: &Address) -> Peer {
        self.worker.with(|core| core.add_peer(address)).unwrap_or(NO_PEER)
    }

    /// Connects to the endpoint that listens at `host:port`, and has the same
    /// [secret](Config::secret) as this one. A service that has restarted is a new peer.
    pub fn connect(&self, service: &str) -> Result<Peer, StartError> {
        let address = self.lookup(service)?();
        block(connect(self, service, address))
    }

    /// The search for a service's address, which blocks on name servers and on the service.
    fn lookup(
        &self,
        service: &str,
    ) -> Result<impl FnOnce() -> Result<Address, String> + Send + use<>> {
        let Settings { secret, connect_timeout, .. } = self.worker.with(|core| core.settings())?;
        let left = self.worker.deadline().map(|at| at.saturating_duration_since(Instant::now()));
        let (patience, service) =
            (left.map_or(connect_timeout, |left| left.min(connect_timeout)), service.to_owned());
        Ok(move || {
            let named = Service::parse(&service).ok_or("a service is named as host:port")?;
            named.look_up(secret, patience).map_err(|error| error.to_string())
        })
    }

    /// Refuses every peer that calls from now on, while those that are connected carry on. It is the first step
    /// of a service's graceful shutdown.
    pub fn stop_accepting(&self) {
        let _forked = self.worker.with(|core| core.stop_accepting());
    }

    /// The transports that carry a peer's traffic, quickest first. This connects if need be.
    pub fn transports_to(&self, peer: Peer) -> Result<Vec<String>> {
        block(transports_to(self, peer))
    }

    /// Delivers what was sent to a peer, disconnects it and forgets it.
    ///
    /// `Ok` means that it all arrived, or that a call or an event has already told of the peer's loss.
    /// Its unread messages can still be received. The peer is removed whatever the outcome.
    ///
    /// # Errors
    /// [`Error::TimedOut`] if delivery outlasts [`Config::close_timeout`]. If the peer has gone
    /// without all that was sent to it, the error that says how it went.
    pub fn remove_peer(&self, peer: Peer) -> Result<()> {
        self.worker.run(|core, _| core.remove_peer(peer))
    }

    /// Cuts a peer off without waiting, forgets it, and discards its unread messages. Whatever is
    /// pending with it fails with [`Error::PeerLost`] and gives its buffer back. The peer sees this
    /// endpoint as lost. It may have left already.
    ///
    /// A peer on this host that is stopped in the middle of a copy keeps that one buffer, until it resumes or dies.
    pub fn cut_off(&self, peer: Peer) {
        let _forked = self.worker.with(|core| core.cut_off(peer));
    }

    /// What the endpoint has done so far, by protocol and by rail.
    pub fn counters(&self) -> Counters {
        self.worker.with(|core| core.counters()).unwrap_or_default()
    }

    /// Removes every peer as [`remove_peer`](Self::remove_peer) does, and frees everything. Dropping
    /// the endpoint does the same, and logs the error.
    pub fn close(self) -> Result<()> {
        self.worker.close()
    }
}

async fn transports_to(waiter: &impl Waiter, peer: Peer) -> Result<Vec<String>> {
    loop {
        waiter.run(|core| core.connect(peer)).await?;
        // The connection may have ended already.
        if let Some(rails) = waiter
            .worker()
            .with(|core| core.is_connected(peer).map(|is| is.then(|| core.rails_to(peer))))??
        {
            return Ok(rails);
        }
    }
}

/// Connects to the address that was found for a service.
async fn connect(
    waiter: &impl Waiter,
    service: &str,
    address: Result<Address, String>,
) -> Result<Peer, StartError> {
    let failure = |cause| StartError::Service { service: service.into(), cause };
    let address = address.map_err(failure)?;
    let peer = waiter.worker().with(|core| core.add_peer(&address))?;
    if let Err(error) = transports_to(waiter, peer).await {
        waiter.worker().with(|core| core.cut_off(peer))?;
        return Err(failure(error.to_string()));
    }
    Ok(peer)
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.worker.enter().is_ok() {
            log::summarise(|| self.counters());
        }
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address()).finish()
    }
}
