//! Accepting callers from the listeners, and refusing them when there is no descriptor for them.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use byway_process::{Plugged, explained, is_out_of_descriptors};
use socket2::Socket;

use super::{ConnectionManager, MAX_UNAUTHENTICATED};
use crate::control::channel::Channel;
use crate::{Signal, ip};

/// How long callers wait for a descriptor to fall free, before they are told that there is none.
const PATIENCE: Duration = Duration::from_secs(1);

impl ConnectionManager {
    /// Why a caller was last turned away, if one has been.
    pub fn refusal(&self) -> Option<&str> {
        self.refusal.as_deref()
    }

    pub(super) fn note_refusal(&mut self, why: String) {
        tracing::warn!("a caller was turned away: {why}");
        self.refusal = Some(why);
    }

    fn next_caller(&self) -> Option<io::Result<Socket>> {
        let is_empty = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
        let mut callers = self.listeners.iter().map(|listener| ip::accept(listener));
        callers.find(|caller| !caller.as_ref().is_err_and(is_empty))
    }

    pub(super) fn accept(&mut self) {
        // A caller that has already left is not counted as unauthenticated, so the loop needs a
        // bound of its own.
        for _ in self.unauthenticated..MAX_UNAUTHENTICATED {
            if !self.has_backlog {
                return;
            }
            match self.next_caller() {
                None => (self.has_backlog, self.shortage) = (false, None),
                Some(Ok(socket)) => {
                    if let Err(error) = self.greet(socket) {
                        tracing::debug!(%error, "a caller could not be greeted");
                    }
                }
                Some(Err(error)) if is_out_of_descriptors(&error) && self.is_shortage_lasting() => {
                    self.refuse_caller(&error);
                }
                Some(Err(error)) => {
                    tracing::debug!(%error, "cannot accept a connection for now");
                    return self.set_ticking(true);
                }
            }
        }
    }

    fn is_shortage_lasting(&mut self) -> bool {
        self.shortage.get_or_insert_with(Instant::now).elapsed() >= PATIENCE
    }

    /// Tells the next caller that there is no descriptor for it. There may be no caller, since the
    /// kernel reports a shortage before it looks at the backlog.
    fn refuse_caller(&mut self, shortage: &io::Error) {
        let _plugged = Plugged::streams();
        self.reserve = None;
        match self.next_caller() {
            Some(Ok(socket)) => {
                Channel::new(socket).send_no_descriptors();
                self.note_refusal(explained(shortage).to_string());
            }
            None => self.has_backlog = false,
            // Another thread has taken the descriptor.
            Some(Err(_)) => self.set_ticking(true),
        }
        self.reserve = Signal::new().ok();
    }
}
