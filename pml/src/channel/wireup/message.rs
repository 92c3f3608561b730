//! What two engines say to each other on their control channel.

use serde::{Deserialize, Serialize};

use crate::channel::identity::Identity;
use crate::types::RailIndex;
use crate::wire::Epochs;

/// A rail of the initiator's, and one of the acceptor's.
pub type Pair = (RailIndex, RailIndex);

/// What the acceptor says of one of its rails.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub kind: String,
    pub locator: Vec<u8>,
    /// Its links can wait out the silence timeout.
    pub endures: bool,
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
        card: Vec<u8>,
    },
    Answer {
        card: Vec<u8>,
    },
    /// In place of an answer, this pair cannot work. At any other time, none can.
    No {
        reason: String,
    },
    Keep,
    Drop,
    Done {
        credit: u32,
        identity: Identity,
        spares: Vec<Pair>,
        has_failover: bool,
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
