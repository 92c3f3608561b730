//! Ringing, and ringing again while a network is down.
//!
//! A call ends at once if every address refuses it. While one cannot be reached at all, the call
//! rings again at every tick, until the silence timeout has passed.
//!
//! A settled call may lose its line to one network's failure, while its rails use another. Whoever
//! made the call then rings for a *detour*, and the call ends only if there is none.

use std::time::Instant;

use super::{Call, ConnectionManager, Line, Stage};
use crate::control::listener::{self, Attempt};
use crate::control::{Address, ControlError, Incarnation};
use crate::ip::retransmission::has_unacknowledged;

impl Call {
    pub(super) fn may_detour(&self) -> bool {
        self.is_settled && self.crosses_network
    }
}

impl ConnectionManager {
    /// Gives a call a line to each address of its callee. The error ends the call.
    pub(super) fn ring(&mut self, callee: &Address) -> Result<(), ControlError> {
        let (peer, mut lines, mut failures) = (callee.incarnation(), Vec::new(), Vec::new());
        for attempt in listener::dial(&self.address, callee) {
            let line = attempt.and_then(|Attempt { socket, place }| {
                self.add_line(socket, Stage::Ringing { callee: *callee, place })
            });
            line.map_or_else(|error| failures.push(error), |line| lines.push(line));
        }
        let call = self.calls.get_mut(&peer).expect("a call is ringing");
        (call.lines, call.failures) = (lines, failures);
        self.carry_on(peer)
    }

    /// Decides what becomes of a call that may have no line left. The error ends the call.
    pub(super) fn carry_on(&mut self, peer: Incarnation) -> Result<(), ControlError> {
        let (call, now) = (self.calls.get_mut(&peer).expect("it has a call"), Instant::now());
        if !call.lines.is_empty() {
            return Ok(());
        }
        if call.may_detour() && call.loss.is_none() {
            let loss = match ControlError::of_all(std::mem::take(&mut call.failures)) {
                ControlError::Socket(_) => ControlError::Silent(self.silence.0),
                // A kernel that has given up on the line resets it.
                ControlError::Reset => ControlError::Reset,
                error => return Err(error),
            };
            let (deadline, callee) = (Some(now + self.silence.detour()), call.callee);
            (call.deadline, call.rings_until, call.loss) = (deadline, deadline, Some(loss));
            call.is_sending = false;
            self.set_ticking(true);
            return callee.map_or(Ok(()), |callee| self.ring(&callee));
        }
        // One address may be refused, or be a stranger's, while the right one is down.
        let is_down = call.failures.iter().any(ControlError::is_outage)
            && !call.failures.iter().any(ControlError::is_refusal);
        if is_down && call.rings_until.is_some_and(|until| now < until) {
            return Ok(());
        }
        let failures = std::mem::take(&mut call.failures);
        Err(call.loss.take().unwrap_or_else(|| ControlError::of_candidates(failures)))
    }

    /// Why a call whose time is up has failed.
    pub(super) fn lateness(&mut self, peer: Incarnation) -> ControlError {
        let call = self.calls.get_mut(&peer).expect("it has a call");
        let (loss, mut failures) = (call.loss.take(), std::mem::take(&mut call.failures));
        for Line { channel, stage } in call.lines.iter().map(|&line| &self.lines[line]) {
            match stage {
                Stage::Ringing { place, .. } if !channel.is_connected() => {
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

    /// Rings for every call of ours that waits with no line.
    pub(super) fn ring_again(&mut self) {
        for peer in self.calls_where(|call| call.lines.is_empty() && call.deadline.is_some()) {
            if let Some(callee) = self.calls[&peer].callee
                && let Err(error) = self.ring(&callee)
            {
                self.end(peer, error);
            }
        }
    }

    /// Fails the lines whose messages have gone unanswered for the whole silence timeout.
    pub(super) fn watch_senders(&mut self) {
        for peer in self.calls_where(|call| call.is_sending) {
            let call = self.calls.get_mut(&peer).expect("the call was just found");
            let (line, channel) = (call.lines[0], &self.lines[call.lines[0]].channel);
            call.is_sending = has_unacknowledged(channel);
            if self.silence.has_run_out(channel) {
                self.fail(line, std::io::Error::from(std::io::ErrorKind::TimedOut).into());
            }
        }
    }
}
