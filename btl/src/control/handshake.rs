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
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::address::{Host, random};
use super::channel::Channel;
use super::{Address, Incarnation, PROTOCOL_VERSION, Secret};
use crate::{Role, sleep_on};

/// Why a control channel could not be made, or ended.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ControlError {
    /// The peer runs another version of Byway.
    #[error(
        "it speaks protocol version {theirs} and this is version {PROTOCOL_VERSION}; \
         run the same release of Byway on both"
    )]
    Version {
        /// The peer's version.
        theirs: u8,
    },
    /// The two ends do not have the same secret.
    #[error("the secret is wrong; both ends need the same secret file or job key")]
    WrongSecret,
    /// Another program answered.
    #[error("what answered is not Byway")]
    NotByway,
    /// Another endpoint answered.
    #[error("another endpoint answered, so the one addressed has closed or restarted")]
    Stranger,
    /// The address has no IP address, and is not of this host.
    #[error("it is on another host, and listens only on its own")]
    NotListening,
    /// A message made no sense.
    #[error("it sent a garbled control message")]
    Garbled,
    /// The peer closed the channel, which it also does by dying.
    #[error("it hung up, so it has closed its endpoint or died")]
    HungUp,
    /// The peer's kernel no longer knows the channel.
    #[error("it hung up abruptly, so it has died or its host has restarted")]
    Reset,
    /// The peer's kernel stopped answering.
    #[error(
        "its host fell silent (likely cause: the host or the network is down; \
         BYWAY_SILENCE_TIMEOUT allows {0:?})"
    )]
    Silent(Duration),
    /// The connection was not made in time.
    #[error("it did not connect within {0:?}")]
    TimedOut(Duration),
    /// No socket of the peer's could be reached.
    #[error("{place} does not answer: {cause}")]
    NoAnswer {
        /// What was dialled.
        place: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A socket failed.
    #[error("the control channel failed: {0}")]
    Socket(#[from] io::Error),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Greeting {
    host: Host,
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
    /// The line is for a settled call that has lost its own.
    pub is_detour: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    Welcome(Proof),
    WrongSecret,
    /// The acceptor is calling the initiator too, and its call wins.
    Crossed,
    /// The call that the line is a detour for is over.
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

/// Asks whatever listens at `at` who it is, and makes an address of that and `secret`.
/// The answer is believed only when a connection to that address has been authenticated.
pub fn look_up(
    at: SocketAddr,
    secret: Secret,
    patience: Duration,
) -> Result<Address, ControlError> {
    let patience = patience.max(Duration::from_millis(1));
    let deadline = Instant::now() + patience;
    let socket = Socket::new(Domain::for_address(at), Type::STREAM, None)?;
    let connected = socket.connect_timeout(&at.into(), patience);
    connected.map_err(|cause| ControlError::NoAnswer { place: at.to_string(), cause })?;
    socket.set_nonblocking(true)?;
    let mut channel = Channel::new(socket);
    // One deadline for all reads, which an answer that comes a byte at a time cannot put off.
    let frame = loop {
        match channel.receive()? {
            Some(frame) => break frame,
            None if Instant::now() >= deadline => return Err(ControlError::TimedOut(patience)),
            None => _ = sleep_on([channel.as_fd()], Some(deadline)),
        }
    };
    let Greeting { host, incarnation, .. } = frame.decode()?;
    Ok(Address::new(host, incarnation, secret).listening_on(at.port(), &[at.ip()]))
}
