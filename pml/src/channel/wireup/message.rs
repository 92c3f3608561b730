//! What two engines say to each other on their control channel.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::channel::identity::Identity;
use crate::channel::reasons::Reasons;
use crate::types::RailIndex;
use crate::wire::Epochs;

/// A rail at each end. In a message the initiator's is first, and anywhere else this end's.
pub type Pair = (RailIndex, RailIndex);

/// What the acceptor says of one of its rails.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub kind: String,
    pub locator: Vec<u8>,
    /// As the rail declares them. The latency tells how near it is to the acceptor's CPU.
    pub latency: Duration,
    pub bandwidth: u64,
    /// Its links can wait out the silence timeout.
    pub endures: bool,
}

/// How the initiator ends a wire-up.
#[derive(Serialize, Deserialize)]
pub struct Choice {
    pub credit: u32,
    pub identity: Identity,
    /// The lanes, in the order of their numbers: the pairs that work, and then the spares.
    pub proven: Vec<Pair>,
    pub spares: Vec<Pair>,
    pub has_failover: bool,
    /// Why rails of the acceptor's have no link.
    pub reasons: Reasons,
}

/// The last three are for [`crate::channel::failover`].
#[derive(Serialize, Deserialize)]
pub enum Message {
    Rails {
        credit: u32,
        rails: Vec<Listing>,
        identity: Identity,
    },
    Offer {
        pair: Pair,
        /// No other link could take over from this one.
        is_alone: bool,
        /// The acceptor may refuse it untried, if it is likely to time out.
        can_wait: bool,
        card: Vec<u8>,
    },
    Answer {
        card: Vec<u8>,
    },
    /// In place of an answer: this pair does not work.
    Refusal {
        reason: String,
        /// It only ran out of time, so it may work if it is offered again.
        may_pass: bool,
    },
    Drop {
        pair: Pair,
    },
    Done(Choice),
    /// The connection is given up.
    No {
        reason: String,
    },
    Epochs {
        epochs: Epochs,
        acknowledged: u32,
    },
    Relink {
        lane: u8,
        epoch: u32,
        card: Vec<u8>,
    },
    Relinked {
        lane: u8,
        epoch: u32,
        card: Vec<u8>,
    },
}
