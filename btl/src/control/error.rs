//! How a control channel fails. Each message completes "cannot connect to a peer:" or "lost a peer:".

use std::io;
use std::time::Duration;

use super::PROTOCOL_VERSION;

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

impl ControlError {
    /// Whether a call failed because a network is down, so that it may get through later.
    pub(super) fn is_outage(&self) -> bool {
        use io::ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
        matches!(self, Self::NoAnswer { cause, .. }
            if matches!(cause.kind(), HostUnreachable | NetworkDown | NetworkUnreachable | TimedOut))
    }
}
