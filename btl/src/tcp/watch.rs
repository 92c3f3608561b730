//! Noticing that a link is cut, when nothing says so. Left alone, the kernel would try for minutes.
//!
//! `TCP_USER_TIMEOUT` would also end a link whose peer has only stopped reading. So the BTL asks the
//! kernel, a few times a second and only while bytes are unacknowledged, whether it gets answers.

use std::time::{Duration, Instant};

use super::socket::Socket;
use crate::Error;

/// The time between two looks at the links that have written.
pub(super) const INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Watch {
    /// The socket may have bytes that the peer has not acknowledged.
    pub is_sending: bool,
    /// Since when every look has found the kernel trying again.
    suspect_since: Option<Instant>,
}

impl Watch {
    /// Fails if the socket has had no answer for `patience`.
    pub fn look(&mut self, socket: &Socket, now: Instant, patience: Duration) -> Result<(), Error> {
        self.is_sending = socket.has_unacknowledged();
        let Some(unanswered) = socket.unanswered_for() else {
            self.suspect_since = None;
            return Ok(());
        };
        // The last answer may be old only because the link was idle.
        if unanswered.min(now - *self.suspect_since.get_or_insert(now)) < patience {
            return Ok(());
        }
        Err(Error::Unreachable(format!(
            "TCP has had no answer for {patience:?} \
             (likely cause: a cable, a switch, a network interface or the peer's host is down)"
        )))
    }
}
