//! How a control channel fails. Each message completes "cannot connect to a peer:" or "lost a peer:".

use std::io;
use std::time::Duration;

use byway_process::explained;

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
    #[error("it is on another host, and listens only on its own; set BYWAY_LISTEN=any for it")]
    NotListening,
    /// The address has a port, and no IP address.
    #[error("it is on another host, where it found no IP address; give it one in BYWAY_LISTEN")]
    NoAddress,
    /// The peer could not take the call.
    #[error("it has run out of file descriptors; raise `ulimit -n` for it")]
    OutOfDescriptors,
    /// The name service has no address for a service's host.
    #[error("the name {name} does not resolve: {cause}")]
    Unresolved {
        /// The host.
        name: String,
        /// What the system said.
        cause: io::Error,
    },
    /// Each of several addresses failed in its own way.
    #[error("{0}")]
    Several(String),
    /// Some address could not be reached at all, and none answered.
    #[error(
        "{0} (likely cause: its host is down; or a firewall is in the way, whose open ports \
         belong in BYWAY_PORTS; or it gives the wrong addresses, and needs BYWAY_LISTEN)"
    )]
    Unreached(Box<Self>),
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
    #[error("{place} does not answer: {}", explained(cause))]
    NoAnswer {
        /// What was dialled.
        place: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A socket failed.
    #[error("the control channel failed: {}", explained(.0))]
    Socket(#[from] io::Error),
}

impl ControlError {
    /// Whether a call failed for a reason that may pass: a network is down, or a backlog is full.
    pub(super) fn is_outage(&self) -> bool {
        use io::ErrorKind::{
            HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut, WouldBlock,
        };
        matches!(self, Self::NoAnswer { cause, .. } if matches!(
            cause.kind(),
            HostUnreachable | NetworkDown | NetworkUnreachable | TimedOut | WouldBlock
        ))
    }

    /// The error of a call to `place` that has had no greeting yet.
    pub(super) fn at(self, place: String) -> Self {
        if let Self::Socket(cause) = self { Self::NoAnswer { place, cause } } else { self }
    }

    pub(super) fn silence_at(place: String) -> Self {
        Self::NoAnswer { place, cause: io::ErrorKind::TimedOut.into() }
    }

    /// One error for a call that failed at every address. What an endpoint itself said comes first.
    pub(super) fn of_all(mut failures: Vec<Self>) -> Self {
        if let Some(said) = failures.iter().position(Self::is_refusal) {
            return failures.swap_remove(said);
        }
        match &failures[..] {
            [] => Self::Several("this host has no interface that leads to it".into()),
            [_] => failures.remove(0),
            _ => Self::Several(Vec::from_iter(failures.iter().map(Self::to_string)).join("; ")),
        }
    }

    /// The same for a call to the addresses that a peer has advertised, which may be the wrong ones.
    pub(super) fn of_candidates(failures: Vec<Self>) -> Self {
        let is_unreached = failures.iter().any(|it| it.is_outage() && !it.is_backlog_full());
        match Self::of_all(failures) {
            all @ (Self::NoAnswer { .. } | Self::Several(_)) if is_unreached => {
                Self::Unreached(all.into())
            }
            all => all,
        }
    }

    fn is_backlog_full(&self) -> bool {
        matches!(self, Self::NoAnswer { cause, .. } if cause.kind() == io::ErrorKind::WouldBlock)
    }

    /// Whether the endpoint that was called has itself refused.
    pub(super) fn is_refusal(&self) -> bool {
        matches!(self, Self::Version { .. } | Self::OutOfDescriptors)
    }
}
