//! The handshake, in which both ends prove that they know the acceptor's secret without sending it.
//!
//! ```text
//! acceptor  -> Greeting  who it is, and a nonce
//! initiator -> Claim     who it is, a nonce, and a keyed hash of all four
//! acceptor  -> Verdict   its own keyed hash, or a refusal
//! ```
//!
//! A hash also covers the kind of socket. Otherwise whoever answers a call over TCP could relay it to
//! the callee's Unix socket, and be given its shared memory.

use std::io;

use serde::{Deserialize, Serialize};

use super::address::{Host, random};
use super::{Address, ControlError, Incarnation, Secret};
use crate::Role;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Greeting {
    pub host: Host,
    pub incarnation: Incarnation,
    nonce: [u8; 16],
}

impl Greeting {
    pub fn new(address: &Address) -> Result<Self, ControlError> {
        let nonce = random().map_err(io::Error::other)?;
        Ok(Self { host: address.host(), incarnation: address.incarnation(), nonce })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Claim {
    pub caller: Greeting,
    pub proof: Proof,
    /// The stream is to replace the lost stream of a settled connection.
    pub is_reconnection: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    Welcome(Proof),
    WrongSecret,
    /// The acceptor is dialling the initiator too, and its own attempt wins.
    Crossed,
    /// The acceptor no longer has the connection that the initiator wants to resume.
    Forgotten,
}

/// The kind of socket that a handshake crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Host,
    Network,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Proof([u8; blake3::OUT_LEN]);

impl Proof {
    pub fn new(
        (secret, medium): (Secret, Medium),
        by: Role,
        acceptor: &Greeting,
        initiator: &Greeting,
    ) -> Self {
        let key = blake3::derive_key("Byway handshake", &secret.0);
        let mut hasher = blake3::Hasher::new_keyed(&key);
        hasher.update(&[by as u8, medium as u8]);
        for end in [acceptor, initiator] {
            hasher.update(&end.incarnation.0.to_le_bytes()).update(&end.nonce);
        }
        Self(hasher.finalize().into())
    }
}

impl PartialEq for Proof {
    /// In constant time.
    fn eq(&self, other: &Self) -> bool {
        blake3::Hash::from(self.0) == other.0
    }
}
