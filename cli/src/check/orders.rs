//! Rank 0's line to each other rank, for checks that must go on when a rail or a rank fails.
//!
//! The job itself is on TCP and makes no collective call. The rails under test get endpoints of
//! their own.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use byway::{Config, Job, Listen, Rank, Tag, Transport};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::ranks::as_rank;

/// Longer than a rail takes to find that it does not reach a peer.
const LONGEST_STEP: Duration = Duration::from_secs(15);
const MAX_MESSAGE: usize = 1 << 20;
const ORDERS: Tag = Tag(0);

pub struct Orders {
    pub job: Job,
    /// How long one step may take.
    pub patience: Duration,
}

impl Orders {
    /// As [`as_rank`], whatever transports `config` names.
    pub fn as_rank(
        config: &Config,
        size: u32,
        timeout: Duration,
        work: impl FnOnce(Self) -> Result<ExitCode>,
    ) -> Result<ExitCode> {
        let mut config = config.clone();
        config.transports = vec![Transport::Tcp(None)];
        as_rank(&config, size, |job| work(Self { job, patience: timeout.min(LONGEST_STEP) }))
    }

    /// The settings for a further endpoint, which the job's other ranks can reach.
    pub fn beside(&self, config: &Config) -> Config {
        let mut config = config.clone();
        // Its address crosses the network, so that must not hold a lasting secret.
        (config.secret, config.log) = (None, None);
        config.listen = match config.listen {
            Listen::At(place) => Listen::At((place.ip(), 0).into()),
            Listen::Host if self.job.address().candidates().next().is_none() => Listen::Host,
            _ => Listen::Any,
        };
        config
    }

    pub fn tell(&self, rank: u32, message: &impl Serialize) -> Result<()> {
        let to = (self.job.peer(Rank(rank))?, ORDERS);
        Ok(self.job.within(self.patience).send(to, &serde_json::to_vec(message)?)?)
    }

    pub fn hear<T: DeserializeOwned>(&self, rank: u32, patience: Duration) -> Result<T> {
        let from = (self.job.peer(Rank(rank))?, ORDERS);
        let (bytes, _) = self.job.within(patience).recv_vec(from, MAX_MESSAGE)?;
        Ok(serde_json::from_slice(&bytes)?)
    }
}

pub fn absence(rank: u32, error: &anyhow::Error) -> String {
    format!("rank {rank} does not answer: {error:#}")
}
