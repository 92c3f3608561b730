//! What an endpoint's rails do for one peer.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What one rail does for a peer, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RailChoice {
    /// The rail, such as `verbs:mlx5_0`.
    pub rail: String,
    /// The peer's rail that it is paired with, if any.
    pub remote_rail: Option<String>,
    /// The part that it plays.
    pub state: RailState,
    /// Why it has no link, or why it lacked one for a time.
    pub reason: Option<String>,
}

/// The part that a rail plays for a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RailState {
    /// It carries traffic.
    Active,
    /// It has a link, which takes over if every better one is lost.
    Standby,
    /// It has no link now, and is tried again from time to time.
    Lost,
    /// It is not used for this peer.
    PassedOver,
}

impl fmt::Display for RailState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Active => "active",
            Self::Standby => "standby",
            Self::Lost => "lost",
            Self::PassedOver => "passed over",
        })
    }
}
