//! Dialling, and dialling again while a network is down.
//!
//! A connection ends at once if every address refuses it. While an address cannot be reached at all,
//! the connection dials again at every tick, until the silence timeout has passed.
//!
//! A settled connection may lose its stream to one network's failure, while its rails use another.
//! The end that made it then tries to reconnect, and the connection ends only if that fails.

use std::time::Instant;

use super::{Connection, ConnectionManager, Stage, Stream};
use crate::control::listener::{self, Attempt};
use crate::control::{Address, ControlError, Incarnation};
use crate::ip::retransmission::has_unacknowledged;

impl Connection {
    pub(super) fn may_reconnect(&self) -> bool {
        self.is_settled && self.crosses_network
    }
}

impl ConnectionManager {
    /// Opens a stream to each address of a connection's callee. An error ends the connection.
    pub(super) fn open_streams(&mut self, callee: &Address) -> Result<(), ControlError> {
        let (peer, mut streams, mut failures) = (callee.incarnation(), Vec::new(), Vec::new());
        for attempt in listener::dial(&self.address, callee) {
            let stream = attempt.and_then(|Attempt { socket, place }| {
                self.add_stream(socket, Stage::Dialling { callee: *callee, place })
            });
            stream.map_or_else(|error| failures.push(error), |stream| streams.push(stream));
        }
        let connection = self.connections.get_mut(&peer).expect("the connection exists");
        (connection.streams, connection.failures) = (streams, failures);
        self.check_streams(peer)
    }

    /// If a connection has no stream left, has it dial again or gives the error that ends it.
    pub(super) fn check_streams(&mut self, peer: Incarnation) -> Result<(), ControlError> {
        let (connection, now) =
            (self.connections.get_mut(&peer).expect("it has a connection"), Instant::now());
        if !connection.streams.is_empty() {
            return Ok(());
        }
        if connection.may_reconnect() && connection.loss.is_none() {
            let loss = match ControlError::of_all(std::mem::take(&mut connection.failures)) {
                ControlError::Socket(_) => ControlError::Silent(self.silence.0),
                // A kernel that has given up on the stream resets it.
                ControlError::Reset => ControlError::Reset,
                error => return Err(error),
            };
            let (deadline, callee) = (Some(now + self.silence.reconnection()), connection.callee);
            (connection.deadline, connection.redials_until, connection.loss) =
                (deadline, deadline, Some(loss));
            connection.is_sending = false;
            self.set_ticking(true);
            return callee.map_or(Ok(()), |callee| self.open_streams(&callee));
        }
        // One address may be refused, or lead to another endpoint, while the right one is down.
        let is_down = connection.failures.iter().any(ControlError::is_outage)
            && !connection.failures.iter().any(ControlError::is_refusal);
        if is_down && connection.redials_until.is_some_and(|until| now < until) {
            return Ok(());
        }
        let failures = std::mem::take(&mut connection.failures);
        Err(connection.loss.take().unwrap_or_else(|| ControlError::of_candidates(failures)))
    }

    /// The error for a connection whose deadline has passed.
    pub(super) fn timeout_error(&mut self, peer: Incarnation) -> ControlError {
        let connection = self.connections.get_mut(&peer).expect("it has a connection");
        let (loss, mut failures) =
            (connection.loss.take(), std::mem::take(&mut connection.failures));
        for Stream { channel, stage } in
            connection.streams.iter().map(|&stream| &self.streams[stream])
        {
            match stage {
                Stage::Dialling { place, .. } if !channel.is_connected() => {
                    failures.push(ControlError::silence_at(place.clone()));
                }
                _ => return loss.unwrap_or(ControlError::TimedOut(self.timeout)),
            }
        }
        loss.unwrap_or_else(|| match failures.is_empty() {
            true => ControlError::TimedOut(self.timeout),
            false => ControlError::of_candidates(failures),
        })
    }

    /// Dials again for every connection that we made and that waits with no stream.
    pub(super) fn redial(&mut self) {
        for peer in self.peers_where(|connection| {
            connection.streams.is_empty() && connection.deadline.is_some()
        }) {
            if let Some(callee) = self.connections[&peer].callee
                && let Err(error) = self.open_streams(&callee)
            {
                self.end(peer, error);
            }
        }
    }

    /// Fails the streams whose messages have gone unanswered for the whole silence timeout.
    pub(super) fn watch_senders(&mut self) {
        for peer in self.peers_where(|connection| connection.is_sending) {
            let connection =
                self.connections.get_mut(&peer).expect("the connection was just found");
            let (stream, channel) =
                (connection.streams[0], &self.streams[connection.streams[0]].channel);
            connection.is_sending = has_unacknowledged(channel);
            if self.silence.has_run_out(channel) {
                self.fail(stream, std::io::Error::from(std::io::ErrorKind::TimedOut).into());
            }
        }
    }
}
