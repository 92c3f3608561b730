//! An endpoint's settings, and the `BYWAY_*` variables that name them.
//!
//! `docs/settings.md` is the manual.

mod environment;
mod secret;
mod transport;
mod value;
mod variables;

use std::ops::RangeInclusive;
use std::time::Duration;

use byway_btl::control::{Listen, Secret};
use byway_btl::verbs::PortOptions;

pub use self::secret::{read_secret, secret_from_text};
pub use self::transport::{External, Transport};
use crate::{LogLevel, SettingError};

/// How an endpoint is set up. [`from_env`](Self::from_env) lets the user decide.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The transports. With none, Byway takes shared memory, every usable RDMA device, and TCP.
    pub transports: Vec<Transport>,
    /// Who can connect.
    pub listen: Listen,
    /// The TCP ports that Byway may choose to listen on, as a firewall allows. With none, any.
    pub ports: Option<RangeInclusive<u16>>,
    /// What peers must know to connect. With none, it is random and travels in the address.
    pub secret: Option<Secret>,
    /// The bytes of eager messages that each peer may have waiting here, at most 32 MiB.
    pub credit: u32,
    /// The bytes of unread messages that are kept for clients who were never added and have left. Past
    /// it, the oldest are [discarded](crate::Event::Discarded).
    pub departed_limit: usize,
    /// How long a connection may take to make.
    pub connect_timeout: Duration,
    /// How long closing may wait for peers to take what was sent to them.
    pub close_timeout: Duration,
    /// The longest outage that a connection outlasts: from 4 seconds to a day. A peer whose host
    /// falls silent is lost soon after.
    pub silence_timeout: Duration,
    /// How long joining a job may wait for the other ranks.
    pub join_timeout: Duration,
    /// The fragments that a shared-memory ring holds: a power of two from 2 to 65,536.
    pub sm_slots: u32,
    /// Overrides for RDMA ports.
    pub verbs: PortOptions,
    /// Prints diagnostics down to this level on stderr, and each endpoint's counters as it closes.
    /// With none, `BYWAY_LOG` decides, however the settings were made.
    ///
    /// The first endpoint to ask turns this on for the whole process. A `tracing` subscriber that
    /// the program has installed by then stays, and gets the diagnostics instead.
    pub log: Option<LogLevel>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            transports: Vec::new(),
            listen: Listen::Host,
            ports: None,
            secret: None,
            credit: 8 << 20,
            departed_limit: 512 << 20,
            connect_timeout: Duration::from_secs(30),
            close_timeout: Duration::from_secs(30),
            silence_timeout: Duration::from_secs(10),
            join_timeout: Duration::from_secs(120),
            sm_slots: byway_btl::sm::DEFAULT_SLOTS,
            verbs: PortOptions::default(),
            log: None,
        }
    }
}
