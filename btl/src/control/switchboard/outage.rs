//! Ringing, and ringing again while a network is down.
//!
//! A call ends at once if every address refuses it. While one cannot be reached at all, the call
//! rings again at every tick, until the silence timeout has passed.
//!
//! A settled call may lose its line to one network's failure, while its rails use another. Whoever
//! made the call then rings for a *detour*, and the call ends only if there is none.

use std::time::Instant;

use super::{Call, Stage, Switchboard};
use crate::control::listener::{self, Attempt};
use crate::control::{Address, ControlError, Incarnation};
use crate::retransmission::has_unacknowledged;

impl Call {
    pub(super) fn may_detour(&self) -> bool {
        self.is_settled && self.crosses_network
    }

    /// Keeps the error of a line if it is an outage, and otherwise gives it back.
    pub(super) fn note_outage(&mut self, error: ControlError) -> Option<ControlError> {
        if !error.is_outage() {
            return Some(error);
        }
        self.outage = Some(error);
        None
    }
}

impl Switchboard {
    /// Gives a call a line to each address of its callee. The error ends the call.
    pub(super) fn ring(&mut self, callee: &Address) -> Result<(), ControlError> {
        let (peer, mut refusal) = (callee.incarnation(), None);
        let mut call = self.calls.remove(&peer).expect("a call is ringing");
        call.outage = None;
        for attempt in listener::dial(&self.address, callee) {
            let line = attempt.and_then(|Attempt { socket, place }| {
                self.add_line(socket, Stage::Ringing { callee: *callee, place })
            });
            match line {
                Ok(line) => call.lines.push(line),
                Err(error) => refusal = call.note_outage(error).or(refusal),
            }
        }
        let has_line = !call.lines.is_empty();
        self.calls.insert(peer, call);
        if has_line { Ok(()) } else { self.carry_on(peer, refusal) }
    }

    /// Decides what becomes of a call that has no line left. `refusal` is why it lost the last,
    /// unless that was an outage. The error ends the call.
    pub(super) fn carry_on(
        &mut self,
        peer: Incarnation,
        refusal: Option<ControlError>,
    ) -> Result<(), ControlError> {
        let (call, now) =
            (self.calls.get_mut(&peer).expect("a call has lost a line"), Instant::now());
        if call.may_detour() && call.loss.is_none() {
            let loss = match refusal {
                Some(ControlError::Socket(_)) | None => ControlError::Silent(self.silence.0),
                // A kernel that has given up on the line resets it.
                Some(ControlError::Reset) => ControlError::Reset,
                Some(error) => return Err(error),
            };
            let (deadline, callee) = (Some(now + self.silence.detour()), call.callee);
            (call.deadline, call.rings_until, call.loss) = (deadline, deadline, Some(loss));
            call.is_sending = false;
            self.set_ticking(true);
            return callee.map_or(Ok(()), |callee| self.ring(&callee));
        }
        // One address may be refused, or be a stranger's, while the right one is down.
        let is_final =
            !matches!(refusal, None | Some(ControlError::NoAnswer { .. } | ControlError::Stranger));
        let outage = call.outage.take().filter(|_| !is_final);
        let goes_on = outage.is_some() && call.rings_until.is_some_and(|until| now < until);
        let loss = call.loss.take().filter(|_| call.is_settled);
        let why = loss.or(refusal).or(outage).unwrap_or(ControlError::NotListening);
        if !goes_on {
            return Err(why);
        }
        call.loss = Some(why);
        Ok(())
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
