//! The endpoint: opening and closing one, and its peers.
//!
//! Its other methods are beside the types that they concern: messages, requests, windows.

mod collective;
mod monitor;
mod shared;
mod waiting;

use std::time::Instant;

use byway_btl::control::{Incarnation, Reach, Service};
use byway_pml::{Engine, Handle, Settings};
use byway_process::Plugged;

pub use self::monitor::Monitor;
pub use self::shared::SharedEndpoint;
pub use self::waiting::Timed;
use crate::transport::{self, AnyBtl};
use crate::{Address, Config, Counters, Error, Listen, Peer, Result, Secret, StartError, log};

/// One end of any number of connections.
///
/// One thread at a time uses an endpoint, and two endpoints share nothing. For many threads on one
/// endpoint, [`share`](Self::share) it. Dropping it [closes](Self::close) it.
pub struct Endpoint {
    pub(crate) handle: Handle<AnyBtl>,
    address: Address,
    /// A job's tie to its launcher, which hears that we are done once the handle has closed.
    pub(crate) launcher: Option<Box<dyn Send>>,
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
        let Config { credit, departed_limit, connect_timeout, silence_timeout, .. } = *config;
        let settings = Settings {
            secret,
            incarnation,
            credit,
            departed_limit,
            connect_timeout,
            silence_timeout,
        };
        // SAFETY: only the safe API drives the engine, and that keeps every promise to the peers.
        let mut engine = unsafe { Engine::new(btls, settings)? };
        engine.listen(config.listen, &Reach { ports: config.ports.clone(), ..Reach::default() })?;
        let address = engine.address();
        Ok(Self { handle: Handle::start(engine, config.close_timeout)?, address, launcher: None })
    }

    /// Lets other hosts connect to an endpoint that listened only on its own.
    pub(crate) fn listen(&mut self, listen: Listen, reach: &Reach) -> Result<()> {
        let mut engine = self.handle.enter()?;
        engine.listen(listen, reach)?;
        self.address = engine.address();
        Ok(())
    }

    /// The way into the engine, for an adapter that keeps buffers by another interface's rules.
    ///
    /// # Safety
    /// The engine must stay in its place, and only whoever started a request may take its outcome.
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn handle(&self) -> &Handle<AnyBtl> {
        &self.handle
    }

    /// What a peer needs in order to connect. It holds the secret.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Makes a peer known. Nothing is connected until the peer is first used.
    ///
    /// Adding a known peer gives the same [`Peer`], and lets a failed connection be tried again.
    pub fn add_peer(&self, address: &Address) -> Peer {
        self.handle.enter().map_or(Peer::NOBODY, |mut engine| engine.add_peer(address))
    }

    /// Connects to the endpoint that listens at `host:port`, and has the same
    /// [secret](Config::secret) as this one. A service that has restarted is a new peer.
    pub fn connect(&self, service: &str) -> Result<Peer, StartError> {
        let failure = |cause| StartError::Service { service: service.into(), cause };
        let Settings { secret, connect_timeout, .. } = self.handle.enter()?.settings();
        let left = self.handle.deadline().map(|at| at.saturating_duration_since(Instant::now()));
        let patience = left.map_or(connect_timeout, |left| left.min(connect_timeout));
        let named = Service::parse(service)
            .ok_or_else(|| failure("a service is named as host:port".into()))?;
        let address =
            named.look_up(secret, patience).map_err(|error| failure(error.to_string()))?;
        let peer = self.add_peer(&address);
        self.transports_to(peer).map(|_| peer).map_err(|error| {
            self.cut_off(peer);
            failure(error.to_string())
        })
    }

    /// The transports that carry a peer's traffic, quickest first. This connects if need be.
    pub fn transports_to(&self, peer: Peer) -> Result<Vec<String>> {
        self.handle.wait(|engine| {
            let rails = engine.is_connected(peer).map(|is| is.then(|| engine.rails_to(peer)));
            rails.transpose()
        })?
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
        self.handle.remove_peer(peer)
    }

    /// Cuts a peer off without waiting, forgets it, and discards its unread messages. Whatever is
    /// pending with it fails with [`Error::PeerLost`] and gives its buffer back. The peer sees this
    /// endpoint as lost. It may have left already.
    pub fn cut_off(&self, peer: Peer) {
        self.handle.enter().into_iter().for_each(|mut engine| engine.cut_off(peer));
    }

    /// What the endpoint has done so far, by protocol and by rail.
    pub fn counters(&self) -> Counters {
        self.handle.enter().map(|engine| engine.counters()).unwrap_or_default()
    }

    /// Removes every peer as [`remove_peer`](Self::remove_peer) does, and frees everything. Dropping
    /// the endpoint does the same, and logs the error.
    pub fn close(mut self) -> Result<()> {
        self.handle.close()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        match self.handle.enter().map(drop) {
            Ok(()) => log::summarise(|| self.counters()),
            // A forked child must not tell the launcher that its parent is done.
            Err(_) => std::mem::forget(self.launcher.take()),
        }
    }
}

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Endpoint").field(&self.address()).finish()
    }
}
