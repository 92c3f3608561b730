//! Noticing that a link is cut, when nothing says so. Left alone, the kernel would try for minutes.
//!
//! `TCP_USER_TIMEOUT` would also end a link whose peer has only stopped reading. So the BTL asks the
//! kernel, a few times a second and only while bytes are unacknowledged, whether it gets answers.

use std::time::{Duration, Instant};

use super::socket::Socket;
use crate::Error;
use crate::ip::retransmission;

/// The time between two looks at the links that have written.
pub(super) const INTERVAL: Duration = Duration::from_millis(250);

/// With its default of fifteen tries, the kernel gives up by itself after 924 s.
pub(super) const ENDURANCE: Duration = Duration::from_secs(900);
/// The least time that a last try has for its answer.
const LEAST_GRACE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Watch {
    /// The socket may have bytes that the peer has not acknowledged.
    pub is_sending: bool,
    suspicion: Option<Suspicion>,
}

/// What is known while every look finds the kernel trying again.
struct Suspicion {
    since: Instant,
    tries: u16,
    /// When a try was first seen that was made after the patience had run out.
    last_try: Option<Instant>,
}

impl Watch {
    /// Fails if the socket has had no answer for `patience`, nor to a try after that. The kernel
    /// backs off, so an outage may have ended long before its next try.
    pub fn look(&mut self, socket: &Socket, now: Instant, patience: Duration) -> Result<(), Error> {
        self.is_sending = retransmission::has_unacknowledged(socket);
        let Some(retrying) = retransmission::retrying(socket) else {
            self.suspicion = None;
            return Ok(());
        };
        let fresh = Suspicion { since: now, tries: retrying.tries, last_try: None };
        let suspicion = self.suspicion.get_or_insert(fresh);
        let has_tried = std::mem::replace(&mut suspicion.tries, retrying.tries) != retrying.tries;
        // The last answer may be old only because the link was idle.
        if retrying.unanswered.min(now - suspicion.since) < patience {
            suspicion.last_try = None;
        } else if has_tried {
            suspicion.last_try.get_or_insert(now);
        }
        if suspicion.last_try.is_none_or(|at| now - at < LEAST_GRACE.max(patience / 4)) {
            return Ok(());
        }
        Err(cut(format_args!("TCP has had no answer for {patience:?}")))
    }
}

/// The error for a link that gets nothing through, whether we or the kernel gave up on it.
#[cold]
pub(super) fn cut(what: impl std::fmt::Display) -> Error {
    Error::Unreachable(format!(
        "{what} (likely cause: a cable, a switch, a network interface or the peer's host is down, \
         or a switch has a smaller MTU than the two hosts)"
    ))
}
